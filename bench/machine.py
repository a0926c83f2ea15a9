"""Describes the hardware and the library versions of a measurement."""

import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

LIBRARIES = "popjax", "jax", "jaxlib", "flax", "evosax", "gymnax", "cma", "numpy", "gymnasium", "ale-py"


def _read_cpuinfo(field_name: str) -> str:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(field_name)), "")


def has_avx512() -> bool:
    """Returns whether the processor supports AVX-512."""
    return "avx512f" in _read_cpuinfo("flags").split()


def describe_machine(gpu_name: str | None) -> dict[str, Any]:
    """Returns the hardware description that reports and `settings.json` store."""
    return {
        "processor": _read_cpuinfo("model name") or platform.processor() or platform.machine(),
        "avx512": has_avx512(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "card": gpu_name,
    }


def get_versions() -> dict[str, str]:
    """Returns the versions of Python and of the installed `LIBRARIES`."""
    distributions = {name: next(iter(metadata.distributions(name=name)), None) for name in LIBRARIES}
    versions = {name: distribution.version for name, distribution in distributions.items() if distribution}
    return {"python": platform.python_version(), **versions}
