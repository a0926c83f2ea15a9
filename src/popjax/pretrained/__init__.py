"""The policies that ship with popjax, each with the config file that trained it."""

import os
from pathlib import Path

from popjax.utils.names import normalize_name, suggest_name

PREFIX = "pretrained:"
DIRECTORY = Path(__file__).parent


def list_names() -> list[str]:
    """Returns the names that may follow `pretrained:`, in alphabetical order."""
    return sorted(path.stem for path in DIRECTORY.glob("*.safetensors"))


def resolve_path(path: str | os.PathLike, suffix: str) -> Path:
    """Returns `path` expanded, or for `pretrained:NAME` the packaged file `NAME` with `suffix`.

    Raises:
        ValueError: If no pretrained policy has that name.
    """
    if not (normalized_path := normalize_name(path)).startswith(PREFIX):
        return Path(path).expanduser()
    if (name := normalized_path.removeprefix(PREFIX)) not in list_names():
        raise ValueError(f"there is no policy {path}; {suggest_name(name, list_names())}")
    return DIRECTORY / f"{name}{suffix}"
