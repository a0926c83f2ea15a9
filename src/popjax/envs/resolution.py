"""Finds the adapter of an environment's name or object, and calls it."""

import contextlib
import difflib
import importlib.util
import re
import sys
from typing import Any

from popjax.envs.base import EnvAdapter, split_params
from popjax.envs.registry import ENVS, EnvEntry
from popjax.envs.task import RunSettings, Task
from popjax.registry import CUSTOM
from popjax.rollout.spec import ResolvedEnv
from popjax.types import EnvLike, EnvParams
from popjax.utils.names import normalize_name
from popjax_envs.base import MAX_EPISODE_STEPS
from popjax_envs.codec import LATEST_ENCODING


def find_adapter(name: str = CUSTOM, env: EnvLike = None) -> EnvAdapter:
    """Returns the adapter of `name`, or if that is "custom", of the object `env`.

    Raises:
        ValueError: If `name` is not registered, its library is not installed, or it is "custom" and `env` is
            None.
        TypeError: If no adapter accepts `env`.
    """
    if name != CUSTOM:
        return _load_adapter(ENVS.get_entry(name))
    if env is None:
        raise ValueError(
            "this needs the environment object of its training run: pass it as `env`, from Python"
        )
    entries = [entry for entry in ENVS if sys.modules.get(entry.object_module)]
    for adapter in map(_load_adapter, entries + [entry for entry in ENVS if not entry.object_module]):
        if adapter.accepts(split_params(env)[0]):
            return adapter
    raise TypeError(f"env must be an environment object for one of {', '.join(ENVS.names)}, not {env!r:.60}")


def _load_adapter(entry: EnvEntry) -> EnvAdapter:
    if not _is_installed(entry):
        command = f'pip install ".[{entry.extra}]"'
        raise ValueError(f"{entry.name} needs the `{entry.extra}` extra: {command} in the popjax directory")
    return entry.load()(entry)


def _is_installed(entry: EnvEntry) -> bool:
    return not entry.extra or importlib.util.find_spec(entry.object_module) is not None


def resolve_env(env: EnvLike, params: EnvParams = None, encoding: int = LATEST_ENCODING) -> ResolvedEnv:
    """Converts a user's environment object. `params` replace those of a pair, and the default ones."""
    if isinstance(env, ResolvedEnv):
        return env if params is None else env._replace(params=params)
    env_object, paired_params = split_params(env)
    adapter = find_adapter(env=(env_object, None))
    return adapter.wrap(env_object, paired_params if params is None else params, encoding)


def make_task(settings: RunSettings, env: EnvLike = None, input_shape: tuple[int, ...] | None = None) -> Task:
    """Returns the task of `settings.env`. The arguments are those of `EnvAdapter.make_task`."""
    return find_adapter(settings.env, env).make_task(settings, env, input_shape)


def describe_env(env: EnvLike) -> dict[str, Any]:
    """Returns the settings of a name or an object, so that a run can be resumed by name where possible."""
    if not isinstance(env, str):
        return _describe_object(env)
    if normalize_name(env).endswith(".toml"):
        raise ValueError(f"env = {env!r:.60}: give a file of settings as --config FILE, or config=FILE")
    if _is_unprefixed_id(normalize_name(env)):
        raise ValueError(f"env = {env!r:.60}: unknown name; {_suggest_prefixed_names(env)}")
    if (name := ENVS.get_canonical_name(env)) == CUSTOM:
        return {"env": CUSTOM}
    adapter = find_adapter(name)
    return {"env": adapter.entry.prefix + adapter.get_canonical_id(name.removeprefix(adapter.entry.prefix))}


def _describe_object(env: EnvLike) -> dict[str, Any]:
    if settings := find_adapter(env=env).describe(*split_params(env)):
        if "max_steps" in settings:
            return {name: value for name, value in settings.items() if value is not None}
        wrapped_env, params = resolve_env(env)
        if (max_steps := wrapped_env.get_step_limit(params)) is not None and max_steps <= MAX_EPISODE_STEPS:
            return settings | {"max_steps": max_steps}
    return {"env": CUSTOM}


def _is_unprefixed_id(name: str) -> bool:
    """Returns whether `name` has the form of a library's ID, such as cartpole-v1 or breakout-minatar."""
    if name in map(normalize_name, ENVS.names) or not re.fullmatch(r"[^:]+-[^:]+", name):
        return False
    return bool(re.search(r"-v\d+$", name)) or not difflib.get_close_matches(name, ENVS.names)


def _suggest_prefixed_names(env_id: str) -> str:
    """Returns the hint for an ID, such as LunarLander-v3, that lacks the prefix of its library."""
    suggestions: list[str] = []
    for entry in filter(_is_installed, ENVS):
        if suggestions and entry.extra:  # Importing an optional library takes seconds.
            continue
        with contextlib.suppress(ImportError):  # A plug-in's library is optional.
            known_ids = _load_adapter(entry).list_ids() if entry.prefix else [entry.name]
            by_spelling = {normalize_name(known_id): known_id for known_id in known_ids}
            matches = difflib.get_close_matches(normalize_name(env_id), by_spelling, n=1, cutoff=0.8)
            suggestions += [repr(entry.prefix + by_spelling[match]) for match in matches]
    if suggestions:
        return f"did you mean {', or '.join(suggestions)}?"
    return f"choose from {', '.join(ENVS.names)}"
