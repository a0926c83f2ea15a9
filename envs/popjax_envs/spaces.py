"""The codec and random actions of a gymnax environment, and a space that gymnax lacks."""

import contextlib

import jax
import jax.numpy as jnp
from gymnax.environments import spaces
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from popjax_envs.codec import LATEST_ENCODING, Codec
from popjax_envs.codec.spaces import read_observation, read_space, sample_action as sample_action
from popjax_envs.gymnax_interop import GymnaxEnv


class ButtonSpace(spaces.Box):
    """A vector of `button_count` booleans, which are true for the pressed buttons."""

    def __init__(self, button_count: int) -> None:
        super().__init__(0, 1, (button_count,), jnp.bool_)

    def sample(self, key: PRNGKeyArray) -> Bool[Array, " buttons"]:
        """Presses each button with probability 0.5."""
        return jax.random.bernoulli(key, shape=self.shape)


def make_codec(env: GymnaxEnv, params: PyTree, observation: PyTree, encoding: int = LATEST_ENCODING) -> Codec:
    """Returns the codec of a gymnax environment.

    Args:
        env: The environment.
        params: Its parameters.
        observation: The observation that a reset returns, or its shapes and dtypes.
        encoding: The version of the encoding. Version 1 ignores the observation space and action masks.
    """
    observation_space = None
    with jax.ensure_compile_time_eval():
        if encoding > 1 and any(x.size == 1 or x.dtype.kind in "iu" for x in jax.tree.leaves(observation)):
            with contextlib.suppress(NotImplementedError, AttributeError):  # This space is optional.
                observation_space = env.observation_space(params)
        action_spec = read_space(env.action_space(params), is_action=True, encoding=LATEST_ENCODING)
        codec = Codec(read_observation(observation, observation_space), action_spec)
    return codec.with_action_mask() if encoding > 1 else codec
