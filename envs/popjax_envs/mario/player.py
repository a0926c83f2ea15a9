"""The player's state, input handling and movement."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float32, Int32

from popjax_envs.lane_ops import LaneOps
from popjax_envs.mario import collision
from popjax_envs.mario.bitmask import mask_bits
from popjax_envs.mario.collision import SHORT_HEIGHT, TALL_HEIGHT, Flag, MoveResult, Pixels
from popjax_envs.mario.level import Outcome
from popjax_envs.mario.terrain import Neighborhood, Terrain, load_neighborhood, to_cell

SMALL, LARGE, FIRE = 0, 1, 2
START_X = 32.0
KILL_PLANE_Y = 256
JUMP_SPEED = -1.9
"""During a jump, `ya` is this times the remaining frames of ascent."""
JUMP_FRAMES, WALL_JUMP_FRAMES = 7, 6
WALL_JUMP_SPEED = 6.0
WALK_ACCELERATION, RUN_ACCELERATION = 0.6, 1.2
HORIZONTAL_DRAG, VERTICAL_DRAG, GRAVITY = 0.89, 0.85, 3.0


class Buttons(NamedTuple):
    """Whether each button is held, in the order of an action's elements."""

    left: Flag
    right: Flag
    down: Flag
    jump: Flag
    run: Flag


class Player(struct.PyTreeNode):
    """The player. (`x`, `y`) is its bottom center in pixels, and (`xa`, `ya`) its velocity per frame."""

    x: Float32[Array, "*lanes"]
    y: Float32[Array, "*lanes"]
    xa: Float32[Array, "*lanes"]
    ya: Float32[Array, "*lanes"]
    facing: Float32[Array, "*lanes"]
    wall_jump_xa: Float32[Array, "*lanes"]
    jump_timer: Int32[Array, "*lanes"]
    """The remaining frames of ascent, negated during a wall jump."""
    invulnerable_timer: Int32[Array, "*lanes"]
    mode: Int32[Array, "*lanes"]
    outcome: Int32[Array, "*lanes"]
    on_ground: Bool[Array, "*lanes"]
    was_on_ground: Bool[Array, "*lanes"]
    may_jump: Bool[Array, "*lanes"]
    ducking: Bool[Array, "*lanes"]
    sliding: Bool[Array, "*lanes"]
    can_shoot: Bool[Array, "*lanes"]
    frozen: Bool[Array, "*lanes"]
    """Set by a mode change or an outcome. Later contacts in this frame do not affect the player, and the next
    frame has no tick."""

    @property
    def height(self) -> Pixels:
        """The hitbox height."""
        return jnp.where((self.mode != SMALL) & ~self.ducking, TALL_HEIGHT, SHORT_HEIGHT)

    def end_episode(self, condition: Flag, outcome: Outcome) -> Self:
        """Freezes the player where `condition` is true, and sets `outcome` unless one is already set."""
        is_first = condition & (self.outcome == int(Outcome.RUNNING))
        return self.replace(
            outcome=jnp.where(is_first, int(outcome), self.outcome), frozen=self.frozen | condition
        )

    def update_posture(self, buttons: Buttons) -> Self:
        """Updates `ducking`, `facing`, `was_on_ground` and `invulnerable_timer`."""
        return self.replace(
            invulnerable_timer=jnp.maximum(self.invulnerable_timer - 1, 0),
            was_on_ground=self.on_ground,
            ducking=jnp.where(self.on_ground, buttons.down & (self.mode != SMALL), self.ducking),
            facing=jnp.where(self.xa > 2, 1, jnp.where(self.xa < -2, -1, self.facing)),
        )

    def apply_jump(self, buttons: Buttons) -> Self:
        """Starts, continues or ends a jump or a wall jump."""
        timer = self.jump_timer
        in_wall_jump = (timer < 0) & (buttons.jump | ~(self.on_ground | self.sliding))
        jump_held = buttons.jump & ~in_wall_jump
        starts_jump = jump_held & self.may_jump & self.on_ground
        starts_wall_jump = jump_held & self.may_jump & self.sliding & ~self.on_ground
        starts_any_jump = starts_jump | starts_wall_jump
        ascends = jump_held & ~starts_any_jump & (timer > 0)

        timer = jnp.where(starts_jump, JUMP_FRAMES, jnp.where(starts_wall_jump, -WALL_JUMP_FRAMES, timer))
        wall_jump_xa = jnp.where(starts_wall_jump, -WALL_JUMP_SPEED * self.facing, self.wall_jump_xa)
        ya = jnp.where(starts_jump | ascends, timer.astype(jnp.float32) * JUMP_SPEED, self.ya)
        return self.replace(
            xa=jnp.where(in_wall_jump | starts_wall_jump, wall_jump_xa, self.xa),
            ya=jnp.where(in_wall_jump | starts_wall_jump, timer.astype(jnp.float32) * 2, ya),
            jump_timer=jnp.where(
                in_wall_jump, timer + 1, jnp.where(ascends, timer - 1, jnp.where(jump_held, timer, 0))
            ),
            wall_jump_xa=wall_jump_xa,
            facing=jnp.where(starts_wall_jump, -self.facing, self.facing),
            on_ground=self.on_ground & ~starts_any_jump,
            sliding=self.sliding & ~starts_any_jump,
        )

    def apply_steering(self, buttons: Buttons) -> Self:
        """Applies left, right and run, and re-enables jumping and shooting when their buttons are up."""
        acceleration = jnp.where(buttons.run, np.float32(RUN_ACCELERATION), WALK_ACCELERATION)
        xa, facing, sliding = self.xa, self.facing, self.sliding
        for button, direction in (buttons.left, -1), (buttons.right, 1):
            held = button & ~self.ducking
            sliding &= ~(held & (facing != direction))
            xa = jnp.where(held, xa + direction * acceleration, xa)
            facing = jnp.where(held & (self.jump_timer >= 0), direction, facing)
        sliding &= (buttons.left | buttons.right) & ~self.ducking & (self.ya >= 0) & ~self.on_ground
        return self.replace(
            xa=jnp.where(jnp.abs(xa) < 0.5, 0, xa),
            ya=jnp.where(sliding, self.ya * 0.5, self.ya),
            facing=facing,
            sliding=sliding,
            can_shoot=~buttons.run,
            may_jump=(self.on_ground | sliding) & ~buttons.jump,
        )

    def apply_timeout(self, is_last_frame: Flag) -> Self:
        """Returns the player after the last frame, in which it ignores buttons and tiles, and dies."""
        ya = self.ya + 2
        moved = self.replace(x=self.x + self.xa, y=self.y + ya, ya=ya)
        return moved.end_episode(is_last_frame, Outcome.OUT_OF_TIME)


