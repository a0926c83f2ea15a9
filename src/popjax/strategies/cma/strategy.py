"""The CMA-ES strategies, with optional IPOP restarts (Auger and Hansen, 2005).

The population of a generation is fixed. After r restarts, an update therefore ranks 2**r generations, called
batches, together.

A *run* lasts from one restart to the next. Its *smoothed fitness* is the median, over the last `WINDOW_SIZE`
updates, of each update's median fitness. It is robust to evaluation noise.
"""

from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from evosax.algorithms.distribution_based.cma_es import Params
from jaxtyping import Array, Float32, PRNGKeyArray, UInt32

from popjax.strategies.base import Strategy, check_matrix_size, static_field
from popjax.strategies.cma.distribution import ActiveCMAES, CholeskyCMAES, DiagonalCMAES, DistributionState
from popjax.strategies.fitness import mask_failures
from popjax.types import BoolScalar, Fitness, FloatScalar, IntScalar, WeightMatrix, Weights

WINDOW_SIZE = 11
MIN_STD_RATIO = 1e-6
"""A run has converged once its step size is below this fraction of the initial one."""
MIN_TIED_STD_RATIO = 1e-2
"""The same if the better half ties, which stops the step size from shrinking. Rounding causes such ties."""


class StagnationState(NamedTuple):
    """The progress of the current run.

    Attributes:
        medians: The median fitness of each update in the window.
        best_smoothed_fitness: The run's highest smoothed fitness.
        update_count: The number of updates in the run.
        stall_count: The number of updates since `best_smoothed_fitness` improved.
        baseline: The smoothed fitness at which the run's mean replaces the solution of earlier runs.
    """

    medians: Float32[Array, " window"]
    best_smoothed_fitness: FloatScalar
    update_count: IntScalar
    stall_count: IntScalar
    baseline: FloatScalar


class RestartHistory(NamedTuple):
    """The recommended solution and its smoothed fitness, and the best member's fitness, over all runs."""

    solution: Weights
    solution_fitness: FloatScalar
    best_fitness: FloatScalar
    stagnation: StagnationState


class RestartState(NamedTuple):
    """The batches of the next update, and the restarts so far. The arrays fit the largest update.

    Attributes:
        batch_keys: The key of each batch's `ask`, from which the update resamples it.
        fitness: The fitness of each batch.
        generation: The number of finished generations.
        restart_count: The number of restarts so far.
        needs_restart: Whether a restart is pending until `generation` is a multiple of the next batch count.
        history: The statistics of the restart criteria.
        initial_mean: The mean at each restart. From the best solution, a run would find the same optimum.
    """

    batch_keys: UInt32[Array, "batches key"]
    fitness: Float32[Array, "batches members"]
    generation: IntScalar
    restart_count: IntScalar
    needs_restart: BoolScalar
    history: RestartHistory
    initial_mean: Weights


class CMAState(NamedTuple):
    """The state of `CMAES` and `SepCMAES`. `restart` is None if restarts are disabled."""

    distribution: DistributionState
    params: Params
    restart: RestartState | None = None


