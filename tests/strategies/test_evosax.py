"""The adapter for evosax's algorithms, by name and as instances."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from evosax import algorithms
from evosax.algorithms.distribution_based import base
from evosax.core.fitness_shaping import standardize_fitness_shaping_fn

from popjax.strategies import CMAES, Evosax, as_strategy, describe_strategy
from popjax.strategies.evosax.catalog import ALGORITHMS, UNSUPPORTED_REASONS
from tests.strategies.helpers import KEY, jit_unoptimized, run_generation

SOLUTION_TREE = {"bias": np.zeros(2, np.float32), "kernel": np.zeros((2, 2), np.float32)}
INITIAL_MEAN = np.ones(6, np.float32)


@pytest.mark.filterwarnings("ignore:optax.global_norm")
@pytest.mark.parametrize("name", sorted(ALGORITHMS.keys() - UNSUPPORTED_REASONS.keys()))
def test_each_algorithm_preserves_state_shapes_and_dtypes(name):
    def run_step(strategy):
        strategy.check(6)
        state = strategy.init(KEY, INITIAL_MEAN)
        members, sampled_state = strategy.ask(KEY, state)
        return state, strategy.tell(KEY, members, members[:, 0], sampled_state), members

    initial_state, next_state, members = jax.eval_shape(run_step, Evosax(8, 0.3, name))
    assert jax.tree.leaves(initial_state) == jax.tree.leaves(next_state)
    assert all(leaf.size and not leaf.weak_type for leaf in jax.tree.leaves(initial_state))
    assert (members.shape, members.dtype) == ((8, 6), np.float32)


@pytest.mark.parametrize("name", UNSUPPORTED_REASONS)
def test_unsupported_algorithm_is_rejected_before_construction(name, monkeypatch):
    monkeypatch.setattr(
        ALGORITHMS[name], "__init__", lambda *_, **__: pytest.fail("the algorithm was constructed")
    )
    with pytest.raises(ValueError, match=f"evosax:{name} is not supported: it"):
        Evosax(name=name.lower())


@pytest.mark.parametrize("name", ["Open_ES", "xNES", "iAMaLGaM_Univariate"])
def test_sigma_sets_initial_step_size_in_params_or_state(name):
    strategy = Evosax(8, 0.01, name)
    members = jit_unoptimized(lambda strategy: strategy.ask(KEY, strategy.init(KEY, INITIAL_MEAN))[0])(
        strategy
    )
    assert (np.asarray(members) - INITIAL_MEAN).std() == pytest.approx(0.01, rel=0.3)


def test_evosax_cma_keeps_step_size_under_constant_fitness():
    strategy = Evosax(64, 1.0, "CMA_ES")

    def update_state(generation, state):
        return run_generation(strategy, lambda _: jnp.full(64, 200.0), state, generation)[0]

    state = jit_unoptimized(
        lambda: jax.lax.fori_loop(0, 500, update_state, strategy.init(KEY, jnp.ones(50)))
    )().algorithm_state
    assert np.isfinite(state.mean).all()
    assert 0.1 < state.std < 10, state.std


class CostRecorder(base.DistributionBasedAlgorithm):
    """Stores the shaped costs that it receives as its mean."""

    _default_params = base.Params()

    def _init(self, key, params):
        return base.State(best_solution=jnp.zeros(6), best_fitness=jnp.inf, generation_counter=0, mean=None)

    def _ask(self, key, state, params):
        return jnp.tile(state.mean, (self.population_size, 1)), state

    def _tell(self, key, population, fitness, state, params):
        return state.replace(mean=fitness)


def tell_fitness(algorithm, fitness):
    """Returns the algorithm's mean next_state one generation with this fitness."""
    strategy = as_strategy(algorithm)
    strategy.check(6)

    @jit_unoptimized
    def compute_mean(fitness):
        state, _ = run_generation(strategy, lambda _: fitness, strategy.init(KEY, INITIAL_MEAN), 0)
        return strategy.centre(state)

    return np.asarray(compute_mean(np.float32(fitness)))


def test_subclass_receives_finite_costs_with_failures_highest():
    costs = tell_fitness(CostRecorder(6, SOLUTION_TREE), [2, 0, 5, np.nan, np.inf, -np.inf])
    assert list(costs[:3]) == [-2, 0, -5]
    assert costs[3] == costs[4] == costs[5]
    assert 0 < costs[3] < 1e-3


def test_instance_gets_accurate_shaping_without_mutation():
    algorithm = CostRecorder(6, SOLUTION_TREE, standardize_fitness_shaping_fn)
    np.testing.assert_allclose(
        tell_fitness(algorithm, [500] * 3 + [499.875] * 3), [-1] * 3 + [1] * 3, atol=1e-5
    )
    assert algorithm.fitness_shaping_fn is standardize_fitness_shaping_fn


def test_instance_keeps_optimizer_and_accepts_params():
    algorithm = algorithms.SimpleES(6, SOLUTION_TREE, optimizer=optax.sgd(0.0))
    np.testing.assert_array_equal(tell_fitness(algorithm, range(6)), INITIAL_MEAN)
    strategy = as_strategy(algorithm, algorithm.default_params.replace(std_init=0.25, c_std=0.5))
    params = jit_unoptimized(strategy.init)(KEY, INITIAL_MEAN).params
    assert (strategy.population, strategy.sigma, params.std_init, params.c_std) == (6, 0.25, 0.25, 0.5)
    assert describe_strategy(strategy) is None


def test_settings_that_contradict_instance_are_rejected():
    strategy = as_strategy(algorithms.Open_ES(8, SOLUTION_TREE, std_schedule=optax.constant_schedule(0.1)))
    strategy.check(6)
    with pytest.raises(ValueError, match="holds 6 numbers, and the policy has 7 weights"):
        strategy.check(7)
    with pytest.raises(ValueError, match="population must be the instance's population_size, 8"):
        strategy.replace(population=10).check(6)
    with pytest.raises(ValueError, match=r"sigma must be the start of the instance's std_schedule, 0\.1"):
        strategy.replace(sigma=0.2).check(6)


def test_as_strategy_accepts_only_strategies_and_single_mean_instances():
    strategy = CMAES()
    assert as_strategy(strategy) is strategy
    for invalid_value in ("cma-es", algorithms.CMA_ES, CMAES, None):
        with pytest.raises(TypeError, match="strategy must be an instance"):
            as_strategy(invalid_value)
    with pytest.raises(ValueError, match="SV_CMA_ES is not supported"):
        as_strategy(algorithms.SV_CMA_ES(8, 2, INITIAL_MEAN))
