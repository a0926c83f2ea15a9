"""`Run`: the return value of `train` and `resume`."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import popjax
from popjax.backends.base import BackendChoice
from popjax.config.settings import Settings
from popjax.evaluation.policy import Policy
from popjax.evaluation.result import Result
from popjax.storage import archive_file, files, metrics
from popjax.training.user_objects import UserObjects

if TYPE_CHECKING:  # These are slow to import.
    import pandas as pd

    from popjax.visualization.animation import Replay
    from popjax.visualization.curves import SavableFigure
    from popjax.visualization.graphs import GraphFigure


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """A finished or interrupted training run.

    Attributes:
        folder: The run directory.
        settings: The complete settings, as `config.toml` stores them.
        policy: The policy with the highest validation score.
        result: The policy's score on the test episodes, or None after an interrupt.
        stopped_by: The stop rule that ended the run, or "interrupt".
        rows: The columns of `history`, as NumPy arrays.
        user_objects: The objects that the settings do not describe.
        backend: The back end and the device platform that computed the rollouts, and why they were selected.
        elites: The arrays behind `archive`, or None if the run has no archive.
    """

    folder: Path
    settings: Settings
    policy: Policy
    result: Result | None
    stopped_by: str
    rows: metrics.Rows
    user_objects: UserObjects
    backend: BackendChoice
    elites: archive_file.Archive | None = None

    @functools.cached_property
    def history(self) -> "pd.DataFrame":
        """A row for each generation, as in `metrics.csv`."""
        return metrics.to_dataframe(self.rows)

    @functools.cached_property
    def archive(self) -> "pd.DataFrame":
        """A row for each filled cell of a quality-diversity run, indexed by cell, as in `archive.csv`.

        `fitness` and the descriptors are means over test episodes. It raises ValueError for another run.
        """
        return self._get_elites().to_dataframe()

    def load_cell(self, cell: int) -> Policy:
        """Returns the elite of `cell`, an index of `archive`. Raises ValueError if that cell is empty."""
        weights = self._get_elites().get_weights(cell)
        return Policy(self.settings, self.policy.network, self.policy.actor, weights, self.policy.codec)

    def _get_elites(self) -> archive_file.Archive:
        if self.elites is None:
            raise ValueError(f"this run has no archive: {archive_file.NO_ARCHIVE_REASON}")
        return self.elites

    def plot(self, x: str = "generation", out: files.PathLike | None = None) -> "SavableFigure":
        """Plots the learning curves against `x`, and the heat map of any archive. See `popjax.plot`."""
        return popjax.plot(self, x=x, out=out)

    def replay(self, out: files.PathLike | None = None, **options: Any) -> "Replay":
        """Renders the policy, a generation or elites of the archive as a GIF. See `popjax.replay`."""
        return popjax.replay(self, out, **options)

    def graph(self, out: files.PathLike | None = None) -> "GraphFigure":
        """Draws the program graph of a `tpg` run, and lists its instructions. See `popjax.graph`."""
        return popjax.graph(self, out)

    def __repr__(self) -> str:
        generation_count = len(self.rows.get("generation", ()))
        summary = f"{generation_count} generations in {self.folder}, stopped by {self.stopped_by}"
        result_lines = [str(self.result)] if self.result else []
        return "\n".join([summary, *metrics.get_notices(self.rows), *result_lines])
