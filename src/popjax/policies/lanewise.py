"""Evaluates a function of one observation on a trailing lane axis, as the built-in layers do.

`vmap` would turn each dense layer into a batch of tiny matrix products, which is slow and cannot be part of
a CPU kernel. Instead, the function's jaxpr is interpreted, with the back end's `affine` for those products.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var
from jax.interpreters import partial_eval
from jaxtyping import Array, ArrayLike, PyTree

from popjax.policies.layers import Affine, Shape, tanh
from popjax.utils.fingerprints import iterate_equations

CALL_PRIMITIVES = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"}
ELEMENTWISE_PRIMITIVES = {
    *("add", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp", "select_n"),
    *("square", "integer_pow", "pow", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "logistic"),
    *("tanh", "sin", "cos", "atan2", "erf", "erfc", "erf_inv", "floor", "ceil", "round", "is_finite"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "shift_left", "shift_right_logical"),
    *("convert_element_type", "stop_gradient", "copy"),
}
LAYOUT_PRIMITIVES = {
    *("broadcast_in_dim", "reshape", "squeeze", "slice", "split", "concatenate", "stack", "unstack"),
    "bitcast_convert_type",
}
CPU_KERNEL_PRIMITIVES = CALL_PRIMITIVES | ELEMENTWISE_PRIMITIVES | LAYOUT_PRIMITIVES
"""The primitives that are known to compile inside one CPU kernel."""


def depends_on_inputs(function: Callable, *arguments: PyTree) -> bool:
    """Returns whether any result of `function` is computed from `arguments`."""
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    _, used_inputs = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return any(used_inputs)


def _is_dense_layer(equation: Any) -> bool:
    """Returns whether `equation` multiplies a vector by a matrix."""
    if equation.primitive.name != "dot_general":
        return False
    x, kernel = (variable.aval for variable in equation.invars)
    (x_axes, kernel_axes), (batch_axes, _) = equation.params["dimension_numbers"]
    is_vector = len(x_axes) == 1 and x.shape[x_axes[0]] == x.size
    return is_vector and kernel.ndim == 2 and tuple(kernel_axes) == (0,) and not batch_axes


def supports_lanewise(jaxpr: Jaxpr) -> bool:
    """Returns whether `jaxpr` has only dense layers and primitives that compile inside one CPU kernel."""
    remaining = (equation for equation in iterate_equations(jaxpr) if not _is_dense_layer(equation))
    return all(equation.primitive.name in CPU_KERNEL_PRIMITIVES for equation in remaining)


def apply_lanewise(function: Callable, affine: Affine, lane_shape: Shape, *arguments: PyTree) -> PyTree:
    """Applies `function` to each lane. Every argument and result ends in `lane_shape`, of 0 or 1 axes."""

    def drop_lane_axes(x: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape[: x.ndim - len(lane_shape)], x.dtype)

    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*jax.tree.map(drop_lane_axes, arguments))
    results = _eval_jaxpr(traced, affine, lane_shape, jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _eval_jaxpr(traced: ClosedJaxpr, affine: Affine, lane_shape: Shape, inputs: list[Array]) -> list[Array]:
    def broadcast(constant: ArrayLike, aval: Any) -> Array:
        array = jnp.asarray(constant, aval.dtype)
        return lax.broadcast_in_dim(array, aval.shape + lane_shape, range(len(aval.shape)))

    def read_value(atom: Var | Literal) -> Array:
        return broadcast(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

    jaxpr = traced.jaxpr
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, constant in zip(jaxpr.constvars, traced.consts, strict=True):
        values[variable] = broadcast(constant, variable.aval)
    for equation in jaxpr.eqns:
        results = _eval_equation(equation, affine, lane_shape, list(map(read_value, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read_value, jaxpr.outvars))


def _eval_equation(equation: Any, affine: Affine, lane_shape: Shape, inputs: list[Array]) -> list[Array]:
    def broadcast(x: Array, aval: Any) -> Array:
        return jnp.broadcast_to(x, aval.shape + lane_shape)

    primitive, params, result = equation.primitive, equation.params, equation.outvars[0].aval
    if primitive.name in CALL_PRIMITIVES:
        return _eval_jaxpr(params.get("jaxpr") or params["call_jaxpr"], affine, lane_shape, inputs)
    if _is_dense_layer(equation):
        x, kernel = inputs
        product = affine(kernel, None, broadcast(x, equation.invars[0].aval).reshape(-1, *lane_shape))
        return [product.reshape(*result.shape, *lane_shape).astype(result.dtype)]
    if primitive.name == "tanh":
        return [tanh(broadcast(inputs[0], result).astype(jnp.float32)).astype(result.dtype)]
    if primitive.name in ELEMENTWISE_PRIMITIVES:
        return [primitive.bind(*(broadcast(x, result) for x in inputs), **params)]
    inputs = [broadcast(x, variable.aval) for x, variable in zip(inputs, equation.invars, strict=True)]
    bind = functools.partial(primitive.bind, **params)
    return jax.tree.leaves((jax.vmap(bind, -1, -1) if lane_shape else bind)(*inputs))
