"""The host target: the same IR as machine code, which XLA calls through its foreign function interface."""

import ctypes
from collections.abc import Sequence

import jax
import llvmlite.binding as llvm
from jaxtyping import Array, Int32

from popjax.backends.gpu_kernel.codegen import CODEGEN_LOCK, declare_job_function, link_modules
from popjax.backends.gpu_kernel.compiler import JOB_FUNCTION, Kernel
from popjax.backends.gpu_kernel.compiler.scalars import MATH_PREFIX

HANDLER_NAME = "handle_call"

# The structs are the leading fields of those in XLA's stable header `xla/ffi/api/c_api.h`. XLA first calls a
# handler with the metadata extension, to ask for the version of that interface, which is 0.3 here.
_HANDLER_TEMPLATE = """
    %BufferList = type {{ i64, ptr, i64, ptr, ptr }}
    %CallFrame = type {{ i64, ptr, ptr, ptr, i32, %BufferList, %BufferList }}
    %Buffer = type {{ i64, ptr, i32, ptr, i64, ptr }}
    %Extension = type {{ i64, i32, ptr, ptr }}
    %Metadata = type {{ i64, {{ i64, ptr, i32, i32 }}, i32, i64 }}

    {declaration}

    define %Buffer @load_buffer(%BufferList %list, i32 %index) {{
        %buffers = extractvalue %BufferList %list, 4
        %address = getelementptr ptr, ptr %buffers, i32 %index
        %pointer = load ptr, ptr %address
        %buffer = load %Buffer, ptr %pointer
        ret %Buffer %buffer
    }}

    define ptr @load_data(%BufferList %list, i32 %index) {{
        %buffer = call %Buffer @load_buffer(%BufferList %list, i32 %index)
        %data = extractvalue %Buffer %buffer, 3
        ret ptr %data
    }}

    define ptr @{handler_name}(ptr %frame_pointer) {{
        %frame = load %CallFrame, ptr %frame_pointer
        %extension = extractvalue %CallFrame %frame, 1
        %has_extension = icmp ne ptr %extension, null
        br i1 %has_extension, label %check_extension, label %execute
    check_extension:
        %type_address = getelementptr %Extension, ptr %extension, i32 0, i32 1
        %type = load i32, ptr %type_address
        %is_metadata = icmp eq i32 %type, 1
        br i1 %is_metadata, label %write_metadata, label %execute
    write_metadata:
        %metadata_address = getelementptr %Extension, ptr %extension, i32 0, i32 3
        %metadata = load ptr, ptr %metadata_address
        %version = getelementptr %Metadata, ptr %metadata, i32 0, i32 1
        store {{ i64, ptr, i32, i32 }} {{ i64 24, ptr null, i32 0, i32 3 }}, ptr %version
        ret ptr null
    execute:
        %operands = extractvalue %CallFrame %frame, 5
        %results = extractvalue %CallFrame %frame, 6
        {load_pointers}
        %rows = call %Buffer @load_buffer(%BufferList %operands, i32 1)
        %rows_shape = extractvalue %Buffer %rows, 5
        %length = load i64, ptr %rows_shape
        %job_count = trunc i64 %length to i32
        br label %loop
    loop:
        %job = phi i32 [0, %execute], [%next_job, %loop]
        call void @{job_function}(i32 %job, {pointers})
        %next_job = add i32 %job, 1
        %is_done = icmp sge i32 %next_job, %job_count
        br i1 %is_done, label %done, label %loop
    done:
        ret ptr null
    }}
"""

_engines: dict[str, llvm.ExecutionEngine] = {}
"""By target name. XLA cannot unregister a handler, so its code stays loaded."""


def _make_handler_source(kernel: Kernel) -> str:
    result_count = len(kernel.output_types)
    buffers = [("operands", i) for i in range(kernel.pointer_count - result_count)]
    buffers += [("results", i) for i in range(result_count)]
    return _HANDLER_TEMPLATE.format(
        declaration=declare_job_function(kernel),
        handler_name=HANDLER_NAME,
        job_function=JOB_FUNCTION,
        load_pointers="\n".join(
            f"%{name}{i} = call ptr @load_data(%BufferList %{name}, i32 {i})" for name, i in buffers
        ),
        pointers=", ".join(f"ptr %{name}{i}" for name, i in buffers),
    )


def _register_handler(kernel: Kernel) -> str:
    """Returns the custom call's target name. It identifies the IR, as JAX's compilation cache requires."""
    name = f"popjax_kernel_{kernel.digest}"
    with CODEGEN_LOCK:
        if name not in _engines:
            target = llvm.Target.from_triple(llvm.get_process_triple())
            features = llvm.get_host_cpu_features().flatten()
            machine = target.create_target_machine(llvm.get_host_cpu_name(), features, opt=2, jit=True)
            with_c_math = llvm.parse_assembly(kernel.source.replace(f'@"{MATH_PREFIX}', '@"'))
            module = link_modules(machine, _make_handler_source(kernel), HANDLER_NAME, with_c_math)
            engine = llvm.create_mcjit_compiler(module, machine)
            engine.finalize_object()
            handler = ctypes.c_void_p(engine.get_function_address(HANDLER_NAME))
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
            _engines[name] = engine
    return name


def launch_on_host(
    rows: Int32[Array, "jobs tables"], *tables: Array, kernel: Kernel, **_: int
) -> Sequence[Array]:
    """Runs the jobs one after another."""
    result_types = [jax.ShapeDtypeStruct((len(rows), *t.shape), t.dtype) for t in kernel.output_types]
    return jax.ffi.ffi_call(_register_handler(kernel), result_types)(kernel.constants, rows, *tables)
