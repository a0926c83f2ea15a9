"""Checks that every entry of the policy registry must pass, including those from entry points."""

import dataclasses
import functools

import flax.linen as nn
import jax
import numpy as np
import pytest

from popjax.policies import MLP, Conv, Linear, Network, TangledGraph, factory
from popjax.policies.factory import describe_network, make_actor, make_network
from popjax.policies.registry import POLICIES, LayerOptions, PolicyEntry
from popjax.registry import Registry

INPUT_SHAPE = 3, 3, 1
OUTPUT_SIZE = 3
SMALL_SIZES = {"hidden": [3], "channels": [2], "max_teams": 4, "max_programs": 8}

for_each_entry = pytest.mark.parametrize("name", POLICIES.names)


def make_small_network(name):
    return make_network(name, {**POLICIES.get_entry(name).defaults, **SMALL_SIZES})


@functools.cache
def make_small_actor(name, action_kind):
    return make_actor(make_small_network(name), INPUT_SHAPE, OUTPUT_SIZE, action_kind, ())


@for_each_entry
def test_entry_has_summary_and_documented_options(name):
    entry = POLICIES.get_entry(name)
    assert entry.summary
    assert all(field.description and field.default is None for field in entry.options.model_fields.values())


@for_each_entry
def test_description_rebuilds_network(name):
    network = make_small_network(name)
    settings = describe_network(network)
    assert make_network(settings["policy"], settings) == network


@for_each_entry
@pytest.mark.parametrize(("action_kind", "action_shape"), [("choice", ()), ("buttons", (OUTPUT_SIZE,))])
def test_act_returns_action_and_preserves_state_shapes(name, action_kind, action_shape):
    actor = make_small_actor(name, action_kind)
    weights = jax.eval_shape(actor.init_module_weights, jax.random.key(0))
    state = jax.eval_shape(actor.init_actor_state, np.uint32(0))
    observation = np.zeros(actor.input_size, np.float32)
    output = jax.eval_shape(actor.act, jax.eval_shape(actor.unpack_weights, weights), state, observation)
    assert weights.shape == (actor.weight_count,)
    assert (output.action.shape, output.is_finite.shape) == (action_shape, ())
    assert jax.tree.map(np.shape, output.actor_state) == jax.tree.map(np.shape, state)


@for_each_entry
def test_serialization_round_trip(name):
    actor = make_small_actor(name, "choice")
    if POLICIES.get_entry(name).genome == "weights":
        weights = np.arange(actor.weight_count, dtype=np.float32)
    else:  # The smallest valid graph has one team, with one empty program.
        weights = np.hstack(
            [
                np.full(np.prod(shape, dtype=int), key == "teams.size")
                for key, shape in actor.weight_shapes.items()
            ],
            dtype=np.float32,
        )
    arrays = actor.serialize_weights(weights)
    assert actor.can_deserialize(arrays)
    assert not actor.can_deserialize(dict(list(arrays.items())[1:]))
    np.testing.assert_equal(actor.serialize_weights(actor.deserialize_weights(arrays)), arrays)


class SingleLayer(Network):
    gain: float = 1.0

    @nn.compact
    def __call__(self, x):
        return self.gain * nn.Dense(self.outputs)(x)


class Multilayer(Network):
    hidden: tuple[int, ...]
    bias: bool = True

    @nn.compact
    def __call__(self, x):
        for size in self.hidden:
            x = nn.tanh(nn.Dense(size, self.bias)(x))
        return nn.Dense(self.outputs, self.bias)(x)


@pytest.fixture
def plugin_entries(monkeypatch):
    entries = [
        PolicyEntry("unimportable", "popjax_missing_module:Network", "Its target cannot be imported"),
        PolicyEntry("single-layer", f"{__name__}:SingleLayer", "One dense layer"),
        PolicyEntry("multilayer", f"{__name__}:Multilayer", "Dense layers", LayerOptions),
    ]
    monkeypatch.setattr(factory, "POLICIES", Registry("policy", "unused", [*POLICIES, *entries]))


@pytest.mark.usefixtures("plugin_entries")
@pytest.mark.parametrize(
    ("name", "options", "builtin"),
    [("single-layer", {}, Linear()), ("multilayer", {"hidden": (3,), "bias": True}, MLP((3,)))],
)
def test_plain_plugin_network_matches_builtin_over_lanes(name, options, builtin):
    network = make_network(name, SMALL_SIZES)
    assert describe_network(network) == {"policy": name, **options}

    def compute_actions(network):
        actor, rng = make_actor(network, (4,), 2, "continuous", ((-1, -1), (1, 1))), np.random.default_rng(0)
        assert actor.supports_lane_axis
        arrays = {key: rng.random((*shape, 5), np.float32) for key, shape in actor.weight_shapes.items()}
        return jax.jit(actor.act)(arrays, actor.init_actor_state(0), rng.random((4, 5), np.float32)).action

    np.testing.assert_allclose(compute_actions(network), compute_actions(builtin), atol=1e-6)


@pytest.mark.usefixtures("plugin_entries")
def test_description_skips_entry_whose_target_cannot_be_imported():
    assert describe_network(SingleLayer()) == {"policy": "single-layer"}
    with pytest.raises(ImportError, match="popjax_missing_module"):
        make_network("unimportable", {})


@pytest.mark.usefixtures("plugin_entries")
def test_module_that_no_entry_builds_has_no_description():
    subclass = type("Subclass", (MLP,), {})
    assert [describe_network(module) for module in (nn.Dense(2), subclass(), SingleLayer(2.0))] == [None] * 3
    assert describe_network(Linear()) == {"policy": "mlp", "hidden": (), "bias": True}
    assert describe_network(Conv(outputs=3))["policy"] == "conv"


@pytest.mark.parametrize(
    ("cls", "name", "value"),
    [
        (MLP, "hidden", (4, 0)),
        (MLP, "hidden", None),
        (Conv, "channels", (1.5,)),
        (TangledGraph, "max_teams", 1),
    ],
)
def test_constructor_rejects_option_outside_model(cls, name, value):
    with pytest.raises(ValueError, match=f"^{name} = "):
        cls(**{name: value})


def test_constructor_accepts_numpy_values():
    assert MLP([np.int64(3)], np.True_) == MLP((3,), True)
    assert dataclasses.astuple(TangledGraph(*np.arange(2, 6))) == (2, 3, 4, 5)


def test_graph_pools_grow_with_population():
    entry = POLICIES.get_entry("graph")
    defaults = entry.options.derive_defaults({**entry.defaults, "population": 600}, {})
    assert defaults == {"max_teams": 2400, "max_programs": 9600}
