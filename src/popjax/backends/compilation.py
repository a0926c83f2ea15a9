"""Compiler options and XLA attributes. Policies and strategies use these too, so it imports no back end."""

import contextvars
import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array

T = TypeVar("T")

_DEFAULT_OPTIONS = {"xla_cpu_prefer_vector_width": 512, "xla_backend_optimization_level": 2}
"""Level 3 unrolls the loops over lanes before it vectorizes them: half the speed, twice the compile time."""

COMPILER_OPTIONS = {
    name: value for name, value in _DEFAULT_OPTIONS.items() if name not in os.environ.get("XLA_FLAGS", "")
}
"""The default options, except those that the user has set in `XLA_FLAGS`."""

has_compiler_options = contextvars.ContextVar("has_compiler_options", default=False)
"""Whether the function that is being traced will be compiled with `COMPILER_OPTIONS`."""


def jit(function: Callable, **options: Any) -> Any:
    """Applies `jax.jit` with popjax's compiler options, which JAX allows on the outermost `jit` only.

    Args:
        function: The function to compile.
        **options: Keyword arguments of `jax.jit`. Any `compiler_options` take precedence over popjax's.
    """
    compiler_options = COMPILER_OPTIONS | options.pop("compiler_options", {})

    @functools.wraps(function)
    def trace_function(*args: Any, **kwargs: Any) -> Any:
        token = has_compiler_options.set(True)
        try:
            return function(*args, **kwargs)
        finally:
            has_compiler_options.reset(token)

    return jax.jit(trace_function, compiler_options=compiler_options, **options)


def compile_as_single_kernel(function: Callable[..., T]) -> Callable[..., T]:
    """Wraps `function` so that XLA compiles it, loops included, as one CPU kernel.

    XLA's CPU runtime otherwise dispatches each fusion separately, which costs more than the work on a few
    dozen numbers. The attribute that prevents this, `xla_cpu_small_call`, is experimental.
    """

    def call_kernel(*args: Any) -> T:
        traced, output_types = jax.make_jaxpr(lambda: function(*args), return_shape=True)()
        inputs = {i: x for i, x in enumerate(traced.consts) if isinstance(x, jax.core.Tracer) and x.size}

        def run_kernel(inputs: dict[int, Array]) -> tuple[list[Array], list[Array]]:
            # Nested calls would otherwise inherit the attributes.
            with set_xla_metadata(xla_cpu_small_call=None, inlineable=None):
                constants = [inputs.get(index, constant) for index, constant in enumerate(traced.consts)]
                outputs = jax.core.eval_jaxpr(traced.jaxpr, constants)
                # XLA aborts on a kernel with an input that it finds to be unused, so each one is read.
                return outputs, [_read_first_element(x) for x in inputs.values()]

        # Without the barrier, XLA would move a constant input into the kernel, and so leave it unused.
        opaque_inputs = lax.optimization_barrier(inputs)
        with set_xla_metadata(xla_cpu_small_call="true", inlineable="false"):
            results = jax.jit(run_kernel)(opaque_inputs)
        outputs, _ = lax.optimization_barrier(results)
        return jax.tree.unflatten(jax.tree.structure(output_types), outputs)

    return call_kernel


def _read_first_element(x: Array) -> Array:
    x = jax.random.key_data(x) if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else x
    return lax.slice(x, [0] * x.ndim, [1] * x.ndim) != 0
