"""The sprite pool: a table of 32 slots, and bit masks over the slots for each sprite's kind and flags."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, ArrayLike, Int32, PyTree, UInt32

from popjax_envs.lane_ops import (
    TABLE_ROW_COUNT as SLOT_COUNT,
    LaneOps,
    Row,
    RowFunction,
    RowSet,
    Table,
    broadcast_along_first_axis,
)
from popjax_envs.mario.bitmask import (
    BitMask,
    bit_to_index,
    count_bits,
    find_nth_bit,
    get_lowest_bit,
    has_any_bit,
    index_to_bit,
    make_low_mask,
    mask_bits,
)
from popjax_envs.mario.collision import SHORT_HEIGHT, TALL_HEIGHT, Flag, Pixels
from popjax_envs.mario.level import CELL_SIZE, COLUMN_COUNT, Kind
from popjax_envs.mario.terrain import to_cell

SpriteFields = dict[str, ArrayLike]
"""Values for some columns of the sprite table."""
SpawnOrder = int | Int32[Array, "..."]
"""The sort key of a spawn among those of its frame."""

KOOPAS = Kind.RED_KOOPA, Kind.GREEN_KOOPA
WALKERS = Kind.GOOMBA, *KOOPAS, Kind.SPIKY
ITEMS = Kind.MUSHROOM, Kind.FIRE_FLOWER

# Checkpoints store these names, and their sorted order is the order of the state's leaves.
_FIELD_DTYPES = {
    **dict.fromkeys(["x", "y", "xa", "ya", "heading"], jnp.float32),
    "rest_y": jnp.float32,  # The y at which a piranha waits in its pipe.
    "timer": jnp.int32,
    "origin": jnp.int32,  # The index of an enemy's spawn point.
    "sensor_column": jnp.int32,  # The sensors show the cell that a sprite occupied before its last update.
    "sensor_row": jnp.int32,
    "priority": jnp.uint32,  # The highest is processed first; see `_compute_priority`.
}

LATE_SPAWN_ORDER = 2 * COLUMN_COUNT * CELL_SIZE
"""Spawn points and cannons derive a `SpawnOrder` from their cell. A frame's later spawns count from here."""


class SpriteHandle(NamedTuple):
    """A reference to one sprite in each lane. `slot` is 0 in a lane that has none."""

    slot: RowSet
    priority: UInt32[Array, "*lanes"]

    def read_fields(self, lane_ops: LaneOps, sprites: "Sprites", *names: str) -> list[Array]:
        """Returns the sprite's value in each of the table columns `names`."""
        index = (self.priority % SLOT_COUNT).astype(jnp.int32)
        return [lane_ops.take(sprites.table[name], index) for name in names]


class SpawnRequest(NamedTuple):
    """A sprite to add to the pool."""

    kind: Kind | Int32[Array, "..."]
    order: SpawnOrder
    fields: Mapping
    """Initial values by table column, including `x` and `y`."""
    winged: Flag | np.bool_ = np.False_


