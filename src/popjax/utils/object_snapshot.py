"""Copies of users' mutable objects, which can be static arguments of `jit`.

JAX caches a trace by the hash of its static arguments, as do gymnax's own jitted methods. A snapshot and
its copy have a new identity exactly when the object's contents have changed.
"""

import contextlib
import copy
import itertools
import threading
from collections.abc import Hashable, Iterator
from typing import Any

import jax

from popjax.utils.object_graph import ObjectGraph, allocate_instance, get_attributes

MAX_CACHE_SIZE = 128

_snapshots: dict[Hashable, tuple["ObjectSnapshot", ObjectGraph]] = {}
"""A least-recently-used cache, by `ObjectGraph.key`."""
_serial_numbers = itertools.count()
_trace_context = jax.make_user_context()
"""Part of the key of every trace that JAX caches, as it does for a user's function in `jit` or `cond`."""
_lock = threading.RLock()


class ObjectSnapshot:
    """Compares by identity. `value` is a deep copy of the object at the time of `take_snapshot`."""

    def __init__(self, source: Any, graph: ObjectGraph) -> None:
        self.value = _copy_graph(source[0], graph)
        self._source = source
        self._trace_key = next(_serial_numbers) if graph.has_user_code else None

    @contextlib.contextmanager
    def track_side_effects(self) -> Iterator[None]:
        """Wraps a trace of `value`, so that a global cache or counter that it updates counts as no change.

        A snapshot that is already outdated is evicted from the cache. Globals and closures are not copied, so
        the trace may see values that the snapshot did not.
        """
        is_current = _find_snapshot(ObjectGraph(self._source)) is self
        if not is_current:
            with _lock:
                for key in [key for key, (snapshot, _) in _snapshots.items() if snapshot is self]:
                    del _snapshots[key]
        with _trace_context(self._trace_key):
            yield
        if is_current:
            _store_snapshot(self, ObjectGraph(self._source))


def take_snapshot(value: Any, context: Any = None) -> ObjectSnapshot:
    """Returns the same snapshot for as long as everything reachable from `value` and `context` is equal."""
    source = value, context
    graph = ObjectGraph(source)
    snapshot = _find_snapshot(graph) or ObjectSnapshot(source, graph)
    _store_snapshot(snapshot, graph)
    return snapshot


def snapshot_pytree(tree: Any) -> tuple[Any, ObjectSnapshot]:
    """Returns `tree` with a copy of its static parts, and their snapshot, which ignores the leaves."""
    snapshot = take_snapshot(jax.tree.map(lambda _: 0, tree))
    return jax.tree.unflatten(jax.tree.structure(snapshot.value), jax.tree.leaves(tree)), snapshot


def _find_snapshot(graph: ObjectGraph) -> ObjectSnapshot | None:
    return entry[0] if (entry := _snapshots.get(graph.key)) else None


def _store_snapshot(snapshot: ObjectSnapshot, graph: ObjectGraph) -> None:
    """The graph is stored too, as it keeps alive the objects whose `id` is part of its key."""
    with _lock:
        _snapshots.pop(graph.key, None)
        _snapshots[graph.key] = snapshot, graph
        if len(_snapshots) > MAX_CACHE_SIZE:
            del _snapshots[next(iter(_snapshots))]


def _copy_graph(value: Any, graph: ObjectGraph) -> Any:
    """Returns a deep copy that shares the graph's opaque objects.

    `copy.deepcopy` alone recurses without end on a wrapper that forwards `__getattr__`. A shallow pass comes
    first, so that every instance is hashable before a dict or a set that holds it is copied.
    """
    memo = {id(shared): shared for shared in graph.opaque_objects}
    memo |= {key: allocate_instance(type(instance)) for key, instance in graph.instances.items()}
    for copy_attribute in lambda attribute: attribute, lambda attribute: copy.deepcopy(attribute, memo):
        for key, instance in graph.instances.items():
            for name, attribute in get_attributes(instance).items():
                if name in getattr(instance, "__dict__", ()):
                    vars(memo[key])[name] = copy_attribute(attribute)
                else:
                    object.__setattr__(memo[key], name, copy_attribute(attribute))
    return copy.deepcopy(value, memo)
