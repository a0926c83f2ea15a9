"""`config.toml`: a run's settings and its provenance (hardware and package versions)."""

import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from popjax.config.settings import Settings, normalize_keys, validate_settings
from popjax.storage.files import check_format, write_atomically
from popjax.storage.run_directory import CONFIG_FILE
from popjax.utils.setting_types import TomlFloat

FORMAT = 1
MAX_BYTES = 2**23
PROVENANCE_KEYS = "versions", "hardware", "resumes"


def read_provenance(path: Path) -> dict[str, Any]:
    """Returns the file's provenance tables, in the layout of `provenance.Provenance`."""
    tables = {key.lower(): value for key, value in _read_toml(path).items() if isinstance(value, dict)}
    return {key: tables[key] for key in PROVENANCE_KEYS if key in tables}


def read_config(path: Path) -> dict[str, Any]:
    """Returns the settings in a config file, which may contain any subset of them.

    Their names are normalized, and `start` is resolved relative to the file. Their values are not validated.

    Raises:
        ValueError: If the file is not TOML, has an unknown format, or has an unknown or misplaced setting.
    """
    table, metadata_keys = _read_toml(path), ("format", *PROVENANCE_KEYS)
    metadata = {key.lower(): table.pop(key) for key in list(table) if key.lower() in metadata_keys}
    check_format(path, metadata.get("format", FORMAT), FORMAT)
    for name in PROVENANCE_KEYS:
        if not isinstance(section := metadata.get(name, {}), dict):
            raise ValueError(f"{path}: {name} = {section!r:.60} is not a setting; it must be a table")
        if misplaced_keys := [key for key in section if key.lower() in Settings.model_fields]:
            raise ValueError(f"{path}: {misplaced_keys[0]} is in the table [{name}]; move it above that line")
    try:
        settings = normalize_keys(table)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    if "versions" in metadata:  # popjax wrote the file. Up to 0.3.0, it had no `encoding` setting.
        settings.setdefault("encoding", 1)
    if "start" in settings:
        settings["start"] = path.parent / Path(str(settings["start"])).expanduser()
    return settings


def read_run_settings(run_directory: Path) -> Settings:
    """Returns a run's stored settings. They are complete, so no preset of a later version applies."""
    return validate_settings(read_config(run_directory / CONFIG_FILE))


def write_config(path: Path, settings: Settings, provenance: Mapping[str, Any] | None = None) -> None:
    """Writes dotted keys and no table headers, so that a line that a user appends is a top-level setting."""
    tables = {"format": FORMAT, **settings.to_dict()}, provenance or {}
    write_atomically(path, "\n".join("".join(_format_dotted_keys(table)) for table in tables).encode())


def _read_toml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is not a config file: it is over {MAX_BYTES >> 20} MB")
    try:
        return tomllib.loads(path.read_text("utf-8-sig"), parse_float=TomlFloat)
    except ValueError as error:
        raise ValueError(f"{path} is not TOML in UTF-8: {error}") from error


def _format_dotted_keys(table: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in table.items():
        if isinstance(value, Mapping) and value:
            quoted_key = tomli_w.dumps({key: 0}).removesuffix(" = 0\n")
            yield from _format_dotted_keys(value, f"{prefix}{quoted_key}.")
        else:
            yield prefix + tomli_w.dumps({key: value})
