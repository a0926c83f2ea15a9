"""The pydantic types of settings. Each also parses the text of a command-line flag."""

import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import tomli_w
from pydantic import BeforeValidator, Field

MAX_LIST_LENGTH = 200_000
FITNESS_STATISTICS = "mean", "median", "min"
INTEGER_PATTERN = r"-?\d+(?:[eE]\+?\d{1,2})?"


class TomlFloat(float):
    """The `parse_float` for a config file. Keeps the text, as 1.000 is ambiguous for an integer setting."""

    def __init__(self, text: str) -> None:
        self.text = text


def _parse_integer_list(value: Any) -> tuple[Any, ...]:
    """Accepts one number, an iterable of numbers, or text such as "3,5,10" or "1..100"."""
    if isinstance(value, str):
        _check_no_digit_group(re.search(r"\d+[, ]0\d\d\b", value))
        parts: list[Any] = list(map(_parse_range, value.strip(" ()[]").replace(",", " ").split()))
    else:
        parts = [value if isinstance(value, Iterable) else [value]]
    # Each range is sliced first, as `len` overflows for a very long one.
    if sum(len(part[: MAX_LIST_LENGTH + 1]) for part in parts if isinstance(part, range)) > MAX_LIST_LENGTH:
        raise ValueError(f"the list must have at most {MAX_LIST_LENGTH:,} numbers")
    return tuple(number for part in parts for number in part)


def _parse_range(text: str) -> range:
    """Parses one integer, or an inclusive range such as "1..100" or "1-100"."""
    if not (bounds := re.fullmatch(rf"({INTEGER_PATTERN})(?:(?:\.\.|-)({INTEGER_PATTERN}))?", text)):
        raise ValueError(f"expected integers or ranges, such as 3,5,10 or 1..100, not {text!r:.40}")
    if not (numbers := range(int(float(bounds[1])), int(float(bounds[2] or bounds[1])) + 1)):
        raise ValueError(f"the range {text} is empty")
    return numbers


def _check_no_digit_group(match: re.Match[str] | None) -> None:
    """Raises a ValueError for a match in a list, such as 1,024, that may be one number or two."""
    if match:
        first, second = map(int, re.split("[, ]", match[0]))
        remedy = f"write {1000 * first + second} for one number, or '{first}, {second}' for two"
        raise ValueError(f"{match[0]} is ambiguous: {remedy}")


def _parse_layer_sizes(value: Any) -> tuple[Any, ...]:
    if isinstance(value, str):
        if re.search(r"\d(\.\.|-|x)", value):
            raise ValueError("separate the layer sizes with commas, such as 32,16")
        _check_no_digit_group(re.match(r"\d,\d{3}\b", value.strip()))
    return _parse_integer_list(value)


def parse_env_options(options: Any) -> dict[str, Any] | None:
    """Returns `options` as JSON data, or None if it is empty.

    Args:
        options: A mapping, text such as "continuous=false, obs_type=rgb", or None.

    Raises:
        ValueError: If the text is malformed or ambiguous, or `config.toml` cannot store a value.
    """
    if isinstance(options, str):
        options = {name: _parse_option_value(text) for name, text in _split_pairs("env_options", options)}
    try:
        tomli_w.dumps((options := _convert_arrays(options)) or {})
    except (TypeError, AttributeError):
        raise ValueError("env_options must be a table of numbers, booleans, strings and lists") from None
    options = json.loads(json.dumps(options, default=str)) or None
    if _has_table_list(options):
        raise ValueError("env_options cannot hold a list of tables; pass an environment object instead")
    return options


def _split_pairs(setting: str, text: str) -> list[tuple[str, str]]:
    parts = re.split(r",(?=\s*\w[\w.]*(?:\[-?\d+\])*\s*=)", text)
    pairs = [part.partition("=") for part in parts if part.strip()]
    if not all(separator for _, separator, _ in pairs):
        raise ValueError(f"{setting} must be comma-separated NAME=VALUE pairs, not {text!r:.60}")
    return [(name.strip(), value.strip()) for name, _, value in pairs]


def _convert_arrays(value: Any) -> Any:
    """Replaces each NumPy or JAX array in nested tables and lists with Python numbers."""
    if isinstance(value, Mapping):
        return {name: _convert_arrays(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_convert_arrays, value))
    return value.tolist() if hasattr(value, "tolist") else value


