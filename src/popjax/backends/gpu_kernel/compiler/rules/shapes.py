"""Primitives that rearrange elements at static positions. Most are views, and emit nothing."""

from collections.abc import Sequence

import numpy as np
from jax.extend.core import JaxprEqn
from llvmlite import ir

from popjax.backends.gpu_kernel.compiler import core
from popjax.backends.gpu_kernel.compiler.core import I32, INT32, DynamicIndex, Shape, Tensor
from popjax.backends.gpu_kernel.compiler.emitter import Emitter, register_rule
from popjax.backends.gpu_kernel.compiler.rules.elementwise import convert_tensor, get_result_dtype


def get_result_shape(equation: JaxprEqn) -> Shape:
    """Returns the shape of the first result of `equation`."""
    return core.get_type(equation.outvars[0]).shape


def transpose(tensor: Tensor, permutation: Sequence[int]) -> Tensor:
    """Returns a view whose axis `i` is axis `permutation[i]` of `tensor`."""
    shape, inverse = tuple(tensor.shape[axis] for axis in permutation), np.argsort(permutation)
    return tensor.make_view(shape, lambda index: [index[axis] for axis in inverse])


@register_rule("copy", "stop_gradient", "device_put", "sharding_constraint", "name", "random_clone", "stage")
def _lower_identity(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> list[Tensor]:
    return list(operands)


@register_rule("optimization_barrier")
def _lower_barrier(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> list[Tensor]:
    """Keeps LLVM from hoisting the loads of a kernel operand out of a loop, by an opaque offset."""

    def add_opaque_offset(tensor: Tensor) -> Tensor:
        if tensor.pointer is None or tensor.buffers:
            return tensor
        zero = emitter.builder.asm(ir.FunctionType(I32, [I32]), "", "=r,0", [I32(0)], side_effect=True)
        aligned_offset = DynamicIndex(emitter.builder, zero) * 16
        pointer = emitter.memory.get_address(tensor.pointer, tensor.dtype, aligned_offset)
        return emitter.memory.make_tensor(pointer, tensor.shape, tensor.dtype)

    return [add_opaque_offset(operand) for operand in operands]


@register_rule("reshape", "squeeze")
def _lower_reshape(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> Tensor:
    tensor = operands[0]
    if equation.primitive.name == "reshape" and equation.params["dimensions"] is not None:
        tensor = transpose(tensor, equation.params["dimensions"])
    return emitter.memory.reshape(tensor, get_result_shape(equation))


@register_rule("transpose")
def _lower_transpose(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> Tensor:
    return transpose(operands[0], equation.params["permutation"])


@register_rule("broadcast_in_dim")
def _lower_broadcast(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> Tensor:
    tensor, shape, axes = operands[0], get_result_shape(equation), equation.params["broadcast_dimensions"]
    if tensor.size == core.get_type(equation.outvars[0]).size and list(axes) == sorted(axes):
        return emitter.memory.reshape(tensor, shape)
    return emitter.memory.materialize(tensor).make_view(
        shape, lambda index: [0 if n == 1 else index[a] for a, n in zip(axes, tensor.shape, strict=True)]
    )


@register_rule("tile")
def _lower_tile(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> Tensor:
    tensor, shape = emitter.memory.materialize(operands[0]), get_result_shape(equation)
    return tensor.make_view(shape, lambda index: [i % n for i, n in zip(index, tensor.shape, strict=True)])


@register_rule("rev")
def _lower_reverse(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> Tensor:
    shape, axes = operands[0].shape, equation.params["dimensions"]
    return operands[0].make_view(
        shape, lambda index: [shape[a] - 1 - i if a in axes else i for a, i in enumerate(index)]
    )


@register_rule("slice")
def _lower_slice(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> Tensor:
    tensor, shape = operands[0], get_result_shape(equation)
    starts, strides = equation.params["start_indices"], equation.params["strides"]
    if strides is None or set(strides) <= {1}:
        return emitter.memory.slice(tensor, starts, shape)
    return tensor.make_view(shape, lambda index: [i * strides[a] + starts[a] for a, i in enumerate(index)])


@register_rule("split", "unstack")
def _lower_split(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> list[Tensor]:
    memory, tensor, axis = emitter.memory, operands[0], equation.params["axis"]
    lengths = [int(length) for length in equation.params.get("sizes", [1] * len(equation.outvars))]
    parts, starts = [], [0] * len(tensor.shape)
    for length, variable in zip(lengths, equation.outvars, strict=True):
        window = memory.slice(tensor, tuple(starts), core.replace_axis(tensor.shape, axis, length))
        parts.append(memory.reshape(window, core.get_type(variable).shape))
        starts[axis] += length
    return parts


@register_rule("concatenate", "stack")
def _lower_concatenate(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> Tensor:
    memory, shape, is_stack = emitter.memory, get_result_shape(equation), equation.primitive.name == "stack"
    axis = equation.params["axis" if is_stack else "dimension"]
    result, starts = memory.allocate(shape, operands[0].dtype), [0] * len(shape)
    for operand in operands:
        part = memory.reshape(operand, core.replace_axis(shape, axis, 1)) if is_stack else operand
        memory.copy(part, result, starts)
        starts[axis] += part.shape[axis]
    return result


@register_rule("pad")
def _lower_pad(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> Tensor:
    """Negative padding crops, so only the elements that lie inside the result are copied."""
    memory, (tensor, padding_value), shape = emitter.memory, operands, get_result_shape(equation)
    result = memory.clone(padding_value.make_view(shape, lambda _: ()))
    sources, targets = [], []
    for axis, (low, _, interior) in enumerate(equation.params["padding_config"]):
        stride, length, padded_length = interior + 1, tensor.shape[axis], shape[axis]
        sources.append(range(max(0, -(low // stride)), min(length, -((low - padded_length) // stride))))
        targets.append((low + sources[-1].start * stride, stride))
    for index in emitter.loops.iterate(tuple(map(len, sources))):
        value = tensor.read(tuple(i + kept.start for i, kept in zip(index, sources, strict=True)))
        target_index = [i * stride + start for i, (start, stride) in zip(index, targets, strict=True)]
        memory.write(result, target_index, value)
    return result


@register_rule("iota")
def _lower_iota(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> Tensor:
    axis = equation.params["dimension"]
    indices = Tensor(get_result_shape(equation), INT32, lambda index: core.to_value(index[axis]))
    return convert_tensor(emitter, indices, get_result_dtype(equation))


@register_rule("empty", "empty2")
def _lower_empty(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> Tensor:
    zero = emitter.memory.make_constant(0, equation.outvars[0].aval.update(shape=()))
    return zero.make_view(get_result_shape(equation), lambda _: ())
