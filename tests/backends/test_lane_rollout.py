"""The lane rollout against a reference implementation, and its executors against one another."""

import functools
import re
import time

import chex
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

import popjax
import popjax_envs
from popjax.backends.compilation import compile_as_single_kernel
from popjax.backends.cpu_kernel import executors
from popjax.backends.cpu_kernel.executors import KernelExecutor, SplitKernelExecutor
from popjax.backends.cpu_kernel.layers import unrolled_affine
from popjax.backends.lanes.planning import LanePlan
from popjax.backends.lanes.rollout import LaneRollout
from popjax.backends.xla.executors import MatmulExecutor, ScanExecutor
from popjax.envs.resolution import resolve_env
from popjax.policies import MLP, SRN, Normalized, Sampled, layers
from popjax.policies.factory import make_env_actor
from popjax.rollout.population_reader import PopulationReader
from popjax.rollout.sampling import sample_evaluation_episodes
from popjax.rollout.spec import MOMENTS_KEY, RolloutSpec
from tests.toy import QuadraticRewardEnv

pytestmark = pytest.mark.optimized

CARTPOLE = popjax_envs.CartPole(max_steps=120)


def make_weights(member_count, weight_count=72, seed=0):
    return np.random.default_rng(seed).normal(size=(member_count, weight_count)).astype(np.float32)


def compute_reference_returns(env, weights, keys, step_count):
    """Applies `vmap` and `scan` to the environment's `step_env`, with an explicit forward pass."""
    params = env.default_params

    def run_episode(w, key):
        def run_step(carry, _):
            obs, state, is_active = carry
            outputs = jnp.tanh(obs @ w[:40].reshape(4, 10) + w[40:50]) @ w[50:70].reshape(10, 2) + w[70:]
            obs, state, reward, is_done, _ = env.step_env(key, state, outputs.argmax(), params)
            return (obs, state, is_active & ~is_done), reward * is_active

        _, rewards = jax.lax.scan(run_step, (*env.reset_env(key, params), True), length=step_count)
        return rewards.sum()

    return jax.jit(jax.vmap(jax.vmap(run_episode, (None, 0)), (0, None)))(weights, keys)


@pytest.mark.parametrize(("member_count", "episode_count"), [(1, 1), (1, 67), (33, 1), (37, 7)])
def test_scores_match_vmap_and_scan(member_count, episode_count):
    weights = make_weights(member_count)
    scores = popjax.evaluate(CARTPOLE, MLP(), weights, episode_count, seed=5)
    keys = jax.vmap(lambda i: jax.random.fold_in(jax.random.key(5), i))(jnp.arange(episode_count))

    chex.assert_shape([scores.returns, scores.steps], (member_count, episode_count))
    chex.assert_type([scores.returns, scores.steps], [jnp.float32, jnp.int32])
    np.testing.assert_array_equal(scores.returns, compute_reference_returns(CARTPOLE, weights, keys, 120))
    np.testing.assert_array_equal(scores.steps, scores.returns)


def run_with_executor(executor, is_shared, device_count=1, group_size=None):
    """Uses every part of a lane's state: a recurrent carry, an RNG state and observation moments."""
    env, params = resolve_env(CARTPOLE)
    spec = RolloutSpec(env, make_env_actor(Normalized(Sampled(SRN(hidden=(3,)))), env), tracks_moments=True)
    plan = LanePlan(tuple(jax.devices("cpu")[:device_count]), executor, group_size, backend="test")
    episodes = sample_evaluation_episodes(env, jax.random.key(0), params, 5 if is_shared else 5 * 41)
    normalization_stats = np.tile([0.0] * 4 + [0.5] * 4, (41, 1))
    weights = np.hstack([make_weights(41, spec.actor.trainable_weight_count), normalization_stats])
    rollout = functools.partial(
        LaneRollout(spec, 41, plan), reader=PopulationReader(shared_episodes=is_shared)
    )
    return jax.device_get(popjax.jit(rollout)(params, weights, episodes))


@pytest.mark.parametrize("is_shared", [True, False])
def test_scores_do_not_depend_on_execution_plan(is_shared, monkeypatch):
    expected = run_with_executor(KernelExecutor(32), is_shared)
    chex.assert_shape(expected.info[MOMENTS_KEY], (2, 4, 41, 5))
    plans = [
        (KernelExecutor(8), 2, 1),
        (ScanExecutor(7, steps_per_chunk=3), 2, 6),
        (MatmulExecutor(15, steps_per_chunk=4, lanes_per_member=5), 2, None),
    ]
    if is_shared:
        plans += [
            (KernelExecutor(64), 2, None),
            (ScanExecutor(205), 1, None),
            (SplitKernelExecutor(8), 2, None),
        ]
    for executor, device_count, group_size in plans:
        assert_same_scores(run_with_executor(executor, is_shared, device_count, group_size), expected)
    if is_shared:
        monkeypatch.setattr(executors, "compile_as_single_kernel", lambda function: function)
        assert_same_scores(run_with_executor(KernelExecutor(32), is_shared), expected)


def assert_same_scores(actual, expected):
    chex.assert_trees_all_equal((actual.returns, actual.steps), (expected.returns, expected.steps))
    np.testing.assert_allclose(actual.info[MOMENTS_KEY], expected.info[MOMENTS_KEY], rtol=1e-3, atol=1e-4)


def test_kernel_accepts_input_that_xla_eliminates():
    def double_repeatedly(x, unused):
        def run_iteration(carry):
            value, unused_total = carry
            return 2 * value, unused_total + unused

        value, _ = jax.lax.while_loop(lambda carry: carry[0] < 100, run_iteration, (x, x))
        return value

    assert jax.jit(compile_as_single_kernel(double_repeatedly))(jnp.int32(1), jnp.int32(3)) == 128


