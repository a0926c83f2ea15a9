"""The Mario benchmark's (50 + 50) evolution strategy (Togelius et al., 2009)."""

import jax
import jax.numpy as jnp
from evosax.algorithms.population_based.base import Params, PopulationBasedAlgorithm, State
from flax import struct
from jaxtyping import Array, PRNGKeyArray

from popjax.strategies.base import check_even_population, static_field
from popjax.strategies.evosax.adapter import EvosaxStrategy
from popjax.types import Fitness, WeightMatrix


@struct.dataclass
class _Params(Params):
    std_init: float = 0.1


class _MuPlusLambdaAlgorithm(PopulationBasedAlgorithm):
    _default_params = _Params()

    def _init(self, key: PRNGKeyArray, params: _Params) -> State:
        return State(
            population=jnp.zeros((self.population_size, self.num_dims)),
            fitness=jnp.full(self.population_size, jnp.inf),
            best_solution=jnp.zeros(self.num_dims),
            best_fitness=jnp.inf,
            generation_counter=0,
        )

    def _ask(self, key: PRNGKeyArray, state: State, params: _Params) -> tuple[WeightMatrix, State]:
        """The parents come first and the sort is stable, so a parent wins a tie."""
        parents = state.population[jnp.argsort(state.fitness)[: self.population_size // 2]]
        children = parents + params.std_init * jax.random.normal(key, parents.shape, parents.dtype)
        return jnp.concatenate([parents, children]), state

    def _tell(self, key: Array, members: WeightMatrix, costs: Fitness, state: State, params: Params) -> State:
        return state.replace(population=members, fitness=costs)


class MuPlusLambda(EvosaxStrategy):
    """Re-evaluates the better half of the population unchanged, with one mutated child of each member."""

    population: int = static_field(100)
    sigma: float = 0.1

    algorithm_class = _MuPlusLambdaAlgorithm

    def check(self, weights: int) -> None:
        """Also requires an even population."""
        super().check(weights)
        check_even_population(self.population, "mu-plus-lambda has one child for each parent")

    def bytes_needed(self, weight_count: int) -> int:
        """Counts nine copies of the population."""
        return 4 * 9 * self.population * weight_count
