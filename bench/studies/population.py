"""Lövgren's (2014) open question: how do population size and network size affect the score on unseen levels?

CMA-ES trains the benchmark's MLPs as the Mario preset does: on levels of difficulties 3, 5 and 10, with a
step size of 0.1, an initial mean from N(0, 0.3²), and a stall timeout of 50 frames (`--patience`). But each
member runs only 4 levels per generation, so that large populations stay affordable.

The Medium network trains with populations of 32, 128, 512 and 2048, on levels that all members share
("shared") and on levels sampled per member ("own"). The Small and Large ones train with 128 and 512, on
shared levels. "capped" is Medium on shared levels with the step size limited to three times its initial
value, as in the preset. Each seed has a pool of about a thousand levels, the same for every configuration.

One run serves both budgets. Its mean is scored after `--generations` generations, and after `--frames` active
frames, which it overshoots by less than a generation. The score is the mean distance, with no stall timeout,
on 1000 levels of difficulty 5 whose seeds are neither training seeds nor the benchmark's test seeds.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

import popjax
from bench.studies import mario
from bench.studies.mario import NETWORKS, SIGMA
from bench.studies.study import Record, Study
from bench.studies.tables import Table
from bench.timing import count_active_steps
from popjax.evaluation.result import compute_confidence_margin
from popjax.strategies import CMAES

TRAINING_DIFFICULTIES, UNSEEN_DIFFICULTY = (3, 5, 10), 5
FIRST_UNSEEN_SEED = 2**22
POPULATIONS = 32, 128, 512, 2048
SERIES = {
    ("medium", "shared"): POPULATIONS,
    ("medium", "own"): POPULATIONS,
    ("medium", "capped"): POPULATIONS[2:],
    ("small", "shared"): POPULATIONS[1:3],
    ("large", "shared"): POPULATIONS[1:3],
}
MAX_GROWTH = 3
BUDGETS = "frames", "generations"
LINE_STYLES = {
    "shared": ("o-", "shared levels"),
    "own": ("s--", "own levels"),
    "capped": ("^:", "shared levels, step size capped"),
}


class _Configuration(NamedTuple):
    sensors: str
    levels: str
    population: int


@dataclass(frozen=True)
class PopulationStudy(Study[_Configuration]):
    """Measures the distance on unseen levels at equal frames and at equal generations."""

    frames: int = 80_000_000
    generations: int = 60
    episodes: int = 4
    patience: int = 50
    training_seeds: int = 340
    unseen_levels: int = 1000

    default_run_count = 5
    quick_budgets: ClassVar = {"frames": 20_000, "generations": 2, "training_seeds": 2, "unseen_levels": 1}
    quick_configurations = ("medium-shared-32",)

    def get_configurations(self) -> dict[str, _Configuration]:
        configs = [_Configuration(*series, size) for series, sizes in SERIES.items() for size in sizes]
        return {"-".join(map(str, config)): config for config in configs}

    def measure_run(self, configuration: _Configuration, run_index: int) -> Record:
        sensors, levels, population = configuration
        network, seeds = NETWORKS["mlp"], mario.get_training_seeds(run_index, self.training_seeds)
        strategy_options: dict[str, Any] = {"max_growth": MAX_GROWTH} if levels == "capped" else {}
        trainer = popjax.Trainer(
            mario.make_env(sensors, TRAINING_DIFFICULTIES, seeds),
            network,
            CMAES(population, SIGMA, **strategy_options),
            episodes=self.episodes,
            shared_episodes=levels != "own",
            patience=self.patience,
        )
        trainer, state = mario.init_run(trainer, run_index)
        unseen_seeds = mario.get_strided_seeds(FIRST_UNSEEN_SEED, self.unseen_levels)
        unseen_env = mario.make_env(sensors, [UNSEEN_DIFFICULTY], unseen_seeds)

        usage = dict.fromkeys(BUDGETS, 0)
        results: dict[str, Record] = {}
        while len(results) < len(BUDGETS):
            state, metrics = mario.run_generation(trainer, state)
            usage["frames"] += count_active_steps(metrics.steps)
            usage["generations"] += 1
            for budget in BUDGETS:
                if budget not in results and usage[budget] >= getattr(self, budget):
                    distance = mario.compute_mean_distance(unseen_env, network, trainer.candidates(state)[0])
                    results[budget] = {"distance": distance, **usage}
        columns = {f"{name}_at_{budget}": x for budget in BUDGETS for name, x in results[budget].items()}
        return configuration._asdict() | {"weights": len(state.best_member)} | columns

    def make_tables(self, rows: pd.DataFrame) -> list[Table]:
        note = (
            f"Mean distance on {self.unseen_levels} unseen levels at difficulty {UNSEEN_DIFFICULTY}, "
            "± half its 95% Student interval over the runs."
        )
        return [Table(self._format_title(budget), _summarize_rows(rows, budget), note) for budget in BUDGETS]

    def draw_figure(self, figure: Figure, rows: pd.DataFrame) -> None:
        panels = figure.subplots(1, len(BUDGETS), sharey=True)
        for axes, budget in zip(panels, BUDGETS, strict=True):
            groups = _summarize_rows(rows, budget).groupby(["sensors", "weights", "levels"], sort=False)
            for index, ((sensors, weight_count, levels), series) in enumerate(groups):
                # A horizontal offset keeps the error bars of different series apart.
                x = series.population * 1.05 ** (index - (len(groups) - 1) / 2)
                style, description = LINE_STYLES[levels]
                label = f"{sensors.capitalize()} ({weight_count} weights), {description}"
                axes.errorbar(x, series.distance, series["distance ±"], fmt=style, capsize=3, label=label)
            axes.set(title=self._format_title(budget), xlabel="population", xscale="log")
            axes.set_xticks(POPULATIONS, map(str, POPULATIONS))
            axes.minorticks_off()
            axes.grid(axis="y", alpha=0.3)
        panels[0].set_ylabel("distance on unseen levels, 95% interval")
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)

    def _format_title(self, budget: str) -> str:
        return f"At equal {budget}: {getattr(self, budget):,}"


def _summarize_rows(rows: pd.DataFrame, budget: str) -> pd.DataFrame:
    distance_column = f"distance_at_{budget}"
    aggregations = {
        "runs": (distance_column, "size"),
        "generations": (f"generations_at_{budget}", "mean"),
        "million frames": (f"frames_at_{budget}", lambda frames: frames.mean() / 1e6),
        "distance": (distance_column, "mean"),
        "distance ±": (distance_column, lambda runs: compute_confidence_margin(runs.std(), len(runs))),
    }
    groups = rows.groupby(["sensors", "weights", "levels", "population"], sort=False)
    return groups.agg(**aggregations).reset_index()
