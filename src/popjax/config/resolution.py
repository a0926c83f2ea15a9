"""Completes a user's settings with the defaults of `presets.toml` and of the registry entries."""

import fnmatch
import functools
import tomllib
from importlib import resources
from typing import Any

from popjax.config.settings import (
    OPTION_REGISTRIES,
    Settings,
    list_unused_settings,
    merge_settings,
    validate_settings,
)
from popjax.envs.registry import ENVS
from popjax.policies.registry import POLICIES
from popjax.registry import CUSTOM, Registry, SettingValues
from popjax.strategies.registry import STRATEGIES

SETTINGS_SINCE_ENCODING_2 = "alive_bonus", "train_max_steps", "mutations"
"""A config file with encoding 1 predates these, so their defaults would change the run that it describes."""


@functools.cache
def _read_presets() -> dict[str, dict[str, Any]]:
    return tomllib.loads(resources.files("popjax.config").joinpath("presets.toml").read_text("utf-8"))


def _get_entry_defaults(registry: Registry, name: str) -> SettingValues:
    return entry.defaults if (entry := registry.find_entry(name)) else {}


def _accepts(registry: Registry, name: str, options: set[str]) -> bool:
    return options <= registry.get_entry(name).options.model_fields.keys()


def _drop_setting(table: SettingValues, name: str) -> dict[str, Any]:
    """Returns `table` without the key `name`, at any depth."""
    items = ((key, value) for key, value in table.items() if key != name)
    return {key: _drop_setting(value, name) if isinstance(value, dict) else value for key, value in items}


def get_defaults(overrides: SettingValues, inferred_settings: SettingValues | None = None) -> dict[str, Any]:
    """Returns the defaults for the environment, the policy and the strategy that `overrides` selects.

    If `overrides` names only a strategy or only a policy, its entry's defaults may select the other. An
    option that only the general default accepts, such as `hidden`, selects that over the environment's.

    Args:
        overrides: The user's settings, which must include `env`.
        inferred_settings: The defaults from the environment's adapter. The presets override them.
    """
    presets, env = _read_presets(), ENVS.get_canonical_name(overrides["env"])
    env_tables = [table for pattern, table in presets["env"].items() if fnmatch.fnmatchcase(env, pattern)]
    env_layers = _get_entry_defaults(ENVS, env), *env_tables
    inferred = dict(inferred_settings or {})
    env_defaults = functools.reduce(merge_settings, env_layers, inferred)

    def select(registry: Registry, *layers: SettingValues) -> str:
        name, general_name = env_defaults.get(registry.setting), presets["all"][registry.setting]
        options = {option for option in registry.option_names if overrides.get(option)}
        if not name or (not _accepts(registry, name, options) and _accepts(registry, general_name, options)):
            name = general_name
        names = (layer.get(registry.setting) for layer in (overrides, *layers))
        return registry.get_canonical_name(next(filter(None, names), name))

    policy = select(POLICIES, _get_entry_defaults(STRATEGIES, select(STRATEGIES)))
    policy_defaults = dict(_get_entry_defaults(POLICIES, policy))
    strategy = select(STRATEGIES, policy_defaults)
    if (entry := POLICIES.find_entry(policy)) and "hidden" not in entry.options.model_fields:
        policy_defaults["hidden"] = []

    # An inferred scale suits only the inferred policy: from zeros, hidden layers would get no gradient.
    if policy == CUSTOM or policy != inferred.get("policy", policy):
        inferred = _drop_setting(inferred, "init_scale")

    defaults = {"policy": policy, "strategy": strategy}
    strategy_tables = [table.get("with", {}).get(strategy, {}) for table in (inferred, *env_tables)]
    strategy_defaults = _get_entry_defaults(STRATEGIES, strategy)
    skipped_names = "policy", "strategy", "with", *list_unused_settings(strategy)
    if overrides.get("encoding") == 1:
        skipped_names += SETTINGS_SINCE_ENCODING_2
    for layer in presets["all"], strategy_defaults, env_defaults, policy_defaults, *strategy_tables:
        values = {name: value for name, value in layer.items() if name not in skipped_names}
        defaults = merge_settings(defaults, values)
    return defaults


def resolve_settings(overrides: SettingValues, inferred_settings: SettingValues | None = None) -> Settings:
    """Returns the complete, validated settings. The arguments are those of `get_defaults`."""
    if "env" not in overrides:
        raise ValueError("name an environment, such as mario or cartpole, or give a config file that does")
    values = merge_settings(get_defaults(overrides, inferred_settings), overrides)
    target_steps = values.pop("target_steps", None)
    if values.get("fitness") == CUSTOM and "target" not in overrides:
        values.pop("target", None)  # The highest return need not be the highest fitness.
    settings = validate_settings(values)

    derived: dict[str, Any] = {}
    for registry in OPTION_REGISTRIES:
        if entry := registry.find_entry(getattr(settings, registry.setting)):
            derived |= entry.options.derive_defaults(dict(settings), overrides)
    if target_steps and settings.target and settings.max_steps:
        derived.setdefault("target", settings.target * settings.max_steps / target_steps)
    derived = {name: value for name, value in derived.items() if name not in overrides}
    return validate_settings(settings.to_dict() | derived)
