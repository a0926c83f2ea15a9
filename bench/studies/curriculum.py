"""The curriculum experiment on Mario, of Togelius et al. (2009) and of Lövgren (2014).

Togelius et al. used a (50 + 50) strategy, and Lövgren CMA-ES. A run keeps one level seed for 100 generations
of 100 members, with no stall timeout. Its difficulty starts at 0 and rises by 1 after a generation in which a
member exceeds a distance of 4000 (the benchmark's training script, for (50 + 50)) or reaches the goal
(CMA-ES). The best member of the last generation is then tested on seeds 1..1000 at each of four difficulties.

Choices that the publications leave open, and deviations from them:

- Level seeds: six seeds outside the test seeds, the same for every configuration.
- (50 + 50): initial weights and mutations from N(0, 0.1²), as in the benchmark, but one of the first hundred
  members is all zeros.
- CMA-ES: popjax's, which is active and samples through a Cholesky factor. It uses the benchmark's scales: an
  initial mean from N(0, 0.1²), and an initial step size of 0.1. Lövgren did not run it on the SRNs.
- The difficulty reached includes a rise after the last generation, and is at most 20.
- Networks compute in float32. The Medium and Large ones get the two flags and the constant input, which the
  benchmark's lacked until July 2009; which form Togelius et al. measured is not known.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import popjax
from bench.studies import mario
from bench.studies.mario import NETWORKS, SENSORS, SIGMA
from bench.studies.study import Record, Study
from bench.studies.tables import Table, compute_mean_and_std
from bench.timing import count_active_steps
from bench.workloads import PRETRAINED_AGENT
from popjax.strategies import CMAES, MuPlusLambda, Strategy

STAGES = range(21)
TEST_DIFFICULTIES = 0, 3, 5, 10
DISTANCE_COLUMNS = [f"distance_{difficulty}" for difficulty in TEST_DIFFICULTIES]
RUNNER = "runner"

PUBLISHED = {
    # The difficulty reached, then the four distances. Togelius et al. (2009):
    "small-mlp-50+50": (3, 1784, 719, 606, 531),
    "medium-mlp-50+50": (0.83, 864, 456, 410, 377),
    "large-mlp-50+50": (0.5, 559, 347, 345, 300),
    "small-srn-50+50": (2.83, 3050, 995, 834, 300),
    "medium-srn-50+50": (1.83, 1625, 670, 576, 512),
    "large-srn-50+50": (0.25, 757, 440, 408, 373),
    # Lövgren (2014):
    "small-mlp-cma-es": (6.33, 1297, 1643, 1408, 1133),
    "medium-mlp-cma-es": (4.83, 1029, 1181, 1131, 846),
    "large-mlp-cma-es": (2.66, 903, 785, 734, 641),
}


class _Optimizer(NamedTuple):
    strategy_class: type[Strategy]
    init_scale: float
    """The standard deviation of the initial mean."""
    promotion_distance: float
    """A distance above this raises the difficulty, as reaching the goal does."""


OPTIMIZERS = {"50+50": _Optimizer(MuPlusLambda, 0.0, 4000), "cma-es": _Optimizer(CMAES, SIGMA, np.inf)}


class _Agent(NamedTuple):
    sensors: str
    network: str
    optimizer: str


@dataclass(frozen=True)
class CurriculumStudy(Study[_Agent | None]):
    """Trains each agent through rising difficulties. The configuration None is the Runner, a fixed policy."""

    generations: int = 100
    population: int = 100
    test_levels: int = 1000

    default_run_count = 6
    quick_budgets: ClassVar = {"generations": 3, "population": 8, "test_levels": 1}
    quick_configurations = "medium-mlp-cma-es", RUNNER

    def get_configurations(self) -> dict[str, _Agent | None]:
        agents = [_Agent(size, net, name) for name in OPTIMIZERS for net in NETWORKS for size in SENSORS]
        return {**{"-".join(agent): agent for agent in agents}, RUNNER: None}

    def is_stochastic(self, agent: _Agent | None) -> bool:
        return agent is not None

    def measure_run(self, agent: _Agent | None, run_index: int) -> Record:
        if agent is None:
            return self._measure_runner()
        network, optimizer = NETWORKS[agent.network], OPTIMIZERS[agent.optimizer]
        (level_seed,) = mario.get_training_seeds(run_index, 1)
        trainer = popjax.Trainer(
            mario.make_env(agent.sensors, STAGES, [level_seed]),
            network,
            optimizer.strategy_class(self.population, SIGMA),
            episodes=1,
            stages=len(STAGES),
            init_scale=optimizer.init_scale,
        )
        (trainer, state), frame_count = mario.init_run(trainer, run_index), 0
        for _ in range(self.generations):
            state, metrics = mario.run_generation(trainer, state)
            frame_count += count_active_steps(metrics.steps)
            if metrics.best > optimizer.promotion_distance:
                state = state._replace(stage=jnp.minimum(metrics.stage + 1, STAGES[-1]))

        seeds = range(1, self.test_levels + 1)
        test_envs = (mario.make_env(agent.sensors, [difficulty], seeds) for difficulty in TEST_DIFFICULTIES)
        distances = [mario.compute_mean_distance(env, network, state.best_member) for env in test_envs]
        return _make_record(distances, level_seed, frame_count, int(state.stage))

    def _measure_runner(self) -> Record:
        """The test result of any policy includes the Runner's score on the same levels."""
        policy = popjax.load(PRETRAINED_AGENT)
        results = (policy.test(episodes=self.test_levels, difficulty=value) for value in TEST_DIFFICULTIES)
        return _make_record([result.details["runner"] for result in results])

    def make_tables(self, rows: pd.DataFrame) -> list[Table]:
        headings = {column: column.replace("distance_", "at ") for column in ["reached", *DISTANCE_COLUMNS]}
        records = []
        for label, runs in rows.groupby("configuration", sort=False):
            records.append({"controller": label, "source": "popjax", "runs": len(runs)})
            for column, heading in headings.items():
                records[-1] |= compute_mean_and_std(heading, runs[column])
            if label in PUBLISHED:
                source = "Lövgren" if label.endswith("cma-es") else "Togelius et al."
                published = dict(zip(headings.values(), PUBLISHED[label], strict=True))
                records.append({"controller": label, "source": source, "runs": 6} | published)
        note = (
            "Mean ± standard deviation over runs. The Runner is a fixed rule that runs right and jumps. "
            "The published figures are from Togelius et al. (2009) and Lövgren (2014), on other hardware."
        )
        title = "Difficulty reached, and mean distance on the test levels at each difficulty"
        return [Table(title, pd.DataFrame(records), note)]

    def draw_figure(self, figure: Figure, rows: pd.DataFrame) -> None:
        runner, evolved = rows[rows.configuration == RUNNER], rows[rows.configuration != RUNNER]
        published = pd.DataFrame(PUBLISHED, index=["reached", *DISTANCE_COLUMNS]).T
        panels = figure.subplots(1, len(DISTANCE_COLUMNS), sharey=True)
        for axes, difficulty, column in zip(panels, TEST_DIFFICULTIES, DISTANCE_COLUMNS, strict=True):
            means = evolved.groupby("configuration", sort=False)[column].mean()
            published_means = published[column].reindex(means.index)
            axes.barh(means.index, means, color="lightsteelblue", label="popjax, mean")
            axes.plot(evolved[column], evolved.configuration, ".", label="popjax, one run")
            axes.plot(published_means, means.index, "D", color="tab:red", label="published mean")
            for distance in runner[column]:
                axes.axvline(distance, color="black", linestyle="--", label="the Runner")
            axes.set(title=f"Difficulty {difficulty}", xlabel="mean distance on the test levels")
        panels[0].invert_yaxis()
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)


def _make_record(
    distances: list[float], level_seed: int | None = None, frame_count: int = 0, stage: int | None = None
) -> Record:
    training = {"level_seed": level_seed, "training_frames": frame_count, "reached": stage}
    return {**training, **dict(zip(DISTANCE_COLUMNS, distances, strict=True))}
