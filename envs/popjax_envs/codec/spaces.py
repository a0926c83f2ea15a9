"""Builds specs from the spaces of gymnax and Gymnasium, whose classes have the same names."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, PRNGKeyArray, PyTree

from popjax_envs.codec import specs, structure
from popjax_envs.codec.specs import ArraySpec, CategoricalSpec, CompositeSpec, OneOfSpec, Spec, TextSpec

Space: TypeAlias = Any
"""A space of gymnax or Gymnasium, which have no common base class."""

SPACE_TYPES = "Box", "Discrete", "MultiDiscrete", "MultiBinary", "Tuple", "Dict", "OneOf", "Text"
MAX_LEADING_CHANNELS = 4
"""Encoding 1 moves the first axis of a Gymnasium observation to the end if it is at most this long."""


def get_space_type(space: Space) -> str | None:
    """Returns the entry of `SPACE_TYPES` that names a base class of `space`, or None."""
    return next((cls.__name__ for cls in type(space).__mro__ if cls.__name__ in SPACE_TYPES), None)


def read_space(space: Space, is_action: bool, encoding: int) -> Spec:
    """Returns the spec of a declared space.

    Args:
        space: The space.
        is_action: Whether it is an action space, whose spec needs bounds and a dtype.
        encoding: The version of the encoding.

    Raises:
        ValueError: If the space has a variable size, or an action's lower bound exceeds its upper bound.
    """

    def read_children(children: Iterable[Space]) -> tuple[Spec, ...]:
        return tuple(_set_dtype(read_space(child, is_action, encoding), child) for child in children)

    match get_space_type(space):
        case "Dict":
            keys = tuple(sorted(space.spaces, key=lambda key: (isinstance(key, str), key)))
            return CompositeSpec(read_children(space.spaces[key] for key in keys), keys)
        case "Tuple":
            return CompositeSpec(read_children(space.spaces))
        case "OneOf":
            index = CategoricalSpec((), "int64", (len(space.spaces),), (0,))
            return OneOfSpec((index, *read_children(space.spaces)))
        case "Text":
            return TextSpec("".join(sorted(space.character_set)), space.min_length, space.max_length)
        case "Discrete":
            start = int(getattr(space, "start", 0))
            return CategoricalSpec((), np.dtype(space.dtype).name, (int(space.n),), (start,))
        case "MultiDiscrete":
            counts, starts = (tuple(values.ravel().tolist()) for values in (space.nvec, space.start))
            is_joint = encoding == 1
            return CategoricalSpec(_get_shape(space), space.dtype.name, counts, starts, is_joint)
        case "MultiBinary":
            return read_action_array(space, 0, 1) if is_action else _read_observation_array(space, encoding)
        case "Box" if is_action:
            return read_action_array(space, space.low, space.high)
        case "Box":
            return _read_observation_array(space, encoding)
    raise ValueError(
        f"{'actions' if is_action else 'observations'} must have a fixed size, and {space!r:.80} has none; "
        f"the supported spaces are {', '.join(SPACE_TYPES)}"
    )


def read_observation(observation: PyTree, space: Space) -> Spec:
    """Describes a gymnax observation by its own structure, as a declared space is often wrong or missing.

    Args:
        observation: A pytree of arrays or of their shapes.
        space: The declared space, or None. It tells which arrays are `Discrete` values or images of bytes.
    """
    space_type = get_space_type(space)
    if jax.tree_util.all_leaves([observation]):
        if space_type in ("Discrete", "MultiDiscrete") and observation.size == math.prod(_get_shape(space)):
            return read_space(space, is_action=False, encoding=2)
        spec = ArraySpec(observation.shape)
        is_bytes = space_type == "Box" and observation.dtype == np.uint8
        return dataclasses.replace(spec, divisor=_get_divisor(space)) if is_bytes else spec
    children = specs.get_children(observation)
    subspaces = {}
    if space_type == "Dict":
        subspaces = {str(key): subspace for key, subspace in space.spaces.items()}
    elif space_type == "Tuple":
        subspaces = dict(zip(children, space.spaces, strict=False))
    child_specs = (_set_dtype(read_observation(x, subspaces.get(key)), x) for key, x in children.items())
    keys = {str(key): key for key in observation if type(key) is int} if isinstance(observation, dict) else {}
    return CompositeSpec(
        tuple(child_specs),
        keys=tuple(keys.get(name, name) for name in children),
        container=structure.get_class_path(observation),
        treedef=specs.flatten_node(observation)[1],
    )


def _set_dtype(spec: Spec, part: Any) -> Spec:
    """Records the dtype of an array or a space inside a structure, so that the structure can be rebuilt."""
    if isinstance(spec, CategoricalSpec):
        return dataclasses.replace(spec, shape=_get_shape(part), dtype=np.dtype(part.dtype).name)
    return dataclasses.replace(spec, dtype=np.dtype(part.dtype).name) if isinstance(spec, ArraySpec) else spec


def flatten_observation(observation: PyTree) -> Float32[Array, " inputs"]:
    """Encodes a pytree of arrays that has no declared space: its leaves in order, each in row-major order."""
    leaves = jax.tree.leaves(observation)
    return CompositeSpec(tuple(ArraySpec(jnp.shape(leaf)) for leaf in leaves)).encode(leaves, jnp)


def sample_action(spec: Spec, key: PRNGKeyArray) -> PyTree:
    """Returns a random action. Unlike that of a space's `sample`, it is finite in an unbounded space."""
    values = []
    for head, head_key in zip(spec.heads, jax.random.split(key, len(spec.heads)), strict=True):
        if head.kind == "choice":
            values.append(jax.random.randint(head_key, (1,), 0, head.output_count))
        elif head.kind == "buttons":
            values.append(jax.random.bernoulli(head_key, shape=(head.output_count,)))
        else:
            center = np.clip(0, head.low, head.high)
            low, high = np.maximum(head.low, center - 10), np.minimum(head.high, center + 10)
            values.append(jax.random.uniform(head_key, low.shape, jnp.float32, low, high))
    return spec.decode(jnp.concatenate(values, dtype=jnp.float32), jnp)


def move_channels_last(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape in which encoding 1 passes a Gymnasium observation to a network."""
    is_channels_first = len(shape) == 3 and shape[0] <= MAX_LEADING_CHANNELS < shape[2]
    return (*shape[1:], shape[0]) if is_channels_first else shape


def _get_shape(space: Space) -> tuple[int, ...]:
    return tuple(map(int, np.ravel(space.shape)))


def _get_divisor(space: Space) -> float:
    return 255 if np.dtype(space.dtype) == np.uint8 and np.all(np.asarray(space.high) == 255) else 1


def _read_observation_array(space: Space, encoding: int) -> ArraySpec:
    shape = _get_shape(space)
    return ArraySpec(move_channels_last(shape) if encoding == 1 else shape, divisor=_get_divisor(space))


def read_action_array(space: Space, low: Any, high: Any) -> ArraySpec:
    """Returns the spec of actions with the shape and dtype of `space`, between `low` and `high`."""
    shape, max_float = _get_shape(space), float(np.finfo(np.float64).max)
    low, high = (np.broadcast_to(np.asarray(bound), shape).ravel().tolist() for bound in (low, high))
    if not all(lower <= upper for lower, upper in zip(low, high, strict=True)):
        raise ValueError(f"an action space must have low <= high, not {space!r:.80}")
    low, high = (tuple(min(max(x, -max_float), max_float) for x in bound) for bound in (low, high))
    return ArraySpec(shape, np.dtype(space.dtype).name, low=low, high=high)
