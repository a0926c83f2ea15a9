"""Exposes a `BatchedEnv` through the gymnax interface."""

import jax
import jax.numpy as jnp
from gymnax.environments.environment import Environment
from jaxtyping import Array, ArrayLike, Bool, Float32, PRNGKeyArray

from popjax_envs.base import BatchedEnv, EnvParams, EnvState, Transition
from popjax_envs.lane_ops import LaneOps


# `env` is static and compares by value, so all wrappers of equal environments share one trace.
@jax.jit(static_argnums=0)
def step_single_lane(env: BatchedEnv, state: EnvState, action: Array, params: EnvParams) -> Transition:
    """Advances a single episode by one step, in straight-line code."""
    return env.step(LaneOps(), state, action, params)


class GymnaxWrapper(Environment):
    """A gymnax environment that runs one lane of `batched_env`. A subclass declares the two spaces."""

    def __init__(self, batched_env: BatchedEnv, default_params: EnvParams) -> None:
        self.batched_env = batched_env
        self._params = default_params

    @property
    def default_params(self) -> EnvParams:
        """The parameters that the constructor's arguments determine."""
        return self._params

    @property
    def num_actions(self) -> int:
        """The number of discrete actions or buttons."""
        return self.batched_env.space_spec.output_size

    def reset_env(self, key: PRNGKeyArray, params: EnvParams) -> tuple[Float32[Array, " inputs"], EnvState]:
        """Returns the first observation and state of a random episode."""
        episode = self.batched_env.sample_episode(key, params)
        state = self.batched_env.init_first_decision_state(episode, params)
        return self.get_obs(state, params), state

    def step_env(
        self, key: PRNGKeyArray, state: EnvState, action: ArrayLike, params: EnvParams
    ) -> tuple[Float32[Array, " inputs"], EnvState, Float32[Array, ""], Bool[Array, ""], dict[str, Array]]:
        """Returns `(observation, state, reward, terminated, info)`. It never resets, and ignores `key`."""
        state, reward, terminated, info = step_single_lane(
            self.batched_env, state, jnp.asarray(action), params
        )
        return self.get_obs(state, params), state, reward, terminated, dict(info)

    def get_obs(self, state: EnvState, params: EnvParams = None, key: object = None) -> Float32[Array, " n"]:
        """Returns the flat observation of `state`."""
        return self.batched_env.observe(LaneOps(), state, params)

    def is_terminated(self, state: EnvState, params: EnvParams) -> Bool[Array, ""]:
        """Returns whether `state` is terminal, regardless of the step limit."""
        return self.batched_env.is_terminated(state, params)
