"""The history of a run, with a row for each generation: in memory, in `metrics.csv` and in TensorBoard."""

import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float64

from popjax.storage.files import write_atomically
from popjax.storage.run_directory import METRICS_FILE, RunDirectory

if TYPE_CHECKING:  # Plotting must not import JAX, and training need not import pandas.
    import pandas as pd

    from popjax.learners.base import GenerationMetrics

Row = Mapping[str, float]
Rows = dict[str, Float64[np.ndarray, " generations"]]

STATISTICS: dict[str, Any] = {
    "best": np.nanmax,
    "mean": np.nanmean,
    "median": np.nanmedian,
    "worst": np.nanmin,
    "std": np.nanstd,
}
FLOAT_COLUMNS = {"seconds", "validation", *STATISTICS, "best_fitness", "mean_fitness", "validation_fitness"}
NOTICES = {
    "pool_full": "A full pool held mutations back in {} generations; see max_teams and max_programs",
    "failed_episodes": "In {} generations, episodes that failed for every member were left out; "
    "see the column failed_episodes",
}


def make_rows(
    metrics: "GenerationMetrics",
    last_row: Row,
    seconds: float,
    stage_columns: Mapping[str, list[int]],
    validates_fitness: bool = False,
) -> Rows:
    """Returns the rows of one compiled call, which followed `last_row` and ended at `seconds`."""
    fitness, totals = np.asarray(metrics.fitness, float), dict(metrics.totals)
    row_count, member_count = fitness.shape
    generation = last_row["generation"] + np.arange(1, row_count + 1)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Every member may have failed.
        statistics = {name: compute(fitness, axis=1) for name, compute in STATISTICS.items()}
        if metrics.objective is not None:
            objective = np.asarray(metrics.objective, float)
            statistics |= {
                f"{name}_fitness": STATISTICS[name](objective, axis=1) for name in ("best", "mean")
            }
    if validates_fitness:
        statistics["validation_fitness"] = np.full(row_count, np.nan)
    counts = {"frames": np.sum(metrics.steps, axis=1, dtype=float).cumsum()}
    if "frames" in totals:  # An environment whose step is several frames counts those itself.
        counts = {"frames": np.cumsum(totals.pop("frames"), dtype=float), "steps": counts["frames"]}
    # This column is optional and last, so that the column order does not depend on the size of a call.
    if (failed_episodes := totals.pop("failed_episodes", None)) is not None and failed_episodes.any():
        totals["failed_episodes"] = failed_episodes
    rows = {
        "generation": generation,
        "evaluations": generation * member_count,
        **{name: last_row.get(name, 0) + count for name, count in counts.items()},
        "seconds": np.linspace(last_row["seconds"], seconds, row_count + 1)[1:],
        **statistics,
        "validation": np.full(row_count, np.nan),
        "failed": np.isnan(fitness).sum(axis=1),
        "wins": metrics.wins,
        **{name: np.take(values, metrics.stage) for name, values in stage_columns.items()},
        **totals,
    }
    return {name: np.asarray(values, float) for name, values in rows.items()}


def get_notices(rows: Rows) -> list[str]:
    """Returns a line for each column that should have stayed at 0."""
    counts = {name: np.count_nonzero(rows.get(name, ())) for name in NOTICES}
    return [NOTICES[name].format(count) for name, count in counts.items() if count]


def concatenate_rows(chunks: Sequence[Rows]) -> Rows:
    """Concatenates the rows. A column that a chunk lacks is 0 there."""
    columns = dict.fromkeys(name for rows in chunks for name in rows)
    return {name: np.concatenate([_get_column(rows, name) for rows in chunks]) for name in columns}


def _get_column(rows: Rows, name: str) -> np.ndarray:
    return rows[name] if name in rows else np.zeros_like(rows["generation"])


def to_dataframe(rows: Rows) -> "pd.DataFrame":
    """Converts `rows`, with an integer dtype for each column that counts."""
    import pandas as pd

    return pd.DataFrame({name: x if name in FLOAT_COLUMNS else x.astype(int) for name, x in rows.items()})


def _read_complete_lines(path: Path) -> list[str]:
    """A last line without a newline is complete if it has a value in the last column."""
    *lines, last_line = path.read_text("utf-8-sig").split("\n")
    is_truncated = bool(lines) and (last_line.count(",") < lines[0].count(",") or last_line.endswith(","))
    return lines if is_truncated else [*lines, last_line]


