"""Reads and writes at dynamic indices. Every index is clamped or checked, so no access is out of bounds."""

import contextlib
import functools
import math
from collections.abc import Sequence

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from llvmlite import ir

from popjax.backends.gpu_kernel.compiler import core, scalars
from popjax.backends.gpu_kernel.compiler.core import I1, Coordinate, DynamicIndex, Index, Shape, Tensor
from popjax.backends.gpu_kernel.compiler.emitter import Emitter, register_rule
from popjax.backends.gpu_kernel.compiler.rules.shapes import get_result_shape

DimensionNumbers = Sequence[Sequence[int]]
"""The fields of a `lax.GatherDimensionNumbers` or a `lax.ScatterDimensionNumbers`."""


def _clamp_start(
    builder: ir.IRBuilder, start: ir.Value, dtype: np.dtype, limit: int
) -> tuple[Coordinate, ir.Value]:
    """Returns `start` clamped to 0..limit, and whether it was in that range."""
    if isinstance(start, ir.Constant):
        # An LLVM constant has no sign, so a conversion may have left one that `dtype` does not have.
        constant = int(np.uint64(start.constant % 2**64).astype(dtype))
        return min(max(constant, 0), limit), I1(0 <= constant <= limit)
    high = start.type(min(limit, int(np.iinfo(dtype).max)))
    value = scalars.OPERATIONS["clamp"](builder, dtype, start.type(0), start, high)
    coordinate = DynamicIndex(builder, scalars.convert(builder, value, dtype, core.INT32)) if limit else 0
    return coordinate, builder.icmp_unsigned("<=", start, high)


def _read_starts(emitter: Emitter, starts: Sequence[Tensor], shape: Shape, window: Shape) -> list[Coordinate]:
    return [
        _clamp_start(emitter.builder, start.read(()), start.dtype, length - size)[0]
        for start, length, size in zip(starts, shape, window, strict=True)
    ]


@register_rule("dynamic_slice")
def _lower_dynamic_slice(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> Tensor:
    (tensor, *starts), window = operands, get_result_shape(equation)
    return emitter.memory.slice(tensor, _read_starts(emitter, starts, tensor.shape, window), window)


@register_rule("dynamic_update_slice")
def _lower_dynamic_update_slice(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> Tensor:
    tensor, update, *starts = operands
    result = emitter.memory.acquire(tensor)
    emitter.memory.copy(update, result, _read_starts(emitter, starts, tensor.shape, update.shape))
    return result


class _WindowLocator:
    """Maps an index of a gather's result, or of a scatter's updates, to an index of the operand.

    The two primitives have the same five dimension numbers, under different names.
    """

    def __init__(self, emitter: Emitter, numbers: DimensionNumbers, shape: Shape, indices: Tensor) -> None:
        self._builder, self._shape = emitter.builder, shape
        self._indices = emitter.memory.materialize(indices)
        self._window_axes, collapsed_axes, self._start_axes, batch_axes, indices_batch_axes = numbers
        self._batch_axes = dict(zip(batch_axes, indices_batch_axes, strict=True))
        self._operand_window_axes = [a for a in range(len(shape)) if a not in (*collapsed_axes, *batch_axes)]

    def locate(self, index: Index, index_shape: Shape) -> tuple[Index, ir.Value]:
        """Returns the operand's index with the window clamped, and whether the window was in bounds."""
        batch_index = [coordinate for axis, coordinate in enumerate(index) if axis not in self._window_axes]
        result: list[Coordinate] = [0] * len(self._shape)
        window = [1] * len(self._shape)
        for axis, window_axis in zip(self._operand_window_axes, self._window_axes, strict=True):
            result[axis], window[axis] = index[window_axis], index_shape[window_axis]
        for axis, batch_axis in self._batch_axes.items():
            result[axis] = batch_index[batch_axis]
        checks = []
        for component, axis in enumerate(self._start_axes):
            start, limit = self._indices.read((*batch_index, component)), self._shape[axis] - window[axis]
            coordinate, is_in_range = _clamp_start(self._builder, start, self._indices.dtype, limit)
            result[axis] = result[axis] + coordinate
            checks.append(is_in_range)
        return tuple(result), functools.reduce(self._builder.and_, checks or [I1(1)])


@register_rule("gather")
def _lower_gather(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> Tensor:
    tensor, indices = operands[0], emitter.memory.materialize(operands[1])
    shape, params = get_result_shape(equation), equation.params
    if math.prod(shape) > tensor.size:
        tensor = emitter.memory.materialize(tensor)
    locator = _WindowLocator(emitter, params["dimension_numbers"], tensor.shape, indices)

    def read(index: Index) -> ir.Value:
        source_index, is_in_bounds = locator.locate(index, shape)
        value = tensor.read(source_index)
        if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
            return value
        is_key = core.get_type(equation.outvars[0]).dtype != tensor.dtype
        fill_value = np.iinfo(np.uint64).max if is_key else params["fill_value"]
        return emitter.builder.select(is_in_bounds, value, core.make_scalar(fill_value, tensor.dtype))

    return core.make_lazy([tensor, indices], shape, tensor.dtype, read, cost=4)


@register_rule("scatter", *(f"scatter-{name}" for name in ("add", "sub", "mul", "min", "max")))
def _lower_scatter(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> Tensor:
    (tensor, indices, updates), params = operands, equation.params
    result = emitter.memory.acquire(tensor)
    locator = _WindowLocator(emitter, params["dimension_numbers"], tensor.shape, indices)
    is_clipped = params["mode"] == lax.GatherScatterMode.CLIP
    for index in emitter.loops.iterate(updates.shape if tensor.size else (0,)):
        target_index, is_in_bounds = locator.locate(index, updates.shape)
        with contextlib.nullcontext() if is_clipped else emitter.loops.emit_if(is_in_bounds):
            value = updates.read(index)
            if params["update_jaxpr"] is not None:
                pair = [Tensor.from_scalar(x, tensor.dtype) for x in (result.read(target_index), value)]
                value = emitter.emit_jaxpr(params["update_jaxpr"], pair)[0].read(())
            emitter.memory.write(result, target_index, value)
    return result
