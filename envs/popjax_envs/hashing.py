"""An elementwise integer hash, from which lanes derive random numbers without `jax.random`."""

import numpy as np
from jaxtyping import Array, UInt32

GOLDEN_RATIO_32 = np.uint32(0x9E3779B9)
"""2**32 divided by the golden ratio. Its multiples modulo 2**32 are evenly distributed."""


def mix_bits(bits: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """Applies MurmurHash3's 32-bit finalizer to each element."""
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16
