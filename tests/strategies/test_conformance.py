"""The contract of every registered strategy, including those that a package adds through an entry point."""

import dataclasses
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from evosax import algorithms

from popjax.strategies import Evosax, MuPlusLambda, OpenES, SepCMAES, as_strategy, describe_strategy
from popjax.strategies.base import validate_options
from popjax.strategies.factory import make_algorithm
from popjax.strategies.registry import STRATEGIES, StrategyEntry
from tests.strategies.helpers import KEY, compute_sphere, jit_unoptimized, run_generation

MEMBER_COUNT, WEIGHT_COUNT, SIGMA = 16, 6, 0.3
INITIAL_MEAN = np.ones(WEIGHT_COUNT, np.float32)
SOLUTION_TREE = {"bias": np.zeros(2, np.float32), "kernel": np.zeros((2, 2), np.float32)}
EVOSAX_INSTANCE = algorithms.PGPE(MEMBER_COUNT, SOLUTION_TREE, optimizer=optax.adam(0.05))


def make_default_algorithm(entry):
    """An entry with a prefix gets the default `name` of its class."""
    return entry.load()(population=MEMBER_COUNT, sigma=SIGMA)


FACTORIES = {
    entry.name: partial(make_default_algorithm, entry)
    for entry in STRATEGIES
    if (entry.genome, entry.learner) == (StrategyEntry.genome, StrategyEntry.learner)
} | {
    "restarts": partial(SepCMAES, MEMBER_COUNT, SIGMA, restarts=1),
    "evosax:SimpleGA": partial(Evosax, MEMBER_COUNT, SIGMA, "SimpleGA"),
    "evosax:DifferentialEvolution": partial(Evosax, MEMBER_COUNT, SIGMA, "DifferentialEvolution"),
    "instance": partial(as_strategy, EVOSAX_INSTANCE),
}
"""Each registered ask-and-tell strategy over weights, and variants that take other code paths."""

NO_OVERRIDE = np.float32(12345)
"""Marks a member whose fitness is not overridden. NaN is itself a fitness value under test."""
TRACED_STRATEGIES = []


@pytest.fixture(params=FACTORIES)
def factory(request):
    return FACTORIES[request.param]


@jit_unoptimized
def init_state(strategy, mean):
    return strategy.init(KEY, mean)


@jit_unoptimized
def run_step(strategy, state, generation, overrides):
    def compute_fitness(members):
        return jnp.where(overrides == NO_OVERRIDE, -compute_sphere(members), overrides)

    TRACED_STRATEGIES.append((type(strategy), jax.tree.structure(strategy)))
    state, members = run_generation(strategy, compute_fitness, state, generation)
    return state, members, strategy.centre(state)


def run_strategy(strategy, generations, get_overrides=lambda _: NO_OVERRIDE, state=None):
    """Returns the last state, members and solution. `get_overrides(generation)` overrides the fitness."""
    state = init_state(strategy, INITIAL_MEAN) if state is None else state
    for generation in generations:
        overrides = np.full(MEMBER_COUNT, get_overrides(generation), np.float32)
        state, members, solution = run_step(strategy, state, generation, overrides)
    return state, np.asarray(members), np.asarray(solution)


@pytest.mark.parametrize("entry", list(STRATEGIES), ids=STRATEGIES.names)
def test_entry_declares_valid_options_of_its_target(entry):
    algorithm = make_default_algorithm(entry)
    validate_options(algorithm)
    assert entry.options.model_fields.keys() <= {field.name for field in dataclasses.fields(algorithm)}
    assert all(field.default is None and field.description for field in entry.options.model_fields.values())
    settings = describe_strategy(algorithm)
    assert make_algorithm(settings.pop("strategy"), **settings) == algorithm


def test_minimizes_sphere(factory):
    factory().check(WEIGHT_COUNT)
    _, _, solution = run_strategy(factory(), range(100))
    assert compute_sphere(solution) < 0.05 * compute_sphere(INITIAL_MEAN)


def test_initial_population_has_std_sigma(factory):
    _, members, _ = run_strategy(factory(), range(1))
    assert np.sqrt(np.mean((members - INITIAL_MEAN) ** 2)) == pytest.approx(factory().sigma, rel=0.3)


def test_recovers_from_long_fitness_plateau(factory):
    state, members, _ = run_strategy(factory(), range(600), lambda _: -200)
    assert 0.01 < members.std(axis=0).mean() / factory().sigma < 30
    _, _, solution = run_strategy(factory(), range(600, 900), state=state)
    assert compute_sphere(solution) < compute_sphere(members).min()


@pytest.mark.parametrize("failure", [np.nan, np.inf, -np.inf])
def test_tolerates_failed_members_and_generations(factory, failure):
    def get_overrides(generation):
        return np.where((np.arange(MEMBER_COUNT) % 5 == 4) | (generation % 20 == 0), failure, NO_OVERRIDE)

    _, members, solution = run_strategy(factory(), range(120), get_overrides)
    assert np.isfinite(members).all()
    assert compute_sphere(solution) < 0.1 * compute_sphere(INITIAL_MEAN)


def test_compiles_once_across_generations_and_sigmas(factory):
    run_strategy(factory(), range(3))
    run_strategy(factory().replace(sigma=0.2), range(3))
    assert TRACED_STRATEGIES.count((type(factory()), jax.tree.structure(factory()))) == 1


