"""The adapter of `craftax:ID`, and of Craftax's environment objects and wrappers around them."""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

from craftax.craftax_env import make_craftax_env_from_name
from craftax.environment_base.environment_bases import EnvironmentAutoReset, EnvironmentNoAutoReset
from jaxtyping import PyTree

from popjax.envs.craftax import rendering
from popjax.envs.library import LibraryAdapter
from popjax.envs.rendering import Renderer
from popjax.envs.vmapped import KeyData, LibraryBatchedEnv, LibraryStep
from popjax.rollout.spec import ResolvedEnv
from popjax.types import EnvLike, EnvParams, EnvState, LibraryEnv, RawObservation
from popjax_envs.codec import LATEST_ENCODING
from popjax_envs.codec.spaces import read_space
from popjax_envs.codec.specs import Spec
from popjax_envs.gymnax_interop import select_numeric_entries

ENV_IDS = (
    "Craftax-Classic-Symbolic-v1",
    "Craftax-Classic-Pixels-v1",
    "Craftax-Symbolic-v1",
    "Craftax-Pixels-v1",
)
BASE_CLASSES = EnvironmentAutoReset, EnvironmentNoAutoReset
DEFAULTS = {
    "policy": "linear",
    "strategy": "ars",
    "sample": True,
    "normalize": False,
    "population": 32,
    "episodes": 8,
    "generations": 64,
    "seconds": 420,
    "validate_every": 8,
    "with": {"ars": {"sigma": 0.07, "learning_rate": 0.015, "init_scale": 0}},
}
"""A deterministic policy repeats a move that changes nothing, so actions are sampled."""
PIXEL_STEP_SIZES = {"sigma": 0.02, "learning_rate": 0.005, "init_scale": 0}
"""For `ars`. An image has more nonzero inputs, so the same step would change the outputs more."""


class CraftaxBatchedEnv(LibraryBatchedEnv):
    """Craftax has the interface of gymnax 0.x. Its `done` includes the limit `max_timesteps`."""

    has_costly_step = has_costly_reset = True

    @staticmethod
    def call_reset(env: LibraryEnv, key: KeyData, params: EnvParams) -> tuple[RawObservation, EnvState]:
        return (env.reset_env if _has_base_method(env, "reset") else env.reset)(key, params)

    @staticmethod
    def call_step(
        env: LibraryEnv, key: KeyData, state: EnvState, action: PyTree, params: EnvParams
    ) -> LibraryStep:
        """The `step` of an `EnvironmentAutoReset` would generate a new world at every step."""
        step = env.step_env if _has_base_method(env, "step") else env.step
        observation, state, reward, is_done, info = step(key, state, action, params)
        is_timeout = getattr(state, "timestep", 0) >= getattr(params, "max_timesteps", 1)
        flags = is_done & (is_timeout == 0), is_done & is_timeout
        return LibraryStep(observation, state, reward, *flags, info=select_numeric_entries(info))

    @staticmethod
    def read_action_spec(env: LibraryEnv, params: EnvParams) -> Spec:
        return read_space(env.action_space(params), is_action=True, encoding=LATEST_ENCODING)


def _has_base_method(env: LibraryEnv, name: str) -> bool:
    return any(getattr(type(env), name, None) is getattr(cls, name) for cls in BASE_CLASSES)


def _list_layers(env: object) -> list[LibraryEnv]:
    """Returns `env` and the environments inside it. Craftax has no wrapper class, only this convention."""
    attributes = getattr(env, "__dict__", {})
    inner_env = attributes.get("_env", attributes.get("env"))
    return [env] if inner_env is None or isinstance(env, BASE_CLASSES) else [env, *_list_layers(inner_env)]


class CraftaxAdapter(LibraryAdapter):
    """Adapts Craftax and Craftax-Classic. The params are the `EnvParams`."""

    episode_count_multiple = 64

    def accepts(self, env: object) -> bool:
        return isinstance(_list_layers(env)[-1], BASE_CLASSES)

    def list_ids(self) -> list[str]:
        return list(ENV_IDS)

    def list_constructor_options(self, env_id: str) -> Collection[str]:
        env: Any = self.make(env_id, {})
        return list(dataclasses.asdict(env.static_env_params))

    def construct(self, env_id: str, options: dict[str, Any]) -> EnvLike:
        """`options` are fields of the `StaticEnvParams`."""
        package = rendering.CLASSIC_PACKAGE if "Classic" in env_id else rendering.FULL_PACKAGE
        with rendering.bypass_texture_cache(package):
            env = make_craftax_env_from_name(env_id, auto_reset=False)
        changes = {
            name: tuple(value) if isinstance(value, list) else value for name, value in options.items()
        }
        env.static_env_params = env.static_env_params.replace(**changes)
        return env

    def wrap(self, env: LibraryEnv, params: EnvParams, encoding: int) -> ResolvedEnv:
        """Drops a wrapper that batches `num_envs` episodes, as a rollout does that itself."""
        env, *inner_envs = _list_layers(env)
        if "num_envs" in vars(env) and inner_envs:
            return self.wrap(inner_envs[0], params, encoding)
        if batching_env := next((x for x in inner_envs if "num_envs" in vars(x)), None):
            name = type(batching_env).__name__
            raise ValueError(f"env must run one episode, and its {name} runs a batch; remove that wrapper")
        params = env.default_params if params is None else params
        return ResolvedEnv(CraftaxBatchedEnv.from_library(env, params), params)

    def guess_ids(self, env: LibraryEnv, params: EnvParams) -> Iterator[tuple[str, dict[str, Any]]]:
        if type(env).__module__.startswith("craftax."):
            env_id = env.name.replace("-NoAutoReset", "")
            yield from [(env_id, {})] if env_id in ENV_IDS else []

    def infer_settings(self, name: str, env: EnvLike, options: dict[str, Any] | None) -> dict[str, Any]:
        is_image = len(self.resolve(name, env, options, LATEST_ENCODING).env.space_spec.shape) > 1
        return DEFAULTS | ({"with": {"ars": PIXEL_STEP_SIZES}} if is_image else {})

    def make_renderer(self, env: Any) -> Renderer:
        if not rendering.get_package(library_env := _list_layers(env.snapshot.value)[-1]):
            raise ValueError(
                f"env has no drawing: {type(library_env).__name__} is neither of Craftax's games"
            )
        return rendering.CraftaxRenderer()
