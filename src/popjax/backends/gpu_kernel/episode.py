"""The function that each thread runs, which is one whole episode, and its compiled kernel."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

from popjax.backends.cpu_kernel.layers import unrolled_affine
from popjax.backends.gpu_kernel.compiler import Kernel, UnsupportedError, compile_kernel
from popjax.backends.gpu_kernel.lane_ops import ScalarLaneOps
from popjax.rollout.spec import EpisodeSeeds, EpisodeState, RolloutSpec, Scores
from popjax.types import EnvParams

MAX_WEIGHT_COUNT = 2**15
"""A thread multiplies its weights one by one, so larger networks are faster as XLA's matrix products."""
MAX_REGISTER_WEIGHT_COUNT = 128
"""More weights are reloaded in each step. Hoisted out of the loop, they would spill."""
WEIGHT_ROW_MULTIPLE = 4
"""Rows of weights are padded to 16 bytes, so that a thread loads four at a time."""


def get_padded_size(weight_count: int) -> int:
    """Returns `weight_count`, rounded up to a multiple of `WEIGHT_ROW_MULTIPLE`."""
    return weight_count + -weight_count % WEIGHT_ROW_MULTIPLE


def run_episode(
    spec: RolloutSpec, params: EnvParams, weights: Float32[Array, " padded"], episode: EpisodeSeeds
) -> Scores:
    """Returns the score of one member in one episode."""

    def is_running(loop_state: tuple[EpisodeState, Array]) -> Array:
        _, is_done = loop_state
        return ~is_done

    def run_step(loop_state: tuple[EpisodeState, Array]) -> tuple[EpisodeState, Array]:
        state, _ = loop_state
        is_reloaded = spec.actor.weight_count > MAX_REGISTER_WEIGHT_COUNT
        arrays = spec.actor.unpack_weights(lax.optimization_barrier(weights) if is_reloaded else weights)
        # This is the CPU kernel's dense layer, so that both back ends add in the same order.
        act = functools.partial(spec.actor.act, arrays, affine=unrolled_affine)
        step = spec.step_episode(ScalarLaneOps(), act, params, state)
        return step.episode_state, step.is_done

    state, _ = lax.while_loop(is_running, run_step, (spec.init_episode(episode, params), jnp.bool_(False)))
    return state.score


def get_episode_kernel(spec: RolloutSpec, params: EnvParams) -> Kernel:
    """Returns the cached kernel of `run_episode` for params of these shapes and dtypes.

    Raises:
        UnsupportedError: If the environment or the policy cannot run in a thread.
    """
    leaves, structure = jax.tree.flatten(params)
    types = tuple((aval.shape, aval.dtype, aval.weak_type) for aval in map(jax.typeof, leaves))
    config: Any = jax.config
    tracing_options = config.jax_enable_x64, config.jax_threefry_partitionable, config.jax_default_prng_impl
    result = _compile_episode_kernel(spec, structure, types, tracing_options)
    if isinstance(result, str):
        raise UnsupportedError(result)
    return result


@functools.lru_cache(maxsize=64)
def _compile_episode_kernel(
    spec: RolloutSpec, structure: Any, types: tuple[Any, ...], tracing_options: tuple[Any, ...]
) -> Kernel | str:
    """Returns the kernel, or the message of an `UnsupportedError`, so that a failure is cached too.

    `tracing_options` are the options of JAX that change a jaxpr. They only serve as part of the cache key.
    """
    leaves = [jax.ShapeDtypeStruct(shape, dtype, weak_type=is_weak) for shape, dtype, is_weak in types]
    params = jax.tree.unflatten(structure, leaves)
    weights = jax.ShapeDtypeStruct((get_padded_size(spec.actor.weight_count),), jnp.float32)
    start = jax.eval_shape(lambda params: spec.env.sample_episode(jax.random.key(0), params), params)
    episode: Any = EpisodeSeeds(start, jax.ShapeDtypeStruct((), jnp.uint32))  # type: ignore[arg-type]
    try:
        return compile_kernel(functools.partial(run_episode, spec), params, weights, episode)
    except UnsupportedError as error:
        return str(error)
