"""Collisions of the player with sprites, resolved one at a time in priority order."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int32, UInt32

from popjax_envs.lane_ops import LaneOps, Row, RowSet
from popjax_envs.mario.bitmask import count_bits, has_any_bit, mask_bits
from popjax_envs.mario.blocks import hit_blocks
from popjax_envs.mario.collision import Flag, Pixels
from popjax_envs.mario.level import Kind, Outcome
from popjax_envs.mario.player import FIRE, JUMP_SPEED, LARGE, SMALL, Player, move_player_vertically
from popjax_envs.mario.sprite_motion import init_shell
from popjax_envs.mario.sprites import (
    ITEMS,
    KOOPAS,
    LATE_SPAWN_ORDER,
    WALKERS,
    SpawnOrder,
    SpawnRequest,
    SpriteFields,
    Sprites,
    get_sensor_fields,
)
from popjax_envs.mario.state import MarioState
from popjax_envs.mario.terrain import load_neighborhood

MAX_CONTACTS = 4
"""The limit per frame. Contacts that can have no effect do not count."""
WALKER_CONTACT_RANGE, PIRANHA_CONTACT_RANGE, DEFAULT_CONTACT_RANGE = 12.0, 8.0, 16.0
SPIKED_KINDS = Kind.SPIKY, Kind.PIRANHA
"""The enemies that also damage a player who lands on them."""
BOUNCE_FRAMES = 8
INVULNERABLE_FRAMES = 32
DEAD_BULLET_VELOCITY: SpriteFields = {"xa": 0.0, "ya": 1.0}


class _ContactCarry(NamedTuple):
    state: MarioState
    pending: RowSet
    below_player: RowSet
    order: Int32[Array, "*lanes"]


def resolve_contacts(lane_ops: LaneOps, state: MarioState, is_tick: Flag, run_held: Flag) -> MarioState:
    """Resolves the player's contacts. Each is detected against the state that the previous one left."""
    sprites = state.sprites
    ignored = sprites.dead | sprites.just_spawned | sprites.carried | sprites.get_slots(Kind.FIREBALL)
    collidable = lane_ops.prevent_fusion(mask_bits(is_tick, sprites.present & ~ignored))

    def resolve_next_contact(carry: _ContactCarry) -> _ContactCarry:
        sprite = carry.state.sprites.find_first(lane_ops, carry.pending)
        x, y = sprite.read_fields(lane_ops, carry.state.sprites, "x", "y")
        from_above = has_any_bit(carry.below_player, sprite.slot)
        state = _resolve_contact(lane_ops, carry.state, sprite.slot, x, y, from_above, run_held, carry.order)
        remaining = mask_bits(sprite.slot != 0, collidable & ~state.sprites.dead)
        pending, below_player = _detect_contacts(lane_ops, state, remaining, sprite.priority)
        return _ContactCarry(state, pending, below_player, carry.order + 2)

    order = jnp.full_like(state.time, LATE_SPAWN_ORDER + 3)
    carry = _ContactCarry(state, *_detect_contacts(lane_ops, state, collidable, ~np.uint32(0)), order)
    carry = lane_ops.repeat_while(lambda carry: carry.pending != 0, resolve_next_contact, carry, MAX_CONTACTS)
    return carry.state.replace(sprites=carry.state.sprites.record_overflows(count_bits(carry.pending)))


def get_contact_range(sprites: Sprites, slot: RowSet) -> Pixels:
    """Returns the horizontal distance below which the player touches the sprite in `slot`."""
    other_range = jnp.where(
        sprites.has_kind(slot, Kind.PIRANHA), PIRANHA_CONTACT_RANGE, DEFAULT_CONTACT_RANGE
    )
    return jnp.where(sprites.has_kind(slot, *WALKERS), WALKER_CONTACT_RANGE, other_range)


def _get_resting_shells(sprites: Sprites) -> RowSet:
    return sprites.get_slots(Kind.SHELL) & ~sprites.kicked


def _get_damaging_slots(sprites: Sprites, below_player: RowSet) -> RowSet:
    stomped = below_player & ~sprites.get_slots(*SPIKED_KINDS)
    return ~(stomped | sprites.get_slots(*ITEMS) | _get_resting_shells(sprites))


def _detect_contacts(
    lane_ops: LaneOps, state: MarioState, slots: RowSet, priority_limit: UInt32[Array, "*lanes"] | np.uint32
) -> tuple[RowSet, RowSet]:
    """Returns the effective contacts under `priority_limit`, and the slots below a falling player."""
    sprites, player = state.sprites, state.player
    height = lane_ops.prevent_fusion(player.height)

    def check_overlap(sprite: Row, slot: RowSet) -> tuple[Flag, Flag]:
        dx, dy = player.x - sprite["x"], player.y - sprite["y"]
        in_range = jnp.abs(dx) < get_contact_range(sprites, slot)
        overlaps = in_range & (-sprites.get_height(slot) < dy) & (dy < height)
        return overlaps & (sprite["priority"] < priority_limit), dy <= 0

    touching, below_player = sprites.query_slots(lane_ops, slots, check_overlap)
    below_player = mask_bits((player.ya > 0) & ~(player.on_ground & player.was_on_ground), below_player)
    is_invulnerable = (player.invulnerable_timer > 0) | player.frozen
    return touching & ~mask_bits(is_invulnerable, _get_damaging_slots(sprites, below_player)), below_player


