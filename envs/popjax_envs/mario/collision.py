"""Tile collision and gravity, shared by the player and every sprite that collides with tiles."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32

from popjax_envs.lane_ops import LaneOps
from popjax_envs.mario.bitmask import ONE, BitMask, has_any_bit, mask_bits
from popjax_envs.mario.level import CELL_SIZE
from popjax_envs.mario.terrain import (
    CellIndex,
    Neighborhood,
    get_standable_rows,
    intersect_planes,
    row_to_bit,
    to_cell,
    to_pixels,
)

Pixels = Float32[Array, "..."]
Flag = Bool[Array, "..."]

HALF_WIDTH = 4
SHORT_HEIGHT, TALL_HEIGHT = 12.0, 24.0
MAX_SUBSTEP_SIZE = 8
"""A move is split into substeps of at most this many pixels, and ends at the first that is blocked."""

MIN_FALL_SPEED = 1e-30
"""A standing body stays on the ground only while its decaying `ya` is positive, and XLA flushes subnormal
floats to 0."""


class MoveResult(NamedTuple):
    """The result of a move along one axis."""

    position: Pixels
    blocked: Flag
    column: CellIndex
    rows: BitMask
    """With `column`, the cells that blocked the body."""


class _SubstepCarry(NamedTuple):
    position: Pixels
    remaining: Pixels
    blocking_rows: BitMask


def _move_until_blocked(
    lane_ops: LaneOps,
    start: Pixels,
    distance: Pixels,
    probe: Callable[[Pixels, Pixels], BitMask],
    max_substeps: int,
) -> tuple[Pixels, Pixels, BitMask]:
    """Returns the position, substep and rows at which `probe(position, substep)` is first nonzero."""

    def take_substep(carry: _SubstepCarry) -> _SubstepCarry:
        substep = jnp.clip(carry.remaining, -MAX_SUBSTEP_SIZE, MAX_SUBSTEP_SIZE)
        rows = lane_ops.prevent_fusion(mask_bits(substep != 0, probe(carry.position, substep)))
        substep = lane_ops.prevent_fusion(jnp.where(rows == 0, substep, 0))
        return _SubstepCarry(carry.position + substep, carry.remaining - substep, rows)

    carry = _SubstepCarry(start, distance, jnp.zeros_like(start, jnp.uint32))
    position, remaining, rows = lane_ops.repeat_while(
        lambda carry: (carry.remaining != 0) & (carry.blocking_rows == 0), take_substep, carry, max_substeps
    )
    return position, jnp.clip(remaining, -MAX_SUBSTEP_SIZE, MAX_SUBSTEP_SIZE), rows


def get_side_rows(y: Pixels, height: Pixels | float) -> BitMask:
    """Returns the rows that a body probes beside its top, middle and bottom."""
    return row_to_bit(to_cell(y - height)) | row_to_bit(to_cell(y - height / 2)) | row_to_bit(to_cell(y))


def move_horizontally(
    lane_ops: LaneOps,
    neighborhood: Neighborhood,
    x: Pixels,
    y: Pixels,
    height: Pixels | float,
    distance: Pixels,
    stops_at_ledges: Flag | None = None,
) -> MoveResult:
    """Moves a body by `distance` or up to a wall. The cell that contains (`x`, `y`) never blocks it."""
    front = jnp.where(distance > 0, float(HALF_WIDTH), -HALF_WIDTH)
    top, middle, bottom = to_cell(y - height), to_cell(y - height / 2), to_cell(y)
    upper_rows = mask_bits(top != bottom, row_to_bit(top)) | mask_bits(middle != bottom, row_to_bit(middle))
    side_rows, upper_rows = lane_ops.prevent_fusion((get_side_rows(y, height), upper_rows))

    def probe_side(x: Pixels, substep: Pixels) -> BitMask:
        column = to_cell(x + substep + front)
        word = neighborhood.get_word(column)
        rows = intersect_planes(word) & jnp.where(column == to_cell(x), upper_rows, side_rows)
        if stops_at_ledges is not None:
            has_floor = has_any_bit(get_standable_rows(word), row_to_bit(to_cell(y + CELL_SIZE)))
            rows |= mask_bits(stops_at_ledges & ~has_floor, ONE)
        return rows

    x, substep, rows = _move_until_blocked(lane_ops, x, distance, probe_side, max_substeps=2)
    contact_x = jnp.where(
        distance > 0,
        to_pixels(to_cell((x + front) + CELL_SIZE)) - (HALF_WIDTH + 1),
        to_pixels(to_cell(x + front)) + HALF_WIDTH,
    )
    position = lane_ops.prevent_fusion(jnp.where(rows != 0, contact_x, x))
    return MoveResult(position, blocked=rows != 0, column=to_cell(x + substep + front), rows=rows)


def move_vertically(
    lane_ops: LaneOps,
    neighborhood: Neighborhood,
    x: Pixels,
    y: Pixels,
    height: Pixels | float,
    distance: Pixels,
    max_substeps: int,
    landing_offset: float = 0,
) -> MoveResult:
    """Moves a body by `distance` or up to a tile. Platforms block only a fall.

    A body lands at the bottom of the cell that contains `y - landing_offset`.
    """
    center, left, right = to_cell(x), to_cell(x - HALF_WIDTH), to_cell(x + HALF_WIDTH)
    adjacent = jnp.where(left != center, left, right)
    center_word, adjacent_word = lane_ops.prevent_fusion(
        (neighborhood.get_word(center), mask_bits(adjacent != center, neighborhood.get_word(adjacent)))
    )
    falling = distance > 0

    def probe_floor_or_ceiling(y: Pixels, substep: Pixels) -> BitMask:
        def probe_row(get_blocking_rows: Callable[[BitMask], BitMask], row: CellIndex) -> BitMask:
            center_rows = mask_bits(row != to_cell(y), get_blocking_rows(center_word))
            return (center_rows | get_blocking_rows(adjacent_word)) & row_to_bit(row)

        solid_rows = probe_row(intersect_planes, to_cell(y + substep - jnp.where(falling, 0, height)))
        return solid_rows | mask_bits(falling, probe_row(get_standable_rows, to_cell(y + substep + 1)))

    y, _, rows = _move_until_blocked(lane_ops, y, distance, probe_floor_or_ceiling, max_substeps)
    contact_y = jnp.where(
        falling,
        to_pixels(to_cell(y - landing_offset + CELL_SIZE)) - 1,
        to_pixels(to_cell(y - height)) + height,
    )
    column = jnp.where(has_any_bit(intersect_planes(center_word), rows), center, adjacent)
    return MoveResult(jnp.where(rows != 0, contact_y, y), blocked=rows != 0, column=column, rows=rows)


def apply_gravity(ya: Pixels, on_ground: Flag, drag: Pixels | float, gravity: Pixels | float) -> Pixels:
    """Returns `ya` after `drag` and then, for an airborne body, `gravity`."""
    ya = ya * drag
    ya = jnp.where(ya > 0, jnp.maximum(ya, MIN_FALL_SPEED), ya)
    return jnp.where(on_ground, ya, ya + gravity)
