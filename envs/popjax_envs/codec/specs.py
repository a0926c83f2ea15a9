"""Descriptions of fixed-size spaces. Each encodes an observation and decodes an action.

`xp` is `numpy` or `jax.numpy`. A *flat action* is what a policy selects: an index for each choice head,
and one value for each button and each continuous output.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

Vector: TypeAlias = Any
"""A one-dimensional array of the module `xp`."""

UNBOUNDED = float(np.finfo(np.float32).max)
"""The bound of a continuous output that has none. Unlike infinity, it is valid JSON."""
MIN_UNBOUNDED_FLOAT, MIN_UNBOUNDED_INTEGER = 1e30, 2**31 - 1
"""Bounds of this magnitude or more, such as the largest value of a dtype, mean that there is none."""


class Head(NamedTuple):
    """Consecutive network outputs with one selection rule, `kind`: "choice", "buttons" or "continuous"."""

    kind: str
    output_count: int
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()


class Spec(ABC):
    """An immutable description of a space, which is independent of the library that declared it."""

    @property
    @abstractmethod
    def input_shape(self) -> tuple[int, ...]:
        """The shape in which a network receives an observation."""

    @property
    @abstractmethod
    def heads(self) -> tuple[Head, ...]:
        """The network outputs that select an action, in order."""

    @abstractmethod
    def encode(self, observation: PyTree, xp: ModuleType) -> Vector:
        """Returns a vector of `input_size` values."""

    @abstractmethod
    def decode(self, flat_action: Vector, xp: ModuleType) -> PyTree:
        """Returns the element of the space for a vector of `decision_size` values."""

    @functools.cached_property
    def input_size(self) -> int:
        """The length of an encoded observation."""
        return math.prod(self.input_shape)

    @functools.cached_property
    def flat_action_size(self) -> int:
        """The length of a flat action."""
        return sum(1 if head.kind == "choice" else head.output_count for head in self.heads)


@dataclass(frozen=True)
class ArraySpec(Spec):
    """A `Box` or `MultiBinary`. Only an action has bounds, with one entry for each element."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    divisor: float = 1
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()

    @property
    def input_shape(self) -> tuple[int, ...]:
        """`shape`, or `(1,)` for a scalar."""
        return self.shape or (1,)

    @functools.cached_property
    def _is_integer(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.integer))

    @functools.cached_property
    def _is_binary(self) -> bool:
        return self.dtype == "bool" or (self._is_integer and set(self.low) == {0} and set(self.high) == {1})

    @functools.cached_property
    def heads(self) -> tuple[Head, ...]:
        """One head: buttons if every element is 0 or 1, and otherwise continuous."""
        if self._is_binary:
            return (Head("buttons", self.input_size),)
        # The margin gives the two extreme integers as wide an interval as the others.
        margin, threshold = (0.5, MIN_UNBOUNDED_INTEGER) if self._is_integer else (0, MIN_UNBOUNDED_FLOAT)
        low = tuple(float(np.float32(x - margin)) if abs(x) < threshold else -UNBOUNDED for x in self.low)
        high = tuple(float(np.float32(x + margin)) if abs(x) < threshold else UNBOUNDED for x in self.high)
        return (Head("continuous", self.input_size, low, high),)

    def encode(self, observation: PyTree, xp: ModuleType) -> Vector:
        """Returns the elements in row-major order, divided by `divisor`."""
        array = xp.asarray(observation)
        if array.shape != self.shape:
            array = self._align_axes(array, xp)
        if self.divisor == 1:
            return array.ravel()
        array = array.astype(np.float32).ravel()
        array /= self.divisor
        return array

    def _align_axes(self, array: Any, xp: ModuleType) -> Any:
        """Also accepts a flat array, or an image with its channels at the other end."""
        if array.ndim == 3:
            for moved in xp.moveaxis(array, 0, -1), xp.moveaxis(array, -1, 0):
                if moved.shape == self.shape:
                    return moved
        if array.squeeze().shape not in ((self.input_size,), tuple(n for n in self.shape if n != 1)):
            raise ValueError(f"an observation must have shape {list(self.shape)}, not {list(array.shape)}")
        return array

    def decode(self, flat_action: Vector, xp: ModuleType) -> PyTree:
        """Returns an array of `shape` and `dtype`. A conversion of dtype rounds and clips to the bounds."""
        dtype = _get_supported_dtype(self.dtype, xp)
        if dtype == "float32" or self._is_binary or not self.low:
            return xp.array(flat_action, dtype).reshape(self.shape)
        values = xp.asarray(flat_action, float)
        low, high, min_value, max_value = _get_typed_bounds(self.low, self.high, dtype)
        values = (values.round() if self._is_integer else values).clip(min_value, max_value).astype(dtype)
        # The policy's bounds are rounded to float32, which can put them just outside the space.
        return xp.asarray(values.clip(low, high)).reshape(self.shape)


