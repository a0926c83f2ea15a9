"""Subclasses that replace the steps in which evosax 0.3.2 departs from the published algorithms.

They keep evosax's state and params. evosax minimizes, and passes `_tell` the shaped fitness.
"""

import copy
from functools import lru_cache

import jax
import jax.numpy as jnp
from evosax import algorithms
from evosax.algorithms.base import EvolutionaryAlgorithm, Params, State
from jaxtyping import Array, Float32, PRNGKeyArray, PyTree

from popjax.strategies.fitness import assign_rank_weights
from popjax.types import Fitness, WeightMatrix

CORRECTIONS: dict[type, type] = {}
"""The corrected subclass of each evosax class that has one."""


class _Correction:
    """Registers each subclass in `CORRECTIONS`, under the evosax class that is its last base."""

    def __init_subclass__(cls) -> None:
        CORRECTIONS[cls.__bases__[-1]] = cls


class CorrectedXNES(_Correction, algorithms.xNES):
    """Samples `mean + std * B @ z`, and multiplies `B` by a matrix exponential (Wierstra et al., 2014)."""

    def _init(self, key: PRNGKeyArray, params: Params) -> State:
        return super()._init(key, params).replace(B=jnp.eye(self.num_dims))

    def _ask(self, key: PRNGKeyArray, state: State, params: Params) -> tuple[WeightMatrix, State]:
        members, next_state = super()._ask(key, state.replace(B=state.B.T), params)
        return members, next_state.replace(B=state.B)

    def _tell(self, key: Array, members: Array, utilities: Fitness, state: State, params: Params) -> State:
        gradient = (state.z.T * utilities) @ state.z
        shape_gradient = gradient - jnp.trace(gradient) / self.num_dims * jnp.eye(self.num_dims)
        shape = state.B @ jax.scipy.linalg.expm(params.lr_B / 2 * shape_gradient)
        return super()._tell(key, members, utilities, state, params).replace(B=shape)


class CorrectedMAES(_Correction, algorithms.MA_ES):
    """Weights each sample by its rank, not by its index, in the update of `M` (Beyer and Sendhoff, 2017)."""

    def _tell(self, key: Array, members: Array, weights: Fitness, state: State, params: Params) -> State:
        return super()._tell(key, members, weights, state, params.replace(weights=weights))


class CorrectedLMMAES(CorrectedMAES, algorithms.LM_MA_ES):
    """The same correction for the direction vectors of LM-MA-ES (Loshchilov et al., 2017)."""


class CorrectedRmES(_Correction, algorithms.Rm_ES):
    """Ranks costs, not weights, in the success rule, and samples `r` per member (Li and Zhang, 2018)."""

    def _ask(self, key: PRNGKeyArray, state: State, params: Params) -> tuple[WeightMatrix, State]:
        single_sampler = copy.copy(self)
        single_sampler.population_size = 1
        keys = jax.random.split(key, self.population_size)
        members = jax.vmap(lambda key: algorithms.Rm_ES._ask(single_sampler, key, state, params)[0][0])(keys)
        return members, state

    def _postprocess_fitness(self, costs: Fitness, weights: Fitness) -> Fitness:
        return costs

    def update_mean(self, members: Array, costs: Fitness, mean: Array, std: Array, params: Params) -> PyTree:
        """Converts the costs to recombination weights."""
        return super().update_mean(members, assign_rank_weights(params.weights, costs), mean, std, params)


class CorrectedAMaLGaMFull(_Correction, algorithms.iAMaLGaM_Full):
    """Samples from `c_mult * C`, and scales improvements by its deviations (Bosman et al., 2013)."""

    def _ask(self, key: PRNGKeyArray, state: State, params: Params) -> tuple[WeightMatrix, State]:
        return super()._ask(key, state.replace(C=state.c_mult * state.C), params)[0], state

    def standard_deviation_ratio(self, mask: Array, elites: Array, covariance: Array, mean: Array) -> Array:
        """Returns the largest whitened coordinate of the mean displacement of the elites in `mask`."""
        displacement = elites.mean(axis=0, where=mask[:, None]) - mean
        return jnp.abs(self._whiten_vector(displacement, covariance)).max()

    def _whiten_vector(self, vector: Float32[Array, " weights"], covariance: Array) -> Array:
        return jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(covariance), vector, lower=True)

    def adaptive_variance_scaling(self, mask: Array, ratio: Array, c_mult: Array, *args: PyTree) -> PyTree:
        """Measures `ratio` in standard deviations of the multiplied covariance. `mask` marks improvements."""
        return super().adaptive_variance_scaling(mask, ratio / jnp.sqrt(c_mult), c_mult, *args)


class CorrectedAMaLGaMUnivariate(CorrectedAMaLGaMFull, algorithms.iAMaLGaM_Univariate):
    """The same corrections for a diagonal covariance."""

    def _whiten_vector(self, vector: Float32[Array, " weights"], covariance: Array) -> Array:
        return vector / jnp.sqrt(covariance)


class CorrectedSAMRGA(_Correction, algorithms.SAMR_GA):
    """The elite keeps its mutation rate (Kumar et al., 2022). The adapter keeps its weights."""

    def _ask(self, key: PRNGKeyArray, state: State, params: Params) -> tuple[WeightMatrix, State]:
        members, next_state = super()._ask(key, state, params)
        return members, next_state.replace(std=next_state.std.at[0].set(state.std[state.fitness.argmin()]))


class CorrectedPSO(_Correction, algorithms.PSO):
    """Draws the random factors per coordinate (Kennedy and Eberhart, 1995).

    With one factor per particle, the swarm never leaves the affine span of its initial positions.
    """

    def _ask(self, key: PRNGKeyArray, state: State, params: Params) -> tuple[WeightMatrix, State]:
        cognitive_factors, social_factors = jax.random.uniform(key, (2, *state.population.shape))
        global_best = state.population_best[state.fitness_best.argmin()]
        cognitive = params.cognitive_coeff * cognitive_factors * (state.population_best - state.population)
        social = params.social_coeff * social_factors * (global_best - state.population)
        velocity = params.inertia_coeff * state.velocity + cognitive + social
        return state.population + velocity, state.replace(velocity=velocity)

    def get_best_solution(self, state: State) -> PyTree:
        """Returns the best position that any particle has visited."""
        best_state = state.replace(population=state.population_best, fitness=state.fitness_best)
        return super().get_best_solution(best_state)


@lru_cache(maxsize=64)
def correct_algorithm(algorithm: EvolutionaryAlgorithm) -> EvolutionaryAlgorithm:
    """Returns a copy with the corrected class, or `algorithm` itself if its exact class has no correction.

    The result is cached, as evosax compiles once per instance.
    """
    if type(algorithm) not in CORRECTIONS:
        return algorithm
    corrected = copy.copy(algorithm)
    corrected.__class__ = CORRECTIONS[type(algorithm)]
    return corrected
