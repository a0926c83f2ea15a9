"""Adapts an evosax algorithm, given by name or as an instance, to `Strategy`.

The adapter handles the sign of the fitness, ties, failures and the initial population.
"""

import copy
import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from evosax.algorithms import LM_MA_ES, iAMaLGaM_Full
from evosax.algorithms.base import EvolutionaryAlgorithm, Params, State
from evosax.algorithms.distribution_based.base import DistributionBasedAlgorithm
from evosax.algorithms.distribution_based.sv.base import SV_ES
from evosax.algorithms.population_based.base import PopulationBasedAlgorithm
from evosax.core import fitness_shaping
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PRNGKeyArray, PyTree

from popjax.strategies import fitness as shaping
from popjax.strategies.base import Strategy, count_state_elements, static_field, strip_weak_types
from popjax.strategies.evosax import catalog
from popjax.strategies.evosax.corrections import CORRECTIONS, correct_algorithm
from popjax.types import BoolScalar, Fitness, FloatScalar, StrategyLike, WeightMatrix, Weights

AMALGAM_NOISE_RATIO = 0.01
"""iAMaLGaM's `std` as a fraction of sigma. It scales noise that is added to each sample and never decays."""


class EvosaxState(NamedTuple):
    """The state of an `EvosaxStrategy`.

    Attributes:
        algorithm_state: The algorithm's own state.
        params: The algorithm's params.
        min_fitness: The lowest finite fitness so far, or infinity before there is one.
        solution: The mean, or the best member of a population-based algorithm.
        is_corrected: Whether the rules in `CORRECTIONS` apply, or None if the class has none. It is False in
            checkpoints of popjax 0.3.0 and earlier, which keep evosax's rules.
    """

    algorithm_state: State
    params: Params
    min_fitness: FloatScalar
    solution: Weights
    is_corrected: BoolScalar | None = None