def flatten_table(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the values of nested tables under dotted names."""
    values: dict[str, Any] = {}
    for name, value in table.items():
        is_table = isinstance(value, Mapping)
        values |= flatten_table(value, f"{prefix}{name}.") if is_table else {f"{prefix}{name}": value}
    return values


def parse_ranges(ranges: Any) -> dict[str, list[Any]] | None:
    """Returns `[low, high]` by name as JSON data, or None if `ranges` is empty.

    Args:
        ranges: A mapping from names to pairs, text such as "length=0.25..1, gravity=[5, 15]", or None.

    Raises:
        ValueError: If a value is not a pair.
    """
    if isinstance(ranges, str):
        ranges = dict(_split_pairs("randomize", ranges))
    if not isinstance(ranges, Mapping | None):
        raise ValueError(f"randomize must map names to (low, high), or be a function, not {ranges!r:.60}")
    pairs = {}
    for name, value in flatten_table(_convert_arrays(ranges or {})).items():
        bounds = _parse_bounds(value) if isinstance(value, str) else value
        if not (isinstance(bounds, list) and len(bounds) == 2 and _has_only_numbers(bounds)):
            raise ValueError(
                f"randomize: {name} = {value!r:.60}: expected a range, such as 0.5..2 or [0.5, 2]"
            )
        pairs[name] = json.loads(json.dumps(bounds))
    return pairs or None


def _parse_bounds(text: str) -> Any:
    if len(bounds := re.split(r"\.\.|:", text)) == 2 and "..." not in text:
        return [_parse_option_value(bound.strip()) for bound in bounds]
    return _parse_option_value(text.replace("(", "[").replace(")", "]"))


def _has_only_numbers(value: Any) -> bool:
    return all(map(_has_only_numbers, value)) if isinstance(value, list) else isinstance(value, int | float)


def parse_fitness(name: Any) -> str:
    """Returns the canonical spelling of a statistic, or raises ValueError if `name` is none."""
    statistic, colon, text = (part.strip() for part in str(name).lower().partition(":"))
    if statistic in FITNESS_STATISTICS and not colon:
        return statistic
    if statistic != "cvar":
        choices = f"{', '.join(FITNESS_STATISTICS)}, cvar:FRACTION or a function"
        raise ValueError(f"fitness must be {choices}, not {name!r:.60}")
    if type(fraction := _parse_option_value(text)) not in (int, float) or not 1e-9 <= fraction <= 1:
        raise ValueError(f"fitness needs a fraction in (0, 1] after cvar, as in cvar:0.25, not {name!r:.60}")
    return f"cvar:{float(fraction)!r}"


def _has_table_list(value: Any) -> bool:
    """Returns whether `value` contains a list of tables, which cannot be written to `config.toml`."""
    if isinstance(value, dict):
        return any(map(_has_table_list, value.values()))
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _parse_option_value(text: str) -> Any:
    if re.fullmatch(r"[+-]?\d+(,\d+)+", text):
        remedy = "write a number as 1000 or 0.5, and a list as [1, 2]"
        raise ValueError(f"the comma in the option value {text} is ambiguous: {remedy}")
    if re.fullmatch(r"[+-]?(\.\d+|\d+\.)([eE][+-]?\d+)?", text):  # TOML rejects .5 and 5.
        return float(text)
    literal = text.lower() if text.lower() in ("true", "false") else text
    try:
        return tomllib.loads(f"value = {literal}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def _check_not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number, not a boolean")
    return value


def _parse_integer_text(value: Any) -> Any:
    """Converts scientific notation, and rejects separators whose meaning depends on the locale."""
    if not isinstance(text := value.text if isinstance(value, TomlFloat) else value, str):
        return value
    if re.fullmatch(r"[+-]?[1-9]\d{0,2}([.,]\d{3})+", text := text.strip()):
        remedy = f"write digits only, such as {re.sub('[.,]', '', text)}"
        raise ValueError(f"{text} is ambiguous, as its separator may mark thousands or decimals; {remedy}")
    return float(text) if re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)[eE][+-]?\d+", text) else value


def _check_no_comma(value: Any) -> Any:
    if isinstance(value, str) and re.search(r"\d,\d", value):
        raise ValueError("the comma is ambiguous, as it may mark thousands or decimals; write 1500 or 1.5")
    return value


_NotBool = BeforeValidator(_check_not_bool)
Int = Annotated[int, _NotBool, BeforeValidator(_parse_integer_text)]
Float = Annotated[float, _NotBool, BeforeValidator(_check_no_comma), Field(allow_inf_nan=False)]
Count = Annotated[Int, Field(ge=1, lt=2**31)]
Probability = Annotated[Float, Field(ge=0, le=1)]
IntegerList = BeforeValidator(_parse_integer_list)
LayerSizes = Annotated[tuple[Count, ...], BeforeValidator(_parse_layer_sizes), Field(max_length=16)]
NonEmpty = Field(min_length=1, max_length=MAX_LIST_LENGTH)
