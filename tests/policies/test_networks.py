"""Tests the networks against NumPy and Flax, and users' modules in training, policy files and resuming."""

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, strategies as st

import popjax
import popjax_envs
from popjax.learners.base import init_weights
from popjax.policies import GRU, MLP, SRN, Conv, Linear, NetworkActor, Normalized, Sampled
from popjax.policies.layers import affine
from popjax.policies.normalization import NormalizationStats, append_stats, normalize, update_moments
from popjax.strategies import CMAES
from tests.toy import DelayedCueEnv

CARTPOLE = popjax_envs.CartPole(max_steps=60)


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def run_sequence(network, observations):
    """Returns random weights for `network` as named arrays, and its outputs for each observation in turn."""
    actor = NetworkActor.from_policy(network, observations.shape[1:], 2, "choice")
    arrays = actor.unpack_weights(sample_normal(actor.weight_count))
    carry, outputs = actor.module_adapter.init_carry(), []
    for observation in observations:
        carry, output = actor.module_adapter.apply(arrays, carry, observation)
        outputs.append(output)
    return arrays, np.array(outputs)


def test_srn_matches_benchmark_recurrent_agent():
    observations = sample_normal(4, 3, seed=1)
    arrays, outputs = run_sequence(SRN(hidden=(10,), bias=False), observations)
    input_kernel, recurrent_kernel, output_kernel = arrays.values()
    hidden = np.zeros(10)
    for observation, output in zip(observations, outputs, strict=True):
        hidden = np.tanh(observation @ input_kernel + hidden @ recurrent_kernel)
        np.testing.assert_allclose(output, hidden @ output_kernel, atol=1e-4)
    assert NetworkActor.from_policy(SRN(bias=False), (53,), 5, "buttons").weight_count == 680


def test_gru_matches_flax_gru_cell():
    observations = sample_normal(4, 3, seed=1)
    arrays, outputs = run_sequence(GRU(hidden=(5,)), observations)
    gate_arrays = (np.split(array, 3, axis=-1) for array in list(arrays.values())[:3])
    params = {}
    for gate, kernel, bias, recurrent_kernel in zip("rzn", *gate_arrays, strict=True):
        params |= {f"i{gate}": {"kernel": kernel, "bias": bias}, f"h{gate}": {"kernel": recurrent_kernel}}
    params["hn"]["bias"] = hidden = np.zeros(5, np.float32)
    for observation, output in zip(observations, outputs, strict=True):
        hidden, _ = nn.GRUCell(5).apply({"params": params}, hidden, observation)
        expected = hidden @ arrays["layer_1.kernel"] + arrays["layer_1.bias"]
        np.testing.assert_allclose(output, expected, atol=1e-4)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_module_with_partitioned_weights_matches_flax(dtype):
    kernel_init = nn.with_partitioning(nn.initializers.normal(), (None, "x"))
    layers = [nn.Dense(8, dtype=dtype, kernel_init=kernel_init), nn.tanh, nn.Dense(2, dtype=dtype)]
    module = nn.Sequential(layers)
    actor, observation = NetworkActor.from_policy(module, (4,), 2, "choice"), sample_normal(4, seed=1)
    arrays = actor.unpack_weights(jnp.asarray(sample_normal(actor.weight_count)))
    expected = module.apply(actor.module_adapter.as_flax(arrays), observation).astype(jnp.float32)
    _, actual = actor.apply_network(arrays, (), observation, affine)
    np.testing.assert_allclose(actual, expected, atol=0.05)


def test_nnx_module_runs_in_eval_mode_without_mutation():
    batch_norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    module = nnx.Sequential(nnx.Linear(4, 2, rngs=nnx.Rngs(0)), batch_norm)
    _, outputs = run_sequence(module, sample_normal(2, 4))
    assert not np.allclose(*outputs)
    assert not batch_norm.use_running_average


def test_conv_has_dqn_architecture():
    actor = NetworkActor.from_policy(Conv(), (84, 84, 4), 18, "choice")
    kernel_shapes = [shape for name, shape in actor.weight_shapes.items() if name.endswith("kernel")]
    assert kernel_shapes == [(8, 8, 4, 32), (4, 4, 32, 64), (3, 3, 64, 64), (3136, 512), (512, 18)]
    assert actor.weight_count == 1_693_362
    with pytest.raises(ValueError, match="conv needs images"):
        NetworkActor.from_policy(Conv(), (4,), 2, "choice")