class Sprites(struct.PyTreeNode):
    """Every entity except the player. A sprite is identified by its slot, as a mask with one bit set."""

    table: Table
    kinds: UInt32[Array, "kinds *lanes"]
    """For each `Kind`, the slots that hold such a sprite, dead or alive."""
    present: RowSet
    just_spawned: RowSet
    despawning: RowSet
    """Sprites that are out of range or finished. They stay active until the end of the frame."""
    winged: RowSet
    on_ground: RowSet
    squashed: RowSet
    knocked_out: RowSet
    expired: RowSet
    """Fireballs that have hit something."""
    emerging: RowSet
    """Items that are still rising out of their block."""
    kicked: RowSet
    """Shells with a nonzero heading."""
    carried: RowSet
    held: RowSet
    """The shell that was picked up last. An earlier one stays `carried`, and no longer moves."""
    overflow_count: Int32[Array, "*lanes"]
    """The number of spawns, contacts, attacks and block hits that were dropped at a capacity limit."""

    def get_slots(self, *kinds: Kind) -> RowSet:
        """Returns the slots that hold a sprite of any of `kinds`."""
        slots = self.kinds[kinds[0]]
        return slots | self.get_slots(*kinds[1:]) if kinds[1:] else slots

    def has_kind(self, slot: RowSet, *kinds: Kind) -> Flag:
        """Returns whether the sprite in `slot` is of any of `kinds`."""
        return has_any_bit(self.get_slots(*kinds), slot)

    @property
    def dead(self) -> RowSet:
        """The slots of squashed and knocked-out sprites."""
        return self.squashed | self.knocked_out

    def get_height(self, slot: RowSet) -> Pixels:
        """Returns the hitbox height of a sprite that can be touched or attacked."""
        return jnp.where(self.has_kind(slot, *KOOPAS), TALL_HEIGHT, SHORT_HEIGHT)

    def finish_frame(self) -> Self:
        """Frees the `despawning` slots and clears `just_spawned`."""
        sprites = self.replace(**{name: getattr(self, name) & ~self.despawning for name in _MASK_NAMES})
        return sprites.replace(just_spawned=jnp.zeros_like(sprites.just_spawned))

    def record_overflows(self, dropped_count: Int32[Array, "*lanes"]) -> Self:
        """Adds `dropped_count` to `overflow_count`."""
        return self.replace(overflow_count=self.overflow_count + dropped_count)

    def map_slots(self, lane_ops: LaneOps, slots: RowSet, visit: RowFunction) -> tuple[Self, PyTree]:
        """Applies `LaneOps.map_rows` to `table`, and returns the new pool and the reduced results."""
        table, results = lane_ops.map_rows(slots, visit, self.table)
        return self.replace(table=table), results

    def update_slots(
        self, lane_ops: LaneOps, slots: RowSet, update: Callable[[Row, RowSet], Mapping]
    ) -> Self:
        """Writes the fields that `update(sprite, slot)` returns to each of `slots`."""
        sprites, _ = self.map_slots(lane_ops, slots, lambda sprite, slot: (update(sprite, slot), None))
        return sprites

    def set_fields(self, lane_ops: LaneOps, slots: RowSet, **fields: ArrayLike) -> Self:
        """Writes the same `fields` to each of `slots`."""
        return self.update_slots(lane_ops, slots, lambda *_: fields)

    def query_slots(self, lane_ops: LaneOps, slots: RowSet, query: Callable[[Row, RowSet], PyTree]) -> PyTree:
        """Returns the OR of `query(sprite, slot)` over `slots`. A boolean query yields a slot mask."""
        _, results = self.map_slots(lane_ops, slots, lambda sprite, slot: ({}, query(sprite, slot)))
        return results

    def find_first(self, lane_ops: LaneOps, slots: RowSet) -> SpriteHandle:
        """Returns the sprite with the highest priority among `slots`."""
        _, priority = lane_ops.map_rows(slots, lambda row, _: ({}, row["priority"]), self.table, lax.max)
        return SpriteHandle(slots & index_to_bit(priority % SLOT_COUNT), priority)

    def knock_out(
        self, lane_ops: LaneOps, slots: RowSet, get_velocity: Callable[[Row, RowSet], SpriteFields]
    ) -> Self:
        """Kills the sprites in `slots`, and gives them the `xa` and `ya` that `get_velocity` returns."""
        sprites = self.update_slots(lane_ops, slots, get_velocity)
        cleared = {name: getattr(sprites, name) & ~slots for name in ("winged", "carried", "held")}
        return sprites.replace(knocked_out=sprites.knocked_out | slots, **cleared)

    def _fill_slots(
        self,
        lane_ops: LaneOps,
        frame: Int32[Array, "*lanes"],
        slots: RowSet,
        get_request: Callable[[RowSet], SpawnRequest],
    ) -> Self:
        def fill_slot(_: Row, slot: RowSet) -> tuple[Row, tuple[Flag, Flag]]:
            kind, order, fields, winged = get_request(slot)
            defaults = get_sensor_fields(fields["x"], fields["y"])
            fields = {**defaults, "priority": _compute_priority(frame, order, slot), **fields}
            kinds = broadcast_along_first_axis(np.array(list(Kind), np.int32), slot | slots)
            return fields, (kinds == jnp.int32(kind), jnp.asarray(winged))

        sprites, (kinds, winged) = self.map_slots(lane_ops, slots, fill_slot)
        return sprites.replace(
            kinds=sprites.kinds | kinds,
            winged=sprites.winged | winged,
            present=sprites.present | slots,
            just_spawned=sprites.just_spawned | slots,
        )

    def spawn_one(
        self, lane_ops: LaneOps, frame: Int32[Array, "*lanes"], enabled: Flag, request: SpawnRequest
    ) -> tuple[Self, RowSet]:
        """Adds a sprite where `enabled`, and returns its slot. A full pool records an overflow instead."""
        slot = lane_ops.prevent_fusion(mask_bits(enabled, get_lowest_bit(~self.present)))
        sprites = self.record_overflows((enabled & (slot == 0)).astype(jnp.int32))
        return sprites._fill_slots(lane_ops, frame, slot, lambda _: request), slot

    def spawn_many(
        self,
        lane_ops: LaneOps,
        frame: Int32[Array, "*lanes"],
        pending: BitMask,
        make_request: Callable[[Int32[Array, "..."]], SpawnRequest],
    ) -> Self:
        """Adds `make_request(index)` for each set bit of `pending`, lowest first, until the pool is full."""
        free, has_pending = ~self.present, pending != 0
        last_index = find_nth_bit(free, count_bits(pending) - 1)
        slots = lane_ops.prevent_fusion(mask_bits(has_pending, free & make_low_mask(last_index + 1)))
        sprites = self.record_overflows(count_bits(pending) - count_bits(slots))

        def get_request(slot: RowSet) -> SpawnRequest:
            index = find_nth_bit(pending, count_bits(slots & (slot - 1)))
            return make_request(lane_ops.prevent_fusion(index))

        return sprites._fill_slots(lane_ops, frame, slots, get_request)


_MASK_NAMES = [name for name in Sprites.__annotations__ if name not in ("table", "overflow_count")]


def init_sprites() -> Sprites:
    """Returns an empty pool."""
    table = {name: jnp.zeros(SLOT_COUNT, dtype) for name, dtype in _FIELD_DTYPES.items()}
    masks = {name: jnp.zeros(len(Kind) if name == "kinds" else (), jnp.uint32) for name in _MASK_NAMES}
    return Sprites(table=table, overflow_count=jnp.int32(0), **masks)


def get_sensor_fields(x: Pixels, y: Pixels) -> dict[str, Array]:
    """Returns the fields that make the sensors show a sprite at (`x`, `y`)."""
    return {"sensor_column": to_cell(x), "sensor_row": to_cell(y)}


def _compute_priority(frame: Int32[Array, "*lanes"], order: SpawnOrder, slot: RowSet) -> UInt32[Array, "..."]:
    """A later `frame` has priority, and then a lower `order`. The lowest 5 bits hold the slot index."""
    return ((((frame + 1) << 14) - 1 - order) * SLOT_COUNT + bit_to_index(slot)).astype(jnp.uint32)
