"""Conversion between named arrays and one flat vector."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

Shapes = Mapping[str, tuple[int, ...]]


def count_elements(shapes: Shapes) -> int:
    """Returns the total size of arrays with these shapes."""
    return sum(map(math.prod, shapes.values()))


def unflatten_arrays(flat: Any, shapes: Shapes) -> dict[str, Any]:
    """Splits the NumPy or JAX vector `flat` into consecutive arrays, in the order of `shapes`."""
    arrays, start = {}, 0
    for name, shape in shapes.items():
        arrays[name] = flat[start : (start := start + math.prod(shape))].reshape(shape)
    return arrays


def flatten_arrays(arrays: Sequence[Array]) -> Float32[Array, " elements"]:
    """Concatenates the flattened `arrays`.

    Each array is written separately, as XLA fuses a concatenation into one loop that it cannot vectorize.
    """
    flat, start = jnp.zeros(sum(array.size for array in arrays), jnp.float32), 0
    for array in arrays:
        flat = lax.dynamic_update_slice(flat, jnp.ravel(array).astype(jnp.float32), (start,))
        start += array.size
    return flat
