"""Operations on 32-bit masks, which represent sets of sprite slots, tile rows or spawn points."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int32, UInt32

BitMask = UInt32[Array, "..."]
ZERO = np.uint32(0)
ONE = np.uint32(1)


def index_to_bit(index: Int32[Array, "..."]) -> BitMask:
    """Returns a mask with only bit `index` set, or 0 if `index` is outside 0..31."""
    return ONE << index.astype(jnp.uint32)


def bit_to_index(bit: BitMask) -> Int32[Array, "..."]:
    """Returns the index of the only set bit, read from the exponent of its float32 value."""
    exponent = lax.bitcast_convert_type(bit.astype(jnp.int32).astype(jnp.float32), jnp.int32) >> 23
    return (exponent & 0xFF) - 127


def make_low_mask(bit_count: Int32[Array, "..."]) -> BitMask:
    """Returns a mask of the lowest `bit_count` bits, with `bit_count` clamped to 0..32."""
    return index_to_bit(jnp.maximum(bit_count, 0)) - ONE


def has_any_bit(mask: BitMask, bits: BitMask) -> Bool[Array, "..."]:
    """Returns whether any of `bits` is set in `mask`."""
    return mask & bits != 0


def mask_bits(condition: Bool[Array, "..."], bits: BitMask | np.uint32) -> BitMask:
    """Returns `bits` where `condition` is true, and 0 elsewhere."""
    return jnp.where(condition, bits, ZERO)


def count_bits(mask: BitMask) -> Int32[Array, "..."]:
    """Returns the number of set bits."""
    return lax.population_count(mask).astype(jnp.int32)


def get_lowest_bit(mask: BitMask) -> BitMask:
    """Returns `mask` with all but its lowest set bit cleared."""
    return mask & (~mask + ONE)


def find_nth_bit(mask: BitMask, n: Int32[Array, "..."]) -> Int32[Array, "..."]:
    """Returns the index of set bit `n`, counted from 0, by binary search; 31 if there is no such bit."""
    index = jnp.zeros_like(n)
    for stride in 16, 8, 4, 2, 1:
        index += jnp.where(count_bits(mask & (index_to_bit(index + stride) - ONE)) <= n, stride, 0)
    return index
