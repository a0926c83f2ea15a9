"""Atomic file writes, and the version check that all stored formats share."""

import os
from pathlib import Path

PathLike = str | os.PathLike


class UnknownFormatError(ValueError):
    """A file has a format version that this version of popjax cannot read."""


def write_atomically(path: Path, content: bytes) -> None:
    """Writes `content`. After a crash or a full disk, `path` has either its old or its whole new content."""
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def check_format(path: Path, actual: object, expected: int) -> None:
    """Raises `UnknownFormatError` unless the format version `actual`, read from `path`, equals `expected`."""
    if str(actual) != str(expected):
        raise UnknownFormatError(f"{path} has format {actual!r}, expected format {expected}; upgrade popjax")
