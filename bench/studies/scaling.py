"""The scaling experiment of Lövgren (2014): how long CMA-ES takes on Mario, by network and population.

A run is 300 generations at difficulty 5, with no stall timeout. In each generation, each member runs one
level, sampled independently from seeds 1..100, and the final mean is scored on those 100. The study gives no
initial weights or step size; those of `curriculum` are used. No run stops early, as some of the study's did.

The seconds per run are those of the generations. Compilation is timed separately, and is only the loading
time if JAX's compilation cache is enabled. If there is a GPU, it gets separate rows.

The rest is measured on two generations of each CPU run, a quarter and three quarters of the way through:

- The sequential baseline starts from the same strategy state, samples its own members and levels, and runs
  one member per call of `popjax.evaluate`, on one core. As its episodes differ by chance, the two are
  compared by time per active frame. Only the strategy's linear algebra may use more cores, in its favor.
- Shares of time, on the first run only. The strategy's is that of ask and tell alone. The network and the
  game are one kernel, so the rest is split by difference: 100 members run ten levels, and again with a
  second set of hidden units whose weights are zero. The episodes are the same and the network's arithmetic
  doubles, so the extra time counts as the network's. The rest, with sensors and idle lanes, is the game's.
"""

import time
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import popjax
from bench.studies import mario, profiling
from bench.studies.mario import NETWORKS, SIGMA
from bench.studies.study import Record, Study
from bench.studies.tables import SIGNIFICANCE_LEVEL, Table, compute_mean_and_std, run_t_test
from bench.timing import count_active_steps, time_interleaved
from popjax.strategies import CMAES
from popjax.types import EnvLike, LearnerState

DIFFICULTY = 5
COMPONENTS = "network", "game", "strategy"
BATCHED_COLUMN, SEQUENTIAL_COLUMN = "microseconds_a_frame", "sequential_microseconds_a_frame"
PROFILE_COLUMNS = BATCHED_COLUMN, SEQUENTIAL_COLUMN, *(f"{component}_share" for component in COMPONENTS)
T_TEST_NOTE = f"Mean ± standard deviation. Student's two-sided unpaired t-test at {SIGNIFICANCE_LEVEL}."

POPULATIONS = 100, 200, 300, 400, 500
# Lövgren (2014), on one core of a Phenom II X6 1090T and on a Radeon HD 5800.
PUBLISHED_SECONDS = {
    ("medium", "cpu"): (962, 1996, 3850, 5961, 7664),
    ("medium", "gpu"): (1141, 2256, 3967, 5854, 8111),
    ("large", "cpu"): (1534, 3090, 5170, 7751, 10501),
    ("large", "gpu"): (1602, 2947, 4732, 6638, 9415),
}
PUBLISHED_DISTANCES = {"medium": (1754, 1769, 1766, 1743, 1731), "large": (1552, 1780, 1756, 1737, 1735)}


class _Configuration(NamedTuple):
    sensors: str
    population: int
    device: str


GroupedRows = dict[_Configuration, pd.DataFrame]