def _get_supported_dtype(dtype: str, xp: ModuleType) -> str:
    return dtype if xp is np else jax.dtypes.canonicalize_dtype(dtype).name


@functools.lru_cache(maxsize=64)
def _get_typed_bounds(low: tuple[float, ...], high: tuple[float, ...], dtype: str) -> tuple[Any, ...]:
    """Returns the bounds as arrays of `dtype`, and the range of floats that convert to it safely."""
    if jnp.issubdtype(dtype, jnp.inexact):
        dtype_min, dtype_max = safe_range = float(jnp.finfo(dtype).min), float(jnp.finfo(dtype).max)
    else:
        dtype_min, dtype_max = int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
        safe_range = float(max(dtype_min, -(2**31))), float(min(dtype_max, 2**31 - 128))
    bounds = (np.array([min(max(x, dtype_min), dtype_max) for x in bound], dtype) for bound in (low, high))
    return *bounds, *safe_range


@dataclass(frozen=True)
class CategoricalSpec(Spec):
    """A `Discrete` or `MultiDiscrete`: one-hot as an observation, a head for each element as an action."""

    shape: tuple[int, ...]
    dtype: str
    counts: tuple[int, ...]
    starts: tuple[int, ...]
    is_joint: bool = False
    """In encoding 1, one head chooses among all the combinations."""

    @property
    def input_shape(self) -> tuple[int, ...]:
        """One input for each category of each element."""
        return (sum(self.counts),)

    @property
    def heads(self) -> tuple[Head, ...]:
        """One choice head for each element, or one in total if `is_joint`."""
        counts = (math.prod(self.counts),) if self.is_joint else self.counts
        return tuple(Head("choice", count) for count in counts)

    @functools.cached_property
    def _categories(self) -> np.ndarray:
        """The value that sets each input to 1."""
        ranges = zip(self.starts, self.counts, strict=True)
        return np.concatenate([start + np.arange(count) for start, count in ranges])

    def encode(self, observation: PyTree, xp: ModuleType) -> Vector:
        """Returns the concatenated one-hot vectors. Only NumPy can reject a value outside the space."""
        values = xp.asarray(observation).ravel()
        if len(values) != len(self.counts):
            raise ValueError(f"a discrete observation must have {len(self.counts)} values, not {len(values)}")
        one_hot = (values if len(values) == 1 else values.repeat(np.array(self.counts))) == self._categories
        if xp is np and np.count_nonzero(one_hot) != len(values):
            raise ValueError(f"the observation {observation} is outside its space")
        return one_hot

    def decode(self, flat_action: Vector, xp: ModuleType) -> PyTree:
        """Adds `starts` to the selected indices. With NumPy, a `Discrete` action is a Python int."""
        if xp is np and not self.shape:
            return int(flat_action[0]) + self.starts[0]
        indices = xp.asarray(flat_action).astype(np.int32)
        if self.is_joint:
            indices = xp.stack(xp.unravel_index(indices[0], self.counts))
        values = indices + np.array(self.starts) if any(self.starts) else indices
        return values.astype(_get_supported_dtype(self.dtype, xp)).reshape(self.shape)


@dataclass(frozen=True)
class CompositeSpec(Spec):
    """A `Tuple`, or with `keys` a `Dict`. An observation may be any pytree node with these children.

    Attributes:
        container: The class of an observation's node as "module:name", or "" for a dict or a tuple.
        treedef: The structure of that node, if the spec was read from one. It is not stored.
    """

    children: tuple[Spec, ...]
    keys: tuple[Any, ...] | None = None
    container: str = ""
    treedef: Any = field(default=None, compare=False, repr=False)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of an only child, or else a vector of the inputs of all children."""
        if len(self.children) == 1:
            return self.children[0].input_shape
        return (sum(child.input_size for child in self.children),)

    @property
    def heads(self) -> tuple[Head, ...]:
        """The heads of all children."""
        return tuple(head for child in self.children for head in child.heads)

    def iterate_children(self) -> Iterator[tuple[Spec, slice]]:
        """Yields each child with the position of its inputs in an encoded observation."""
        start = 0
        for child in self.children:
            yield child, slice(start, start := start + child.input_size)

    def _split_observation(self, observation: PyTree) -> list[PyTree]:
        if self.keys is None:
            return list(observation)
        if isinstance(observation, np.ndarray | jax.Array):
            if len(self.keys) > 1:
                raise ValueError(
                    f"an observation must have the keys {list(self.keys)}, and this is one array; "
                    "pass a dict, or an object with these attributes"
                )
            return [observation]
        if not isinstance(observation, Mapping) and all(hasattr(observation, str(key)) for key in self.keys):
            return [getattr(observation, key) for key in self.keys]
        children = observation if isinstance(observation, Mapping) else get_children(observation)
        parts = {str(key): part for key, part in children.items()}
        if missing_keys := [key for key in self.keys if str(key) not in parts]:
            raise ValueError(f"an observation must have the keys {list(self.keys)}, and lacks {missing_keys}")
        return [parts[str(key)] for key in self.keys]

    def encode(self, observation: PyTree, xp: ModuleType) -> Vector:
        """Concatenates the encodings of the children."""
        parts = self._split_observation(observation)
        if len(parts) != len(self.children):
            raise ValueError(f"an observation must have {len(self.children)} parts, not {len(parts)}")
        pairs = zip(self.children, parts, strict=True)
        vectors = [child.encode(part, xp).astype(np.float32) for child, part in pairs]
        return xp.concatenate(vectors) if vectors else xp.zeros(0, np.float32)

    def decode(self, flat_action: Vector, xp: ModuleType) -> PyTree:
        """Returns a tuple of the children's actions, or with `keys` a dict."""
        parts, start = [], 0
        for child in self.children:
            parts.append(child.decode(flat_action[start : (start := start + child.flat_action_size)], xp))
        return tuple(parts) if self.keys is None else dict(zip(self.keys, parts, strict=True))


