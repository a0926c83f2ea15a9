"""Minimal gymnax environments, which stand in for user-defined ones."""

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces


class QuadraticRewardEnv(environment.Environment):
    """The reward is quadratic with its maximum at action -0.5, and NaN for actions above `nan_threshold`."""

    def __init__(self, step_count=1, noise_std=0.0, nan_threshold=jnp.inf):
        self.step_count, self.noise_std, self.nan_threshold = step_count, noise_std, nan_threshold

    @property
    def default_params(self):
        return environment.EnvParams(max_steps_in_episode=self.step_count)

    def reset_env(self, key, params):
        return jnp.ones(1), environment.EnvState(time=0)

    def step_env(self, key, state, action, params):
        reward = self.noise_std * jax.random.normal(key) - (action[0] + 0.5) ** 2
        reward = jnp.where(action[0] > self.nan_threshold, jnp.nan, reward)
        return jnp.ones(1), state.replace(time=state.time + 1), reward, False, {}

    def action_space(self, params):
        return spaces.Box(-2.0, 2.0, (1,))

    def observation_space(self, params):
        return spaces.Box(0.0, 1.0, (1,))


@struct.dataclass
class DelayedCueState(environment.EnvState):
    cue: jax.Array


class DelayedCueEnv(environment.Environment):
    """The first observation is a cue of -1 or 1. Two steps later, the matching action has reward 1."""

    @property
    def default_params(self):
        return environment.EnvParams(max_steps_in_episode=3)

    def reset_env(self, key, params):
        cue = jax.random.bernoulli(key)
        return jnp.where(cue, 1.0, -1.0)[None], DelayedCueState(0, cue)

    def step_env(self, key, state, action, params):
        reward = 1.0 * ((state.time == 2) & (action == state.cue))
        return jnp.zeros(1), state.replace(time=state.time + 1), reward, False, {}

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(-1.0, 1.0, (1,))
