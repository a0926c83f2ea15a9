"""The rollout of low-rank members: the lanes share each matrix, and hold only their members' factors."""

import functools
import math
from dataclasses import dataclass, replace
from typing import cast

import jax
from jaxtyping import Array, Int32

from popjax.backends import base
from popjax.backends.lanes import planning
from popjax.backends.lanes.binding import LaneBinding
from popjax.backends.lanes.executor import LaneExecutor
from popjax.backends.lanes.rollout import LaneRollout
from popjax.policies.factored import act_factored, count_weights_per_lane
from popjax.policies.low_rank import LowRankMatrix, LowRankMembers
from popjax.rollout.spec import Act, RolloutSpec
from popjax.types import Device, Population
from popjax.utils.loops import get_row

MIN_FACTORED_WEIGHT_COUNT = 2000
"""A smaller network runs faster from each member's own weights."""
MIN_COMPRESSION_RATIO = 2
"""The factors must be this many times smaller than the weights, or else they save no memory traffic."""
MAX_LANE_COUNT = 128
"""More lanes make a shared matrix product more efficient, but more of them idle when the queue runs out."""
MAX_BATCH_WEIGHT_COUNT = 2**20
"""The factors of the members in a batch should fit in the last-level CPU cache."""


def get_weights_per_lane(spec: RolloutSpec) -> int:
    """Returns how many values a lane holds of its member, if low-rank members run from their factors."""
    layout = spec.low_rank_layout
    return spec.actor.weights_per_member if layout is None else count_weights_per_lane(spec.actor, layout)


def is_factoring_faster(spec: RolloutSpec) -> bool:
    """Returns whether the members are low-rank, and run faster from their factors than from their weights."""
    if spec.low_rank_layout is None or spec.actor.weight_count < MIN_FACTORED_WEIGHT_COUNT:
        return False
    return MIN_COMPRESSION_RATIO * get_weights_per_lane(spec) <= spec.actor.weight_count


def choose_cpu_lane_count(spec: RolloutSpec, job_count: int) -> int:
    """Returns a power of 2 that grows as the square root of `job_count`, the jobs of all devices.

    The rounding of a matrix product depends on its number of rows, so the device count must not affect this.
    """
    max_lane_count = planning.COSTLY_STEP_LANE_COUNT if spec.env.has_costly_step else MAX_LANE_COUNT
    lane_count = min(4 * math.isqrt(job_count), job_count, max_lane_count)
    lane_count = min(lane_count, MAX_BATCH_WEIGHT_COUNT // get_weights_per_lane(spec))
    return 2 ** (max(lane_count, 1).bit_length() - 1)


def divide_members(
    spec: RolloutSpec, member_count: int, episode_count: int, devices: list[Device]
) -> planning.Partition:
    """Gives each device its own groups of members, so that it generates only their noise."""
    is_cpu = devices[0].platform == "cpu"
    devices = (planning.find_cpu_devices() if is_cpu else devices)[:member_count]
    max_weight_count = planning.MAX_CPU_GROUP_WEIGHT_COUNT if is_cpu else base.MAX_GPU_GROUP_WEIGHT_COUNT
    members_per_device = base.ceil_divide(member_count, len(devices))
    group_size = base.choose_group_size(members_per_device, max_weight_count // get_weights_per_lane(spec))
    group_size = group_size or members_per_device
    return planning.Partition(tuple(devices), group_size, group_size * episode_count)


@dataclass(frozen=True)
class LowRankRollout(LaneRollout):
    """Requires a `RolloutSpec.low_rank_layout`, and a reader that has `gather_factors`."""

    def adapt_to_shard(self, member_count: int, global_plan: base.ExecutionPlan) -> base.Rollout:
        plan = self.execution_plan
        if plan.devices[0].platform == "cpu":  # The same number of lanes gives the same rounding.
            plan = replace(plan, executor=cast(planning.LanePlan, global_plan).executor)
        return replace(self, member_count=member_count, execution_plan=plan)

    def count_weight_words(self) -> int:
        plan = self.execution_plan
        copy_count = (plan.group_size or self.member_count) + 3 * plan.executor.lane_count
        return 2 * self.spec.actor.weight_count + copy_count * get_weights_per_lane(self.spec)

    def gather_group(self, inputs: base.RolloutInputs, indices: Int32[Array, " group"]) -> Population:
        if inputs.reader.gather_factors is None:
            raise ValueError(
                "a rollout with a low_rank_layout needs a reader whose gather_factors is not None"
            )
        return inputs.reader.gather_factors(inputs.population, indices)

    def bind_lanes(self, executor: LaneExecutor, members: LowRankMembers) -> LaneBinding:
        actor, layout = self.spec.actor, self.spec.low_rank_layout
        assert layout is not None
        act, shared_arrays = functools.partial(act_factored, actor), actor.unpack_weights(members.mean)

        def load_arrays(member_index: Int32[Array, ""]) -> dict[str, Array | LowRankMatrix]:
            scale, noise = get_row(members.scales, member_index), get_row(members.noise, member_index)
            return layout.perturb_arrays(shared_arrays, scale, noise)

        def make_act(member_indices: Int32[Array, "*lanes"], _: Array) -> Act:
            if not member_indices.ndim:  # The executor maps over the lanes itself.
                return functools.partial(act, load_arrays(member_indices))
            axes = dict.fromkeys(shared_arrays) | layout.member_axes
            arrays = jax.vmap(load_arrays, out_axes=axes)(member_indices)
            return functools.partial(jax.vmap(act, (axes, -1, -1), -1), arrays)

        return LaneBinding(lambda member_index: member_index, make_act, len(members.scales))
