"""The corrected evosax algorithms against their papers' equations, computed in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from evosax import algorithms

from popjax.strategies import Evosax, as_strategy
from tests.strategies.helpers import KEY, compute_sphere, jit_unoptimized, run_generation

MEMBER_COUNT, WEIGHT_COUNT = 8, 6
INITIAL_MEAN = np.ones(WEIGHT_COUNT, np.float32)
IDENTITY = np.eye(WEIGHT_COUNT)
ROTATION = np.float32(np.linalg.qr(np.random.default_rng(0).normal(size=IDENTITY.shape))[0])


def compute_rotated_cost(members):
    return (np.float32(np.logspace(0, 3, WEIGHT_COUNT)) * (members @ ROTATION) ** 2).sum(axis=-1)


def run_generations(strategy, generation_count, compute_cost=compute_rotated_cost):
    """Returns the algorithm's state previous the last generation, the state after it, and its members."""

    def run_step(state, index):
        next_state, members = run_generation(strategy, lambda x: -compute_cost(x), state, index)
        return next_state, (state.algorithm_state, next_state, members)

    history = jit_unoptimized(
        lambda: jax.lax.scan(run_step, strategy.init(KEY, INITIAL_MEAN), jnp.arange(generation_count))[1]
    )()
    return jax.tree.map(lambda values: np.asarray(values)[-1], history)


def sort_by_cost(values, members):
    return values[np.argsort(compute_rotated_cost(members))]


def test_xnes_multiplies_its_shape_by_a_matrix_exponential():
    previous, state, members = run_generations(Evosax(MEMBER_COUNT, 0.3, "xNES"), 10)
    noise, params = state.algorithm_state.z, state.params
    np.testing.assert_allclose(members, previous.mean + previous.std * noise @ previous.B.T, atol=1e-5)
    ranked_noise = sort_by_cost(noise, members)
    gradient = sum(u * (np.outer(z, z) - IDENTITY) for u, z in zip(params.weights, ranked_noise, strict=True))
    gradient -= np.trace(gradient) / WEIGHT_COUNT * IDENTITY
    np.testing.assert_allclose(
        state.algorithm_state.B, previous.B @ scipy.linalg.expm(params.lr_B / 2 * gradient), atol=1e-5
    )
    assert np.linalg.det(state.algorithm_state.B) == pytest.approx(1, rel=1e-4)


def test_xnes_instance_starts_with_its_std_init():
    algorithm = algorithms.xNES(MEMBER_COUNT, INITIAL_MEAN)
    members = run_generations(as_strategy(algorithm, algorithm.default_params.replace(std_init=0.1)), 1)[2]
    assert (members - INITIAL_MEAN).std() == pytest.approx(0.1, rel=0.3)


def test_ma_es_weights_its_samples_by_rank():
    previous, state, members = run_generations(Evosax(MEMBER_COUNT, 0.3, "MA_ES"), 10)
    params, path, noise = (
        state.params,
        state.algorithm_state.p_std,
        sort_by_cost(state.algorithm_state.z, members),
    )
    rank_one, rank_mu = np.outer(path, path) - IDENTITY, (noise.T * params.weights) @ noise - IDENTITY
    expected = previous.M @ (IDENTITY + params.c_1 / 2 * rank_one + params.c_mu / 2 * rank_mu)
    np.testing.assert_allclose(state.algorithm_state.M, expected, atol=1e-5)


def test_lm_ma_es_weights_its_samples_by_rank():
    previous, state, members = run_generations(Evosax(MEMBER_COUNT, 0.3, "LM_MA_ES"), 10)
    params, rates = state.params, state.params.c_c[:, None]
    selected_step = params.weights @ sort_by_cost(state.algorithm_state.z, members)
    expected = (1 - rates) * previous.M + np.sqrt(params.mu_eff * rates * (2 - rates)) * selected_step
    np.testing.assert_allclose(state.algorithm_state.M, expected, atol=1e-5)


def test_rm_es_instance_ranks_costs_and_grows_its_step_size_on_a_slope():
    strategy = as_strategy(algorithms.Rm_ES(MEMBER_COUNT, INITIAL_MEAN))
    _, state, members = run_generations(strategy, 20, lambda x: x[:, 0])
    np.testing.assert_array_equal(state.algorithm_state.fitness_elites_sorted, np.sort(members[:, 0])[:4])
    assert state.algorithm_state.std > 2 * strategy.sigma


@pytest.mark.parametrize("name", ["iAMaLGaM_Full", "iAMaLGaM_Univariate"])
def test_amalgam_scales_its_samples_and_its_ratio_by_the_multiplied_covariance(name):
    strategy = Evosax(MEMBER_COUNT, 0.1, name)

    @jit_unoptimized
    def run_step(multiplier, displacement):
        """Samples with `multiplier`, and reports improvements at `displacement` from the mean."""
        state = strategy.init(KEY, INITIAL_MEAN)
        state = state._replace(algorithm_state=state.algorithm_state.replace(c_mult=multiplier))
        members, state = strategy.ask(KEY, state)
        improved_members = jnp.broadcast_to(INITIAL_MEAN + displacement, members.shape)
        return members, strategy.tell(KEY, improved_members, members[:, 0], state).algorithm_state.c_mult

    members, multiplier = run_step(25.0, 0.45)
    assert (np.asarray(members) - INITIAL_MEAN).std() == pytest.approx(0.5, rel=0.3)
    assert multiplier == 25
    assert run_step(25.0, 0.55)[1] == pytest.approx(25 / 0.9)


def test_samr_ga_keeps_its_elite_and_its_mutation_rate():
    previous, state, members = run_generations(Evosax(MEMBER_COUNT, 0.3, "SAMR_GA"), 10)
    elite_index = previous.fitness.argmin()
    np.testing.assert_array_equal(members[0], previous.population[elite_index])
    assert state.algorithm_state.std[0] == previous.std[elite_index]


def test_pso_leaves_the_span_of_its_initial_positions():
    """Five particles span four of the six dimensions, and the optimum lies outside that subspace."""
    state = run_generations(Evosax(5, 1.0, "PSO"), 300, compute_sphere)[1]
    assert compute_sphere(state.solution) == pytest.approx(state.algorithm_state.fitness_best.min())
    assert compute_sphere(state.solution) < 0.05
