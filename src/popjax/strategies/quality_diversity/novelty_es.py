"""An evolution strategy that follows novelty as well as fitness: NSR-ES (Conti et al., 2018)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float32, PRNGKeyArray

from popjax.strategies.base import check_even_population, static_field
from popjax.strategies.fitness import compute_centered_ranks
from popjax.strategies.open_es import OpenES, OpenESState
from popjax.strategies.quality_diversity.archive import Descriptors, compute_squared_distances
from popjax.strategies.quality_diversity.base import QualityDiversityStrategy
from popjax.strategies.quality_diversity.options import BEHAVIOR_HISTORY_SIZE
from popjax.types import Fitness, FloatScalar, IntScalar, Population, Weights

WEIGHT_DECAY = 0.005
"""Saturated networks all behave alike, so that novelty has no gradient."""
GROWTH_FACTOR, GROWTH_GENERATION_COUNT = 1.05, 30
"""After a stall, the step size grows by this factor in each of so many generations."""


class ProgressState(NamedTuple):
    """The highest mean fitness since the last restart, and the numbers of generations up to and after it."""

    best_mean_fitness: FloatScalar
    improving_count: IntScalar
    stall_count: IntScalar


class NoveltyESState(NamedTuple):
    """The search of `NoveltyES`.

    Attributes:
        behaviors: A ring buffer with a descriptor of each earlier generation. An empty row is infinite.
        behavior_count: The number of descriptors that have been appended.
    """

    optimizer: OpenESState
    behaviors: Float32[Array, "history descriptors"]
    behavior_count: IntScalar
    progress: ProgressState
    initial_mean: Weights


class NoveltyES(QualityDiversityStrategy):
    """`OpenES` on a weighted sum of each member's ranks in novelty and in fitness.

    If the mean fitness stalls, the step size grows. If that brings no progress either, the search restarts
    from the initial weights. It remembers the earlier behaviors, and therefore takes another direction.

    If the descriptor has bounds, distances are relative to them, and an archive keeps the elites that the
    search passes. They do not affect the search.

    Attributes:
        learning_rate: The learning rate of Adam.
        novelty_weight: The weight of the novelty rank, from 0 for `OpenES` to 1 for pure novelty search.
        neighbors: The number of nearest earlier behaviors whose mean distance is a member's novelty.
        stall_generations: The mean fitness has stalled after this many generations without a new maximum, or
            after half as many as it took to reach that maximum, if that is more. 0 disables the test.
    """

    population: int = static_field(128)
    sigma: float = 0.1
    learning_rate: float = 0.03
    novelty_weight: float = 0.5
    neighbors: int = static_field(10)
    stall_generations: int = static_field(10)

    searches_archive = False

    @property
    def _open_es(self) -> OpenES:
        return OpenES(
            self.population, self.sigma, learning_rate=self.learning_rate, weight_decay=WEIGHT_DECAY
        )

    def check(self, weights: int) -> None:
        """Also requires an even population."""
        super().check(weights)
        check_even_population(self.population, "novelty-es samples antithetic pairs")

    def bytes_needed(self, weight_count: int) -> int:
        """Adds the optimizer, and the distances to the earlier behaviors."""
        distance_bytes = 4 * 2 * self.population * BEHAVIOR_HISTORY_SIZE
        return self._open_es.bytes_needed(weight_count) + distance_bytes + super().bytes_needed(weight_count)

    def init_search(self, key: PRNGKeyArray, mean: Weights) -> NoveltyESState:
        """Starts at `mean`, with no earlier behavior."""
        behaviors = jnp.full((BEHAVIOR_HISTORY_SIZE, self.descriptor_size), jnp.inf, jnp.float32)
        return NoveltyESState(self._open_es.init(key, mean), behaviors, jnp.int32(0), _init_progress(), mean)

    def ask(self, key: PRNGKeyArray, state: Any) -> tuple[Population, Any]:
        """Samples as `OpenES` does."""
        members, optimizer = self._open_es.ask(key, state.search.optimizer)
        return members, state._replace(search=state.search._replace(optimizer=optimizer))

    def member(self, members: Population, index: IntScalar) -> Weights:
        """Regenerates the member from its seed."""
        return self._open_es.member(members, index)

    def update_search(self, key: Array, members: Population, fitness: Fitness, cells: Any, state: Any) -> Any:
        """Appends the behavior of one random member, and takes an optimizer step."""
        optimizer, behaviors, count, progress, initial_mean = state.search
        points = self.layout.scale_descriptors(state.descriptors) if self.layout else state.descriptors
        is_valid = jnp.isfinite(fitness)
        sample = points[jax.random.categorical(key, jnp.where(is_valid, 0, -jnp.inf))]
        behaviors = behaviors.at[count % len(behaviors)].set(jnp.where(is_valid.any(), sample, jnp.inf))
        novelty = jnp.where(is_valid, compute_novelty(points, behaviors, self.neighbors), jnp.nan)
        utilities = self.novelty_weight * compute_centered_ranks(novelty)
        utilities += (1 - self.novelty_weight) * compute_centered_ranks(fitness)
        optimizer = self._open_es.tell(key, members, utilities, optimizer)
        if self.stall_generations:
            progress = _update_progress(progress, jnp.nanmean(fitness))
            growth_count = progress.stall_count - jnp.maximum(
                self.stall_generations, progress.improving_count // 2
            )
            scale = jnp.float32(GROWTH_FACTOR) ** jnp.maximum(growth_count, 0)
            restarted, grown = (
                (self._open_es.init(key, initial_mean), _init_progress()),
                (optimizer._replace(decay_scale=scale), progress),
            )
            optimizer, progress = optax.tree.where(growth_count > GROWTH_GENERATION_COUNT, restarted, grown)
        return NoveltyESState(optimizer, behaviors, count + 1, progress, initial_mean)

    def centre(self, state: Any) -> Weights:
        """Returns the distribution's mean."""
        return self._open_es.centre(state.search.optimizer)


def _init_progress() -> ProgressState:
    return ProgressState(jnp.float32(-jnp.inf), jnp.int32(0), jnp.int32(0))


def _update_progress(progress: ProgressState, mean_fitness: FloatScalar) -> ProgressState:
    improved = ProgressState(mean_fitness, progress.improving_count + progress.stall_count + 1, jnp.int32(0))
    stalled = progress._replace(stall_count=progress.stall_count + 1)
    return optax.tree.where(mean_fitness > progress.best_mean_fitness, improved, stalled)


def compute_novelty(points: Descriptors, behaviors: Array, neighbor_count: int) -> Fitness:
    """Returns each point's mean distance to its nearest `behaviors`, without the infinite rows."""

    def take_nearest(squares: Array, _: None) -> tuple[Array, Array]:
        is_nearest = jnp.arange(len(behaviors)) == squares.argmin(axis=1, keepdims=True)
        return jnp.where(is_nearest, jnp.inf, squares), jnp.sqrt(squares.min(axis=1))

    # For a few neighbors this is much faster than `top_k`, which sorts each row on a CPU.
    _, distances = jax.lax.scan(
        take_nearest, compute_squared_distances(points, behaviors), length=neighbor_count
    )
    return distances.mean(axis=0, where=jnp.isfinite(distances))
