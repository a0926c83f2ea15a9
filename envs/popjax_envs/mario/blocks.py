"""The effects of hitting a block, by the player from below or by a shell from the side."""

from typing import NamedTuple

import jax.numpy as jnp

from popjax_envs.lane_ops import LaneOps, Row, RowSet
from popjax_envs.mario.bitmask import BitMask, get_lowest_bit, has_any_bit, mask_bits
from popjax_envs.mario.collision import HALF_WIDTH, Flag
from popjax_envs.mario.level import CELL_SIZE, Kind
from popjax_envs.mario.player import SMALL
from popjax_envs.mario.sprite_motion import BOUNCE_YA, KNOCKBACK_YA
from popjax_envs.mario.sprites import WALKERS, SpawnOrder, SpawnRequest, Sprites
from popjax_envs.mario.state import MarioState
from popjax_envs.mario.terrain import (
    PLANE_BITS,
    CellIndex,
    Terrain,
    bit_to_row,
    clamp_column,
    clear_rows,
    intersect_planes,
    merge_planes,
    to_cell,
    to_pixels,
)

PIRANHA_HALF_WIDTH = 2


class _HitCarry(NamedTuple):
    state: MarioState
    pending_rows: BitMask


def filter_block_rows(lane_ops: LaneOps, terrain: Terrain, column: CellIndex, rows: BitMask) -> BitMask:
    """Returns those of `rows` in `column` that react to a hit."""
    return rows & merge_planes(lane_ops.take(terrain.blocks, clamp_column(column)))


def hit_blocks(
    lane_ops: LaneOps, state: MarioState, column: CellIndex, rows: BitMask, by_shell: bool, order: SpawnOrder
) -> MarioState:
    """Hits the blocks in `rows` of `column`, from the top down. A shell can reach two at once."""
    column = lane_ops.prevent_fusion(clamp_column(column))
    can_break = by_shell | (state.player.mode != SMALL)

    def hit_next_block(carry: _HitCarry) -> _HitCarry:
        row_bit = lane_ops.prevent_fusion(get_lowest_bit(carry.pending_rows))
        state = _hit_block(lane_ops, carry.state, column, row_bit, can_break, order)
        return _HitCarry(state, carry.pending_rows ^ row_bit)

    carry = _HitCarry(state, filter_block_rows(lane_ops, state.terrain, column, rows))
    max_hits = 2 if by_shell else 1
    return lane_ops.repeat_while(lambda carry: carry.pending_rows != 0, hit_next_block, carry, max_hits).state


def _hit_block(
    lane_ops: LaneOps, state: MarioState, column: CellIndex, row: BitMask, can_break: Flag, order: SpawnOrder
) -> MarioState:
    terrain = state.terrain
    collision, blocks = (lane_ops.take(words, column) for words in terrain)
    is_hit, has_contents = row != 0, has_any_bit(blocks >> PLANE_BITS, row)
    terrain = Terrain(
        lane_ops.put(
            terrain.collision, column, clear_rows(collision, row), is_hit & can_break & ~has_contents
        ),
        lane_ops.put(terrain.blocks, column, clear_rows(blocks, row), is_hit & (can_break | has_contents)),
    )

    # The update that an item gets on spawning has raised it one pixel from the center of its block.
    x, y = to_pixels(column) + 8, to_pixels(bit_to_row(row)) + 7
    kind = jnp.where(state.player.mode == SMALL, int(Kind.MUSHROOM), int(Kind.FIRE_FLOWER))
    request = SpawnRequest(kind, order, {"x": x, "y": y, "ya": 0.0, "heading": 1.0, "timer": 1})
    sprites, item = state.sprites.spawn_one(
        lane_ops, state.frame, has_any_bit(intersect_planes(blocks), row), request
    )
    state = state.replace(terrain=terrain, sprites=sprites.replace(emerging=sprites.emerging | item))
    return state.replace(sprites=_bump_sprites(lane_ops, state, column, bit_to_row(row) - 1, is_hit))


def _bump_sprites(
    lane_ops: LaneOps, state: MarioState, column: CellIndex, row: CellIndex, is_hit: Flag
) -> Sprites:
    """Kills the enemies in the cell above a block, and launches the shells and mushrooms in it."""
    sprites, heading = state.sprites, -state.player.facing
    enemies = sprites.get_slots(*WALKERS, Kind.PIRANHA) & ~sprites.dead
    launchable = sprites.get_slots(Kind.SHELL, Kind.MUSHROOM)

    def is_in_cell(sprite: Row, slot: RowSet) -> Flag:
        x = sprite["x"]
        half_width = jnp.where(sprites.has_kind(slot, Kind.PIRANHA), float(PIRANHA_HALF_WIDTH), HALF_WIDTH)
        overlaps = (x + half_width > to_pixels(column)) & (x - half_width < to_pixels(column) + CELL_SIZE)
        return overlaps & (to_cell(sprite["y"] - 1) == row)

    eligible = mask_bits(is_hit, (enemies | launchable) & ~sprites.just_spawned)
    bumped = sprites.query_slots(lane_ops, eligible, is_in_cell)
    sprites = sprites.knock_out(
        lane_ops, bumped & enemies, lambda *_: {"xa": 2 * heading, "ya": KNOCKBACK_YA}
    )
    sprites = sprites.set_fields(lane_ops, bumped & launchable, ya=BOUNCE_YA, heading=heading)
    return sprites.replace(kicked=sprites.kicked | bumped & sprites.get_slots(Kind.SHELL))
