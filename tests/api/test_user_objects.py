"""User-defined environments and modules run unmodified, in every form that their libraries accept."""

import types
from typing import NamedTuple

import flax.linen as nn
import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from gymnax.environments import environment, spaces
from gymnax.wrappers import LegacyStepAPIWrapper, LogWrapper

import popjax
import popjax_envs
from popjax.envs.resolution import make_task, resolve_env
from popjax.policies import Linear, NetworkActor
from popjax.policies.factory import make_env_actor
from popjax.policies.layers import affine
from popjax.strategies import MuPlusLambda
from popjax.training.context import resolve_arguments
from popjax.training.user_objects import UserObjects
from popjax.utils.fingerprints import find_changed_object
from tests.released.objects import BestMemberStrategy, RandomObservations
from tests.released.store import DIRECTORY

TRACED_STEPS = []


class RewardTableEnv(environment.Environment):
    """The reward of each step is `config.rewards[time]`."""

    default_params = environment.EnvParams(max_steps_in_episode=20)

    def __init__(self):
        self.config = types.SimpleNamespace(rewards=np.ones(20, np.float32))

    def reset_env(self, key, params):
        return jnp.ones(1), environment.EnvState(time=0)

    def step_env(self, key, state, action, params):
        TRACED_STEPS.append(None)
        reward = jnp.asarray(self.config.rewards)[state.time]
        return jnp.ones(1), state.replace(time=state.time + 1), reward, False, {}

    def action_space(self, params):
        return spaces.Discrete(2)


def evaluate_zero_weights(env, **options):
    return popjax.evaluate(env, Linear(), np.zeros((1, 4)), **options)


def count_steps(resolved_env):
    """Returns the length of one episode, without compiling a rollout."""
    batched_env, params = resolved_env
    step, state = jax.jit(batched_env.step_lane), batched_env.init_state(np.zeros(2, np.uint32), params)
    while not (batched_env.is_terminated(state, params) or batched_env.is_truncated(state, params)):
        state = step(params, state, 0).state
    return int(state.time)


def test_mutated_environment_is_recompiled_and_unchanged_one_is_not():
    env = LogWrapper(inner_env := RewardTableEnv())
    assert evaluate_zero_weights(env).returns == 20
    trace_count = len(TRACED_STEPS)
    assert evaluate_zero_weights(env).returns == 20
    assert len(TRACED_STEPS) == trace_count
    inner_env.config.rewards[19] = 3
    assert evaluate_zero_weights(env).returns == 22


class LinenScaled(nn.Module):
    config: dict

    @nn.compact
    def __call__(self, observation):
        return self.config["scale"] * nn.Dense(2)(observation)


class NNXScaled(nnx.Module):
    def __init__(self, config):
        self.config, self.layer = types.SimpleNamespace(values=config), nnx.Linear(1, 2, rngs=nnx.Rngs(0))

    def __call__(self, observation):
        return self.config.values["scale"] * self.layer(observation)


@jax.jit(static_argnums=0)
def compute_outputs(actor, weights):
    arrays, carry, outputs = actor.unpack_weights(weights), actor.module_adapter.init_carry(), []
    for _ in range(2):
        carry, output = actor.apply_network(arrays, carry, jnp.ones(1), affine)
        outputs.append(output)
    return jnp.stack(outputs)


def make_network_actor(module):
    return NetworkActor.from_policy(module, (1,), 2, "choice")


@pytest.mark.parametrize("cls", [LinenScaled, NNXScaled])
def test_mutated_module_is_recompiled_and_equal_one_is_not(cls):
    module = cls(config := {"scale": 1})
    actor = make_network_actor(module)
    np.testing.assert_array_equal(compute_outputs(actor, np.ones(4, np.float32)), 2)
    assert make_network_actor(module) == make_network_actor(cls({"scale": 1})) == actor
    config["scale"] = 3
    np.testing.assert_array_equal(compute_outputs(make_network_actor(module), np.ones(4, np.float32)), 6)


def test_fingerprint_detects_change_beyond_trial_rollout():
    env, actor = RewardTableEnv(), make_network_actor(Linear())
    stored = UserObjects(env).compute_fingerprints(actor)
    env.label = "has no effect"
    assert find_changed_object(stored, UserObjects(env).compute_fingerprints(actor)) is None
    env.config.rewards[19] = 1.0001
    assert find_changed_object(stored, UserObjects(env).compute_fingerprints(actor)) == "env"