class CMAStrategy(Strategy):
    """The base class of `CMAES` and `SepCMAES`.

    Attributes:
        restarts: The maximum number of restarts. Each doubles the number of members that an update ranks.
        max_growth: The upper bound of the step size, as a multiple of `sigma`. With a large population, an
            unbounded step size can diverge.
        algorithm_class: The update rule, with its covariance representation.
        update_copy_count: The number of copies of the ranked members that an update holds at its peak.
    """

    restarts: int = static_field(0)
    max_growth: float = 1e8

    algorithm_class: ClassVar[type[ActiveCMAES]]
    update_copy_count: ClassVar[int]

    def bytes_needed(self, weight_count: int) -> int:
        """Counts the copies of the state's samples, and the largest update."""
        return 4 * (3 + self.update_copy_count * 2**self.restarts) * self.population * weight_count

    def init(self, key: PRNGKeyArray, mean: Weights) -> CMAState:
        """Starts from an isotropic distribution with the standard deviation `sigma`."""
        algorithm, std = self._make_algorithm(len(mean)), jnp.float32(self.sigma)
        params = algorithm.default_params.replace(std_init=std, std_max=std * jnp.float32(self.max_growth))
        distribution = algorithm.init(key, mean, params)
        if not self.restarts:
            return CMAState(distribution, params)
        batch_count, zero = 2**self.restarts, jnp.int32(0)
        batch_keys = jnp.tile(jax.random.key_data(key), (batch_count, 1))
        fitness = jnp.full((batch_count, self.population), jnp.nan, jnp.float32)
        mean, min_fitness = distribution.mean.astype(np.float32), jnp.float32(-jnp.inf)
        history = RestartHistory(mean, min_fitness, min_fitness, _init_stagnation_state(min_fitness))
        needs_restart = jnp.bool(False)
        restart = RestartState(batch_keys, fitness, zero, zero, needs_restart, history, initial_mean=mean)
        return CMAState(distribution, params, restart)

    def ask(self, key: PRNGKeyArray, state: CMAState) -> tuple[WeightMatrix, CMAState]:
        """Samples one batch, which is float32 even under `jax_enable_x64`."""
        distribution, params, restart = state
        members, distribution = self._make_algorithm(len(distribution.mean)).ask(key, distribution, params)
        if restart is not None:
            batch_keys = restart.batch_keys.at[self.batch(state)].set(jax.random.key_data(key))
            restart = restart._replace(batch_keys=batch_keys)
        return members.astype(jnp.float32), CMAState(distribution, params, restart)

    def tell(self, key: PRNGKeyArray, members: WeightMatrix, fitness: Fitness, state: CMAState) -> CMAState:
        """Stores the batch's fitness, and updates the distribution after the last batch."""
        distribution, params, restart = state
        if restart is None:
            algorithm = self._make_algorithm(len(distribution.mean))
            return CMAState(algorithm.tell(key, members, -fitness, distribution, params)[0], params)
        fitness = restart.fitness.at[self.batch(state)].set(fitness)
        state = state._replace(restart=restart._replace(fitness=fitness, generation=restart.generation + 1))
        return jax.lax.cond(self.batch(state) == 0, partial(self._finish_update, key), lambda x: x, state)

    def centre(self, state: CMAState) -> Weights:
        """Returns the distribution's mean; with restarts, that of the best run."""
        distribution, _, restart = state
        return distribution.mean.astype(np.float32) if restart is None else restart.history.solution

    def batch(self, state: CMAState) -> IntScalar:
        """Returns the index of the next batch within its update."""
        restart = state.restart
        return super().batch(state) if restart is None else restart.generation % (1 << restart.restart_count)

    def facts(self, state: CMAState) -> dict[str, IntScalar]:
        """With restarts enabled, returns their number so far and the number of members in an update."""
        if (restart := state.restart) is None:
            return {}
        return {"restarts": restart.restart_count, "ranked": self.population << restart.restart_count}

    def _make_algorithm(self, weight_count: int, batch_count: int = 1) -> ActiveCMAES:
        return self.algorithm_class(batch_count * self.population, np.zeros(weight_count, np.float32))

    def _finish_update(self, key: PRNGKeyArray, state: CMAState) -> CMAState:
        """Updates the distribution from the stored batches, then restarts if a criterion is met.

        The population doubles only at a generation that is a multiple of the new batch count. A diverged run
        cannot wait for that generation, so until then it restarts at its current size.
        """
        distribution, params, restart = state
        assert restart is not None
        restart_count, initial_mean, history = restart.restart_count, restart.initial_mean, restart.history
        branches = [partial(self._update_distribution, 2**count) for count in range(self.restarts + 1)]
        distribution = jax.lax.switch(restart_count, branches, key, distribution, params, restart)

        ranked_count, mean = self.population << restart_count, distribution.mean.astype(np.float32)
        fitness, std_ratio = restart.fitness.ravel(), distribution.std / params.std_init
        history, needs_restart = _check_restart_criteria(history, fitness, ranked_count, mean, std_ratio)
        total = mean.sum() + distribution.std + distribution.covariance.sum() + distribution.factor.sum()
        has_diverged = ~jnp.isfinite(total)
        history = optax.tree.where(has_diverged, restart.history, history)
        needs_restart |= has_diverged | restart.needs_restart
        should_double = needs_restart & (restart_count < self.restarts)
        should_double &= restart.generation % (2 << restart_count) == 0

        def start_run() -> tuple[DistributionState, RestartHistory]:
            initial = self._make_algorithm(len(mean)).init(key, initial_mean, params)
            return initial, history._replace(stagnation=_init_stagnation_state(history.solution_fitness))

        is_restarting = should_double | has_diverged
        distribution, history = jax.lax.cond(is_restarting, start_run, lambda: (distribution, history))
        restart = restart._replace(restart_count=restart_count + should_double, history=history)
        return CMAState(distribution, params, restart._replace(needs_restart=needs_restart & ~should_double))

    def _update_distribution(
        self, batch_count: int, key: Array, state: DistributionState, params: Params, restart: RestartState
    ) -> DistributionState:
        """Resamples the batches from their keys, and passes them to an algorithm of their total size."""
        sampler = self._make_algorithm(len(state.mean))
        updater = self._make_algorithm(len(state.mean), batch_count)

        def resample(key_data: UInt32[Array, " key"]) -> tuple[WeightMatrix, ...]:
            members, sampled_state = sampler.ask(jax.random.wrap_key_data(key_data), state, params)
            return members, sampled_state.noise, sampled_state.steps

        members, noise, steps = map(jnp.concatenate, jax.vmap(resample)(restart.batch_keys[:batch_count]))
        costs = -restart.fitness[:batch_count].ravel()
        update_params = updater.default_params.replace(std_max=params.std_max)
        updated, _ = updater.tell(key, members, costs, state.replace(noise=noise, steps=steps), update_params)
        return updated.replace(noise=state.noise, steps=state.steps)


