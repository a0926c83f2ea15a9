"""Checkpoint storage. Orbax writes each checkpoint atomically, to a directory named after its generation."""

import contextlib
import itertools
import json
import logging
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from popjax.storage.files import UnknownFormatError, check_format

FORMAT = 1
RETAINED_CHECKPOINT_COUNT = 2
CHECKPOINT_NAME = re.compile(r"0|[1-9][0-9]*")
TEMPORARY_NAME = re.compile(r"[0-9]+\.(removed|orbax-checkpoint-tmp(-[0-9]+)?)")
ORBAX_UNSAFE_PATH = re.compile(r"[\[*?\\\ud800-\udfff]|\w\w:/")
"""Orbax reads these as a glob pattern, a separator or a URL scheme, or cannot encode them in UTF-8."""

logger = logging.getLogger("popjax")


class Checkpoint(NamedTuple):
    """Named arrays, and metadata that must be JSON-serializable."""

    arrays: Mapping[str, np.ndarray]
    metadata: Mapping[str, Any]


def save_checkpoint(directory: Path, generation: int, checkpoint: Checkpoint) -> None:
    """Writes `checkpoint`, and removes old checkpoints and the temporary directories of crashed writes.

    Raises:
        OSError: If the write fails. Earlier checkpoints remain intact.
    """
    directory.mkdir(exist_ok=True)
    _remove_temporary_directories(directory)
    path = directory / str(generation)
    if _is_orbax_checkpoint(path):  # It is damaged, and `load_latest_checkpoint` skipped it.
        _remove_checkpoint(path)
    elif os.path.lexists(path):  # popjax did not create it, so it is preserved under another name.
        backup_paths = (directory / f"{generation}.replaced-{index}" for index in itertools.count(1))
        path.rename(next(itertools.filterfalse(os.path.lexists, backup_paths)))
    metadata_json = json.dumps({"format": FORMAT, **checkpoint.metadata})
    arrays = {**checkpoint.arrays, "about": np.frombuffer(metadata_json.encode(), np.uint8)}
    try:
        with _open_checkpointer(path) as (checkpointer, safe_path):
            checkpointer.save(safe_path, arrays | {"checksum": np.array(_compute_checksum(arrays))})
    except (ValueError, OSError) as error:
        _remove_temporary_directories(directory)
        reason = "the disk is full" if "No space left" in str(error) else str(error).partition("\n")[0][:200]
        raise OSError(f"could not write the checkpoint {path}: {reason}") from error
    paths = [other for other in _list_checkpoints(directory) if int(other.name) <= generation]
    for old_path in list(filter(_is_orbax_checkpoint, paths))[RETAINED_CHECKPOINT_COUNT:]:
        _remove_checkpoint(old_path)


def load_latest_checkpoint(directory: Path) -> Checkpoint | None:
    """Returns the newest intact checkpoint in `directory`, or None. Logs a warning for each damaged one.

    Raises:
        UnknownFormatError: If a later version of popjax wrote the checkpoint.
    """
    for path in _list_checkpoints(directory):
        try:
            return _load_checkpoint(path)
        except UnknownFormatError:
            raise
        except Exception:  # The type that Orbax or TensorStore raises depends on which file is damaged.
            logger.warning("The checkpoint %s is damaged; falling back to an earlier generation.", path)
    return None


def _load_checkpoint(path: Path) -> Checkpoint:
    with _open_checkpointer(path) as (checkpointer, safe_path):
        arrays = checkpointer.restore(safe_path)
    if int(arrays.pop("checksum")) != _compute_checksum(arrays):
        raise ValueError(f"the arrays in {path} do not match their stored checksum")
    metadata = json.loads(arrays.pop("about").tobytes())
    check_format(path, metadata["format"], FORMAT)
    return Checkpoint(arrays, metadata)


@contextlib.contextmanager
def _open_checkpointer(path: Path) -> Iterator[tuple[Any, Path]]:
    """Yields an Orbax checkpointer and `path`, through a temporary symlink if Orbax would misparse it."""
    import orbax.checkpoint as ocp  # The import is slow, so it is deferred until training has started.

    directory = path.parent.resolve()
    if not ORBAX_UNSAFE_PATH.search(f"{directory.as_posix()}/"):
        yield ocp.PyTreeCheckpointer(), directory / path.name
        return
    with tempfile.TemporaryDirectory() as link_directory:
        (link := Path(link_directory, "checkpoints")).symlink_to(directory, target_is_directory=True)
        yield ocp.PyTreeCheckpointer(), link / path.name


def _compute_checksum(arrays: Mapping[str, np.ndarray]) -> int:
    array_checksums = [(name, zlib.crc32(np.asarray(arrays[name]).tobytes())) for name in sorted(arrays)]
    return zlib.crc32(repr(array_checksums).encode())


def _list_checkpoints(directory: Path) -> list[Path]:
    """Returns the subdirectories that are named after a generation, newest first."""
    paths = (path for path in directory.glob("*") if CHECKPOINT_NAME.fullmatch(path.name) and path.is_dir())
    return sorted(paths, key=lambda path: int(path.name), reverse=True)


def _is_orbax_checkpoint(path: Path) -> bool:
    return not path.is_symlink() and (path / "_CHECKPOINT_METADATA").is_file()


def _remove_checkpoint(path: Path) -> None:
    # The rename is atomic, so a crash cannot leave a partial checkpoint under a valid name.
    shutil.rmtree(path.rename(path.with_name(f"{path.name}.removed")))


def _remove_temporary_directories(directory: Path) -> None:
    for path in directory.glob("*"):
        if TEMPORARY_NAME.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)
