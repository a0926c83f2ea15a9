"""Serializes an environment object for the workers, with the changes that plain pickling would lose."""

import dataclasses
import importlib
import io
import os
import sys
import types
from typing import Any, NamedTuple

import cloudpickle
import gymnasium
import numpy as np
from gymnasium.utils import EzPickle

from popjax.utils.object_graph import OPAQUE_PACKAGES, SCALAR_TYPES, ObjectGraph, get_attributes, get_package

MAX_DATA_DEPTH = 16


class _EnvPickler(cloudpickle.Pickler):
    """`EzPickle` keeps only constructor arguments. This adds every attribute that can be pickled."""

    def __init__(self, file: io.BytesIO, excluded_ids: frozenset[int] = frozenset()) -> None:
        super().__init__(file)
        self._excluded_ids = excluded_ids

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self._excluded_ids:
            return tuple, ()
        if not isinstance(obj, EzPickle) or type(obj).__getstate__ is not EzPickle.__getstate__:
            return super().reducer_override(obj)
        patch = _make_patch(obj, self._excluded_ids | {id(obj)}, {id(obj)})
        return _construct, (type(obj), obj.__getstate__()), patch, None, None, _apply_patch


class _Patch(NamedTuple):
    """The children of an object that can be pickled, and a patch for each of the others."""

    values: dict[Any, Any]
    nested_patches: dict[Any, "_Patch"]


def _get_children(value: Any) -> dict[Any, Any]:
    """Returns the items of a container, or the attributes of an instance that is not opaque."""
    if isinstance(value, dict | list | tuple):
        return value if isinstance(value, dict) else dict(enumerate(value))
    is_opaque = get_package(type(value)) in OPAQUE_PACKAGES
    return {} if is_opaque else getattr(value, "__dict__", {})


def _make_patch(value: Any, excluded_ids: frozenset[int], visited_ids: set[int]) -> _Patch:
    patch = _Patch({}, {})
    for key, child in _get_children(value).items():
        if _can_pickle(child, excluded_ids):
            patch.values[key] = child
        elif id(child) not in visited_ids:
            visited_ids.add(id(child))
            patch.nested_patches[key] = _make_patch(child, excluded_ids, visited_ids)
    return patch


def _apply_patch(target: Any, patch: _Patch) -> None:
    children = _get_children(target)
    children.update(patch.values)
    if isinstance(target, list):
        target[:] = children.values()
    for key in patch.nested_patches.keys() & children.keys():
        _apply_patch(children[key], patch.nested_patches[key])


def _can_pickle(value: Any, excluded_ids: frozenset[int]) -> bool:
    """Native handles, such as a Box2D world, cannot be pickled. The constructor makes those again."""
    try:
        _EnvPickler(io.BytesIO(), excluded_ids).dump(value)
    except Exception:
        return False
    return True


def _construct(cls: type, constructor_state: Any) -> Any:
    """Unlike `EzPickle.__setstate__`, returns the very instance that native callbacks refer to."""
    return cls(*constructor_state["_ezpickle_args"], **constructor_state["_ezpickle_kwargs"])


def _is_plain_data(value: Any, depth: int = 0) -> bool:
    """Returns whether a copy can replace `value`: it holds no code, and nothing compared by identity."""
    if isinstance(value, (*SCALAR_TYPES, np.ndarray)):
        return True
    if isinstance(value, types.SimpleNamespace) or dataclasses.is_dataclass(type(value)):
        value = get_attributes(value)
    if not isinstance(value, dict | list | tuple | set) or depth > MAX_DATA_DEPTH:
        return False
    items = value.items() if isinstance(value, dict) else value
    return all(_is_plain_data(item, depth + 1) for item in items)


def _is_importable(owner: type | str) -> bool:
    """Returns whether a class or a module is pickled by reference, and so without its variables."""
    module_name = owner if isinstance(owner, str) else owner.__module__
    is_local = isinstance(owner, type) and "<locals>" in owner.__qualname__
    return module_name != "__main__" and module_name in sys.modules and not is_local


def pickle_env(env: gymnasium.Env) -> bytes:
    """Returns bytes for `unpickle_env` in this process and its workers. They must never be stored.

    They include the globals and class attributes that `env` reads, because a worker imports their modules
    again and so lacks later assignments.
    """
    variables = {
        key: value
        for key, value in ObjectGraph(env).variables.items()
        if _is_importable(key[0]) and _is_plain_data(value) and _can_pickle(value, frozenset())
    }
    _EnvPickler(file := io.BytesIO()).dump((os.getpid(), variables, env))
    return file.getvalue()


def unpickle_env(pickled_env: bytes) -> gymnasium.Env:
    """Returns a copy of the environment. In a worker, it also assigns the globals that the copy reads."""
    owner_pid, variables, env = cloudpickle.loads(pickled_env)
    if os.getpid() != owner_pid:
        for (owner, name), value in variables.items():
            setattr(importlib.import_module(owner) if isinstance(owner, str) else owner, name, value)
    return env
