"""Tests the mathematics of `a2c` against NumPy and SciPy, and its training runs."""

import tomllib

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment
from gymnax.wrappers.purerl import FlattenObservationWrapper
from hypothesis import given, strategies as st
from scipy import special, stats

import popjax
import popjax_envs
from popjax.backends.trajectories import Trajectory
from popjax.envs.resolution import resolve_env
from popjax.learners.a2c import Options
from popjax.learners.a2c.exploration import compute_log_prob_and_entropy, sample_noise
from popjax.learners.a2c.update import (
    ActorCriticWeights,
    ModelState,
    Networks,
    compute_advantages,
    compute_loss,
)
from popjax.policies import MLP, NetworkActor
from popjax.policies.actions import select_action
from popjax.policies.normalization import NormalizationStats
from popjax.storage import checkpoint
from popjax.training.context import RunContext
from tests.runs import assert_same_run
from tests.toy import QuadraticRewardEnv

A2C = {"strategy": "a2c", "progress": False}
FRAME_COUNT, LANE_COUNT, INPUT_SIZE, HIDDEN_SIZE, OUTPUT_SIZE = 7, 3, 2, 4, 3
compute_advantages_jitted = jax.jit(compute_advantages)


def sample_trajectory(rng):
    """Returns a trajectory whose episodes terminate or truncate at random, each before one invalid frame."""
    shape = FRAME_COUNT, LANE_COUNT
    is_valid, terminated = np.ones(shape, bool), rng.random(shape) < 0.2
    for frame in range(1, FRAME_COUNT):
        is_valid[frame] = ~(is_valid[frame - 1] & (terminated[frame - 1] | (rng.random(LANE_COUNT) < 0.2)))
    observations = rng.normal(size=(FRAME_COUNT + 1, INPUT_SIZE, LANE_COUNT))
    return Trajectory(observations, None, rng.normal(size=shape), terminated, is_valid)


def compute_reference_advantages(trajectory, values, discount, gae_lambda):
    """Returns the weighted mean of the n-step returns that fit in the episode, minus the value."""
    advantages = np.zeros((FRAME_COUNT, LANE_COUNT))
    for start, lane in zip(*np.nonzero(trajectory.is_valid), strict=True):
        reward_sum, returns, frame = 0, [], start
        while frame < FRAME_COUNT and trajectory.is_valid[frame, lane]:
            reward_sum += discount ** (frame - start) * trajectory.rewards[frame, lane]
            next_value = 0 if trajectory.terminated[frame, lane] else values[frame + 1, lane]
            frame += 1
            returns.append(reward_sum + discount ** (frame - start) * next_value)
        last_index = len(returns) - 1
        weights = [(1 - gae_lambda) * gae_lambda**n for n in range(last_index)] + [gae_lambda**last_index]
        advantages[start, lane] = np.dot(weights, returns) - values[start, lane]
    return advantages


@given(st.integers(0, 2**32), st.floats(0, 0.999), st.floats(0, 1))
def test_advantages_match_gae_definition(seed, discount, gae_lambda):
    rng = np.random.default_rng(seed)
    arguments = sample_trajectory(rng), rng.normal(size=(FRAME_COUNT + 1, LANE_COUNT)), discount, gae_lambda
    expected = compute_reference_advantages(*arguments)
    np.testing.assert_allclose(compute_advantages_jitted(*arguments), expected, atol=2e-5)


def apply_reference_mlp(weights, observations, output_size):
    """Maps [frames, inputs, lanes] to [frames, lanes, outputs]."""
    offsets = np.cumsum([INPUT_SIZE * HIDDEN_SIZE, HIDDEN_SIZE, HIDDEN_SIZE * output_size])
    hidden_kernel, hidden_bias, output_kernel, output_bias = np.split(weights, offsets)
    hidden = np.tanh(observations.swapaxes(1, 2) @ hidden_kernel.reshape(INPUT_SIZE, -1) + hidden_bias)
    return hidden @ output_kernel.reshape(HIDDEN_SIZE, output_size) + output_bias