def test_fingerprint_detects_a_mutated_simulator_module_and_strategy():
    class ScaledStrategy(BestMemberStrategy):
        scale = 1.0

        def centre(self, state):
            return self.scale * state["mean"]

    env, config = gymnasium.make("MountainCar-v0"), {"scale": 1.0}
    user_objects = UserObjects(env, LinenScaled(config), ScaledStrategy(4))
    stored = user_objects.compute_fingerprints(make_network_actor(user_objects.policy))
    env.reset(seed=1)
    after_reset = user_objects.compute_fingerprints(make_network_actor(user_objects.policy))
    assert find_changed_object(stored, after_reset) is None
    env.unwrapped.force *= 1.0001
    config["scale"] = ScaledStrategy.scale = 1.0001
    actual = user_objects.compute_fingerprints(make_network_actor(user_objects.policy))
    changed_names = [find_changed_object(stored, {name: actual[name]}) for name in actual]
    assert changed_names == ["env", "policy", "strategy"]


class HorizonParams(NamedTuple):
    horizon: int = 7


class CustomTruncation(RewardTableEnv):
    default_params = environment.EnvParams()  # The default limit is one step.

    def is_truncated(self, state, params):
        return state.time >= 7


class CustomParams(RewardTableEnv):
    default_params = HorizonParams()

    def is_truncated(self, state, params):
        return state.time >= params.horizon


class InfiniteLimit(RewardTableEnv):
    default_params = environment.EnvParams(max_steps_in_episode=np.inf)

    def step_env(self, key, state, action, params):
        observation, state, reward, _, info = super().step_env(key, state, action, params)
        return observation, state, reward, state.time >= 7, info


class MutableState(RewardTableEnv):
    default_params = None

    def __init__(self):
        self.default_params = {"max_steps_in_episode": 7}

    def reset_env(self, key, params):
        return jnp.ones(1), {"metrics": {"total": 0.0, "flag": 0}}

    def step_env(self, key, state, action, params):
        state["metrics"].update(total=state["metrics"]["total"] + 1, flag=1)
        return jnp.ones(1), state, state["metrics"]["total"], False, {}


class NeverTruncates(RewardTableEnv):
    default_params = environment.EnvParams(max_steps_in_episode=7)

    def step(self, key, state, action, params):
        return *self.step_env(key, state, action, params)[:4], False, {}


SEVEN_STEP_ENVS = {
    "custom_truncation": CustomTruncation,
    "wrapped_custom_truncation": lambda: LogWrapper(CustomTruncation()),
    "legacy_step_api": lambda: LegacyStepAPIWrapper(CustomTruncation()),
    "custom_params": CustomParams,
    "infinite_limit": InfiniteLimit,
    "mutable_state": MutableState,
    "step_without_truncation": NeverTruncates,
}


@pytest.mark.parametrize("name", SEVEN_STEP_ENVS)
def test_episode_length_is_env_limit_or_max_steps(name):
    env = SEVEN_STEP_ENVS[name]()
    for settings, expected in ({}, 7), ({"max_steps": 3}, 3):
        task = make_task(resolve_arguments(env, None, settings)[0], env)
        assert count_steps(task.get_training_env(0)) == expected


def test_legacy_step_api_distinguishes_truncation_from_termination():
    env = LegacyStepAPIWrapper(gymnax.make("Pendulum-v1")[0])
    popjax_envs.check(env)
    batched_env, params = resolve_env(env, env.default_params.replace(max_steps_in_episode=1))
    initial_state = batched_env.init_state(np.zeros(2, np.uint32), params)
    state = jax.jit(batched_env.step_lane)(params, initial_state, jnp.zeros(1)).state
    assert (state.terminated, state.truncated) == (False, True)


def test_truncated_episode_does_not_end_on_auto_reset_observation():
    class WithoutInfo(LogWrapper):
        def step(self, *arguments):
            return *super().step(*arguments)[:5], {}

    env = WithoutInfo(gymnax.make("Pendulum-v1")[0])
    batched_env, params = resolve_env(env, env.default_params.replace(max_steps_in_episode=1))
    initial_state = batched_env.init_state(np.zeros(2, np.uint32), params)
    final_state = jax.jit(batched_env.step_lane)(params, initial_state, jnp.zeros(1)).state
    np.testing.assert_array_equal(final_state.observation, initial_state.observation)


def test_policy_transposes_images_to_its_channel_order():
    def make_env(shape):
        return RandomObservations(gymnasium.spaces.Box(0, 1, shape), gymnasium.spaces.Discrete(2))

    settings = resolve_arguments(env := make_env((5, 6, 3)), None, {})[0]
    task = make_task(settings, env)
    actor = make_env_actor(Linear(), task.env)
    policy = popjax.Policy(settings, Linear(), actor, np.zeros(actor.weight_count), task.codec)
    image = np.arange(90).reshape(5, 6, 3)
    codec = policy.make_task(make_env((3, 5, 6))).codec
    np.testing.assert_array_equal(codec.encode(np.moveaxis(image, -1, 0)), image.ravel())
    with pytest.raises(ValueError, match=r"input has shape \[5, 6, 3\], and the environment gives \[9, 10\]"):
        policy.make_task(make_env((9, 10)))


