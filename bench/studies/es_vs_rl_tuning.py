"""Selects the settings for `python -m bench es-vs-rl`.

Each method has 24 candidates: observations normalized or not, three batch sizes, and four step sizes. Each
candidate gets the same CPU time on one core, on seeds that the comparison never uses. The best has the
highest mean reward over times that are evenly spaced on a logarithmic axis.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from bench.studies.es_vs_rl import Configuration, LearningCurveStudy, format_flags, select_rewards
from bench.studies.tables import Table, compute_mean_and_std


def _make_axis(**columns: tuple[Any, ...]) -> list[dict[str, Any]]:
    """Returns one axis of a grid, along which the settings in `columns` vary together."""
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


NORMALIZATION_AXIS = _make_axis(normalize=(False, True))
POPULATION_AXIS = _make_axis(population=(16, 64, 200), episodes=(2, 2, 1))
GRIDS = {
    "open-es": (POPULATION_AXIS, _make_axis(sigma=(0.1, 0.1, 0.5, 1.0), learning_rate=(0.03, 0.2, 0.2, 0.6))),
    "cma-es": (POPULATION_AXIS, _make_axis(sigma=(0.1, 0.3, 1.0, 3.0))),
    "a2c": (
        _make_axis(population=(16, 32, 64), horizon=(8, 16, 32), updates=(16, 8, 2)),
        _make_axis(learning_rate=(0.001, 0.003, 0.003, 0.01), critic_learning_rate=(0.03, 0.03, 0.1, 0.1)),
    ),
}
LISTED_CANDIDATE_COUNT = 3


@dataclass(frozen=True)
class TuningStudy(LearningCurveStudy):
    """Compares each method's candidates by CPU time."""

    milliseconds: int = 200

    default_run_count = 5
    quick_configurations = ("a2c-0", "a2c-1")
    clock_name, first_seed = "cpu", 2**31

    def get_configurations(self) -> dict[str, Configuration]:
        return {
            f"{strategy}-{index}": Configuration(strategy, inputs | batch | step_size, core_count=1)
            for strategy, grid in GRIDS.items()
            for index, (inputs, batch, step_size) in enumerate(itertools.product(NORMALIZATION_AXIS, *grid))
        }

    def make_tables(self, rows: pd.DataFrame) -> list[Table]:
        configs = self.get_configurations()
        cells = pd.DataFrame(
            {"strategy": configs[label].strategy, "settings": format_flags(configs[label].settings)}
            | compute_mean_and_std("mean reward", select_rewards(runs).mean(axis=1))
            for label, runs in rows.groupby("configuration")
        )
        ranked = cells.sort_values(["strategy", "mean reward"], ascending=False).groupby("strategy")
        return [Table("The best candidates of each method", ranked.head(LISTED_CANDIDATE_COUNT))]

    def draw_figure(self, figure: Figure, rows: pd.DataFrame) -> None:
        groups = rows.groupby("strategy", sort=False)
        panels = figure.subplots(1, len(groups), sharey=True, squeeze=False)[0]
        for axes, (strategy, runs) in zip(panels, groups, strict=True):
            curves = select_rewards(runs).groupby(runs.configuration).mean()
            axes.plot(self.sample_times, curves.T.values, "C0", alpha=0.4)
            axes.set(title=strategy, xscale="log", xlabel="CPU seconds of training")
        panels[0].set_ylabel("mean reward of each candidate")
