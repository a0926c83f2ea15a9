"""Picklable factories that make an environment from Gymnasium's registry, or by copying an object."""

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from popjax.envs.gymnasium.mujoco import redirect_mujoco_warnings
from popjax.envs.gymnasium.pickling import pickle_env, unpickle_env
from popjax.rollout.host_env import EnvFactory
from popjax.utils.names import suggest_name

MAX_ATARI_FRAME_COUNT = 108_000
"""The standard length limit of an Atari episode, which is 30 minutes."""
IGNORED_OPTIONS = "render_mode", "max_episode_steps", "disable_env_checker"
"""Keywords of `gymnasium.make` that rollouts and replays handle in place of the environment."""
LIBRARIES_BY_EXTRA = {"gym": ("box2d", "pygame"), "atari": ("cv2", "ale_py"), "mujoco": ("mujoco",)}


def find_env_spec(name: str) -> tuple[str, EnvSpec]:
    """Returns the canonical spelling of `name`, and its entry in Gymnasium's registry.

    Args:
        name: ID or MODULE:ID, where MODULE registers the ID. The ID is case-insensitive, and its version
            defaults to the latest.

    Raises:
        ValueError: If the module cannot be imported, or the ID is not registered.
    """
    module, colon, env_id = (part.strip() for part in name.rpartition(":"))
    if module:
        try:
            importlib.import_module(module)
        except (ImportError, TypeError) as error:
            raise ValueError(
                f"cannot import {module}, which should register {env_id}: {error}; "
                "install it, or put its directory on PYTHONPATH"
            ) from error
    if not (spec := _search_registry(env_id)):
        try:
            importlib.import_module("ale_py")  # Registers the Atari games.
        except ImportError:
            if env_id.lower().startswith("ale/") or "noframeskip" in env_id.lower():
                raise _make_missing_extra_error(env_id, "atari") from None
    if not (spec := spec or _search_registry(env_id)):
        suggestion = suggest_name(env_id, gymnasium.registry)
        hint = "" if module else " (gymnasium:MODULE:ID first imports a module that registers it)"
        raise ValueError(f"Gymnasium has no environment {env_id!r:.60}{hint}; {suggestion}")
    return module + colon + spec.id, spec


def _search_registry(env_id: str) -> EnvSpec | None:
    if env_id in gymnasium.registry:
        return gymnasium.registry[env_id]

    def list_aliases(spec: EnvSpec) -> list[str]:
        names = spec.id.lower(), spec.id.lower().removeprefix("ale/")
        return [*names, *(name.removesuffix(f"-v{spec.version}") for name in names)]

    matches = [spec for spec in gymnasium.registry.values() if env_id.lower() in list_aliases(spec)]
    return max(matches, key=lambda spec: spec.version or 0, default=None)


def make_spec_factory(spec: EnvSpec, options: Mapping[str, Any]) -> EnvFactory:
    """Returns a factory for a registered environment, with `options` as keywords of `gymnasium.make`.

    The factory holds the loaded entry point, so it also works in a process whose registry lacks `spec`.
    """
    if options.get("render_mode") == "human":
        raise ValueError("env_options cannot set render_mode to 'human', which would show every episode")
    options = {name: value for name, value in options.items() if name not in IGNORED_OPTIONS}
    entry_point: Any = spec.entry_point
    if entry_point == "ale_py.env:AtariEnv":
        entry_point = "popjax.envs.gymnasium.atari:Atari"
        options = {"obs_type": "grayscale", "frameskip": 4, **options}
    with translate_make_errors(spec.id):
        entry_point = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    kwargs = {**spec.kwargs, **options}
    if kwargs.get("render_mode") == "human":
        kwargs["render_mode"] = None
    spec = dataclasses.replace(spec, entry_point=entry_point, kwargs=kwargs)
    # The default wrappers are redundant: the rollout counts the steps, and calls `reset` before `step`.
    spec = dataclasses.replace(spec, max_episode_steps=None, order_enforce=False, disable_env_checker=True)
    return functools.partial(_make_from_spec, spec)


def _make_from_spec(spec: EnvSpec, render: bool) -> gymnasium.Env:
    with redirect_mujoco_warnings():
        return gymnasium.make(spec, render_mode="rgb_array") if render else gymnasium.make(spec)


def make_copy_factory(env: gymnasium.Env) -> EnvFactory:
    """Returns a factory for copies of `env` in its current state, which keep its `render_mode`."""
    if env.render_mode == "human":
        raise ValueError("render_mode 'human' would show every episode; for replays use 'rgb_array'")
    try:
        pickled_env = _pickle_without_surfaces(env)
        unpickle_env(pickled_env).close()
    except Exception as error:
        raise ValueError(
            f"cannot copy {type(env.unwrapped).__name__} for each worker ({error}); "
            "register it with Gymnasium, and give its name as gymnasium:ID"
        ) from error
    return functools.partial(_make_copy, pickled_env)


def _make_copy(pickled_env: bytes, render: bool) -> gymnasium.Env:
    with redirect_mujoco_warnings():
        return unpickle_env(pickled_env)


def _pickle_without_surfaces(env: gymnasium.Env) -> bytes:
    """Pickles a built-in environment's pygame surfaces as None. A copy recreates them to render."""

    def is_from_pygame(value: object) -> bool:
        items = value if isinstance(value, list) else [value]
        return any(type(item).__module__.startswith("pygame") for item in items)

    attributes, is_builtin = vars(env.unwrapped), type(env.unwrapped).__module__.startswith("gymnasium.")
    surfaces = {name: value for name, value in attributes.items() if is_builtin and is_from_pygame(value)}
    attributes.update(dict.fromkeys(surfaces))
    try:
        return pickle_env(env)
    finally:
        attributes.update(surfaces)


@contextlib.contextmanager
def translate_make_errors(name: str) -> Iterator[None]:
    """Converts any exception from making the environment `name` into a ValueError with a short message."""
    try:
        yield
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        for extra, libraries in LIBRARIES_BY_EXTRA.items():
            if any(library in str(error).lower() for library in libraries):
                raise _make_missing_extra_error(name, extra) from error
        raise ValueError(f"cannot make {name}: {error}") from error
    except Exception as error:
        reason = str(error).partition(" was raised from")[0]  # Gymnasium appends the whole spec.
        raise ValueError(f"cannot make {name}: {type(error).__name__}: {reason}") from error


def _make_missing_extra_error(name: str, extra: str) -> ValueError:
    return ValueError(f'{name} needs the `{extra}` extra: pip install ".[{extra}]" in the popjax directory')
