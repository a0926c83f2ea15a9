"""MAP-Elites (Mouret and Clune, 2015) with the iso-line operator (Vassiliades and Mouret, 2018)."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from popjax.strategies.base import static_field
from popjax.strategies.quality_diversity.base import QualityDiversityStrategy, get_best_elite
from popjax.types import WeightMatrix, Weights


class MapElites(QualityDiversityStrategy):
    """Mutates random elites: by isotropic noise of `sigma`, and along the line to another elite.

    Attributes:
        line_sigma: The standard deviation along that line, as a fraction of the elites' distance.
    """

    population: int = static_field(256)
    sigma: float = 0.2
    line_sigma: float = 0.2

    def init_search(self, key: PRNGKeyArray, mean: Weights) -> Weights:
        """Returns `mean`, which is the only parent while the archive is empty."""
        return mean

    def ask(self, key: PRNGKeyArray, state: Any) -> tuple[WeightMatrix, Any]:
        """Samples two elites for each member."""
        parent_key, noise_key, line_key = jax.random.split(key, 3)
        parents = state.archive.weights[state.archive.sample_cells(parent_key, (2, self.population))]
        first, second = jnp.where(state.archive.is_filled.any(), parents, state.search)
        noise = self.sigma * jax.random.normal(noise_key, first.shape, jnp.float32)
        line_steps = self.line_sigma * jax.random.normal(line_key, (self.population, 1), jnp.float32)
        return (first + noise + line_steps * (second - first)).astype(jnp.float32), state

    def centre(self, state: Any) -> Weights:
        """Returns the elite with the highest fitness."""
        return get_best_elite(state.archive, state.search)
