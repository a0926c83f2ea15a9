"""Spawning and despawning that depend on the camera: spawn points, cannons and culling."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32, UInt32

from popjax_envs.lane_ops import LaneOps, Row, RowSet, broadcast_along_first_axis
from popjax_envs.mario.bitmask import BitMask, count_bits, index_to_bit, make_low_mask, mask_bits
from popjax_envs.mario.collision import Flag, Pixels
from popjax_envs.mario.level import CELL_SIZE, COLUMN_COUNT, Kind
from popjax_envs.mario.sprite_motion import init_piranha
from popjax_envs.mario.sprites import WALKERS, SpawnRequest, SpriteFields, Sprites, get_sensor_fields
from popjax_envs.mario.state import MAX_SPAWN_POINTS, LevelBank, MarioState
from popjax_envs.mario.terrain import CellIndex, clamp_column, to_cell, to_pixels

VIEW_WIDTH, VIEW_HEIGHT = 320, 240
CULL_MARGIN = 64
"""A sprite despawns when it is more than this many pixels outside the view."""
CANNON_PERIOD = 100

ColumnRange = tuple[CellIndex, CellIndex]
"""The first and last columns, inclusive."""


def cull_sprites(lane_ops: LaneOps, state: MarioState, is_tick: Flag) -> MarioState:
    """Marks the sprites that are out of range as despawning, and on a tick records each one's sensor cell."""
    camera_left = lane_ops.prevent_fusion(_get_camera_left(state))

    def cull_sprite(sprite: Row, _: RowSet) -> tuple[Row, Flag]:
        x, y = sprite["x"] - camera_left, sprite["y"]
        fields = get_sensor_fields(sprite["x"], y)
        max_x, max_y = VIEW_WIDTH + CULL_MARGIN, VIEW_HEIGHT + CULL_MARGIN
        out_of_range = (x < -CULL_MARGIN) | (x > max_x) | (y < -CULL_MARGIN) | (y > max_y)
        return {name: jnp.where(is_tick, value, sprite[name]) for name, value in fields.items()}, out_of_range

    sprites, culled = state.sprites.map_slots(lane_ops, state.sprites.present, cull_sprite)
    return state.replace(sprites=sprites.replace(despawning=culled))


def advance_tick(lane_ops: LaneOps, state: MarioState, levels: LevelBank, is_tick: Flag) -> MarioState:
    """Where `is_tick`, counts a tick, spawns the enemies that came into view and fires cannons."""
    left = _get_camera_left(state)
    visible_columns = clamp_column(to_cell(left) - 1), clamp_column(to_cell(left + VIEW_WIDTH) + 1)
    visible_columns = lane_ops.prevent_fusion(visible_columns)
    state = state.replace(tick_count=state.tick_count + is_tick.astype(jnp.int32))
    state = _spawn_enemies(lane_ops, state, levels, visible_columns, is_tick)
    return _fire_cannons(lane_ops, state, levels, visible_columns, is_tick)


def release_spawn_points(lane_ops: LaneOps, state: MarioState) -> MarioState:
    """Lets the enemies that despawn alive spawn again."""
    sprites = state.sprites
    alive = sprites.despawning & sprites.get_slots(*WALKERS, Kind.PIRANHA) & ~sprites.dead
    spawned_mask = lane_ops.run_if(
        alive != 0, lambda mask: mask & ~_get_origin_mask(lane_ops, sprites, alive), state.spawned_mask
    )
    return state.replace(spawned_mask=spawned_mask)


def _get_camera_left(state: MarioState) -> Pixels:
    return jnp.clip(state.player.x - VIEW_WIDTH / 2, 0, COLUMN_COUNT * CELL_SIZE - VIEW_WIDTH)


def _get_heading_to_player(column: CellIndex, player_x: Pixels) -> Pixels:
    """Returns -1 or 1, or 0 if the player is within one cell of the center of `column`."""
    x = to_pixels(column) + CELL_SIZE / 2
    return jnp.where(x > player_x + CELL_SIZE, -1.0, jnp.where(x < player_x - CELL_SIZE, 1.0, np.float32(0)))


def _get_origin_mask(lane_ops: LaneOps, sprites: Sprites, enemies: RowSet) -> UInt32[Array, "8 *lanes"]:
    """Returns the spawn points of `enemies`, in the layout of `MarioState.spawned_mask`."""

    def get_origin_bit(enemy: Row, _: RowSet) -> BitMask:
        word_starts = np.arange(0, MAX_SPAWN_POINTS, 32, dtype=np.int32)
        return index_to_bit(enemy["origin"] - broadcast_along_first_axis(word_starts, enemy["origin"]))

    return sprites.query_slots(lane_ops, enemies, get_origin_bit)


