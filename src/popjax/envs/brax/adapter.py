"""The adapter of `brax:NAME`, and of any `brax.envs.Env`."""

import inspect
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import brax.envs
import numpy as np

from popjax.envs.brax import models  # noqa: F401  # Registers the derived fields.
from popjax.envs.brax.batched_env import BraxBatchedEnv, EpisodeOptions
from popjax.envs.brax.rendering import MujocoRenderer
from popjax.envs.library import LibraryAdapter
from popjax.envs.rendering import Renderer
from popjax.rollout.spec import ResolvedEnv
from popjax.types import EnvLike, EnvParams, EnvState, LibraryEnv
from popjax_envs.codec import LATEST_ENCODING

ENV_CLASSES: dict[str, type] = brax.envs._envs
"""Brax has no public list of its environments. This one includes those of `register_environment`."""

EPISODE_COUNT = 32
DEFAULTS = {
    "episodes": 1,
    "generations": 160,
    "seconds": 420,
    "validate_every": 16,
    "validation_episodes": EPISODE_COUNT,
    "test_episodes": EPISODE_COUNT,
}
"""Small budgets, as a core simulates thousands of steps a second. Validation and test share one program."""
ARS_DEFAULTS = {"strategy": "ars", "policy": "linear", "with": {"ars": {"population": 32, "init_scale": 0}}}


class BraxAdapter(LibraryAdapter):
    """Adapts Brax environments and their wrappers. The params are the `brax.System`."""

    episode_count_multiple = EPISODE_COUNT

    def accepts(self, env: object) -> bool:
        """Playground's environments use Brax's wrappers too."""
        return isinstance(env, brax.envs.Env) and isinstance(env.unwrapped, brax.envs.Env)

    def list_ids(self) -> list[str]:
        return list(ENV_CLASSES)

    def list_constructor_options(self, env_id: str) -> Collection[str]:
        keywords = _get_keyword_defaults(ENV_CLASSES[self.get_canonical_id(env_id)])
        return list(dict.fromkeys([*keywords, "backend", "n_frames", *EpisodeOptions._fields]))

    def construct(self, env_id: str, options: dict[str, Any]) -> EnvLike:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Brax System, piplines and environments are not actively")
            return brax.envs.create(env_id, auto_reset=False, **options)

    def wrap(self, env: LibraryEnv, params: EnvParams, encoding: int) -> ResolvedEnv:
        params = getattr(env.unwrapped, "sys", {}) if params is None else params
        return ResolvedEnv(BraxBatchedEnv.from_wrapped(env, params), params)

    def guess_ids(self, env: LibraryEnv, params: EnvParams) -> Iterator[tuple[str, dict[str, Any]]]:
        """Brax's environments store each constructor keyword in an attribute with a leading underscore."""
        attributes, action_repeat = vars(env.unwrapped), BraxBatchedEnv.get_episode_options(env).action_repeat
        for env_id, cls in ENV_CLASSES.items():
            if cls is type(env.unwrapped) and cls.__module__.startswith("brax."):
                options = {
                    name: attributes[f"_{name}"]
                    for name, default in _get_keyword_defaults(cls).items()
                    if not np.array_equal(attributes.get(f"_{name}", default), default)
                }
                yield env_id, options | ({"action_repeat": action_repeat} if action_repeat != 1 else {})

    def infer_settings(self, name: str, env: EnvLike, options: dict[str, Any] | None) -> dict[str, Any]:
        """A walker's bonus for staying upright makes standing still a local optimum, so training omits it."""
        batched_env = self.resolve(name, env, options, LATEST_ENCODING).env
        defaults = super().infer_settings(name, env, options) | DEFAULTS | ARS_DEFAULTS
        return defaults | ({"alive_bonus": bonus} if (bonus := batched_env.get_alive_bonus()) else {})

    def make_renderer(self, env: Any) -> Renderer:
        library_env = env.snapshot.value
        if (model := getattr(getattr(library_env.unwrapped, "sys", None), "mj_model", None)) is None:
            raise ValueError(
                f"env has no drawing: {type(library_env.unwrapped).__name__} has no MuJoCo model"
            )
        step_seconds = float(library_env.dt) * env.get_episode_options(library_env).action_repeat
        return MujocoRenderer(model, step_seconds, _get_pose)


def _get_keyword_defaults(cls: type) -> dict[str, Any]:
    parameters = inspect.signature(cls).parameters.values()
    return {x.name: x.default for x in parameters if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)}


def _get_pose(state: EnvState) -> dict[str, np.ndarray]:
    return {"qpos": state.pipeline_state.q}
