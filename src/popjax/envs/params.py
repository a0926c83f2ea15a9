"""Reads and replaces the fields of an environment's params by name.

A name is a dotted path through dataclasses, named tuples and mappings, such as `sys.opt.gravity`, or a unique
suffix of one. Indices may follow it, as in `gravity[2]`.
"""

import dataclasses
import functools
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from popjax.types import EnvParams
from popjax.utils.names import MAX_LISTED_NAMES, suggest_name
from popjax.utils.setting_types import flatten_table

KIND_NAMES = {"b": "true or false", "i": "an integer", "f": "a number"}


@functools.singledispatch
def derive_params(params: EnvParams, changed: frozenset[str]) -> EnvParams:
    """Recomputes the fields that follow from others. An adapter registers this for its type of params.

    Args:
        params: The params after a change. Their leaves may be tracers.
        changed: The full names of the fields that were set, which must keep their values.
    """
    return params


@functools.singledispatch
def refresh_params(params: EnvParams) -> EnvParams:
    """Like `derive_params`, for params that the user built: updates derived fields left at defaults."""
    return params


@functools.singledispatch
def check_params(params: EnvParams) -> None:
    """Raises ValueError if a concrete field is out of bounds. An adapter registers this for its params."""


def replace_params(params: EnvParams, **changes: Any) -> EnvParams:
    """Returns a copy of a dataclass, a named tuple or a mapping with these fields replaced."""
    if dataclasses.is_dataclass(params):
        return dataclasses.replace(params, **changes)  # type: ignore[type-var]
    if isinstance(params, Mapping):
        return type(params)({**params, **changes})  # type: ignore[call-arg]
    return (getattr(params, "replace", None) or params._replace)(**changes)


def _get_children(node: Any) -> Mapping[str, Any] | None:
    """Returns the fields of `node`, or None if it is a value."""
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node) if field.init}
    if isinstance(node, Mapping):
        return {name: child for name, child in node.items() if isinstance(name, str)}
    if hasattr(node, "_asdict"):
        return node._asdict()
    return vars(node) if hasattr(node, "replace") and hasattr(node, "__dict__") else None


def _list_names(node: Any) -> list[str]:
    names = []
    for name, child in (_get_children(node) or {}).items():
        names += [name] if _get_children(child) is None else [f"{name}.{rest}" for rest in _list_names(child)]
    return names


class ParamsField(NamedTuple):
    """A field of the params, or a part of an array field.

    Attributes:
        name: The full dotted path.
        indices: The indices into the field's leading axes.
        kind: The NumPy kind of its elements: "b", "i" or "f". It is "" for a field that is not numeric.
        shape: The shape of the selected part.
    """

    name: str
    indices: tuple[int, ...]
    kind: str
    shape: tuple[int, ...]

    def convert(self, value: Any, subject: str) -> Any:
        """Returns `value` as an array, or raises a ValueError about `subject` if it does not fit."""
        expected = KIND_NAMES[self.kind] + (f", or a list of shape {list(self.shape)}" if self.shape else "")
        message = f"{subject} = {value!r:.60}: expected {expected}"
        array = value if isinstance(value, jax.core.Tracer) else _to_numeric_array(value)
        if array is None or (array.dtype == bool and self.kind != "b"):
            raise ValueError(message)
        if array.shape not in ((), self.shape):
            raise ValueError(f"{message}, not shape {list(array.shape)}")
        if isinstance(array, np.ndarray):
            is_integer = (array == array.round()) & (abs(array) < 2**31) if array.dtype != bool else True
            is_valid = {"b": np.isin(array, (0, 1)), "i": is_integer, "f": ~np.isnan(array)}[self.kind]
            if not np.all(is_valid):
                raise ValueError(message)
        return array.astype({"b": bool, "i": int, "f": float}[self.kind])

    def set_value(self, params: EnvParams, value: Any) -> EnvParams:
        """Returns `params` with `value` in this field, which keeps its Python type and its dtype."""
        return _replace_path(params, self.name.split("."), functools.partial(self._merge_value, value))

    def _merge_value(self, value: Any, old: Any) -> Any:
        if not self.kind:
            return value
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((value, old)))
        is_literal = type(old) in (bool, int, float, list, tuple)
        if is_traced or isinstance(old, jax.Array):
            dtype = value.dtype if is_literal or self.kind != _get_kind(old.dtype) else old.dtype
            array = jnp.asarray(old, jax.dtypes.canonicalize_dtype(dtype)).at[self.indices].set(value)
        else:
            array = np.array(old, value.dtype if is_literal else None)  # type: ignore[assignment]
            array[self.indices] = value
        if isinstance(old, list | tuple):
            return type(old)(array if is_traced else array.tolist())
        return array.item() if is_literal and not is_traced else array


