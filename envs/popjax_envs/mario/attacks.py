"""Collisions of shells and fireballs with other sprites."""

from typing import NamedTuple

import jax.numpy as jnp

from popjax_envs.lane_ops import LaneOps, Row, RowSet
from popjax_envs.mario.bitmask import count_bits, has_any_bit, mask_bits
from popjax_envs.mario.collision import SHORT_HEIGHT, Flag
from popjax_envs.mario.contacts import DEAD_BULLET_VELOCITY
from popjax_envs.mario.level import Kind
from popjax_envs.mario.sprite_motion import FIREBALL_HEIGHT, KNOCKBACK_YA
from popjax_envs.mario.sprites import ITEMS, SpriteFields, SpriteHandle, Sprites

MAX_ATTACKERS = 8
ATTACK_RANGE = 16


class _AttackCarry(NamedTuple):
    sprites: Sprites
    pending: RowSet


def resolve_attacks(lane_ops: LaneOps, sprites: Sprites, attacking_shells: RowSet, is_tick: Flag) -> Sprites:
    """Resolves the attacks of shells, then of existing fireballs, then of a fireball that just spawned."""
    shells, fireballs = sprites.get_slots(Kind.SHELL), sprites.get_slots(Kind.FIREBALL)
    just_spawned = sprites.just_spawned
    attackable = sprites.present & ~(sprites.get_slots(*ITEMS) | fireballs | just_spawned)
    attackable = lane_ops.prevent_fusion(attackable)

    def resolve_next_attack(carry: _AttackCarry) -> _AttackCarry:
        sprites, pending = carry
        candidates = pending
        for preferred in ~just_spawned, shells:
            candidates = jnp.where(has_any_bit(pending, preferred), pending & preferred, candidates)
        attacker = sprites.find_first(lane_ops, lane_ops.prevent_fusion(candidates))
        x, y = attacker.read_fields(lane_ops, sprites, "x", "y")
        is_shell = has_any_bit(shells, attacker.slot)
        height = lane_ops.prevent_fusion(jnp.where(is_shell, SHORT_HEIGHT, FIREBALL_HEIGHT))

        def is_in_range(target: Row, slot: RowSet) -> Flag:
            dy = y - target["y"]
            overlaps_horizontally = jnp.abs(x - target["x"]) < ATTACK_RANGE
            return overlaps_horizontally & (-sprites.get_height(slot) < dy) & (dy < height)

        eligible = mask_bits(attacker.slot != 0, attackable & ~sprites.dead & ~attacker.slot)
        targets = sprites.query_slots(lane_ops, lane_ops.prevent_fusion(eligible), is_in_range)
        sprites = lane_ops.run_if(
            targets != 0, lambda sprites: _hit_targets(lane_ops, sprites, attacker, targets), sprites
        )
        return _AttackCarry(sprites, pending & ~attacker.slot & ~sprites.dead)

    attackers = mask_bits(is_tick, (attacking_shells | fireballs) & ~sprites.dead & ~sprites.expired)
    sprites, dropped = lane_ops.repeat_while(
        lambda carry: carry.pending != 0, resolve_next_attack, _AttackCarry(sprites, attackers), MAX_ATTACKERS
    )
    return sprites.record_overflows(count_bits(dropped))


def _hit_targets(lane_ops: LaneOps, sprites: Sprites, attacker: SpriteHandle, targets: RowSet) -> Sprites:
    """A shell that is not held hits `targets` up to the first shell. Other attackers hit only the first."""
    shells, bullets = sprites.get_slots(Kind.SHELL), sprites.get_slots(Kind.BULLET)
    is_shell = has_any_bit(shells, attacker.slot)
    blockers = jnp.where(is_shell & (attacker.slot != sprites.held), targets & shells, targets)
    blocker = sprites.find_first(lane_ops, blockers)
    targets = sprites.query_slots(lane_ops, targets, lambda row, _: row["priority"] >= blocker.priority)
    stopped = mask_bits(blocker.slot != 0, attacker.slot)
    fireproof = sprites.get_slots(Kind.SPIKY) | bullets | sprites.kicked
    (heading,) = attacker.read_fields(lane_ops, sprites, "heading")

    def get_velocity(target: Row, slot: RowSet) -> SpriteFields:
        xa = jnp.where(is_shell & has_any_bit(shells, slot), -2 * target["heading"], 2 * heading)
        is_bullet = has_any_bit(bullets, slot)
        return {
            "xa": jnp.where(is_bullet, DEAD_BULLET_VELOCITY["xa"], xa),
            "ya": jnp.where(is_bullet, DEAD_BULLET_VELOCITY["ya"], KNOCKBACK_YA),
        }

    killed = jnp.where(is_shell, targets | stopped, targets & ~fireproof)
    sprites = sprites.knock_out(lane_ops, killed, get_velocity)
    return sprites.replace(expired=sprites.expired | stopped & ~shells)
