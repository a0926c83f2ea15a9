"""The data types of the compiled scalar loops: a random key, and a stack of indices with a fixed capacity."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int32, UInt32

from popjax.utils.loops import get_row, run_for_loop, set_row
from popjax_envs.hashing import GOLDEN_RATIO_32, mix_bits

Index = Int32[Array, ""]
Condition = Bool[Array, ""] | bool


class HashKey(NamedTuple):
    """The 32-bit key of a counter-based random generator, for loops in which `jax.random` is too slow.

    As with a JAX key, either split it or sample from it, and only once.
    """

    bits: UInt32[Array, "..."]

    def fold_in(self, data: ArrayLike) -> "HashKey":
        """Returns a new key that is a hash of this key and the integer `data`."""
        return HashKey(mix_bits(self.bits + (jnp.asarray(data).astype(jnp.uint32) + 1) * GOLDEN_RATIO_32))

    def split(self, key_count: int) -> list["HashKey"]:
        """Returns `key_count` independent keys."""
        return [self.fold_in(index) for index in range(key_count)]

    def sample_int(self, bound: ArrayLike) -> Int32[Array, "..."]:
        """Returns an integer in `[0, bound)`, or 0 if that range is empty."""
        return lax.rem(self.bits, jnp.maximum(bound, 1).astype(jnp.uint32)).astype(jnp.int32)

    def sample_bernoulli(self, probability: float | Array) -> Bool[Array, "..."]:
        """Returns True with `probability`, to a resolution of 2**-24."""
        return (self.bits >> 8).astype(jnp.float32) < probability * 2.0**24


class Stack(NamedTuple):
    """The first `size` entries of `items`. A method with a `condition` changes nothing if it is false."""

    items: Int32[Array, " capacity"]
    size: Int32[Array, ""]

    @classmethod
    def make_empty(cls, capacity: int) -> "Stack":
        """Returns a stack without items."""
        return cls(jnp.zeros(capacity, jnp.int32), jnp.int32(0))

    @classmethod
    def from_mask(cls, mask: Bool[Array, " capacity"]) -> "Stack":
        """Returns the indices at which `mask` is true, with the lowest on top."""

        def push_if_set(iteration: Index, stack: Stack) -> Stack:
            index = len(mask) - 1 - iteration
            return stack.push(index, get_row(mask, index))

        return run_for_loop(len(mask), push_if_set, cls.make_empty(len(mask)))

    def get_item(self, index: Index) -> Index:
        """Returns the item at `index`, counted from the bottom."""
        return get_row(self.items, index)

    def sample_item(self, key: HashKey) -> Index:
        """Returns a uniformly random item."""
        return self.get_item(key.sample_int(self.size))

    def find_index(self, item: Index) -> Index:
        """Returns the index of `item`, or -1 if it is absent."""

        def compare_item(index: Index, match_index: Index) -> Index:
            return jnp.where(self.get_item(index) == item, index, match_index)

        return run_for_loop(self.size, compare_item, jnp.int32(-1))

    def push(self, item: Index, condition: Condition = True) -> "Stack":
        """Adds `item` on top, unless the stack is full."""
        condition &= self.size < len(self.items)
        return Stack(self._set_item(self.size, item, condition), self.size + condition)

    def pop(self, condition: Condition = True) -> tuple["Stack", Index]:
        """Returns the stack without its top item, and that item."""
        return self._replace(size=self.size - condition), self.get_item(self.size - 1)

    def remove(self, index: Index, condition: Condition = True) -> "Stack":
        """Removes the item at `index`, by moving the top item there."""
        remainder, top_item = self.pop(condition)
        return Stack(self._set_item(index, top_item, condition), remainder.size)

    def _set_item(self, index: Index, item: Index, condition: Condition) -> Int32[Array, " capacity"]:
        return set_row(self.items, jnp.where(condition, item, self.get_item(index)), index)
