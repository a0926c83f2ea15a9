"""Decides where arrays live: in registers, in thread-local buffers or in the kernel's constant pool.

A jaxpr has value semantics, so a buffer is updated in place, or reused, only if no live tensor depends on it.
"""

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from llvmlite import ir

from popjax.backends.gpu_kernel.compiler import core
from popjax.backends.gpu_kernel.compiler.core import Buffer, Coordinate, DynamicIndex, Index, Shape, Tensor
from popjax.backends.gpu_kernel.compiler.loops import MAX_UNROLL_FACTOR, LoopBuilder

MAX_REGISTER_ARRAY_SIZE = 16
"""A dynamic index into registers costs one select for each element."""
MAX_UNROLLED_COST = 1024
"""A lazy tensor that costs more in total is evaluated in a loop."""
ALIGNMENT = 16
"""In bytes: the widest load of a GPU thread."""


class Memory:
    """The memory of one kernel under construction.

    Attributes:
        constants: The bytes of large constants, which the kernel takes as an operand.
    """

    def __init__(self, loops: LoopBuilder, constants_pointer: ir.Value) -> None:
        self._loops, self._builder = loops, loops.builder
        self._constants_pointer = constants_pointer
        self.constants = bytearray(ALIGNMENT)  # an operand may not be empty
        self._constant_offsets: dict[bytes, int] = {}
        self._pool: list[Buffer] = []
        self._live: list[Collection[Tensor]] = []
        self._temporaries: list[list[Tensor]] = []

    @property
    def local_bytes(self) -> int:
        """An upper bound, as LLVM moves a buffer that has only static indices into registers."""
        return sum(buffer.byte_count for buffer in self._pool)

    @contextlib.contextmanager
    def keep_live(self, tensors: Collection[Tensor]) -> Iterator[None]:
        """Protects the buffers of `tensors`, which may change, and those allocated in the block."""
        self._temporaries.append([])
        self._live += [tensors, self._temporaries[-1]]
        yield
        del self._live[-2:], self._temporaries[-1]

    def _count_references(self, buffer: Buffer) -> int:
        return sum(buffer in tensor.buffers for tensors in self._live for tensor in tensors)

    def get_address(self, pointer: ir.Value, dtype: np.dtype, offset: Coordinate) -> ir.Value:
        """Returns the address that is `offset` elements after `pointer`."""
        if offset == 0:
            return pointer
        element_type = core.get_storage_type(dtype)
        return self._builder.gep(pointer, [core.to_value(offset)], inbounds=True, source_etype=element_type)

    def make_tensor(
        self, pointer: ir.Value, shape: Shape, dtype: np.dtype, buffers: frozenset[Buffer] = frozenset()
    ) -> Tensor:
        """Returns the contiguous array at `pointer`."""

        def read(index: Index) -> ir.Value:
            address = self.get_address(pointer, dtype, core.ravel_index(index, shape))
            value = self._builder.load(address, typ=core.get_storage_type(dtype))
            return self._builder.trunc(value, core.I1) if dtype.kind == "b" else value

        return Tensor(tuple(shape), dtype, read, buffers, pointer)

    def make_constant(self, value: Any, aval: Any) -> Tensor:
        """Embeds `value` in the instructions if it is small, and otherwise in the constant pool."""
        if isinstance(value, jax.core.Tracer):
            raise core.UnsupportedError("the environment or the policy closes over a traced value")
        dtype = core.get_physical_dtype(aval.dtype)
        if dtype != aval.dtype:
            with jax.ensure_compile_time_eval():
                value = np.ascontiguousarray(jax.random.key_data(value)).view(dtype)
        array = np.asarray(value).astype(dtype).reshape(aval.shape)
        if array.size <= MAX_REGISTER_ARRAY_SIZE:
            return self._make_registers([core.make_scalar(x, dtype) for x in array.flat], array.shape, dtype)

        data = array.tobytes()
        if data not in self._constant_offsets:
            self._constant_offsets[data] = len(self.constants)
            self.constants += data + bytes(-len(data) % ALIGNMENT)
        pointer = self.get_address(self._constants_pointer, np.dtype(np.uint8), self._constant_offsets[data])
        stored = self.make_tensor(pointer, array.shape, dtype)

        def read(index: Index) -> ir.Value:
            is_dynamic = any(isinstance(coordinate, DynamicIndex) for coordinate in index)
            return stored.read(index) if is_dynamic else core.make_scalar(array[index], dtype)  # type: ignore[index]

        return Tensor(array.shape, dtype, read)

    def _make_registers(self, elements: Sequence[ir.Value], shape: Shape, dtype: np.dtype) -> Tensor:
        def read(index: Index) -> ir.Value:
            if not elements:
                return core.get_llvm_type(dtype)(None)
            offset = core.ravel_index(index, shape)
            if not isinstance(offset, DynamicIndex):
                return elements[offset]
            result = elements[0]
            for position, element in enumerate(elements[1:], 1):
                is_match = self._builder.icmp_signed("==", offset.value, core.I32(position))
                result = self._builder.select(is_match, element, result)
            return result

        return Tensor(shape, dtype, read)

    def load_registers(self, tensor: Tensor) -> Tensor:
        """Reads every element of `tensor` now, so that the result depends on no buffer."""
        elements = [tensor.read(index) for index in np.ndindex(tensor.shape)]
        return self._make_registers(elements, tensor.shape, tensor.dtype)

    def allocate(self, shape: Shape, dtype: np.dtype) -> Tensor:
        """Returns an uninitialized thread-local array, live until the enclosing `keep_live` block ends."""
        size = math.prod(shape)
        byte_count, is_pooled = size * dtype.itemsize, size > MAX_REGISTER_ARRAY_SIZE
        # A short vector may have only static indices. Sharing a larger buffer would keep it out of registers.
        max_byte_count = byte_count if size <= MAX_UNROLL_FACTOR else math.inf
        candidates = (b for b in self._pool if is_pooled and byte_count <= b.byte_count <= max_byte_count)
        free_buffers = (b for b in candidates if not self._count_references(b))
        buffer = min(free_buffers, key=lambda b: b.byte_count, default=None)
        if buffer is None:
            array_type = ir.ArrayType(core.get_storage_type(dtype), size)
            buffer = Buffer(self._loops.allocate(array_type), byte_count)
            buffer.pointer.type = core.POINTER
            if is_pooled:
                buffer.pointer.align = ALIGNMENT
                self._pool.append(buffer)
        tensor = self.make_tensor(buffer.pointer, shape, dtype, frozenset([buffer]))
        self._temporaries[-1].append(tensor)
        return tensor

    def write(self, target: Tensor, index: Sequence[Coordinate], value: ir.Value) -> None:
        """Stores `value` at `index` of `target`, which must be contiguous in memory."""
        address = self.get_address(target.pointer, target.dtype, core.ravel_index(index, target.shape))
        stored_value = self._builder.zext(value, core.I8) if target.dtype.kind == "b" else value
        self._builder.store(stored_value, address)

    def copy(self, source: Tensor, target: Tensor, starts: Sequence[Coordinate] | None = None) -> None:
        """Writes `source` into the window of `target` that begins at `starts`."""
        starts = starts or [0] * len(target.shape)
        for index in self._loops.iterate(source.shape, source.size * source.cost <= MAX_UNROLLED_COST):
            self.write(target, [a + b for a, b in zip(starts, index, strict=True)], source.read(index))

    def clone(self, tensor: Tensor) -> Tensor:
        """Copies `tensor` to a new thread-local array."""
        result = self.allocate(tensor.shape, tensor.dtype)
        self.copy(tensor, result)
        return result

    def materialize(self, tensor: Tensor) -> Tensor:
        """Evaluates a lazy tensor once, for a consumer that reads its elements repeatedly."""
        return self.clone(tensor) if tensor.cost else tensor

    def acquire(self, tensor: Tensor) -> Tensor:
        """Returns a writable array with the contents of `tensor`, which must be live.

        That is `tensor` itself if it is stored in a buffer on which no other live tensor depends.
        """
        if tensor.buffer and self._count_references(tensor.buffer) == 1:
            return tensor
        return self.clone(tensor)

    def assign(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        """Copies all `sources` to their `targets` as if simultaneously: a source may depend on any target."""
        moves = [(s, t) for s, t in zip(sources, targets, strict=True) if s.buffer is not t.buffer]
        overwritten = {target.buffer for _, target in moves}
        with self.keep_live([*targets, *sources]):
            moves = [(self.clone(s) if s.buffers & overwritten else s, t) for s, t in moves]
            for source, target in moves:
                self.copy(source, target)

    def reshape(self, tensor: Tensor, shape: Shape) -> Tensor:
        """Returns a view of `tensor` with the same elements in row-major order."""
        if tensor.shape == shape:
            return tensor
        if tensor.pointer is not None:
            return self.make_tensor(tensor.pointer, shape, tensor.dtype, tensor.buffers)
        if [n for n in shape if n != 1] != [n for n in tensor.shape if n != 1]:
            return tensor.make_view(
                shape, lambda index: core.unravel_index(core.ravel_index(index, shape), tensor.shape)
            )

        def move_unit_axes(index: Index) -> list[Coordinate]:
            coordinates = (coordinate for coordinate, length in zip(index, shape, strict=True) if length != 1)
            return [0 if length == 1 else next(coordinates) for length in tensor.shape]

        return tensor.make_view(shape, move_unit_axes)

    def slice(self, tensor: Tensor, starts: Sequence[Coordinate], shape: Shape) -> Tensor:
        """Returns the window that begins at `starts`, which must be in range."""
        first_axis = next((axis for axis, length in enumerate(shape) if length != 1), len(shape))
        if tensor.pointer is not None and shape[first_axis + 1 :] == tensor.shape[first_axis + 1 :]:
            pointer = self.get_address(tensor.pointer, tensor.dtype, core.ravel_index(starts, tensor.shape))
            return self.make_tensor(pointer, shape, tensor.dtype, tensor.buffers)
        return tensor.make_view(shape, lambda index: [a + b for a, b in zip(starts, index, strict=True)])
