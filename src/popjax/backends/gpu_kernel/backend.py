"""Runs a rollout as one kernel launch on each device."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from popjax import runtime
from popjax.backends import base
from popjax.backends.base import DEVICE_AXIS, Backend, ExecutionPlan, Rollout, RolloutInputs, find_devices
from popjax.backends.gpu_kernel import cuda, self_test
from popjax.backends.gpu_kernel.compiler import UnsupportedError
from popjax.backends.gpu_kernel.episode import MAX_WEIGHT_COUNT, get_episode_kernel, get_padded_size
from popjax.backends.gpu_kernel.launch import launch_kernel
from popjax.backends.registry import GPU_KERNEL
from popjax.policies import InterpretedActor
from popjax.rollout.spec import RolloutSpec, Scores
from popjax.types import EnvParams, IntScalar

FULL_LOAD_JOB_COUNT = 2**17
"""About twice the threads that a large GPU holds at once, at these register counts."""
BLOCKS_PER_MULTIPROCESSOR = 4
"""One warp for each scheduler."""
DIVERGENT_BLOCKS_PER_MULTIPROCESSOR = 8
"""For an environment with rare events, where smaller warps skip more branches."""


class GpuKernelBackend(Backend):
    """Compiles one episode into a kernel, and launches a thread for each job. It also runs on the host."""

    def find_obstacle(self, spec: RolloutSpec, params: EnvParams, device: str | None) -> str | None:
        if isinstance(spec.actor, InterpretedActor):
            return "the GPU kernel does not run interpreted policies, such as program graphs"
        first_device = find_devices(device)[0]
        if device is None and first_device.platform != "gpu":
            return "JAX finds no GPU; with device = 'cpu' the GPU kernel runs on the host"
        if failure := self_test.find_launch_failure(first_device):
            return failure
        if (weight_count := spec.actor.weight_count) > (limit := MAX_WEIGHT_COUNT):
            return f"the policy has {weight_count:,} weights, and the GPU kernel takes at most {limit:,}"
        try:
            kernel = get_episode_kernel(spec, params)
            if first_device.platform == "gpu":
                cuda.find_libdevice(kernel)
        except UnsupportedError as error:
            return str(error)
        return None

    def make_rollout(
        self, spec: RolloutSpec, member_count: int, episode_count: int, device: str | None
    ) -> Rollout:
        devices = find_devices(device)
        if devices[0].platform == "cpu":
            devices = devices[: runtime.get_core_count()]
        max_group_size = base.MAX_GPU_GROUP_WEIGHT_COUNT // spec.actor.weight_count
        max_member_count = min(FULL_LOAD_JOB_COUNT * len(devices) // episode_count, max_group_size)
        max_batch_size = max(1, max_member_count // member_count)
        plan = ExecutionPlan(tuple(devices), backend=GPU_KERNEL, max_batch_size=max_batch_size)
        return KernelRollout(spec, member_count, plan, base.choose_group_size(member_count, max_group_size))


@dataclass(frozen=True)
class KernelRollout(Rollout):
    """Consecutive threads run the episodes of one member, so that a warp loads each weight once."""

    group_size: int | None = None
    """How many members each launch builds and runs. With None, one launch runs them all."""

    @property
    def weight_copy_count(self) -> int:
        # A group's weights exist twice: as built, and padded.
        return 2 * (self.group_size or self.member_count) + super().weight_copy_count

    def estimate_bytes(self, episode_count: int) -> int:
        # Each job also has three row indices.
        return super().estimate_bytes(episode_count) + 4 * 3 * self.member_count * episode_count

    def compute_scores(self, inputs: RolloutInputs) -> Scores:
        inputs = replace(inputs, params=jax.tree.map(jnp.asarray, inputs.params))
        kernel, options = get_episode_kernel(self.spec, inputs.params), self._get_launch_options()
        reader, episode_count = inputs.reader, inputs.episode_count
        group_size, device_count = self.group_size or self.member_count, len(self.execution_plan.devices)
        job_count = group_size * episode_count

        @self.execution_plan.map_devices
        def run_groups(inputs: RolloutInputs) -> Scores:
            def run_group(first_member: IntScalar) -> Scores:
                """Runs every `device_count`th job of `group_size` members on each device."""
                members = first_member + jnp.arange(group_size, dtype=jnp.int32)
                members = jnp.minimum(members, self.member_count - 1)
                weights = jax.vmap(reader.build_member, (None, 0))(inputs.population, members)
                padding = get_padded_size(weights.shape[1]) - weights.shape[1]
                weights = jnp.pad(weights.astype(jnp.float32), ((0, 0), (0, padding)))

                jobs = jnp.arange(base.ceil_divide(job_count, device_count), dtype=jnp.int32) * device_count
                jobs += lax.axis_index(DEVICE_AXIS)
                member, episode = jnp.divmod(jobs, episode_count)
                is_valid = (jobs < job_count) & (first_member + member < self.member_count)
                is_valid &= episode < inputs.episode_limit
                if not reader.shared_episodes:
                    episode = episode * self.member_count + first_member + member
                rows = jnp.stack([jnp.where(is_valid, 0, -1), member, episode], axis=1, dtype=jnp.int32)
                params_table = jax.tree.map(lambda x: x[None], inputs.params)
                scores = launch_kernel(kernel, rows, params_table, weights, inputs.episodes, **options)
                return jax.tree.map(gather_jobs, scores)

            if self.group_size is None:
                return run_group(jnp.int32(0))
            scores = lax.map(run_group, jnp.arange(0, self.member_count, group_size, dtype=jnp.int32))
            return jax.tree.map(lambda x: lax.collapse(x, 0, 2), scores)

        def gather_jobs(values: Array) -> Array:
            return lax.collapse(lax.all_gather(values, DEVICE_AXIS, axis=1), 0, 2)[:job_count]

        def arrange_by_member(values: Array) -> Array:
            """Rearranges [jobs, ...] to [..., members, episodes]."""
            values = values.reshape(-1, episode_count, *values.shape[1:])[: self.member_count]
            return jnp.moveaxis(values, (0, 1), (-2, -1))

        return jax.tree.map(arrange_by_member, run_groups(inputs))

    def _get_launch_options(self) -> dict[str, int]:
        if (device := self.execution_plan.devices[0]).platform == "cpu":
            return {}
        is_divergent = self.spec.env.has_rare_events
        block_count = DIVERGENT_BLOCKS_PER_MULTIPROCESSOR if is_divergent else BLOCKS_PER_MULTIPROCESSOR
        min_block_count = block_count * device.core_count
        return {"architecture": cuda.get_architecture(device), "min_block_count": min_block_count}
