"""The lane operations of the CPU kernel, which skip the work that no active lane needs."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree, Shaped, UInt32

from popjax.backends import loops
from popjax.types import BoolScalar, LaneMask
from popjax.utils.loops import T, get_row, run_if, set_row
from popjax_envs.lane_ops import LaneOps, RowFunction, RowSet, Table, fusion_barrier


@dataclass(frozen=True)
class SkippingLaneOps(LaneOps):
    """Uses real branches and loops, which the whole batch takes if any active lane needs them."""

    active_mask: UInt32[Array, " lanes"]
    """All bits are set in an active lane, and none in the others."""

    def _is_any_active(self, mask: LaneMask) -> BoolScalar:
        return loops.reduce_lanes(lax.bitwise_or, jnp.where(mask, self.active_mask, 0)) != 0

    def repeat_while(
        self, condition: Callable[[T], Array], body: Callable[[T], T], carry: T, max_iterations: int
    ) -> T:
        def is_needed(carry: T) -> BoolScalar:
            return self._is_any_active(condition(carry))

        return loops.run_bounded_loop(is_needed, body, carry, max_iterations)

    def run_if(self, predicate: LaneMask, body: Callable[[T], T], carry: T) -> T:
        return run_if(self._is_any_active(predicate), body, carry)

    def map_rows(
        self, rows: RowSet, row_function: RowFunction, table: Table, combine: Callable = lax.bitwise_or
    ) -> tuple[Table, PyTree]:
        rows = fusion_barrier(rows)
        row_function = jax.jit(row_function, inline=True)  # Traced once, for its shapes and the loop.

        def visit_row(remaining: Array, carry: tuple[dict[str, Array], PyTree]) -> tuple[Array, PyTree]:
            columns, totals = carry
            index, bit = loops.find_highest_row(remaining)
            mask = rows & bit != 0
            row = {name: get_row(column, index) for name, column in table.items() if name not in columns}
            for name, column in columns.items():  # Reading the row first lets XLA write it back in place.
                row[name] = fusion_barrier(jnp.where(self.active_mask != 0, get_row(column, index), 0))
            changes, results = row_function(row, bit)
            for name, column in columns.items():
                columns[name] = set_row(column, jnp.where(mask, changes[name], row[name]), index)
            return remaining ^ bit, (columns, loops.add_row_results(combine, totals, results, bit, mask))

        carry = loops.init_row_loop(row_function, table, rows.shape)
        used_rows = loops.reduce_lanes(lax.bitwise_or, rows & self.active_mask)
        columns, totals = loops.run_cursor_loop(lambda rows, _: rows != 0, visit_row, used_rows, carry)
        return {**table, **columns}, totals

    def put(self, values: Shaped[Array, "n lanes"], index: Array, value: Array, mask: Array) -> Array:
        # A scatter does not compile inside the kernel.
        def put_lane(lane: Array, values: Array) -> Array:
            start_indices = get_row(index, lane).astype(lane.dtype), lane
            return lax.dynamic_update_slice(values, get_row(value, lane).reshape(1, 1), start_indices)

        return loops.for_each_lane(mask, put_lane, values)

    def prevent_fusion(self, value: T) -> T:
        return jax.tree.map(fusion_barrier, value)
