"""A snapshot changes exactly when something that its object depends on has changed."""

import dataclasses
import functools
import logging
import sys
import threading
import types

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pydantic
import pytest
from gymnax.wrappers import LogWrapper

from popjax.strategies import CMAES
from popjax.utils.object_snapshot import snapshot_pytree, take_snapshot

GLOBAL_OFFSET = 0.0


@dataclasses.dataclass(slots=True)
class SlottedConfig:
    value: float = 0.0


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


class SelfReferencingDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class ReadOnlyDict(dict):
    def __setitem__(self, key, value):
        raise TypeError("read-only")


class ValidatedConfig(pydantic.BaseModel):
    value: int = 1


@dataclasses.dataclass(frozen=True)
class FrozenKey:
    value: int


class Mode:
    pass


HARD_MODE = Mode()


def make_model():
    captured = [0.0]

    class Model:
        class_value = 0.0

        def __init__(self):
            self.nested = {"items": [types.SimpleNamespace(value=0.0)]}
            self.array, self.device_array = np.zeros(10**5), jnp.zeros(10**5)
            self.slotted, self.options = SlottedConfig(), AttributeDict(value=0.0)
            self.table = pd.DataFrame({"value": [0.0]})
            self.captured_getter = lambda: captured[0]
            self.partial, self.buffer = functools.partial(float, 0), bytearray(1)
            self.cycle, self.lock, self.logger, self.nan = self, threading.Lock(), logging.getLogger(), np.nan

        def compute_total(self):
            attributes = self.nested["items"][0].value + self.slotted.value + self.options.value
            arrays = self.array[777] + float(self.device_array[777]) + self.table.value[0]
            others = self.class_value + self.captured_getter() + self.partial() + GLOBAL_OFFSET
            return attributes + arrays + others + self.buffer[0]

    return Model(), captured


MUTATIONS = {
    "nested_attribute": lambda model, *_: setattr(model.nested["items"][0], "value", 1.0),
    "array_element": lambda model, *_: model.array.__setitem__(777, 1),
    "device_array": lambda model, *_: setattr(model, "device_array", jnp.ones(10**5)),
    "table_cell": lambda model, *_: model.table.iloc.__setitem__((0, 0), 1.0),
    "buffer": lambda model, *_: model.buffer.__setitem__(0, 1),
    "slot": lambda model, *_: setattr(model.slotted, "value", 1.0),
    "dict_subclass": lambda model, *_: model.options.update(value=1.0),
    "partial": lambda model, *_: setattr(model, "partial", functools.partial(float, 1)),
    "class_attribute": lambda model, *_: setattr(type(model), "class_value", 1.0),
    "closure": lambda _, captured, __: captured.__setitem__(0, 1.0),
    "global": lambda _, __, patch: patch.setattr(sys.modules[__name__], "GLOBAL_OFFSET", 1.0),
}


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_snapshot_is_replaced_only_after_mutation(mutation, monkeypatch):
    model, captured = make_model()
    snapshot = take_snapshot(model)
    assert take_snapshot(model) is snapshot
    assert snapshot.value.cycle is snapshot.value is not model

    MUTATIONS[mutation](model, captured, monkeypatch)
    assert take_snapshot(model) is not snapshot
    assert take_snapshot(model).value.compute_total() == 1


def test_large_array_is_shared_and_its_mutation_is_detected(monkeypatch):
    monkeypatch.setattr("popjax.utils.object_graph.MAX_COPIED_ARRAY_BYTES", 8)
    snapshot = take_snapshot(holder := types.SimpleNamespace(array=np.zeros(2)))
    assert snapshot.value.array is holder.array
    holder.array[1] = 1
    assert take_snapshot(holder) is not snapshot


def test_forwarding_wrapper_is_copied():
    wrapper = LogWrapper(gymnax.make("CartPole-v1")[0])
    wrapper_copy = take_snapshot(wrapper).value
    assert wrapper_copy._env is not wrapper._env
    assert wrapper_copy.name == "CartPole-v1"


@pytest.mark.parametrize("transform", [jax.jit, lambda f: lambda x: jax.lax.cond(x == 0, f, f, x)])
def test_cached_trace_is_not_reused_after_closure_changes(transform):
    offsets = [0]
    holder = types.SimpleNamespace(add_offset=transform(lambda x: x + offsets[0]))
    for offsets[0] in 0, 1, 0:
        snapshot = take_snapshot(holder)
        with snapshot.track_side_effects():
            assert snapshot.value.add_offset(jnp.int32(0)) == offsets[0]


def make_linked_list(length):
    return functools.reduce(lambda tail, _: types.SimpleNamespace(tail=tail, value=1), range(length), None)


@pytest.mark.parametrize(
    ("data", "read_value"),
    [
        (SelfReferencingDict(value=1), lambda data: data.value),
        (ReadOnlyDict(value=1), lambda data: data["value"]),
        (ValidatedConfig(), lambda data: data.value),
        (make_linked_list(2000), lambda data: data.tail.value),
        ({FrozenKey(0): 1}, lambda data: data[FrozenKey(0)]),
        (np.ones(1, [("value", object)]), lambda data: data["value"][0]),
        (HARD_MODE, lambda data: data is HARD_MODE),
    ],
    ids=["self_reference", "read_only", "pydantic", "linked_list", "frozen_key", "record_array", "constant"],
)
def test_copy_behaves_like_original(data, read_value):
    holder = take_snapshot(types.SimpleNamespace(data=data, read_value=read_value)).value
    assert holder.read_value(holder.data) == 1


def test_pytree_snapshot_ignores_leaves():
    (_, first), (strategy, second) = (snapshot_pytree(CMAES(8, sigma)) for sigma in (0.1, 0.2))
    assert first is second is not snapshot_pytree(CMAES(10, 0.1))[1]
    assert strategy == CMAES(8, 0.2)
