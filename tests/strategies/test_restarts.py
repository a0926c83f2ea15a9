"""The IPOP restarts of CMA-ES."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from popjax.strategies import CMAES
from tests.strategies.helpers import KEY, compute_sphere, jit_unoptimized, run_generation

MEMBER_COUNT, WEIGHT_COUNT, SIGMA, GENERATION_COUNT = 8, 3, 2.0, 1200
STRATEGY = CMAES(MEMBER_COUNT, SIGMA, restarts=2)


def compute_rastrigin(x):
    return (x**2 + 10 - 10 * jnp.cos(2 * np.pi * x)).sum(axis=-1)


FITNESS_FUNCTIONS = {
    "rastrigin": lambda x, generation, noise: -compute_rastrigin(x),
    # The offset causes ties in float32 long before the step size converges.
    "rounded": lambda x, generation, noise: 1000 - compute_sphere(x),
    "solved": lambda x, generation, noise: jnp.minimum(500, 510 - compute_sphere(x)),
    "plateau": lambda x, generation, noise: jnp.where(generation == 0, 1.0, jnp.zeros(MEMBER_COUNT)),
    "noise": lambda x, generation, noise: noise,
    "noisy trend": lambda x, generation, noise: noise + generation / 50,
}


@jit_unoptimized
def compute_history(function_index, nan_generation):
    def run_step(state, generation):
        def compute_fitness(x):
            return jnp.stack([f(x, generation, noise) for f in FITNESS_FUNCTIONS.values()])[function_index]

        noise = jax.random.normal(jax.random.key(generation), (MEMBER_COUNT,))
        batch_index = STRATEGY.batch(state)
        p_c = jnp.where(generation == nan_generation, jnp.nan, state.distribution.p_c)
        state = state._replace(distribution=state.distribution.replace(p_c=p_c))
        state, members = run_generation(STRATEGY, compute_fitness, state, generation)
        solution, distribution = STRATEGY.centre(state), state.distribution
        row = {"batch": batch_index, "members": members, "mean": distribution.mean, "std": distribution.std}
        return state, row | {"solution": solution, "cost": compute_rastrigin(solution)} | STRATEGY.facts(
            state
        )

    initial_state = STRATEGY.init(KEY, jnp.full(WEIGHT_COUNT, 3.0))
    return jax.lax.scan(run_step, initial_state, jnp.arange(GENERATION_COUNT))[1]


def run_strategy(function_name, nan_generation=-1):
    """Returns the history, and the generations at whose end the population doubled.

    NaN is injected into the state in the generation `nan_generation`.
    """
    history = jax.device_get(compute_history(list(FITNESS_FUNCTIONS).index(function_name), nan_generation))
    return history, np.flatnonzero(np.diff(history["restarts"], prepend=0))


def test_restart_doubles_population_and_resets_sigma():
    history, restarts = run_strategy("rastrigin")
    assert list(history["ranked"][restarts]) == [2 * MEMBER_COUNT, 4 * MEMBER_COUNT]
    assert list(history["std"][restarts]) == [SIGMA, SIGMA]


def test_batches_are_aligned_and_share_one_update():
    history, _ = run_strategy("noise")
    batch_counts = np.append(np.int32(1), history["ranked"][:-1] // MEMBER_COUNT)
    assert batch_counts.max() == 4
    np.testing.assert_array_equal(history["batch"], np.arange(GENERATION_COUNT) % batch_counts)
    assert (history["batch"][1:][np.diff(batch_counts) > 0] == 0).all()
    has_moved = np.diff(history["mean"], axis=0).any(axis=1)
    assert not has_moved[(history["batch"] < batch_counts - 1)[1:]].any()


def test_update_ranks_members_of_all_batches():
    history, restarts = run_strategy("rounded")
    generation = restarts[1] + 4
    members = np.concatenate(history["members"][generation - 3 : generation + 1])
    rank_weights = np.log(16.5) - np.log(np.arange(1, 17))
    expected = rank_weights @ members[np.argsort(compute_sphere(members))[:16]] / rank_weights.sum()
    np.testing.assert_allclose(history["mean"][generation], expected, atol=1e-5)


def test_restarts_find_better_optimum_and_keep_best_solution():
    history, restarts = run_strategy("rastrigin")
    cost = history["cost"]
    assert cost[-1] < cost[restarts[0]] - 0.5
    for generation in restarts:
        assert cost[generation:].max() <= cost[generation] + 1e-3


@pytest.mark.parametrize("function_name", ["rounded", "plateau", "noise"])
def test_cma_restarts_on_stagnation(function_name):
    assert len(run_strategy(function_name)[1]) == 2


@pytest.mark.parametrize("function_name", ["solved", "noisy trend"])
def test_cma_does_not_restart_when_solved_or_improving(function_name):
    assert len(run_strategy(function_name)[1]) == 0


@pytest.mark.parametrize("nan_generation", [20, 21])
def test_cma_restarts_from_non_finite_state_before_next_ask(nan_generation):
    history, restarts = run_strategy("solved", nan_generation)
    assert list(restarts) == [21]
    assert np.isfinite(history["members"]).all()
    np.testing.assert_array_equal(
        history["solution"][nan_generation], history["solution"][nan_generation - 1]
    )