@dataclass(frozen=True)
class ScalingStudy(Study[_Configuration]):
    """Times whole runs, and profiles two generations of each."""

    generations: int = 300
    levels: int = 100
    probed_members: int = 100

    default_run_count = 5
    quick_budgets: ClassVar = {"generations": 2, "levels": 1, "probed_members": 1}
    quick_configurations = ("medium-100-*",)

    def get_configurations(self) -> dict[str, _Configuration]:
        return {
            f"{sensors}-{population}-{device}": _Configuration(sensors, population, device)
            for sensors in PUBLISHED_DISTANCES
            for population in POPULATIONS
            for device in ("cpu", jax.default_backend())
        }

    def measure_run(self, configuration: _Configuration, run_index: int) -> Record:
        sensors, population, device = configuration
        seeds, network = range(1, self.levels + 1), NETWORKS["mlp"]
        env, strategy = mario.make_env(sensors, [DIFFICULTY], seeds), CMAES(population, SIGMA)
        trainer = popjax.Trainer(
            env, network, strategy, episodes=1, shared_episodes=False, init_scale=SIGMA, device=device
        )
        trainer, state = mario.init_run(trainer, run_index)
        (warm_up,) = time_interleaved(
            {"step": lambda: count_active_steps(mario.run_generation(trainer, state)[1].steps)}, round_count=1
        ).values()

        profiled_generations, states = sorted({self.generations // 4, 3 * self.generations // 4}), []
        frame_counts, seconds = np.zeros(self.generations, int), np.zeros(self.generations)
        for generation in range(self.generations):
            if generation in profiled_generations:
                states.append(state)
            start_time = time.perf_counter()
            state, metrics = jax.block_until_ready(mario.run_generation(trainer, state))
            frame_counts[generation] = count_active_steps(metrics.steps)
            seconds[generation] = time.perf_counter() - start_time

        profile: Record = dict.fromkeys(PROFILE_COLUMNS)
        if device == "cpu":
            level_envs = [mario.make_env(sensors, [DIFFICULTY], [seed]) for seed in seeds]
            batched = seconds[profiled_generations].sum() / frame_counts[profiled_generations].sum()
            sequential = profiling.time_sequential_frame(strategy, states, level_envs, run_index)
            profile |= {BATCHED_COLUMN: 1e6 * batched, SEQUENTIAL_COLUMN: 1e6 * sequential}
            if run_index == 0:
                profile |= self._measure_shares(trainer, states, level_envs, seconds.mean())
        return configuration._asdict() | {
            "seconds": seconds.sum(),
            "compile_seconds": warm_up.compile_seconds,
            "frames": frame_counts.sum(),
            "distance": mario.compute_mean_distance(env, network, trainer.candidates(state)[0], device),
            **profile,
        }

    def _measure_shares(
        self, trainer: popjax.Trainer, states: list[LearnerState], envs: list[EnvLike], step_seconds: float
    ) -> Record:
        strategy = profiling.time_strategy(trainer.strategy, states[-1], self.generations) / step_seconds
        network = (1 - strategy) * profiling.time_network_share(trainer, states, envs, self.probed_members)
        return {"network_share": network, "game_share": 1 - strategy - network, "strategy_share": strategy}

    def make_tables(self, rows: pd.DataFrame) -> list[Table]:
        grouped = rows.groupby(list(_Configuration._fields), sort=False)
        groups = {_Configuration(*key): runs for key, runs in grouped}
        builders = _make_time_table, _make_sequential_table, _make_gpu_table, _make_share_table
        return [table for make_table in builders if not (table := make_table(groups)).cells.empty]

    def draw_figure(self, figure: Figure, rows: pd.DataFrame) -> None:
        time_axes, share_axes = figure.subplots(1, 2)
        for (sensors, device), runs in rows.groupby(["sensors", "device"], sort=False):
            seconds, label = runs.groupby("population").seconds, f"{sensors}, {device.upper()}"
            means, published = seconds.mean(), PUBLISHED_SECONDS[sensors, device]
            line, *_ = time_axes.errorbar(means.index, means, seconds.std(), fmt="o-", label=label)
            time_axes.plot(POPULATIONS, published, "D--", color=line.get_color(), label=f"{label}, published")
        time_axes.set(xlabel="population", xticks=POPULATIONS, ylabel="seconds per run", yscale="log")
        time_axes.set_title("popjax, and Lövgren (2014) on other hardware")
        time_axes.legend()
        profiled = rows.dropna(subset="game_share")
        labels, left = profiled.sensors + ", " + profiled.population.astype(str), 0
        for component in COMPONENTS:
            percent = 100 * profiled[f"{component}_share"]
            share_axes.barh(labels, percent, left=left, label=component)
            left += percent
        share_axes.set(title="popjax's time on the CPU, by component", xlabel="% of a run", xlim=(0, 135))
        share_axes.set_xticks(range(0, 101, 20))
        share_axes.invert_yaxis()
        share_axes.legend(loc="upper right")


def _make_time_table(groups: GroupedRows) -> Table:
    records = []
    for config, runs in groups.items():
        index, compile_seconds = POPULATIONS.index(config.population), runs.compile_seconds.max()
        records.append(
            {**config._asdict(), "runs": len(runs), **compute_mean_and_std("seconds", runs.seconds)}
            | {"compiling": compile_seconds, "with compiling": runs.seconds.mean() + compile_seconds}
            | {"published seconds": PUBLISHED_SECONDS[config.sensors, config.device][index]}
            | compute_mean_and_std("distance", runs.distance)
            | {"published distance": PUBLISHED_DISTANCES[config.sensors][index]}
        )
    cells = pd.DataFrame(records)
    totals = [
        f"One run of each {device.upper()} row takes {group.seconds.sum():.0f} s, "
        f"or {group['with compiling'].sum():.0f} s with compiling."
        for device, group in cells.groupby("device")
    ]
    source = "Published: Lövgren (2014), on one core of a Phenom II X6 1090T and a Radeon HD 5800."
    return Table("Seconds per run", cells, " ".join(["Mean ± standard deviation.", *totals, source]))


def _compare_samples(config: _Configuration, **samples: pd.Series) -> Record:
    """Returns the means of two named samples, their ratio, and a t-test."""
    (first_name, first), (second_name, second) = samples.items()
    means = compute_mean_and_std(first_name, first) | compute_mean_and_std(second_name, second)
    ratio = {f"{second_name} / {first_name}": second.mean() / first.mean()}
    labels = {"sensors": config.sensors, "population": config.population}
    return labels | means | ratio | run_t_test(first, second)


def _make_sequential_table(groups: GroupedRows) -> Table:
    records = [
        _compare_samples(config, popjax=runs[BATCHED_COLUMN], sequential=runs[SEQUENTIAL_COLUMN])
        for config, runs in groups.items()
        if config.device == "cpu"
    ]
    title = "Microseconds per active frame against one member at a time, on two generations of each run"
    return Table(title, pd.DataFrame(records), T_TEST_NOTE)


def _make_gpu_table(groups: GroupedRows) -> Table:
    records = [
        _compare_samples(config, GPU=runs.seconds, CPU=groups[cpu_config].seconds)
        for config, runs in groups.items()
        if config.device == "gpu" and (cpu_config := config._replace(device="cpu")) in groups
    ]
    return Table("Seconds per run, GPU against CPU", pd.DataFrame(records), T_TEST_NOTE)


def _make_share_table(groups: GroupedRows) -> Table:
    records = [
        config._asdict() | {component: 100 * runs[f"{component}_share"].mean() for component in COMPONENTS}
        for config, runs in groups.items()
        if config.device == "cpu"
    ]
    note = "From the first run of each. In Lövgren's study the networks took about 40 to 47%."
    return Table("Percent of a run's time", pd.DataFrame(records), note)
