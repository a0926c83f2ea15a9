"""The compiler's representation of arrays, indices and element types."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from llvmlite import ir

I1, I8, I32, I64 = (ir.IntType(width) for width in (1, 8, 32, 64))
POINTER = ir.PointerType()
INT32, UINT32, UINT64 = map(np.dtype, (np.int32, np.uint32, np.uint64))

Shape = tuple[int, ...]


class UnsupportedError(Exception):
    """The function cannot run as a kernel. The message names the cause."""


def get_type(variable: Any) -> jax.core.ShapedArray:
    """Returns the shape and dtype of a jaxpr's variable or literal."""
    return variable.aval


def get_physical_dtype(dtype: Any) -> np.dtype:
    """Returns the dtype that represents `dtype` in a kernel. A Threefry key is one 64-bit integer."""
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        if dtype.name == "key<fry>":
            return UINT64
    elif np.dtype(dtype).kind in "biu" or dtype in (np.float32, np.float64):
        return np.dtype(dtype)
    raise UnsupportedError(f"the GPU kernel does not support dtype {dtype}")


def get_llvm_type(dtype: np.dtype) -> ir.Type:
    """Returns the type of an element in a register."""
    if dtype.kind == "f":
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return I1 if dtype.kind == "b" else ir.IntType(8 * dtype.itemsize)


def get_storage_type(dtype: np.dtype) -> ir.Type:
    """Returns the type of an element in memory, where XLA stores a boolean as a byte."""
    return I8 if dtype.kind == "b" else get_llvm_type(dtype)


def make_scalar(value: Any, dtype: np.dtype) -> ir.Constant:
    """Returns `value` as an LLVM constant."""
    return ir.Constant(get_llvm_type(dtype), np.asarray(value, dtype).item())


@dataclass(frozen=True)
class DynamicIndex:
    """An int32 that is known only at run time.

    Its arithmetic emits instructions, so that a lowering rule can treat it like a Python int. Division and
    remainder require a value that is not negative.
    """

    builder: ir.IRBuilder
    value: ir.Value

    def __add__(self, other: "int | DynamicIndex") -> "DynamicIndex":
        if other == 0:
            return self
        return DynamicIndex(self.builder, self.builder.add(self.value, to_value(other), flags=["nsw"]))

    def __rsub__(self, minuend: int) -> "DynamicIndex":
        return self * -1 + minuend

    def __mul__(self, factor: int) -> "DynamicIndex":
        if factor == 1:
            return self
        return DynamicIndex(self.builder, self.builder.mul(self.value, I32(int(factor)), flags=["nsw"]))

    def __floordiv__(self, divisor: int) -> "DynamicIndex":
        return DynamicIndex(self.builder, self.builder.udiv(self.value, I32(int(divisor))))

    def __mod__(self, divisor: int) -> "DynamicIndex":
        return DynamicIndex(self.builder, self.builder.urem(self.value, I32(int(divisor))))

    __radd__ = __add__


Coordinate = int | DynamicIndex
Index = tuple[Coordinate, ...]
Read = Callable[[Index], ir.Value]
"""Emits the instructions that produce the element at an index."""


def to_value(coordinate: Coordinate) -> ir.Value:
    """Returns `coordinate` as an LLVM int32."""
    return coordinate.value if isinstance(coordinate, DynamicIndex) else I32(int(coordinate))


def replace_axis(values: tuple[Any, ...], axis: int, value: Coordinate) -> tuple[Any, ...]:
    """Returns the index or the shape `values` with `value` at position `axis`."""
    return *values[:axis], value, *values[axis + 1 :]


def ravel_index(index: Sequence[Coordinate], shape: Shape) -> Coordinate:
    """Returns the row-major offset of `index`."""
    offset: Coordinate = 0
    for coordinate, length in zip(index, shape, strict=True):
        offset = offset * length + coordinate
    return offset


def unravel_index(offset: Coordinate, shape: Shape) -> Index:
    """Returns the index at the row-major `offset`. This is the inverse of `ravel_index`."""
    index: list[Coordinate] = []
    for length in reversed(shape[1:]):
        index.append(0 if length == 1 else offset % length)
        offset = offset if length == 1 else offset // length
    return (offset, *reversed(index)) if shape else ()


@dataclass(frozen=True, eq=False)
class Buffer:
    """An allocation in thread-local memory."""

    pointer: ir.Value
    byte_count: int


@dataclass(frozen=True, eq=False)
class Tensor:
    """An array as a function from an index to an element.

    It may be stored in registers or in memory, or be lazy: a view or an elementwise expression that is
    evaluated on each read, and so is fused into its consumer.

    Attributes:
        read: Emits the instructions that produce the element at an index.
        buffers: The thread-local buffers that `read` depends on.
        pointer: The address of the first element, if all are contiguous in memory.
        cost: The approximate number of arithmetic instructions that `read` emits.
    """

    shape: Shape
    dtype: np.dtype
    read: Read
    buffers: frozenset[Buffer] = frozenset()
    pointer: ir.Value | None = None
    cost: int = 0

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def buffer(self) -> Buffer | None:
        """The buffer at whose start this tensor is stored, if there is one."""
        return next((b for b in self.buffers if b.pointer is self.pointer), None)

    @classmethod
    def from_scalar(cls, value: ir.Value, dtype: np.dtype) -> "Tensor":
        """Returns a tensor of shape () that holds `value`."""
        return cls((), dtype, lambda _: value)

    def make_view(self, shape: Shape, get_source_index: Callable[[Index], Sequence[Coordinate]]) -> "Tensor":
        """Returns a lazy tensor whose element at `index` is this one's at `get_source_index(index)`."""
        return make_lazy([self], shape, self.dtype, lambda index: self.read(tuple(get_source_index(index))))


def make_lazy(sources: Sequence[Tensor], shape: Shape, dtype: np.dtype, read: Read, cost: int = 0) -> Tensor:
    """Returns a lazy tensor whose `read` reads `sources` and emits `cost` more instructions."""
    buffers = frozenset().union(*(source.buffers for source in sources))
    return Tensor(tuple(shape), dtype, read, buffers, cost=cost + sum(source.cost for source in sources))