def compute_reference_log_prob_and_entropy(action_kind, outputs, log_std, noisy_outputs):
    if action_kind == "choice":
        probabilities = special.softmax(outputs, axis=-1)
        selected = np.take_along_axis(probabilities, noisy_outputs.argmax(axis=-1)[..., None], axis=-1)
        return np.log(selected[..., 0]), stats.entropy(probabilities, axis=-1)
    if action_kind == "buttons":
        bernoulli = stats.bernoulli(special.expit(outputs))
        return bernoulli.logpmf(noisy_outputs > 0).sum(axis=-1), bernoulli.entropy().sum(axis=-1)
    gaussian = stats.norm(outputs, np.exp(log_std))
    return gaussian.logpdf(noisy_outputs).sum(axis=-1), gaussian.entropy().sum(axis=-1)


@pytest.mark.parametrize("action_kind", ["choice", "buttons", "continuous"])
def test_gradient_matches_finite_differences_of_reference_loss(action_kind):
    rng, options = np.random.default_rng(0), Options(discount=0.9, gae_lambda=0.8, entropy=0.3)
    mlp = MLP((HIDDEN_SIZE,))
    actor, critic = (NetworkActor.from_policy(mlp, (INPUT_SIZE,), n, action_kind) for n in (OUTPUT_SIZE, 1))
    sizes = actor.weight_count, critic.weight_count, OUTPUT_SIZE if action_kind == "continuous" else 0
    weights = ActorCriticWeights(*(rng.normal(0, 0.5, size) for size in sizes))
    trajectory = sample_trajectory(rng)
    observations, is_valid = trajectory.observations[:-1], trajectory.is_valid
    noise = rng.normal(size=(FRAME_COUNT, LANE_COUNT, OUTPUT_SIZE))
    noisy_outputs = apply_reference_mlp(weights.actor, observations, OUTPUT_SIZE) + noise
    actions = noisy_outputs.argmax(axis=-1) if action_kind == "choice" else noisy_outputs.swapaxes(1, 2) > 0

    # The count is so large that this trajectory cannot change the mean of 3 or the standard deviation of 2.
    model = ModelState(weights, (), None, NormalizationStats(1e12, np.array([3.0]), np.array([4.0])))
    arguments = trajectory._replace(actions=actions), noise.reshape(-1, OUTPUT_SIZE).T

    def compute_loss_at(weights, model, *arguments):
        return compute_loss(Networks(actor, critic), options, model._replace(weights=weights), *arguments)

    actual, _ = jax.jit(jax.grad(compute_loss_at, has_aux=True))(weights, model, *arguments)

    values = 3 + 2 * apply_reference_mlp(weights.critic, trajectory.observations, 1)[..., 0]
    advantages = compute_reference_advantages(trajectory, values, 0.9, 0.8)[is_valid]

    def compute_reference_loss(flat_weights):
        actor_weights, critic_weights, log_std = np.split(flat_weights, np.cumsum(sizes[:2]))
        outputs = apply_reference_mlp(actor_weights, observations, OUTPUT_SIZE)
        log_prob, entropy = compute_reference_log_prob_and_entropy(
            action_kind, outputs, log_std, noisy_outputs
        )
        predictions = apply_reference_mlp(critic_weights, observations, 1)[is_valid, 0]
        errors = predictions - (values[:-1][is_valid] + advantages - 3) / 2
        return np.mean(
            errors**2 / 2 - stats.zscore(advantages) * log_prob[is_valid] - 0.3 * entropy[is_valid]
        )

    flat_weights = np.concatenate(weights)
    expected = [
        (compute_reference_loss(flat_weights + step) - compute_reference_loss(flat_weights - step)) / 2e-5
        for step in 1e-5 * np.eye(len(flat_weights))
    ]
    np.testing.assert_allclose(np.concatenate(actual), expected, atol=2e-5)


@pytest.mark.parametrize("action_kind", ["choice", "buttons", "continuous"])
def test_noise_samples_distribution_that_gradient_assumes(action_kind):
    outputs, stds = np.array([-1.0, 0.0, 1.5]), np.array([0.1, 1.0, 2.0])
    sample_noise_jitted = jax.jit(sample_noise, static_argnums=(0, 2, 3))
    noise = sample_noise_jitted(action_kind, np.uint32([1, 2]), 3, 40_000, np.log(stds))
    noisy_outputs = outputs + np.asarray(noise).T
    actual, expected = {
        "choice": (np.bincount(noisy_outputs.argmax(axis=1)) / len(noisy_outputs), special.softmax(outputs)),
        "buttons": ((noisy_outputs > 0).mean(axis=0), special.expit(outputs)),
        "continuous": (noisy_outputs.std(axis=0), stds),
    }[action_kind]
    np.testing.assert_allclose(actual, expected, rtol=0.04)


