"""The CUDA target: PTX, which XLA launches as a custom call."""

import contextlib
import functools
import hashlib
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import llvmlite
import llvmlite.binding as llvm
import numpy as np
from cuda import pathfinder
from jaxtyping import Array, Int32

from popjax.backends.base import ceil_divide
from popjax.backends.gpu_kernel.codegen import CODEGEN_LOCK, declare_job_function, link_modules
from popjax.backends.gpu_kernel.compiler import JOB_FUNCTION, Kernel, UnsupportedError
from popjax.backends.gpu_kernel.compiler.scalars import MATH_PREFIX
from popjax.types import Device

PTX_CALL_TARGET = "__gpu$xla.gpu.ptx"
"""Internal to XLA. It passes the operands and then the results as pointers."""
ENTRY_NAME = "rollout"
DEFAULT_ARCHITECTURE = 80
"""The driver compiles this PTX for any later GPU."""
MAX_BLOCK_SIZE = 64


def get_architecture(device: Device) -> int:
    """Returns the compute capability to generate PTX for, such as 80."""
    if device.platform == "cpu":
        return DEFAULT_ARCHITECTURE
    return min(DEFAULT_ARCHITECTURE, int(device.compute_capability.replace(".", "")))


def find_libdevice(kernel: Kernel) -> Path | None:
    """Returns NVIDIA's math library if `kernel` needs it.

    Raises:
        UnsupportedError: If it is needed and not installed.
    """
    if MATH_PREFIX not in kernel.source:
        return None
    try:
        return Path(pathfinder.find_bitcode_lib("device"))
    except pathfinder.BitcodeLibNotFoundError as error:
        raise UnsupportedError("NVIDIA's libdevice is missing; popjax's `cuda` extra installs it") from error


def _make_entry_source(kernel: Kernel) -> str:
    indices = range(kernel.pointer_count)
    parameters = ", ".join(f"ptr addrspace(1) noalias align 16 %global{i}" for i in indices)
    casts = "\n".join(f"%pointer{i} = addrspacecast ptr addrspace(1) %global{i} to ptr" for i in indices)
    # The alignment, which does not survive the cast, lets LLVM merge adjacent loads.
    alignments = ", ".join(f'"align"(ptr %pointer{i}, i64 16)' for i in indices)
    return f"""
        {declare_job_function(kernel)}
        define ptx_kernel void @{ENTRY_NAME}({parameters}) {{
            %block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
            %block_size = call i32 @llvm.nvvm.read.ptx.sreg.ntid.x()
            %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
            %first_job = mul nuw nsw i32 %block, %block_size
            %job = add nuw nsw i32 %first_job, %thread
            {casts}
            call void @llvm.assume(i1 true) [{alignments}]
            call void @{JOB_FUNCTION}(i32 %job, {", ".join(f"ptr %pointer{i}" for i in indices)})
            ret void
        }}
    """


def generate_ptx(kernel: Kernel, architecture: int = DEFAULT_ARCHITECTURE) -> str:
    """Compiles `kernel` for the compute capability `architecture`, such as 80, without any cache."""
    with CODEGEN_LOCK:
        target = llvm.Target.from_triple("nvptx64-nvidia-cuda")
        machine = target.create_target_machine(f"sm_{architecture}", "+ptx80", opt=2, codemodel="default")
        # PTX's own conversion saturates too. LLVM would wrap it in five more instructions.
        modules = [llvm.parse_assembly(kernel.source.replace("llvm.fptosi.sat.i32.f32", "llvm.nvvm.f2i.rz"))]
        if libdevice := find_libdevice(kernel):
            modules.append(llvm.parse_bitcode(libdevice.read_bytes()))
        return machine.emit_assembly(link_modules(machine, _make_entry_source(kernel), ENTRY_NAME, *modules))


def _get_cache_directory() -> Path | None:
    config: Any = jax.config
    directory = config.jax_enable_compilation_cache and config.jax_compilation_cache_dir
    return Path(directory) if directory and "://" not in directory else None


@functools.lru_cache(maxsize=64)
def get_ptx(kernel: Kernel, architecture: int) -> str:
    """Caches `generate_ptx` in memory, and on disk if JAX's compilation cache has a directory."""
    if (directory := _get_cache_directory()) is None:
        return generate_ptx(kernel, architecture)
    entry_source = _make_entry_source(kernel)
    inputs = kernel.digest, entry_source, architecture, llvmlite.__version__, find_libdevice(kernel)
    path = directory / f"popjax-{hashlib.sha256(repr(inputs).encode()).hexdigest()}.ptx.zlib"
    with contextlib.suppress(OSError, zlib.error):  # the checksum rejects a file that is partly written
        return zlib.decompress(path.read_bytes()).decode()
    ptx = generate_ptx(kernel, architecture)
    with contextlib.suppress(OSError):  # a full or read-only disk only makes the next process recompile
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(zlib.compress(ptx.encode()))
    return ptx


def launch_on_gpu(
    rows: Int32[Array, "jobs tables"], *tables: Array, kernel: Kernel, architecture: int, min_block_count: int
) -> Sequence[Array]:
    """Runs one thread for each job.

    A warp executes the union of its threads' branches. So if there are too few jobs to fill the GPU, blocks
    shrink, down to a single thread, until there are `min_block_count` of them.
    """
    job_count = len(rows)
    block_size = min(MAX_BLOCK_SIZE, 1 << max(0, (job_count // min_block_count).bit_length() - 1))
    block_count = ceil_divide(job_count, block_size)
    rows = jnp.pad(rows, ((0, block_count * block_size - job_count), (0, 0)), constant_values=-1)
    result_types = [jax.ShapeDtypeStruct((len(rows), *t.shape), t.dtype) for t in kernel.output_types]
    dimensions = {"grid_x": block_count, "grid_y": 1, "grid_z": 1}
    dimensions |= {"block_x": block_size, "block_y": 1, "block_z": 1}
    results = jax.ffi.ffi_call(PTX_CALL_TARGET, result_types)(
        kernel.constants,
        rows,
        *tables,
        name=ENTRY_NAME,
        kernel_type="ptx",
        kernel_data=get_ptx(kernel, architecture),
        shared_mem_bytes=np.int32(0),
        **{name: np.int32(size) for name, size in dimensions.items()},
    )
    return [result[:job_count] for result in results]
