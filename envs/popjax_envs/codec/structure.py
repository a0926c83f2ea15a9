"""Rebuilds a structured observation from its encoding, without the environment that produced it."""

import collections
import dataclasses
import functools
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, PyTree

from popjax_envs.codec.specs import ArraySpec, CategoricalSpec, CompositeSpec, Spec, TextSpec


def rebuild_observation(spec: Spec, inputs: Float32[Array, " inputs"]) -> PyTree:
    """Inverts `spec.encode`. Integers are exact up to 2**24, and a `Text` becomes its character indices."""
    if isinstance(spec, CompositeSpec):
        parts = [rebuild_observation(child, inputs[rows]) for child, rows in spec.iterate_children()]
        return _make_node(spec, parts)
    if isinstance(spec, TextSpec):
        return rebuild_observation(spec.positions, inputs)
    assert isinstance(spec, ArraySpec | CategoricalSpec)
    dtype = jax.dtypes.canonicalize_dtype(spec.dtype)
    if isinstance(spec, CategoricalSpec):
        one_hots = jnp.split(inputs, np.cumsum(spec.counts)[:-1])
        inputs = jnp.stack([one_hot.argmax() for one_hot in one_hots]) + np.array(spec.starts)
    elif spec.divisor != 1:
        inputs = jnp.round(inputs * spec.divisor)
    return inputs.astype(dtype).reshape(spec.shape)


def find_float_inputs(spec: Spec) -> Bool[np.ndarray, " inputs"]:
    """Returns whether each input encodes an element of a floating-point array."""
    if isinstance(spec, CompositeSpec):
        return np.concatenate([np.empty(0, bool), *map(find_float_inputs, spec.children)])
    return np.full(spec.input_size, isinstance(spec, ArraySpec) and jnp.issubdtype(spec.dtype, jnp.floating))


def iterate_arrays(spec: Spec, start: int = 0) -> Iterator[tuple[int, ArraySpec]]:
    """Yields each array of an observation, with the index of its first input."""
    if isinstance(spec, ArraySpec):
        yield start, spec
    elif isinstance(spec, CompositeSpec):
        for child, rows in spec.iterate_children():
            yield from iterate_arrays(child, start + rows.start)


def get_class_path(node: PyTree) -> str:
    """Returns the value of `CompositeSpec.container` for a pytree node."""
    return f"{type(node).__module__}:{type(node).__qualname__}"


def _make_node(spec: CompositeSpec, parts: list[PyTree]) -> PyTree:
    if spec.treedef is not None:
        return spec.treedef.unflatten(parts)
    if spec.keys is None:
        return tuple(parts)
    cls, fields = _find_imported_class(spec.container), dict(zip(spec.keys, parts, strict=True))
    if cls in (tuple, list):
        return cls(parts)
    if _list_fields(cls) == fields.keys():
        return cls(**fields)
    if not spec.container or spec.container.endswith(("dict", "Dict")):
        return fields
    return _make_named_tuple(spec.keys)(*parts)


def _find_imported_class(path: str) -> Any:
    """Returns None unless the class exists already. A policy file must not cause an import."""
    module_name, _, qualified_name = path.partition(":")
    value: Any = sys.modules.get(module_name)
    for name in qualified_name.split("."):
        value = getattr(value, "__dict__", {}).get(name)
    return value if isinstance(value, type) else None


def _list_fields(cls: Any) -> set[str] | None:
    if dataclasses.is_dataclass(cls):
        return {field.name for field in dataclasses.fields(cls)}
    return set(cls._fields) if hasattr(cls, "_fields") and issubclass(cls, tuple) else None


@functools.cache
def _make_named_tuple(keys: tuple[Any, ...]) -> type:
    return collections.namedtuple("Observation", map(str, keys), rename=True)