class CMAES(CMAStrategy):
    """CMA-ES with a full covariance matrix. Its memory is quadratic in the number of weights.

    Attributes:
        restarts: The maximum number of IPOP restarts, at most 9.
        max_growth: The upper bound of the step size, as a multiple of `sigma`.
    """

    algorithm_class = CholeskyCMAES
    update_copy_count = 4

    def check(self, weights: int) -> None:
        """Also requires that the covariance matrix can be indexed."""
        super().check(weights)
        check_matrix_size("cma-es", weights)

    def bytes_needed(self, weight_count: int) -> int:
        """Adds the covariance, its factor, and the copies that an update makes of them."""
        return 4 * 6 * weight_count**2 + super().bytes_needed(weight_count)


class SepCMAES(CMAStrategy):
    """CMA-ES with a diagonal covariance, that is, a step size for each weight. It has `CMAES`'s options."""

    algorithm_class = DiagonalCMAES
    update_copy_count = 7

    def bytes_needed(self, weight_count: int) -> int:
        """Adds the state's vectors and their copies."""
        return 4 * 24 * weight_count + super().bytes_needed(weight_count)


def _init_stagnation_state(baseline: FloatScalar) -> StagnationState:
    """Returns the state of a run that has had no update."""
    medians = jnp.full(WINDOW_SIZE, -jnp.inf, jnp.float32)
    return StagnationState(medians, medians[0], jnp.int32(0), jnp.int32(0), baseline)


def _check_restart_criteria(
    history: RestartHistory, fitness: Fitness, ranked_count: IntScalar, mean: Weights, std_ratio: FloatScalar
) -> tuple[RestartHistory, BoolScalar]:
    """Records one update.

    A run has stagnated once `stall_count` exceeds Hansen's (2016) limit and a third of `update_count`. The
    second limit is for long runs, in which improvements become rarer.

    Args:
        history: The history before the update.
        fitness: The fitness of the ranked members, padded with NaN.
        ranked_count: The number of ranked members.
        mean: The distribution's mean after the update.
        std_ratio: The step size divided by the initial step size.

    Returns:
        The new history, and whether the run has stagnated or converged.
    """
    sorted_fitness, stagnation = jnp.sort(mask_failures(fitness))[::-1], history.stagnation
    maximum, median = sorted_fitness[0], sorted_fitness[ranked_count // 2]
    best_fitness = jnp.maximum(history.best_fitness, maximum)
    medians = jnp.append(stagnation.medians[1:], median)
    smoothed = jnp.sort(medians)[WINDOW_SIZE // 2]

    is_solved = median == best_fitness
    has_improved = smoothed > stagnation.best_smoothed_fitness
    stall_count = jnp.where(has_improved | is_solved, 0, stagnation.stall_count + 1)
    best_smoothed = jnp.maximum(stagnation.best_smoothed_fitness, smoothed)
    update_count = stagnation.update_count + 1
    stagnation = StagnationState(medians, best_smoothed, update_count, stall_count, stagnation.baseline)
    has_stagnated = stall_count > jnp.maximum(120 + 30 * len(mean) // ranked_count, update_count // 3)
    has_converged = std_ratio < jnp.where(median == maximum, MIN_TIED_STD_RATIO, MIN_STD_RATIO)

    is_best_run = smoothed >= stagnation.baseline
    solution = jnp.where(is_best_run, mean, history.solution)
    solution_fitness = jnp.where(is_best_run, smoothed, history.solution_fitness)
    return RestartHistory(solution, solution_fitness, best_fitness, stagnation), has_stagnated | has_converged
