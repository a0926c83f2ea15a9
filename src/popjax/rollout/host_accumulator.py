"""Accumulates the summaries and the trajectory of an episode in a worker process, with NumPy."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float32

from popjax.policies.layers import Shape
from popjax.rollout.summaries import Step, combine_values, read_values
from popjax.utils.summary_specs import Summary

TRAJECTORY_KEYS = "trajectory:observations", "trajectory:actions", "trajectory:rewards"
"""The keys in `Scores.info` of a `HostEnv`'s trajectory."""

Inputs = Float32[np.ndarray, " inputs"]


class HostAccumulatorFactory(NamedTuple):
    """Makes an episode's accumulator from its first observation. It is sent to the worker processes.

    Attributes:
        initial_totals: The summaries of an episode that has taken no step.
        trajectory_length: The number of steps to keep. 0 keeps no trajectory.
    """

    summaries: Mapping[str, Summary]
    initial_totals: Mapping[str, Any]
    action_shape: Shape
    action_dtype: np.dtype
    trajectory_length: int

    def __call__(self, observation: Inputs) -> "HostAccumulator":
        return HostAccumulator(self, observation)


class HostAccumulator:
    """The counterpart of `Summarizer.update_totals` for one episode."""

    def __init__(self, factory: HostAccumulatorFactory, observation: Inputs) -> None:
        self._factory, self._totals, self._step_count = factory, factory.initial_totals, 0
        if length := factory.trajectory_length:
            self._observations = np.tile(observation, (length + 1, 1))
            self._actions = np.zeros((length, *factory.action_shape), factory.action_dtype)
            self._rewards = np.zeros(length, np.float32)

    def add_step(self, observation: Inputs, action: Sequence[float], reward: float, info: Mapping) -> None:
        """Adds the results of a step. `action` is the policy's flat output."""
        factory, index = self._factory, self._step_count
        self._step_count += 1
        action_array = np.asarray(action, factory.action_dtype).reshape(factory.action_shape)
        step = Step(None, observation, action_array, np.float32(reward), info)  # type: ignore[arg-type]
        values = read_values(factory.summaries, step, np)
        self._totals = combine_values(factory.summaries, self._totals, values, self._step_count, np)
        if factory.trajectory_length:
            self._observations[index + 1] = observation
            self._actions[index], self._rewards[index] = action_array, reward

    def get_arrays(self) -> dict[str, np.ndarray]:
        """Returns the episode's entries of `Scores.info`."""
        if not self._factory.trajectory_length:
            return dict(self._totals)
        self._observations[self._step_count :] = self._observations[self._step_count]
        trajectory = self._observations, self._actions, self._rewards
        return {**self._totals, **dict(zip(TRAJECTORY_KEYS, trajectory, strict=True))}
