"""Action masks, on encoded observations and in a small gymnax environment."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces as gym_spaces
from gymnax.environments import environment, spaces

import popjax
from popjax.envs.resolution import resolve_env
from popjax.policies import GRU, MLP, Conv, Normalized, Sampled, actions
from popjax.policies.factory import make_actor, make_env_actor
from popjax.policies.network_actor import LegacyEncoded
from popjax_envs.codec import Codec
from popjax_envs.codec.spaces import read_space

SAMPLE_COUNT = 64


class Unmasked(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, observation):
        return nn.Dense(self.outputs)(observation["board"].ravel())


class SelfMasked(nn.Module):
    """Masks with the observation's part `key`."""

    key: str

    @nn.compact
    def __call__(self, observation):
        mask = observation[self.key].ravel()
        return jnp.where(mask, nn.Dense(len(mask))(observation["board"].ravel()), -jnp.inf)


def make_codec(action_space, mask_shape):
    parts = {"board": gym_spaces.Box(-1, 1, (3, 3)), "action_mask": gym_spaces.MultiBinary(mask_shape)}
    observation = read_space(gym_spaces.Dict(parts), is_action=False, encoding=2)
    return Codec(observation, read_space(action_space, is_action=True, encoding=2)).with_action_mask()


def act_at_random(policy, codec, masks):
    """Returns the action and its validity for each mask, each with its own random weights and board."""
    spec, rng = codec.make_space_spec(), np.random.default_rng(0)
    actor = make_actor(policy, spec.shape, spec.output_size, spec.action_kind, spec.bounds, codec)

    def act(weights, seed, inputs):
        return actor.act(actor.unpack_weights(weights), actor.init_actor_state(seed), inputs)[:2]

    weights = 10 * rng.standard_normal((len(masks), actor.weight_count), np.float32)
    inputs = np.stack([codec.encode({"board": rng.normal(size=(3, 3)), "action_mask": x}) for x in masks])
    selected, is_valid = jax.jit(jax.vmap(act))(weights, np.arange(len(masks), dtype=np.uint32), inputs)
    return [codec.decode(action) for action in np.asarray(selected)], np.asarray(is_valid)


@pytest.mark.parametrize(
    "policy",
    [MLP(), Normalized(Sampled(GRU())), Conv((4,), channels=(2,)), Unmasked(5), SelfMasked("action_mask")],
    ids=["mlp", "normalized-sampled-gru", "conv", "unmasked", "self-masked"],
)
def test_choice_is_legal_and_an_empty_mask_is_no_failure(policy):
    masks = np.random.default_rng(1).random((SAMPLE_COUNT, 5)) < 0.3
    selected, is_valid = act_at_random(policy, make_codec(gym_spaces.Discrete(5), 5), masks)
    assert is_valid.all()
    assert not masks.any(axis=1).all()
    assert (masks[np.arange(SAMPLE_COUNT), selected] == masks.any(axis=1)).all()
    assert len(set(selected)) == 5


def test_mask_with_a_row_for_each_element():
    masks = np.random.default_rng(1).random((SAMPLE_COUNT, 2, 3)) < 0.5
    selected, _ = act_at_random(MLP(), make_codec(gym_spaces.MultiDiscrete([3, 3]), (2, 3)), masks)
    is_legal = np.take_along_axis(masks, np.array(selected)[..., None], axis=2)[..., 0]
    assert (is_legal == masks.any(axis=2)).all()


def test_joint_mask_makes_one_choice():
    codec = make_codec(gym_spaces.MultiDiscrete([2, 3]), (2, 3))
    assert Codec.from_json(codec.to_json()) == codec
    selected, _ = act_at_random(MLP(), codec, np.eye(6, dtype=bool).reshape(6, 2, 3))
    assert list(map(tuple, selected)) == list(np.ndindex(2, 3))


@pytest.mark.parametrize("action_space", [gym_spaces.Discrete(4), gym_spaces.Box(-1, 1, (5,))])
def test_mask_that_does_not_fit_the_action_is_an_input(action_space):
    assert make_codec(action_space, 5).get_mask_start() is None


def test_negative_infinity_is_valid_in_part_of_each_choice():
    heads = ("choice", 2), ("continuous", 1), ("choice", 2)
    is_infinite = np.array([[1, 0, 0, 0, 1], [1, 1, 0, 0, 0], [0, 0, 1, 0, 0], [0, 0, 0, 1, 1]], bool)
    outputs = jnp.asarray(np.where(is_infinite, -np.inf, 0).T, jnp.float32)
    assert actions.can_select_action(heads, outputs).tolist() == [True, False, False, False]


class MaskedBandit(environment.Environment):
    """One of four actions is illegal, and has a reward of -100. The reward of another is its index."""

    default_params = environment.EnvParams(max_steps_in_episode=4)

    def __init__(self, mask_key="action_mask"):
        self.mask_key = mask_key

    def reset_env(self, key, params):
        mask = jnp.arange(4) != jax.random.randint(key, (), 0, 4)
        return {"board": jnp.ones(1), self.mask_key: mask}, {"mask": mask}

    def step_env(self, key, state, action, params):
        return *self.reset_env(key, params), jnp.where(state["mask"][action], action, -100.0), False, {}

    def action_space(self, params):
        return spaces.Discrete(4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mask_key", "options"),
    [
        ("action_mask", {"strategy": "a2c"}),
        ("action_mask", {"strategy": "tpg"}),
        ("legal", {"strategy": "a2c", "policy": SelfMasked("legal")}),
    ],
)
def test_training_takes_no_illegal_action(tmp_path, mask_key, options):
    env = MaskedBandit(mask_key)
    run = popjax.train(env, population=8, generations=2, out=tmp_path, progress=False, **options)
    assert run.history["worst"].min() >= 0
    assert run.result.mean >= 0
    policy = popjax.load(tmp_path, policy=options.get("policy"))
    assert [policy.act({"board": [1.0], mask_key: mask}) for mask in np.eye(4, dtype=bool)] == [0, 1, 2, 3]


def test_policy_of_encoding_1_is_not_masked():
    env = resolve_env(MaskedBandit()).env
    assert make_env_actor(MLP(), env).mask_start == 0
    assert make_env_actor(LegacyEncoded(MLP()), env).mask_start is None
