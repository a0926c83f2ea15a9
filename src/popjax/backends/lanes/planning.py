"""Divides the jobs of a rollout among devices and member groups."""

import functools
import warnings
from dataclasses import dataclass
from typing import NamedTuple

from popjax import runtime
from popjax.backends.base import ExecutionPlan, ceil_divide, choose_group_size, find_devices
from popjax.backends.lanes.executor import LaneExecutor
from popjax.rollout.spec import RolloutSpec
from popjax.types import Device

CPU_LANE_COUNT = 32
"""A larger batch exceeds the CPU cache and increases branch divergence."""
COSTLY_STEP_LANE_COUNT = 16
"""A physics engine's step costs no less per lane in a wider batch, in which more lanes end up idle."""
HUGE_NETWORK_WEIGHT_COUNT = 2**15
"""A member with this many weights fills the CPU cache, so members run one at a time."""
MAX_CPU_GROUP_WEIGHT_COUNT = 2**25
"""The most weights that a CPU device builds at a time."""
MAX_LANES_PER_MEMBER = 16


@dataclass(frozen=True)
class LanePlan(ExecutionPlan):
    """The plan of a rollout in which each device runs one batch of lanes.

    Attributes:
        executor: Runs the batch.
        group_size: How many members a device builds and runs at a time. With None it holds them all.
    """

    executor: LaneExecutor
    group_size: int | None = None


class Partition(NamedTuple):
    """The devices of a rollout, its `LanePlan.group_size`, and the length of a device's job queue."""

    devices: tuple[Device, ...]
    group_size: int | None
    job_count: int


def find_cpu_devices() -> list[Device]:
    """Returns a CPU device for each usable core, and warns if JAX started with fewer."""
    devices = find_devices("cpu")
    if runtime.was_jax_initialized_first and len(devices) < runtime.get_core_count():
        _warn_of_idle_cores(len(devices))
    return devices[: runtime.get_core_count()]


def divide_jobs(spec: RolloutSpec, member_count: int, episode_count: int, is_serial: bool) -> Partition:
    """Uses as many CPU cores as the jobs can occupy. With `is_serial`, each runs one member at a time."""
    weight_count, job_count = spec.actor.weights_per_member, member_count * episode_count
    is_serial = is_serial or weight_count >= HUGE_NETWORK_WEIGHT_COUNT
    max_group_size = 1 if is_serial else MAX_CPU_GROUP_WEIGHT_COUNT // weight_count
    group_size = choose_group_size(member_count, max_group_size)
    batch_count = ceil_divide(
        job_count, COSTLY_STEP_LANE_COUNT if spec.env.has_costly_step else CPU_LANE_COUNT
    )
    shard_count = ceil_divide(member_count, group_size) if group_size else batch_count
    devices = find_cpu_devices()[:shard_count]
    queue_length = group_size * episode_count if group_size else ceil_divide(job_count, len(devices))
    return Partition(tuple(devices), group_size, queue_length)


def choose_lanes_per_member(spec: RolloutSpec, member_count: int, episode_count: int) -> int:
    """Returns how many of a member's episodes can run in lockstep and share its matrix products."""
    if member_count == 1 or spec.env.has_rare_events:
        return 1
    return max(size for size in range(1, MAX_LANES_PER_MEMBER + 1) if episode_count % size == 0)


@functools.cache
def _warn_of_idle_cores(device_count: int) -> None:
    usage = f"popjax uses {device_count} of {runtime.get_core_count()} cores"
    message = f"JAX started before popjax was imported, so {usage}; import popjax first to use them all"
    warnings.warn(message, stacklevel=9)