def test_resumes_exactly_from_numpy_arrays(factory):
    state, _, _ = run_strategy(factory(), range(5))
    structure = jax.tree.structure(init_state(factory(), INITIAL_MEAN))
    restored = structure.unflatten([np.array(leaf) for leaf in jax.tree.leaves(state)])
    actual = run_strategy(factory(), range(5, 10), state=restored)
    expected = run_strategy(factory(), range(10))
    np.testing.assert_equal(*jax.device_get([jax.tree.leaves(actual), jax.tree.leaves(expected)]))


def test_has_no_callbacks_and_uses_highest_matmul_precision(factory):
    state = init_state(factory(), INITIAL_MEAN)
    program = run_step.lower(factory(), state, 0, np.full(MEMBER_COUNT, NO_OVERRIDE)).as_text()
    assert "callback" not in program
    assert all("HIGHEST" in line for line in program.splitlines() if "dot_general" in line)


def scan_generations(strategy, sigma):
    strategy = strategy.replace(sigma=sigma)
    strategy.check(WEIGHT_COUNT)
    step = partial(run_generation, strategy, lambda members: -compute_sphere(members))
    return jax.lax.scan(step, strategy.init(KEY, INITIAL_MEAN), jnp.arange(2))[1]


@pytest.mark.parametrize("name", ["sep-cma-es", "open-es", "deep-ga", "mu-plus-lambda"])
def test_supports_scan_and_vmap_over_sigma(name):
    sweep_sigma = jit_unoptimized(jax.vmap(partial(scan_generations, FACTORIES[name]())))
    members = np.asarray(sweep_sigma(np.float32([0.1, SIGMA])))
    _, expected, _ = run_strategy(FACTORIES[name](), range(2))
    chex.assert_trees_all_close(members[1, 1], expected, atol=1e-5)
    assert np.ptp(members[0]) < np.ptp(members[1])


@pytest.mark.parametrize("name", ["mu-plus-lambda", "deep-ga", "evosax:SimpleGA"])
def test_elitist_strategy_preserves_optimum(name):
    strategy = FACTORIES[name]()
    _, members, solution = run_strategy(strategy, range(20), state=init_state(strategy, 0 * INITIAL_MEAN))
    assert compute_sphere(members).min() == compute_sphere(solution) == 0


@pytest.mark.parametrize("name", ["cma-es", "sep-cma-es"])
def test_cma_keeps_step_size_under_constant_fitness(name):
    state, _, _ = run_strategy(FACTORIES[name](), range(600), lambda _: 200)
    assert state.distribution.std == pytest.approx(SIGMA, rel=1e-3)


def test_mu_plus_lambda_keeps_better_half_with_one_child_each():
    strategy = MuPlusLambda(MEMBER_COUNT, 0.01)
    state, previous, _ = run_strategy(strategy, range(3))
    parents, children = np.split(run_strategy(strategy, [3], state=state)[1], 2)
    expected = previous[np.argsort(compute_sphere(previous))[: MEMBER_COUNT // 2]]
    np.testing.assert_array_equal(parents, expected)
    assert (children - parents).std() == pytest.approx(0.01, rel=0.3)


def test_deep_ga_replaces_elite_only_after_reevaluation():
    strategy, indices = FACTORIES["deep-ga"](), np.arange(MEMBER_COUNT)
    state, first_members, elite = run_strategy(strategy, [0], lambda _: indices == 9)
    np.testing.assert_array_equal(elite, INITIAL_MEAN)
    _, second_members, elite = run_strategy(strategy, [1], lambda _: indices == 0, state)
    np.testing.assert_array_equal(second_members[:2], [INITIAL_MEAN, first_members[9]])
    np.testing.assert_array_equal(elite, INITIAL_MEAN)
    _, _, elite = run_strategy(strategy, [1], lambda _: indices == 1, state)
    np.testing.assert_array_equal(elite, first_members[9])


def test_deep_ga_never_selects_failed_member():
    fitness = np.where(np.arange(MEMBER_COUNT) == 9, 1, np.nan)
    parents, members, _ = run_strategy(FACTORIES["deep-ga"](), [0], lambda _: fitness)
    np.testing.assert_array_equal(parents, [INITIAL_MEAN, members[9], INITIAL_MEAN, INITIAL_MEAN])


def test_open_es_samples_antithetic_pairs_and_skips_constant_fitness():
    state, _, mean = run_strategy(FACTORIES["open-es"](), range(5))
    _, members, next_mean = run_strategy(FACTORIES["open-es"](), [5], lambda _: 500, state)
    np.testing.assert_allclose(members[0::2] - mean, mean - members[1::2], atol=1e-6)
    np.testing.assert_array_equal(next_mean, mean)


def test_open_es_decays_sigma_and_learning_rate_to_floor():
    strategy = OpenES(MEMBER_COUNT, 0.3, learning_rate=0.1, decay=0.5)
    state, _, _ = run_strategy(strategy, range(20), lambda _: 500)
    _, members, mean = run_strategy(strategy, [20], state=state)
    assert (members - INITIAL_MEAN).std() == pytest.approx(0.03, rel=0.3)
    # Adam's first update has the magnitude of its learning rate.
    np.testing.assert_allclose(abs(mean - INITIAL_MEAN), 0.01, rtol=1e-3)