@pytest.mark.parametrize("action_kind", ["choice", "buttons"])
def test_sampled_actions_follow_softmax_or_sigmoid(action_kind):
    actor = NetworkActor.from_policy(Sampled(Linear()), (1,), 3, action_kind)
    logits = np.float32([-1, 0, 1.5])
    arrays = actor.unpack_weights(np.concatenate([np.zeros(3, np.float32), logits]))

    def run_episode(seed):
        def run_step(state, _):
            output = actor.act(arrays, state, jnp.zeros(1))
            return output.actor_state, output.action

        return jax.lax.scan(run_step, actor.init_actor_state(seed), length=200)[1]

    actions = np.asarray(jax.jit(jax.vmap(run_episode))(np.arange(200, dtype=np.uint32)))
    frequencies = (np.eye(3)[actions] if action_kind == "choice" else actions).mean(axis=(0, 1))
    expected = jax.nn.softmax(logits) if action_kind == "choice" else jax.nn.sigmoid(logits)
    np.testing.assert_allclose(frequencies, expected, atol=0.01)


def test_continuous_actions_span_bounds():
    actor = NetworkActor.from_policy(Linear(bias=False), (1,), 2, "continuous", ((-2, 10), (2, 11)))
    arrays, state = actor.unpack_weights(np.ones(2, np.float32)), actor.init_actor_state(0)
    actions = [actor.act(arrays, state, np.float32([x])).action for x in (-50, 0, 50)]
    np.testing.assert_allclose(actions, [[-2, 10], [0, 10.5], [2, 11]], atol=1e-5)
    with pytest.raises(ValueError, match="sample needs"):
        NetworkActor.from_policy(Sampled(MLP()), (1,), 2, "continuous", ((0, 0), (1, 1)))


@jax.jit
def compute_moments(observations, steps):
    """Returns the moments of the first `steps` of the 9 observations of each episode."""

    def add_observation(moments, inputs):
        observation, count = inputs
        return jnp.where(count <= steps, update_moments(moments, observation, count), moments), None

    initial_moments = jnp.zeros((2, *observations.shape[1:]))
    return jax.lax.scan(add_observation, initial_moments, (observations, jnp.arange(1, 10)))[0]


@given(st.integers(0, 1000), st.sampled_from([0, 1e4]))
def test_stats_match_numpy_on_active_steps(seed, offset):
    stats, episodes = NormalizationStats(jnp.float32(0), jnp.zeros(3), jnp.zeros(3)), []
    for generation in range(2):
        observations = offset + sample_normal(9, 3, 4, 2, seed=seed + generation)
        steps = np.random.default_rng(seed).integers(1, 10, (4, 2))
        stats = stats.merge_moments(compute_moments(observations, steps), steps)
        episodes += [observations[: steps[index], :, *index] for index in np.ndindex(4, 2)]
    samples = np.vstack(episodes).astype(float)
    assert stats.count == len(samples)
    np.testing.assert_allclose(stats.mean, samples.mean(axis=0), rtol=1e-6, atol=1e-5)
    np.testing.assert_allclose(stats.std, samples.std(axis=0), rtol=5e-3)


def test_stats_count_does_not_overflow_and_outliers_are_clipped():
    stats = NormalizationStats(jnp.float32(2**31), jnp.zeros(2), jnp.array([0, 1e-10]))
    stats = stats.merge_moments(jnp.zeros((2, 2, 4, 1)), jnp.full((4, 1), 2**30))
    assert stats.count == 3.0 * 2**31
    np.testing.assert_array_equal(normalize(jnp.ones(2), stats.mean, stats.std), [1, 5])


def test_binary_inputs_are_not_normalized():
    mask = sample_normal(9, 4, 2) > 0
    # The last input has a mean square that equals its mean over all the episodes, but not in each.
    ambiguous = np.broadcast_to(np.array([0.5 + 0.5**0.5, 0.5]), mask.shape)
    observations = np.stack([mask, np.ones_like(mask), 1e-4 * mask, ambiguous], axis=1).astype(np.float32)
    actor, steps = NetworkActor.from_policy(Normalized(Linear()), (4,), 2, "choice"), np.full((4, 2), 9)
    weights, stats = init_weights(actor, jax.random.key(0), None, 0.0)
    stats = stats.merge_moments(compute_moments(observations, steps), steps)
    weights = append_stats(weights, stats)
    mean, std = weights[-8:].reshape(2, 4)
    np.testing.assert_allclose(mean, [0, 0, *observations.mean(axis=(0, 2, 3))[2:]], rtol=1e-5)
    np.testing.assert_allclose(std, [1, 1, *observations.std(axis=(0, 2, 3))[2:]], rtol=1e-5)
    _, restored_stats = init_weights(actor, jax.random.key(0), weights, None)
    assert restored_stats.is_binary.tolist() == [True, True, False, False]


def test_training_counts_active_steps_and_policy_file_stores_stats(tmp_path):
    trainer = popjax.Trainer(CARTPOLE, Normalized(MLP()))
    state, metrics = popjax.jit(trainer.step)(trainer.init(jax.random.key(0)))
    assert state.normalization_stats.count == metrics.steps.sum() < 64 * 8 * 60

    run = popjax.train("gymnax:Pendulum-v1", generations=8, max_steps=20, out=tmp_path, progress=False)
    policy, (env, params) = popjax.load(tmp_path), gymnax.make("Pendulum-v1")
    assert policy.arrays["observation.std"][2] > 1.2
    key = jax.random.fold_in(jax.random.key(0), 0)
    (observation, state), episode_return = env.reset_env(key, params), 0
    for _ in range(20):
        observation, state, reward, *_ = env.step(key, state, policy.act(observation), params)
        episode_return += reward
    assert episode_return == pytest.approx(run.policy.test(episodes=1).mean, rel=1e-4)


