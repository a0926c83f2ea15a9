"""Reductions and data-dependent loops, in the forms that compile well inside a kernel."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, PyTree, UInt32

from popjax.backends.base import ceil_divide
from popjax_envs.lane_ops import TABLE_ROW_COUNT, RowFunction, Table, fusion_barrier, mask_row_result

T = TypeVar("T")

MAX_REDUCTION_SIZE = 32
"""XLA splits a reduction over a longer axis into windows, which are not vectorized."""


def reduce_lanes(combine: Callable, values: UInt32[Array, " lanes"]) -> UInt32[Array, ""]:
    """Reduces `values` with the binary operation `combine`, whose identity must be 0."""
    part_count = ceil_divide(len(values), MAX_REDUCTION_SIZE)
    if padding := -len(values) % part_count:
        values = jnp.pad(values, (0, padding))
    return lax.reduce(functools.reduce(combine, jnp.split(values, part_count)), np.uint32(0), combine, [0])


def for_each_lane(mask: Bool[Array, " lanes"], body: Callable[[Array, T], T], carry: T) -> T:
    """Applies `carry = body(lane_index, carry)` for each lane in `mask`, from the last to the first."""
    # Lane numbers start at 1, so that 0 can mean that no lane is left.
    numbers = fusion_barrier(jnp.where(mask, np.arange(1, len(mask) + 1, dtype=np.uint32), 0))

    def visit_lane(number: Array, carry: T) -> tuple[Array, T]:
        return reduce_lanes(lax.max, jnp.where(numbers < number, numbers, 0)), body(number - 1, carry)

    return run_cursor_loop(lambda number, _: number > 0, visit_lane, reduce_lanes(lax.max, numbers), carry)


def run_bounded_loop(condition: Callable[[T], Array], body: Callable[[T], T], carry: T, max_count: int) -> T:
    """Applies `body` while `condition(carry)` holds, but at most `max_count` times."""

    def should_continue(count: Array, carry: T) -> Array:
        return (count < max_count) & condition(carry)

    return run_cursor_loop(should_continue, lambda i, carry: (i + 1, body(carry)), jnp.int32(0), carry)


def find_highest_row(rows: UInt32[Array, ""]) -> tuple[UInt32[Array, ""], UInt32[Array, ""]]:
    """Returns the index and the bit of the highest row in the bit set `rows`, which must not be empty."""
    index = np.uint32(TABLE_ROW_COUNT - 1) - lax.clz(rows)
    return index, np.uint32(1) << index


def init_row_loop(row_function: RowFunction, table: Table, shape: tuple[int, ...]) -> tuple[Table, PyTree]:
    """Returns the initial carry of a `map_rows` loop: the columns that it changes, and totals of zero."""
    row_types = {name: jax.ShapeDtypeStruct(shape, column.dtype) for name, column in table.items()}
    changed_names, results = jax.eval_shape(row_function, row_types, jax.ShapeDtypeStruct((), np.uint32))
    totals = jax.tree.map(lambda x: jnp.zeros(np.broadcast_shapes(x.shape, shape), np.uint32), results)
    return {name: table[name] for name in changed_names}, totals


def add_row_results(combine: Callable, totals: PyTree, results: PyTree, bit: Array, mask: Array) -> PyTree:
    """Combines `totals` with the `results` of the row `bit`, in the lanes of `mask`."""
    return jax.tree.map(lambda total, x: combine(total, mask_row_result(x, bit, mask)), totals, results)


def run_cursor_loop(condition: Callable[[Array, T], Array], body: Callable, cursor: Array, carry: T) -> T:
    """Applies `cursor, carry = body(cursor, carry)` while `condition(cursor, carry)`, and returns `carry`."""
    _, carry = lax.while_loop(lambda pair: condition(*pair), lambda pair: body(*pair), (cursor, carry))
    return carry
