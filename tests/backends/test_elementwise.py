"""Every elementwise primitive against XLA, on every dtype."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st
from jax import lax

from popjax.backends.gpu_kernel.compiler.scalars import MATH_FUNCTIONS
from tests.backends.kernels import assert_matches_xla, get_edge_values, make_array_strategy

pytestmark = pytest.mark.optimized

INTEGERS = [f"{sign}int{width}" for sign in ("", "u") for width in (8, 16, 32, 64)]
FLOATS = ["float32", "float64"]
DTYPES = ["bool", *INTEGERS, *FLOATS]
PAIR_COUNT = 900
BINARY_MATH = {"atan2", "pow", "nextafter"}


def apply_exact_operations(x, y):
    kind = x.dtype.kind
    binary, unary = ["eq", "ne", "lt", "le", "gt", "ge", "min", "max"], ["stop_gradient"]
    results = {f"to {dtype}": x.astype(dtype) for dtype in DTYPES}
    results["select"] = jnp.where(x < y, x, y)
    if kind != "b":
        binary += ["add", "sub", "mul", "div", "rem"]
        unary += ["neg", "sign", "square", *(["abs"] if kind != "u" else [])]
        results["clamp"] = lax.clamp(y, x, jnp.asarray(100, x.dtype))
        results["select_n"] = lax.select_n((x < y).astype("i4") + (x <= y), x, y, -x)
        results |= {f"power {n}": lax.integer_pow(x, n) for n in (0, 1, 2, 3)}
    if kind != "f":
        binary += ["bitwise_and", "bitwise_or", "bitwise_xor"]
        unary += ["bitwise_not"]
    if kind in "iu":
        binary += ["shift_left", "shift_right_logical", "shift_right_arithmetic"]
        unary += ["population_count", "clz"]
    if kind == "f":
        unary += ["floor", "ceil", "round", "sqrt", "is_finite"]
        results["round to even"] = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
        results["bitcast"] = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
        results |= {p.name: p.bind(x, y) for p in (lax.eq_to_p, lax.lt_to_p, lax.le_to_p)}
    results |= {name: getattr(lax, name)(x, y) for name in binary}
    return results | {name: getattr(lax, name)(x) for name in unary}


def apply_approximate_operations(x, y):
    names = {*MATH_FUNCTIONS, "rsqrt", "logistic"} & set(dir(lax))
    results = {name: getattr(lax, name)(*(x, y)[: 1 + (name in BINARY_MATH)]) for name in names}
    results |= {"x ** -3": x**-3, "x ** 7": x**7, "x ** n": x ** jnp.clip(y, -3, 3).astype("i4")}
    return results | {
        "erf_inv": lax.erf_inv(x),
        "erf_inv of tails": lax.erf_inv(x * 0 + jnp.array([0.99, -1 + 2.0**-12, 1 - 2.0**-40], x.dtype)),
    }


def make_edge_pairs(dtype):
    values = get_edge_values(dtype)
    return [np.resize(grid, PAIR_COUNT) for grid in np.meshgrid(values, values)]


@pytest.mark.parametrize("dtype", DTYPES)
@given(data=st.data())
def test_exact_operations_match_xla(dtype, data):
    with jax.enable_x64():
        assert_matches_xla(apply_exact_operations, *make_edge_pairs(dtype))
        pair = [np.resize(data.draw(make_array_strategy(dtype, 16)), PAIR_COUNT) for _ in range(2)]
        assert_matches_xla(apply_exact_operations, *pair)


@pytest.mark.parametrize("dtype", FLOATS)
@given(seed=st.integers(0, 2**32 - 1), scale=st.sampled_from([0.01, 0.5, 3, 30]))
def test_math_functions_match_xla(dtype, seed, scale):
    tolerance = {"rtol": 1e-4, "atol": 1e-4} if dtype == "float32" else {"rtol": 1e-9, "atol": 1e-9}
    pair = scale * np.random.default_rng(seed).normal(size=(2, PAIR_COUNT))
    pair[0, abs(pair[0] - pair[0].round()) < 0.05] = 0.3  # near a pole of lgamma, XLA loses digits
    with jax.enable_x64(dtype == "float64"):
        assert_matches_xla(apply_approximate_operations, *pair.astype(dtype), **tolerance)
        assert_matches_xla(apply_approximate_operations, *make_edge_pairs(dtype), **tolerance)
