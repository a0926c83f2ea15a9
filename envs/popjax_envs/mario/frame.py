"""The game loop: the phases of one frame, in order."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from popjax_envs.lane_ops import LaneOps, Row, RowSet
from popjax_envs.mario.attacks import resolve_attacks
from popjax_envs.mario.bitmask import BitMask, count_bits, get_lowest_bit, mask_bits
from popjax_envs.mario.blocks import filter_block_rows, hit_blocks
from popjax_envs.mario.collision import Flag
from popjax_envs.mario.contacts import resolve_contacts
from popjax_envs.mario.level import Kind
from popjax_envs.mario.player import FIRE, Buttons, Player, move_player
from popjax_envs.mario.spawning import advance_tick, cull_sprites, release_spawn_points
from popjax_envs.mario.sprite_motion import move_sprites, predict_shell_move
from popjax_envs.mario.sprites import LATE_SPAWN_ORDER, SpawnRequest, Sprites
from popjax_envs.mario.state import MAX_FRAMES, LevelBank, MarioState
from popjax_envs.mario.terrain import CellIndex

MAX_SPRITE_PASSES = 2


def simulate_frame(lane_ops: LaneOps, state: MarioState, buttons: Buttons, levels: LevelBank) -> MarioState:
    """Returns the state one frame later."""
    previous = state.player
    state = state.replace(
        time=state.time + 1, player=previous.replace(frozen=jnp.zeros_like(previous.frozen))
    )
    has_time_left = state.frame < MAX_FRAMES
    is_tick = lane_ops.prevent_fusion(has_time_left & ~previous.frozen)

    state = advance_tick(lane_ops, cull_sprites(lane_ops, state, is_tick), levels, is_tick)
    # Input is applied before the sprites move, so that a new fireball gets its first update with theirs.
    player = lane_ops.prevent_fusion(state.player.update_posture(buttons).apply_jump(buttons))
    player = lane_ops.prevent_fusion(player.apply_steering(buttons))
    fire_pressed = has_time_left & buttons.run & previous.can_shoot
    sprites, new_fireball = _shoot_fireball(lane_ops, state, player, fire_pressed)
    state, attacking_shells = _step_sprites(lane_ops, state.replace(sprites=sprites), is_tick, new_fireball)

    player, vertical = move_player(lane_ops, state.terrain, player, state.exit_x)
    timed_out = previous.apply_timeout(~has_time_left)
    player = jax.tree.map(functools.partial(jnp.where, has_time_left), player, timed_out)
    state = state.replace(player=lane_ops.prevent_fusion(player))
    hit_rows = mask_bits(has_time_left, vertical.rows)
    state = hit_blocks(lane_ops, state, vertical.column, hit_rows, by_shell=False, order=LATE_SPAWN_ORDER + 2)
    state = state.replace(sprites=_carry_shell(lane_ops, state, has_time_left, buttons.run))

    state = resolve_contacts(lane_ops, state, is_tick, buttons.run)
    state = state.replace(sprites=resolve_attacks(lane_ops, state.sprites, attacking_shells, is_tick))
    state = release_spawn_points(lane_ops, state)
    return state.replace(sprites=state.sprites.finish_frame())


@jax.jit
def simulate_first_frame(state: MarioState, levels: LevelBank) -> MarioState:
    """Runs only the phases of `simulate_frame` that affect an initial state, which compile 4 times faster."""
    lane_ops, is_tick = LaneOps(), jnp.bool_(True)
    released = Buttons(**dict.fromkeys(Buttons._fields, ~is_tick))
    state = advance_tick(lane_ops, state.replace(time=state.time + 1), levels, is_tick)
    sprites = move_sprites(lane_ops, state.terrain, state.sprites, state.sprites.present, state.player.x)
    player, _ = move_player(lane_ops, state.terrain, state.player.apply_steering(released), state.exit_x)
    return state.replace(player=player, sprites=sprites.finish_frame())


def _shoot_fireball(
    lane_ops: LaneOps, state: MarioState, player: Player, fire_pressed: Flag
) -> tuple[Sprites, RowSet]:
    """Spawns a fireball unless two are already in range, and returns its slot."""
    in_range = state.sprites.get_slots(Kind.FIREBALL) & ~state.sprites.despawning
    shoots = fire_pressed & (player.mode == FIRE) & (in_range == get_lowest_bit(in_range))
    shoots = lane_ops.prevent_fusion(shoots)
    fields = {"x": player.x + 6 * player.facing, "y": player.y - 20, "ya": 4.0, "heading": player.facing}
    request = SpawnRequest(Kind.FIREBALL, LATE_SPAWN_ORDER + 1, fields)
    return state.sprites.spawn_one(lane_ops, state.frame, shoots, request)


class _PassCarry(NamedTuple):
    state: MarioState
    pending: RowSet
    attacking_shells: RowSet
    pass_index: Int32[Array, "*lanes"]


def _step_sprites(
    lane_ops: LaneOps, state: MarioState, is_tick: Flag, new_fireball: RowSet
) -> tuple[MarioState, RowSet]:
    """Moves the sprites, and returns the shells that attack in this frame.

    A shell that hits a block affects the sprites of lower priority, so those are deferred to a second pass.
    A second such shell hits its block after all sprites have moved. Any further ones only rebound, and count
    as overflows.
    """

    def run_pass(carry: _PassCarry) -> _PassCarry:
        state, pending, attacking_shells, pass_index = carry
        sprites, terrain = state.sprites, state.terrain
        shells = pending & sprites.kicked & ~sprites.dead

        def will_hit_block(shell: Row, _: RowSet) -> Flag:
            move = predict_shell_move(lane_ops, terrain, shell)
            return filter_block_rows(lane_ops, terrain, move.column, move.rows) != 0

        free_shells = lane_ops.prevent_fusion(shells & ~sprites.carried)
        hitting = sprites.query_slots(lane_ops, free_shells, will_hit_block)

        def find_first_hit(_: tuple[RowSet, CellIndex, BitMask]) -> tuple[RowSet, CellIndex, BitMask]:
            shell = sprites.find_first(lane_ops, hitting)
            names = "x", "y", "xa", "heading"
            fields = dict(zip(names, shell.read_fields(lane_ops, sprites, *names), strict=True))
            move = predict_shell_move(lane_ops, terrain, fields)
            later = sprites.query_slots(lane_ops, pending, lambda row, _: row["priority"] < shell.priority)
            later |= new_fireball
            deferred = mask_bits((hitting != 0) & (pass_index == 0), later)
            return deferred, move.column, mask_bits(hitting != 0, move.rows)

        empty = jnp.zeros_like(pending)
        deferred, column, rows = lane_ops.run_if(
            hitting != 0, find_first_hit, (empty, jnp.zeros_like(pass_index), empty)
        )
        moved = move_sprites(lane_ops, terrain, sprites, pending & ~deferred, state.player.x)

        def apply_hit(state: MarioState) -> MarioState:
            dropped = mask_bits(pass_index > 0, hitting ^ get_lowest_bit(hitting))
            state = state.replace(sprites=state.sprites.record_overflows(count_bits(dropped)))
            return hit_blocks(lane_ops, state, column, rows, by_shell=True, order=LATE_SPAWN_ORDER)

        state = lane_ops.run_if(rows != 0, apply_hit, state.replace(sprites=moved))
        return _PassCarry(state, deferred, attacking_shells | shells & ~deferred, pass_index + 1)

    pending = jnp.where(is_tick, state.sprites.present, new_fireball)
    carry = _PassCarry(state, pending, jnp.zeros_like(pending), jnp.zeros_like(state.time))
    carry = lane_ops.repeat_while(lambda carry: carry.pending != 0, run_pass, carry, MAX_SPRITE_PASSES)
    return carry.state, carry.attacking_shells


def _carry_shell(lane_ops: LaneOps, state: MarioState, has_time_left: Flag, run_held: Flag) -> Sprites:
    """Moves the held shell with the player, and releases it unless `run_held`."""
    sprites, player = state.sprites, state.player
    held = mask_bits(has_time_left, sprites.held)

    def follow_player(shell: Row, _: RowSet) -> Row:
        x = player.x + 8 * player.facing
        return {
            "x": jnp.where(run_held, x, x + 8 * player.facing),
            "y": player.y - 2,
            "heading": jnp.where(run_held, shell["heading"], player.facing),
        }

    released = mask_bits(~run_held, held)
    sprites = sprites.update_slots(lane_ops, held, follow_player)
    return sprites.replace(carried=sprites.carried & ~released, held=sprites.held & ~released)
