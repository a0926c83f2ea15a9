"""The fitness of a single policy on validation or test episodes."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from popjax.evaluation.result import EpisodeMask
from popjax.rollout.objective import Objective, select_episodes
from popjax.rollout.spec import Scores
from popjax.types import HostWeights, Weights

MAX_BATCH_SIZE = 2**22
"""A bound on the episodes that one batch of calls to a user's function holds, over all members."""


class PolicyFitness(NamedTuple):
    """A run's objective, applied to one policy. It omits the alive bonus, which only guides the search.

    A statistic is taken over all episodes. A user's function is called with the shapes of training, on
    consecutive groups of `episode_count` episodes and a population of copies of the policy, and its results
    are averaged. So a sum over episodes keeps its scale, and a function that only compares members ties.

    Attributes:
        name: The `fitness` setting.
        member_count: The size of the population in training.
        episode_count: The number of episodes per member in training.
        weight_count: The number of trainable weights.
    """

    name: str
    objective: Objective
    member_count: int
    episode_count: int
    weight_count: int

    def compute_value(self, scores: Scores, excluded_mask: EpisodeMask, weights: HostWeights) -> float:
        """Returns the fitness on the episodes outside `excluded_mask`, or -inf if it is not finite."""
        indices, member_count = np.flatnonzero(~excluded_mask), 1
        group_size = len(indices)
        if self.objective.function:
            group_size, member_count = self.episode_count, self.member_count
        groups = np.resize(indices, (-(-len(indices) // group_size), group_size))
        objective = dataclasses.replace(self.objective, alive_bonus=None)
        value = float(_average_groups(objective, scores, groups, weights[: self.weight_count], member_count))
        return value if np.isfinite(value) else -np.inf


@jax.jit(static_argnums=4)
def _average_groups(
    objective: Objective, scores: Scores, groups: Array, weights: Weights, member_count: int
) -> Float32[Array, ""]:
    def compute_group(indices: Array) -> Float32[Array, ""]:
        group = select_episodes(scores, jnp.broadcast_to(indices, (member_count, len(indices))))
        return objective.compute_fitness(group, False, lambda: jnp.tile(weights, (member_count, 1))).mean()

    batch_size = max(1, MAX_BATCH_SIZE // (member_count * groups.shape[1]))
    return jax.lax.map(compute_group, groups, batch_size=batch_size).mean()
