"""The messages between the training process and a worker process."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int64

from popjax.rollout.host_env import EnvFactory
from popjax_envs.codec import Codec

Jobs = Int64[np.ndarray, "jobs 3"]
"""For each episode: the member's index, the environment's seed, and the seed of sampled actions."""
Leaves = list[np.ndarray]
"""The leaves of a population."""


class ExportedPrograms(NamedTuple):
    """The result of `export_programs`. The programs are serialized by `jax.export`.

    Attributes:
        load_lane: Writes a member's arrays and an initial state into one lane.
        act: Computes every lane's action and next state.
        accumulator_names: The keys, in a score's `info`, of the first arrays of a lane's state.
    """

    load_lane: bytes
    act: bytes
    accumulator_names: tuple[str, ...]


class RolloutRequest(NamedTuple):
    """One rollout. Every worker gets the same request, and takes its jobs from a shared queue.

    Attributes:
        make_env: The `HostEnv`'s `factory`. The four fields after it are its attributes of the same names.
        frame_interval: The number of steps between rendered images. 0 renders none.
        make_accumulator: A `HostAccumulatorFactory`, which a worker imports only if it gets one, or None.
    """

    make_env: EnvFactory
    cache_key: str
    codec: Codec
    has_stateless_reset: bool
    any_reward_is_progress: bool
    programs: ExportedPrograms
    jobs: Jobs
    max_steps: int
    stall_timeout_steps: int | None
    frame_interval: int
    make_accumulator: Any = None


class EpisodeResult(NamedTuple):
    """The outcome of one job.

    Attributes:
        job_index: The episode's row in the request's `jobs`.
        episode_return: The sum of the rewards, or NaN if the actor's output was not finite.
        step_count: The number of actions.
        frame_count: The number of emulator frames, which without an emulator equals `step_count`.
        accumulators: The statistics of the episode's observations, by their key in a score's `info`.
        images: A PNG file for every `frame_interval` steps, and one of the final state.
    """

    job_index: int
    episode_return: float
    step_count: int
    frame_count: int
    accumulators: dict[str, np.ndarray]
    images: list[bytes]
