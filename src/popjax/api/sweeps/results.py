"""The results of a sweep, as tables and plots."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from popjax.evaluation.result import compute_confidence_margin
from popjax.storage import metrics, result_file
from popjax.storage.files import PathLike

if TYPE_CHECKING:
    from popjax.visualization.curves import SavableFigure


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """The finished runs of a sweep.

    Attributes:
        folder: The sweep's output directory.
        varied: The names of the settings that differ between cases.
        table: A row for each run, with the varied settings, `seed`, the test `score`, the cost in frames and
            seconds, and the run directory in `folder`.
    """

    folder: Path
    varied: tuple[str, ...]
    table: pd.DataFrame

    @functools.cached_property
    def history(self) -> pd.DataFrame:
        """A row for each generation of each run."""
        keys = "case", *self.varied, "seed"
        histories = (
            _read_history(run["folder"], run["compile_seconds"]).assign(**{key: run[key] for key in keys})
            for run in self.table.to_dict("records")
        )
        return pd.concat(histories, ignore_index=True)

    @property
    def summary(self) -> pd.DataFrame:
        """A row for each case: its mean test score over the seeds, with the 95% confidence interval."""
        cases = self.table.groupby("case", sort=False)
        scores = cases["score"].agg(lambda scores: scores.mean(skipna=False))
        margin = compute_confidence_margin(cases["score"].std(), cases.size())
        costs = cases[["frames", "seconds"]].mean()
        columns = {"runs": cases.size(), "score": scores, "low": scores - margin, "high": scores + margin}
        return cases[list(self.varied)].first().assign(**columns, **costs).reset_index()

    def plot(self, x: str = "generation", y: str = "mean", out: PathLike | None = None) -> "SavableFigure":
        """Plots each case's mean over its seeds, with a 95% confidence band.

        Args:
            x: The x axis: `"generation"`, `"frames"` or `"seconds"`.
            y: A column of `history`.
            out: The path of a `.png`, `.svg` or `.pdf` file to save the figure to.
        """
        from popjax.visualization.bands import plot_bands  # Matplotlib is slow to import.

        return plot_bands(self.history, x, y, out)

    def __repr__(self) -> str:
        cases = self.summary.drop(columns=list(self.varied)).to_string(index=False)
        return f"{len(self.table)} runs in {self.folder}\n{cases}"


def read_run_summary(run_directory: Path) -> dict[str, Any]:
    """Returns the columns of `Sweep.table` that a finished run has stored."""
    result = result_file.read_result(run_directory)
    assert result is not None
    last_row = _read_history(run_directory, result["compile_seconds"]).iloc[-1]
    return {
        "score": np.nan if result["mean"] is None else result["mean"],
        **({"randomized_score": result["randomized"]["mean"]} if "randomized" in result else {}),
        **({"test_fitness": result["fitness"]} if "fitness" in result else {}),
        "validation": np.nan if result["validation"] is None else result["validation"],
        "generations": result["generations"],
        "frames": int(last_row["frames"]),
        "seconds": last_row["seconds"],
        "compile_seconds": result["compile_seconds"],
        "stopped_by": result["stopped_by"],
        "folder": run_directory,
    }


def _read_history(run_directory: Path, compile_seconds: float) -> pd.DataFrame:
    """Returns the metrics without the compile time, which only the first run of each shape has."""
    history = metrics.read_history(run_directory)
    return history.assign(seconds=(history["seconds"] - np.nan_to_num(compile_seconds)).clip(lower=0))
