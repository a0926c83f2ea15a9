"""Layers for inputs with trailing lane axes. The weights have those axes too, of size 1 if shared."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float32

MAX_UNROLLED_INPUTS = 8
"""Up to this input size, multiply-adds, which fuse with later operations, beat the matrix library."""

Shape = tuple[int, ...]
Kernel = Float32[Array, "inputs outputs *lanes"]
Features = Float32[Array, "_features *lanes"]
"""A layer's input, bias or output."""
Affine = Callable[[Kernel, Features | None, Features], Features]
"""A back end's implementation of `affine`."""


def affine(kernel: Kernel, bias: Features | None, x: Features) -> Features:
    """Returns each lane's `x @ kernel + bias` by multiply-adds, as a GPU rounds a matrix product to TF32."""
    product = (x[:, None] * kernel).sum(axis=0)
    return product if bias is None else product + bias


def matmul_affine(kernel: Kernel, bias: Features | None, x: Features) -> Features:
    """Returns `x @ kernel + bias` without lane axes, for use under `vmap` over lanes that share weights."""
    if len(x) <= MAX_UNROLLED_INPUTS:
        product = functools.reduce(jnp.add, (x[i] * kernel[i] for i in range(len(x))))
    else:
        product = jnp.matmul(x, kernel, precision="highest")
    return product if bias is None else product + bias


def tanh(x: Float32[Array, "..."]) -> Float32[Array, "..."]:
    """Approximates tanh to within 5e-7 with a minimax rational function.

    `jnp.tanh` would take half of a small network's time.
    """
    x = jnp.where(x > 8, 8, x)
    x = jnp.where(x < -8, -8, x)
    x2 = x * x
    numerator = ((x2 + 257.586123) * x2 + 11268.2929) * x2 + 87146.1214
    denominator = (((0.0215528856 * x2 + 20.8552172) * x2 + 2077.19196) * x2 + 40316.9311) * x2 + 87146.1214
    return x * numerator / denominator


def sigmoid(x: Float32[Array, "..."]) -> Float32[Array, "..."]:
    """Approximates the logistic function with `tanh`."""
    return 0.5 + 0.5 * tanh(0.5 * x)