def count_logged_generations(run_directory: Path) -> int | None:
    """Returns the number of rows in the metrics file, or None if it is missing or is not text."""
    try:
        return sum(bool(line.strip()) for line in _read_complete_lines(run_directory / METRICS_FILE)[1:])
    except (FileNotFoundError, UnicodeDecodeError):
        return None


def read_history(path: Path) -> "pd.DataFrame":
    """Reads the metrics file of a run directory, or `path` itself. A truncated last row is omitted."""
    import pandas as pd

    path = path / METRICS_FILE if path.is_dir() else path
    try:
        history = pd.read_csv(io.StringIO("\n".join(_read_complete_lines(path))))
    except ValueError as error:
        raise ValueError(f"{path} holds no metrics: {str(error).strip()}") from error
    if missing := {"generation", "frames", "seconds", "best", "mean"} - set(history.select_dtypes("number")):
        raise ValueError(f"{path} holds no metrics: it has no numbers under {min(missing)!r}")
    return history


def _format_csv(rows: Rows, has_header: bool) -> bytes:
    """Writes NaN as an empty field."""
    row_format = ",".join("{:.9g}" if name in FLOAT_COLUMNS else "{:.0f}" for name in rows)
    lines = [row_format.format(*row).replace("nan", "") for row in zip(*rows.values(), strict=True)]
    return "".join(f"{line}\n" for line in ([",".join(rows), *lines] if has_header else lines)).encode()


def write_history(directory: RunDirectory, history: Sequence[Rows]) -> None:
    """Replaces the metrics file with the chunks of `history`."""
    rows = concatenate_rows(history)
    directory.write(lambda path: write_atomically(path / METRICS_FILE, _format_csv(rows, bool(rows))))


def import_summary_writer() -> Any:
    """Returns TensorBoard's writer class, or raises ValueError if it is not installed."""
    try:
        from tensorboardX import SummaryWriter
    except ImportError as error:
        message = "tensorboard = true needs popjax's `tensorboard` extra: pip install tensorboardX"
        raise ValueError(message) from error
    return SummaryWriter


class MetricsLog:
    """Writes the metrics. It starts from a checkpoint's `history`, and drops later rows, which are rerun."""

    def __init__(self, directory: RunDirectory, history: Sequence[Rows], tensorboard: bool) -> None:
        self._directory, self._writer = directory, None
        self._rewrite(history)
        if tensorboard and directory.is_writable:
            next_step = 1 + sum(len(rows["generation"]) for rows in history)
            self._writer = import_summary_writer()(str(directory.path / "tensorboard"), purge_step=next_step)

    def _rewrite(self, history: Sequence[Rows]) -> None:
        write_history(self._directory, history)
        self._columns = dict.fromkeys(name for rows in history for name in rows).keys()

    def append(self, history: Sequence[Rows]) -> None:
        """Logs the last chunk of `history`."""
        if not self._directory.is_writable:
            return
        rows, path = history[-1], self._directory.path / METRICS_FILE
        if rows.keys() <= self._columns and path.exists():
            content = _format_csv({name: _get_column(rows, name) for name in self._columns}, has_header=False)
            try:
                with path.open("ab") as file:
                    file.write(content)
            except OSError as error:  # A failed write does not name its file.
                raise OSError(error.errno, error.strerror, str(path)) from error
        else:
            self._rewrite(history)
        self._add_scalars(rows["generation"], rows)

    def add_final_validation(self, rows: Rows) -> None:
        """Rewrites the file from `rows`, the last of which has gained a validation score."""
        self._rewrite([rows])
        self._add_scalars(
            rows["generation"][-1:], {name: rows[name][-1:] for name in rows if name.startswith("validation")}
        )

    def _add_scalars(self, generations: np.ndarray, rows: Rows) -> None:
        for name, values in rows.items():
            for generation, value in zip(generations, values, strict=True):
                if self._writer and not np.isnan(value):
                    self._writer.add_scalar(name, value, int(generation))

    def close(self) -> None:
        """Flushes TensorBoard's files."""
        if self._writer:
            self._writer.close()
