"""The enemies nearest to the player's path, and an approximate model of their motion."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32, UInt32

from popjax_envs.lane_ops import TABLE_ROW_COUNT as SLOT_COUNT, LaneOps, Row, RowSet
from popjax_envs.mario import sprite_motion as motion
from popjax_envs.mario.bitmask import bit_to_index, has_any_bit, index_to_bit, mask_bits
from popjax_envs.mario.contacts import SPIKED_KINDS, get_contact_range
from popjax_envs.mario.fixed_point import get_standing_y, multiply_fixed, to_fixed_point
from popjax_envs.mario.level import Kind
from popjax_envs.mario.sprites import WALKERS
from popjax_envs.mario.state import MarioState
from popjax_envs.mario.terrain import clamp_column, find_floor_row, to_cell

THREAT_COUNT = 3
LOOKAHEAD_FRAMES, LOOKAHEAD_PIXELS = 3, 16
"""Distance is measured from a point ahead of the player, whose offset grows with the player's velocity."""
MAX_DISTANCE = 4096
"""An upper bound, in pixels, on the distance between the player and any sprite."""

PerThreat = Int32[Array, "threats *lanes"]


class ThreatState(NamedTuple):
    """The values of each threat that change during a forecast, in fixed point."""

    x: PerThreat
    y: PerThreat
    ya: PerThreat


class Threats(NamedTuple):
    """Motion models in fixed point, nearest enemy first. Unused entries are `MAX_DISTANCE` ahead."""

    initial: ThreatState
    xa: PerThreat
    drag: PerThreat
    gravity: PerThreat
    floor_y: PerThreat
    jump_ya: PerThreat
    """The `ya` with which the enemy leaves `floor_y`, once `wait_frames` have passed."""
    wait_frames: PerThreat
    contact_range: PerThreat
    height: PerThreat
    is_spiked: Bool[Array, "threats *lanes"]

    def predict_frame(self, state: ThreatState, frame: Int32[Array, ""]) -> ThreatState:
        """Returns `state` one frame later, ignoring walls and ledges."""
        y = jnp.minimum(state.y + state.ya, self.floor_y)
        jumps = (y == self.floor_y) & (frame >= self.wait_frames)
        x = state.x + self.xa
        ya = jnp.where(jumps, self.jump_ya, multiply_fixed(state.ya, self.drag) + self.gravity)
        return ThreatState(x, y, ya)


def find_nearest_threats(lane_ops: LaneOps, state: MarioState) -> Threats:
    """Returns the `THREAT_COUNT` nearest sprites that can damage the player."""
    sprites = state.sprites
    slots, indices = _find_nearest_slots(lane_ops, state)
    x, y, ya, heading, rest_y, timer = (
        lane_ops.take(sprites.table[name], indices) for name in ("x", "y", "ya", "heading", "rest_y", "timer")
    )
    is_piranha, is_bullet = sprites.has_kind(slots, Kind.PIRANHA), sprites.has_kind(slots, Kind.BULLET)
    is_shell, is_winged = sprites.has_kind(slots, Kind.SHELL), has_any_bit(sprites.winged, slots)

    def select_constant(piranha: float, winged: float, default: float) -> PerThreat:
        piranha_value, winged_value, default_value = map(to_fixed_point, (piranha, winged, default))
        return jnp.where(is_piranha, piranha_value, jnp.where(is_winged, winged_value, default_value))

    speed = jnp.where(
        is_bullet, motion.BULLET_SPEED, jnp.where(is_shell, motion.SHELL_SPEED, motion.WALK_SPEED)
    )
    collision_word = lane_ops.take(state.terrain.collision, clamp_column(to_cell(x)))
    ground_y = get_standing_y(find_floor_row(collision_word, to_cell(y)))
    threats = Threats(
        initial=ThreatState(
            x=to_fixed_point(jnp.where(slots != 0, x, state.player.x + MAX_DISTANCE)),
            y=to_fixed_point(y),
            ya=to_fixed_point(jnp.where(is_bullet, 0, ya)),
        ),
        xa=to_fixed_point(jnp.where(is_piranha, 0, heading * speed)),
        drag=select_constant(motion.PIRANHA_DRAG, motion.LOW_DRAG, motion.DRAG),
        gravity=select_constant(motion.PIRANHA_GRAVITY, motion.WINGED_GRAVITY, motion.GRAVITY),
        floor_y=jnp.where(is_piranha | is_bullet, to_fixed_point(jnp.where(is_piranha, rest_y, y)), ground_y),
        jump_ya=select_constant(motion.PIRANHA_JUMP_YA, motion.BOUNCE_YA, 0),
        wait_frames=jnp.where(is_piranha, motion.PIRANHA_WAIT_TICKS - timer, 0),
        contact_range=to_fixed_point(get_contact_range(sprites, slots)),
        height=to_fixed_point(sprites.get_height(slots)),
        is_spiked=sprites.has_kind(slots, *SPIKED_KINDS),
    )
    return lane_ops.prevent_fusion(threats)


def _find_nearest_slots(
    lane_ops: LaneOps, state: MarioState
) -> tuple[UInt32[Array, "threats *lanes"], PerThreat]:
    """Returns each threat's slot as a bit mask, which is 0 for an unused entry, and as an index."""
    sprites, player = state.sprites, state.player
    lookahead_x = lane_ops.prevent_fusion(player.x + LOOKAHEAD_FRAMES * player.xa + LOOKAHEAD_PIXELS)

    def compute_sort_key(sprite: Row, slot: RowSet) -> tuple[Row, UInt32[Array, "..."]]:
        distance_behind = jnp.maximum(player.x - LOOKAHEAD_PIXELS - sprite["x"], 0)
        distance = jnp.abs(sprite["x"] - lookahead_x) + distance_behind + jnp.abs(sprite["y"] - player.y) / 2
        sort_key = (MAX_DISTANCE - distance).astype(jnp.int32) * SLOT_COUNT + bit_to_index(slot)
        return {}, sort_key.astype(jnp.uint32)

    damaging = sprites.get_slots(*WALKERS, Kind.PIRANHA, Kind.BULLET) | sprites.kicked & ~sprites.carried
    remaining, max_keys = damaging & ~sprites.dead, []
    for _ in range(THREAT_COUNT):
        _, max_key = lane_ops.map_rows(remaining, compute_sort_key, sprites.table, lax.max)
        max_keys.append(max_key)
        remaining &= ~index_to_bit(max_key % SLOT_COUNT)
    sort_keys = lane_ops.prevent_fusion(jnp.stack(max_keys))
    indices = (sort_keys % SLOT_COUNT).astype(jnp.int32)
    return lane_ops.prevent_fusion((mask_bits(sort_keys != 0, index_to_bit(indices)), indices))
