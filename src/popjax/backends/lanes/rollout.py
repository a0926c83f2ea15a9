"""Shards the jobs of a rollout over the devices, each of which runs a job queue."""

import functools
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int32, PyTree

from popjax.backends.base import DEVICE_AXIS, Rollout, RolloutInputs, ceil_divide
from popjax.backends.lanes.binding import LaneBinding, make_lane_binding
from popjax.backends.lanes.executor import LaneBatch, LaneExecutor, LaneProgram, Status
from popjax.backends.lanes.planning import LanePlan
from popjax.rollout.spec import Act, EpisodeState, Scores
from popjax.types import IntScalar, Population
from popjax_envs.lane_ops import LaneOps


@dataclass(frozen=True)
class LaneRollout(Rollout):
    """The rollout of `xla` and `cpu-kernel`.

    A block is `executor.lanes_per_member` consecutive episodes of one member. Blocks are ordered by episode
    and then by member, because lanes in the same level tend to take the same rare branches together. The
    devices take the blocks round-robin, or whole groups of members if the plan has a `group_size`.
    """

    execution_plan: LanePlan

    @property
    def weight_copy_count(self) -> int:
        group_size = self.execution_plan.group_size or self.member_count
        if group_size == 1:
            return super().weight_copy_count
        return group_size + 3 * self.execution_plan.executor.lane_count

    def compute_scores(self, inputs: RolloutInputs) -> Scores:
        plan, device_count = self.execution_plan, len(self.execution_plan.devices)
        group_size, block_size = plan.group_size or self.member_count, plan.executor.lanes_per_member

        # Under `vmap` the rollouts run in sequence, because batching would turn every branch into a select.
        @jax.custom_batching.sequential_vmap
        @plan.map_devices
        def run_shard(inputs: RolloutInputs) -> Scores:
            device_index, zero = lax.axis_index(DEVICE_AXIS), jnp.int32(0)
            if plan.group_size is None:
                scores = self._run_group(inputs, zero, offset=device_index, stride=device_count)
                return jax.tree.map(lambda x: lax.all_gather(x, DEVICE_AXIS, axis=x.ndim)[None], scores)
            first_members = jnp.arange(0, self.member_count, group_size * device_count, dtype=jnp.int32)
            first_members += group_size * device_index
            scores = lax.map(functools.partial(self._run_group, inputs, offset=zero, stride=1), first_members)
            gather = functools.partial(lax.all_gather, axis_name=DEVICE_AXIS, axis=1)
            return jax.tree.map(lambda x: gather(x).reshape(-1, *x.shape[1:], 1), scores)

        def arrange_by_member(values: Array) -> Array:
            """Rearranges [groups, ..., jobs of a device, devices] to [..., members, episodes]."""
            group_count, *item_shape, _, block_stride = values.shape
            blocks = values.reshape(group_count, *item_shape, -1, block_size, block_stride).swapaxes(-1, -2)
            jobs = blocks.reshape(group_count, *item_shape, -1)[..., : inputs.episode_count * group_size]
            by_episode = jobs.reshape(group_count, *item_shape, -1, group_size, block_size)
            by_member = jnp.moveaxis(by_episode.swapaxes(-3, -2), 0, -4)
            return by_member.reshape(*item_shape, -1, inputs.episode_count)[..., : self.member_count, :]

        scores = run_shard(replace(inputs, params=jax.tree.map(jnp.asarray, inputs.params)))
        return jax.tree.map(arrange_by_member, scores)

    def _run_group(self, inputs: RolloutInputs, first_member: Array, offset: Array, stride: int) -> Scores:
        """Runs every `stride`th block, from the block `offset`, of the group at `first_member`."""
        spec, executor = self.spec, self.execution_plan.executor.adapt_to_compiler_options()
        params, members = inputs.params, self._load_group(inputs, first_member)
        block_size = np.int32(executor.lanes_per_member)

        def step_batch(lane_ops: LaneOps, act: Act, batch: LaneBatch) -> LaneBatch:
            step = spec.step_episode(lane_ops, act, params, batch.episode_state, executor.compile_env_call)
            # A select would become a masked store, which is slow on AMD processors.
            status = jnp.minimum(batch.status, Status.ACTIVE - step.is_done.astype(jnp.uint32))
            return batch._replace(status=status, episode_state=step.episode_state)

        def run_queue() -> Scores:
            binding = self.bind_lanes(executor, members)
            group_size = jnp.int32(binding.member_count)

            def start_job(job_index: IntScalar) -> tuple[PyTree, EpisodeState]:
                block = lax.div(job_index, block_size) * stride + offset
                episode = lax.div(block, group_size) * block_size + lax.rem(job_index, block_size)
                member = lax.rem(block, group_size)
                if not inputs.reader.shared_episodes:
                    episode = episode * self.member_count + first_member + member
                lane_params = binding.load_lane_params(member)
                return lane_params, spec.init_episode(inputs.episodes.get_episode(episode), params)

            block_count = ceil_divide(inputs.episode_limit, block_size) * group_size
            has_members = first_member < self.member_count  # The last device's group may be padding.
            job_count = jnp.where(has_members, (block_count - offset + stride - 1) // stride * block_size, 0)
            max_block_count = ceil_divide(binding.member_count * inputs.episode_count, stride * block_size)
            program = LaneProgram(start_job, binding.make_act, step_batch)
            return executor.run_queue(program, job_count, capacity=int(max_block_count * block_size))

        return executor.compile_rollout(run_queue)()

    def _load_group(self, inputs: RolloutInputs, first_member: IntScalar) -> Population:
        """Returns a group's members, stacked. The last member is repeated to fill an incomplete group."""
        group_size = self.execution_plan.group_size or self.member_count
        indices = jnp.minimum(first_member + jnp.arange(group_size, dtype=jnp.int32), self.member_count - 1)
        return self.gather_group(inputs, indices)

    def gather_group(self, inputs: RolloutInputs, indices: Int32[Array, " group"]) -> Population:
        """Returns the members at `indices`, in the form that `bind_lanes` takes."""
        if inputs.reader.gather_members:
            return inputs.reader.gather_members(inputs.population, indices)
        weights = jax.vmap(inputs.reader.build_member, (None, 0))(inputs.population, indices)
        return self.spec.actor.stack_members(weights)

    def bind_lanes(self, executor: LaneExecutor, members: Population) -> LaneBinding:
        """Connects a result of `gather_group` to the lanes of `executor`."""
        return make_lane_binding(self.spec.actor, executor, members)
