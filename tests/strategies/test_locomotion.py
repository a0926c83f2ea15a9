"""`ars` and `pgpe` follow the update rules of their papers, which the tests restate in NumPy."""

import numpy as np
import pytest
from scipy.stats import rankdata

from popjax.strategies import ARS, PGPE
from tests.strategies.helpers import KEY, jit_unoptimized

PAIR_COUNT, WEIGHT_COUNT, SIGMA = 8, 5, 0.2
MEAN = np.linspace(-1, 1, WEIGHT_COUNT, dtype=np.float32)


@jit_unoptimized
def init_state(strategy):
    return strategy.init(KEY, MEAN)


@jit_unoptimized
def run_generation(strategy, state, fitness):
    members, state = strategy.ask(KEY, state)
    return strategy.tell(KEY, members, fitness, state), members


def sample_fitness(seed):
    return np.random.default_rng(seed).normal(500, 10.0 ** (seed - 1), 2 * PAIR_COUNT).astype(np.float32)


@pytest.mark.parametrize("seed", range(4))
def test_ars_follows_top_directions_scaled_by_their_std(seed):
    strategy, fitness = ARS(2 * PAIR_COUNT, SIGMA, 0.05, top_fraction=0.25), sample_fitness(seed)
    state, members = run_generation(strategy, init_state(strategy), fitness)

    directions, pairs = (
        (np.asarray(members)[:PAIR_COUNT] - MEAN) / SIGMA,
        fitness.reshape(2, -1).astype(float),
    )
    top = np.argsort(-pairs.max(axis=0))[:2]
    expected = MEAN + 0.05 / (2 * pairs[:, top].std()) * (pairs[0, top] - pairs[1, top]) @ directions[top]
    np.testing.assert_allclose(strategy.centre(state), expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_pgpe_steps_along_normalized_gradient_and_adapts_stds(seed):
    strategy, fitness = PGPE(2 * PAIR_COUNT, SIGMA, 0.05, sigma_learning_rate=0.3), sample_fitness(seed)
    state, members = run_generation(strategy, init_state(strategy), fitness)

    noise = np.asarray(members)[:PAIR_COUNT] - MEAN
    plus, minus = ((rankdata(fitness) - 1) / (len(fitness) - 1) - 0.5).reshape(2, -1)
    gradient = (plus - minus) @ noise
    expected_mean = MEAN + 0.05 * gradient / np.linalg.norm(gradient)
    np.testing.assert_allclose(strategy.centre(state), expected_mean, atol=1e-5)
    std_gradient = (plus + minus) / 2 @ ((noise**2 - SIGMA**2) / SIGMA) / PAIR_COUNT
    np.testing.assert_allclose(state.algorithm_state.std, SIGMA + 0.3 * std_gradient, atol=1e-5)


def test_pgpe_limits_speed_to_twice_the_learning_rate():
    strategy = PGPE(2 * PAIR_COUNT, SIGMA, 0.05, sigma_learning_rate=0.0)
    states = [init_state(strategy)]
    for _ in range(5):
        states.append(run_generation(strategy, states[-1], sample_fitness(1))[0])
    speeds = np.linalg.norm(np.diff([strategy.centre(state) for state in states], axis=0), axis=1)
    np.testing.assert_allclose(speeds, [0.05, 0.095, 0.1, 0.1, 0.1], rtol=1e-3)


@pytest.mark.parametrize(
    "strategy", [ARS(2 * PAIR_COUNT, SIGMA, top_fraction=0.25), PGPE(2 * PAIR_COUNT, SIGMA, 0.05)], ids=type
)
def test_mean_stays_when_all_members_tie(strategy):
    state, _ = run_generation(strategy, init_state(strategy), sample_fitness(1))
    next_state, _ = run_generation(strategy, state, np.full(2 * PAIR_COUNT, 500, np.float32))
    np.testing.assert_array_equal(strategy.centre(next_state), strategy.centre(state))


@pytest.mark.parametrize("cls", [ARS, PGPE])
def test_odd_population_is_rejected(cls):
    with pytest.raises(ValueError, match="population must be even, not 7"):
        cls(population=7).check(WEIGHT_COUNT)
