"""The CMA-ES update, compared with pycma and evosax."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from evosax.algorithms import CMA_ES
from hypothesis import given, strategies as st

from popjax.strategies import CMAES
from popjax.strategies.cma.distribution import CholeskyCMAES, DiagonalCMAES
from tests.strategies.helpers import (
    KEY,
    compute_ellipsoid,
    compute_sphere,
    count_pycma_evaluations,
    jit_unoptimized,
    run_generation,
)

TARGET_COST = 1e-6
ALGORITHM = CholeskyCMAES(8, np.zeros(5, np.float32))


def compute_rotated_ellipsoid(x):
    rotation, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(x.shape[1],) * 2))
    return compute_ellipsoid(x @ rotation)


def compute_rosenbrock(x):
    x = x - 1  # The initial mean is 1, which would be the optimum.
    return (100 * (x[:, 1:] - x[:, :-1] ** 2) ** 2 + (1 - x[:, :-1]) ** 2).sum(axis=1)


def init_algorithm(algorithm):
    params = algorithm.default_params.replace(std_init=0.5)
    return algorithm.init(KEY, jax.tree.map(jnp.ones_like, algorithm.solution), params), params


def run_step(algorithm, objective, key, state, params):
    key = jax.random.fold_in(key, state.generation_counter)
    population, state = algorithm.ask(key, state, params)
    return algorithm.tell(key, population, objective(population), state, params)[0]


@jit_unoptimized
def run_first_step(costs):
    return run_step(ALGORITHM, lambda _: costs, KEY, *init_algorithm(ALGORITHM))


def tell_costs(costs):
    return run_first_step(np.float32(costs))


def get_distribution(state):
    return state.mean, state.std, state.p_std, state.p_c, state.covariance, state.factor


@partial(jit_unoptimized, static_argnums=(0, 1))
def count_evaluations(algorithm, objectives, objective_index, key):
    """Returns the number of evaluations until the cost reaches `TARGET_COST`."""
    state, params = init_algorithm(algorithm)
    objective = partial(jax.lax.switch, objective_index, objectives)
    state = jax.lax.while_loop(
        lambda state: (state.best_fitness > TARGET_COST) & (state.generation_counter < 3000),
        lambda state: run_step(algorithm, objective, key, state, params),
        state,
    )
    return state.generation_counter * algorithm.population_size


@pytest.mark.filterwarnings("ignore:elements of z2")
@pytest.mark.parametrize(
    ("cls", "dimension", "member_count", "objectives", "seed_count", "max_evaluations"),
    [
        (CholeskyCMAES, 10, 10, (compute_sphere, compute_rotated_ellipsoid, compute_rosenbrock), 3, np.inf),
        # An absolute variance floor would need ten times as many evaluations.
        (CholeskyCMAES, 10, 500, (compute_ellipsoid,), 1, 22_500),
        # At this dimension, the factor is not recomputed in every generation.
        (CholeskyCMAES, 24, 13, (compute_ellipsoid,), 1, np.inf),
        # The learning rates of the full covariance would need ten times as many evaluations.
        (DiagonalCMAES, 100, 17, (compute_ellipsoid,), 1, 25_400),
        (DiagonalCMAES, 10, 100, (compute_ellipsoid,), 1, np.inf),
    ],
)
def test_evaluation_count_matches_pycma(
    cls, dimension, member_count, objectives, seed_count, max_evaluations
):
    algorithm = cls(member_count, np.zeros(dimension, np.float32))
    keys = [jax.random.key(seed) for seed in range(2 * seed_count - 1)]
    count_reference = partial(count_pycma_evaluations, CMA_diagonal=cls is DiagonalCMAES)
    for index, objective in enumerate(objectives):
        actual = [count_evaluations(algorithm, objectives, index, key) for key in keys]
        reference = [
            count_reference(objective, TARGET_COST, dimension, member_count, seed + 1)
            for seed in range(seed_count)
        ]
        assert np.median(actual) <= 1.3 * np.median(reference) < np.inf, objective.__name__
        assert np.median(actual) <= max_evaluations


def test_fixed_seed_reproduces_recorded_mean():
    """A change to the keys or the arithmetic would make published runs irreproducible."""
    strategy = CMAES(8, 0.3)

    def update_state(generation, state):
        return run_generation(strategy, lambda x: -compute_sphere(x), state, generation)[0]

    state = jit_unoptimized(lambda: jax.lax.fori_loop(0, 10, update_state, strategy.init(KEY, jnp.ones(3))))()
    np.testing.assert_allclose(strategy.centre(state), [0.072446, -0.113183, -0.041021], atol=1e-5)


def test_update_matches_evosax_with_negative_weights():
    reference = CMA_ES(8, ALGORITHM.solution)

    @jit_unoptimized
    def update_both():
        state, params = init_algorithm(ALGORITHM)
        population, state = ALGORITHM.ask(KEY, state, params)
        costs = compute_sphere(population)
        expected, _ = reference.tell(KEY, population, costs, reference.init(KEY, state.mean, params), params)
        return *ALGORITHM.tell(KEY, population, costs, state, params), expected, params

    actual, metrics, expected, params = jax.tree.map(np.asarray, update_both())
    assert params.weights.min() < 0
    assert metrics == {}
    np.testing.assert_allclose(actual.mean, expected.mean, atol=1e-6)
    covariance = actual.std**2 * actual.factor.T @ actual.factor
    np.testing.assert_allclose(covariance, expected.std**2 * expected.C, atol=1e-6)


@pytest.mark.parametrize(
    ("cls", "dimension", "member_count"),
    [(CholeskyCMAES, 1, 2), (CholeskyCMAES, 12, 15), (CholeskyCMAES, 2, 500), (DiagonalCMAES, 3, 200)],
)
def test_state_stays_finite_under_random_fitness_and_after_convergence(cls, dimension, member_count):
    algorithm = cls(member_count, np.zeros(dimension, np.float32))
    generation_count = 2000 if member_count < 100 else 100

    @jit_unoptimized
    def run_algorithm(objective_index):
        state, params = init_algorithm(algorithm)

        def update_state(generation, state):
            def compute_costs(x):
                noise = jax.random.uniform(jax.random.key(generation), (member_count,))
                ridge = x.sum(axis=1) ** 2  # This drives the condition number beyond float32's precision.
                return jnp.stack([compute_sphere(x), noise, ridge, x[:, 0]])[objective_index]

            return run_step(algorithm, compute_costs, KEY, state, params)

        return jax.lax.fori_loop(0, generation_count, update_state, state)

    states = jax.tree.map(np.asarray, [run_algorithm(index) for index in range(4)])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(states))
    assert states[0].best_fitness < 1e-20
    for state in states:
        variances = np.diag(state.covariance) if cls is CholeskyCMAES else state.covariance
        assert state.std > 0
        assert variances.mean() == pytest.approx(1, rel=0.2)


@pytest.mark.parametrize(
    "covariance", [[[1, 1], [1, 1]], [[1, 2], [2, 1]], [[1, 0], [0, 0]], [[1, 0], [0, -1]]]
)
def test_singular_or_indefinite_covariance_is_regularized(covariance):
    regularized, factor = jit_unoptimized(ALGORITHM._factorize)(np.float32(covariance))
    assert (np.diagonal(factor) > 0).all()
    np.testing.assert_allclose(factor.T @ factor, regularized, rtol=1e-5)


@pytest.mark.parametrize("failure", [np.nan, np.inf, -np.inf])
def test_failed_member_ranks_last(failure):
    chex.assert_trees_all_equal(tell_costs([failure, *range(7)]), tell_costs([99, *range(7)]))
    chex.assert_tree_all_finite(get_distribution(tell_costs([failure] * 8)))


def test_ties_are_broken_by_index():
    chex.assert_trees_all_equal(tell_costs([0] * 6 + [1] * 2), tell_costs(range(8)))


@given(st.lists(st.integers(-5, 5), min_size=8, max_size=8), st.floats(0.1, 10), st.floats(-100, 100))
def test_update_is_invariant_to_monotonic_cost_transforms(costs, scale, shift):
    transformed = scale * np.exp(costs) + shift
    chex.assert_trees_all_equal(
        get_distribution(tell_costs(costs)), get_distribution(tell_costs(transformed))
    )


def test_equality_depends_on_class_and_shapes():
    assert len({ALGORITHM, CholeskyCMAES(8, np.zeros(5, np.float32))}) == 1
    assert CholeskyCMAES(8, np.zeros(6, np.float32)) != ALGORITHM != CholeskyCMAES(9, ALGORITHM.solution)
    assert DiagonalCMAES(8, ALGORITHM.solution) != ALGORITHM
