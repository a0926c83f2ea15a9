"""`evaluate` and `Trainer`: the accuracy of returns, and the forms of their arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import environment

import popjax
import popjax_envs
from popjax.policies import Linear
from popjax.strategies import OpenES
from tests.released.objects import BestMemberStrategy
from tests.toy import QuadraticRewardEnv

CARTPOLE, QUADRATIC_ENV = popjax_envs.CartPole(), QuadraticRewardEnv()
WEIGHTS = np.random.default_rng(0).normal(size=(2, 10)).astype(np.float32)
REWARD = np.float32(0.1)


class ConstantReward(QuadraticRewardEnv):
    def step_env(self, key, state, action, params):
        return jnp.ones(1), state.replace(time=state.time + 1), REWARD, False, {}


CONSTANT_REWARD = ConstantReward()


def evaluate_constant_reward(step_count, **options):
    params = environment.EnvParams(max_steps_in_episode=step_count)
    scores = popjax.evaluate(CONSTANT_REWARD, Linear(), np.zeros((1, 2)), params=params, **options)
    return scores.returns[0, 0]


@pytest.mark.parametrize(("step_count", "backend"), [(3000, "auto"), (10**6, "auto"), (10**5, "xla")])
def test_long_episode_return_is_accurate(step_count, backend):
    actual = evaluate_constant_reward(step_count, backend=backend)
    assert actual == pytest.approx(step_count * float(REWARD), rel=1e-5)


def test_short_episode_return_is_plain_sum_with_static_or_traced_limit():
    expected = np.full(500, REWARD).cumsum()[-1]
    assert evaluate_constant_reward(500) == jax.jit(evaluate_constant_reward)(500) == expected


def test_trainer_return_is_accurate_when_step_params_raise_limit():
    trainer = popjax.Trainer(CONSTANT_REWARD, Linear(), OpenES(2), episodes=1)
    assert not trainer.rollout.spec.uses_kahan_sum
    params = environment.EnvParams(max_steps_in_episode=10**5)
    metrics = popjax.jit(trainer.step)(trainer.init(jax.random.key(0)), params)[1]
    np.testing.assert_allclose(metrics.fitness, 1e4, rtol=1e-5)


def evaluate_cartpole(weights=WEIGHTS, seed=3):
    return popjax.evaluate(CARTPOLE, Linear(), weights, 4, seed).returns


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_key_is_equivalent_to_integer_seed(make_key):
    np.testing.assert_array_equal(evaluate_cartpole(seed=make_key(3)), evaluate_cartpole(seed=3))
    assert not np.array_equal(evaluate_cartpole(seed=make_key(4)), evaluate_cartpole(seed=3))
    with pytest.raises(ValueError, match="seed must be one integer or one key"):
        evaluate_cartpole(seed=jax.random.split(make_key(3), 3))


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_evaluate_returns_scores_on_the_context_mesh(axis_type):
    expected = np.asarray(evaluate_cartpole())
    mesh = jax.make_mesh((min(2, jax.device_count()),), ("members",), axis_types=(axis_type,))
    with jax.set_mesh(mesh):
        returns = evaluate_cartpole(jax.device_put(WEIGHTS, jax.P("members")))
        np.testing.assert_array_equal(returns + jnp.zeros(4), expected)
        with pytest.raises(ValueError, match=r"with jax.set_mesh\(None\)"):
            jax.jit(evaluate_cartpole)(WEIGHTS)


def test_zero_patience_disables_stall_timeout():
    assert popjax.Trainer(CARTPOLE, patience=0).rollout == popjax.Trainer(CARTPOLE).rollout
    with pytest.raises(ValueError, match="patience must be from 0"):
        popjax.Trainer(CARTPOLE, patience=-1)


def test_changed_strategy_class_attribute_triggers_recompilation():
    class FixedWeights(BestMemberStrategy):
        bias = 0.0

        def ask(self, key, state):
            return jnp.full((self.population, 2), self.bias), state

    step, fitness = popjax.jit(popjax.Trainer.step), []
    for FixedWeights.bias in 0.0, 9.0:
        trainer = popjax.Trainer(QUADRATIC_ENV, Linear(), FixedWeights(population=2), episodes=1)
        fitness.append(step(trainer, trainer.init(jax.random.key(0)))[1].best)
    np.testing.assert_allclose(fitness, [-0.25, -6.25], rtol=1e-5)
