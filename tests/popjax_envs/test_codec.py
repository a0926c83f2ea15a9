"""Compares the codec with Gymnasium's `flatten` and `contains`, on random nested spaces."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnax.environments import spaces as gymnax_spaces
from hypothesis import given, settings, strategies as st

from popjax.policies import TangledGraph
from popjax.policies.actions import select_action
from popjax.policies.factory import make_actor
from popjax_envs.codec import Codec
from popjax_envs.codec.spaces import read_observation, read_space

SHAPES = st.lists(st.integers(1, 3), max_size=3).map(tuple)
FLOAT_BOUNDS = st.sampled_from([(-2, 3), (-0.1, 0.1), (-np.inf, np.inf), (0.1, np.inf), (-np.inf, -1)])
INTEGER_BOUNDS = st.sampled_from([(0, 1), (-3, 4), (2, 2), (0, np.inf), (-np.inf, np.inf)])


def make_boxes(bounds, dtypes):
    return st.builds(lambda pair, *rest: spaces.Box(*pair, *rest), bounds, SHAPES, st.sampled_from(dtypes))


def make_nested(leaves, *containers):
    def extend(children):
        lists = st.lists(children, min_size=1, max_size=3)
        dictionaries = st.dictionaries(st.sampled_from("cab"), children, min_size=1).map(spaces.Dict)
        return st.one_of(dictionaries, *(lists.map(cls) for cls in (spaces.Tuple, *containers)))

    return st.recursive(leaves, extend, max_leaves=5)


SHARED_LEAVES = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 4)),
    make_boxes(FLOAT_BOUNDS, [np.float32]),
    make_boxes(st.sampled_from([(0, 1), (-3, 4)]), [np.int32]),
)
ARRAY_LEAVES = st.one_of(
    SHARED_LEAVES,
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-3, 3)),
    st.builds(spaces.MultiDiscrete, st.sampled_from([[3], [2, 1, 4], [[2, 3], [3, 2]]])),
    st.just(spaces.MultiDiscrete([3, 2], np.int8, start=[-1, 4])),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 3, (2, 2)])),
    make_boxes(FLOAT_BOUNDS, [np.float16, np.float64]),
    make_boxes(INTEGER_BOUNDS, [np.int8, np.int64]),
    make_boxes(st.just((0, 1)), [np.bool_]),
)
ALL_SPACES = make_nested(ARRAY_LEAVES | st.just(spaces.Text(3, charset="abc")), spaces.OneOf)


def make_stored_codec(space):
    codec = Codec(*(read_space(space, is_action, encoding=2) for is_action in (False, True)))
    stored_codec = Codec.from_json(json.loads(json.dumps(codec.to_json(), allow_nan=False)))
    assert stored_codec == codec
    return stored_codec


def make_flat_action(space, value):
    """Returns the flat action that decodes to `value`."""
    match space:
        case spaces.Dict():
            return np.hstack([make_flat_action(space[key], value[key]) for key in sorted(space)])
        case spaces.Tuple():
            return np.hstack([make_flat_action(*pair) for pair in zip(space, value, strict=True)])
        case spaces.OneOf():
            values = [value[1] if i == value[0] else child.sample() for i, child in enumerate(space.spaces)]
            return np.hstack([value[0], *map(make_flat_action, space.spaces, values)])
        case spaces.Text():
            return np.array(["abc-".index(character) for character in value.ljust(3, "-")])
    return np.ravel(value - space.start if hasattr(space, "start") else value).astype(float)


def convert_to_gymnax(space):
    match space:
        case spaces.Dict():
            return gymnax_spaces.Dict({key: convert_to_gymnax(space[key]) for key in reversed(space.spaces)})
        case spaces.Tuple():
            return gymnax_spaces.Tuple([*map(convert_to_gymnax, space)])
        case spaces.Discrete():
            return gymnax_spaces.Discrete(int(space.n))
    return gymnax_spaces.Box(space.low, space.high, space.shape, space.dtype)


@settings(max_examples=100)
@given(make_nested(ARRAY_LEAVES))
def test_observation_equals_gymnasium_flatten(space):
    space.seed(0)
    observation = space.sample()
    expected = spaces.flatten(space, observation).astype(np.float32)
    np.testing.assert_array_equal(make_stored_codec(space).encode(observation), expected)


@settings(max_examples=100)
@given(ALL_SPACES)
def test_element_round_trips(space):
    space.seed(0)
    codec, value = make_stored_codec(space), space.sample()
    decoded = codec.decode(make_flat_action(space, value))
    np.testing.assert_equal(decoded, value)
    np.testing.assert_array_equal(codec.encode(decoded), codec.encode(value))
    assert codec.encode(value).shape == (codec.make_space_spec().input_size,)


@given(ALL_SPACES)
def test_any_network_output_decodes_into_the_space(space):
    codec = make_stored_codec(space)
    space_spec = codec.make_space_spec()
    outputs = np.random.default_rng(0).normal(size=(space_spec.output_size, 4)) * [0, 1, 100, 1e12]
    select = jax.jit(select_action, static_argnums=(0, 1))
    flat_actions = select(space_spec.action_kind, space_spec.bounds, outputs)
    for flat_action in np.moveaxis(np.asarray(flat_actions), -1, 0):
        assert codec.decode(flat_action) in space


@given(make_nested(SHARED_LEAVES))
def test_gymnax_space_has_the_same_encoding(space):
    space.seed(0)
    value, gymnax_space, expected_codec = space.sample(), convert_to_gymnax(space), make_stored_codec(space)
    codec = Codec(read_observation(value, gymnax_space), read_space(gymnax_space, is_action=True, encoding=2))
    assert codec.make_space_spec() == expected_codec.make_space_spec()

    def round_trip(flat_action):
        return codec.encode(codec.decode(flat_action, jnp), jnp)

    actual = jax.jit(round_trip)(make_flat_action(space, value))
    np.testing.assert_array_equal(actual, expected_codec.encode(value))


def test_multidiscrete_action_has_one_head_for_each_element():
    space_spec = make_stored_codec(spaces.MultiDiscrete([3] * 8)).make_space_spec()
    assert (space_spec.output_size, space_spec.action_kind) == (24, (("choice", 3),) * 8)


def test_unbounded_action_is_the_output_or_its_softplus():
    box = spaces.Box(np.float32([-np.inf, 1, -np.inf, -2]), np.float32([np.inf, np.inf, 1, 2]))
    space_spec = make_stored_codec(box).make_space_spec()
    actual = select_action(space_spec.action_kind, space_spec.bounds, jnp.full(4, 0.5))
    expected = 0.5, 1 + np.logaddexp(0, 0.5), 1 - np.logaddexp(0, -0.5), 2 * np.tanh(0.5)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_program_graph_reaches_every_composite_action():
    space = spaces.Tuple((spaces.MultiDiscrete([3, 2]), spaces.MultiBinary(2)))
    codec = make_stored_codec(space)
    space_spec = codec.make_space_spec()
    actor = make_actor(TangledGraph(), (1,), space_spec.output_size, space_spec.action_kind, ())
    flat_actions = actor.decode_choice(jnp.arange(actor.layout.action_count), True, None).action
    actions = [codec.decode(flat_action) for flat_action in np.asarray(flat_actions).T]
    assert all(action in space for action in actions)
    assert len(set(map(str, actions))) == len(actions) == 24


@pytest.mark.parametrize("shape", [(4, 4, 16), (4, 84, 84)])
def test_observation_keeps_its_shape(shape):
    assert read_space(spaces.Box(0, 1, shape), is_action=False, encoding=2).input_shape == shape


def test_space_of_variable_size_is_rejected():
    with pytest.raises(ValueError, match=r"observations must have a fixed size, and Sequence"):
        read_space(spaces.Dict(items=spaces.Sequence(spaces.Discrete(2))), is_action=False, encoding=2)
