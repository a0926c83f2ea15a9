"""Evaluates a network whose matrices are `LowRankMatrix` objects, without forming them.

The network's jaxpr is interpreted, so one implementation serves every module. A dense layer becomes
`x @ shared + (x @ left.T) @ right`. Under `vmap` over members, `shared` is not batched, so the first term is
one matrix product for all of them. An operation that has no rule here receives the materialized matrix.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float

from popjax.policies.actor import Actor, ActorOutput, ActorState
from popjax.policies.lanewise import CALL_PRIMITIVES
from popjax.policies.layers import MAX_UNROLLED_INPUTS, Features, Kernel, matmul_affine
from popjax.policies.low_rank import LowRankLayout, LowRankMatrix
from popjax.types import Observations
from popjax_envs.lane_ops import LaneOps

Value = Array | LowRankMatrix


def act_factored(
    actor: Actor, arrays: Mapping[str, Value], state: ActorState, observation: Observations
) -> ActorOutput:
    """Like `actor.act` for one lane, but `arrays` is a result of `LowRankLayout.perturb_arrays`."""
    return _Interpreter().act(actor, arrays, state, observation)


@functools.lru_cache(maxsize=64)
def count_weights_per_lane(actor: Actor, layout: LowRankLayout) -> int:
    """Returns the size of a member's noise plus that of the matrices that `act_factored` has to form."""
    interpreter = _Interpreter()

    def act() -> ActorOutput:
        shared = actor.unpack_weights(jnp.zeros(actor.weight_count, jnp.float32))
        arrays = layout.perturb_arrays(shared, jnp.float32(0), jnp.zeros(layout.noise_size, jnp.float32))
        state, observation = actor.init_actor_state(jnp.uint32(0)), jnp.zeros(actor.input_size, jnp.float32)
        return interpreter.act(actor, arrays, state, observation)

    jax.eval_shape(act)
    return layout.noise_size + interpreter.materialized_weight_count


class _Interpreter:
    """Evaluates a jaxpr on arrays and low-rank matrices, and counts the weights that it materializes."""

    def __init__(self) -> None:
        self.materialized_weight_count = 0

    def act(self, actor: Actor, *arguments: Any) -> ActorOutput:
        inputs, treedef = jax.tree.flatten(arguments, is_leaf=_is_low_rank)
        examples = jax.tree.unflatten(treedef, [x.shared if _is_low_rank(x) else x for x in inputs])
        act = functools.partial(actor.act, affine=_dot_affine)
        traced, shapes = jax.make_jaxpr(act, return_shape=True)(*examples)
        outputs = map(self._materialize, self._eval_jaxpr(traced, inputs))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    def _materialize(self, value: Value) -> Array:
        if not isinstance(value, LowRankMatrix):
            return value
        self.materialized_weight_count += value.shared.size
        return value.materialize()

    def _eval_jaxpr(self, traced: ClosedJaxpr, inputs: list[Value]) -> list[Value]:
        def read_value(atom: Var | Literal) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        jaxpr = traced.jaxpr
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *inputs], strict=True))
        for equation in jaxpr.eqns:
            results = self._eval_equation(equation, list(map(read_value, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read_value, jaxpr.outvars))

    def _eval_equation(self, equation: JaxprEqn, inputs: list[Any]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if name in CALL_PRIMITIVES:
            return self._eval_jaxpr(params.get("jaxpr") or params["call_jaxpr"], inputs)
        if any(map(_is_low_rank, inputs)):
            if name == "remat2":
                return self._eval_jaxpr(ClosedJaxpr(params["jaxpr"], ()), inputs)
            if (result := _apply_rule(equation, inputs)) is not None:
                return [result]
        results = equation.primitive.bind(*map(self._materialize, inputs), **params)
        return results if equation.primitive.multiple_results else [results]


def _is_low_rank(value: Any) -> bool:
    return isinstance(value, LowRankMatrix)


def _dot_affine(kernel: Kernel, bias: Features | None, x: Features) -> Features:
    """Traces to a `dot_general` for every size, whereas `matmul_affine` slices a small kernel into rows."""
    product = jnp.matmul(x, kernel, precision="highest")
    return product if bias is None else product + bias


def _apply_rule(equation: JaxprEqn, inputs: list[Any]) -> Value | None:
    """Returns the result of `equation` from the factors in `inputs`, or None if that is not possible."""
    params, first, dtype = equation.params, inputs[0], getattr(equation.outvars[0].aval, "dtype", None)
    match equation.primitive.name:
        case "dot_general" if not all(map(_is_low_rank, inputs)):
            (left_axes, right_axes), (batch_axes, _) = params["dimension_numbers"]
            if len(left_axes) != 1 or batch_axes:
                return None
            (left_axis,), (right_axis,) = left_axes, right_axes
            if _is_low_rank(first):
                return jnp.moveaxis(_contract(inputs[1], right_axis, first, left_axis), -1, 0).astype(dtype)
            return _contract(first, left_axis, inputs[1], right_axis).astype(dtype)
        case "transpose":
            return _transpose(first) if tuple(params["permutation"]) == (1, 0) else first
        case "convert_element_type" if jnp.issubdtype(params["new_dtype"], jnp.floating):
            return LowRankMatrix(*(part.astype(dtype) for part in first))
        case "concatenate" if all(map(_is_low_rank, inputs)):  # An LSTM joins the kernels of its gates.
            if params["dimension"] == 1:
                return _join_columns(inputs)
            return _transpose(_join_columns(list(map(_transpose, inputs))))
    return None


def _transpose(matrix: LowRankMatrix) -> LowRankMatrix:
    return LowRankMatrix(matrix.shared.T, matrix.right, matrix.left)


def _join_columns(matrices: list[LowRankMatrix]) -> LowRankMatrix:
    shared, left, right = zip(*matrices, strict=True)
    return LowRankMatrix(jnp.concatenate(shared, axis=1), jnp.concatenate(left), block_diag(*right))


def _contract(x: Array, x_axis: int, matrix: LowRankMatrix, matrix_axis: int) -> Array:
    """Contracts an axis of `x` with one of `matrix`, whose other axis is the last of the result."""
    multiply = functools.partial(_multiply_vector, _transpose(matrix) if matrix_axis else matrix)
    return jnp.vectorize(multiply, signature="(n)->(m)")(jnp.moveaxis(x, x_axis, -1))


def _multiply_vector(matrix: LowRankMatrix, x: Float[Array, " rows"]) -> Float[Array, " columns"]:
    # XLA's CPU compiler would move the activation function into the matrix library, which runs it slowly.
    prevent_fusion = LaneOps().prevent_fusion
    x = prevent_fusion(x)
    product, projection = matmul_affine(matrix.shared, None, x), matmul_affine(matrix.left.T, None, x)
    if len(x) > MAX_UNROLLED_INPUTS:
        product = prevent_fusion(product)
    return matmul_affine(matrix.right, product, prevent_fusion(projection))
