"""The objectives of selection, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import arrays

import popjax
import popjax_envs
from popjax.evaluation.fitness import PolicyFitness
from popjax.policies import MLP
from popjax.rollout.objective import make_objective
from popjax.rollout.spec import Scores
from popjax.strategies import OpenES

REFERENCES = {
    "mean": lambda returns: returns.mean(axis=1),
    "median": lambda returns: np.median(returns, axis=1),
    "min": lambda returns: returns.min(axis=1),
    "cvar:1": lambda returns: returns.mean(axis=1),
    # With four copies of each episode, a quarter of them is a whole number.
    "cvar:0.25": lambda returns: np.sort(returns.repeat(4, axis=1))[:, : returns.shape[1]].mean(axis=1),
}


@jax.jit
def compute_fitness(objective, returns, steps):
    return objective.compute_fitness(Scores(returns, steps, {}), True, lambda: jnp.ones((len(returns), 2)))


@pytest.mark.parametrize("name", REFERENCES)
@given(arrays(np.int32, (3, 7), elements=st.integers(1, 20)), st.sets(st.integers(0, 6), max_size=6))
def test_statistic_equals_reference_without_the_episodes_that_all_fail(name, steps, failed_episodes):
    returns = np.float32(steps) ** 2
    expected = REFERENCES[name](np.delete(returns - 3 * steps, list(failed_episodes), axis=1))
    returns[:, list(failed_episodes)] = np.nan
    np.testing.assert_allclose(compute_fitness(make_objective(name, 3), returns, steps), expected, atol=1e-3)


@pytest.mark.parametrize("fitness", ["median", lambda scores, weights: jnp.nanmax(scores.returns, axis=1)])
def test_member_that_fails_in_one_episode_has_no_fitness(fitness):
    returns = np.float32([[np.nan, 2, 2, 2], [np.nan, 9, 9, np.nan]])
    np.testing.assert_array_equal(compute_fitness(make_objective(fitness), returns, returns), [2, np.nan])


def test_function_is_traced_again_after_its_data_changes():
    scale, returns = [1], np.ones((2, 2), np.float32)

    def fitness(scores, weights):
        return scale[0] * scores.returns.sum(axis=1)

    assert compute_fitness(make_objective(fitness), returns, returns)[0] == 2
    scale[0] = 5
    assert compute_fitness(make_objective(fitness), returns, returns)[0] == 10


def test_function_scores_one_policy_with_the_shapes_of_training():
    def fitness(scores, weights):
        assert (scores.returns.shape, weights.shape) == ((5, 2), (5, 3))
        return scores.returns.sum(axis=1) - weights.sum(axis=1)

    returns = np.float32([1, 2, np.nan, 3, 4])
    policy_fitness = PolicyFitness("fitness", make_objective(fitness), 5, 2, weight_count=3)
    assert policy_fitness.compute_value(Scores(returns, returns, {}), np.isnan(returns), np.ones(9)) == 5 - 3


def test_only_a_function_that_reads_the_weights_needs_memory_for_them():
    arguments = popjax_envs.CartPole(), MLP((1000, 1000)), OpenES(population=10**5)
    popjax.Trainer(*arguments, episodes=1, fitness=lambda scores, weights: -scores.steps[:, 0] / len(weights))
    with pytest.raises(MemoryError, match="would fit"):
        popjax.Trainer(*arguments, episodes=1, fitness=lambda scores, weights: weights[:, 0])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"fitness": "max"}, "mean, median, min, cvar:FRACTION or a function"),
        ({"fitness": "cvar"}, r"fraction in \(0, 1\]"),
        ({"fitness": "cvar:25"}, r"fraction in \(0, 1\]"),
        ({"fitness": lambda scores, weights: scores.returns}, r"shape \(64,\).*not shape \(64, 8\)"),
        ({"fitness": lambda scores, weights: np.quantile(scores.returns, 0.1, axis=1)}, "jax.numpy"),
        ({"alive_bonus": np.nan}, "finite number"),
    ],
)
def test_invalid_objective_is_rejected(keywords, message):
    with pytest.raises(ValueError, match=message):
        popjax.Trainer(popjax_envs.CartPole(), **keywords)