class LinenMLP(nn.Module):
    sizes: list

    @nn.compact
    def __call__(self, x):
        for size in self.sizes[:-1]:
            x = nn.tanh(nn.Dense(size)(x))
        return nn.Dense(self.sizes[-1])(x)


class NNXMLP(nnx.Module):
    def __init__(self):
        self.first = nnx.Linear(4, 10, rngs=nnx.Rngs(0))
        self.second = nnx.Linear(10, 2, rngs=nnx.Rngs(1))
        self.gain = nnx.Variable(jnp.float32(1))

    def __call__(self, x):
        return self.second(nnx.tanh(self.gain[...] * self.first(x)))


class LinenLSTM(nn.Module):
    def initialize_carry(self, key, input_shape):
        return jnp.zeros(3), jnp.zeros(3)

    @nn.compact
    def __call__(self, carry, x):
        carry, x = nn.LSTMCell(3)(carry, x)
        return carry, nn.Dense(2)(x)


class NNXGRU(nnx.Module):
    def __init__(self):
        self.cell, self.head = nnx.GRUCell(1, 3, rngs=nnx.Rngs(0)), nnx.Linear(3, 2, rngs=nnx.Rngs(1))

    def initialize_carry(self, input_shape, rngs):
        return self.cell.initialize_carry(input_shape, rngs)

    def __call__(self, carry, x):
        carry, x = self.cell(carry, x)
        return carry, self.head(x)


@pytest.mark.parametrize("make_module", [lambda: LinenMLP([10, 2]), NNXMLP])
def test_user_module_matches_builtin_mlp(make_module):
    weights = sample_normal(20, 72)
    expected = popjax.evaluate(CARTPOLE, MLP(), weights, 3).returns
    np.testing.assert_array_equal(popjax.evaluate(CARTPOLE, make_module(), weights, 3).returns, expected)


@pytest.mark.parametrize("make_module", [lambda: SRN((3,)), lambda: GRU((3,)), LinenLSTM, NNXGRU])
def test_recurrent_network_learns_delayed_cue(make_module):
    trainer = popjax.Trainer(DelayedCueEnv(), make_module(), CMAES(32, 1.0))

    def run_generations(state):
        return jax.lax.scan(lambda state, _: trainer.step(state), state, length=40)

    _, metrics = popjax.jit(run_generations)(trainer.init(jax.random.key(0)))
    assert metrics.mean[-5:].mean() > 0.8  # A feedforward network scores 0.5.


def test_user_module_trains_resumes_and_loads(tmp_path):
    settings, resumed_directory = (
        {"policy": NNXMLP(), "progress": False, "max_steps": 60},
        tmp_path / "resumed",
    )
    reference_run = popjax.train("cartpole", generations=16, out=tmp_path / "reference", **settings)
    popjax.train("cartpole", generations=7, out=resumed_directory, **settings)
    for open_run in popjax.resume, popjax.load:
        with pytest.raises(ValueError, match="needs the Flax module"):
            open_run(resumed_directory)
    popjax.resume(resumed_directory, generations=16, policy=NNXMLP(), progress=False)

    policy = popjax.load(resumed_directory, NNXMLP())
    np.testing.assert_array_equal(policy.weights, reference_run.policy.weights)
    assert policy.as_flax().gain[...] == 1
    observation = np.float32([0, 0, 0.1, 0.5])
    assert policy.as_flax()(observation).argmax() == policy.act(observation) == 1
    assert reference_run.replay(level=1).score == reference_run.result.mean == 60
    with pytest.raises(ValueError, match="does not fit this module"):
        popjax.load(resumed_directory, LinenMLP([10, 2]))


def test_loaded_policy_keeps_carry_until_reset(tmp_path):
    popjax.train(DelayedCueEnv(), policy="srn", hidden=3, sigma=1, target=1, out=tmp_path, progress=False)
    policy = popjax.load(tmp_path)
    for cue in 1, -1, 1:
        policy.reset()
        assert [policy.act([x]) for x in (cue, 0, 0)][-1] == (cue > 0)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (LinenMLP([3]), "must give an array of 2 outputs here, and gives 3"),
        (nnx.Linear(5, 2, rngs=nnx.Rngs(0)), r"fails on an observation of shape \[4\]"),
        (nn.Sequential([lambda x: x[:2]]), "no weights"),
        (np.tanh, "must be a Flax module"),
    ],
)
def test_incompatible_module_is_rejected(policy, message):
    with pytest.raises((ValueError, TypeError), match=message):
        popjax.Trainer(CARTPOLE, policy)
