"""The per-tick movement of each kind of sprite."""

from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from popjax_envs.lane_ops import LaneOps, Row, RowSet
from popjax_envs.mario import collision
from popjax_envs.mario.bitmask import has_any_bit
from popjax_envs.mario.collision import SHORT_HEIGHT, Flag, MoveResult, Pixels
from popjax_envs.mario.level import Kind
from popjax_envs.mario.sprites import WALKERS, SpriteFields, Sprites
from popjax_envs.mario.terrain import CellIndex, Neighborhood, Terrain, load_neighborhood, to_pixels

Velocity = TypeVar("Velocity", np.float32, Array)

WALK_SPEED, SHELL_SPEED, FIREBALL_SPEED, BULLET_SPEED = 1.75, 11.0, 8.0, 4.0
DRAG, GRAVITY = 0.85, 2.0
LOW_DRAG, WINGED_GRAVITY, FIREBALL_GRAVITY = 0.95, 0.6, 1.5
SHELL_DRAG = 0.89
BOUNCE_YA, KNOCKBACK_YA = -10.0, -5.0
FIREBALL_HEIGHT = 8.0
SQUASHED_TICKS, EMERGING_TICKS = 10, 9
PIRANHA_WAIT_TICKS, PIRANHA_MIN_DISTANCE, PIRANHA_JUMP_YA = 40, 25, -8.0
PIRANHA_DRAG, PIRANHA_GRAVITY = 0.9, 0.1


def move_sprites(
    lane_ops: LaneOps, terrain: Terrain, sprites: Sprites, slots: RowSet, player_x: Pixels
) -> Sprites:
    """Advances each sprite in `slots` by one tick, independently of the others."""
    alive = slots & ~sprites.dead
    colliding = sprites.get_slots(*WALKERS, Kind.MUSHROOM, Kind.SHELL, Kind.FIREBALL)
    colliding &= alive & ~(sprites.emerging | sprites.carried | sprites.expired)
    sprites = sprites.replace(despawning=sprites.despawning | slots & sprites.expired)
    sprites = _move_with_collision(lane_ops, terrain, sprites, lane_ops.prevent_fusion(colliding))
    sprites = _advance_timers(lane_ops, sprites, slots & (sprites.squashed | sprites.emerging))
    sprites = sprites.update_slots(lane_ops, alive & sprites.get_slots(Kind.BULLET), _move_bullet)
    piranhas = alive & sprites.get_slots(Kind.PIRANHA)
    sprites = sprites.update_slots(lane_ops, piranhas, lambda piranha, _: _move_piranha(piranha, player_x))
    return sprites.update_slots(lane_ops, slots & sprites.knocked_out, _move_knocked_out)


def predict_shell_move(lane_ops: LaneOps, terrain: Terrain, shell: Row) -> MoveResult:
    """Returns the next horizontal move of a shell that is not carried."""
    neighborhood = load_neighborhood(lane_ops, terrain, shell["x"])
    xa = _get_shell_heading(shell) * SHELL_SPEED
    return collision.move_horizontally(lane_ops, neighborhood, shell["x"], shell["y"], SHORT_HEIGHT, xa)


def init_shell(lane_ops: LaneOps, terrain: Terrain, x: Pixels, y: Pixels) -> SpriteFields:
    """Returns a shell after the update that it gets on spawning, which is vertical as its heading is 0."""
    ya = jnp.full_like(y, KNOCKBACK_YA)
    neighborhood = load_neighborhood(lane_ops, terrain, x)
    y, ya, landed = _move_sprite_vertically(lane_ops, neighborhood, x, y, SHORT_HEIGHT, ya, max_substeps=1)
    return {
        "x": x,
        "y": y,
        "xa": 0.0,
        "ya": collision.apply_gravity(ya, landed, DRAG, GRAVITY),
        "heading": 0.0,
    }


def init_piranha(column: CellIndex, row: CellIndex) -> SpriteFields:
    """Returns a piranha as it spawns, four updates into a jump."""
    rest_y = to_pixels(row) + 24
    y, ya = rest_y - 1, np.float32(PIRANHA_JUMP_YA)
    for _ in range(4):
        y, ya = _integrate_piranha(y, ya)
    return {"x": to_pixels(column) + 15, "y": y, "ya": ya, "rest_y": rest_y}


def _get_shell_heading(shell: Row) -> Pixels:
    """A moving shell follows its `xa`, which overrides the heading that a block hit from below sets."""
    return jnp.where(shell["xa"] > 2, 1, jnp.where(shell["xa"] < -2, -1, shell["heading"]))


def _move_sprite_vertically(
    lane_ops: LaneOps,
    neighborhood: Neighborhood,
    x: Pixels,
    y: Pixels,
    height: Pixels | float,
    ya: Pixels,
    max_substeps: int,
) -> tuple[Pixels, Pixels, Flag]:
    """Returns the new `y` and `ya`, and whether the sprite landed. Landing does not change `ya`."""
    move = collision.move_vertically(lane_ops, neighborhood, x, y, height, ya, max_substeps)
    return move.position, jnp.where(move.blocked & (ya < 0), 0, ya), move.blocked & (ya > 0)