def _read_spawned_bits(lane_ops: LaneOps, state: MarioState, start: Int32[Array, "*lanes"]) -> BitMask:
    """Returns the 32 bits of `state.spawned_mask` that begin at spawn point `start`."""
    word_indices = (start >> 5) + broadcast_along_first_axis(np.array([0, 1], np.int32), start)
    low, high = lane_ops.take(state.spawned_mask, jnp.minimum(word_indices, len(state.spawned_mask) - 1))
    offset = (start & 31).astype(jnp.uint32)
    return low >> offset | high << (32 - offset)


def _spawn_enemies(
    lane_ops: LaneOps, state: MarioState, levels: LevelBank, visible_columns: ColumnRange, is_tick: Flag
) -> MarioState:
    def get_spawn_offset(column: CellIndex, previous: Int32[Array, "*lanes"]) -> Int32[Array, "*lanes"]:
        offset = lane_ops.take(levels.spawn_offsets.ravel(), state.level_index * (COLUMN_COUNT + 1) + column)
        return jnp.where(is_tick, offset, previous)

    first_column, last_column = visible_columns
    stop_column = last_column + 1
    old_start, old_stop = state.visible_spawn_range
    start, stop = get_spawn_offset(first_column, old_start), get_spawn_offset(stop_column, old_stop)
    scrolled_right = stop > old_stop
    new_start = lane_ops.prevent_fusion(jnp.where(scrolled_right, jnp.maximum(start, old_stop), start))
    new_stop = jnp.where(scrolled_right, stop, jnp.minimum(stop, old_start))
    new_count = lane_ops.prevent_fusion(new_stop - new_start)

    def make_enemy_request(offset: Int32[Array, "..."]) -> SpawnRequest:
        origin = jnp.minimum(new_start + offset, MAX_SPAWN_POINTS - 1)
        word = lane_ops.take(levels.spawn_points.ravel(), state.level_index * MAX_SPAWN_POINTS + origin)
        column, row, kind = word >> 8, word >> 4 & 15, word & 7
        heading = _get_heading_to_player(column, state.player.x)
        walker: SpriteFields = {"x": to_pixels(column) + 8, "y": to_pixels(row) + 15, "ya": 0.0}
        piranha = init_piranha(column, row)
        is_piranha = kind == int(Kind.PIRANHA)
        fields = piranha | {name: jnp.where(is_piranha, piranha[name], walker[name]) for name in walker}
        fields |= {"heading": jnp.where(heading == 0, 1, heading), "timer": 0, "origin": origin}
        return SpawnRequest(kind, 2 * (word >> 4), fields, winged=(word & 8 != 0) & ~is_piranha)

    def spawn_new_enemies(state: MarioState) -> MarioState:
        in_view = make_low_mask(new_count)
        pending = lane_ops.prevent_fusion(in_view & ~_read_spawned_bits(lane_ops, state, new_start))
        sprites = state.sprites.record_overflows(jnp.maximum(new_count, 0) - count_bits(in_view))
        sprites = sprites.spawn_many(lane_ops, state.frame, pending, make_enemy_request)
        spawned_mask = state.spawned_mask | _get_origin_mask(lane_ops, sprites, sprites.just_spawned)
        return state.replace(sprites=sprites, spawned_mask=spawned_mask)

    return lane_ops.run_if(new_count > 0, spawn_new_enemies, state).replace(visible_spawn_range=(start, stop))


def _fire_cannons(
    lane_ops: LaneOps, state: MarioState, levels: LevelBank, visible_columns: ColumnRange, is_tick: Flag
) -> MarioState:
    first_column, last_column = visible_columns
    # Column c fires when `tick_count - 2 * c` is a multiple of the period, so at most one in view fires.
    column = first_column + ((state.tick_count >> 1) - first_column) % (CANNON_PERIOD // 2)
    column = lane_ops.prevent_fusion(column)
    heading = _get_heading_to_player(column, state.player.x)
    fires = is_tick & (state.tick_count & 1 == 0) & (column <= last_column) & (heading != 0)
    cannon_rows = lane_ops.take(
        levels.cannons.ravel(), state.level_index * COLUMN_COUNT + clamp_column(column)
    )
    firing_rows = lane_ops.prevent_fusion(mask_bits(fires, cannon_rows))

    def make_bullet_request(row: CellIndex) -> SpawnRequest:
        fields = {"x": to_pixels(column) + 8 + 8 * heading, "y": to_pixels(row) + 15, "heading": heading}
        return SpawnRequest(Kind.BULLET, 2 * (column * CELL_SIZE + row) + 1, fields)

    def spawn_bullets(sprites: Sprites) -> Sprites:
        return sprites.spawn_many(lane_ops, state.frame, firing_rows >> 1, make_bullet_request)

    return state.replace(sprites=lane_ops.run_if(firing_rows != 0, spawn_bullets, state.sprites))
