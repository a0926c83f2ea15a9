"""Covariance Matrix Adaptation MAP-Annealing (Fontaine and Nikolaidis, 2023)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, PRNGKeyArray

from popjax.strategies.base import static_field
from popjax.strategies.cma.strategy import CMAES, MIN_STD_RATIO, CMAState, CMAStrategy, SepCMAES
from popjax.strategies.fitness import compute_finite_min, is_fitness_constant
from popjax.strategies.quality_diversity.base import QualityDiversityStrategy, get_best_elite
from popjax.types import Fitness, WeightMatrix, Weights

DEFAULT_EMITTER_SIZE, MIN_EMITTER_SIZE = 32, 4
MAX_FULL_COVARIANCE_WEIGHT_COUNT = 512
"""With more weights, a full covariance matrix for each emitter costs more than it gains."""
MAX_STD_GROWTH = 100.0


class CMAMAEState(NamedTuple):
    """The search of `CMAMAE`.

    Attributes:
        emitters: The state of each emitter, along a leading axis.
        thresholds: The fitness that improves on each cell. It is NaN before the first generation.
    """

    emitters: CMAState
    thresholds: Float32[Array, " cells"]
    initial_mean: Weights


class CMAMAE(QualityDiversityStrategy):
    """Each emitter is a CMA-ES that maximizes the fitness minus a threshold of the member's cell.

    A threshold rises toward the fitness of the members that exceed it, which drives the emitters on to other
    cells. It starts at `min_fitness`, by default the lower of 0 and the first generation's worst fitness.
    An emitter that converges restarts from a random elite.

    Attributes:
        emitters: Their number, which must divide `population`. By default each has about 32 members.
        threshold_rate: The archive's learning rate, from 0 for pure optimization to 1 for CMA-ME.
    """

    population: int = static_field(256)
    emitters: int | None = static_field(None)
    threshold_rate: float = 0.01

    @property
    def emitter_count(self) -> int:
        """`emitters`, or else the most that leave each at least `DEFAULT_EMITTER_SIZE` members."""
        counts = range(self.population // DEFAULT_EMITTER_SIZE, 0, -1)
        return self.emitters or next((count for count in counts if self.population % count == 0), 1)

    def _make_emitter(self, weight_count: int) -> CMAStrategy:
        cls = CMAES if weight_count <= MAX_FULL_COVARIANCE_WEIGHT_COUNT else SepCMAES
        return cls(self.population // self.emitter_count, self.sigma, max_growth=MAX_STD_GROWTH)

    def check(self, weights: int) -> None:
        """Also requires that the emitters divide the population."""
        super().check(weights)
        if self.population % self.emitter_count or self.population < MIN_EMITTER_SIZE * self.emitter_count:
            expected = (
                f"a multiple of emitters = {self.emitter_count}, with {MIN_EMITTER_SIZE} or more for each"
            )
            raise ValueError(f"population must be {expected}, not {self.population}")

    def bytes_needed(self, weight_count: int) -> int:
        """Adds the emitters."""
        emitter_bytes = self._make_emitter(weight_count).bytes_needed(weight_count)
        return self.emitter_count * emitter_bytes + super().bytes_needed(weight_count)

    def init_search(self, key: PRNGKeyArray, mean: Weights) -> CMAMAEState:
        """Starts every emitter at `mean`."""
        assert self.layout is not None
        emitter = self._make_emitter(len(mean)).init(key, mean)
        emitters = jax.tree.map(lambda leaf: jnp.repeat(leaf[None], self.emitter_count, axis=0), emitter)
        return CMAMAEState(emitters, jnp.full(self.layout.cell_count, jnp.nan, jnp.float32), mean)

    def ask(self, key: PRNGKeyArray, state: Any) -> tuple[WeightMatrix, Any]:
        """Concatenates the samples of the emitters."""
        ask = self._make_emitter(len(state.search.initial_mean)).ask
        members, emitters = jax.vmap(ask)(jax.random.split(key, self.emitter_count), state.search.emitters)
        return jnp.concatenate(members), state._replace(search=state.search._replace(emitters=emitters))

    def update_search(
        self, key: Array, members: WeightMatrix, fitness: Fitness, cells: Any, state: Any
    ) -> Any:
        """Ranks each emitter's members by their improvement, and raises the thresholds."""
        emitters, thresholds, initial_mean = state.search
        floor = jnp.minimum(compute_finite_min(fitness), 0) if self.min_fitness is None else self.min_fitness
        thresholds = jnp.where(jnp.isnan(thresholds), jnp.float32(floor), thresholds)
        improvements = fitness - thresholds[cells]

        count, emitter = self.emitter_count, self._make_emitter(len(initial_mean))
        elites = state.archive.weights[state.archive.sample_cells(key, (count,))]
        restart_means = jnp.where(state.archive.is_filled.any(), elites, initial_mean)

        def update_emitter(arguments: tuple[CMAState, WeightMatrix, Fitness, Weights]) -> CMAState:
            emitter_state, members, improvements, restart_mean = arguments
            updated = emitter.tell(key, members, improvements, emitter_state)
            distribution = updated.distribution
            has_diverged = ~jnp.isfinite(
                distribution.mean.sum() + distribution.std + distribution.factor.sum()
            )
            has_converged = (distribution.std < MIN_STD_RATIO * self.sigma) | is_fitness_constant(
                improvements
            )
            return jax.lax.cond(
                has_diverged | has_converged, lambda: emitter.init(key, restart_mean), lambda: updated
            )

        # A batched factorization can deadlock on CPU devices, so the emitters take turns.
        batches = members.reshape(count, -1, len(initial_mean)), improvements.reshape(count, -1)
        emitters = jax.lax.map(update_emitter, (emitters, *batches, restart_means))
        return CMAMAEState(emitters, self._raise_thresholds(thresholds, cells, improvements), initial_mean)

    def _raise_thresholds(self, thresholds: Array, cells: Array, improvements: Fitness) -> Array:
        """For k improving members of a cell, takes k steps of `threshold_rate` toward their mean fitness."""
        is_improving = improvements > 0
        counts = jax.ops.segment_sum(is_improving.astype(np.float32), cells, len(thresholds))
        sums = jax.ops.segment_sum(jnp.where(is_improving, improvements, 0), cells, len(thresholds))
        rates = 1 - jnp.float32(1 - self.threshold_rate) ** counts
        return thresholds + rates * sums / jnp.maximum(counts, 1)

    def centre(self, state: Any) -> Weights:
        """Returns the elite with the highest fitness."""
        return get_best_elite(state.archive, state.search.initial_mean)
