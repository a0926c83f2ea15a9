"""Fixed-point arithmetic in 1/256 pixel, for loops in which floats are too slow.

On a CPU, XLA guards each float minimum, maximum and conversion against NaN. In fixed point, converting a
position to a cell is a single shift.
"""

from typing import TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from popjax_envs.mario.level import CELL_SIZE

FixedPoint = Int32[Array, "..."]
IntOrArray = TypeVar("IntOrArray", int, Array)

FRACTION_BITS = 8
UNITS_PER_PIXEL = 1 << FRACTION_BITS
CELL_SHIFT = FRACTION_BITS + CELL_SIZE.bit_length() - 1


def to_fixed_point(value: Float32[Array, "..."] | float) -> FixedPoint:
    """Rounds `value` to the nearest fixed-point number."""
    return jnp.round(value * UNITS_PER_PIXEL).astype(jnp.int32)


def from_fixed_point(value: FixedPoint) -> Float32[Array, "..."]:
    """Converts `value` to float32."""
    return value.astype(jnp.float32) / UNITS_PER_PIXEL


def multiply_fixed(value: FixedPoint, factor: FixedPoint) -> FixedPoint:
    """Returns the fixed-point product, rounded down."""
    return value * factor >> FRACTION_BITS


def fixed_to_cell(position: FixedPoint) -> Int32[Array, "..."]:
    """Returns the row or column that contains `position`, rounding down."""
    return position >> CELL_SHIFT


def get_standing_y(row: IntOrArray) -> IntOrArray:
    """Returns the fixed-point y of a body that stands on top of `row`."""
    return (row << CELL_SHIFT) - UNITS_PER_PIXEL
