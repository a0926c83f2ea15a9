"""Fitness shaping that handles ties and failures. Higher is better, and a non-finite value is a failure."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32

from popjax.types import Fitness


def mask_failures(fitness: Fitness) -> Fitness:
    """Replaces each failure with minus infinity, so that it ranks last."""
    return jnp.where(jnp.isfinite(fitness), fitness, -jnp.inf)


def compute_finite_min(fitness: Fitness) -> Float32[Array, ""]:
    """Returns the lowest finite fitness, or infinity if every member failed."""
    return fitness.min(where=jnp.isfinite(fitness), initial=jnp.inf)


def impute_failures(fitness: Fitness, floor: Float32[Array, ""]) -> Fitness:
    """Replaces each failure with a finite value just below `floor`, which is safe for arithmetic."""
    return jnp.where(jnp.isfinite(fitness), fitness, floor - 1e-5 * jnp.maximum(jnp.abs(floor), 1e-6))


def is_fitness_constant(fitness: Fitness) -> Bool[Array, ""]:
    """Returns whether all members tie. Failures tie with each other."""
    fitness = mask_failures(fitness)
    return fitness.min() == fitness.max()


def assign_rank_weights(rank_weights: Float32[Array, " members"], costs: Fitness) -> Fitness:
    """Assigns `rank_weights` in order of increasing cost. Ties go by index, which preserves the sum."""
    return jnp.zeros_like(rank_weights).at[jnp.argsort(costs)].set(rank_weights)


def compute_centered_ranks(fitness: Fitness) -> Fitness:
    """Returns ranks scaled to [-0.5, 0.5]. Tied members get the mean of their ranks."""
    fitness = mask_failures(fitness)
    sorted_fitness = jnp.sort(fitness)
    left_index, right_index = (jnp.searchsorted(sorted_fitness, fitness, side) for side in ("left", "right"))
    return (left_index + right_index - len(fitness)).astype(fitness.dtype) / (2 * (len(fitness) - 1))


def standardize_fitness(fitness: Fitness) -> Fitness:
    """Returns values with mean 0 and variance 1, or zeros if all members tie.

    It scales to [0, 1] first, as float32 loses the variance of values that are close together or very large.
    """
    scaled = impute_failures(fitness, compute_finite_min(fitness))
    scaled = (scaled - scaled.min()) / jnp.ptp(scaled)
    return jnp.where(is_fitness_constant(fitness), 0, (scaled - scaled.mean()) / scaled.std())
