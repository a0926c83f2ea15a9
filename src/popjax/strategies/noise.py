"""Gaussian noise that is cheap to regenerate from a seed, so that a population need not be stored.

Each value is a hash of the seed and the value's index, looked up in a table of quantiles. This takes only
integer arithmetic, so the result is the same in every batch and on every device.
"""

from collections.abc import Callable
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, PRNGKeyArray, UInt32

from popjax_envs.hashing import mix_bits

Seeds = UInt32[Array, "seeds 2"]
SumChunk = Callable[[Float32[Array, " chunk"], Float32[Array, "chunk size"]], Float32[Array, " total"]]
"""Maps the coefficients and the noise vectors of some seeds to their share of a weighted sum."""

QUANTILE_BITS = 12
"""The table fits in the L1 cache, and extends to 3.7 standard deviations."""
CHUNK_SIZE = 2**20
"""The maximum number of values that `sum_weighted_noise` holds at once, unless one seed has more."""


def sample_seeds(key: PRNGKeyArray, seed_count: int) -> Seeds:
    """Returns `seed_count` random seeds for `generate_noise`."""
    return jax.random.bits(key, (seed_count, 2), jnp.uint32)


def generate_noise(seed: UInt32[Array, "2"], size: int) -> Float32[Array, " size"]:
    """Returns the standard normal vector that `seed` determines."""
    bits = _generate_bits(size, seed[0], seed[1])
    return jnp.asarray(_compute_quantiles()).at[bits >> (32 - QUANTILE_BITS)].get(mode="promise_in_bounds")


def generate_mask(seed: UInt32[Array, "2"], size: int, probability: float) -> Bool[Array, " size"]:
    """Returns Bernoulli samples that are independent of `generate_noise` for the same seed."""
    return _generate_bits(size, seed[1], ~seed[0]) <= jnp.uint32(min(probability, 1) * (2**32 - 1))


def _generate_bits(size: int, offset: UInt32[Array, ""], salt: UInt32[Array, ""]) -> UInt32[Array, " size"]:
    return mix_bits(mix_bits(jnp.arange(size, dtype=jnp.uint32) + offset) ^ salt)


def sum_weighted_noise(
    seeds: Seeds, factors: Float32[Array, " seeds"], size: int, sum_chunk: SumChunk | None = None
) -> Float32[Array, " total"]:
    """Returns the sum over the seeds of `factor * generate_noise(seed, size)`, computed in chunks.

    With `sum_chunk`, which must be linear in the factors, it returns the sum of that function's results.
    """
    sum_chunk = sum_chunk or partial(jnp.matmul, precision="highest")
    chunk_count = -(-len(seeds) // max(1, CHUNK_SIZE // size))
    padding = -len(seeds) % chunk_count
    seeds = jnp.pad(seeds, ((0, padding), (0, 0))).reshape(chunk_count, -1, 2)
    factors = jnp.pad(factors, (0, padding)).reshape(chunk_count, -1)

    def add_chunk(total: Array, chunk: tuple[Seeds, Array]) -> tuple[Array, None]:
        chunk_seeds, chunk_factors = chunk
        noise = jax.vmap(lambda seed: generate_noise(seed, size))(chunk_seeds)
        return total + sum_chunk(chunk_factors, noise), None

    chunk_types = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(1,), (1, size)])
    initial_total = jnp.zeros_like(jax.eval_shape(sum_chunk, *chunk_types))
    return jax.lax.scan(add_chunk, initial_total, (seeds, factors))[0]


@cache
def _compute_quantiles() -> Float32[np.ndarray, " quantiles"]:
    from statistics import NormalDist  # Deferred, as the import is slow and few strategies need it.

    table_size = 2**QUANTILE_BITS
    quantiles = np.array([NormalDist().inv_cdf((index + 0.5) / table_size) for index in range(table_size)])
    return (quantiles / quantiles.std()).astype(np.float32)
