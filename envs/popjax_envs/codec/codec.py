"""The pair of specs of an environment, and its JSON form."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
from jaxtyping import PyTree

from popjax_envs.base import SpaceSpec
from popjax_envs.codec import specs, structure
from popjax_envs.codec.spaces import move_channels_last
from popjax_envs.codec.specs import Spec, Vector

LATEST_ENCODING = 2
"""Encoding 1, that of 0.1.0 to 0.3.0, is kept for the runs and policies that were stored with it."""

MASK_KEY = "action_mask"
"""The name of the part of an observation that is nonzero for the legal actions."""

SPEC_TYPES: dict[str, type] = {
    "array": specs.ArraySpec,
    "categorical": specs.CategoricalSpec,
    "composite": specs.CompositeSpec,
    "joint": specs.JointSpec,
    "leaves": specs.LeavesSpec,
    "one_of": specs.OneOfSpec,
    "text": specs.TextSpec,
}
"""These names and the specs' field names are part of the policy file's format."""


@dataclass(frozen=True)
class Codec:
    """Encodes an environment's observations and decodes its actions.

    The argument `xp` of its methods is `numpy` or `jax.numpy`.

    Attributes:
        mask_key: The key of the observation's part that has a flag for each network output, or None.
        is_mask_input: Whether a network that takes an array sees the mask. If not, the observation has two
            parts, and the mask is the second.
    """

    observation: Spec
    action: Spec
    mask_key: str | None = None
    is_mask_input: bool = True

    def with_action_mask(self, key: str = MASK_KEY, is_input: bool = True) -> "Codec":
        """Returns a codec that masks actions with the observation's part `key`, or else this one.

        The action must consist of choices. The mask has a flag either for each value of each choice, or for
        each combination of their values. In the second case, the policy makes one joint choice.
        """
        mask = self._find_part(key)[0]
        counts = tuple(head.output_count for head in self.action.heads)
        if mask is None or any(head.kind != "choice" for head in self.action.heads):
            return self
        if sum(array.input_size for _, array in structure.iterate_arrays(mask)) != mask.input_size:
            return self
        is_joint = mask.input_shape in (counts, (math.prod(counts),))
        # A mask of shape (2, 2) for two choices of two values could be either, and has a row for each.
        if mask.input_size == sum(counts) and (mask.input_shape != counts or len(set(counts)) == 1):
            return Codec(self.observation, self.action, key, is_input)
        return Codec(self.observation, specs.JointSpec(self.action), key, is_input) if is_joint else self

    def _find_part(self, key: str | None) -> tuple[Spec | None, int | None]:
        """Returns the spec of the observation's part `key` and the index of its first input, or Nones."""
        spec = self.observation
        if not isinstance(spec, specs.CompositeSpec) or not spec.keys or key not in spec.keys:
            return None, None
        child, rows = list(spec.iterate_children())[spec.keys.index(key)]
        return child, rows.start

    def get_mask_start(self) -> int | None:
        """Returns the index of the mask's first flag in an encoded observation, or None if it has no mask."""
        return self._find_part(self.mask_key)[1]

    def get_shape_without_mask(self) -> tuple[int, ...] | None:
        """Returns the shape of a network's input if the mask is no part of it, and otherwise None."""
        if self.is_mask_input or not isinstance(self.observation, specs.CompositeSpec):
            return None
        return self.observation.children[0].input_shape

    def make_space_spec(self) -> SpaceSpec:
        """Returns the inputs and outputs of a policy. Adjacent heads of one kind merge, except for choices.

        Raises:
            ValueError: If the action space is empty.
        """
        shape, heads = self.observation.input_shape, self.action.heads
        output_count = sum(head.output_count for head in heads)
        if not output_count or any(head == specs.Head("choice", 0) for head in heads):
            raise ValueError("the action space is empty, and must contain at least one action")
        merged_heads: list[tuple[str, int]] = []
        for kind, group in itertools.groupby((h for h in heads if h.output_count), lambda head: head.kind):
            counts = [head.output_count for head in group]
            merged_heads += [(kind, count) for count in (counts if kind == "choice" else [sum(counts)])]
        low = tuple(itertools.chain.from_iterable(head.low for head in heads))
        high = tuple(itertools.chain.from_iterable(head.high for head in heads))
        return SpaceSpec(
            input_size=math.prod(shape),
            output_size=output_count,
            action_kind=merged_heads[0][0] if len(merged_heads) == 1 else tuple(merged_heads),
            bounds=(low, high) if low else (),
            input_shape=shape if len(shape) > 1 else (),
        )

    def encode(self, observation: PyTree, xp: ModuleType = np) -> Vector:
        """Returns the observation as a flat float32 vector."""
        return xp.asarray(self.observation.encode(observation, xp), np.float32)

    def decode(self, flat_action: Vector, xp: ModuleType = np) -> PyTree:
        """Returns the environment's action for a policy's index or vector."""
        return self.action.decode(xp.ravel(flat_action), xp)

    def to_json(self) -> dict[str, Any]:
        """Returns the form that a policy file stores."""
        mask = {"mask_key": self.mask_key, "is_mask_input": self.is_mask_input} if self.mask_key else {}
        return {"observation": _serialize(self.observation), "action": _serialize(self.action), **mask}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Codec":
        """Inverts `to_json`."""
        return cls(**{name: _deserialize(value) for name, value in stored.items()})

    @classmethod
    def from_coding(cls, coding: list[Any]) -> "Codec":
        """Migrates the `coding` entry of a policy file of 0.2.0 or 0.3.0."""

        def read_part(part: list[Any], dtype: str, is_action: bool) -> Spec:
            shape, divisor, counts, starts = _deserialize(part)
            if counts:
                return specs.CategoricalSpec(shape, dtype, counts, starts, is_joint=True)
            return specs.ArraySpec(shape if is_action else move_channels_last(shape), dtype, divisor)

        parts, action, action_dtype = coding
        observation = specs.LeavesSpec(tuple(read_part(part, "float32", is_action=False) for part in parts))
        return cls(observation, read_part(action, np.dtype(action_dtype).name, is_action=True))


def _serialize(value: Any) -> Any:
    if isinstance(value, Spec):
        name = next(name for name, cls in SPEC_TYPES.items() if type(value) is cls)
        fields = [field for field in dataclasses.fields(value) if field.compare]  # type: ignore[arg-type]
        return {"type": name} | {field.name: _serialize(getattr(value, field.name)) for field in fields}
    if isinstance(value, tuple):
        return list(map(_serialize, value))
    return value if isinstance(value, str | int | float | None) else str(value)


def _deserialize(value: Any) -> Any:
    if isinstance(value, dict):
        fields = {name: _deserialize(field) for name, field in value.items() if name != "type"}
        return SPEC_TYPES[value["type"]](**fields)
    return tuple(map(_deserialize, value)) if isinstance(value, list) else value
