"""`Trainer`'s pure `init` and `step`, under JAX transformations."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import popjax
import popjax_envs
from popjax.policies import MLP
from popjax.strategies import CMAES
from tests.toy import QuadraticRewardEnv

KEY = jax.random.key(0)


def run_generations(trainer, key, generation_count):
    return jax.lax.scan(lambda state, _: trainer.step(state), trainer.init(key), length=generation_count)


@pytest.mark.parametrize("jit", [popjax.jit, jax.jit])
def test_step_preserves_shapes_and_compiles_once(jit):
    trainer = popjax.Trainer(popjax_envs.CartPole(), strategy=CMAES(population=13), episodes=3)
    chex.clear_trace_counter()
    step = jit(chex.assert_max_traces(trainer.step, n=1))
    initial_state = trainer.init(KEY)
    next_state, metrics = step(initial_state)
    final_state, _ = step(next_state)

    chex.assert_trees_all_equal_shapes_and_dtypes(initial_state, final_state)
    chex.assert_trees_all_equal_shapes_and_dtypes(metrics, trainer.make_empty_metrics(initial_state))
    np.testing.assert_allclose(metrics.steps, 3 * metrics.fitness, rtol=1e-6)
    assert final_state.generation == 2


@pytest.mark.optimized
def test_cartpole_stays_solved_when_fitness_is_constant():
    env = popjax_envs.CartPole()
    trainer = popjax.Trainer(env)
    state, metrics = popjax.jit(lambda key: run_generations(trainer, key, 1000))(KEY)
    assert np.isfinite(metrics.fitness).all()
    assert metrics.mean[-100:].mean() > 490
    scores = popjax.evaluate(env, MLP(), trainer.candidates(state)[0][None], 100)
    np.testing.assert_array_equal(scores.returns, 500)


@pytest.mark.slow
def test_vmap_over_seeds_equals_sequential_runs():
    trainer = popjax.Trainer(popjax_envs.CartPole())
    keys = jax.random.split(KEY, 3)
    compute_fitness = jax.jit(lambda key: run_generations(trainer, key, 6)[1].fitness)
    np.testing.assert_array_equal(jax.vmap(compute_fitness)(keys), [compute_fitness(key) for key in keys])


def test_failed_members_rank_last():
    trainer = popjax.Trainer(
        QuadraticRewardEnv(nan_threshold=0.0), MLP(hidden=()), CMAES(population=16), episodes=1, init_scale=0
    )
    _, metrics = popjax.jit(lambda key: run_generations(trainer, key, 40))(KEY)
    assert np.isnan(metrics.fitness[0]).any()
    assert not np.isnan(metrics.fitness[-1]).any()
    assert metrics.best[-1] == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("shared_episodes", [True, False])
def test_shared_episodes_controls_episode_sampling(shared_episodes):
    trainer = popjax.Trainer(
        QuadraticRewardEnv(noise_std=1.0),
        MLP(hidden=()),
        CMAES(8, sigma=1e-20),
        episodes=2,
        shared_episodes=shared_episodes,
    )
    fitness = np.asarray(popjax.jit(lambda key: run_generations(trainer, key, 2))(KEY)[1].fitness)
    assert len(np.unique(fitness[0])) == (1 if shared_episodes else 8)
    assert not np.isin(fitness[1], fitness[0]).any()


def test_stall_timeout_ends_episode():
    trainer = popjax.Trainer(QuadraticRewardEnv(step_count=100), MLP(hidden=()), episodes=1, patience=7)
    np.testing.assert_array_equal(popjax.jit(trainer.step)(trainer.init(KEY))[1].steps, 7)


def test_init_uses_given_weights():
    trainer = popjax.Trainer(popjax_envs.CartPole())
    np.testing.assert_array_equal(trainer.candidates(trainer.init(KEY, jnp.arange(72.0)))[0], np.arange(72))
    with pytest.raises(ValueError, match="shape"):
        trainer.init(KEY, jnp.zeros(5))


def test_oversized_covariance_error_reports_feasible_size():
    with pytest.raises(MemoryError, match=r"[\d,]+ weights needs about [\d,.]+ GB.* weights would fit"):
        popjax.Trainer(popjax_envs.CartPole(), MLP(hidden=(200, 199)))


def test_population_of_one_is_rejected():
    with pytest.raises(ValueError, match="population"):
        popjax.Trainer(popjax_envs.CartPole(), strategy=CMAES(population=1))


def test_step_on_simulator_raises_type_error_under_transformations():
    trainer = popjax.Trainer(popjax.Simulator("CartPole-v1"), strategy=CMAES(population=4), episodes=1)
    state = trainer.init(KEY)
    for trace_step in (
        lambda: jax.jit(trainer.step)(state),
        jax.jit(lambda: trainer.step(state)),
        lambda: jax.lax.scan(lambda state, _: trainer.step(state), state, length=1),
    ):
        with pytest.raises(TypeError, match="steps on the host, so it cannot run under jit"):
            trace_step()
