"""Runs a function through the kernel compiler and through XLA, for comparison."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from popjax.backends.gpu_kernel.compiler import compile_kernel
from popjax.backends.gpu_kernel.cuda import PTX_CALL_TARGET
from popjax.backends.gpu_kernel.launch import launch_kernel

DEVICES = [
    "cpu",
    pytest.param("gpu", marks=pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")),
]
UNOPTIMIZED = {"xla_backend_optimization_level": 0}


def count_kernel_calls(stablehlo):
    return stablehlo.count(f"custom_call @{PTX_CALL_TARGET}")


def make_kernel_runner(function):
    """Like `vmap(function)`, with one job for each row."""

    @jax.jit
    def run_kernel(*tables):
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), tables)
        jobs = jnp.arange(len(jax.tree.leaves(tables)[0]), dtype=jnp.int32)
        return launch_kernel(
            compile_kernel(function, *types), jnp.stack([jobs] * len(tables), axis=1), *tables
        )

    return run_kernel


@functools.cache
def make_runners(function):
    run_xla = jax.jit(
        lambda *tables: jax.lax.map(lambda row: function(*row), tables), compiler_options=UNOPTIMIZED
    )
    return make_kernel_runner(function), run_xla


def assert_matches_xla(function, *tables, rtol=0.0, atol=0.0):
    """The kernel runs on the default device, which may be a GPU, and XLA's reference on the CPU."""
    run_kernel, run_xla = make_runners(function)
    actual, expected = run_kernel(*tables), run_xla(*jax.device_put(tables, jax.devices("cpu")[0]))
    for (path, actual_leaf), expected_leaf in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        name = jax.tree_util.keystr(path)
        assert (actual_leaf.shape, actual_leaf.dtype) == (expected_leaf.shape, expected_leaf.dtype), name
        if actual_leaf.dtype.kind == "f":
            np.testing.assert_allclose(actual_leaf, expected_leaf, rtol, atol, err_msg=name)
        else:
            np.testing.assert_array_equal(actual_leaf, expected_leaf, err_msg=name)


def get_edge_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        magnitudes = [0, 1e-30, 0.5, 1, 1.5, 2.5, 127.5, 256, 65536]
        magnitudes += [2.0**31, 2.0**32, 2.0**63, 1e30, np.inf, np.nan]
        return np.array([sign * x for x in magnitudes for sign in (1, -1)], dtype)
    limits, width = np.iinfo(dtype), 8 * dtype.itemsize
    values = [0, 1, 2, 3, width - 1, width, width + 1, 100, -1, -2, -width]
    return np.array([*(x for x in values if x >= limits.min), limits.min, limits.min + 1, limits.max], dtype)


def make_array_strategy(dtype, shape):
    """Edge values and arbitrary ones. XLA flushes subnormal numbers on a CPU only, so those are left out."""
    options = {"allow_subnormal": False} if np.dtype(dtype).kind == "f" else {}
    elements = st.sampled_from(get_edge_values(dtype)) | npst.from_dtype(np.dtype(dtype), **options)
    return npst.arrays(dtype, shape, elements=elements)
