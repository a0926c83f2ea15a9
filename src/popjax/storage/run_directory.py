"""A run's directory, which one process at a time may write."""

import contextlib
import itertools
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import psutil

from popjax.storage.files import PathLike

CONFIG_FILE = "config.toml"
METRICS_FILE = "metrics.csv"
POLICY_FILE = "policy.safetensors"
RESULT_FILE = "result.json"
START_FILE = "start.safetensors"
LOCK_FILE = ".lock"
CHECKPOINT_DIRECTORY = "checkpoints"


def parse_local_path(parameter: str, value: PathLike) -> Path:
    """Rejects a URL, which `Path` would silently turn into a local directory such as `gs:/bucket`."""
    if isinstance(value, str) and re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", value):
        raise ValueError(f"{parameter} = {value!r} is a URL; give a path on a local or mounted file system")
    return Path(value).expanduser()


def make_default_directory(name: str) -> Path:
    """Creates `runs/NAME-DATE-TIME`, with a number appended if that exists."""
    stem = f"runs/{re.sub(r'[^A-Za-z0-9]+', '-', name)}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        path = Path(stem if attempt == 1 else f"{stem}-{attempt}")
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path


def check_unused(path: Path) -> None:
    """Raises OSError if `path` is a file or contains a run."""
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"out = {path} is a file, not a directory")
    for name in CONFIG_FILE, CHECKPOINT_DIRECTORY, RESULT_FILE, METRICS_FILE, POLICY_FILE:
        if (path / name).exists():
            raise FileExistsError(f"{path} already holds a run ({name}); resume it, or choose another out")


def check_is_run(path: Path) -> None:
    """Raises FileNotFoundError if `path` does not contain a run."""
    if not (path / CONFIG_FILE).is_file():
        raise FileNotFoundError(f"{path} is not a run directory: it has no {CONFIG_FILE}")


class RunDirectory:
    """A run directory, which is followed through renames and `os.chdir`.

    Attributes:
        is_writable: Whether this process holds the lock. A cluster's secondary processes do not: they know
            the path, and write nothing.
    """

    def __init__(self, path: Path, is_writable: bool = False) -> None:
        self._path, self.is_writable = path, is_writable
        if is_writable:
            self._identity = path.stat()

    @property
    def path(self) -> Path:
        """The current path, or the last known one if the directory has been deleted."""
        if self.is_writable and not self._is_at(self._path):
            # The operating system knows the current path of the lock file, which this process holds open.
            open_paths = (Path(file.path) for file in psutil.Process().open_files())
            self._path = next((path.parent for path in open_paths if self._is_at(path.parent)), self._path)
        return self._path

    def _is_at(self, path: Path) -> bool:
        try:
            return os.path.samestat(path.stat(), self._identity)
        except OSError:
            return False

    def write(self, write_files: Callable[[Path], object]) -> None:
        """If `is_writable`, calls the idempotent `write_files(path)`, and again after a concurrent rename."""
        while self.is_writable:
            path = self.path
            try:
                write_files(path)
            except OSError:
                if self.path == path:
                    raise
            if self.path == path:
                return


@contextlib.contextmanager
def lock_run_directory(path: Path) -> Iterator[RunDirectory]:
    """Holds the directory's lock, which the operating system releases however the process ends."""
    lock = filelock.FileLock(path / LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise BlockingIOError(f"{path} is being written by another run") from None
    with contextlib.ExitStack() as stack:
        stack.callback(lock.release)
        yield RunDirectory(path, is_writable=True)
