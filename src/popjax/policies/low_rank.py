"""Members that share one weight vector, and perturb each of its matrices by a product of two thin factors.

The method is EGGROLL (Sarkar et al., 2025). `factored.py` evaluates a network without forming its matrices.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from popjax.policies.layers import Shape
from popjax.types import FloatScalar, NamedArrays, Weights
from popjax.utils.flat_arrays import count_elements, flatten_arrays, unflatten_arrays

Noise = Float32[Array, " noise"]
"""One member's standard normal values, in the order of `LowRankLayout.noise_shapes`."""


class LowRankMatrix(NamedTuple):
    """The matrix `shared + left.T @ right`."""

    shared: Float[Array, "rows columns"]
    left: Float[Array, "rank rows"]
    right: Float[Array, "rank columns"]

    def materialize(self) -> Float[Array, "rows columns"]:
        """Returns the matrix as one array."""
        return self.shared + jnp.matmul(self.left.T, self.right, precision="highest")


class LowRankMembers(NamedTuple):
    """Some members of a population, each given by a signed step size and its noise."""

    mean: Weights
    scales: Float32[Array, " members"]
    noise: Float32[Array, "members noise"]


@dataclass(frozen=True)
class LowRankLayout:
    """Maps a noise vector to a perturbation of the weights, in which every element has a variance of 1.

    A two-dimensional array is perturbed by `left.T @ right / sqrt(rank)`. Any other array, such as a bias or
    the kernel of a convolution, has one noise value for each element.

    Attributes:
        weight_shapes: The name and the shape of each trainable array, in the order of the flat vector.
        rank: The number of rows of each factor.
    """

    weight_shapes: tuple[tuple[str, Shape], ...]
    rank: int

    @property
    def noise_shapes(self) -> dict[str, Shape]:
        """The shape of each array's noise. That of a matrix is its two factors side by side."""
        return {
            name: (self.rank, sum(shape)) if len(shape) == 2 else shape for name, shape in self.weight_shapes
        }

    @property
    def noise_size(self) -> int:
        """The length of a noise vector."""
        return count_elements(self.noise_shapes)

    @property
    def member_axes(self) -> dict[str, Any]:
        """For `vmap` over members, the axes of the arrays that `perturb_arrays` changes."""
        matrix_axes = LowRankMatrix._make([None, 0, 0])
        return {name: matrix_axes if len(shape) == 2 else 0 for name, shape in self.weight_shapes}

    def perturb_arrays(
        self, arrays: NamedArrays, scale: FloatScalar, noise: Noise
    ) -> dict[str, Array | LowRankMatrix]:
        """Adds `scale` times the perturbation to the trainable entries of `arrays`, and keeps the others."""
        perturbed: dict[str, Array | LowRankMatrix] = dict(arrays)
        for name, values in unflatten_arrays(noise, self.noise_shapes).items():
            if arrays[name].ndim == 2:
                left, right = jnp.split(values, [len(arrays[name])], axis=-1)
                perturbed[name] = LowRankMatrix(arrays[name], left, scale / math.sqrt(self.rank) * right)
            else:
                perturbed[name] = arrays[name] + scale * values
        return perturbed

    def perturb_weights(self, mean: Weights, scale: FloatScalar, noise: Noise) -> Weights:
        """Returns the result of `perturb_arrays` as a flat vector."""
        arrays = self.perturb_arrays(unflatten_arrays(mean, dict(self.weight_shapes)), scale, noise).values()
        return flatten_arrays([x.materialize() if isinstance(x, LowRankMatrix) else x for x in arrays])

    def sum_perturbations(
        self, coefficients: Float32[Array, " members"], noise: Float32[Array, "members noise"]
    ) -> Weights:
        """Returns the sum of each coefficient times its perturbation, as one contraction for each array."""
        sums, start = [], 0
        for (_, shape), noise_shape in zip(self.weight_shapes, self.noise_shapes.values(), strict=True):
            values = noise[:, start : (start := start + math.prod(noise_shape))]
            if len(shape) == 2:
                left, right = jnp.split(values.reshape(-1, sum(shape)), [shape[0]], axis=-1)
                row_coefficients = jnp.repeat(coefficients / math.sqrt(self.rank), self.rank)
                sums.append(jnp.matmul(left.T * row_coefficients, right, precision="highest"))
            else:
                sums.append(jnp.matmul(coefficients, values, precision="highest"))
        return flatten_arrays(sums)
