"""Predicts the player's next frames under each of a few fixed button plans.

The physics approximates the game's at a fraction of the cost: one terrain lookup and one substep per frame.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32, UInt32

from popjax_envs.lane_ops import LaneOps, broadcast_along_first_axis
from popjax_envs.mario.bitmask import BitMask, has_any_bit, make_low_mask, mask_bits
from popjax_envs.mario.collision import HALF_WIDTH, Flag
from popjax_envs.mario.fixed_point import (
    UNITS_PER_PIXEL,
    FixedPoint,
    fixed_to_cell,
    from_fixed_point,
    get_standing_y,
    multiply_fixed,
    to_fixed_point,
)
from popjax_envs.mario.level import CELL_SIZE, ROW_COUNT
from popjax_envs.mario.player import (
    GRAVITY,
    HORIZONTAL_DRAG,
    JUMP_FRAMES,
    JUMP_SPEED,
    RUN_ACCELERATION,
    VERTICAL_DRAG,
)
from popjax_envs.mario.state import MarioState
from popjax_envs.mario.terrain import (
    Terrain,
    clamp_column,
    find_floor_row,
    get_rows_through,
    intersect_planes,
)
from popjax_envs.mario.threats import THREAT_COUNT, Threats, ThreatState

HORIZON_FRAMES = 18
"""The length of a forecast. A full jump over flat ground lasts 16 frames."""
URGENCY_FRAMES = 1.5 * HORIZON_FRAMES
"""Urgency decays to 0 over this many frames, so an event at the horizon is still distinct from no event."""
MAX_SPEED = RUN_ACCELERATION / (1 - HORIZONTAL_DRAG)
ASCENT_FRAMES = JUMP_FRAMES + 1
CONTACT_MARGIN = 2 * UNITS_PER_PIXEL
"""Added to an enemy's contact range to allow for prediction error."""

_MAX_FLOOR_Y = get_standing_y(ROW_COUNT - 1)
_HURT, _STOMP = 1, 2


class Plan(NamedTuple):
    """A control policy that is constant over the horizon."""

    target_xa: float
    holds_jump: bool


PLANS = {
    "run": Plan(MAX_SPEED, holds_jump=False),
    "leap": Plan(MAX_SPEED, holds_jump=True),
    "stop": Plan(0, holds_jump=False),
    "hop": Plan(0, holds_jump=True),
}


class Forecast(NamedTuple):
    """The result of each plan. An event's urgency is 1 in the next frame, less later, and 0 for no event."""

    advance: Float32[Array, "plans *lanes"]
    """The distance covered, as a fraction of the distance at `MAX_SPEED`."""
    wall: Float32[Array, "plans *lanes"]
    pit: Float32[Array, "plans *lanes"]
    hurt: Float32[Array, "plans *lanes"]


PerPlan = Int32[Array, "plans *lanes"]


class _PredictedPlayer(NamedTuple):
    """The player under each plan, in fixed point."""

    x: PerPlan
    y: PerPlan
    xa: PerPlan
    ya: PerPlan
    jump_timer: PerPlan
    collision_word: UInt32[Array, "plans *lanes"]
    """The collision word of the column at the player's leading edge."""


class _EventMasks(NamedTuple):
    """A bit for each frame in which an event occurred. The earliest frame is the highest bit."""

    wall: UInt32[Array, "plans *lanes"]
    pit: UInt32[Array, "plans *lanes"]
    hurt: UInt32[Array, "plans *lanes"]
    stomp: UInt32[Array, "plans *lanes"]

    def append_frame(self, **events: Flag) -> "_EventMasks":
        return _EventMasks(**{name: 2 * mask + events[name] for name, mask in self._asdict().items()})


class _ForecastCarry(NamedTuple):
    frame: Int32[Array, ""]
    player: _PredictedPlayer
    enemies: ThreatState
    events: _EventMasks


def compute_forecast(lane_ops: LaneOps, state: MarioState, threats: Threats) -> Forecast:
    """Simulates each of `PLANS` for `HORIZON_FRAMES` against the terrain and `threats`."""
    height = lane_ops.prevent_fusion(to_fixed_point(state.player.height))

    def predict_frame(carry: _ForecastCarry) -> _ForecastCarry:
        frame, previous = carry.frame + 1, carry.player
        player, blocked = _move_horizontally(lane_ops, state.terrain, previous, height)
        # The previous column of the leading edge approximates the column of the trailing edge.
        collision_word = player.collision_word | previous.collision_word
        player, falling_into_pit = _move_vertically(lane_ops, collision_word, player, height)
        enemies = lane_ops.prevent_fusion(threats.predict_frame(carry.enemies, frame))
        contact = _classify_contact(player, player.y > previous.y, height, threats, enemies)
        contact = lane_ops.prevent_fusion(contact)
        fell = falling_into_pit & (blocked | (player.y > _MAX_FLOOR_Y))
        events = carry.events.append_frame(
            wall=blocked, pit=fell, hurt=contact == _HURT, stomp=contact == _STOMP
        )
        return lane_ops.prevent_fusion(_ForecastCarry(frame, player, enemies, events))

    initial = _init_predicted_player(lane_ops, state)
    empty = jnp.zeros_like(initial.collision_word)
    carry = _ForecastCarry(jnp.int32(0), initial, threats.initial, _EventMasks(empty, empty, empty, empty))
    all_lanes = jnp.ones_like(state.time, bool)
    _, final, _, events = lane_ops.repeat_while(lambda _: all_lanes, predict_frame, carry, HORIZON_FRAMES)

    hurt = events.hurt & make_low_mask(HORIZON_FRAMES + 1 - state.player.invulnerable_timer)
    return Forecast(
        advance=from_fixed_point(final.x - initial.x) / (MAX_SPEED * HORIZON_FRAMES),
        wall=_compute_urgency(events.wall),
        pit=_compute_urgency(events.pit),
        hurt=_compute_urgency(
            mask_bits(hurt > events.stomp, hurt)
        ),  # An earlier stomp bounces the player away.
    )


