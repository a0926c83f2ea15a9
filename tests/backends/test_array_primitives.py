"""The primitives that move and combine elements against XLA, in registers, unrolled and as loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st
from jax import lax

from popjax.backends.gpu_kernel.compiler import kernel
from tests.backends.kernels import (
    assert_matches_xla,
    get_edge_values,
    make_array_strategy,
    make_kernel_runner,
)

SHAPES = [(3, 4), (5, 7), (9, 20)]
JOB_COUNT = 8
MODES = "clip", "fill"


def rearrange_elements(x):
    rows, columns = x.shape
    table = np.arange(x.size, dtype=np.float32).reshape(x.shape)
    return {
        "transpose": x.reshape(rows, 1, columns).transpose(2, 0, 1),
        "reshape of a view": x.T.reshape(rows, columns),
        "reshape with dimensions": lax.reshape(x, (x.size,), (1, 0)),
        "broadcast": jnp.broadcast_to(x[:, None, :1], (2, rows, 3, columns)),
        "slices": (x[1], x[1:], x[:, 1:3], x[::2, 1::3], x[::-1], x[:0]),
        "join": (jnp.concatenate([x, x[:, :0], -x[:, :2]], axis=1), jnp.stack([x, x[::-1]], axis=1)),
        "split": (jnp.split(x, [1, 3], axis=1), jnp.unstack(x[:3])),
        "pad": (lax.pad(x, 9.0, [(1, 2, 0), (0, 1, 2)]), lax.pad(x, 9.0, [(-1, 1, 1), (-2, -1, 2)])),
        "tile": jnp.tile(x, (2, 1)),
        "iota": (lax.broadcasted_iota("f4", x.shape, 0), jnp.tril(x)),
        "constant": jnp.maximum(x, table),
        "barrier": lax.optimization_barrier(x),
    }


def index_dynamically(x, indices):
    i, j = indices[0], indices[1]
    table = jnp.asarray(np.arange(40, dtype=np.int32) ** 2)
    results = {
        "dynamic_slice": [lax.dynamic_slice(x, (i, j), size) for size in ((1, 1), (2, 3), (1, x.shape[1]))],
        "dynamic_update_slice": lax.dynamic_update_slice(x, -x[:2, :3], (i, j)),
        "shifted update": lax.dynamic_update_slice(y := jnp.concatenate([x, x]), y[:-1], (i, i * 0)),
        "constant table": (table[i], table.at[indices].get(mode="fill")),
        "batched gather": jax.vmap(lambda row, k: row.at[k].get(mode="clip"))(x[:3], indices[:3]),
        "batched scatter": jax.vmap(lambda row, k: row.at[k].set(7))(x[:3], indices[:3]),
    }
    for mode in MODES:
        results[f"gather {mode}"] = [
            x.at[key].get(mode=mode) for key in (indices, (slice(None), indices), (indices, indices[::-1]))
        ]
        results[f"scatter {mode}"] = [x.at[i].set(5, mode=mode), x.at[1:3, j].set(x[0, :2], mode=mode)]
        for name in "add", "subtract", "multiply", "min", "max":
            results[f"{name} {mode}"] = getattr(x.at[indices], name)(x[0], mode=mode)
    return results


def reduce_exactly(x):
    results = {"argmax": [x.argmax(0), x.argmax(1), x.argmin(0), x.argmin()]}
    results["extremes"] = [x.max(0), x.min(1), x.max(), lax.cummax(x, 1), lax.cummin(x, 0, reverse=True)]
    results["sort"] = [jnp.sort(x, 0), jnp.argsort(x, 1), lax.sort((x > 0, x), num_keys=2)]
    results["logical"] = [(x > 0).any(0), (x > 0).all(1), (x > 0).max(0), (x > 0).argmin(1)]
    if x.dtype.kind != "f":
        results["arithmetic"] = [x.sum(1), x.prod(0), x.cumsum(1), lax.cumprod(x, 0), x @ x.T]
        results["bitwise"] = [f(x, (0,)) for f in (lax.reduce_and, lax.reduce_or, lax.reduce_xor)]
        results["general"] = lax.reduce((x, x), (0, 0), lambda a, b: (a[0] + b[0], a[1] | b[1]), (1,))
    return results | {"top_k": lax.top_k(x, 3)}


def reduce_approximately(x):
    cube = jnp.stack([x, x[::-1]])
    products = [
        x @ x[0],
        x.T @ x,
        jnp.einsum("bij,bkj->bik", cube, cube),
        jnp.einsum("ibj,ibj->b", cube, cube),
    ]
    return [x.sum(0), x.sum(), x.prod(0), x.cumsum(1), jax.nn.softmax(x), *products]


def sample_random_values(key, data):
    keys = jax.random.split(key, (2, 10))
    return {
        "keys": jax.tree.map(
            jax.random.key_data, (keys, jax.random.fold_in(key, data), jax.random.key(data))
        ),
        "bits": [
            jax.random.bits(key, shape, dtype) for shape, dtype in (((), "u4"), ((9, 20), "u4"), (5, "u1"))
        ],
        "batched": jax.vmap(jax.random.uniform)(keys[1]),
        "indexed": jax.random.bernoulli(keys[data % 2, data % 10], shape=(4,)),
        "missing key": jax.random.key_data(keys[0].at[jnp.array([30, 1])].get(mode="fill")),
        "constant key": jax.random.uniform(jax.random.fold_in(CONSTANT_KEY, data)),
        "legacy key": jax.random.randint(jax.random.key_data(key), (3,), -5, 50),
        "permutation": jax.random.permutation(key, 12),
        "choice": jax.random.choice(key, 6, p=jnp.arange(6) / 15),
        "normal": jax.random.normal(key, (20,)),
    }


CONSTANT_KEY = jax.random.key(2**20 + 3)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@given(data=st.data())
def test_rearrangements_match_xla(shape, data):
    assert_matches_xla(rearrange_elements, data.draw(make_array_strategy("f4", (JOB_COUNT, *shape))))


@pytest.mark.parametrize(("shape", "dtype"), list(zip(SHAPES, ["i1", "u4", "i4"], strict=True)), ids=str)
@given(seed=st.integers(0, 2**32 - 1))
def test_dynamic_indexing_matches_xla_in_and_out_of_range(shape, dtype, seed):
    rng = np.random.default_rng(seed)
    indices = rng.choice([*get_edge_values(dtype), *np.arange(-8, 24).astype(dtype)], (JOB_COUNT, 4))
    assert_matches_xla(index_dynamically, rng.integers(-99, 99, (JOB_COUNT, *shape), "i4"), indices)


@pytest.mark.parametrize(("shape", "dtype"), [((3, 4), "f4"), ((5, 7), "i4"), ((9, 20), "f4")], ids=str)
@given(seed=st.integers(0, 2**32 - 1))
def test_exact_reductions_match_xla(shape, dtype, seed):
    assert_matches_xla(
        reduce_exactly, np.random.default_rng(seed).choice(get_edge_values(dtype), (JOB_COUNT, *shape))
    )


@pytest.mark.parametrize("shape", SHAPES[::2], ids=str)
@given(seed=st.integers(0, 2**32 - 1))
def test_float_reductions_match_xla(shape, seed):
    x = np.random.default_rng(seed).standard_normal((JOB_COUNT, *shape), "f4")
    assert_matches_xla(reduce_approximately, x, rtol=1e-5, atol=1e-4)


def test_constant_index_has_the_sign_of_its_dtype_and_a_large_table_stays_lazy():
    """Against known values, as XLA's constant folding takes an unsigned index for a signed one."""

    def read_table(index):
        table = 2 * jnp.arange(20_000)
        return lax.dynamic_slice(table, (jnp.int32(-1).astype("u4"),), (1,)), table[index]

    np.testing.assert_array_equal(make_kernel_runner(read_table)(np.array([[7]], "i4")), [[[39_998]], [[14]]])


def test_compact_unrolling_matches_xla(monkeypatch):
    monkeypatch.setattr(kernel, "MAX_UNROLLED_INSTRUCTIONS", 0)
    x = np.random.default_rng(0).integers(-9, 9, (JOB_COUNT, 5, 7), "i4")
    assert_matches_xla(lambda x: (reduce_exactly(x), jnp.sort(x[0]), x[0] @ x.T), x)


@pytest.mark.parametrize("is_partitionable", [True, False])
@given(seed=st.integers(0, 2**31 - 1), data=make_array_strategy("i4", JOB_COUNT))
def test_random_numbers_match_xla(is_partitionable, seed, data):
    with jax.threefry_partitionable(is_partitionable):
        assert_matches_xla(
            sample_random_values,
            jax.random.split(jax.random.key(seed), JOB_COUNT),
            data,
            rtol=1e-5,
            atol=1e-6,
        )
