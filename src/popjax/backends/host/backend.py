"""The host back end, which runs a `HostEnv`'s episodes in worker processes."""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from popjax.backends.base import Backend, ExecutionPlan, Rollout, RolloutInputs, find_actor_devices
from popjax.backends.host import export, worker_pool
from popjax.backends.host.messages import EpisodeResult, RolloutRequest
from popjax.backends.registry import HOST
from popjax.rollout.host_env import HostEnv
from popjax.rollout.population_reader import ROW_READER
from popjax.rollout.spec import EpisodeSeeds, RolloutSpec, Scores
from popjax.types import EnvParams, HostWeights
from popjax_envs.base import MAX_EPISODE_STEPS


class HostBackend(Backend):
    """Steps a `HostEnv` in a worker process for each core. The plan's device holds only the learner."""

    def find_obstacle(self, spec: RolloutSpec, params: EnvParams, device: str | None) -> str | None:
        return None if isinstance(spec.env, HostEnv) else "the environment is written in JAX"

    def make_rollout(
        self, spec: RolloutSpec, member_count: int, episode_count: int, device: str | None
    ) -> "HostRollout":
        devices = tuple(find_actor_devices(spec.actor, device)[:1])
        reason = f"{cast(HostEnv, spec.env).name} is not written in JAX"
        return HostRollout(spec, member_count, ExecutionPlan(devices, backend=HOST, reason=reason))


class HostRollout(Rollout):
    """Submits a job for each episode of each member to the worker pool."""

    is_eager = True

    def compute_scores(self, inputs: RolloutInputs) -> Scores:
        def to_scores(result: EpisodeResult) -> PyTree:
            frame_counts = dict.fromkeys(self.spec.env.info_names, np.int32(result.frame_count))
            info = {**result.accumulators, **frame_counts}
            return np.float32(result.episode_return), np.int32(result.step_count), info

        def stack_jobs(*values: np.ndarray) -> np.ndarray:
            """Returns the shape `(..., members, episodes)`. Jobs are ordered by episode, then by member."""
            stacked = np.stack(values, axis=-1)
            return stacked.reshape(*stacked.shape[:-1], -1, self.member_count).swapaxes(-1, -2)

        results = self.run_jobs(inputs)
        with np.errstate(over="ignore"):  # A return beyond the range of float32 becomes infinite.
            return Scores(*jax.tree.map(stack_jobs, *map(to_scores, results)))

    def run_jobs(self, inputs: RolloutInputs, frame_interval: int = 0) -> list[EpisodeResult]:
        """Returns each job's result, ordered by episode and then by member."""
        env = cast(HostEnv, self.spec.env)
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((inputs.population, inputs.episodes))):
            raise TypeError(f"{env.name} steps on the host, so it cannot run under jit, scan or vmap")
        seeds = (np.reshape(x, (inputs.episode_count, -1))[: inputs.episode_limit] for x in inputs.episodes)
        jobs = np.stack(np.broadcast_arrays(np.arange(self.member_count), *seeds), axis=-1).reshape(-1, 3)
        # The round trip gives each leaf the dtype that JAX would use for it.
        population = jax.tree.map(lambda x: np.asarray(jnp.asarray(x)), inputs.population)
        leaves, treedef = jax.tree.flatten(population)
        leaf_types = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        request = RolloutRequest(
            make_env=env.factory,
            cache_key=env.cache_key,
            codec=env.codec,
            has_stateless_reset=env.has_stateless_reset,
            any_reward_is_progress=env.any_reward_is_progress,
            programs=export.export_programs(self.spec, inputs.reader.build_member, treedef, leaf_types),
            jobs=jobs,
            max_steps=env.get_step_limit(inputs.params) or MAX_EPISODE_STEPS,
            stall_timeout_steps=self.spec.stall_timeout_steps,
            frame_interval=frame_interval,
            make_accumulator=self.spec.make_host_accumulator,
        )
        with worker_pool.keep_worker_pool(len(jobs)) as pool:
            return pool.run_jobs(env, request, leaves)


def record_episode(
    spec: RolloutSpec, params: EnvParams, weights: HostWeights, episode: EpisodeSeeds, frame_interval: int = 0
) -> EpisodeResult:
    """Runs one episode of one member in a worker process.

    Args:
        spec: What to compute. Its `env` is a `HostEnv`.
        params: The environment's parameters.
        weights: The member's flat weight vector.
        episode: The episode's two scalar seeds.
        frame_interval: The number of steps between rendered images. 0 renders none.
    """
    inputs = RolloutInputs(np.atleast_2d(weights), np.int32(1), params, episode, ROW_READER, episode_count=1)
    return HostBackend().make_rollout(spec, 1, 1, device=None).run_jobs(inputs, frame_interval)[0]