def test_composite_action_has_independent_heads():
    heads, rng = (("choice", 3), ("continuous", 1), ("buttons", 2)), np.random.default_rng(0)
    outputs, log_std = rng.normal(size=(6, 5)).astype(np.float32), np.float32([-0.5])
    noise = np.asarray(sample_noise(heads, np.uint32([1, 2]), 6, 5, log_std))
    actions = select_action(heads, ((-1,), (1,)), outputs + noise)
    actual = compute_log_prob_and_entropy(heads, outputs, log_std, actions, noise)
    terms = [
        compute_reference_log_prob_and_entropy(kind, outputs[rows].T, log_std, (outputs + noise)[rows].T)
        for (kind, _), rows in zip(heads, [slice(0, 3), slice(3, 4), slice(4, 6)], strict=True)
    ]
    np.testing.assert_allclose(actual, np.sum(terms, axis=0), rtol=1e-4)


@struct.dataclass
class SingleStepParams(environment.EnvParams):
    terminates: bool = False
    max_reward: float = 1.0


@struct.dataclass
class SingleStepState(environment.EnvState):
    key: jax.Array


class SingleStepEnv(QuadraticRewardEnv):
    """Has one step, whose reward is `max_reward` for the action -0.5. Its state holds a typed PRNG key."""

    params = SingleStepParams()

    @property
    def default_params(self):
        return self.params

    def reset_env(self, key, params):
        return jnp.ones(1), SingleStepState(0, key)

    def step_env(self, key, state, action, params):
        observation, state, reward, _, info = super().step_env(key, state, action, params)
        return observation, state, params.max_reward + reward, params.terminates, info


SINGLE_STEP_ENV = SingleStepEnv()


def train_single_step_env(directory, monkeypatch, **params):
    monkeypatch.setattr(SINGLE_STEP_ENV, "params", SingleStepParams(**params))
    settings = {"policy": "linear", "critic_hidden": (), "discount": 0.75, "entropy": 0, "population": 9}
    return popjax.train(SINGLE_STEP_ENV, out=directory, generations=24, episodes=2, **settings, **A2C)


