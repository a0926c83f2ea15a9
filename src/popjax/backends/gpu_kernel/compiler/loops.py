"""Loops over the elements of an array, unrolled where they are short."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np
from llvmlite import ir

from popjax.backends.gpu_kernel.compiler.core import I32, DynamicIndex, Index, Shape

MAX_UNROLL_FACTOR = 128
"""The most copies of a loop body, over all enclosing loops. Static indices let arrays stay in registers."""
MAX_INNER_UNROLL_FACTOR = 16
"""The same for the trailing axes of a matrix, or of a longer vector."""


class LoopBuilder:
    """Emits loops and stack allocations into `function`, unrolled at most `max_unroll_factor` times."""

    def __init__(self, function: ir.Function, max_unroll_factor: int) -> None:
        self._max_unroll_factor = max_unroll_factor
        self._entry = ir.IRBuilder(function.append_basic_block("entry"))
        self.builder = ir.IRBuilder(function.append_basic_block("start"))
        self._entry.position_before(self._entry.branch(self.builder.block))
        self._unroll_factor = 1

    def allocate(self, llvm_type: ir.Type) -> ir.AllocaInstr:
        """Allocates in the entry block, from where LLVM promotes variables to registers."""
        return self._entry.alloca(llvm_type)

    @contextlib.contextmanager
    def emit_loop(self, count: int) -> Iterator[DynamicIndex]:
        """Runs the block's instructions `count` times, which must be at least 1."""
        builder, before = self.builder, self.builder.block
        body = builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        counter = builder.phi(I32)
        yield DynamicIndex(builder, counter)
        incremented, after = builder.add(counter, I32(1), flags=["nsw"]), builder.append_basic_block()
        counter.add_incoming(I32(0), before)
        counter.add_incoming(incremented, builder.block)
        builder.cbranch(builder.icmp_signed("<", incremented, I32(count)), body, after)
        builder.position_at_end(after)

    @contextlib.contextmanager
    def emit_if(self, condition: ir.Value) -> Iterator[None]:
        """Like `IRBuilder.if_then`, whose block names grow with each use until LLVM truncates them."""
        body, after = self.builder.append_basic_block(), self.builder.append_basic_block()
        self.builder.cbranch(condition, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(after)
        self.builder.position_at_end(after)

    def iterate(self, shape: Shape, may_unroll: bool = True) -> Iterator[Index]:
        """Yields indices that cover `shape` in row-major order: static ones, or those of an emitted loop.

        The caller must exhaust the iterator, and carry values between iterations in memory.
        """
        if not math.prod(shape):
            return
        limit = max(1, self._max_unroll_factor // self._unroll_factor) if may_unroll else 1
        if may_unroll and self._unroll_factor * math.prod(shape) <= MAX_INNER_UNROLL_FACTOR:
            limit = MAX_INNER_UNROLL_FACTOR  # what fits in registers always has static indices
        if math.prod(shape) > min(limit, max(shape, default=1)):  # only a vector is unrolled whole
            limit = min(limit, MAX_INNER_UNROLL_FACTOR)
        split = next(axis for axis in range(len(shape) + 1) if math.prod(shape[axis:]) <= limit)
        with contextlib.ExitStack() as loops:
            outer = [0 if n == 1 else loops.enter_context(self.emit_loop(n)) for n in shape[:split]]
            self._unroll_factor *= math.prod(shape[split:])
            for inner in np.ndindex(shape[split:]):
                yield *outer, *inner
            self._unroll_factor //= math.prod(shape[split:])
