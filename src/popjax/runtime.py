"""Configures JAX before it starts. A compiled kernel uses one core, so each core becomes a CPU device."""

import functools
import os
import sys

import loky

COLLECTIVE_TIMEOUT_FLAG = "--xla_cpu_collective_call_warn_stuck_timeout_seconds"

was_jax_initialized_first = False
"""Whether JAX had already started when popjax was imported."""


@functools.cache
def get_core_count() -> int:
    """Returns the number of cores that the CPU affinity and a container's quota allow.

    The result is cached, as JAX's device count is also fixed at start-up.
    """
    return loky.cpu_count()


def request_cpu_devices() -> None:
    """Requests one JAX CPU device for each core, unless the user has configured a device count.

    This does not import JAX, which takes over a second.
    """
    global was_jax_initialized_first
    if "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", ""):
        return
    if (jax := sys.modules.get("jax")) is None:
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(get_core_count()))
    elif jax.config.jax_num_cpu_devices < 0:
        try:
            jax.config.update("jax_num_cpu_devices", get_core_count())
        except RuntimeError:
            was_jax_initialized_first = True


def disable_collective_timeout() -> None:
    """Stops XLA from aborting the process when a device waits a minute for another to finish its episodes.

    Only `XLA_FLAGS` sets this timeout. A value that does not start with `-` is the path of a flag file, and
    is left unchanged.
    """
    flags = os.environ.get("XLA_FLAGS", "").strip()
    if COLLECTIVE_TIMEOUT_FLAG not in flags and flags[:1] in ("", "-"):
        os.environ["XLA_FLAGS"] = f"{flags} {COLLECTIVE_TIMEOUT_FLAG}={10**9}".strip()
