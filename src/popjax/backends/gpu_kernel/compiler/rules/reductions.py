"""Primitives that combine many elements. They accumulate in index order."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jax.extend.core import JaxprEqn
from llvmlite import ir

from popjax.backends.gpu_kernel.compiler import core, scalars
from popjax.backends.gpu_kernel.compiler.core import I1, I32, DynamicIndex, Index, Tensor, UnsupportedError
from popjax.backends.gpu_kernel.compiler.emitter import Emitter, register_rule
from popjax.backends.gpu_kernel.compiler.rules.elementwise import convert_tensor, get_result_dtype
from popjax.backends.gpu_kernel.compiler.rules.shapes import get_result_shape, transpose

MAX_LAZY_REDUCTION_LENGTH = 4
"""A reduction over so few elements is fused into its consumer like an elementwise operation."""
MAX_SORT_LENGTH = 1024
"""A sort counts the smaller elements of each element, which takes quadratic time."""

BINARY_OPERATIONS = {"sum": "add", "prod": "mul"} | {op: op for op in ("max", "min", "and", "or", "xor")}
"""The scalar operation of each reduction."""
Combiner = Callable[[list[ir.Value], list[ir.Value]], list[ir.Value]]
"""Maps the accumulators and the next elements to the new accumulators."""


def _get_identity(name: str, dtype: np.dtype) -> ir.Constant:
    if name == "and":
        return core.make_scalar(~np.zeros((), dtype), dtype)
    if name not in ("max", "min"):
        return core.make_scalar(name == "prod", dtype)
    if dtype.kind in "iu":
        return core.make_scalar(np.iinfo(dtype).min if name == "max" else np.iinfo(dtype).max, dtype)
    lowest, highest = (False, True) if dtype.kind == "b" else (-np.inf, np.inf)
    return core.make_scalar(lowest if name == "max" else highest, dtype)


def _make_combiner(emitter: Emitter, name: str, dtype: np.dtype) -> Combiner:
    operation = scalars.OPERATIONS[BINARY_OPERATIONS[name]]
    return lambda totals, elements: [operation(emitter.builder, dtype, totals[0], elements[0])]


def _move_axes_last(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    return transpose(tensor, [*(axis for axis in range(len(tensor.shape)) if axis not in axes), *axes])


def _reduce(
    emitter: Emitter, tensors: list[Tensor], axes: Sequence[int], initial: list[ir.Value], combine: Combiner
) -> list[Tensor]:
    builder, tensors = emitter.builder, [_move_axes_last(tensor, axes) for tensor in tensors]
    shape, rank = tensors[0].shape, len(tensors[0].shape) - len(axes)
    results = [emitter.memory.allocate(shape[:rank], tensor.dtype) for tensor in tensors]
    accumulators = [emitter.loops.allocate(value.type) for value in initial]
    for index in emitter.loops.iterate(shape[:rank]):
        for accumulator, value in zip(accumulators, initial, strict=True):
            builder.store(value, accumulator)
        for position in emitter.loops.iterate(shape[rank:]):
            elements = [tensor.read((*index, *position)) for tensor in tensors]
            totals = combine([builder.load(accumulator) for accumulator in accumulators], elements)
            for accumulator, value in zip(accumulators, totals, strict=True):
                builder.store(value, accumulator)
        for result, accumulator in zip(results, accumulators, strict=True):
            emitter.memory.write(result, index, builder.load(accumulator))
    return results


@register_rule(*(f"reduce_{name}" for name in BINARY_OPERATIONS))
def _lower_simple_reduction(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> list[Tensor]:
    name, dtype = equation.primitive.name.removeprefix("reduce_"), operands[0].dtype
    initial, combine = [_get_identity(name, dtype)], _make_combiner(emitter, name, dtype)
    axes, shape = equation.params["axes"], get_result_shape(equation)
    tensor = _move_axes_last(operands[0], axes)
    if not 0 < (length := math.prod(tensor.shape[len(shape) :])) <= MAX_LAZY_REDUCTION_LENGTH:
        return _reduce(emitter, operands, axes, initial, combine)

    def read(index: Index) -> ir.Value:
        elements = ([tensor.read((*index, *position))] for position in np.ndindex(tensor.shape[len(shape) :]))
        return functools.reduce(combine, elements)[0]

    return [core.make_lazy([tensor] * length, shape, dtype, read, cost=length)]


@register_rule("reduce")
def _lower_general_reduction(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> list[Tensor]:
    tensors, initial = operands[: len(operands) // 2], operands[len(operands) // 2 :]

    def combine(totals: list[ir.Value], elements: list[ir.Value]) -> list[ir.Value]:
        arguments = [Tensor.from_scalar(x, t.dtype) for x, t in zip(totals + elements, operands, strict=True)]
        return [result.read(()) for result in emitter.emit_jaxpr(equation.params["jaxpr"], arguments)]

    return _reduce(emitter, tensors, equation.params["dimensions"], [x.read(()) for x in initial], combine)


@register_rule("argmax", "argmin")
def _lower_arg_extreme(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> Tensor:
    """Returns the index of the first NaN, or else of the first extreme element."""
    builder, tensor, (axis,) = emitter.builder, operands[0], equation.params["axes"]
    name = equation.primitive.name.removeprefix("arg")
    compare = functools.partial(scalars.compare, builder=builder, dtype=tensor.dtype)

    def combine(best: list[ir.Value], candidate: list[ir.Value]) -> list[ir.Value]:
        is_worse_or_equal = compare("<=" if name == "max" else ">=", x=candidate[0], y=best[0])
        keeps_best = builder.or_(is_worse_or_equal, compare("!=", x=best[0], y=best[0]))
        return [builder.select(keeps_best, old, new) for old, new in zip(best, candidate, strict=True)]

    positions = Tensor(tensor.shape, core.INT32, lambda index: core.to_value(index[axis]))
    initial = [_get_identity(name, tensor.dtype), I32(0)]
    _, result = _reduce(emitter, [tensor, positions], [axis], initial, combine)
    return convert_tensor(emitter, result, get_result_dtype(equation))


@register_rule("dot_general")
def _lower_dot_general(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> list[Tensor]:
    dtype, shape = get_result_dtype(equation), get_result_shape(equation)
    contracted_axes, batch_axes = equation.params["dimension_numbers"]
    contracted_shape = tuple(operands[0].shape[axis] for axis in contracted_axes[0])
    factors, next_axis = [], len(batch_axes[0])
    for operand, contracted, batch in zip(operands, contracted_axes, batch_axes, strict=True):
        # Each factor is broadcast to the result's shape followed by the contracted axes.
        source_axes = {axis: i for i, axis in enumerate(batch)}
        source_axes |= {axis: len(shape) + i for i, axis in enumerate(contracted)}
        for axis in sorted(set(range(len(operand.shape))) - set(source_axes)):
            source_axes[axis], next_axis = next_axis, next_axis + 1
        factors.append((emitter.memory.materialize(convert_tensor(emitter, operand, dtype)), source_axes))

    def read_product(index: Index) -> ir.Value:
        x, y = (tensor.read(tuple(index[axes[a]] for a in range(len(axes)))) for tensor, axes in factors)
        return scalars.OPERATIONS["mul"](emitter.builder, dtype, x, y)

    products = Tensor(shape + contracted_shape, dtype, read_product)
    initial, combine = [_get_identity("sum", dtype)], _make_combiner(emitter, "sum", dtype)
    return _reduce(emitter, [products], range(len(shape), len(products.shape)), initial, combine)


@register_rule("cumsum", "cumprod", "cummax", "cummin")
def _lower_cumulative(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> Tensor:
    builder, tensor, axis = emitter.builder, operands[0], equation.params["axis"]
    name, length = equation.primitive.name.removeprefix("cum"), tensor.shape[axis]
    identity, combine = _get_identity(name, tensor.dtype), _make_combiner(emitter, name, tensor.dtype)
    result = emitter.memory.allocate(tensor.shape, tensor.dtype)
    accumulator = emitter.loops.allocate(identity.type)
    for row in emitter.loops.iterate(core.replace_axis(tensor.shape, axis, 1)):
        builder.store(identity, accumulator)
        for (step,) in emitter.loops.iterate((length,)):
            index = core.replace_axis(row, axis, length - 1 - step if equation.params["reverse"] else step)
            (total,) = combine([builder.load(accumulator)], [tensor.read(index)])
            builder.store(total, accumulator)
            emitter.memory.write(result, index, total)
    return result


@register_rule("sort")
def _lower_sort(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> list[Tensor]:
    """Sorts stably. As in JAX, -0 equals 0 and every NaN is last."""
    builder, memory, axis = emitter.builder, emitter.memory, equation.params["dimension"]
    if (length := operands[0].shape[axis]) > MAX_SORT_LENGTH:
        raise UnsupportedError(f"the GPU kernel sorts at most {MAX_SORT_LENGTH} elements, not {length}")
    tensors = [memory.materialize(operand) for operand in operands]

    def is_ordered_before(index: Index, other: Index) -> ir.Value:
        result = builder.icmp_signed("<", core.to_value(index[axis]), core.to_value(other[axis]))
        for key in reversed(tensors[: equation.params["num_keys"]]):
            x, y = key.read(index), key.read(other)
            is_less, is_greater = (_is_less(builder, key.dtype, a, b) for a, b in ((x, y), (y, x)))
            result = builder.select(is_less, I1(1), builder.select(is_greater, I1(0), result))
        return result

    results, rank = [memory.allocate(t.shape, t.dtype) for t in tensors], emitter.loops.allocate(I32)
    for index in emitter.loops.iterate(tensors[0].shape):
        builder.store(I32(0), rank)
        for (position,) in emitter.loops.iterate((length,)):
            is_before = is_ordered_before(core.replace_axis(index, axis, position), index)
            builder.store(builder.add(builder.load(rank), builder.zext(is_before, I32)), rank)
        target_index = core.replace_axis(index, axis, DynamicIndex(builder, builder.load(rank)))
        for result, tensor in zip(results, tensors, strict=True):
            memory.write(result, target_index, tensor.read(index))
    return results


def _is_less(builder: ir.IRBuilder, dtype: np.dtype, x: ir.Value, y: ir.Value) -> ir.Value:
    """Emits `x < y`, with NaN greater than any number."""
    is_number = scalars.compare("==", builder, dtype, x, x)
    return builder.and_(is_number, builder.not_(scalars.compare(">=", builder, dtype, x, y)))
