"""The settings `summaries` and `descriptor`: their Python forms, and their text. Imports no JAX."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator

from popjax.utils.names import resolve_name

REDUCTIONS = "final", "sum", "mean", "min", "max"
STEP_FIELDS = "state", "observation", "action", "reward", "info"
CUSTOM_TEXT = "custom"
"""The stored value of a setting that holds a function."""
DEFAULT_NAME = "value"
"""The name of a summary that is given as a function or a `Summary` alone."""

_NAME = r"[^\W\d]\w*"
_ACCESSOR = re.compile(r"\.([^\s.,=\[\]]+)|\[(-?\d+|(?:-?\d+)?:(?:-?\d+)?)\]")
_TEXT = re.compile(r"(?P<reduction>\w+)\s*:\s*(?P<path>\S+)(?:\s+in\s+(?P<low>\S+?)\s*\.\.\s*(?P<high>\S+))?")
_SYNTAX = "[NAME=]REDUCTION:PATH[ in LOW..HIGH], such as 'height=max:observation[1] in 0..2'"

Accessor = str | int | slice


@dataclass(frozen=True)
class Summary:
    """One quantity to keep of each episode.

    Attributes:
        value: A path, such as "state.player.x" or "observation[0]", or a function that maps one step of one
            episode to a number or an array. A step has the attributes `state`, `observation`, `action`,
            `reward` and `info`.
        reduction: How the steps' values are combined: "final", "sum", "mean", "min" or "max".
        bounds: For a descriptor, the range `(low, high)` that an archive divides into cells. A vector can
            have a pair for each element.
    """

    value: str | Callable[[Any], Any]
    reduction: str = "final"
    bounds: Any = None

    def __post_init__(self) -> None:
        if isinstance(self.value, str):
            parse_path(self.value)
        elif not callable(self.value):
            raise ValueError(f"a summary's value must be a path or a function, not {self.value!r:.60}")
        object.__setattr__(self, "reduction", resolve_name("reduction", self.reduction, REDUCTIONS))
        object.__setattr__(self, "bounds", None if self.bounds is None else _parse_bounds(self.bounds))


def _parse_bounds(bounds: Any) -> tuple[tuple[float, float], ...]:
    try:
        pairs = bounds if hasattr(bounds[0], "__len__") and not isinstance(bounds[0], str) else [bounds]
        pairs = tuple((float(low), float(high)) for low, high in pairs)
    except (TypeError, ValueError, LookupError):
        pairs = ()
    if not pairs or not all(-math.inf < low < high < math.inf for low, high in pairs):
        raise ValueError(f"bounds must be finite pairs (low, high) with low < high, not {bounds!r:.60}")
    return pairs


def parse_path(path: str) -> list[Accessor]:
    """Splits a path such as "state.legs[0].angle" into its names, indices and slices."""
    root, rest = re.findall(r"(\w*)(.*)", path, re.DOTALL)[0]
    accessors: list[Accessor] = [resolve_name("start of a path", root, STEP_FIELDS)]
    if _ACCESSOR.sub("", rest):
        raise ValueError(f"the path {path!r} may only continue with .NAME, [INDEX] or [START:STOP]")
    for name, index in _ACCESSOR.findall(rest):
        numbers = [int(number) if number else None for number in index.split(":")]
        accessors.append(name or (slice(*numbers) if ":" in index else int(index)))
    return accessors


def parse_summaries(summaries: Any) -> dict[str, Summary]:
    """Returns each summary by name.

    Args:
        summaries: Comma-separated text, a list of such texts, a function, a `Summary`, or a mapping from
            names to any of those. A function alone stands for its final value.

    Raises:
        ValueError: If an item is malformed, or a name is used twice.
    """
    if isinstance(summaries, Mapping):
        if invalid := [name for name in summaries if not re.fullmatch(_NAME, str(name))]:
            raise ValueError(f"a summary's name must be an identifier, not {invalid[0]!r:.60}")
        return {name: _parse_summary(item) for name, item in summaries.items()}
    if callable(summaries) or isinstance(summaries, Summary):
        return {DEFAULT_NAME: _parse_summary(summaries)}
    texts = summaries if isinstance(summaries, list | tuple) else [summaries]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(f"expected a function, a mapping from names to summaries, or the text {_SYNTAX}")
    parsed = {}
    for item in filter(str.strip, ",".join(texts).split(",")):
        name, _, text = (part.strip() for part in item.rpartition("="))
        summary = _parse_summary(text)
        name = name or "_".join(re.findall(r"\w+", f"{summary.reduction} {summary.value}"))
        if name in parsed:
            raise ValueError(f"the name {name!r} is used twice; write NAME= before each summary")
        parsed[name] = summary
    return parse_summaries(parsed)


def _parse_summary(item: Any) -> Summary:
    if not isinstance(item, str):
        return item if isinstance(item, Summary) else Summary(item)
    if not (match := _TEXT.fullmatch(item.strip())):
        raise ValueError(f"expected {_SYNTAX}, not {item.strip()!r:.60}")
    return Summary(match["path"], match["reduction"], match["low"] and (match["low"], match["high"]))


def describe_summaries(summaries: Any) -> str:
    """Returns the canonical text of an argument of `parse_summaries`, or "custom" if it has no text."""
    if isinstance(summaries, str) and summaries == CUSTOM_TEXT:
        return CUSTOM_TEXT
    texts = []
    for name, summary in parse_summaries(summaries).items():
        if callable(summary.value) or len(summary.bounds or ()) > 1:
            return CUSTOM_TEXT
        bounds = " in {}..{}".format(*summary.bounds[0]) if summary.bounds else ""
        texts.append(f"{name}={summary.reduction}:{summary.value}{bounds}")
    return ", ".join(texts)


SummaryText = Annotated[str, BeforeValidator(describe_summaries)]