@pytest.mark.parametrize(("terminates", "expected_value"), [(True, 1), (False, 1 / (1 - 0.75))])
def test_critic_bootstraps_on_truncation_but_not_termination(
    terminates, expected_value, tmp_path, monkeypatch
):
    run = train_single_step_env(tmp_path, monkeypatch, terminates=terminates)
    assert run.result.mean > 0.99
    # The frame that records an episode's final observation is not counted.
    assert (run.history.frames.diff()[1:] == 18 * 16 * 32 // 2).all()
    arrays = checkpoint.load_latest_checkpoint(tmp_path / "checkpoints").arrays
    output = arrays["state-known-weights-critic"].sum()  # The critic is linear, and its only input is 1.
    value = arrays["state-known-returns-mean"] + np.sqrt(arrays["state-known-returns-variance"]) * output
    assert value == pytest.approx(expected_value, rel=0.05)
    assert len(popjax.resume(run, generations=25, progress=False).history) == 25


def test_non_finite_reward_stops_run_and_keeps_finite_weights(tmp_path, monkeypatch):
    with pytest.raises(FloatingPointError, match="generation 1: an output or a reward was not finite"):
        train_single_step_env(tmp_path, monkeypatch, max_reward=np.nan)
    assert np.isfinite(popjax.load(tmp_path).weights).all()


def test_auto_reset_wrapper_exposes_final_observation_on_truncation():
    pendulum, _ = gymnax.make("Pendulum-v1")
    displacements = []
    for env, params in map(resolve_env, (pendulum, FlattenObservationWrapper(pendulum))):
        params = params.replace(max_steps_in_episode=1)
        initial_state = env.init_state(np.zeros(2, np.uint32), params)
        state = jax.jit(env.step, static_argnums=0)(None, initial_state, jnp.zeros(1), params).state
        assert env.is_truncated(state, params)
        assert not env.is_terminated(state, params)
        displacements.append(state.observation - initial_state.observation)
    assert np.abs(displacements)[:, :2].max() < 0.1  # Unlike a reset, one step barely changes the angle.


@pytest.fixture(scope="module")
def cartpole_run(tmp_path_factory):
    return popjax.train("cartpole", generations=12, out=tmp_path_factory.mktemp("a2c"), **A2C)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.optimized
def test_defaults_solve_cartpole(seed, tmp_path):
    run = popjax.train("CartPole", seed=seed, out=tmp_path, strategy="A2C", progress=False)
    assert run.stopped_by == "target"
    assert run.result.mean >= 475


@pytest.mark.optimized
def test_resumed_and_repeated_runs_match_original(cartpole_run, tmp_path):
    directory = cartpole_run.folder
    popjax.train("cartpole", generations=5, out=tmp_path / "resumed", **A2C)
    assert_same_run(directory, popjax.resume(tmp_path / "resumed", generations=12, progress=False).folder)
    popjax.train(config=directory / "config.toml", out=tmp_path / "repeated", progress=False)
    assert_same_run(directory, tmp_path / "repeated")
    assert tomllib.loads((directory / "config.toml").read_text())["discount"] == Options().discount
    with pytest.raises(ValueError, match="cannot resume with horizon = 8"):
        popjax.resume(cartpole_run, horizon=8)


@pytest.mark.optimized
def test_policy_supports_evaluation_replay_and_warm_start(cartpole_run, tmp_path):
    policy = popjax.load(cartpole_run.folder / "policy.safetensors")
    assert policy.test().mean == cartpole_run.result.mean
    popjax.replay(cartpole_run.folder, tmp_path / "replay.gif", level=1, max_steps=3)
    assert (tmp_path / "replay.gif").read_bytes().startswith(b"GIF")
    next_run = popjax.train(
        "cartpole", start=cartpole_run.folder, generations=1, out=tmp_path / "next", **A2C
    )
    assert next_run.result.mean >= 475


def test_level_refresh_resets_active_episodes():
    context = RunContext.from_arguments("cartpole", None, {"strategy": "a2c", "max_steps": 10_000})
    state = context.run_generations(context.init_state(None), 0, 8)[0]

    def get_max_time_after_next_generation():
        return context.run_generations(state, 8, 1)[0].workers.episode_state.env_state.time.max()

    assert get_max_time_after_next_generation() > 512
    context.task.refresh_interval = 8
    assert get_max_time_after_next_generation() < 512


@pytest.mark.parametrize("shared_episodes", [False, True])
def test_shared_episodes_gives_workers_equal_initial_states(shared_episodes):
    learner = popjax.ActorCritic.from_algorithm(
        popjax_envs.CartPole(), MLP(), Options(population=3), episodes=2, shared_episodes=shared_episodes
    )
    get_positions = jax.jit(lambda key: learner.init(key).workers.episode_state.env_state.x)
    positions = get_positions(jax.random.key(0)).reshape(3, 2)
    assert len(np.unique(positions)) == (2 if shared_episodes else 6)
    assert (positions == positions[0]).all() == shared_episodes


@pytest.mark.parametrize(
    ("env", "settings", "error", "message"),
    [
        ("gymnasium:CartPole-v1", {}, ValueError, "a2c needs an environment written in JAX"),
        ("cartpole", {"policy": "gru"}, ValueError, "a2c cannot train a recurrent policy such as GRU"),
        ("cartpole", {"parents": 3}, ValueError, "parents is a setting of .*, not of a2c"),
        (
            "cartpole",
            {"strategy": "cma-es", "horizon": 3},
            ValueError,
            "horizon is a setting of .*a2c, not of",
        ),
        ("cartpole", {"discount": 1}, ValueError, "discount = 1: should be less than 1"),
        ("cartpole", {"optimizer": "adan2"}, ValueError, "unknown optimizer 'adan2'"),
        ("cartpole", {"population": 70_000}, ValueError, "times episodes, must be from 2 to 65536"),
        ("cartpole", {"horizon": 2**22}, ValueError, "lanes times horizon times updates must be from 1 to"),
        ("cartpole", {"horizon": 2**20, "hidden": 2**16}, MemoryError, "a horizon of 1,048,576 needs about"),
    ],
)
def test_invalid_request_is_rejected_before_writing_files(env, settings, error, message, tmp_path):
    with pytest.raises(error, match=message):
        popjax.train(env, out=tmp_path / "run", **A2C | settings)
    assert not (tmp_path / "run").exists()
