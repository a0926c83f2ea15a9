"""A rollout of which each process runs a shard on its local devices. Only the scores cross the network."""

import functools
from dataclasses import dataclass, replace

import jax
import numpy as np
from jaxtyping import Array, Int32

from popjax.backends import compilation, selection
from popjax.backends.base import Rollout, RolloutInputs
from popjax.distributed.process_group import get_process_group
from popjax.rollout.spec import Scores


def distribute_rollout(rollout: Rollout) -> Rollout:
    """Returns `rollout`, sharded over the processes of the cluster if there is more than one."""
    if get_process_group().size == 1:
        return rollout
    return DistributedRollout(rollout.spec, rollout.member_count, rollout.execution_plan, wrapped=rollout)


@dataclass(frozen=True)
class DistributedRollout(Rollout):
    """Assigns the members, or the episodes of a single member, round-robin to all processes' devices.

    Attributes:
        wrapped: The rollout that one process would use for the whole population.
    """

    wrapped: Rollout

    is_eager = True

    def compute_scores(self, inputs: RolloutInputs) -> Scores:
        group, platform = get_process_group(), self.execution_plan.devices[0].platform
        # A row for each episode, with a column for each member unless the members share their episodes.
        seed_indices = np.arange(len(inputs.episodes.seed)).reshape(inputs.episode_count, -1)
        seed_indices = seed_indices[: inputs.episode_limit]
        if self.member_count > 1:
            shard_axis, shards = -2, _assign_shards(self.member_count, platform)
            member_indices = shards[group.index]
            seed_indices = seed_indices if inputs.reader.shared_episodes else seed_indices[:, member_indices]
        else:
            shard_axis, shards = -1, _assign_shards(len(seed_indices), platform)
            member_indices, seed_indices = np.zeros(1, np.int32), seed_indices[shards[group.index]]

        local_scores = {}
        if len(shards[group.index]):
            rollout = _make_local_rollout(self, len(member_indices), len(seed_indices))
            shard = replace(inputs, population=(inputs.population, member_indices)), seed_indices.ravel()
            run_shard = _run_shard if rollout.is_eager else _run_shard_jitted
            scores = run_shard(rollout, *rollout.execution_plan.replicate(shard))
            local_scores = jax.device_get(scores)._asdict()

        order = np.argsort(np.concatenate(shards))
        all_scores = [Scores(**fields) for fields in group.gather(local_scores) if fields]
        return jax.tree.map(lambda *x: np.concatenate(x, shard_axis).take(order, shard_axis), *all_scores)

    def estimate_bytes(self, episode_count: int) -> int:
        return replace(self.wrapped, member_count=self.member_count).estimate_bytes(episode_count)


@functools.lru_cache(maxsize=16)
def _assign_shards(item_count: int, platform: str) -> list[Int32[np.ndarray, " shard"]]:
    """Returns each process's item indices. Every process gets one item before any gets a second."""
    device_counts = [counts.get(platform, 1) for counts in get_process_group().device_counts]
    slots = sorted((device, rank) for rank, count in enumerate(device_counts) for device in range(count))
    item_ranks = np.resize([rank for _, rank in slots], item_count)
    return [np.flatnonzero(item_ranks == rank).astype(np.int32) for rank in range(len(device_counts))]


@functools.lru_cache(maxsize=16)
def _make_local_rollout(global_rollout: Rollout, member_count: int, episode_count: int) -> Rollout:
    # A plan for a single member would round differently from the plan for the whole population.
    planned_count = max(member_count, min(global_rollout.member_count, 2))
    backend, device, _ = global_rollout.execution_plan.backend_choice
    rollout = selection.make_rollout(global_rollout.spec, planned_count, episode_count, device, backend)
    return rollout.adapt_to_shard(member_count, global_rollout.execution_plan)


def _run_shard(rollout: Rollout, inputs: RolloutInputs, seed_indices: Int32[Array, " seeds"]) -> Scores:
    """Runs the episodes at `seed_indices`. `inputs.population` is paired with the shard's member indices."""
    local_episodes = jax.tree.map(lambda x: x[seed_indices], inputs.episodes)
    return rollout(inputs.params, inputs.population, local_episodes, inputs.reader.make_shard_reader())


_run_shard_jitted = compilation.jit(_run_shard, static_argnums=0)
