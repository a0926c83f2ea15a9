"""Evolution against an actor-critic on CartPole with episodes of 10,000 steps: reward over time.

This follows Anderson, Annamalai and Shah (2018). All three methods train the same network, with the settings
that `python -m bench es-vs-rl-tuning` selected. Each runs in a new process on 1, 2, 4... cores, up to all of
them. Evolution has its tuned population on each core; the actor-critic runs on one device.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bench.processes import CPU_ONLY_ENVIRON, iterate_in_child
from bench.studies.study import Record, Study
from bench.studies.tables import Table, compute_mean_and_std
from bench.timing import Options
from popjax import runtime

TUNED_SETTINGS: dict[str, dict[str, Any]] = {
    "open-es": {"normalize": True, "population": 16, "episodes": 2, "sigma": 0.1, "learning_rate": 0.2},
    "cma-es": {"normalize": True, "population": 16, "episodes": 2, "sigma": 0.1},
    "a2c": {"normalize": True, "population": 16, "horizon": 8, "updates": 16}
    | {"learning_rate": 0.003, "critic_learning_rate": 0.03},
}
SOLVED_FRACTION = 0.95
"""A run is solved when its reward reaches this fraction of `max_steps`."""
DECADE_COUNT, SAMPLES_PER_DECADE = 3, 6


class Configuration(NamedTuple):
    """A method, its `popjax.train` settings, and the cores that it may use."""

    strategy: str
    settings: dict[str, Any]
    core_count: int


def list_core_counts(max_core_count: int) -> list[int]:
    """Returns the powers of two below `max_core_count`, and `max_core_count` itself."""
    return sorted({2**power for power in range(max_core_count.bit_length())} | {max_core_count})


def scale_settings(strategy: str, core_count: int) -> dict[str, Any]:
    """Returns the settings for `core_count` cores. A tuned population fills one; `a2c` uses only one."""
    settings = TUNED_SETTINGS[strategy]
    return settings | {"population": settings["population"] * (1 if strategy == "a2c" else core_count)}


def select_rewards(rows: pd.DataFrame) -> pd.DataFrame:
    """Returns the reward column of each sample time."""
    return rows.filter(like="reward at ")


def format_flags(settings: dict[str, Any]) -> str:
    """Returns `settings` as the flags of `popjax train`."""

    def format_flag(name: str, value: object) -> str:
        if isinstance(value, bool):
            return f"--{name}" if value else f"--no-{name}"
        return f"--{name} {value}"

    return " ".join(format_flag(name.replace("_", "-"), value) for name, value in settings.items())


@dataclass(frozen=True)
class LearningCurveStudy(Study[Configuration]):
    """Trains each configuration for `milliseconds`, and samples its reward over time."""

    milliseconds: int = 1000
    max_steps: int = 10_000

    quick_budgets: ClassVar = {"milliseconds": 50, "max_steps": 500}
    clock_name: ClassVar[str]
    first_seed: ClassVar[int]

    @property
    def sample_times(self) -> np.ndarray:
        """The seconds at which a run is evaluated."""
        return self.milliseconds / 1000 * np.logspace(-DECADE_COUNT, 0, DECADE_COUNT * SAMPLES_PER_DECADE + 1)

    def measure_runs(self, runs: Sequence[tuple[Configuration, int]]) -> Iterator[Record]:
        generator = "bench.studies.learning_curves:measure_learning_curves"
        sample_times = self.sample_times.tolist()
        groups = itertools.groupby(runs, lambda run: (run[0].strategy, run[0].core_count))
        for (strategy, core_count), group in groups:
            shared = {"strategy": strategy, "max_steps": self.max_steps}
            seeded = [(config.settings | shared, self.first_seed + run_index) for config, run_index in group]
            kwargs = {"runs": seeded, "sample_times": sample_times, "clock_name": self.clock_name}
            for row in iterate_in_child(generator, Options(), core_count, CPU_ONLY_ENVIRON, **kwargs):
                yield {"strategy": strategy, "cores": core_count} | row


@dataclass(frozen=True)
class EsVsRlStudy(LearningCurveStudy):
    """Compares the tuned methods by wall-clock time."""

    default_run_count = 10
    quick_configurations = ("a2c-on-1",)
    clock_name, first_seed = "wall", 0

    def get_configurations(self) -> dict[str, Configuration]:
        return {
            f"{strategy}-on-{count}": Configuration(strategy, scale_settings(strategy, count), count)
            for count in list_core_counts(runtime.get_core_count())
            for strategy in TUNED_SETTINGS
        }

    def make_tables(self, rows: pd.DataFrame) -> list[Table]:
        rewards, costs = [], []
        for (strategy, core_count), runs in rows.groupby(["strategy", "cores"], sort=False):
            rewards.append({"strategy": strategy, "cores": core_count} | self._summarize_rewards(runs))
            costs.append({"strategy": strategy, "cores": core_count} | _summarize_costs(runs))
        settings = [{"strategy": name, "settings": format_flags(x)} for name, x in TUNED_SETTINGS.items()]
        return [
            Table(
                f"Reward on CartPole, of at most {self.max_steps:,}, by seconds of training",
                pd.DataFrame(rewards),
                "Mean ± standard deviation over the runs, each scored on unseen episodes. Compilation is not "
                f"timed. A run is solved once it scores {SOLVED_FRACTION * self.max_steps:,.0f}.",
            ),
            Table("Costs", pd.DataFrame(costs), "100% is one core. Energy is for the whole CPU, from RAPL."),
            Table(
                "Settings on one core",
                pd.DataFrame(settings),
                "For each, the best of equally many candidates, given equal time on other seeds than these: "
                "see `python -m bench es-vs-rl-tuning --help`. Evolution has that population on each core.",
            ),
        ]

    def _summarize_rewards(self, runs: pd.DataFrame) -> Record:
        rewards, times = select_rewards(runs), self.sample_times
        cells: Record = {}
        for index in range(SAMPLES_PER_DECADE, len(times), SAMPLES_PER_DECADE):
            cells |= compute_mean_and_std(f"{times[index]:.3g} s", rewards.iloc[:, index])
        solve_times = np.where(rewards >= SOLVED_FRACTION * self.max_steps, times, np.inf).min(axis=1)
        solved, median = f"{np.isfinite(solve_times).sum()} of {len(runs)}", np.median(solve_times)
        return cells | {"solved": solved, "median s to solve": median if median < np.inf else "never"}

    def draw_figure(self, figure: Figure, rows: pd.DataFrame) -> None:
        groups = rows.groupby("cores")
        panels = figure.subplots(1, len(groups), sharey=True, squeeze=False)[0]
        for axes, (core_count, group) in zip(panels, groups, strict=True):
            for strategy, runs in group.groupby("strategy", sort=False):
                rewards, color = select_rewards(runs), f"C{list(TUNED_SETTINGS).index(strategy)}"
                label = f"{strategy}, after {runs.compile_seconds.mean():.1f} s of compiling"
                axes.plot(self.sample_times, rewards.mean(), color=color, label=label)
                quartiles = rewards.quantile([0.25, 0.75]).values
                axes.fill_between(self.sample_times, *quartiles, color=color, alpha=0.15, lw=0)
            title = "1 core" if core_count == 1 else f"{core_count} cores"
            axes.set(title=title, xscale="log", xlabel="seconds of training")
            axes.legend(loc="lower right")
        panels[0].set_ylabel("reward on unseen episodes: mean and quartiles")


def _summarize_costs(runs: pd.DataFrame) -> Record:
    seconds, has_energy = runs.seconds.sum(), runs.joules.notna().all()
    return {
        "compilation s": runs.compile_seconds.mean(),
        "million frames/s": runs.frames.sum() / seconds / 1e6,
        "CPU %": 100 * runs.cpu_seconds.sum() / seconds,
        "joules per run": runs.joules.mean() if has_energy else "not available",
        "watts": runs.joules.sum() / seconds if has_energy else "not available",
    }
