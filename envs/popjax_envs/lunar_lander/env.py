"""The gymnax interface of LunarLander."""

import math

import jax.numpy as jnp
from gymnax.environments import spaces

from popjax_envs.base import MAX_EPISODE_STEPS
from popjax_envs.gymnax_wrapper import GymnaxWrapper
from popjax_envs.lunar_lander.dynamics import BatchedLunarLander, LunarLanderParams
from popjax_envs.validation import validate_int


class LunarLander(GymnaxWrapper):
    """Gymnasium's LunarLander-v3 as a gymnax environment, with JAX physics in place of Box2D.

    Args:
        max_steps: The step limit of an episode, from 1 to 2**24.
    """

    def __init__(self, max_steps: int = 1000) -> None:
        max_steps = validate_int("max_steps", max_steps, 1, MAX_EPISODE_STEPS)
        super().__init__(BatchedLunarLander(), LunarLanderParams(max_steps_in_episode=max_steps))

    def action_space(self, params: LunarLanderParams | None = None) -> spaces.Discrete:
        """Returns the actions: 0 is idle, 1 steers left, 2 fires the main engine, and 3 steers right."""
        return spaces.Discrete(self.num_actions)

    def observation_space(self, params: LunarLanderParams | None = None) -> spaces.Box:
        """Returns the same bounds as Gymnasium declares."""
        high = jnp.array([2.5, 2.5, 10, 10, math.tau, 10, 1, 1])
        return spaces.Box((-high).at[6:].set(0), high, (8,))
