"""The bounded integers of `java.util.Random`, from which the benchmark generates its levels."""

from collections.abc import Callable


def make_java_rng(seed: int) -> Callable[[int], int]:
    """Returns `next_int(bound)`, which yields the same sequence as `new Random(seed).nextInt(bound)`."""
    state = (seed ^ 0x5DEECE66D) % 2**48

    # This is a closure over literals, as attribute and global lookups would cost as much as the arithmetic.
    def next_int(bound: int) -> int:
        nonlocal state
        while True:
            state = (state * 0x5DEECE66D + 11) & (2**48 - 1)
            bits = state >> 17
            if not bound & (bound - 1):  # A power of two takes the highest bits.
                return (bound * bits) >> 31
            value = bits % bound
            if bits - value + bound <= 2**31:  # Rejecting the last, partial interval avoids modulo bias.
                return value

    return next_int
