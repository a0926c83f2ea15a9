"""`result.json`: the scores of a finished run."""

import json
import logging
from pathlib import Path
from typing import Any

from popjax.storage.files import check_format, write_atomically
from popjax.storage.run_directory import RESULT_FILE

FORMAT = 1
REQUIRED_KEYS = {"stopped_by", "generations", "validation", "objects", "mean"}

logger = logging.getLogger("popjax")


def write_result(run_directory: Path, summary: dict[str, Any]) -> None:
    """Writes `summary`, which marks the run as finished."""
    content = json.dumps({"format": FORMAT, **summary}, indent=2)
    write_atomically(run_directory / RESULT_FILE, f"{content}\n".encode())


def read_result(run_directory: Path) -> dict[str, Any] | None:
    """Returns the summary, or None if the file is missing or corrupt, in which case `resume` recreates it.

    `compile_seconds` is NaN if the file does not record it.

    Raises:
        UnknownFormatError: If a later version of popjax wrote the file.
    """
    path = run_directory / RESULT_FILE
    try:
        summary = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        summary = None
    if isinstance(summary, dict) and "format" in summary:
        check_format(path, summary["format"], FORMAT)
        if summary.keys() >= REQUIRED_KEYS:
            return {"compile_seconds": float("nan")} | summary
    logger.warning("%s is truncated or corrupt, so the run counts as unfinished.", path)
    return None
