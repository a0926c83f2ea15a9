"""A level's tile map, packed into two words per column so that one lookup serves every probe of a column.

Each word holds two 16-bit planes, with row r at bit r + 1. Bit 0 represents the empty space above row 0.
Coins are omitted, because they affect neither motion, sensors nor distance.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32, UInt8, UInt32

from popjax_envs.lane_ops import LaneOps, broadcast_along_first_axis
from popjax_envs.mario.bitmask import BitMask, bit_to_index, get_lowest_bit, index_to_bit, make_low_mask
from popjax_envs.mario.level import CELL_SIZE, COLUMN_COUNT, ROW_COUNT, Tile

CellIndex = Int32[Array, "..."]
"""A row or column of the tile map."""
TileMaps = UInt8[np.ndarray, "*levels 15 320"]
PackedColumns = UInt32[np.ndarray, "*levels 320"]

PLANE_BITS = 16
LOW_PLANE_MASK = (1 << PLANE_BITS) - 1
PIT_FLOOR_BIT = np.uint32(1 << ROW_COUNT + 1)
"""The row just below the level, which serves as the floor of a pit."""

BLOCK_TILES = Tile.BRICK, Tile.COIN_BLOCK, Tile.POWER_UP_BLOCK
_SOLID_TILES = Tile.GROUND, Tile.CANNON, Tile.PIPE, Tile.STONE, *BLOCK_TILES


class Terrain(NamedTuple):
    """The current tile map of an episode, as a collision word and a block word for each column."""

    collision: UInt32[Array, "320 *lanes"]
    """Low plane: solid or platform. High plane: solid or buried."""
    blocks: UInt32[Array, "320 *lanes"]
    """Low plane: brick or power-up block. High plane: coin block or power-up block."""


def pack_plane(tiles: TileMaps, *tile_types: Tile) -> PackedColumns:
    """Returns, for each column, the mask of the rows that hold any of `tile_types`."""
    matches = np.uint16(sum(1 << tile for tile in tile_types)) >> tiles & 1
    return np.bitwise_or.reduce(matches << np.arange(1, ROW_COUNT + 1, dtype=np.uint16)[:, None], -2).astype(
        "u4"
    )


def pack_terrain(tiles: TileMaps) -> tuple[PackedColumns, PackedColumns]:
    """Returns the collision and block words of `Terrain`, with the column axis last."""
    standable = pack_plane(tiles, *_SOLID_TILES, Tile.PLATFORM)
    collision = standable | pack_plane(tiles, *_SOLID_TILES, Tile.BURIED) << PLANE_BITS
    bricks, coins, power_ups = (pack_plane(tiles, tile) for tile in BLOCK_TILES)
    return collision, bricks | power_ups | (coins | power_ups) << PLANE_BITS


def intersect_planes(word: BitMask) -> BitMask:
    """Returns the solid rows of a collision word, or the power-up blocks of a block word."""
    return word & (word >> PLANE_BITS)


def merge_planes(word: BitMask) -> BitMask:
    """Returns the rows of a collision word that sensors show, or those of a block word that react to hits."""
    return (word | word >> PLANE_BITS) & LOW_PLANE_MASK


def get_standable_rows(collision_word: BitMask) -> BitMask:
    """Returns the rows that stop a fall."""
    return collision_word & LOW_PLANE_MASK


def clear_rows(word: BitMask, rows: BitMask) -> BitMask:
    """Clears `rows` in both planes of `word`."""
    return word & ~(rows | rows << PLANE_BITS)


def to_cell(position: Float32[Array, "..."]) -> CellIndex:
    """Returns the row or column of `position`. It truncates toward zero, so cell 0 is twice as wide."""
    return (position * (1 / CELL_SIZE)).astype(jnp.int32)


def to_pixels(cell: CellIndex) -> Float32[Array, "..."]:
    """Returns the top edge of a row, or the left edge of a column."""
    return (cell * CELL_SIZE).astype(jnp.float32)


def row_to_bit(row: CellIndex) -> BitMask:
    """Returns the bit of `row` in a plane. Rows below the level repeat the last row."""
    return index_to_bit(jnp.clip(row + 1, 0, ROW_COUNT))


def bit_to_row(bit: BitMask) -> CellIndex:
    """Returns the row of the only set bit of a plane."""
    return bit_to_index(bit) - 1


def get_rows_through(row: CellIndex) -> BitMask:
    """Returns the mask of `row` and all rows above it."""
    return make_low_mask(row + 2)


def find_floor_row(collision_word: BitMask, row: CellIndex) -> CellIndex:
    """Returns the first standable row below `row`, or the row below the level over a pit."""
    floors = get_standable_rows(collision_word) & ~get_rows_through(row) | PIT_FLOOR_BIT
    return bit_to_row(get_lowest_bit(floors))


def clamp_column(column: CellIndex) -> CellIndex:
    """Maps a column outside the level to the nearest one inside it."""
    return jnp.clip(column, 0, COLUMN_COUNT - 1)


class Neighborhood(NamedTuple):
    """The collision words of the three columns around a body, which are all it can probe in one frame."""

    center_column: CellIndex
    words: UInt32[Array, "3 ..."]

    def get_word(self, column: CellIndex) -> BitMask:
        """Returns the collision word of `column`, which must be within 1 of `center_column`."""
        left, center, right = self.words[0], self.words[1], self.words[2]
        return jnp.where(
            column < self.center_column, left, jnp.where(column > self.center_column, right, center)
        )


def load_neighborhood(lane_ops: LaneOps, terrain: Terrain, x: Float32[Array, "..."]) -> Neighborhood:
    """Returns the neighborhood of a body at `x`."""
    center_column = lane_ops.prevent_fusion(to_cell(x))
    columns = center_column + broadcast_along_first_axis(np.array([-1, 0, 1], np.int32), center_column)
    return Neighborhood(center_column, lane_ops.take(terrain.collision, clamp_column(columns)))
