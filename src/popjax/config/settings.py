"""The settings of a run: the keywords of `train`, its flags, and the keys of `config.toml`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import pydantic
from pydantic import BeforeValidator, Field

from popjax.backends.registry import BACKENDS, validate_backend
from popjax.envs.registry import ENVS
from popjax.policies.registry import POLICIES
from popjax.registry import CUSTOM, Entry, Options, Registry, SettingValues, make_choice
from popjax.strategies.registry import STRATEGIES
from popjax.utils.model_validation import validate_model
from popjax.utils.names import normalize_name, suggest_name
from popjax.utils.setting_types import (
    Count,
    Float,
    Int,
    LayerSizes,
    parse_env_options,
    parse_fitness,
    parse_ranges,
)
from popjax.utils.summary_specs import SummaryText

BUDGETS = "generations", "evaluations", "seconds"
STOP_RULES = *BUDGETS, "target", "stop_at_goal"
SELECTION_SETTINGS = "fitness", "alive_bonus"
"""The settings that need a strategy that selects among members."""
OPTION_REGISTRIES: tuple[Registry, ...] = ENVS, POLICIES, STRATEGIES
"""The registries whose entries add settings."""

BackendName = Annotated[str, BeforeValidator(validate_backend)]


def _list_choices(*names: str) -> Any:
    return Field(description=f"One of {', '.join(names)}.")


def _allow_custom(parse: Callable[[Any], Any]) -> BeforeValidator:
    """Returns the validator of a setting that a user's function may replace, which is stored as "custom"."""
    return BeforeValidator(
        lambda value: value if isinstance(value, str) and value == CUSTOM else parse(value)
    )


class CommonSettings(Options, frozen=True, extra="forbid"):
    """The settings that every run has. A field's docstring is the help text of its flag."""

    env: Annotated[str, BeforeValidator(ENVS.get_canonical_name)]
    env_options: Annotated[dict[str, Any] | None, BeforeValidator(parse_env_options)] = None
    """Fields of the environment's params, or keywords of its constructor, such as length=1,gravity=5."""
    randomize: Annotated[dict[str, list[Any]] | str | None, _allow_custom(parse_ranges)] = None
    """Ranges from which each training episode draws fields of the params, such as length=0.25..1."""
    policy: Annotated[str, BeforeValidator(POLICIES.get_canonical_name), _list_choices(*POLICIES.names)]
    hidden: LayerSizes
    """Sizes of the hidden layers, such as 10 or 32,16."""
    bias: bool
    """Whether layers have a bias."""
    normalize: bool
    """Whether observations are standardized by their running mean and standard deviation."""
    sample: bool
    """Whether discrete actions are sampled, with the outputs as logits."""
    encoding: Annotated[Int, Field(ge=1, le=2)] = 2
    """The version of the rules that map observations and actions to a network. 1 is that of popjax 0.3.0."""

    strategy: Annotated[str, BeforeValidator(STRATEGIES.get_canonical_name), _list_choices(*STRATEGIES.names)]
    population: Annotated[Count, Field(ge=2)]
    """The number of members in a generation."""
    episodes: Count
    """The number of episodes per member and generation."""
    shared_episodes: bool
    """Whether all members run the same episodes."""
    fitness: Annotated[str, _allow_custom(parse_fitness)] | None = None
    """The statistic of a member's returns that selection uses: mean, median, min or cvar:FRACTION."""
    alive_bonus: Annotated[Float, Field(ge=-1e6, le=1e6)] | None = None
    """The reward per step that selection subtracts from training returns. Reported scores keep it."""
    summaries: SummaryText | None = None
    """What to keep of each episode for the fitness and the report, such as height=max:observation[1]."""
    sigma: Annotated[Float, Field(ge=1e-30, le=1e6)]
    """The initial step size."""
    init_scale: Annotated[Float, Field(ge=0, le=1e6)] | None = None
    """The standard deviation of the initial weights. The default is 0.3; conv uses its initializers."""
    start: Path | None = None
    """A run directory or a policy file with the initial weights."""
    seed: Annotated[Int, Field(ge=0, lt=2**32)]
    """The seed of every random choice."""

    max_steps: Annotated[Count, Field(le=2**24)] | None = None
    """The step limit of an episode, in training and in evaluation."""
    train_max_steps: Annotated[Count, Field(le=2**24)] | None = None
    """The step limit of a training episode, if it is lower than that of validation and test."""
    patience: Annotated[Int, Field(ge=0, lt=2**31)]
    """A training episode times out after this many steps without a new highest return. 0 disables this."""
    validate_every: Count
    """The initial number of generations between validations. The interval grows with the run."""
    validation_episodes: Count | None = None
    """The number of validation episodes. The default depends on the environment."""
    test_episodes: Count | None = None
    """The number of test episodes. The default is 100, or 1000 on Mario."""
    hang_seconds: Annotated[Float, Field(ge=1)] | None = None
    """The timeout of one step or reset in a worker process. The default is 60."""
    device: Annotated[str, make_choice("cpu", "gpu")] | None = None
    """cpu or gpu. The default is the one that is faster for this run."""
    backend: Annotated[BackendName | None, _list_choices("auto (the default)", *BACKENDS.names)] = None
    tensorboard: bool = False
    """Also write the metrics for TensorBoard."""

    generations: Count | None = None
    """Stop after this many generations. This, --evaluations or --seconds replaces the default stop rules."""
    evaluations: Annotated[Int, Field(ge=1)] | None = None
    """Stop before more than this many members have been evaluated."""
    seconds: Annotated[Float, Field(gt=0)] | None = None
    """Stop after this many seconds, including compilation."""
    target: Float | None = None
    """Stop when the validation score reaches this value."""
    stop_at_goal: bool = False
    """Stop when a member first wins an episode."""

    def to_dict(self) -> dict[str, Any]:
        """Returns the settings that are not None, as JSON values."""
        return self.model_dump(mode="json", exclude_none=True)


