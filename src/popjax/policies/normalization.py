"""Running observation statistics, by Welford's and Chan's updates, which avoid catastrophic cancellation."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32

from popjax.types import Observations, Weights

MEAN_ARRAY_NAME, STD_ARRAY_NAME = "observation.mean", "observation.std"
STATS_ARRAY_NAMES = MEAN_ARRAY_NAME, STD_ARRAY_NAME
"""The names of the statistics among a policy's arrays."""
MAX_Z_SCORE = 5.0
"""Clipping keeps an input that was nearly constant from dominating the others when it changes."""
MIN_RELATIVE_STD = 1e-6
"""An input whose standard deviation is below this multiple of `max(abs(mean), 1)` is not scaled."""

Moments = Float32[Array, "2 inputs *episodes"]
"""The mean of an episode's observations, and the sum of their squared deviations from it."""


def update_moments(moments: Moments, observation: Observations, count: Int32[Array, "*lanes"]) -> Moments:
    """Adds an episode's `count`th observation. If `count < 1`, it precedes the episode and is ignored."""
    delta = jnp.where(count > 0, observation - moments[0], 0)
    mean = moments[0] + delta * (1 / jnp.maximum(count, 1).astype(jnp.float32))
    return jnp.stack([mean, moments[1] + delta * (observation - mean)])


class NormalizationStats(NamedTuple):
    """The statistics of all observations so far."""

    count: Float32[Array, ""]  # type: ignore[assignment]
    """The number of observations, as a float so that it cannot overflow."""
    mean: Float32[Array, " inputs"]
    variance: Float32[Array, " inputs"]
    is_binary: Bool[Array, " inputs"] | None = None
    """Whether an input has only been 0 or 1, as masks and one-hot values are. Such inputs pass unchanged.

    If None, every input is standardized.
    """

    @property
    def std(self) -> Float32[Array, " inputs"]:
        """The standard deviation, or 1 for an input that is nearly constant."""
        std = jnp.sqrt(self.variance)
        return jnp.where(std > MIN_RELATIVE_STD * jnp.maximum(jnp.abs(self.mean), 1), std, 1)

    def get_shift_and_scale(self) -> tuple[Float32[Array, " inputs"], Float32[Array, " inputs"]]:
        """Returns the `mean` and `std` arguments of `normalize`."""
        if self.is_binary is None:
            return self.mean, self.std
        return jnp.where(self.is_binary, 0, self.mean), jnp.where(self.is_binary, 1, self.std)

    def merge_moments(self, moments: Moments, steps: Int32[Array, "*episodes"]) -> "NormalizationStats":
        """Adds the episodes that have at least one step and finite `moments`."""
        is_valid = (steps > 0) & jnp.isfinite(moments).all(axis=(0, 1))
        counts = jnp.append(jnp.where(is_valid, steps, 0).astype(jnp.float32), self.count)
        means, squared_deviations = jnp.where(is_valid, moments, 0).reshape(2, len(self.mean), -1)
        is_binary = self.is_binary
        if is_binary is not None:
            is_binary &= _are_binary(means, squared_deviations, counts[:-1]).all(axis=1)
        means = jnp.column_stack([means, self.mean])
        total = jnp.maximum(counts.sum(), 1)
        # Averaging offsets from one of the means gives a constant input a variance of exactly 0.
        origin = means[:, counts.argmax()]
        mean = origin + ((means - origin[:, None]) * (counts / total)).sum(axis=1)
        between_variance = (jnp.square(means - mean[:, None]) * (counts / total)).sum(axis=1)
        within_variance = squared_deviations.sum(axis=1) / total + self.variance * (self.count / total)
        return NormalizationStats(counts.sum(), mean, within_variance + between_variance, is_binary)


def _are_binary(means: Array, squared_deviations: Array, counts: Array) -> Bool[Array, "inputs episodes"]:
    """The mean square of zeros and ones equals their mean, up to rounding that grows with their count."""
    mean_squares = squared_deviations / jnp.maximum(counts, 1) + jnp.square(means)
    tolerance = jnp.minimum(4 * jnp.finfo(jnp.float32).eps * counts, 0.01)
    return jnp.abs(mean_squares - means) <= tolerance * means


def append_stats(trainable_weights: Weights, stats: NormalizationStats | None) -> Weights:
    """Returns an actor's whole weight vector, which ends with the shift and the scale of `stats`."""
    if stats is None:
        return trainable_weights
    return jnp.concatenate([trainable_weights, *stats.get_shift_and_scale()])


def normalize(observation: Array, mean: Array, std: Array) -> Array:
    """Returns the standardized observation, clipped to `MAX_Z_SCORE`."""
    return jnp.clip((observation - mean) / std, -MAX_Z_SCORE, MAX_Z_SCORE)
