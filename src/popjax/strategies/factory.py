"""Converts between a strategy's settings and its object, through the registry."""

import dataclasses
from typing import Any

import jax
import numpy as np

from popjax.strategies.base import Strategy
from popjax.strategies.registry import STRATEGIES, StrategyEntry, find_entry


def make_algorithm(name: str, population: int, sigma: float, **options: Any) -> Any:
    """Like `make_strategy`, but also builds a target that is not a `Strategy`, such as that of "a2c".

    A bare prefix, such as "evosax", is passed to its class, whose error message lists the valid names.
    """
    is_bare_prefix = any(entry.prefix == f"{name.strip().lower()}:" for entry in STRATEGIES)
    entry = STRATEGIES.get_entry(f"{name}:" if is_bare_prefix else name)
    option_names = entry.options.model_fields
    if unknown_names := [option for option in options if option not in option_names]:
        hint = f"its options are {', '.join(option_names)}" if option_names else "it has none"
        raise ValueError(f"strategy {name} has no option {unknown_names[0]}; {hint}")
    if entry.prefix:
        options["name"] = name.partition(":")[2].strip()
    return entry.load()(population=population, sigma=sigma, **options)


def make_strategy(name: str, population: int, sigma: float, **options: Any) -> Strategy:
    """Builds a registered strategy. `Strategy.check` validates the values.

    Args:
        name: A name in the registry, such as "cma-es" or "evosax:PGPE", in any letter case.
        population: The number of members in a generation.
        sigma: The initial step size.
        **options: The options that the strategy's registry entry declares.

    Returns:
        The strategy, with its class's defaults for the remaining options.

    Raises:
        ValueError: If `name` or an option is unknown, or if `name` does not select a `Strategy`.
    """
    if not isinstance(strategy := make_algorithm(name, population, sigma, **options), Strategy):
        raise ValueError(f"{name!r} is not an ask-and-tell strategy; use popjax.train(strategy={name!r})")
    return strategy


def describe_strategy(strategy: Any) -> dict[str, Any] | None:
    """Returns the settings from which `make_strategy` builds an equal strategy.

    Args:
        strategy: A `Strategy`, or another result of `make_algorithm`.

    Returns:
        The name under the key "strategy", then `population`, `sigma` and each option that is not None. The
        result is None if the exact class is not registered, or if settings cannot express one of its fields.
    """
    if (entry := find_entry(type(strategy))) is None or _has_undeclared_settings(strategy, entry):
        return None
    fields = {name: getattr(strategy, name) for name in ("population", "sigma", *entry.options.model_fields)}
    settings = {name: _convert_to_setting(value) for name, value in fields.items() if value is not None}
    if None in settings.values():
        return None
    return {"strategy": entry.prefix + strategy.name if entry.prefix else entry.name, **settings}


def _has_undeclared_settings(strategy: Any, entry: StrategyEntry) -> bool:
    """Returns whether a strategy has a non-default value in a field that no setting would restore."""
    declared_names = {"population", "sigma", *entry.options.model_fields, "name" if entry.prefix else None}
    return isinstance(strategy, Strategy) and any(
        not np.array_equal(getattr(strategy, field.name), field.default)  # type: ignore[arg-type]
        for field in dataclasses.fields(strategy)
        if field.name not in declared_names and not field.metadata.get("is_derived")
    )


def _convert_to_setting(value: Any) -> str | float | tuple | None:
    """Returns `value` as a Python scalar or a plain tuple, or None if it is neither."""
    if isinstance(value, np.generic | np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer):
        value = value.tolist()
    return value if isinstance(value, str | int | float) or type(value) is tuple else None