def test_vector_reward_is_rejected():
    env = RewardTableEnv()
    env.config.rewards = np.ones((20, 2))
    with pytest.raises(ValueError, match=r"reward must be a scalar, .* shape \(2,\)"):
        evaluate_zero_weights(env)


def test_gymnax_options_reach_the_constructor_and_the_params():
    def make_training_env(env, options):
        return make_task(resolve_arguments(env, None, {"env_options": options})[0]).get_training_env(0)

    assert make_training_env("gymnax:DeepSea-bsuite", "size=3").env.space_spec.input_shape == (3, 3)
    assert make_training_env("gymnax:CartPole-v1", "masscart=100").params.total_mass == pytest.approx(100.1)
    with pytest.raises(ValueError, match=r"unknown name 'wind'.*masscart"):
        make_training_env("gymnax:CartPole-v1", "wind=3")


class CompositeSpaces(RewardTableEnv):
    """The reward is 1 for repeating the observed color, plus 1 if the continuous action is above 2."""

    default_params = environment.EnvParams(max_steps_in_episode=1)

    def reset_env(self, key, params):
        color = jax.random.randint(key, (), 0, 3)
        return {"color": color}, {"color": color}

    def step_env(self, key, state, action, params):
        reward = 1.0 * (action["color"] == state["color"]) + (action["rest"][0][0, 0] > 2)
        return state, state, reward, False, {}

    def observation_space(self, params):
        return spaces.Dict({"color": spaces.Discrete(3)})

    def action_space(self, params):
        rest = spaces.Tuple([spaces.Box(0, jnp.inf, (1, 1)), spaces.Box(-2, 2, (2,), jnp.int32)])
        return spaces.Dict({"rest": rest, "color": spaces.Discrete(3)})


def test_composite_spaces_are_learned_and_stored(tmp_path):
    env, strategy = CompositeSpaces(), MuPlusLambda(32, 1.0)
    run = popjax.train(env, policy="linear", strategy=strategy, generations=32, out=tmp_path, progress=False)
    assert run.result.mean == 2
    policy = popjax.load(tmp_path)
    for color in range(3):
        action = policy.act({"color": color})
        assert env.action_space(None).contains(action)
        assert action["color"] == color


def test_released_policy_keeps_its_encoding_in_evaluate_and_as_start():
    directory = DIRECTORY / "0.3.0" / "gymnax-discrete-observation"
    policy, env_and_params = popjax.load(directory), gymnax.make("FrozenLake-misc")
    assert policy.prepare(5).shape == (1,)
    assert popjax.evaluate(env_and_params, policy.network, policy.weights[None]).returns.shape == (1, 1)
    assert resolve_arguments("gymnax:FrozenLake-misc", None, {"start": directory})[0].encoding == 1
    assert resolve_env(env_and_params).env.space_spec.input_size == 16


class LinenLearnedCarry(nn.Module):
    def setup(self):
        self.initial_carry = self.param("initial_carry", nn.initializers.zeros, (2,))

    def initialize_carry(self, key, shape):
        return self.initial_carry

    def __call__(self, carry, observation):
        return carry + observation, carry


class NNXLearnedCarry(nnx.Module):
    def __init__(self):
        self.initial_carry = nnx.Param(jnp.zeros(2))

    def initialize_carry(self, shape, rngs):
        return self.initial_carry[...]

    def __call__(self, carry, observation):
        return carry + observation, carry


@pytest.mark.parametrize("cls", [LinenLearnedCarry, NNXLearnedCarry])
def test_initial_carry_is_computed_from_the_weights(cls):
    np.testing.assert_array_equal(
        compute_outputs(make_network_actor(cls()), np.float32([3, 5])), [[3, 5], [4, 6]]
    )


def test_layer_names_with_dots_do_not_collide():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(2, use_bias=False, name="0")(x)

    class DottedNames(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(2, use_bias=False, name="layers.0")(x) + 10 * Block(name="layers")(x)

    actor, weights = make_network_actor(DottedNames()), np.float32([1, 2, 3, 4])
    np.testing.assert_array_equal(compute_outputs(actor, weights)[0], [31, 42])
    variables = actor.module_adapter.as_flax(actor.unpack_weights(weights))
    np.testing.assert_array_equal(DottedNames().apply(variables, jnp.ones(1)), [31, 42])


@pytest.mark.parametrize(("masked_output", "expected"), [(-np.inf, 20), (np.inf, np.nan), (np.nan, np.nan)])
def test_only_negative_infinity_masks_an_action(masked_output, expected):
    class Masking(nn.Module):
        @nn.compact
        def __call__(self, observation):
            return nn.Dense(2)(observation) + jnp.array([masked_output, 0])

    scores = popjax.evaluate(RewardTableEnv(), Masking(), np.array([[0, 0, 0, 0], [0, 0, 0, -np.inf]]))
    np.testing.assert_array_equal(scores.returns[:, 0], [expected, np.nan])
