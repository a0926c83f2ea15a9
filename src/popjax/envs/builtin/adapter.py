"""What the adapters of the built-in environments share."""

import math
from typing import Any, ClassVar

import jax

from popjax.envs.base import EnvAdapter
from popjax.envs.rendering import Renderer
from popjax.rollout.spec import ResolvedEnv
from popjax.types import EnvLike, EnvParams, LibraryEnv
from popjax_envs.base import BatchedEnv, Env

GYMNAX_METHODS = "reset", "step", "reset_env", "step_env", "get_obs", "is_truncated"


def check_positive(params: EnvParams, *names: str) -> None:
    """Raises ValueError if one of these fields is concrete, and is not a positive finite number."""
    for name in names:
        if not isinstance(value := getattr(params, name), jax.core.Tracer) and not 0 < value < math.inf:
            raise ValueError(f"the environment's {name} must be positive and finite, not {value}")


class BuiltinAdapter(EnvAdapter):
    """Uses a `BatchedEnv` directly, so that a run by name does not pay for importing gymnax."""

    episode_count_multiple = 2048
    env_type: ClassVar[type[BatchedEnv]]
    params_type: ClassVar[type]
    renderer_type: ClassVar[type[Renderer]]

    def accepts(self, env: object) -> bool:
        from popjax_envs.gymnax_wrapper import GymnaxWrapper

        # An object that overrides the dynamics is left to the gymnax adapter.
        return isinstance(getattr(env, "batched_env", None), self.env_type) and all(
            getattr(type(env), name, None) is getattr(GymnaxWrapper, name) and name not in vars(env)
            for name in GYMNAX_METHODS
        )

    def make(self, env_id: str, options: dict[str, Any]) -> ResolvedEnv:
        return ResolvedEnv(self.env_type(), self.params_type())

    def wrap(self, env: LibraryEnv, params: EnvParams, encoding: int) -> ResolvedEnv:
        batched_env = env if isinstance(env, BatchedEnv) else env.batched_env
        return ResolvedEnv(batched_env, env.default_params if params is None else params)

    def describe(self, env: LibraryEnv, params: EnvParams) -> dict[str, Any]:
        params = env.default_params if params is None else params
        default_params = self.params_type(max_steps_in_episode=params.max_steps_in_episode)
        is_default = env.batched_env == self.env_type() and params == default_params
        return {"env": self.entry.name} if is_default else {}

    def infer_settings(self, name: str, env: EnvLike, options: dict[str, Any] | None) -> dict[str, Any]:
        return {}

    def make_renderer(self, env: Env) -> Renderer:
        return self.renderer_type()
