"""The gymnax interface of CartPole."""

import jax.numpy as jnp
from gymnax.environments import spaces

from popjax_envs.base import MAX_EPISODE_STEPS
from popjax_envs.cartpole.dynamics import BatchedCartPole, CartPoleParams
from popjax_envs.gymnax_wrapper import GymnaxWrapper
from popjax_envs.validation import validate_int


class CartPole(GymnaxWrapper):
    """Gymnasium's CartPole-v1 as a gymnax environment, with episodes of any length.

    Args:
        max_steps: The step limit of an episode, from 1 to 2**24.
    """

    def __init__(self, max_steps: int = 500) -> None:
        max_steps = validate_int("max_steps", max_steps, 1, MAX_EPISODE_STEPS)
        super().__init__(BatchedCartPole(), CartPoleParams(max_steps_in_episode=max_steps))

    def action_space(self, params: CartPoleParams | None = None) -> spaces.Discrete:
        """Returns the actions: 0 pushes left, and 1 pushes right."""
        return spaces.Discrete(self.num_actions)

    def observation_space(self, params: CartPoleParams) -> spaces.Box:
        """Returns the same bounds as Gymnasium declares."""
        high = jnp.array([2 * params.x_threshold, jnp.inf, 2 * params.theta_threshold_radians, jnp.inf])
        return spaces.Box(-high, high, (4,))