class EvosaxStrategy(Strategy):
    """Runs the evosax algorithm `algorithm_class`, which a subclass defines.

    A population-based algorithm spends its first generation on an initial population around the mean.
    """

    @property
    def algorithm_class(self) -> type:
        """The class of the evosax algorithm."""
        raise NotImplementedError

    @property
    def skips_ties(self) -> bool:
        """Whether a generation in which all members tie leaves the algorithm's state unchanged."""
        return issubclass(self.algorithm_class, catalog.TIE_SENSITIVE_CLASSES)

    def check(self, weights: int) -> None:
        """Also checks the algorithm's size limits, and that its constructor accepts the population."""
        super().check(weights)
        catalog.check_size_limits(self.algorithm_class, self.population, weights)
        self._get_algorithm(weights)

    def bytes_needed(self, weight_count: int) -> int:
        """Uses the catalog's estimate for the algorithm."""
        return 4 * catalog.estimate_float_count(self.algorithm_class, self.population, weight_count)

    def init_uncorrected(self, key: PRNGKeyArray, mean: Weights) -> EvosaxState:
        """Implements `WrapsAlgorithm`: the state follows evosax's original rules."""
        return self.init(key, mean, use_corrections=False)

    def init(self, key: PRNGKeyArray, mean: Weights, use_corrections: bool = True) -> EvosaxState:
        """Starts the algorithm at `mean`, by default with its corrected rules if `CORRECTIONS` has any."""
        algorithm = _replace_fitness_shaping(self._get_algorithm(len(mean)))
        algorithm = correct_algorithm(algorithm) if use_corrections else algorithm
        params = strip_weak_types(self._make_params(algorithm))
        if isinstance(algorithm, PopulationBasedAlgorithm):
            copies = _unflatten_members(algorithm, jnp.tile(mean, (self.population, 1)))
            inner = algorithm.init(key, copies, jnp.zeros(self.population, jnp.float32), params)
        else:
            inner = algorithm.init(key, ravel_pytree(algorithm.solution)[1](jnp.asarray(mean, float)), params)
        inner = strip_weak_types(self._set_step_size(inner, is_initial=True))
        is_corrected = jnp.bool_(True) if use_corrections and self.algorithm_class in CORRECTIONS else None
        return EvosaxState(inner, params, jnp.float32(jnp.inf), jnp.asarray(mean, jnp.float32), is_corrected)

    def ask(self, key: PRNGKeyArray, state: EvosaxState) -> tuple[WeightMatrix, EvosaxState]:
        """Returns the algorithm's solutions as flat float32 vectors."""

        def ask_algorithm(algorithm: EvolutionaryAlgorithm) -> tuple[WeightMatrix, EvosaxState]:
            solutions, inner = algorithm.ask(key, state.algorithm_state, state.params)
            members, inner = jax.vmap(_flatten_solution)(solutions), strip_weak_types(inner)
            if isinstance(algorithm, catalog.NON_ELITIST_CLASSES):
                members = members.at[0].set(state.solution)
            if isinstance(algorithm, PopulationBasedAlgorithm):
                noise = jax.random.normal(key, members.shape, jnp.float32).at[0].set(0)
                initial = state.solution[None] + self.sigma * noise, state.algorithm_state
                members, inner = optax.tree.where(jnp.isinf(state.min_fitness), initial, (members, inner))
            return members, state._replace(algorithm_state=inner)

        return self._call_with_algorithm(ask_algorithm, state)

    def tell(self, key: Array, members: WeightMatrix, fitness: Fitness, state: EvosaxState) -> EvosaxState:
        """Passes finite costs to the algorithm, and skips a generation in which every member failed.

        A failure ranks below this generation's members. If the algorithm stores a population, it also ranks
        below the members of all earlier generations.
        """

        def tell_algorithm(algorithm: EvolutionaryAlgorithm) -> EvosaxState:
            is_population_based = isinstance(algorithm, PopulationBasedAlgorithm)
            min_fitness = jnp.minimum(state.min_fitness, shaping.compute_finite_min(fitness))
            floor = min_fitness if is_population_based else shaping.compute_finite_min(fitness)
            costs = -shaping.impute_failures(fitness, floor)  # evosax minimizes.
            solutions = _unflatten_members(algorithm, members)
            inner, _ = algorithm.tell(key, solutions, costs, state.algorithm_state, state.params)
            if is_population_based:
                initial = algorithm.init(key, solutions, costs, state.params)
                inner = optax.tree.where(jnp.isinf(state.min_fitness), initial, inner)
            should_update = jnp.isfinite(fitness).any()
            if self.skips_ties:
                should_update &= ~shaping.is_fitness_constant(fitness) | jnp.isinf(state.min_fitness)
            inner = self._set_step_size(inner, is_initial=False)
            inner = optax.tree.where(should_update, inner, state.algorithm_state)
            best = algorithm.get_best_solution(inner) if is_population_based else algorithm.get_mean(inner)
            return EvosaxState(inner, state.params, min_fitness, _flatten_solution(best), state.is_corrected)

        return self._call_with_algorithm(tell_algorithm, state)

    def centre(self, state: EvosaxState) -> Weights:
        """Returns the mean, or the best member of a population-based algorithm."""
        return state.solution

    @jax.default_matmul_precision("highest")
    def _call_with_algorithm(self, function: Callable, state: EvosaxState) -> Any:
        """Returns `function(algorithm)`, with the variant that `state` was initialized for."""
        algorithm = _replace_fitness_shaping(self._get_algorithm(len(state.solution)))
        if state.is_corrected is None:
            return function(algorithm)
        corrected = correct_algorithm(algorithm)
        return jax.lax.cond(state.is_corrected, lambda: function(corrected), lambda: function(algorithm))

    def _get_algorithm(self, weight_count: int) -> EvolutionaryAlgorithm:
        return _make_algorithm(self.algorithm_class, self.population, weight_count)

    def _make_params(self, algorithm: EvolutionaryAlgorithm) -> Params:
        return self._set_std_init(_compute_default_params(algorithm))

    def _set_std_init(self, params: Params) -> Params:
        has_std_init = hasattr(params, "std_init")
        return params.replace(std_init=jnp.asarray(self.sigma, float)) if has_std_init else params

    def _set_step_size(self, algorithm_state: State, is_initial: bool) -> State:
        """Applies `sigma` to an algorithm whose step size is in its state and not in its params."""
        return algorithm_state


