"""Separates the failures of an environment from those of a policy. A failure is a non-finite return."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32

from popjax.policies import Actor, Linear
from popjax.policies.factory import make_env_actor
from popjax.rollout.spec import Scores
from popjax_envs.base import BatchedEnv

FAILED_EPISODES_KEY = "failed_episodes"
"""The key in `GenerationMetrics.totals` of the number of failed episodes that training excluded."""


def find_excluded_episodes(
    returns: Float32[Array, "members episodes"], shared_episodes: bool
) -> Bool[Array, " episodes"]:
    """Returns the mask of the shared episodes that failed for every member."""
    return ~jnp.isfinite(returns).any(axis=0) & shared_episodes


def compute_fitness(
    returns: Float32[Array, "members episodes"], shared_episodes: bool
) -> tuple[Float32[Array, " members"], Int32[Array, ""]]:
    """Averages each member's returns, without the shared episodes that failed for every member.

    Returns:
        The fitness, which is NaN for a member that failed in another episode or has no episode left, and
        the number of episodes left out.
    """
    is_excluded = find_excluded_episodes(returns, shared_episodes)
    excluded_count = is_excluded.sum(dtype=jnp.int32)
    # Without exclusions the factor is exactly 1, and the result is that of a plain mean.
    factor = len(is_excluded) / (len(is_excluded) - excluded_count).astype(jnp.float32)
    fitness = jnp.where(is_excluded, 0, returns).mean(axis=1) * factor
    return jnp.where(jnp.isfinite(fitness), fitness, jnp.nan), excluded_count


def run_reference_policies(env: BatchedEnv, run: Callable[[Actor, np.ndarray], Scores]) -> list[Scores]:
    """Runs four fixed linear policies: zero weights, opposite constant actions, and random weights.

    They substitute for the other members of a population where only one or two policies are scored.

    Args:
        env: The environment.
        run: Scores an actor with a weight vector on the episodes under test.
    """
    actor = make_env_actor(Linear(), env)
    zeros = np.zeros(actor.weight_count, np.float32)
    biases = zeros.copy()
    biases[-actor.output_size :] = np.linspace(-1, 1, actor.output_size)
    random_weights = np.random.default_rng(0).standard_normal(actor.weight_count, np.float32)
    return [run(actor, weights) for weights in (zeros, biases, -biases, random_weights)]


def find_environment_failures(
    scores: Scores, get_other_scores: Callable[[], Sequence[Scores]]
) -> Bool[np.ndarray, " episodes"]:
    """Returns the mask of the episodes in which the environment, not the policy, caused a failure.

    A failure is attributed to the policy if another policy runs as many steps of that episode with a finite
    return, or if the policy fails in every episode. The mask is therefore never all True.

    Args:
        scores: The policy's scores, with one entry for each episode.
        get_other_scores: Returns other policies' scores on the same episodes. Called only after a failure.
    """
    has_failed = ~np.isfinite(scores.returns)
    if has_failed.all() or not has_failed.any():
        return np.zeros_like(has_failed)
    has_passed = [np.isfinite(other.returns) & (other.steps >= scores.steps) for other in get_other_scores()]
    return has_failed & ~np.any(has_passed, axis=0)
