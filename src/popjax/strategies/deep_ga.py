"""The deep genetic algorithm (Such et al., 2017), with members regenerated from a parent and a seed."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32, PRNGKeyArray

from popjax.strategies import base, noise
from popjax.strategies.fitness import mask_failures
from popjax.types import Fitness, IntScalar, Weights
from popjax_envs.validation import validate_int

DeepGAState = Float32[Array, "parents weights"]
"""The parents: the elite, then the other top members of the last generation in rank order."""

MAX_DEFAULT_PARENTS = 20
"""The paper's number of parents, for a population of 1000."""
MAX_ELITE_CHALLENGERS = 10
"""The paper's number of top members that compete with the elite."""


class OffspringSeeds(NamedTuple):
    """A population whose member i is `parents[parent_indices[i]]` plus `sigmas[i]` times seed i's noise."""

    parents: DeepGAState
    parent_indices: Int32[Array, " members"]
    sigmas: Float32[Array, " members"]
    seeds: noise.Seeds


class DeepGA(base.Strategy):
    """A genetic algorithm with truncation selection and Gaussian mutation.

    The first members are the elite candidates: the elite and the next best parents, unmutated. The best of
    them in this re-evaluation is the next elite, so one noisy evaluation cannot replace the elite.

    Attributes:
        parents: The number of members that reproduce, including the elite. The default is a quarter of the
            population, clipped to the range 2 to 20.
        mutations: If not None, a child resamples this many weights on average, from a normal distribution
            with standard deviation `sigma`, and inherits the others unchanged. Most such mutations are
            neutral, so the population drifts across plateaus that noise on every weight cannot cross.
    """

    parents: int | None = base.static_field(None)
    mutations: int | None = base.static_field(None)

    @property
    def _parent_count(self) -> int:
        return self.parents or min(max(2, self.population // 4), MAX_DEFAULT_PARENTS)

    @property
    def _candidate_count(self) -> int:
        return min(self._parent_count, 2 + self.population // 16, 1 + MAX_ELITE_CHALLENGERS)

    def check(self, weights: int) -> None:
        """Also requires more members than parents."""
        validate_int("population", self.population, 3, 2**31 - 1)
        super().check(weights)
        validate_int("parents", self._parent_count, 2, self.population - 1)

    def bytes_needed(self, weight_count: int) -> int:
        """Counts the old and new parents, a loop's copy of them, and the buffers for one member."""
        return 4 * ((3 * self._parent_count + 4) * weight_count + 8 * self.population)

    def init(self, key: PRNGKeyArray, mean: Weights) -> DeepGAState:
        """Makes every parent a copy of `mean`."""
        return jnp.tile(jnp.asarray(mean, jnp.float32), (self._parent_count, 1))

    def ask(self, key: PRNGKeyArray, state: DeepGAState) -> tuple[OffspringSeeds, DeepGAState]:
        """Samples a parent and a seed for each member after the elite candidates."""
        parent_key, seed_key = jax.random.split(key)
        indices = jnp.arange(self.population, dtype=jnp.int32)
        sampled_indices = jax.random.randint(parent_key, indices.shape, 0, self._parent_count, jnp.int32)
        is_candidate = indices < self._candidate_count
        sigmas = jnp.where(is_candidate, 0, jnp.float32(self.sigma))
        seeds = noise.sample_seeds(seed_key, self.population)
        return OffspringSeeds(state, jnp.where(is_candidate, indices, sampled_indices), sigmas, seeds), state

    def member(self, members: OffspringSeeds, index: IntScalar) -> Weights:
        """Regenerates the member from its parent and its seed."""
        parent = members.parents[members.parent_indices[index]]
        sigma, seed = members.sigmas[index], members.seeds[index]
        values = sigma * noise.generate_noise(seed, len(parent))
        if self.mutations is None:
            return parent + values
        is_mutated = noise.generate_mask(seed, len(parent), self.mutations / len(parent)) & (sigma > 0)
        return jnp.where(is_mutated, values, parent)

    def tell(self, key: Array, members: OffspringSeeds, fitness: Fitness, state: DeepGAState) -> DeepGAState:
        """Selects the elite and the other parents. The elite replaces any parent that failed.

        Among the members that are not candidates a child wins a tie, so that the population drifts across a
        plateau. Among the candidates the current elite wins a tie, unless `mutations` is set.
        """
        fitness = mask_failures(fitness)
        candidate_fitness = fitness[: self._candidate_count]
        elite_index = jnp.argmax(candidate_fitness)
        if self.mutations is not None:
            last_best_index = self._candidate_count - 1 - jnp.argmax(candidate_fitness[::-1])
            elite_index = jnp.where(fitness[elite_index] > -jnp.inf, last_best_index, elite_index)
        fitness = fitness.at[elite_index].set(-jnp.inf)
        top_indices = jnp.argsort(fitness)[::-1][: self._parent_count - 1]
        top_indices = jnp.where(fitness[top_indices] > -jnp.inf, top_indices, elite_index)
        return jax.lax.map(lambda index: self.member(members, index), jnp.append(elite_index, top_indices))

    def centre(self, state: DeepGAState) -> Weights:
        """Returns the elite."""
        return state[0]
