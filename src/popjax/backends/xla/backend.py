"""Chooses the executor and the batch size of `xla`."""

from popjax.backends import base, registry
from popjax.backends.lanes import low_rank
from popjax.backends.lanes.planning import (
    COSTLY_STEP_LANE_COUNT,
    CPU_LANE_COUNT,
    LanePlan,
    choose_lanes_per_member,
    divide_jobs,
)
from popjax.backends.lanes.rollout import LaneRollout
from popjax.backends.xla.executors import MatmulExecutor, ScanExecutor
from popjax.policies import Actor, InterpretedActor
from popjax.rollout.spec import RolloutSpec
from popjax.types import Device, EnvParams

MAX_GPU_LANE_COUNT = 2**17
MAX_CPU_LANE_COUNT, CPU_STEPS_PER_CHUNK = 128, 8
"""These give each operation enough work to amortize its dispatch."""
MAX_CACHED_WEIGHT_COUNT = 2**16
"""The weights of the members in a batch should fit in the CPU cache."""
MAX_CACHED_INPUT_COUNT, MIN_CPU_LANE_COUNT = 2**14, 32
"""So should the observations. A narrower batch also has fewer idle lanes while the last episodes finish."""


class XlaBackend(base.Backend):
    """Supports every environment and policy that is written in JAX."""

    def find_obstacle(self, spec: RolloutSpec, params: EnvParams, device: str | None) -> None:
        return None

    def make_rollout(
        self, spec: RolloutSpec, member_count: int, episode_count: int, device: str | None
    ) -> LaneRollout:
        devices = base.find_actor_devices(spec.actor, device)
        if low_rank.is_factoring_faster(spec):
            plan = _plan_factored_batch(spec, member_count, episode_count, devices)
            return low_rank.LowRankRollout(spec, member_count, plan)
        if devices[0].platform != "cpu" or (spec.env.has_rare_events and spec.actor.supports_lane_axis):
            plan = _plan_wide_batch(spec.actor, member_count, episode_count, devices)
            return LaneRollout(spec, member_count, plan)
        return LaneRollout(spec, member_count, _plan_cpu_batch(spec, member_count, episode_count))


def _plan_wide_batch(actor: Actor, member_count: int, episode_count: int, devices: list[Device]) -> LanePlan:
    """Gives every job a lane, as far as memory allows."""
    max_member_count = base.MAX_GPU_GROUP_WEIGHT_COUNT // actor.weights_per_member
    group_size = base.choose_group_size(member_count, max_member_count)
    jobs_per_device = base.ceil_divide(member_count * episode_count, len(devices))
    job_count = group_size * episode_count if group_size else jobs_per_device
    executor = ScanExecutor(lane_count=max(1, min(job_count, MAX_GPU_LANE_COUNT, max_member_count)))
    return LanePlan(tuple(devices), executor, group_size, backend=registry.XLA)


def _plan_factored_batch(
    spec: RolloutSpec, member_count: int, episode_count: int, devices: list[Device]
) -> LanePlan:
    used_devices, group_size, job_count = low_rank.divide_members(spec, member_count, episode_count, devices)
    if devices[0].platform == "cpu":
        lane_count = low_rank.choose_cpu_lane_count(spec, member_count * episode_count)
        executor_class = ScanExecutor if spec.env.has_rare_events else MatmulExecutor
        executor = executor_class(lane_count, CPU_STEPS_PER_CHUNK)
    else:
        max_lane_count = base.MAX_GPU_GROUP_WEIGHT_COUNT // low_rank.get_weights_per_lane(spec)
        executor = ScanExecutor(lane_count=max(1, min(job_count, MAX_GPU_LANE_COUNT, max_lane_count)))
    return LanePlan(used_devices, executor, group_size, backend=registry.XLA)


def _plan_cpu_batch(spec: RolloutSpec, member_count: int, episode_count: int) -> LanePlan:
    devices, group_size, job_count = divide_jobs(spec, member_count, episode_count, is_serial=False)
    if isinstance(spec.actor, InterpretedActor):
        executor = ScanExecutor(lane_count=CPU_LANE_COUNT, steps_per_chunk=CPU_STEPS_PER_CHUNK)
        return LanePlan(devices, executor, group_size, backend=registry.XLA)

    if spec.env.has_costly_step:
        lanes_per_member, max_block_count = 1, COSTLY_STEP_LANE_COUNT
    elif (group_size or member_count) == 1:
        lanes_per_member, max_block_count = 1, MAX_CPU_LANE_COUNT
    else:
        lanes_per_member = choose_lanes_per_member(spec, member_count, episode_count)
        max_cached_member_count = MAX_CACHED_WEIGHT_COUNT // spec.actor.weights_per_member
        max_cached_lane_count = max(MAX_CACHED_INPUT_COUNT // spec.actor.input_size, MIN_CPU_LANE_COUNT)
        max_lane_count = min(MAX_CPU_LANE_COUNT, max_cached_lane_count)
        max_block_count = min(max_lane_count // lanes_per_member, max_cached_member_count)
    block_count = base.ceil_divide(job_count, lanes_per_member)
    lane_count = lanes_per_member * (base.choose_group_size(block_count, max_block_count) or block_count)
    executor = MatmulExecutor(
        lane_count,
        CPU_STEPS_PER_CHUNK,
        starts_jobs_serially=spec.env.has_costly_reset,
        lanes_per_member=lanes_per_member,
    )
    return LanePlan(devices, executor, group_size, backend=registry.XLA)
