"""Compiles a JAX function to the LLVM IR of a kernel that applies it once in each thread."""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree, UInt8
from llvmlite import ir

from popjax.backends.gpu_kernel.compiler import core, rules  # noqa: F401  (registers the rules)
from popjax.backends.gpu_kernel.compiler.core import I32, I64, POINTER, Tensor, UnsupportedError
from popjax.backends.gpu_kernel.compiler.emitter import Emitter
from popjax.backends.gpu_kernel.compiler.loops import MAX_UNROLL_FACTOR
from popjax.backends.gpu_kernel.compiler.memory import Memory

JOB_FUNCTION = "run_job"
MAX_LOCAL_BYTES = 32 * 1024
"""The driver reserves this much for every thread that a GPU can hold: 8.9 GB on an H100."""
MAX_UNROLLED_INSTRUCTIONS = 25_000
"""A larger kernel is emitted again with less unrolling. NVIDIA's assembler takes superlinear time."""
COMPACT_UNROLL_FACTOR = 4
MAX_INSTRUCTIONS = 50_000
MAX_POINTER_COUNT = 500
"""CUDA limits the parameters of a kernel to 4 kB."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """Target-independent IR that defines `run_job(job, constants, rows, *tables, *outputs)`.

    Each argument of the compiled function is passed as a table: its arrays with a leading axis of rows. Job
    `j` applies the function to row `rows[j, i]` of each table `i`, and writes row `j` of the outputs. If
    `rows[j, 0]` is negative it writes zeros. So one kernel serves any number of jobs and rows.

    Attributes:
        source: The LLVM IR.
        constants: The bytes of the large constants.
        table_indices: For each flattened input array, the argument that it belongs to.
        output_types: The shape and dtype of each flattened output of one job.
        output_structure: Their pytree structure.
    """

    source: str
    constants: UInt8[np.ndarray, " bytes"]
    table_indices: tuple[int, ...]
    output_types: tuple[jax.ShapeDtypeStruct, ...]
    output_structure: Any

    @property
    def pointer_count(self) -> int:
        """The number of pointer parameters: the constants, the rows, the inputs and the outputs."""
        return 2 + len(self.table_indices) + len(self.output_types)

    @functools.cached_property
    def digest(self) -> str:
        """A hash of `source`, which identifies the kernel in caches."""
        return hashlib.sha256(self.source.encode()).hexdigest()[:32]

    def __repr__(self) -> str:
        return f"Kernel({self.digest})"


def compile_kernel(function: Callable[..., PyTree], *argument_types: PyTree) -> Kernel:
    """Compiles `function` for arguments with these shapes and dtypes.

    Raises:
        UnsupportedError: If it has a side effect, an unsupported primitive or dtype, or is too large.
    """
    jaxpr, output_tree = jax.make_jaxpr(function, return_shape=True)(*argument_types)
    if jaxpr.effects:
        raise UnsupportedError("the GPU kernel does not support side effects, such as printing or callbacks")
    table_indices = tuple(i for i, tree in enumerate(argument_types) for _ in jax.tree.leaves(tree))
    _check_limit("array operands", _count_pointers(jaxpr), MAX_POINTER_COUNT)

    for unroll_limit in MAX_UNROLL_FACTOR, COMPACT_UNROLL_FACTOR:
        try:
            job_function, memory = _emit_job_function(jaxpr, table_indices, len(argument_types), unroll_limit)
        except UnsupportedError:
            raise
        except Exception as error:  # such as a primitive whose parameters a later JAX has changed
            raise UnsupportedError(f"the GPU kernel's compiler failed with {error!r}") from error
        instruction_count = sum(len(block.instructions) for block in job_function.blocks)
        if instruction_count <= MAX_UNROLLED_INSTRUCTIONS:
            break
    _check_limit("instructions", instruction_count, MAX_INSTRUCTIONS)
    _check_limit("bytes of memory in each thread", memory.local_bytes, MAX_LOCAL_BYTES)
    output_types, output_structure = jax.tree.flatten(output_tree)
    constants = np.frombuffer(memory.constants, np.uint8)
    return Kernel(str(job_function.module), constants, table_indices, tuple(output_types), output_structure)


def _check_limit(resource: str, count: int, limit: int) -> None:
    if count > limit:
        raise UnsupportedError(f"the GPU kernel needs {count:,} {resource}, over the limit of {limit:,}")


def _count_pointers(jaxpr: Any) -> int:
    return 2 + len(jaxpr.in_avals) + len(jaxpr.out_avals)


def _emit_job_function(
    jaxpr: Any, table_indices: tuple[int, ...], table_count: int, max_unroll_factor: int
) -> tuple[ir.Function, Memory]:
    signature = ir.FunctionType(ir.VoidType(), [I32, *[POINTER] * _count_pointers(jaxpr)])
    job_function = ir.Function(ir.Module(), signature, JOB_FUNCTION)
    job_function.attributes.add("alwaysinline")
    job, constants, rows, *pointers = job_function.args
    emitter = Emitter(job_function, constants, max_unroll_factor)
    builder, memory = emitter.builder, emitter.memory

    def get_row(pointer: ir.Value, row: ir.Value, aval: Any) -> Tensor:
        dtype = core.get_physical_dtype(aval.dtype)
        offset = builder.mul(builder.zext(row, I64), I64(aval.size))
        address = builder.gep(pointer, [offset], inbounds=True, source_etype=core.get_storage_type(dtype))
        return memory.make_tensor(address, aval.shape, dtype)

    row_table = get_row(rows, job, jax.core.ShapedArray((table_count,), np.int32))
    row_indices = [row_table.read((i,)) for i in range(table_count)]
    output_pointers = pointers[len(table_indices) :]
    outputs = [get_row(p, job, aval) for p, aval in zip(output_pointers, jaxpr.out_avals, strict=True)]
    with emitter.loops.emit_if(builder.icmp_signed("<", row_indices[0], I32(0))):
        for output in outputs:
            for index in emitter.loops.iterate(output.shape, may_unroll=False):
                memory.write(output, index, core.get_llvm_type(output.dtype)(None))
    with emitter.loops.emit_if(builder.icmp_signed(">=", row_indices[0], I32(0))):
        inputs = zip(pointers, table_indices, jaxpr.in_avals, strict=False)
        results = emitter.emit_jaxpr(jaxpr, [get_row(p, row_indices[i], aval) for p, i, aval in inputs])
        for result, output in zip(results, outputs, strict=True):
            memory.copy(result, output)
    builder.ret_void()
    return job_function, memory
