"""Compares popjax's strategies, with their defaults, on three tasks.

Each run is a `popjax.train` with 128 members and the task's default episodes, so all strategies run the same
number of episodes. A run's score is that of its validated policy on the test episodes.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from bench.studies.study import Record, Study
from bench.studies.tables import Table, compute_mean_and_std
from bench.training import run_training
from popjax.strategies.registry import STRATEGIES, StrategyEntry

TASKS = {"mario": "mario", "pendulum": "gymnax:Pendulum-v1", "mountain-car": "gymnax:MountainCar-v0"}
WEIGHT_STRATEGIES = [
    e.name
    for e in STRATEGIES
    if e.genome == "weights" and e.learner == StrategyEntry.learner and not e.prefix
]


class _Configuration(NamedTuple):
    task: str
    strategy: str


@dataclass(frozen=True)
class StrategiesStudy(Study[_Configuration]):
    """Measures the test score by task and strategy."""

    generations: int = 192
    population: int = 128

    default_run_count = 3
    quick_budgets: ClassVar = {"generations": 2, "population": 8}
    quick_configurations = ("mountain-car-open-es",)

    def get_configurations(self) -> dict[str, _Configuration]:
        return {f"{task}-{name}": _Configuration(task, name) for task in TASKS for name in WEIGHT_STRATEGIES}

    def measure_run(self, configuration: _Configuration, run_index: int) -> Record:
        budgets = {"population": self.population, "generations": self.generations}
        task, strategy = configuration
        run = run_training(TASKS[task], strategy=strategy, seed=run_index, **budgets)
        score = run.result and run.result.mean
        return configuration._asdict() | {"score": score, "frames": run.history.frames.iloc[-1]}

    def make_tables(self, rows: pd.DataFrame) -> list[Table]:
        records: dict[str, Record] = {}
        for (strategy, task), runs in rows.groupby(["strategy", "task"], sort=False):
            record = records.setdefault(strategy, {"strategy": strategy})
            record |= compute_mean_and_std(task, runs.score)
        title = f"Test score after {self.generations} generations of {self.population} members"
        return [Table(title, pd.DataFrame(records.values()), "Mean ± standard deviation over the runs.")]

    def draw_figure(self, figure: Figure, rows: pd.DataFrame) -> None:
        groups = rows.groupby("task", sort=False)
        panels = figure.subplots(1, len(groups), sharey=True, squeeze=False)[0]
        for axes, (task, runs) in zip(panels, groups, strict=True):
            axes.plot(runs.score, runs.strategy, "o", alpha=0.6)
            axes.set(title=task, xlabel="test score of each run")
        panels[0].invert_yaxis()
