"""gymnax's environments and wrappers, and their default settings."""

import dataclasses
import functools
from typing import NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces
from gymnax.wrappers.purerl import GymnaxWrapper

import popjax
import popjax_envs
from popjax.policies import Conv, Linear
from popjax.training.context import resolve_arguments
from tests.toy import DelayedCueEnv


@pytest.mark.slow
def test_mountain_car_is_solved_with_default_settings(tmp_path):
    sweep = popjax.sweep("gymnax:MountainCar-v0", seeds=2, out=tmp_path, progress=False)
    assert (sweep.table.score > -110).all()


def make_settings(env, **settings):
    return resolve_arguments(env, None, settings)[0]


def test_defaults_depend_on_observation_space():
    pendulum, asterix = make_settings("GYMNAX:pendulum-v1"), make_settings("gymnax:Asterix-MinAtar")
    assert (pendulum.env, pendulum.normalize, pendulum.strategy) == ("gymnax:Pendulum-v1", True, "cma-es")
    assert (asterix.normalize, asterix.strategy) == (False, "sep-cma-es")
    assert make_settings(DelayedCueEnv()).normalize
    assert not make_settings("cartpole").normalize


def test_env_object_is_named_only_if_equal_to_registered_env():
    env, params = gymnax.make("MountainCar-v0")
    assert make_settings(env).env == make_settings((env, params)).env == "gymnax:MountainCar-v0"
    assert make_settings((env, params.replace(gravity=0.001))).env == "custom"
    assert make_settings(gymnax.make("Breakout-MinAtar", use_minimal_action_set=False)[0]).env == "custom"


@pytest.mark.parametrize("name", ["gymnax:MountainCar", "MountainCar-v0"])
def test_misspelled_name_gets_suggestion(name):
    with pytest.raises(ValueError, match="did you mean 'gymnax:MountainCar-v0'"):
        make_settings(name)


def compute_reference_returns(env, params, select_action, step_count, episode_count):
    """Runs `env.step_env` in a plain scan, with the keys that popjax derives for seed 0."""

    def run_episode(episode_index):
        key = jax.random.fold_in(jax.random.key(0), episode_index)

        def run_step(carry, time):
            observation, state, is_active = carry
            step_key = jax.random.fold_in(key, ~time)
            action = select_action(observation)
            observation, state, reward, is_done, _ = env.step_env(step_key, state, action, params)
            return (observation, state, is_active & ~is_done), reward * is_active

        _, rewards = jax.lax.scan(run_step, (*env.reset_env(key, params), True), jnp.arange(step_count))
        return rewards.sum()

    return jax.jit(jax.vmap(run_episode))(jnp.arange(episode_count))


def test_kernel_returns_equal_reference_rollout():
    env, params = gymnax.make("MountainCar-v0")
    weights = np.array([[0, 0, 0], [-1, 0, 1]], np.float32)  # Accelerates in the direction of the velocity.
    expected = compute_reference_returns(env, params, lambda x: (x @ weights).argmax(), 200, 5)
    scores = popjax.evaluate(env, Linear(bias=False), weights.reshape(1, -1), 5)
    assert expected.min() > -200
    np.testing.assert_array_equal(scores.returns[0], expected)


def test_conv_returns_equal_flax_reference_rollout():
    env, params = gymnax.make("Catch-bsuite")
    network = Conv(hidden=(4,), channels=(2,), outputs=3)
    member_variables = [network.init(jax.random.key(seed), jnp.zeros((10, 5))) for seed in range(2)]

    def flatten_variables(variables):
        layers = variables["params"].values()
        return np.hstack([layer[name].ravel() for layer in layers for name in ("kernel", "bias")])

    def select_action(variables, observation):
        return network.apply(variables, observation).argmax()

    expected = [
        compute_reference_returns(env, params, functools.partial(select_action, variables), 9, 12)
        for variables in member_variables
    ]
    weights = list(map(flatten_variables, member_variables))
    np.testing.assert_array_equal(popjax.evaluate(env, network, weights, 12).returns, expected)


def test_dict_observation_and_state_dtype_promotion():
    class WeaklyTypedEnv(DelayedCueEnv):
        def reset_env(self, key, params):
            return {"a": jnp.ones(2), "b": 0}, super().reset_env(key, params)[1].replace(cue=0)

        def step_env(self, key, state, action, params):
            state = state.replace(time=state.time + 1, cue=state.cue + action[0])
            return {"a": jnp.ones(2), "b": 0}, state, state.cue, False, {}

        def action_space(self, params):
            return spaces.Box(0.0, 0.5, (1,))

    assert popjax.evaluate(WeaklyTypedEnv(), Linear(), np.zeros((1, 4))).returns == 0.25 + 0.5 + 0.75


def test_large_network_members_are_materialized_sequentially():
    strategy = popjax.strategies.OpenES(1000, 0.02)
    trainer = popjax.Trainer(DelayedCueEnv(), popjax.policies.MLP((1300, 1300)), strategy, episodes=1)
    state = jax.eval_shape(trainer.init, jax.random.key(0))
    assert state.best_member.size > 1.69e6
    assert popjax.jit(trainer.step).lower(state).compile().memory_analysis().temp_size_in_bytes < 0.3e9


def test_wrapper_step_is_used():
    class NegatedReward(GymnaxWrapper):
        def step(self, key, state, action, params):
            observation, state, reward, *rest = self._env.step(key, state, action, params)
            return observation, state, -reward, *rest

    wrapped = NegatedReward(gymnax.make("CartPole-v1")[0])
    popjax_envs.check(wrapped)
    scores = popjax.evaluate(wrapped, Linear(), np.zeros((1, 10)), 4)
    np.testing.assert_array_equal(scores.returns, -scores.steps)
    assert 8 <= scores.steps.min() <= scores.steps.max() <= 11
    assert make_settings(wrapped).env == "custom"


def test_duck_typed_unhashable_env_trains_and_resumes(tmp_path):
    class Params(NamedTuple):
        max_steps_in_episode: int
        key: jax.Array

    @dataclasses.dataclass
    class DuckTypedEnv:
        default_params = Params(9, jax.random.key(0))

        def reset_env(self, key, params):
            return jnp.ones(1), {"empty": jnp.zeros(0)}

        def step_env(self, key, state, action, params):
            return jnp.ones(1), state, jnp.arange(2)[action], False, {}

        def action_space(self, params):
            return spaces.Discrete(2)

    run = popjax.train(env := DuckTypedEnv(), max_steps=5, generations=2, out=tmp_path, progress=False)
    assert run.result.mean == popjax.resume(tmp_path, env=env, generations=3, progress=False).result.mean == 5


def test_unversioned_id_without_prefix_gets_suggestion():
    with pytest.raises(ValueError, match="did you mean 'gymnax:Breakout-MinAtar'"):
        popjax.train("Breakout-MinAtar")
