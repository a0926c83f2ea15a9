"""The form in which a user's module receives a structured observation."""

import dataclasses
import json
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, struct
from gymnasium import spaces

from popjax.policies import Normalized
from popjax.policies.factory import make_actor
from popjax.policies.inputs import TreeView
from popjax_envs.codec import Codec
from popjax_envs.codec.spaces import read_observation, read_space
from popjax_envs.codec.structure import rebuild_observation

ACTION = read_space(spaces.Discrete(2), is_action=True, encoding=2)


class Position(NamedTuple):
    row: jax.Array
    column: jax.Array


@struct.dataclass
class Scene:
    position: Position
    parts: dict

    def count_lights(self):
        return self.parts["lights"].sum()


SCENE = Scene(
    Position(np.int32(-(2**24)), np.int8(3)),
    {"lights": np.eye(2, dtype=bool), "pair": (np.float32([0.5, 7]), [np.uint8([255])])},
)


class Features(nn.Module):
    get_features: callable

    @nn.compact
    def __call__(self, observation):
        return nn.Dense(2)(self.get_features(observation))


def store_codec(codec):
    return Codec.from_json(json.loads(json.dumps(codec.to_json())))


def bind(policy, codec):
    spec = codec.make_space_spec()
    return make_actor(policy, spec.shape, spec.output_size, spec.action_kind, spec.bounds, codec)


def assert_equal_trees(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(*pair, strict=True)


@pytest.mark.parametrize("convert", [lambda codec: codec, store_codec], ids=["live", "stored"])
def test_pytree_keeps_its_classes_shapes_and_dtypes(convert):
    codec = convert(Codec(read_observation(SCENE, None), ACTION))
    assert_equal_trees(jax.jit(TreeView(codec.observation))(codec.encode(SCENE)), SCENE)


def test_class_that_is_not_imported_becomes_a_named_tuple():
    spec = dataclasses.replace(read_observation(Position(np.int32(1), np.int32(2)), None), treedef=None)
    position = rebuild_observation(dataclasses.replace(spec, container="absent:Position"), np.float32([1, 2]))
    assert position._asdict() == {"row": 1, "column": 2}


def test_gymnasium_sample_is_rebuilt():
    pair = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([[2, 3], [4, 5]])])
    space = spaces.Dict({"image": spaces.Box(0, 255, (16, 16), np.uint8), "pair": pair}, seed=0)
    codec = store_codec(Codec(read_space(space, is_action=False, encoding=2), ACTION))
    rebuild = jax.jit(TreeView(codec.observation))
    for sample in (space.sample() for _ in range(5)):
        assert_equal_trees(rebuild(codec.encode(sample)), jax.device_put(sample))


@pytest.mark.parametrize(
    ("observation", "get_features", "expects_pytree"),
    [
        (SCENE, lambda x: x.parts["pair"][0] * x.count_lights(), True),
        (SCENE, lambda x: x, False),
        (SCENE.position, lambda x: x, False),
        (SCENE.position, lambda x: x[:1], False),
        (SCENE.position, lambda x: x._replace(row=0).column[None], True),
        ((np.ones(2), np.ones(3)), lambda x: jnp.ravel(x[1]), True),
        ({"x": np.ones((2, 2))}, lambda x: x.ravel(), False),
        ({"x": np.ones((2, 2))}, lambda x: x["x"].ravel(), True),
    ],
)
def test_module_gets_the_form_that_it_is_written_for(observation, get_features, expects_pytree):
    actor = bind(Features(get_features), Codec(read_observation(observation, None), ACTION))
    assert isinstance(actor.module_adapter.view, TreeView) == expects_pytree


def test_error_describes_both_forms():
    codec = Codec(read_observation({"x": np.ones(2, bool), "y": np.ones(1)}, None), ACTION)
    with pytest.raises(ValueError, match=r"(?s)of shape \[3\].*'x': 'bool\[2\]'.*'z'"):
        bind(Features(lambda x: x["z"]), codec)


def test_normalization_leaves_integers_and_booleans_unchanged():
    class Network(nnx.Module):
        def __init__(self):
            self.scale = nnx.Param(jnp.ones(()))

        def __call__(self, scene):
            return self.scale * jnp.stack(
                [scene.position.column + scene.count_lights(), scene.parts["pair"][0][1]]
            )

    codec = Codec(read_observation(SCENE, None), ACTION)
    actor = bind(Normalized(Network()), codec)
    weights = np.float32([1] + [1] * actor.input_size + [2] * actor.input_size)
    _, outputs = actor.apply_network(
        actor.unpack_weights(weights), (), jnp.asarray(codec.encode(SCENE)), None
    )
    assert outputs.tolist() == [3 + 2, (7 - 1) / 2]
