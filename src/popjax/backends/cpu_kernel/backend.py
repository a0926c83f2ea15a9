"""Decides which rollouts fit the CPU kernel, and with which executor."""

import math

from popjax.backends import base, registry
from popjax.backends.cpu_kernel.executors import KernelExecutor, SplitKernelExecutor
from popjax.backends.lanes import low_rank, planning
from popjax.backends.lanes.rollout import LaneRollout
from popjax.policies import Actor, InterpretedActor
from popjax.rollout.spec import RolloutSpec
from popjax.types import EnvParams

MIN_SERIAL_WEIGHT_COUNT, VECTOR_SIZE = 1000, 8
"""With this many weights, one member at a time is faster, if its episodes fill whole SIMD vectors."""
MIN_MATMUL_WEIGHT_COUNT, MIN_MATMUL_LANES_PER_MEMBER = 4000, 4
"""With this many weights and lanes per member, matrix products beat a copy of the weights in each lane."""
MAX_LOW_RANK_SERIAL_WEIGHT_COUNT = 8000
"""Up to this many weights, building one low-rank member at a time beats running all from their factors."""


class CpuKernelBackend(base.Backend):
    """Compiles the job queue, the environment and, if it fits, the policy into one kernel for each core."""

    def find_obstacle(self, spec: RolloutSpec, params: EnvParams, device: str | None) -> str | None:
        if device == "gpu":
            return "the CPU kernel needs device = 'cpu'"
        if not spec.env.fits_single_kernel:
            return "the environment's operations or state size do not fit the CPU kernel"
        if spec.summarizer and not spec.summarizer.fits_single_kernel:
            return "the summaries' operations or size do not fit the CPU kernel"
        # An environment with rare events gains enough from a kernel of its own, whatever the policy.
        return None if spec.env.has_rare_events else _find_actor_obstacle(spec.actor)

    def make_rollout(
        self, spec: RolloutSpec, member_count: int, episode_count: int, device: str | None
    ) -> LaneRollout:
        if spec.env.has_rare_events and low_rank.is_factoring_faster(spec):
            return _make_low_rank_rollout(spec, member_count, episode_count)
        is_serial = _is_serial_faster(spec, member_count, episode_count)
        devices, group_size, job_count = planning.divide_jobs(spec, member_count, episode_count, is_serial)
        if is_serial:
            executor = KernelExecutor(math.gcd(episode_count, planning.CPU_LANE_COUNT))
        elif _find_actor_obstacle(spec.actor):
            executor = SplitKernelExecutor(min(job_count, planning.CPU_LANE_COUNT))
        else:
            executor = KernelExecutor(planning.CPU_LANE_COUNT)
        plan = planning.LanePlan(devices, executor, group_size, backend=registry.CPU_KERNEL)
        return LaneRollout(spec, member_count, plan)


def _make_low_rank_rollout(spec: RolloutSpec, member_count: int, episode_count: int) -> LaneRollout:
    """The shared matrix products run between the environment's kernels."""
    cpu_devices = base.find_devices("cpu")
    devices, group_size, _ = low_rank.divide_members(spec, member_count, episode_count, cpu_devices)
    lane_count = low_rank.choose_cpu_lane_count(spec, member_count * episode_count)
    executor = SplitKernelExecutor(min(lane_count, planning.CPU_LANE_COUNT))
    plan = planning.LanePlan(devices, executor, group_size, backend=registry.CPU_KERNEL)
    return low_rank.LowRankRollout(spec, member_count, plan)


def is_light_workload(spec: RolloutSpec) -> bool:
    """Returns whether a step is a few hundred operations, which the CPU kernel vectorizes."""
    is_small = not spec.env.has_rare_events and spec.actor.weights_per_member < MIN_SERIAL_WEIGHT_COUNT
    return is_small and spec.env.fits_single_kernel and spec.actor.supports_lane_axis


def is_matmul_faster(spec: RolloutSpec, member_count: int, episode_count: int) -> bool:
    """Returns whether the matrix products of `xla` beat the CPU kernel on a rollout that both support."""
    if low_rank.is_factoring_faster(spec):
        is_small = spec.actor.weight_count <= MAX_LOW_RANK_SERIAL_WEIGHT_COUNT
        is_serial = is_small and _is_serial_faster(spec, member_count, episode_count)
        return not is_serial and not spec.env.has_rare_events
    is_large = spec.actor.supports_lane_axis and spec.actor.weights_per_member >= MIN_MATMUL_WEIGHT_COUNT
    if not is_large or _is_serial_faster(spec, member_count, episode_count):
        return False
    return planning.choose_lanes_per_member(spec, member_count, episode_count) >= MIN_MATMUL_LANES_PER_MEMBER


def _is_serial_faster(spec: RolloutSpec, member_count: int, episode_count: int) -> bool:
    """Returns whether all lanes should share one member's weights, and the members run in sequence."""
    is_large = spec.actor.supports_lane_axis and spec.actor.weights_per_member >= MIN_SERIAL_WEIGHT_COUNT
    return is_large and member_count > 1 and episode_count % VECTOR_SIZE == 0 and not spec.env.has_rare_events


def _find_actor_obstacle(actor: Actor) -> str | None:
    """Returns why `actor` cannot be part of the kernel, or None if it can."""
    if isinstance(actor, InterpretedActor):
        return None
    if not actor.supports_lane_axis:
        return "the policy's operations do not fit the CPU kernel"
    if (weight_count := actor.weights_per_member) >= (limit := planning.HUGE_NETWORK_WEIGHT_COUNT):
        return f"the policy has {weight_count:,} weights, and the CPU kernel takes under {limit:,}"
    return None
