"""Lookup of names as users type them: in any letter case, with hyphens, underscores or neither."""

import difflib
from collections.abc import Iterable

MAX_LISTED_NAMES = 40


def normalize_name(name: object) -> str:
    """Returns `name` in lower case, with hyphens for underscores and without surrounding white space."""
    return str(name).strip().lower().replace("_", "-")


def _make_lookup_key(name: object) -> str:
    return normalize_name(name).replace("-", "")


def suggest_name(name: object, known_names: Iterable[str]) -> str:
    """Returns the remedy for an unknown `name`: the closest of `known_names`, or else a list of them."""
    names = {_make_lookup_key(known_name): known_name for known_name in known_names}
    if matches := difflib.get_close_matches(_make_lookup_key(name), names, n=1):
        return f"did you mean {names[matches[0]]!r}?"
    suffix = ", ..." if len(names) > MAX_LISTED_NAMES else ""
    return f"choose from {', '.join([*names.values()][:MAX_LISTED_NAMES])}{suffix}"


def resolve_name(setting: str, name: str, known_names: Iterable[str]) -> str:
    """Returns the element of `known_names` that matches `name`.

    Raises:
        ValueError: If none matches. The message names `setting` and suggests the closest name.
    """
    names = {_make_lookup_key(known_name): known_name for known_name in known_names}
    if _make_lookup_key(name) not in names:
        raise ValueError(f"unknown {setting} {name!r}; {suggest_name(name, names.values())}")
    return names[_make_lookup_key(name)]
