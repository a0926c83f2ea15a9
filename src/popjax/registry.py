"""The registry type that environments, policies, strategies and back ends share. Imports no JAX."""

import functools
import pkgutil
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any, Generic, TypeVar

import pydantic

from popjax.utils.names import normalize_name, resolve_name

CUSTOM = "custom"
"""The name of an environment, a policy or a strategy that was passed as an object and has no entry."""

SettingValues = Mapping[str, Any]
"""Some or all settings of a run, by name."""


class Options(pydantic.BaseModel, frozen=True, defer_build=True, use_attribute_docstrings=True):
    """The settings of one plug-in. Each field becomes a keyword of `train`, a flag and a config key.

    A field declares its type, its bounds and, in its docstring, its help text. Its default is None, which
    leaves the value to the plug-in.
    """

    @classmethod
    def derive_defaults(cls, settings: SettingValues, overrides: SettingValues) -> dict[str, Any]:
        """Returns the defaults that depend on other settings.

        Args:
            settings: All settings of the run, validated.
            overrides: The settings that the user gave. They take precedence over the result.
        """
        return {}


@dataclass(frozen=True)
class Entry:
    """Describes a plug-in without importing it.

    Attributes:
        name: The value of the setting that selects it. `PREFIX:PLACEHOLDER`, such as "evosax:NAME", selects
            it for every value with that prefix.
        target: The implementation, as "module:attribute".
        summary: One line for `popjax list`.
        options: The settings that it accepts.
        defaults: The default settings of a run that selects it.
    """

    name: str
    target: str
    summary: str
    options: type[Options] = Options
    defaults: SettingValues = field(default_factory=dict, hash=False)

    @property
    def prefix(self) -> str:
        """The name up to and including its colon, or "" if it has none."""
        return self.name[: self.name.find(":") + 1]

    def load(self) -> Any:
        """Imports and returns `target`."""
        return pkgutil.resolve_name(self.target)


def make_choice(*names: str) -> pydantic.BeforeValidator:
    """Returns the validator of an option whose value is one of `names`, in any letter case."""
    return pydantic.BeforeValidator(lambda name: resolve_name("value", name, names))


EntryT = TypeVar("EntryT", bound=Entry)


class Registry(Generic[EntryT]):
    """The plug-ins of one kind: the built-in entries, then those of installed packages.

    Args:
        setting: The setting that selects an entry, such as "strategy".
        entry_point_group: The entry point group under which a package exports an entry.
        builtin_entries: popjax's own entries.
    """

    def __init__(self, setting: str, entry_point_group: str, builtin_entries: Sequence[EntryT]) -> None:
        self.setting, self.entry_point_group = setting, entry_point_group
        self._builtin_entries = builtin_entries

    @functools.cached_property
    def _entries(self) -> dict[str, EntryT]:
        entries = {entry.name: entry for entry in self._builtin_entries}
        entry_type = type(self._builtin_entries[0])
        for entry_point in _find_entry_points().select(group=self.entry_point_group):
            try:
                if not isinstance(entry := entry_point.load(), entry_type):
                    raise TypeError(f"expected an instance of {entry_type.__name__}, got {entry!r:.60}")
                if entries.setdefault(entry.name, entry) is not entry:
                    raise ValueError(f"the name {entry.name!r} is already registered")
            except Exception as error:  # A broken package must not disable the other plug-ins.
                message = f"skipping the {self.setting} plug-in {entry_point.value}: {error}"
                warnings.warn(message, stacklevel=1)
        return entries

    def __iter__(self) -> Iterator[EntryT]:
        """Iterates over the entries in the order of registration."""
        return iter(self._entries.values())

    @property
    def names(self) -> list[str]:
        """The name of each entry."""
        return list(self._entries)

    def get_entry(self, name: str) -> EntryT:
        """Returns the entry that `name` selects, in any letter case and with hyphens or underscores.

        Raises:
            ValueError: If no entry matches. The message suggests the closest name.
        """
        prefix, colon, _ = str(name).partition(":")
        by_prefix = {entry.prefix: entry for entry in self if entry.prefix}
        entry = by_prefix.get(prefix.strip().lower() + colon)
        return entry or self._entries[resolve_name(self.setting, name, self._entries)]

    def find_entry(self, name: str) -> EntryT | None:
        """Like `get_entry`, but returns None for `CUSTOM`."""
        return None if normalize_name(name) == CUSTOM else self.get_entry(name)

    @property
    def option_names(self) -> list[str]:
        """The options of all entries, without duplicates."""
        return list(dict.fromkeys(name for entry in self for name in entry.options.model_fields))

    def get_canonical_name(self, name: str) -> str:
        """Returns `name` as its entry spells it. Text after a prefix is only stripped of white space."""
        if (entry := self.find_entry(name)) is None:
            return CUSTOM
        return entry.prefix + name.partition(":")[2].strip() if entry.prefix else entry.name


_find_entry_points = functools.cache(metadata.entry_points)
