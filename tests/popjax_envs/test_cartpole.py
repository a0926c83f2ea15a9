"""Compares CartPole with Gymnasium's, and its polynomial sine and cosine with NumPy's."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

from popjax_envs import CartPole
from popjax_envs.cartpole.dynamics import CartPoleState
from popjax_envs.lane_ops import LaneOps
from popjax_envs.trigonometry import sin_cos

KEY = jax.random.key(0)
ENV = CartPole()


def make_state(observation):
    return CartPoleState(*np.float32(observation).T, time=np.zeros(np.shape(observation)[:-1], np.int32))


def step_gymnasium(observation, action, constants):
    env = CartPoleEnv()
    vars(env).update(constants)
    env.total_mass, env.polemass_length = env.masscart + env.masspole, env.masspole * env.length
    env.state = np.float64(observation)
    return env.step(action)[:3]


@pytest.mark.parametrize(
    "constants",
    [
        {},
        {"masscart": 100},
        {"masspole": 0.7, "length": 1.5, "gravity": 1.6, "force_mag": 3.0, "tau": 0.05},
        {"x_threshold": 1.0, "theta_threshold_radians": 0.1},
    ],
    ids=lambda constants: "-".join(constants) or "default",
)
def test_step_matches_gymnasium(constants):
    rng = np.random.default_rng(0)
    initial_observations = np.float32(rng.uniform(-1, 1, (300, 4)) * [2.6, 3, 0.25, 3])
    actions = rng.integers(2, size=len(initial_observations))
    expected = [step_gymnasium(*step, constants) for step in zip(initial_observations, actions, strict=True)]
    expected_observations, expected_rewards, expected_terminated = map(np.array, zip(*expected, strict=True))

    step = jax.jit(jax.vmap(ENV.step_env, (None, 0, 0, None)))
    params = ENV.default_params.replace(**constants)
    observations, _, rewards, terminated, _ = step(KEY, make_state(initial_observations), actions, params)
    np.testing.assert_allclose(observations, expected_observations, rtol=0, atol=2e-6)
    np.testing.assert_array_equal(rewards, expected_rewards)
    np.testing.assert_array_equal(terminated, expected_terminated)
    assert 0 < terminated.mean() < 1


def test_spaces_and_step_limit_match_gymnasium():
    reference_env, params = gymnasium.make("CartPole-v1"), ENV.default_params
    np.testing.assert_allclose(ENV.observation_space(params).high, reference_env.observation_space.high)
    np.testing.assert_allclose(ENV.observation_space(params).low, reference_env.observation_space.low)
    assert ENV.action_space(params).n == ENV.num_actions == reference_env.action_space.n
    assert params.max_steps_in_episode == reference_env.spec.max_episode_steps


def test_initial_observations_span_their_range():
    observations, _ = jax.vmap(ENV.reset)(jax.random.split(KEY, 1000))
    assert (np.abs(observations) <= 0.05).all()
    assert (np.ptp(observations, axis=0) > 0.095).all()


@pytest.mark.parametrize("max_steps", [1, 500, 3000, 10_000])
def test_balanced_episode_is_truncated_at_max_steps(max_steps):
    env = CartPole(max_steps)

    def step(carry, _):
        observation, state = carry
        action = jnp.int32(observation @ jnp.array([0.1, 0.3, 3.0, 1.0]) > 0)
        observation, state, reward, terminated, truncated, _ = env.step(KEY, state, action)
        return (observation, state), (reward, terminated, truncated)

    (_, state), (rewards, terminated, truncated) = jax.lax.scan(step, env.reset(KEY), length=max_steps)
    assert not terminated.any()
    assert np.flatnonzero(truncated).tolist() == [max_steps - 1]
    assert (rewards.sum(), state.time) == (max_steps, 0)


def test_cart_acceleration_is_inversely_proportional_to_mass():
    params = ENV.default_params.replace(masscart=100)
    observation, *_ = ENV.step(KEY, make_state([0, 0, 0, 0]), 1, params)
    assert observation[1] == pytest.approx(0.02 * 10 / 100, rel=1e-3)


def test_nan_action_terminates_episode_one_step_later():
    state, terminated_flags = make_state([0, 0, 0, 0]), []
    for action in jnp.nan, 1:
        _, state, _, terminated, _, _ = ENV.step(KEY, state, action)
        terminated_flags.append(terminated)
    assert terminated_flags == [False, True]
    assert np.isfinite(ENV.get_obs(state)).all()


@pytest.mark.parametrize("max_steps", [0, -5, 2**24 + 1, 2.5, "500", True])
def test_invalid_max_steps_is_rejected(max_steps):
    with pytest.raises(ValueError, match="max_steps must be"):
        CartPole(max_steps)


@pytest.mark.parametrize(("max_angle", "tolerance"), [(0.42, 2e-7), (np.pi, 1e-6), (6 * np.pi, 1e-6)])
def test_sin_cos_error_is_within_tolerance(max_angle, tolerance):
    angles = np.linspace(-max_angle, max_angle, 100_001, dtype=np.float32)
    sin, cos = jax.jit(lambda angle: sin_cos(LaneOps(), angle))(angles)
    np.testing.assert_allclose(sin, np.sin(np.float64(angles)), rtol=0, atol=tolerance)
    np.testing.assert_allclose(cos, np.cos(np.float64(angles)), rtol=0, atol=tolerance)


def test_sin_cos_is_exact_at_zero():
    assert sin_cos(LaneOps(), jnp.float32(0)) == (0, 1)