@dataclass(frozen=True)
class LeavesSpec(CompositeSpec):
    """The arrays of a nested observation in order, as policy files of encoding 1 record no nesting."""

    def _split_observation(self, observation: PyTree) -> list[PyTree]:
        def iterate_leaves(node: PyTree) -> Iterator[Any]:
            if isinstance(node, Mapping):
                node = tuple(node[key] for key in sorted(node))
            if isinstance(node, tuple):
                for child in node:
                    yield from iterate_leaves(child)
            else:
                yield node

        leaves = list(iterate_leaves(observation))
        return [leaves] if len(self.children) == 1 < len(leaves) else leaves


@dataclass(frozen=True)
class OneOfSpec(CompositeSpec):
    """A `OneOf`, for NumPy only. The first child is the index, and the unselected ones encode as zeros."""

    def encode(self, observation: PyTree, xp: ModuleType) -> Vector:
        """Encodes an `(index, value)` pair."""
        index, value = observation
        vectors = [np.zeros(child.input_size, np.float32) for child in self.children]
        vectors[0][:] = self.children[0].encode(index, np)
        vectors[index + 1][:] = self.children[index + 1].encode(value, np)
        return np.concatenate(vectors)

    def decode(self, flat_action: Vector, xp: ModuleType) -> PyTree:
        """Returns an `(index, value)` pair."""
        index, *values = super().decode(flat_action, xp)
        return index, values[index]


@dataclass(frozen=True)
class JointSpec(Spec):
    """An action of several choices, for which one head selects a combination, in row-major order."""

    child: Spec

    @property
    def input_shape(self) -> tuple[int, ...]:
        """That of `child`."""
        return self.child.input_shape

    @property
    def heads(self) -> tuple[Head, ...]:
        """One choice head."""
        return (Head("choice", math.prod(head.output_count for head in self.child.heads)),)

    def encode(self, observation: PyTree, xp: ModuleType) -> Vector:
        """Returns the encoding of `child`."""
        return self.child.encode(observation, xp)

    def decode(self, flat_action: Vector, xp: ModuleType) -> PyTree:
        """Returns the element of `child` that the index of a combination stands for."""
        index, counts = xp.asarray(flat_action[0], np.int32), [head.output_count for head in self.child.heads]
        return self.child.decode(xp.stack(xp.unravel_index(index, counts)), xp)


@dataclass(frozen=True)
class TextSpec(Spec):
    """A `Text`, for NumPy only. Each position from `min_length` on has one more category, for the end."""

    characters: str
    min_length: int
    max_length: int

    @functools.cached_property
    def positions(self) -> CategoricalSpec:
        """The category at each position."""
        counts = tuple(len(self.characters) + (index >= self.min_length) for index in range(self.max_length))
        return CategoricalSpec((self.max_length,), "int64", counts, (0,) * self.max_length)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """One input for each category of each position."""
        return self.positions.input_shape

    @property
    def heads(self) -> tuple[Head, ...]:
        """One choice head for each position."""
        return self.positions.heads

    def encode(self, observation: PyTree, xp: ModuleType) -> Vector:
        """Returns a one-hot vector for each position, after padding the string with the end category."""
        padding = [len(self.characters)] * (self.max_length - len(observation))
        return self.positions.encode([*map(self.characters.find, observation), *padding], np)

    def decode(self, flat_action: Vector, xp: ModuleType) -> PyTree:
        """Returns the string up to the first position that selects the end category."""
        indices = [*map(int, flat_action), len(self.characters)]
        return "".join(self.characters[index] for index in indices[: indices.index(len(self.characters))])


def get_children(node: PyTree) -> dict[str, Any]:
    """Returns the direct children of a pytree node by name, in the order of its leaves."""
    return {jax.tree_util.keystr(path, simple=True): child for path, child in flatten_node(node)[0]}


def flatten_node(node: PyTree) -> tuple[list[tuple[Any, Any]], Any]:
    """Returns the path and the value of each direct child of `node` that is not None, and its treedef."""
    return jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node and child is not None)
