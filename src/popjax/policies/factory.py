"""Builds a policy from its settings, and an actor from a policy."""

from collections.abc import Mapping
from typing import Any

from popjax.policies import Actor, Network, NetworkActor
from popjax.policies.actions import ActionKind, Bounds
from popjax.policies.inputs import TreeView
from popjax.policies.network_actor import unwrap_policy
from popjax.policies.program_graph.actor import GraphActor, TangledGraph
from popjax.policies.registry import POLICIES
from popjax.types import FlaxModule, PolicyLike
from popjax.utils.model_validation import validate_model
from popjax_envs.base import BatchedEnv
from popjax_envs.codec import Codec

DERIVED_FIELDS = "outputs", "channels_first", "name", "parent"
"""The fields of a network that popjax or Flax sets, and that therefore no setting describes."""


def make_network(name: str, settings: Mapping[str, Any]) -> PolicyLike:
    """Builds the registered policy `name` from those of `settings` that are its options and not None."""
    entry = POLICIES.get_entry(name)
    options = {key: value for key, value in settings.items() if key in entry.options.model_fields}
    validated = validate_model(entry.options, options)
    return entry.load()(**{key: value for key, value in validated if value is not None})


def describe_network(module: PolicyLike) -> dict[str, Any] | None:
    """Returns the `policy` name and the options that rebuild `module`, or None if no entry builds it."""
    if not isinstance(module, Network | TangledGraph):
        return None
    for entry in POLICIES:
        try:
            target = entry.load()
        except Exception:  # A plug-in that fails to import did not build `module`.
            continue
        if type(module) is target:
            options = {name: getattr(module, name) for name in entry.options.model_fields}
            # A field that is not an option would be lost, unless it has its default value.
            if _get_fields(make_network(entry.name, options)) == _get_fields(module):
                return {"policy": entry.name} | options
    return None


def _get_fields(module: FlaxModule) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__dataclass_fields__ if name not in DERIVED_FIELDS}


def make_actor(
    policy: PolicyLike,
    shape: tuple[int, ...],
    output_size: int,
    action_kind: ActionKind,
    bounds: Bounds,
    codec: Codec | None = None,
) -> Actor:
    """Returns the actor that runs `policy` on observations of `shape` and on this action space.

    `codec` gives the structure of the observations and their action mask, if they have either.

    Raises:
        TypeError: If `policy` is neither a Flax module nor a `TangledGraph`.
        ValueError: If `policy` does not support the spaces.
    """
    network, normalize, sample = unwrap_policy(policy)
    if not isinstance(network, TangledGraph):
        return NetworkActor.from_policy(policy, shape, output_size, action_kind, bounds, codec)
    if normalize or sample:
        raise ValueError(f"{'normalize' if normalize else 'sample'} is for networks, not for a program graph")
    mask_start = codec.get_mask_start() if codec else None
    return GraphActor.from_graph(network, shape, output_size, action_kind, mask_start)


def make_env_actor(policy: PolicyLike, env: BatchedEnv) -> Actor:
    """Returns the actor that runs `policy` on the spaces of `env`."""
    spec, codec = env.space_spec, getattr(env, "codec", None)
    return make_actor(policy, spec.shape, spec.output_size, spec.action_kind, spec.bounds, codec)


def takes_pytree(policy: PolicyLike, env: BatchedEnv) -> bool:
    """Returns whether `policy` receives the observations of `env` as a pytree, and not as an array."""
    actor = make_env_actor(policy, env)
    return isinstance(actor, NetworkActor) and isinstance(actor.module_adapter.view, TreeView)