class Evosax(EvosaxStrategy):
    """An evosax algorithm with its default params, except that `sigma` is the initial step size.

    Attributes:
        name: The name of a class in `evosax.algorithms`. Letter case, hyphens and underscores are ignored.
    """

    name: str = static_field("CMA_ES")

    def __post_init__(self) -> None:
        """Canonicalizes `name`, so that equal strategies share their compilations."""
        object.__setattr__(self, "name", catalog.get_algorithm_class(self.name).__name__)

    @property
    def algorithm_class(self) -> catalog.AlgorithmClass:
        """The class that `name` selects."""
        return catalog.get_algorithm_class(self.name)

    def _make_params(self, algorithm: EvolutionaryAlgorithm) -> Params:
        params, sigma = super()._make_params(algorithm), jnp.asarray(self.sigma, float)
        if self.name == "PSO":  # These are the constriction coefficients of Clerc and Kennedy (2002).
            return params.replace(inertia_coeff=0.7298, cognitive_coeff=1.49618, social_coeff=1.49618)
        if self.name == "GradientlessDescent":
            return params.replace(radius_max=sigma, radius_min=sigma * params.radius_min / params.radius_max)
        return params

    def _set_step_size(self, state: State, is_initial: bool) -> State:
        """Also overrides a `std_schedule`, which is static and so cannot hold a traced `sigma`."""
        sigma = jnp.asarray(self.sigma, float)
        if issubclass(self.algorithm_class, iAMaLGaM_Full):
            state = state.replace(std=AMALGAM_NOISE_RATIO * sigma)
            return state.replace(C=sigma**2 * state.C) if is_initial else state
        has_schedule = "std_schedule" in inspect.signature(self.algorithm_class).parameters
        return state.replace(std=sigma) if has_schedule else state


class EvosaxInstance(EvosaxStrategy):
    """A user's instance of an evosax algorithm and its params, as `as_strategy` wraps them."""

    algorithm: EvolutionaryAlgorithm = static_field(None)
    params: Params = None

    @property
    def algorithm_class(self) -> catalog.AlgorithmClass:
        """The class of the instance."""
        return type(self.algorithm)

    def check(self, weights: int) -> None:
        """Also requires that `population`, `sigma` and `weights` agree with the instance."""
        super().check(weights)
        if (actual := self.population) != (expected := self.algorithm.population_size):
            raise ValueError(f"population must be the instance's population_size, {expected}, not {actual}")
        sigma, std = self.sigma, _get_initial_scheduled_std(self.algorithm)
        if std is not None and not isinstance(sigma, jax.core.Tracer) and not np.allclose(sigma, std):
            raise ValueError(f"sigma must be the start of the instance's std_schedule, {std:g}, not {sigma}")

    def bytes_needed(self, weight_count: int) -> int:
        """Counts at least four copies of the state, whose shapes are all that is known of a user's class."""
        estimate = super().bytes_needed(weight_count)
        if (self.population, weight_count) != (self.algorithm.population_size, self.algorithm.num_dims):
            return estimate
        return max(estimate, 4 * 4 * count_state_elements(self, weight_count))

    def _get_algorithm(self, weight_count: int) -> EvolutionaryAlgorithm:
        if (actual := self.algorithm.num_dims) != weight_count:
            problem = f"the solution of this {self.algorithm_class.__name__} holds {actual:,} numbers"
            remedy = f"build it with solution=jnp.zeros({weight_count})"
            raise ValueError(f"{problem}, and the policy has {weight_count:,} weights; {remedy}")
        return self.algorithm

    def _make_params(self, algorithm: EvolutionaryAlgorithm) -> Params:
        return self._set_std_init(self.params)


