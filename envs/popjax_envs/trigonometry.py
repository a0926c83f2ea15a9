"""Polynomial sine and cosine, which vectorize. On a CPU, `jnp.sin` calls the C library once for each lane."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

from popjax_envs.lane_ops import LaneOps

# Least-squares fits on [-pi, pi], as coefficients of the squared angle in descending order of degree.
_SINE_OVER_ANGLE = -2.0530341e-08, 2.7046173e-06, -0.00019813957, 0.0083326657, -0.16666609, 1.0
_COSINE = 1.7282271e-09, -2.7090963e-07, 2.4771356e-05, -0.0013887891, 0.041666514, -0.49999992, 1.0


def sin_cos(lane_ops: LaneOps, angle: Float32[Array, "..."]) -> tuple[Array, Array]:
    """Returns the sine and cosine of `angle`. The error is below 1e-6 within three revolutions of 0."""
    revolutions = lax.round(angle * (1 / math.tau), lax.RoundingMethod.TO_NEAREST_EVEN)
    angle = lane_ops.prevent_fusion(angle - math.tau * revolutions)
    square = jnp.square(angle)
    sin = angle * _evaluate_polynomial(_SINE_OVER_ANGLE, square)
    return lane_ops.prevent_fusion((sin, _evaluate_polynomial(_COSINE, square)))


def _evaluate_polynomial(coefficients: tuple[float, ...], x: Float32[Array, "..."]) -> Float32[Array, "..."]:
    total = coefficients[0] * x
    for coefficient in coefficients[1:-1]:
        total = (total + coefficient) * x
    return total + coefficients[-1]
