"""Samples the episodes of a generation or an evaluation."""

from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32, PRNGKeyArray

from popjax.rollout.spec import EpisodeSeeds
from popjax.types import EnvParams
from popjax_envs.base import BatchedEnv, EpisodeSeed

ACTION_SEED_STREAM = 2**31
"""The `fold_in` constant of the action seeds. It exceeds every episode index."""
MAX_SHUFFLE_RATIO = 8
"""In a set with more than this many times the episodes needed, repeats are too rare to justify a shuffle."""


@runtime_checkable
class CompletesFixedEpisodes(Protocol):
    """An environment that adds a random part to each of its fixed episodes."""

    def complete_fixed_episode(self, key: PRNGKeyArray, start: Array, params: EnvParams) -> EpisodeSeed:
        """Returns the argument of `init_state` for `start`, an element of `get_fixed_episodes`."""


def attach_action_seeds(key: PRNGKeyArray, starts: EpisodeSeed) -> EpisodeSeeds:
    """Pairs each of `starts` with a seed for sampled actions."""
    count = len(jax.tree.leaves(starts)[0])
    seeds = jax.random.bits(jax.random.fold_in(key, ACTION_SEED_STREAM), (count,), jnp.uint32)
    return EpisodeSeeds(starts, seeds)


def sample_evaluation_episodes(
    env: BatchedEnv, key: PRNGKeyArray, params: EnvParams, count: int
) -> EpisodeSeeds:
    """Returns `count` of the environment's fixed episodes in order, or random ones if it has none."""
    if (fixed_starts := env.get_fixed_episodes(params)) is None:
        return _sample_new_episodes(env, key, params, count)
    return _make_fixed_episodes(env, key, params, jnp.resize(fixed_starts, (count,)))


def sample_training_episodes(
    env: BatchedEnv,
    params: EnvParams,
    key: PRNGKeyArray,
    count: int,
    stage: Int32[Array, ""],
    stage_count: int,
    without_replacement: bool,
) -> EpisodeSeeds:
    """Samples from the environment's fixed episodes, or returns random ones if it has none.

    Args:
        env: The environment.
        params: Its parameters.
        key: The key of the generation.
        count: The number of episodes.
        stage: The index of the curriculum stage to sample from.
        stage_count: The number of equal stages that the fixed episodes consist of.
        without_replacement: Whether to sample a small stage without replacement, repeating it as necessary.
    """
    if (fixed_starts := env.get_fixed_episodes(params)) is None:
        return _sample_new_episodes(env, key, params, count)
    starts = fixed_starts.reshape(stage_count, -1)[stage]
    if without_replacement and len(starts) <= MAX_SHUFFLE_RATIO * count:
        shuffled_starts = jnp.resize(jax.random.permutation(key, starts), (count,))
        return _make_fixed_episodes(env, key, params, shuffled_starts)
    return _make_fixed_episodes(env, key, params, jax.random.choice(key, starts, (count,)))


def _make_fixed_episodes(
    env: BatchedEnv, key: PRNGKeyArray, params: EnvParams, starts: Array
) -> EpisodeSeeds:
    if isinstance(env, CompletesFixedEpisodes):
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(len(starts)))
        starts = jax.vmap(env.complete_fixed_episode, (0, 0, None))(keys, starts, params)
    return attach_action_seeds(key, starts)


def _sample_new_episodes(env: BatchedEnv, key: PRNGKeyArray, params: EnvParams, count: int) -> EpisodeSeeds:
    """Derives each episode's start from `key` and its index alone, so that it does not depend on `count`."""
    sample_starts = jax.vmap(lambda index: env.sample_episode(jax.random.fold_in(key, index), params))
    return attach_action_seeds(key, sample_starts(jnp.arange(count)))
