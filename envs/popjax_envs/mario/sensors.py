"""The benchmark's observation: a terrain grid and a sprite grid centered on the player, and three flags."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, UInt32

from popjax_envs.lane_ops import LaneOps, Row, RowSet, broadcast_along_first_axis
from popjax_envs.mario.bitmask import ONE, BitMask, index_to_bit, mask_bits
from popjax_envs.mario.state import MarioState
from popjax_envs.mario.terrain import CellIndex, clamp_column, merge_planes, to_cell

GRID_SIZES = {"small": 3, "medium": 5, "large": 7}
FLAG_COUNT = 3
"""The inputs after the grids are `on_ground`, `may_jump` and a constant 1."""


def get_input_size(grid_size: int) -> int:
    """Returns the length of an observation whose grids have `grid_size` cells per side."""
    return 2 * grid_size**2 + FLAG_COUNT


def get_cell_order(grid_size: int) -> tuple[UInt32[np.ndarray, " cells"], UInt32[np.ndarray, " cells"]]:
    """Returns the row and column of each input of a grid. The benchmark's smallest grid is column-major."""
    rows, columns = np.divmod(np.arange(grid_size**2, dtype=np.uint32), grid_size)
    return (columns, rows) if grid_size == GRID_SIZES["small"] else (rows, columns)


def read_grid_sensors(
    lane_ops: LaneOps, state: MarioState, grid_size: int
) -> Float32[Array, "inputs *lanes"]:
    """Returns the observation, as zeros and ones."""
    player, radius = state.player, grid_size // 2
    left, top = lane_ops.prevent_fusion((to_cell(player.x) - radius, to_cell(player.y) - radius))
    terrain_words = _pack_terrain_grid(lane_ops, state, grid_size, left, top)
    flags = player.on_ground.astype(jnp.uint32) | player.may_jump.astype(jnp.uint32) << 1 | 4
    sprite_words = _pack_sprite_grid(lane_ops, state, grid_size, left, top)
    packed = lane_ops.prevent_fusion(jnp.concatenate([terrain_words, sprite_words, flags[None]]))

    rows, columns = get_cell_order(grid_size)
    cell_indices = rows * grid_size + columns
    word_indices = np.concatenate(
        [columns, grid_size + cell_indices // 32, np.full(FLAG_COUNT, len(packed) - 1)]
    )
    bit_indices = np.concatenate([rows, cell_indices % 32, range(FLAG_COUNT)]).astype(np.uint32)
    words = packed.at[word_indices.astype(np.int32)].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )
    return jnp.where(words & broadcast_along_first_axis(ONE << bit_indices, left) != 0, np.float32(1), 0)


def _pack_terrain_grid(
    lane_ops: LaneOps, state: MarioState, grid_size: int, left: CellIndex, top: CellIndex
) -> UInt32[Array, "size *lanes"]:
    """Returns a word for each grid column, with the top row in bit 0. Cells outside the level are 0."""
    columns = left + broadcast_along_first_axis(np.arange(grid_size, dtype=np.int32), left)
    visible_rows = merge_planes(lane_ops.take(state.terrain.collision, clamp_column(columns)))
    return mask_bits(columns == clamp_column(columns), visible_rows << 15 >> (top + 16).astype(jnp.uint32))


def _pack_sprite_grid(
    lane_ops: LaneOps, state: MarioState, grid_size: int, left: CellIndex, top: CellIndex
) -> UInt32[Array, "words *lanes"]:
    """Returns the grid in row-major order, 32 cells per word."""

    def get_cell_bit(sprite: Row, _: RowSet) -> BitMask:
        column, row = sprite["sensor_column"] - left, sprite["sensor_row"] - top
        in_grid = jnp.maximum(column.astype(jnp.uint32), row.astype(jnp.uint32)) < grid_size
        visible = in_grid & (sprite["sensor_column"] | sprite["sensor_row"] >= 0)
        word_starts = broadcast_along_first_axis(np.arange(0, grid_size**2, 32, dtype=np.int32), row)
        return mask_bits(visible, index_to_bit(row * grid_size + column - word_starts))

    return state.sprites.query_slots(lane_ops, state.sprites.present, get_cell_bit)