def _replace_path(node: Any, path: list[str], update: Any) -> Any:
    if not path:
        return update(node)
    child = (_get_children(node) or {})[path[0]]
    return replace_params(node, **{path[0]: _replace_path(child, path[1:], update)})


def _get_kind(dtype: Any) -> str:
    kinds = {"b": jnp.bool_, "i": jnp.integer, "f": jnp.floating}
    return next((kind for kind, base_type in kinds.items() if jnp.issubdtype(dtype, base_type)), "")


def _to_numeric_array(value: Any) -> Any:
    """Returns None unless `value` is a number, or an array or a regular nested list of numbers."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        return None
    return array if _get_kind(array.dtype) else None


def _resolve_name(setting: str, name: str, names: list[str], other_names: Collection[str]) -> str:
    matches = [name] if name in names else [known for known in names if known.endswith(f".{name}")]
    if len(matches) > 1:
        raise ValueError(f"{setting}: {name!r} is ambiguous; choose from {', '.join(matches)}")
    if matches:
        return matches[0]
    if not (valid_names := [*other_names, *names]):
        raise ValueError(f"{setting}: unknown name {name!r}; this environment's params have no fields")
    members = [known for known in names if f".{name}." in f".{known}"]
    remedy = suggest_name(name, members or valid_names)
    if remedy.endswith("?") and len(valid_names) <= MAX_LISTED_NAMES:
        remedy += f" The names are {', '.join(valid_names)}"
    raise ValueError(f"{setting}: unknown name {name!r}; {remedy}")


def find_field(
    params: EnvParams, setting: str, name: str, value: Any, other_names: Collection[str] = ()
) -> ParamsField:
    """Returns the field that `name` selects.

    Args:
        params: The params.
        setting: The setting that an error names.
        name: A dotted path or a unique suffix of one, with optional indices.
        value: The intended value. With a float, a Python int that is not annotated as one counts as a float.
        other_names: Further valid names, for an error to list.

    Raises:
        ValueError: If no field or several match, or an index is out of range.
    """
    path, index_text = re.fullmatch(r"(.*?)((?:\[-?\d+\])*)", name.strip(), re.DOTALL).groups()  # type: ignore[union-attr]
    path = _resolve_name(setting, path, _list_names(params), other_names)
    parent = node = params
    for part in path.split("."):
        parent, node = node, (_get_children(node) or {})[part]
    array = node if isinstance(node, jax.Array) else _to_numeric_array(node)
    kind, shape = ("", ()) if array is None else (_get_kind(array.dtype), array.shape)
    if kind == "i" and type(node) in (int, list, tuple):
        annotations = (vars(cls).get("__annotations__", {}).get(part) for cls in type(parent).__mro__)
        annotation = str(next(filter(None, annotations), ""))
        has_floats = any(isinstance(leaf, float) for leaf in jax.tree.leaves(value))
        if "float" in annotation.lower() or (has_floats and "int" not in annotation.lower()):
            kind = "f"
    indices = tuple(map(int, re.findall(r"-?\d+", index_text)))
    if len(indices) > len(shape) or any(not -n <= i < n for i, n in zip(indices, shape, strict=False)):
        raise ValueError(f"{setting}: the index in {name!r} is out of range for shape {list(shape)}")
    if not kind and node is not None and not (isinstance(node, str) and isinstance(value, str)):
        raise ValueError(f"{setting}: {name} = {value!r:.60}: the field holds a {type(node).__name__}")
    return ParamsField(path, indices, kind, shape[len(indices) :])


def set_params(params: EnvParams, options: Mapping[str, Any], other_names: Collection[str] = ()) -> EnvParams:
    """Returns `params` with the fields that `options` names replaced, and the derived fields updated.

    Args:
        params: The params.
        options: The new values by name. One number sets all elements of an array.
        other_names: Further valid names, for an error to list.

    Raises:
        ValueError: If a name is unknown, or a value has the wrong type or shape or is out of bounds.
    """
    changed = set()
    for name, value in flatten_table(options).items():
        field = find_field(params, "env_options", name, value, other_names)
        converted = field.convert(value, f"env_options: {name}") if field.kind else value
        params = field.set_value(params, converted)
        changed.add(field.name)
    if not changed:
        return params
    check_params(params)
    return derive_params(params, frozenset(changed))