def init_player(mode: Int32[Array, ""]) -> Player:
    """Returns a player at rest at the top of the level, facing right."""
    return Player(
        **dict.fromkeys(["y", "xa", "ya", "wall_jump_xa"], jnp.float32(0)),
        **dict.fromkeys(["jump_timer", "invulnerable_timer", "outcome"], jnp.int32(0)),
        **dict.fromkeys(
            ["on_ground", "was_on_ground", "may_jump", "ducking", "sliding", "can_shoot", "frozen"],
            jnp.bool_(False),
        ),
        x=jnp.float32(START_X),
        facing=jnp.float32(1),
        mode=mode,
    )


def move_player_vertically(
    lane_ops: LaneOps, neighborhood: Neighborhood, player: Player, distance: Pixels, max_substeps: int
) -> MoveResult:
    """Returns the player's vertical move, whose `rows` hold only a cell that was hit from below."""
    move = collision.move_vertically(
        lane_ops, neighborhood, player.x, player.y, player.height, distance, max_substeps, landing_offset=1
    )
    return move._replace(rows=mask_bits(distance < 0, move.rows))


def move_player(
    lane_ops: LaneOps, terrain: Terrain, player: Player, exit_x: Pixels
) -> tuple[Player, MoveResult]:
    """Moves the player by its velocity, then applies drag and gravity. Also returns the vertical move."""
    neighborhood = load_neighborhood(lane_ops, terrain, player.x)
    x, y = player.x, player.y
    horizontal = collision.move_horizontally(lane_ops, neighborhood, x, y, player.height, player.xa)
    fully_blocked = horizontal.rows == collision.get_side_rows(y, player.height)
    against_wall = fully_blocked & (horizontal.column != to_cell(horizontal.position))
    player = player.replace(
        x=horizontal.position, sliding=jnp.where(player.xa != 0, against_wall, player.sliding)
    )

    vertical = move_player_vertically(lane_ops, neighborhood, player, player.ya, max_substeps=3)
    hit_ceiling, landed = vertical.rows != 0, vertical.blocked & (player.ya > 0)
    player = player.replace(
        x=jnp.maximum(player.x, 0),
        y=lane_ops.prevent_fusion(vertical.position),
        xa=jnp.where(horizontal.blocked | (player.x < 0), 0, player.xa) * HORIZONTAL_DRAG,
        ya=collision.apply_gravity(jnp.where(hit_ceiling, 0, player.ya), landed, VERTICAL_DRAG, GRAVITY),
        jump_timer=jnp.where(hit_ceiling, 0, player.jump_timer),
        on_ground=landed,
    )
    player = player.end_episode(player.x > exit_x, Outcome.WON)
    return player.end_episode(player.y > KILL_PLANE_Y, Outcome.FELL), vertical