@given(st.permutations(range(9)))
def test_score_does_not_depend_on_member_order(order):
    weights = make_weights(9)
    original, shuffled = (popjax.evaluate(CARTPOLE, MLP(), w, 5).returns for w in (weights, weights[order]))
    np.testing.assert_array_equal(shuffled, np.asarray(original)[order])


def test_new_weights_seed_and_params_do_not_retrace():
    popjax.evaluate(popjax_envs.CartPole(), MLP(hidden=[10]), make_weights(6), 3)
    with jax.no_tracing():
        scores = popjax.evaluate(popjax_envs.CartPole(max_steps=4), MLP(), make_weights(6, seed=1), 3, seed=9)
    np.testing.assert_array_equal(scores.steps, 4)


def test_long_episodes_run_to_step_limit():
    weights = np.zeros((1, 10), np.float32)
    weights[0, 1:8:2] = 0.3, 0.6, 6.0, 1.2
    scores = popjax.evaluate(popjax_envs.CartPole(max_steps=10_000), MLP(hidden=()), weights, 4)
    np.testing.assert_array_equal(scores.returns, 10_000)


@pytest.mark.parametrize("bad_value", [np.nan, np.inf])
@pytest.mark.parametrize("env", [CARTPOLE, gymnax.make("CartPole-v1")[0]], ids=["builtin", "gymnax"])
def test_non_finite_output_fails_only_its_member(env, bad_value):
    weights = make_weights(6)
    weights[2, -1] = bad_value
    has_failed = np.isnan(popjax.evaluate(env, MLP(), weights, 3).returns)
    np.testing.assert_array_equal(has_failed, np.broadcast_to(np.arange(6)[:, None] == 2, (6, 3)))


def test_gymnax_episode_ends_on_termination_or_truncation():
    weights = np.zeros((2, 10), np.float32)  # The first member always pushes left.
    weights[1, 1:8:2] = 0.3, 0.6, 6.0, 1.2
    returns = np.asarray(popjax.evaluate(gymnax.make("CartPole-v1")[0], MLP(hidden=()), weights, 8).returns)
    assert 8 <= returns[0].min() <= returns[0].max() <= 11
    np.testing.assert_array_equal(returns[1], 500)


def test_subclass_step_env_is_used():
    class DoubleReward(popjax_envs.CartPole):
        def step_env(self, key, state, action, params):
            obs, state, reward, is_done, info = super().step_env(key, state, action, params)
            return obs, state, 2 * reward, is_done, info

    original, doubled = (
        popjax.evaluate(env, MLP(), make_weights(6), 3) for env in (CARTPOLE, DoubleReward(120))
    )
    np.testing.assert_array_equal(doubled.returns, 2 * original.returns)


def test_evaluate_works_inside_jit():
    def compute_returns(weights):
        return popjax.evaluate(CARTPOLE, MLP(), weights, 3).returns

    np.testing.assert_array_equal(jax.jit(compute_returns)(make_weights(6)), compute_returns(make_weights(6)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": np.zeros(72)}, "[members, weights]"),
        ({"weights": np.zeros((2, 71))}, "needs 72 weights"),
        ({"weights": np.zeros((0, 72))}, "members times episodes"),
        ({"episodes": 0}, "episodes must be"),
        ({"episodes": 2**26}, "members times episodes"),
        ({"seed": -1}, "seed must be"),
        ({"device": "tpu"}, "device must be"),
    ],
)
def test_invalid_argument_is_named_in_error(arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        popjax.evaluate(CARTPOLE, MLP(), **{"weights": np.zeros((2, 72))} | arguments)


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="there is a GPU")
def test_missing_gpu_raises():
    with pytest.raises(ValueError, match="no GPU"):
        popjax.evaluate(CARTPOLE, MLP(), make_weights(2), device="gpu")


def test_tanh_has_float32_accuracy():
    x = np.concatenate([np.linspace(-12, 12, 100_001), np.logspace(-30, 38, 500), [np.inf, np.nan]])
    np.testing.assert_allclose(jax.jit(layers.tanh)(x.astype(np.float32)), np.tanh(x), rtol=7e-7)


@pytest.mark.parametrize("input_size", [1, 8, 16, 17, 53])
def test_unrolled_affine_matches_matrix_product(input_size):
    rng = np.random.default_rng(input_size)
    shapes = [input_size, 3], [3], [input_size]
    kernel, bias, x = (rng.normal(size=(*shape, 32)).astype(np.float32) for shape in shapes)
    actual = jax.jit(compile_as_single_kernel(unrolled_affine))(kernel, bias, x)
    np.testing.assert_allclose(actual, np.einsum("iol,il->ol", kernel, x) + bias, atol=1e-5)


@pytest.mark.slow
def test_slow_device_does_not_trigger_collective_timeout():
    """By default, XLA aborts the process when a device has waited for a minute."""
    pending_delays = [65]

    class SlowToy(QuadraticRewardEnv):
        def step_env(self, key, state, action, params):
            def sleep_once(action):
                if action[0] > 1 and pending_delays:
                    time.sleep(pending_delays.pop())
                return action

            action = jax.pure_callback(sleep_once, action, action, vmap_method="sequential")
            return super().step_env(key, state, action, params)

    weights = np.zeros((64, 2), np.float32)
    weights[0] = 9
    scores = popjax.evaluate(SlowToy(), MLP(hidden=()), weights)
    assert scores.returns[:, 0].tolist() == pytest.approx([-6.25] + [-0.25] * 63, abs=1e-4)
    assert not pending_delays
