"""Links a kernel with a target's entry point, and optimizes it."""

import threading

import llvmlite.binding as llvm

from popjax.backends.gpu_kernel.compiler import JOB_FUNCTION, Kernel

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
llvm.initialize_native_asmparser()

CODEGEN_LOCK = threading.RLock()
"""LLVM's global context is not thread-safe, and a run compiles its validation in a second thread."""


def declare_job_function(kernel: Kernel) -> str:
    """Returns the LLVM declaration of the function that `kernel` defines."""
    return f"declare void @{JOB_FUNCTION}(i32, {', '.join(['ptr'] * kernel.pointer_count)})"


def link_modules(
    machine: llvm.TargetMachine, entry_source: str, entry_name: str, *modules: llvm.ModuleRef
) -> llvm.ModuleRef:
    """Returns the optimized module in which only `entry_name` is visible. It consumes `modules`."""
    linked = llvm.parse_assembly(entry_source)
    for module in linked, *modules:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for module in modules:
        linked.link_in(module)
    linked.verify()
    for function in linked.functions:
        if not function.is_declaration and function.name != entry_name:
            function.linkage = llvm.Linkage.internal

    # A thread is scalar code. Vectorization gains nothing, and the compiler has done its own unrolling.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(linked, builder)
    return linked