def _resolve_contact(
    lane_ops: LaneOps,
    state: MarioState,
    slot: RowSet,
    x: Pixels,
    y: Pixels,
    from_above: Flag,
    run_held: Flag,
    order: SpawnOrder,
) -> MarioState:
    sprites, player = state.sprites, state.player
    damaging = slot & _get_damaging_slots(sprites, mask_bits(from_above, slot))
    item, resting_shell = slot & sprites.get_slots(*ITEMS), slot & _get_resting_shells(sprites)
    stomped = lane_ops.prevent_fusion(slot & ~(damaging | item | resting_shell))
    picked_up = mask_bits(run_held & ~(from_above & player.frozen), resting_shell)
    kicks = (resting_shell != 0) & ~run_held
    bounces = lane_ops.prevent_fusion(((stomped != 0) | kicks & from_above) & ~player.frozen)
    bounce_y = y - sprites.get_height(slot) / 2

    player = _collect_item(_damage_player(player, damaging != 0), sprites, item)
    player = player.replace(invulnerable_timer=jnp.where(kicks & ~from_above, 1, player.invulnerable_timer))
    sprites = sprites.set_fields(lane_ops, resting_shell, heading=player.facing).replace(
        despawning=sprites.despawning | item,
        kicked=sprites.kicked | resting_shell,
        carried=sprites.carried | picked_up,
        held=jnp.where(picked_up != 0, picked_up, sprites.held),
    )

    def land_on_sprite(state: MarioState) -> MarioState:
        state = _bounce_player(lane_ops, state, bounces, bounce_y, order)
        return state.replace(sprites=_stomp_sprite(lane_ops, state, stomped, x, y, order + 1))

    state = state.replace(player=player, sprites=sprites)
    return lane_ops.run_if(bounces | (stomped != 0), land_on_sprite, state)


def _damage_player(player: Player, is_damaged: Flag) -> Player:
    survives = is_damaged & (player.mode != SMALL)
    return player.end_episode(is_damaged & ~survives, Outcome.KILLED).replace(
        mode=jnp.where(survives, player.mode - 1, player.mode),
        invulnerable_timer=jnp.where(survives, INVULNERABLE_FRAMES, player.invulnerable_timer),
        frozen=player.frozen | is_damaged,
    )


def _collect_item(player: Player, sprites: Sprites, item: RowSet) -> Player:
    item_mode = jnp.where(sprites.has_kind(item, Kind.FIRE_FLOWER), FIRE, LARGE)
    upgrades = (item != 0) & (item_mode > player.mode) & ~player.frozen
    return player.replace(mode=jnp.where(upgrades, item_mode, player.mode), frozen=player.frozen | upgrades)


def _bounce_player(
    lane_ops: LaneOps, state: MarioState, bounces: Flag, bounce_y: Pixels, order: SpawnOrder
) -> MarioState:
    player = state.player
    neighborhood = load_neighborhood(lane_ops, state.terrain, player.x)
    distance = lane_ops.prevent_fusion(jnp.where(bounces, bounce_y - player.y, 0))
    move = move_player_vertically(lane_ops, neighborhood, player, distance, max_substeps=2)
    bounced: dict[str, ArrayLike] = {
        "ya": BOUNCE_FRAMES * np.float32(JUMP_SPEED),
        "jump_timer": BOUNCE_FRAMES,
        "invulnerable_timer": 1,
        "on_ground": False,
        "sliding": False,
    }
    fields = {name: jnp.where(bounces, value, getattr(player, name)) for name, value in bounced.items()}
    state = state.replace(player=player.replace(y=move.position, **fields))
    return hit_blocks(lane_ops, state, move.column, move.rows, by_shell=False, order=order)


def _stomp_sprite(
    lane_ops: LaneOps, state: MarioState, slot: RowSet, x: Pixels, y: Pixels, order: SpawnOrder
) -> Sprites:
    """Removes wings, stops a shell, kills a bullet or squashes a walker. A squashed koopa spawns a shell."""
    sprites = state.sprites
    winged, shell = slot & sprites.winged, slot & sprites.get_slots(Kind.SHELL)
    squashed = slot & sprites.get_slots(*WALKERS) & ~winged
    sprites = sprites.set_fields(lane_ops, winged, ya=0.0)
    sprites = sprites.set_fields(lane_ops, shell, heading=0.0, xa=0.0)
    bullet = slot & sprites.get_slots(Kind.BULLET)
    sprites = sprites.knock_out(lane_ops, bullet, lambda *_: DEAD_BULLET_VELOCITY)
    sprites = sprites.replace(
        winged=sprites.winged & ~winged, kicked=sprites.kicked & ~shell, squashed=sprites.squashed | squashed
    )
    fields = init_shell(lane_ops, state.terrain, x, y) | get_sensor_fields(x, y)
    request = SpawnRequest(Kind.SHELL, order, fields)
    sprites, _ = sprites.spawn_one(
        lane_ops, state.frame, has_any_bit(squashed, sprites.get_slots(*KOOPAS)), request
    )
    return sprites