def _find_option_owners(name: str) -> list[Entry]:
    entries = (entry for registry in OPTION_REGISTRIES for entry in registry)
    return [entry for entry in entries if name in entry.options.model_fields]


def _make_option_field(name: str) -> tuple[Any, Any]:
    """Only the selected entry's model validates an option, as entries may declare one name differently."""
    entries = _find_option_owners(name)
    field = entries[0].options.model_fields[name]
    description = f"{', '.join(entry.name for entry in entries)}: {field.description}"
    return bool | None if field.annotation == bool | None else Any, Field(None, description=description)


def list_options(registry: Registry) -> list[str]:
    """Returns the settings that only entries of `registry` accept."""
    return [name for name in registry.option_names if name not in CommonSettings.model_fields]


_OPTIONS = {name: registry for registry in OPTION_REGISTRIES for name in list_options(registry)}
"""The registry that each option belongs to."""

if TYPE_CHECKING:
    Settings = CommonSettings
else:
    Settings = pydantic.create_model(
        "Settings",
        __base__=CommonSettings,
        __doc__="The common settings, then the options of every registered environment, policy and strategy.",
        __module__=__name__,
        __cls_kwargs__={"use_attribute_docstrings": False},  # A generated class has no source to read.
        **{name: _make_option_field(name) for name in _OPTIONS},
    )

NETWORK_SETTINGS = "policy", "hidden", "bias", "normalize", "sample", "encoding", *list_options(POLICIES)


def validate_settings(values: SettingValues) -> Settings:
    """Parses a complete set of settings.

    Raises:
        ValueError: If a value is missing or invalid, or if the selected entries do not accept an option.
    """
    settings = validate_model(Settings, values)
    options: dict[str, Any] = {}
    for registry in OPTION_REGISTRIES:
        if entry := registry.find_entry(getattr(settings, registry.setting)):
            raw_options = {name: value for name, value in settings if name in entry.options.model_fields}
            options |= dict(validate_model(entry.options, raw_options))
    for name, registry in _OPTIONS.items():
        if name not in options and getattr(settings, name) not in (None, {}, ""):
            owners = " and ".join(owner.name for owner in _find_option_owners(name))
            raise ValueError(f"{name} is a setting of {owners}, not of {getattr(settings, registry.setting)}")
    _check_consistency(settings)
    return settings.model_copy(update=options)


