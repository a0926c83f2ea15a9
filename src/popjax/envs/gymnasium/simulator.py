"""A Gymnasium environment as a `HostEnv`."""

import contextlib
import copy
import dataclasses
import math
import uuid
from collections.abc import Mapping
from typing import NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
from gymnasium.wrappers import TimeLimit
from jaxtyping import Array, PRNGKeyArray, UInt32

from popjax.backends.host.worker_pool import keep_worker_pool
from popjax.envs.gymnasium import factories, mujoco
from popjax.rollout.host_env import HostEnv
from popjax.types import EnvParams
from popjax_envs.base import MAX_EPISODE_STEPS, SpaceSpec
from popjax_envs.codec import LATEST_ENCODING, Codec, specs
from popjax_envs.codec.spaces import read_space
from popjax_envs.validation import validate_int

DEFAULT_STEP_TIMEOUT_SECONDS = 60.0
DEFAULT_STEP_LIMIT = 10_000
"""For an environment that declares no limit."""
_STATELESS_RESET_NAMES = "classic_control", "toy_text", "box2d.lunar_lander"
STATELESS_RESET_MODULES = tuple(f"gymnasium.envs.{name}" for name in _STATELESS_RESET_NAMES)
"""The modules of environments that are known to carry no state through `reset`."""


class SimulatorParams(NamedTuple):
    """The parameters of a `Simulator`."""

    max_steps_in_episode: int


class Simulator(HostEnv):
    """A Gymnasium environment, in the form that `popjax.evaluate` and `popjax.Trainer` take.

    Each call starts and stops worker processes. Inside `with simulator:`, all calls share one set of them.

    Args:
        env: A Gymnasium ID, or an environment object, which is copied in its current state.
        options: Keyword arguments of `gymnasium.make`, if `env` is an ID.
        hang_seconds: The timeout for one step or reset. The default is 60.

    Attributes:
        is_atari: Whether the environment runs in the Arcade Learning Environment.

    Raises:
        ValueError: If the environment cannot be found, made or copied, or has an unsupported wrapper.
    """

    def __init__(
        self, env: str | gymnasium.Env, options: Mapping | None = None, hang_seconds: float | None = None
    ) -> None:
        if isinstance(env, str):
            options = options or {}
            self.name, env_spec = factories.find_env_spec(env)
            self.factory = factories.make_spec_factory(env_spec, options)
            step_limit = options.get("max_episode_steps") or env_spec.max_episode_steps
            if step_limit in (-1, math.inf):  # Gymnasium uses -1 for no limit.
                step_limit = MAX_EPISODE_STEPS
            elif step_limit is not None:
                step_limit = validate_int("max_episode_steps", step_limit, 1, 2**63)
        else:
            self.name, self.factory = type(env.unwrapped).__name__, factories.make_copy_factory(env)
            limits = (w._max_episode_steps for w in _list_wrappers(env) if isinstance(w, TimeLimit))
            step_limit = self.max_step_limit = min(limits, default=None)
        self.cache_key, self._exit_stack = uuid.uuid4().hex, contextlib.ExitStack()
        self.step_timeout_seconds = hang_seconds or DEFAULT_STEP_TIMEOUT_SECONDS

        with contextlib.closing(self.make()) as instance:
            _check_wrappers(instance)
            has_reward_wrapper = any(isinstance(w, gymnasium.RewardWrapper) for w in _list_wrappers(instance))
            self.mujoco_settings = mujoco.infer_mujoco_settings(instance, has_reward_wrapper)
            self._observation_space, self._action_space = instance.observation_space, instance.action_space
            self._set_codec(LATEST_ENCODING)
            # Some Atari games only deduct points, and to time those episodes out would reward stalling.
            self.is_atari = self.any_reward_is_progress = hasattr(instance.unwrapped, "ale")
            self.has_stateless_reset = type(instance).__module__.startswith(STATELESS_RESET_MODULES)
            self.metadata = instance.metadata
            modes = self.metadata.get("render_modes", ()) if isinstance(env, str) else [instance.render_mode]
            self.can_render = "rgb_array" in modes
            if hasattr(instance, "emulated_frames"):
                self.counter_names = self.info_names = ("frames",)  # type: ignore[misc]
            step_limit = step_limit or getattr(instance, "max_episode_steps", None)
        default_limit = factories.MAX_ATARI_FRAME_COUNT if self.is_atari else DEFAULT_STEP_LIMIT
        self.default_params = SimulatorParams(step_limit or default_limit)

    def __enter__(self) -> "Simulator":
        self._exit_stack.enter_context(keep_worker_pool())
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    @property
    def space_spec(self) -> SpaceSpec:
        return self._space_spec

    def sample_episode(self, key: PRNGKeyArray, params: EnvParams) -> UInt32[Array, ""]:
        return jax.random.bits(key, dtype=jnp.uint32) >> 1

    def with_encoding(self, encoding: int, input_shape: tuple[int, ...] | None = None) -> "Simulator":
        if encoding == self._encoding and input_shape in (None, self.space_spec.shape):
            return self
        simulator = copy.copy(self)
        simulator._set_codec(encoding, input_shape)
        return simulator

    def make(self, render: bool = False) -> gymnasium.Env:
        """Returns an instance like a worker's. The rollout, not the instance, applies the step limit."""
        with factories.translate_make_errors(self.name):
            return self.factory(render)

    def _set_codec(self, encoding: int, input_shape: tuple[int, ...] | None = None) -> None:
        observation = read_space(self._observation_space, is_action=False, encoding=encoding)
        if isinstance(observation, specs.ArraySpec) and len(shape := observation.shape) == 3:
            transposed_shapes = (*shape[1:], shape[0]), (shape[2], *shape[:2])
            if input_shape in transposed_shapes:
                observation = dataclasses.replace(observation, shape=input_shape)
        self.codec = Codec(observation, read_space(self._action_space, is_action=True, encoding=encoding))
        self.codec = self.codec.with_action_mask() if encoding > 1 else self.codec
        self._encoding, self._space_spec = encoding, self.codec.make_space_spec()


def _list_wrappers(env: gymnasium.Env) -> list[gymnasium.Wrapper]:
    return [env, *_list_wrappers(env.env)] if isinstance(env, gymnasium.Wrapper) else []


def _check_wrappers(env: gymnasium.Env) -> None:
    for wrapper in _list_wrappers(env):
        if getattr(wrapper, "update_running_mean", False):
            raise ValueError(
                f"{type(wrapper).__name__} would reset its statistics in each episode; remove it, as popjax "
                "normalizes observations and ranks returns, or set its update_running_mean to False"
            )
