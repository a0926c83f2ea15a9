"""The forms in which a module can receive an encoded observation. Each is hashable."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, PyTree

from popjax.policies.layers import Shape
from popjax_envs.codec import Codec, structure
from popjax_envs.codec.specs import CompositeSpec


class InputView(ABC):
    """Converts a flat observation to a module's argument."""

    @property
    @abstractmethod
    def carry_input_shape(self) -> Shape:
        """The input shape that a recurrent module's `initialize_carry` receives."""

    @abstractmethod
    def __call__(self, x: Float32[Array, "inputs *lanes"]) -> PyTree:
        """Returns the module's argument. Only an `ArrayView` accepts lane axes."""


@dataclass(frozen=True)
class ArrayView(InputView):
    """The leading inputs as an array of `shape`, which leaves out an action mask that follows them."""

    shape: Shape

    @property
    def carry_input_shape(self) -> Shape:
        return self.shape

    def __call__(self, x: Float32[Array, "inputs *lanes"]) -> Array:
        return x[: math.prod(self.shape)].reshape(*self.shape, *x.shape[1:])


@dataclass(frozen=True)
class ImageView(InputView):
    """The image of `shape` that begins at the input `start`, and a vector of all other inputs."""

    shape: Shape
    start: int

    @property
    def carry_input_shape(self) -> Shape:
        return self.shape

    def __call__(self, x: Float32[Array, " inputs"]) -> tuple[Array, Array]:
        stop = self.start + math.prod(self.shape)
        return x[self.start : stop].reshape(self.shape), jnp.concatenate([x[: self.start], x[stop:]])


@dataclass(frozen=True)
class RowsView(InputView):
    """A matrix with a row for each output, and a vector of all other inputs.

    Attributes:
        ranges: The first and the last input, exclusive, of each array that has a row for each output. Without
            any, the matrix is the identity.
    """

    output_size: int
    ranges: tuple[tuple[int, int], ...]

    @property
    def carry_input_shape(self) -> Shape:
        return (self.output_size,)

    def __call__(self, x: Float32[Array, " inputs"]) -> tuple[Array, Array]:
        if not self.ranges:
            return jnp.eye(self.output_size), x
        parts = jnp.split(x, np.ravel(self.ranges))
        rows = [part.reshape(self.output_size, -1) for part in parts[1::2]]
        return jnp.concatenate(rows, axis=1), jnp.concatenate(parts[::2])


@dataclass(frozen=True)
class TreeView(InputView):
    """The environment's own pytree."""

    spec: CompositeSpec

    @property
    def carry_input_shape(self) -> Shape:
        return self.spec.input_shape

    def __call__(self, x: Float32[Array, " inputs"]) -> PyTree:
        return structure.rebuild_observation(self.spec, x)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Parts:
    """A tuple that JAX cannot stack into an array."""

    node: tuple

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.node, name)

    def __getitem__(self, index: int) -> Any:
        return self.node[operator.index(index)]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.node)

    def __len__(self) -> int:
        return len(self.node)


class StrictTreeView(TreeView):
    """A `TreeView` to try a module on. One that is written for a vector would accept a tuple of scalars."""

    def __call__(self, x: Float32[Array, " inputs"]) -> PyTree:
        node = super().__call__(x)
        return (
            _Parts(tuple(node) if isinstance(node, list) else node)
            if isinstance(node, tuple | list)
            else node
        )


def make_array_view(codec: Codec | None) -> ArrayView | None:
    """Returns the view that hides an action mask that is no input, or None if there is no such mask."""
    return ArrayView(shape) if codec and (shape := codec.get_shape_without_mask()) else None


def make_rows_view(codec: Codec | None, output_size: int) -> RowsView:
    """Returns the view of the arrays whose shape begins with the action mask's, or with `output_size`."""
    arrays = dict(structure.iterate_arrays(codec.observation)) if codec else {}
    mask = arrays.get(codec.get_mask_start()) if codec else None  # type: ignore[arg-type]
    shape = mask.shape if mask and mask.input_size == output_size else (output_size,)
    ranges = ((start, start + x.input_size) for start, x in arrays.items() if x.shape[: len(shape)] == shape)
    return RowsView(output_size, tuple(ranges))


def make_image_view(codec: Codec | None) -> ImageView | None:
    """Returns the view of the largest image in an observation of several parts, or None if there is none."""
    if not codec or len(codec.observation.input_shape) > 1:
        return None
    mask_start = codec.get_mask_start()
    arrays = structure.iterate_arrays(codec.observation)
    views = [
        ImageView(x.shape, start) for start, x in arrays if 2 <= len(x.shape) <= 4 and start != mask_start
    ]
    return max(views, key=lambda view: math.prod(view.shape), default=None)