def _move_with_collision(lane_ops: LaneOps, terrain: Terrain, sprites: Sprites, slots: RowSet) -> Sprites:
    """Moves walkers, mushrooms, shells and fireballs."""
    ledge_avoiders = lane_ops.prevent_fusion(sprites.get_slots(Kind.RED_KOOPA) & sprites.on_ground)

    def move_sprite(sprite: Row, slot: RowSet) -> tuple[Row, tuple[Flag, Flag]]:
        x, y = sprite["x"], sprite["y"]
        is_shell, is_fireball = sprites.has_kind(slot, Kind.SHELL), sprites.has_kind(slot, Kind.FIREBALL)
        is_winged = has_any_bit(sprites.winged, slot)
        height = lane_ops.prevent_fusion(jnp.where(is_fireball, FIREBALL_HEIGHT, sprites.get_height(slot)))
        heading = lane_ops.prevent_fusion(jnp.where(is_shell, _get_shell_heading(sprite), sprite["heading"]))
        speed = jnp.where(is_shell, SHELL_SPEED, jnp.where(is_fireball, FIREBALL_SPEED, WALK_SPEED))
        xa = lane_ops.prevent_fusion(heading * speed)

        neighborhood = load_neighborhood(lane_ops, terrain, x)
        move = collision.move_horizontally(
            lane_ops, neighborhood, x, y, height, xa, has_any_bit(ledge_avoiders, slot)
        )
        x, expired = move.position, is_fireball & move.blocked
        ya = lane_ops.prevent_fusion(jnp.where(expired, KNOCKBACK_YA, sprite["ya"]))
        y, ya, landed = _move_sprite_vertically(lane_ops, neighborhood, x, y, height, ya, max_substeps=4)

        drag = jnp.where(is_winged | is_fireball, LOW_DRAG, DRAG)
        gravity = jnp.where(is_winged, WINGED_GRAVITY, jnp.where(is_fireball, FIREBALL_GRAVITY, GRAVITY))
        ya = collision.apply_gravity(jnp.where(is_fireball & landed, BOUNCE_YA, ya), landed, drag, gravity)
        fields = {
            "x": x,
            "y": y,
            "xa": jnp.where(move.blocked, 0, xa * SHELL_DRAG),
            "ya": jnp.where(is_winged & landed, BOUNCE_YA, ya),
            "heading": jnp.where(move.blocked, -heading, heading),
        }
        return fields, (landed, expired)

    sprites, (landed, expired) = sprites.map_slots(lane_ops, slots, move_sprite)
    return sprites.replace(on_ground=sprites.on_ground & ~slots | landed, expired=sprites.expired | expired)


def _advance_timers(lane_ops: LaneOps, sprites: Sprites, slots: RowSet) -> Sprites:
    """Raises emerging items until their timer elapses, and despawns squashed walkers when theirs does."""

    def advance_timer(sprite: Row, slot: RowSet) -> tuple[Row, Flag]:
        is_emerging, timer = has_any_bit(sprites.emerging, slot), sprite["timer"] + 1
        fields = {"timer": timer, "y": jnp.where(is_emerging, sprite["y"] - 1, sprite["y"])}
        return fields, timer == jnp.where(is_emerging, EMERGING_TICKS, SQUASHED_TICKS)

    sprites, elapsed = sprites.map_slots(lane_ops, slots, advance_timer)
    return sprites.replace(
        despawning=sprites.despawning | elapsed & sprites.squashed, emerging=sprites.emerging & ~elapsed
    )


def _move_bullet(bullet: Row, _: RowSet) -> Row:
    return {"x": bullet["x"] + bullet["heading"] * BULLET_SPEED}


def _move_knocked_out(sprite: Row, _: RowSet) -> Row:
    x, y = sprite["x"] + sprite["xa"], sprite["y"] + sprite["ya"]
    return {"x": x, "y": y, "ya": sprite["ya"] * LOW_DRAG + 1}


def _integrate_piranha(y: Pixels, ya: Velocity) -> tuple[Pixels, Velocity]:
    return y + ya, ya * PIRANHA_DRAG + PIRANHA_GRAVITY


def _move_piranha(piranha: Row, player_x: Pixels) -> Row:
    """A piranha jumps after `PIRANHA_WAIT_TICKS` in its pipe, unless the player is too close."""
    resting = piranha["y"] >= piranha["rest_y"]
    timer = jnp.where(resting, piranha["timer"] + 1, 0)
    jumps = (timer > PIRANHA_WAIT_TICKS) & (jnp.abs(player_x - piranha["x"]) >= PIRANHA_MIN_DISTANCE)
    ya = jnp.where(resting, jnp.where(jumps, PIRANHA_JUMP_YA, 0), piranha["ya"])
    y, ya = _integrate_piranha(jnp.minimum(piranha["y"], piranha["rest_y"]), ya)
    return {"y": y, "ya": ya, "timer": timer}