def list_unused_settings(strategy: str) -> tuple[str, ...]:
    """Returns the common settings that have no effect on the strategy with this name."""
    entry = STRATEGIES.find_entry(strategy)
    return SELECTION_SETTINGS if entry and not entry.selects_members else ()


def _check_consistency(settings: Settings) -> None:
    policy, strategy = POLICIES.find_entry(settings.policy), STRATEGIES.find_entry(settings.strategy)
    if strategy and strategy.genome != (genome := policy.genome if policy else "weights"):
        raise ValueError(
            f"policy {settings.policy} does not go with strategy {settings.strategy}: "
            f"the genome of the policy is {genome!r}, and that of the strategy is {strategy.genome!r}"
        )
    for name in list_unused_settings(settings.strategy):
        if (value := getattr(settings, name)) not in (None, 0, "mean"):
            raise ValueError(
                f"{name} = {value} shapes the selection of members; {settings.strategy} has none"
            )
    if policy and settings.hidden and "hidden" not in policy.options.model_fields:
        raise ValueError(f"hidden = {list(settings.hidden)}: policy {settings.policy} has no hidden layers")
    if (budget := settings.evaluations) and budget < settings.population:
        raise ValueError(f"evaluations = {budget} is less than one generation of {settings.population}")


def normalize_keys(values: SettingValues) -> dict[str, Any]:
    """Accepts keys in any letter case, with hyphens or underscores, and omits values that are None."""
    normalized: dict[str, Any] = {}
    for key, value in values.items():
        name = key.lower().replace("-", "_")
        if name not in Settings.model_fields:
            raise ValueError(f"unknown setting {key!r}; {suggest_name(name, Settings.model_fields)}")
        if name in normalized:
            raise ValueError(f"{name} is set twice")
        if value is not None:
            normalized[name] = value
    return normalized


def merge_settings(base: SettingValues, overrides: SettingValues) -> dict[str, Any]:
    """Returns `base` updated with `overrides`.

    A new budget replaces all stop rules of `base`. A new strategy or policy drops the options of the old one.
    """
    common_names = base.keys() & overrides.keys() & {"policy", "strategy"}
    changed = {name for name in common_names if normalize_name(base[name]) != normalize_name(overrides[name])}
    dropped_names = set(STOP_RULES if overrides.keys() & BUDGETS else ())
    if "strategy" in changed:
        dropped_names.update(list_options(STRATEGIES), list_unused_settings(overrides["strategy"]))
    if "policy" in changed:
        dropped_names.update(list_options(POLICIES))
        old, new = POLICIES.find_entry(base["policy"]), POLICIES.find_entry(overrides["policy"])
        if (old and "hidden" in old.defaults) or (new and "hidden" not in new.options.model_fields):
            dropped_names.add("hidden")
    kept = {name: value for name, value in base.items() if name not in dropped_names}
    return kept | merge_env_options(base, overrides)


def merge_env_options(base: SettingValues, overrides: SettingValues) -> dict[str, Any]:
    """Returns `overrides`, with its `env_options` added to those of `base`."""
    old, new = (parse_env_options(values.get("env_options")) for values in (base, overrides))
    # A new setting, such as Mario's `start_mode`, replaces an old option for the field of the same name.
    replaced_names = overrides.keys() & (old or {}).keys() & set(list_options(ENVS))
    kept = {name: value for name, value in (old or {}).items() if name not in replaced_names}
    merged = dict(overrides)
    if old and (new or replaced_names):
        merged["env_options"] = kept | (new or {})
    if new and "max_steps" in base and "max_steps_in_episode" in new:  # `max_steps` would override the field.
        merged.setdefault("max_steps", new["max_steps_in_episode"])
    return merged