def _compute_urgency(event_mask: BitMask) -> Float32[Array, "plans *lanes"]:
    delay = HORIZON_FRAMES - (32 - lax.clz(event_mask).astype(jnp.int32))
    return jnp.where(event_mask != 0, 1 - delay / URGENCY_FRAMES, 0)


def _init_predicted_player(lane_ops: LaneOps, state: MarioState) -> _PredictedPlayer:
    player = state.player
    holds_jump = broadcast_along_first_axis([plan.holds_jump for plan in PLANS.values()], player.x)
    jump_timer = jnp.where(holds_jump, jnp.where(player.on_ground, ASCENT_FRAMES, player.jump_timer), 0)
    x, y, xa, ya = map(to_fixed_point, (player.x, player.y, player.xa, player.ya))
    column = clamp_column(fixed_to_cell(x - to_fixed_point(HALF_WIDTH)))
    collision_word = lane_ops.take(state.terrain.collision, column)
    return _PredictedPlayer(*jnp.broadcast_arrays(x, y, xa, ya, jump_timer, collision_word))


def _get_rows_between(top: FixedPoint, bottom: FixedPoint) -> BitMask:
    return get_rows_through(fixed_to_cell(bottom)) & ~get_rows_through(fixed_to_cell(top) - 1)


def _move_horizontally(
    lane_ops: LaneOps, terrain: Terrain, player: _PredictedPlayer, height: FixedPoint
) -> tuple[_PredictedPlayer, Flag]:
    """Returns the moved player, and whether a wall blocked it."""
    target_xa = broadcast_along_first_axis(
        [to_fixed_point(plan.target_xa) for plan in PLANS.values()], height
    )
    acceleration = to_fixed_point(RUN_ACCELERATION)
    xa = lane_ops.prevent_fusion(player.xa + jnp.clip(target_xa - player.xa, -acceleration, acceleration))
    front_x = player.x + xa + jnp.sign(xa) * to_fixed_point(HALF_WIDTH)
    front_word = lane_ops.take(terrain.collision, clamp_column(fixed_to_cell(front_x)))
    blocking_rows = intersect_planes(front_word) & _get_rows_between(player.y - height, player.y)
    blocked = lane_ops.prevent_fusion(blocking_rows) != 0
    xa *= ~blocked
    moved = player._replace(
        collision_word=lane_ops.prevent_fusion(jnp.where(blocked, player.collision_word, front_word)),
        x=lane_ops.prevent_fusion(player.x + xa),
        xa=multiply_fixed(xa, to_fixed_point(HORIZONTAL_DRAG)),
    )
    return moved, blocked


def _move_vertically(
    lane_ops: LaneOps, collision_word: BitMask, player: _PredictedPlayer, height: FixedPoint
) -> tuple[_PredictedPlayer, Flag]:
    """Returns the moved player, and whether it is falling over a pit."""
    timer = player.jump_timer
    ya = jnp.where(timer > 0, jnp.minimum(timer, JUMP_FRAMES) * to_fixed_point(JUMP_SPEED), player.ya)
    top = player.y - height
    solid_rows = intersect_planes(collision_word)
    hits_ceiling = has_any_bit(solid_rows, _get_rows_between(top + ya, top - to_fixed_point(CELL_SIZE)))
    ya = lane_ops.prevent_fusion(jnp.where(hits_ceiling, 0, ya))
    floor_y = lane_ops.prevent_fusion(get_standing_y(find_floor_row(collision_word, fixed_to_cell(player.y))))
    y = lane_ops.prevent_fusion(jnp.minimum(player.y + ya, floor_y))
    damped_ya = multiply_fixed(ya, to_fixed_point(VERTICAL_DRAG))
    moved = player._replace(
        y=y,
        ya=damped_ya + jnp.where(y == floor_y, 0, to_fixed_point(GRAVITY)),
        jump_timer=jnp.where(ya < 0, timer - 1, 0),
    )
    return moved, (floor_y > _MAX_FLOOR_Y) & (ya > 0)


def _classify_contact(
    player: _PredictedPlayer, falling: Flag, height: FixedPoint, threats: Threats, enemies: ThreatState
) -> PerPlan:
    """Returns `_STOMP`, `_HURT` or 0. A stomp takes precedence over contact with any other enemy."""

    def classify_enemy(index: int) -> PerPlan:
        dx, dy = player.x - enemies.x[index], player.y - enemies.y[index]
        in_range = jnp.abs(dx) < threats.contact_range[index] + CONTACT_MARGIN
        overlaps = in_range & (-threats.height[index] < dy) & (dy < height)
        stomps = falling & (dy <= 0) & ~threats.is_spiked[index]
        return jnp.where(overlaps, jnp.where(stomps, _STOMP, _HURT), 0)

    return functools.reduce(jnp.maximum, map(classify_enemy, range(THREAT_COUNT)))