def as_strategy(strategy: StrategyLike, params: Params | None = None) -> Strategy:
    """Wraps an instance of an evosax algorithm as a `Strategy`.

    Args:
        strategy: An evosax instance, which keeps its population size and step size. A `Strategy` is returned
            unchanged.
        params: The params of the evosax instance. The default is its `default_params`.

    Returns:
        The strategy.

    Raises:
        TypeError: If `strategy` has another type, or if `params` is passed with a `Strategy`.
        ValueError: If the algorithm has several means.
    """
    if isinstance(strategy, Strategy):
        if params is not None:
            raise TypeError(f"params are for an evosax instance, not for {type(strategy).__name__}")
        return strategy
    if not isinstance(strategy, DistributionBasedAlgorithm | PopulationBasedAlgorithm):
        expected = "popjax's Strategy, or of evosax's DistributionBasedAlgorithm or PopulationBasedAlgorithm"
        raise TypeError(f"strategy must be an instance of {expected}, not {strategy!r}")
    if isinstance(strategy, SV_ES):
        raise ValueError(f"strategy {type(strategy).__name__} is not supported: {catalog.MULTI_MEAN_REASON}")
    params = _compute_default_params(strategy) if params is None else params
    sigma = _get_initial_scheduled_std(strategy) or getattr(params, "std_init", Strategy.sigma)
    sigma = sigma if isinstance(sigma, jax.core.Tracer) or np.ndim(sigma) else float(sigma)
    return EvosaxInstance(strategy.population_size, sigma, strategy, params)


def _get_initial_scheduled_std(algorithm: EvolutionaryAlgorithm) -> float | None:
    with jax.ensure_compile_time_eval():
        return float(algorithm.std_schedule(0)) if hasattr(algorithm, "std_schedule") else None


@lru_cache(maxsize=64)
def _make_algorithm(cls: catalog.AlgorithmClass, population: int, weight_count: int) -> EvolutionaryAlgorithm:
    """Returns a cached instance, as evosax compiles once per instance. It must therefore hold no tracers."""
    try:
        with jax.ensure_compile_time_eval():
            return cls(population_size=population, solution=jnp.zeros(weight_count, jnp.float32))
    except AssertionError as error:
        raise ValueError(f"population {population} is invalid for evosax:{cls.__name__}: {error}") from None


@lru_cache(maxsize=64)
def _replace_fitness_shaping(algorithm: EvolutionaryAlgorithm) -> EvolutionaryAlgorithm:
    """Returns a cached copy with popjax's shaping. evosax's loses weight on ties, variance on close costs."""
    algorithm = copy.copy(algorithm)
    if algorithm.fitness_shaping_fn is fitness_shaping.weights_fitness_shaping_fn:
        algorithm.fitness_shaping_fn = _shape_by_rank
    if algorithm.fitness_shaping_fn is fitness_shaping.standardize_fitness_shaping_fn:
        algorithm.fitness_shaping_fn = lambda _, costs, state, params: shaping.standardize_fitness(costs)
    if isinstance(algorithm, LM_MA_ES):
        _compute_default_params(algorithm)  # It sets the size of its state as a side effect.
    return algorithm


def _shape_by_rank(population: PyTree, costs: Fitness, state: State, params: Params) -> Fitness:
    return shaping.assign_rank_weights(params.weights, costs)


def _compute_default_params(algorithm: EvolutionaryAlgorithm) -> Params:
    """Evaluates the params eagerly even inside jit, as some algorithms convert arrays to Python numbers."""
    with jax.ensure_compile_time_eval():
        return algorithm.default_params


def _flatten_solution(solution: PyTree) -> Weights:
    return ravel_pytree(solution)[0].astype(jnp.float32)


def _unflatten_members(algorithm: EvolutionaryAlgorithm, members: WeightMatrix) -> PyTree:
    return jax.vmap(ravel_pytree(algorithm.solution)[1])(members)
