"""The adapter of `playground:NAME`, and of any `mujoco_playground.MjxEnv`."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import brax.envs
import jax
import numpy as np
from flax.traverse_util import flatten_dict
from mujoco import mjx
from mujoco_playground import MjxEnv, dm_control_suite, locomotion, manipulation, registry, wrapper
from mujoco_playground._src.mjx_env import MENAGERIE_PATH

from popjax.envs.brax.adapter import DEFAULTS, EPISODE_COUNT
from popjax.envs.brax.batched_env import BraxBatchedEnv, EpisodeOptions
from popjax.envs.brax.rendering import MujocoRenderer
from popjax.envs.library import LibraryAdapter
from popjax.envs.rendering import Renderer
from popjax.rollout.spec import ResolvedEnv
from popjax.types import EnvLike, EnvParams, EnvState, LibraryEnv
from popjax_envs.codec import LATEST_ENCODING

SUITES = dm_control_suite, locomotion, manipulation
REQUIRED_CONFIG = {"impl": "jax", "vision": False}
"""Playground's default, Warp, shares its buffers among a whole batch of episodes. `vision` needs Warp."""
DOWNLOAD_COMMAND = 'python -c "from mujoco_playground._src import mjx_env; mjx_env.ensure_menagerie_exists()"'
MAX_SMALL_INPUT_SIZE = 16
SMALL_TASK_DEFAULTS = {"with": {"cma-es": {"population": 32, "sigma": 0.5}}}
"""A swing-up needs a nonlinear policy, which is small enough here for the default strategy and network."""
ROBOT_DEFAULTS = {"strategy": "pgpe", "with": {"pgpe": {"population": 64, "init_scale": 0.1}}}


class PlaygroundBatchedEnv(BraxBatchedEnv):
    """Its params are the `mjx.Model`."""

    model_attribute = "_mjx_model"
    redundant_wrapper_types = *BraxBatchedEnv.redundant_wrapper_types, wrapper.BraxAutoResetWrapper
    randomizing_wrapper_types = (wrapper.BraxDomainRandomizationVmapWrapper,)

    @staticmethod
    def get_default_episode_options(unwrapped_env: LibraryEnv) -> EpisodeOptions:
        config = _get_config(unwrapped_env)
        return EpisodeOptions(**{name: config[name] for name in EpisodeOptions._fields if name in config})


class PlaygroundAdapter(LibraryAdapter):
    """Adapts Playground environments and their wrappers, on MJX's JAX implementation."""

    episode_count_multiple = EPISODE_COUNT

    def accepts(self, env: object) -> bool:
        return isinstance(env, MjxEnv | brax.envs.Wrapper) and isinstance(env.unwrapped, MjxEnv)

    def list_ids(self) -> list[str]:
        return [env_id for suite in SUITES for env_id in suite.ALL_ENVS]

    def list_constructor_options(self, env_id: str) -> Collection[str]:
        return registry.get_default_config(self.get_canonical_id(env_id)).keys()

    def construct(self, env_id: str, options: dict[str, Any]) -> EnvLike:
        if env_id not in dm_control_suite.ALL_ENVS and not MENAGERIE_PATH.exists():
            raise ValueError(
                f"it needs MuJoCo Menagerie's robots; download them from GitHub with {DOWNLOAD_COMMAND}"
            )
        config = registry.get_default_config(env_id)
        for name, expected in REQUIRED_CONFIG.items():
            if (actual := options.get(name, expected)) != expected:
                raise ValueError(
                    f"{name} must be {expected!r}, not {actual!r}, as popjax does not run on Warp"
                )
        overrides = flatten_dict(options, sep=".") | ({"impl": "jax"} if "impl" in config else {})
        return registry.load(env_id, config, overrides)

    def wrap(self, env: LibraryEnv, params: EnvParams, encoding: int) -> ResolvedEnv:
        if _get_config(env.unwrapped).get("vision"):
            raise ValueError("env must have vision = False, not True, as popjax does not run on Warp")
        if not hasattr(env.unwrapped, PlaygroundBatchedEnv.model_attribute):
            params = {}  # The model cannot be replaced, so it has no settable fields.
        elif params is None:
            params = _convert_to_jax(env.mjx_model, env.mj_model)
        return ResolvedEnv(PlaygroundBatchedEnv.from_wrapped(env, params), params)

    def guess_ids(self, env: LibraryEnv, params: EnvParams) -> Iterator[tuple[str, dict[str, Any]]]:
        if not type(env.unwrapped).__module__.startswith("mujoco_playground."):
            return
        config = _get_config(env.unwrapped) | PlaygroundBatchedEnv.get_episode_options(env)._asdict()
        for suite in SUITES:
            for env_id, factory in suite._envs.items():  # Playground has no public mapping to classes.
                if getattr(factory, "func", factory) is type(env.unwrapped):
                    defaults = flatten_dict(suite.get_default_config(env_id).to_dict(), sep=".")
                    names = sorted(defaults.keys() & config.keys() - {"impl", "episode_length"})
                    yield env_id, {x: config[x] for x in names if not np.array_equal(config[x], defaults[x])}

    def infer_settings(self, name: str, env: EnvLike, options: dict[str, Any] | None) -> dict[str, Any]:
        input_size = self.resolve(name, env, options, LATEST_ENCODING).env.space_spec.input_size
        defaults = super().infer_settings(name, env, options) | DEFAULTS
        return defaults | (SMALL_TASK_DEFAULTS if input_size <= MAX_SMALL_INPUT_SIZE else ROBOT_DEFAULTS)

    def make_renderer(self, env: Any) -> Renderer:
        library_env = env.snapshot.value
        step_seconds = library_env.unwrapped.dt * env.get_episode_options(library_env).action_repeat
        return MujocoRenderer(library_env.mj_model, step_seconds, _get_pose)


def _get_config(unwrapped_env: LibraryEnv) -> dict[str, Any]:
    """Returns the environment's config by dotted names. Playground has no public accessor."""
    config = getattr(unwrapped_env, "_config", None)
    return {} if config is None else flatten_dict(config.to_dict(), sep=".")


def _convert_to_jax(model: mjx.Model, mj_model: Any) -> mjx.Model:
    """Returns the model for MJX's JAX implementation, with any changes that a user has made to `model`."""

    def copy_arrays(source: Any, target: Any) -> Any:
        pairs = {
            x.name: (getattr(source, x.name), getattr(target, x.name)) for x in dataclasses.fields(target)
        }
        arrays = {name: pair for name, pair in pairs.items() if isinstance(pair[1], jax.Array)}
        return target.replace(
            **{name: new for name, (new, old) in arrays.items() if np.shape(new) == old.shape}
        )

    if model.impl == mjx.Impl.JAX:
        return model
    jax_model = mjx.put_model(mj_model, impl="jax")
    return copy_arrays(model, jax_model).replace(opt=copy_arrays(model.opt, jax_model.opt))


def _get_pose(state: EnvState) -> Mapping[str, np.ndarray]:
    return {name: getattr(state.data, name) for name in ("qpos", "mocap_pos", "mocap_quat")}
