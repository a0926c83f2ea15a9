"""The lane operations of a thread, which runs a single episode and so can branch."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32, PyTree, Shaped

from popjax.backends import loops
from popjax.utils.loops import get_row, set_row
from popjax_envs.lane_ops import LaneOps, RowFunction, RowSet, Table

T = TypeVar("T")


class ScalarLaneOps(LaneOps):
    """Runs only the work that this episode needs."""

    def repeat_while(
        self, condition: Callable[[T], Array], body: Callable[[T], T], carry: T, max_iterations: int
    ) -> T:
        if max_iterations == 1:
            return self.run_if(condition(carry), body, carry)
        return loops.run_bounded_loop(condition, body, carry, max_iterations)

    def run_if(self, predicate: Bool[Array, ""], body: Callable[[T], T], carry: T) -> T:
        return lax.cond(predicate, body, lambda carry: carry, carry)

    def map_rows(
        self, rows: RowSet, row_function: RowFunction, table: Table, combine: Callable = lax.bitwise_or
    ) -> tuple[Table, PyTree]:
        row_function = jax.jit(row_function, inline=True)  # Traced once, for its shapes and the loop.

        def visit_row(remaining: Array, carry: tuple[Table, PyTree]) -> tuple[Array, tuple[Table, PyTree]]:
            columns, totals = carry
            index, bit = loops.find_highest_row(remaining)
            row = {name: get_row(column, index) for name, column in {**table, **columns}.items()}
            changes, results = row_function(row, bit)
            columns = {
                name: set_row(x, jnp.asarray(changes[name], x.dtype), index) for name, x in columns.items()
            }
            totals = loops.add_row_results(combine, totals, results, bit, jnp.bool_(True))
            return remaining ^ bit, (columns, totals)

        carry = loops.init_row_loop(row_function, table, shape=())
        columns, totals = loops.run_cursor_loop(lambda rows, _: rows != 0, visit_row, rows, carry)
        return {**table, **columns}, totals

    def take(self, values: Shaped[Array, " n"], index: Int32[Array, "..."]) -> Array:
        return values.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def put(self, values: Shaped[Array, " n"], index: Array, value: Array, mask: Array) -> Array:
        return self.run_if(mask, lambda values: set_row(values, value, index), values)

    def prevent_fusion(self, value: T) -> T:
        return value
