"""Primitives that are defined in terms of simpler ones."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from popjax.backends.gpu_kernel.compiler.core import Tensor
from popjax.backends.gpu_kernel.compiler.emitter import Emitter, register_rule

NEWTON_STEP_COUNT = 5
# Giles (2010), "Approximating the erfinv function", for single precision. XLA uses the same polynomials.
_ERF_INV_CENTRAL = (
    *(2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087),
    *(-0.00125372503, -0.00417768164, 0.246640727, 1.50140941),
)
_ERF_INV_TAIL = (
    *(-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773),
    *(-0.0076224613, 0.00943887047, 1.00167406, 2.83297682),
)


def _refine_erf_inv(x: Array, root: Array) -> Array:
    """Takes a Newton step on `log(erfc(root)) = log(1 - x)`. It is concave, so any start converges."""
    erfc = lax.erfc(root)
    return root + (lax.log(erfc) - lax.log1p(-x)) * erfc * lax.exp(root * root) * (np.pi**0.5 / 2)


def _compute_erf_inv(x: Array) -> Array:
    w = -lax.log1p(-x * x)
    if x.dtype == np.float64:
        root = lax.fori_loop(0, NEWTON_STEP_COUNT, lambda _, root: _refine_erf_inv(abs(x), root), lax.sqrt(w))
        return jnp.where(abs(x) == 1, np.inf, root) * lax.sign(x)
    is_central = w < 5
    w = jnp.where(is_central, w - 2.5, lax.sqrt(w) - 3)
    central, tail = (
        functools.reduce(lambda total, coefficient: total * w + coefficient, coefficients)  # type: ignore[arg-type,return-value]
        for coefficients in (_ERF_INV_CENTRAL, _ERF_INV_TAIL)
    )
    return jnp.where(abs(x) == 1, np.inf, jnp.where(is_central, central, tail)) * x


def _compute_integer_power(x: Array, y: int) -> Array:
    """Uses repeated squaring, in the order of JAX's own lowering."""
    if y < 0:
        return lax.div(lax.full_like(x, 1), _compute_integer_power(x, -y))
    if y < 2:
        return x if y else lax.full_like(x, 1)
    powers = [x]
    while len(powers) < y.bit_length():
        powers.append(powers[-1] * powers[-1])
    return functools.reduce(lax.mul, (power for bit, power in enumerate(powers) if y >> bit & 1))


def _compute_top_k(x: Array, k: int, axis: int = -1, **_: Any) -> tuple[Array, Array]:
    keys = x
    if x.dtype.kind == "f":  # unlike a sort, it uses the total order: -NaN < -0 < 0 < NaN
        bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
        keys = jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)
    order = jnp.argsort(keys, axis, stable=True, descending=True).astype(np.int32)
    indices = lax.slice_in_dim(order, 0, k, axis=axis)
    return jnp.take_along_axis(x, indices, axis), indices


_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "erf_inv": _compute_erf_inv,
    "integer_pow": _compute_integer_power,
    "is_finite": lambda x: abs(x) < np.inf,
    "logistic": lambda x, **_: 1 / (1 + lax.exp(-x)),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "rsqrt": lambda x, **_: 1 / lax.sqrt(x),
    "square": lambda x: x * x,
    "top_k": _compute_top_k,
}


@register_rule(*_DECOMPOSITIONS)
def _lower_decomposition(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> list[Tensor]:
    function = functools.partial(_DECOMPOSITIONS[equation.primitive.name], **equation.params)
    return emitter.emit_decomposition(function, equation, operands)
