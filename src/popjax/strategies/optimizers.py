"""Optax's optimizers by name."""

from inspect import getmodule
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax

from popjax.utils.names import resolve_name

Optimizer: TypeAlias = str | optax.GradientTransformation
"""The name of an Optax optimizer, or an optimizer object, which has its own learning rate."""

OPTIMIZERS = {name: value for name, value in vars(optax).items() if getmodule(value) is getmodule(optax.adam)}
"""One module defines all the optimizers. Optax also exports transformations, schedules and losses."""


def make_optimizer(optimizer: Optimizer, learning_rate: float) -> optax.GradientTransformation:
    """Builds an optimizer from its name. An optimizer object is returned as is."""
    if isinstance(optimizer, optax.GradientTransformation):
        return optimizer
    return OPTIMIZERS[resolve_name("optimizer", optimizer, OPTIMIZERS)](learning_rate)


def check_optimizer(optimizer: Optimizer, learning_rate: float, weight_count: int) -> None:
    """Raises a ValueError if the optimizer is unknown, stores a random key or needs more than a gradient."""
    init, update = make_optimizer(optimizer, learning_rate)
    weights = jax.ShapeDtypeStruct((weight_count,), jnp.float32)
    message = f"optimizer {optimizer if isinstance(optimizer, str) else 'object'} is not supported"
    state = jax.eval_shape(init, weights)
    if any(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) for leaf in jax.tree.leaves(state)):
        raise ValueError(f"{message}: its state holds a random key, which a checkpoint cannot store")
    try:
        jax.eval_shape(update, weights, state, weights)
    except TypeError as error:
        raise ValueError(f"{message}: its update needs more than a gradient ({error})") from error
