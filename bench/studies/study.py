"""The base class of studies."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import pandas as pd
from matplotlib.figure import Figure

from bench.studies.tables import Table

ConfigurationT = TypeVar("ConfigurationT")
Record = dict[str, Any]
"""A row of `rows.csv` or of a table, by column name."""


@dataclass(frozen=True)
class Study(Generic[ConfigurationT]):
    """An experiment that measures several runs of each of its configurations.

    The fields of a subclass are its budgets. Each is a positive integer, and its name is a command-line flag
    and a key of `settings.json`. The docstring of the subclass's module is the command's help text.
    """

    default_run_count: ClassVar[int]
    quick_budgets: ClassVar[Mapping[str, int]]
    """The field values under `--quick`."""
    quick_configurations: ClassVar[Sequence[str]]
    """The default of `--only` under `--quick`."""

    def get_configurations(self) -> dict[str, ConfigurationT]:
        """Returns the configurations by label. Those that share compiled programs are adjacent."""
        raise NotImplementedError

    def is_stochastic(self, configuration: ConfigurationT) -> bool:
        """Returns whether runs of `configuration` can differ. If not, it is run once."""
        return True

    def measure_run(self, configuration: ConfigurationT, run_index: int) -> Record:
        """Returns one row, always with the same columns. `run_index` seeds all random values."""
        raise NotImplementedError

    def measure_runs(self, runs: Sequence[tuple[ConfigurationT, int]]) -> Iterator[Record]:
        """Yields a row per configuration and run index. Override it if runs share a child process."""
        return (self.measure_run(configuration, run_index) for configuration, run_index in runs)

    def make_tables(self, rows: pd.DataFrame) -> list[Table]:
        """Summarizes `rows`, in which any configuration may be missing."""
        raise NotImplementedError

    def draw_figure(self, figure: Figure, rows: pd.DataFrame) -> None:
        """Plots `rows` on the empty `figure`."""
        raise NotImplementedError
