"""Keeps the last observations of a generation, for a strategy that compares members by their behavior."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32, Int32

from popjax.types import Observations
from popjax_envs.lane_ops import fusion_barrier

MAX_ELEMENTS_PER_EPISODE = 400
"""Every episode has its own buffer, so it keeps only a few large observations, but at least one."""

RingBuffer = Float32[Array, "rows inputs *episodes"]
StepCount = Int32[Array, "*episodes"]


def get_ring_buffer_size(observation_count: int, input_size: int) -> int:
    """Returns how many observations each episode keeps, if a strategy needs `observation_count` in total."""
    return min(observation_count, max(1, MAX_ELEMENTS_PER_EPISODE // input_size))


def append_to_ring_buffer(buffer: RingBuffer, observation: Observations, step_count: StepCount) -> RingBuffer:
    """Overwrites the oldest row with an episode's `step_count`th observation, counted from 1."""
    row_indices = np.arange(len(buffer), dtype=np.int32).reshape(-1, *[1] * observation.ndim)
    write_index = fusion_barrier(lax.rem(step_count - 1, np.int32(len(buffer))))
    return jnp.where(row_indices == lax.expand_dims(write_index, (0, 1)), observation[None], buffer)


def get_latest_observations(buffers: RingBuffer, step_counts: StepCount, count: int) -> Observations:
    """Returns the last `count` observations, newest first, as if the episodes ran in sequence.

    If the buffers hold fewer, they are repeated.
    """
    row_count, input_size = buffers.shape[:2]
    buffers, step_counts = buffers.reshape(row_count, input_size, -1), step_counts.ravel()
    # These two arrays and `reverse_indices` count the episodes from the last to the first.
    stored_counts = jnp.clip(step_counts[::-1], 0, row_count)
    cumulative_counts = jnp.cumsum(stored_counts)
    ages = np.arange(count, dtype=np.int32) % jnp.maximum(cumulative_counts[-1], 1)
    reverse_indices = jnp.searchsorted(cumulative_counts, ages, side="right", method="compare_all")
    episode_indices = len(step_counts) - 1 - reverse_indices
    last_steps = step_counts[episode_indices] - 1
    ages_in_episode = ages - (cumulative_counts - stored_counts)[reverse_indices]
    return buffers[(last_steps - ages_in_episode) % row_count, :, episode_indices].T
