"""Indexing and control flow for scalar loops, in the forms that XLA compiles best on a CPU.

Indices must not be negative, which saves the operations that would wrap them.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32, PyTree

T = TypeVar("T")


def get_row(array: Array, index: Int32[Array, ""], axis: int = 0) -> Array:
    """Returns the slice of `array` at `index` along `axis`, without that axis."""
    return lax.dynamic_index_in_dim(array, index, axis, keepdims=False, allow_negative_indices=False)


def set_row(array: Array, row: Array, index: Int32[Array, ""], axis: int = 0) -> Array:
    """Returns `array` with `row` at `index` along `axis`."""
    return lax.dynamic_update_index_in_dim(array, row, index, axis, allow_negative_indices=False)


def get_element(table: Array, row_index: Int32[Array, ""], column_index: Int32[Array, ""]) -> Array:
    """Returns `table[row_index, column_index]`."""
    return lax.dynamic_slice(table, (row_index, column_index), (1, 1), allow_negative_indices=False)[0, 0]


class _BranchState(NamedTuple):
    is_pending: Bool[Array, ""]
    carry: PyTree


def run_if(predicate: Bool[Array, ""], body: Callable[[T], T], carry: T) -> T:
    """Returns `body(carry)` if `predicate` is true, and otherwise `carry`.

    The branch is a loop of at most one iteration, which updates arrays in place where `lax.cond` copies them.
    """

    def run_body(state: _BranchState) -> _BranchState:
        return _BranchState(jnp.bool_(False), body(state.carry))

    return lax.while_loop(lambda state: state.is_pending, run_body, _BranchState(predicate, carry)).carry


def run_for_loop(iteration_count: int | Array, body: Callable[[Int32[Array, ""], T], T], carry: T) -> T:
    """Applies `body(index, carry)` for each int32 `index` from 0 to `iteration_count - 1`."""
    return lax.fori_loop(jnp.int32(0), iteration_count, body, carry)
