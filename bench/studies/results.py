"""A study's output directory. Each row is written at once, so an interrupt loses only the current run."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import pandas as pd


class ResultStore:
    """The `rows.csv` and the `settings.json` in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory, self._rows_path = directory, directory / "rows.csv"

    @contextlib.contextmanager
    def open(self, settings: Mapping[str, Any]) -> Iterator[None]:
        """Locks the directory, and removes a partially written row.

        Raises:
            ValueError: If another process holds the lock, or the existing rows have other `settings`.
        """
        self.directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.directory / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise ValueError(f"another process is writing to {self.directory}") from None
        with lock:
            if self._rows_path.exists():
                os.truncate(self._rows_path, self._rows_path.read_bytes().rfind(b"\n") + 1)
            self._write_or_check_settings(settings)
            yield

    def read_rows(self) -> pd.DataFrame:
        """Returns a row per completed run."""
        if self._is_empty():
            return pd.DataFrame(columns=["configuration", "run"])
        return pd.read_csv(self._rows_path)

    def append_row(self, row: Mapping[str, Any]) -> None:
        """Appends `row` and flushes it to disk."""
        is_first = self._is_empty()
        with self._rows_path.open("w" if is_first else "a", newline="") as file:
            pd.DataFrame([row]).to_csv(file, header=is_first, index=False, lineterminator="\n")
            file.flush()
            os.fsync(file.fileno())

    def _is_empty(self) -> bool:
        return not self._rows_path.exists() or self._rows_path.read_bytes().count(b"\n") < 2

    def _write_or_check_settings(self, settings: Mapping[str, Any]) -> None:
        path = self.directory / "settings.json"
        if self._is_empty():
            path.write_text(json.dumps(settings, indent=2) + "\n")
            return
        try:
            stored = json.loads(path.read_text())
        except (FileNotFoundError, json.JSONDecodeError):
            raise ValueError(f"{self.directory} has rows of unknown settings; choose another --out") from None
        for name, value in settings.items():
            if stored.get(name) != value:
                difference = f"{name} = {stored.get(name)}, not {value}"
                raise ValueError(f"{self.directory} has rows made with {difference}; choose another --out")
