"""The registry of back ends. Imports no JAX."""

from popjax.registry import Entry, Registry
from popjax.utils.names import resolve_name

AUTO = "auto"
"""Requests the fastest built-in back end that supports the rollout."""
GPU_KERNEL, CPU_KERNEL, XLA, HOST = "gpu-kernel", "cpu-kernel", "xla", "host"

_BUILTIN_ENTRIES = [
    Entry(GPU_KERNEL, "popjax.backends.gpu_kernel.backend:GpuKernelBackend", "A GPU thread per episode"),
    Entry(CPU_KERNEL, "popjax.backends.cpu_kernel.backend:CpuKernelBackend", "A kernel per CPU core"),
    Entry(XLA, "popjax.backends.xla.backend:XlaBackend", "Ordinary XLA operations, on a CPU or a GPU"),
    Entry(HOST, "popjax.backends.host.backend:HostBackend", "Worker processes, for non-JAX environments"),
]
BACKENDS = Registry("backend", "popjax.backends", _BUILTIN_ENTRIES)
"""Each entry's target is a subclass of `Backend` whose constructor takes no arguments."""


def validate_backend(name: str | None) -> str:
    """Returns the canonical spelling of `name`: `AUTO`, which None also means, or a registered back end."""
    return AUTO if name is None else resolve_name("backend", name, [AUTO, *BACKENDS.names])
