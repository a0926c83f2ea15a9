"""The dense layer of the CPU kernel."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

from popjax.utils.loops import get_row
from popjax_envs.lane_ops import fusion_barrier

MAX_REGISTER_INPUT_SIZE = 4
"""This many inputs fit in registers, so they need not be stored first."""
UNROLL_FACTOR = 8
"""Longer unrolled sums are not vectorized, and shorter ones spend their time on the accumulator."""

Activations = Float32[Array, "units lanes"]
Kernel = Float32[Array, "inputs outputs lanes"]


def unrolled_affine(kernel: Kernel, bias: Activations | None, x: Activations) -> Activations:
    """Computes `x @ kernel + bias` row by row, as a multiply and a sum do not compile inside the kernel."""
    input_size = len(x)
    x = fusion_barrier(x) if input_size > MAX_REGISTER_INPUT_SIZE else x

    def add_rows(total: Array | None, first_row: Any, row_count: int) -> Array:
        terms = (get_row(x, first_row + i)[None] * get_row(kernel, first_row + i) for i in range(row_count))
        return functools.reduce(jnp.add, terms, next(terms) if total is None else total)

    def add_block(block_index: Array, total: Array) -> Array:
        return add_rows(total, head_size + block_index * UNROLL_FACTOR, UNROLL_FACTOR)

    head_size = (input_size - 1) % UNROLL_FACTOR + 1 if input_size > 2 * UNROLL_FACTOR else input_size
    total = add_rows(bias, 0, head_size)
    if block_count := (input_size - head_size) // UNROLL_FACTOR:
        total = lax.fori_loop(0, block_count, add_block, total)
    return fusion_barrier(total)
