"""Compiles the jaxpr of one thread's work to LLVM IR that is the same for a GPU and for the host."""

from popjax.backends.gpu_kernel.compiler.core import UnsupportedError
from popjax.backends.gpu_kernel.compiler.kernel import JOB_FUNCTION, Kernel, compile_kernel

__all__ = ["JOB_FUNCTION", "Kernel", "UnsupportedError", "compile_kernel"]
