"""The hardware and the library versions of a run and of each resume, which determine its rounding."""

import platform
from importlib import metadata
from typing import Any

import numpy as np

from popjax import runtime
from popjax.backends.base import ExecutionPlan
from popjax.config.settings import Settings
from popjax.envs.registry import ENVS

LIBRARIES = "popjax", "jax", "jaxlib", "evosax", "flax", "gymnax", "numpy", "orbax-checkpoint"

Provenance = dict[str, Any]
"""`versions` and `hardware` of `train`, and `resumes`, which maps "1", "2", ... to those of each `resume`."""


def get_library_versions(settings: Settings) -> dict[str, str]:
    """Returns the version of each installed package that can affect the results of this run."""
    versions = {name: metadata.version(name) for name in LIBRARIES}
    for name in entry.distributions if (entry := ENVS.find_entry(settings.env)) else ():
        versions |= {package.name: package.version for package in metadata.distributions(name=name)}
    return versions


def get_provenance(settings: Settings, plan: ExecutionPlan) -> Provenance:
    """Returns the versions and the hardware of this process, which trains with `plan`."""
    simd_extensions = np.show_config("dicts").get("SIMD Extensions", {}).get("found", [])
    hardware = {
        "processor": " ".join([platform.machine(), *simd_extensions]),
        "core_count": runtime.get_core_count(),
        "device_kind": plan.devices[0].device_kind,
        "device_count": len(plan.devices),
        "rollout_backend": plan.backend,
    }
    versions = {"python": platform.python_version(), **get_library_versions(settings)}
    return {"versions": versions, "hardware": hardware}


def append_resume(stored: Provenance, current: Provenance, generation: int, logged_count: int) -> Provenance:
    """Returns `stored` with a resume from `generation`, which found `logged_count` rows of metrics."""
    resumes = stored.get("resumes", {})
    record = {"generation": generation, "logged_generations": logged_count, **current}
    return stored | {"resumes": resumes | {str(len(resumes) + 1): record}}


def describe_differences(stored: Provenance, current: Provenance, generation: int) -> list[str]:
    """Lists how `current` differs from `train` and from the resumes that started before `generation`."""
    resumes = stored.get("resumes", {}).values()
    differences = {
        (section, name): f"{section}.{name} is {current[section][name]} and was {value}"
        for record in [stored, *(resume for resume in resumes if resume.get("generation", 0) < generation)]
        for section in ("hardware", "versions")
        for name, value in record.get(section, {}).items()
        if current[section].get(name, value) != value
    }
    return list(differences.values())
