"""The operations through which an environment expresses work that depends on the data.

A *lane* is one running episode. Dynamics are written once, for arrays whose trailing axes are the lanes:
no axis for a single episode, and one for a batch. Each back end supplies a `LaneOps` that suits its hardware.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Bool, Int32, PyTree, Shaped, UInt32

T = TypeVar("T")

TABLE_ROW_COUNT = 32
"""A table has one row for each bit of a `RowSet`."""

RowSet = UInt32[Array, "*lanes"]
"""A set of table rows for each lane, as a bit mask."""
Table = Mapping[str, Shaped[Array, "32 *lanes"]]
"""Columns by name, each with `TABLE_ROW_COUNT` values for each lane."""
Row = Mapping[str, Shaped[Array, "*lanes"]]
"""One row of a `Table`."""
RowFunction = Callable[[Row, RowSet], tuple[Row, PyTree]]
"""Maps a row and its bit to the updated columns and a pytree of results. See `LaneOps.map_rows`."""


def broadcast_along_first_axis(values: Any, like: Array) -> Shaped[Array, "n ..."]:
    """Reshapes the vector `values` so that it broadcasts as a new leading axis of `like`."""
    return jnp.asarray(values).reshape(-1, *[1] * like.ndim)


def mask_row_result(result: Array, row_bit: RowSet, is_selected: Bool[Array, "..."]) -> UInt32[Array, "..."]:
    """Returns a row's operand of the reduction in `map_rows`: 0 unless selected, and `row_bit` for True."""
    if result.dtype == bool:
        result, is_selected = row_bit, is_selected & result
    return jnp.where(is_selected, result, np.uint32(0))


@set_xla_metadata(inlineable="false")
@jax.jit
def fusion_barrier(array: Array) -> Array:
    """An identity that XLA cannot fuse across. jax 0.10 removes `optimization_barrier` too early for that."""
    return array


@jax.jit
def _apply_cpu_barrier(array: Array) -> Array:
    return lax.platform_dependent(array, cpu=fusion_barrier, default=lambda array: array)


class LaneOps:
    """Loops, branches and indexing over lanes.

    This class executes all work unconditionally, in straight-line code, which suits a single step, any `vmap`
    and the `xla` back end. The CPU and GPU kernels override its methods to skip the work that no lane needs.
    A loop or branch body may therefore run on any lane, and must not change a lane that does not need it.
    """

    def repeat_while(
        self,
        condition: Callable[[T], Bool[Array, "*lanes"]],
        body: Callable[[T], T],
        carry: T,
        max_iterations: int,
    ) -> T:
        """Applies `body` repeatedly while `condition` holds in any lane.

        Args:
            condition: Returns, for a carry, the lanes that need another iteration.
            body: Maps a carry to the next, with the same structure, shapes and dtypes.
            carry: The initial carry.
            max_iterations: The maximum iteration count. This class unrolls all of them.

        Returns:
            The final carry.
        """
        for _ in range(max_iterations):
            carry = body(carry)
        return carry

    def run_if(self, predicate: Bool[Array, "*lanes"], body: Callable[[T], T], carry: T) -> T:
        """Returns `body(carry)`. A back end may skip `body` if `predicate` is false in every lane."""
        return self.repeat_while(lambda _: predicate, body, carry, max_iterations=1)

    def map_rows(
        self, rows: RowSet, row_function: RowFunction, table: Table, combine: Callable = lax.bitwise_or
    ) -> tuple[Table, PyTree]:
        """Applies `row_function` to the selected rows of `table`, in an unspecified order.

        Args:
            rows: The selected rows of each lane.
            row_function: Receives a row and its bit, and returns the columns that it updates and a pytree of
                uint32 or boolean results. It must be elementwise, as it may receive all rows at once.
            table: The columns, by name.
            combine: Reduces each result over the selected rows, starting from 0. A true boolean counts as
                its row's bit, so by default a boolean result reduces to a `RowSet`.

        Returns:
            The updated table, and the reduced results.
        """
        row_bits = broadcast_along_first_axis(1 << np.arange(TABLE_ROW_COUNT, dtype=np.uint32), rows)
        is_selected = rows & row_bits != 0
        updates, results = row_function(table, row_bits)

        def reduce_rows(result: Array) -> Array:
            result = mask_row_result(result, row_bits, is_selected)
            return lax.reduce(result, np.uint32(0), combine, [result.ndim - is_selected.ndim])

        columns = {name: jnp.where(is_selected, column, table[name]) for name, column in updates.items()}
        return {**table, **columns}, jax.tree.map(reduce_rows, results)

    def take(self, values: Shaped[Array, "n *lanes"], index: Int32[Array, "..."]) -> Array:
        """Returns `values[index]` for each lane, in the shape of `index`.

        Args:
            values: A vector for each lane, or without lane axes, one vector that all lanes share.
            index: Indices whose trailing axes are the lanes. They must be in bounds, which is not checked.
        """
        if lane_shape := values.shape[1:]:
            lane_count = math.prod(lane_shape)
            index = index * lane_count + jnp.arange(lane_count, dtype=jnp.int32).reshape(lane_shape)
        flat_index = self.prevent_fusion(self.prevent_fusion(index.astype(jnp.uint32)).reshape(-1, 1))
        dimensions = lax.GatherDimensionNumbers((), collapsed_slice_dims=(0,), start_index_map=(0,))
        elements = lax.gather(values.ravel(), flat_index, dimensions, (1,), mode="promise_in_bounds")
        return self.prevent_fusion(self.prevent_fusion(elements).reshape(index.shape))

    def put(
        self, values: Shaped[Array, "n *lanes"], index: Array, value: Array, mask: Bool[Array, "*lanes"]
    ) -> Shaped[Array, "n *lanes"]:
        """Returns `values` with `values[index] = value` in the lanes where `mask` is true.

        Args:
            values: A vector for each lane.
            index: One int32 index for each lane.
            value: One new element for each lane.
            mask: The lanes to update.
        """
        index = jnp.where(mask, index, len(values))
        return jnp.put_along_axis(values, index[None], value[None], axis=0, inplace=False, mode="drop")

    def prevent_fusion(self, value: T) -> T:
        """Returns the pytree `value` unchanged, and makes the compiler compute it only once.

        XLA's CPU compiler duplicates a chain of elementwise operations into each of its consumers. For a
        frame of Mario, that increases the compilation time from seconds to minutes.
        """
        return jax.tree.map(_apply_cpu_barrier, value)
