"""Tangled Program Graphs: the ten generations of 360 teams that MacInnis (2024) timed."""

import math
import time
from collections.abc import Iterator
from typing import NamedTuple, cast

import jax
import numpy as np

import popjax
import popjax_envs
from bench import plain_tpg
from bench.rows import Measurement, Row
from bench.timing import Options, TimedFunction, time_interleaved
from bench.workloads import SEED
from popjax.policies import TangledGraph
from popjax.policies.program_graph.graph import ARRAY_NAMES
from popjax.rollout.population_reader import PopulationReader
from popjax.rollout.sampling import sample_evaluation_episodes
from popjax.strategies import TPG
from popjax.types import EnvLike, LearnerState
from popjax_envs.lane_ops import LaneOps

GENERATION_COUNT, MAX_STEPS, BOUND_SECONDS, TARGET = 10, 500, 2, 100
PUBLISHED_SECONDS_AND_RATES = {"CartPole": (602, 127.7), "LunarLander": (371, 766.6)}
PYTPG = "PyTPG, published"
PYTPG_NOTE = "PyTPG ran Gym's simulators on two other machines, and logged to a database"
ROOT_STRIDE = 4
"""The Python interpreter runs only every fourth root team."""


class _RunRecord(NamedTuple):
    step_counts: tuple[int, ...]
    elapsed_seconds: tuple[float, ...]
    """From the start of the run to the end of each generation."""
    cpu_percent: float


class _TrainingRun:
    """A whole run from its initial state, as a `TimedFunction`."""

    def __init__(self, env: EnvLike, options: Options) -> None:
        policy, strategy = (TangledGraph(48, 96, 8, 12), TPG(12)) if options.tiny else (TangledGraph(), TPG())
        self.trainer = popjax.Trainer(env, policy, strategy, episodes=1)
        self.initial_state = popjax.jit(self.trainer.init)(jax.random.key(SEED))
        self._step = popjax.jit(self.trainer.step, donate_argnums=0)
        self.records: list[_RunRecord] = []

    def iterate_generations(self) -> Iterator[tuple[LearnerState, int]]:
        """Yields each generation's state and active step count. The next step donates the state's buffers."""
        state = jax.tree.map(lambda x: x.copy(), self.initial_state)
        for _ in range(GENERATION_COUNT):
            state, metrics = self._step(state)
            yield jax.block_until_ready(state), int(np.sum(metrics.steps))

    def __call__(self) -> float:
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        samples = [(count, time.perf_counter() - start_time) for _, count in self.iterate_generations()]
        step_counts, elapsed_seconds = zip(*samples, strict=True)
        cpu_percent = 100 * (time.process_time() - start_cpu_time) / elapsed_seconds[-1]
        self.records.append(_RunRecord(step_counts, elapsed_seconds, cpu_percent))
        return sum(step_counts)


def run_python_cartpole(
    teams: list[list[plain_tpg.Program]], root: int, initial_state: list[float], max_steps: int
) -> int:
    """Returns the length of one episode, by the equations of Barto, Sutton and Anderson (1983)."""
    x, x_dot, theta, theta_dot = initial_state
    for step_count in range(1, max_steps + 1):
        force = 10.0 if plain_tpg.select_action(teams, root, (x, x_dot, theta, theta_dot)) else -10.0
        sin, cos = math.sin(theta), math.cos(theta)
        force_per_mass = (force + 0.05 * theta_dot**2 * sin) / 1.1
        theta_acc = (9.8 * sin - cos * force_per_mass) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
        x, x_dot = x + 0.02 * x_dot, x_dot + 0.02 * (force_per_mass - 0.05 * theta_acc * cos / 1.1)
        theta, theta_dot = theta + 0.02 * theta_dot, theta_dot + 0.02 * theta_acc
        if abs(x) > 2.4 or abs(theta) > math.radians(12):
            return step_count
    return max_steps


def _compare_with_pytpg(name: str, run: _TrainingRun, options: Options, bound: float | None) -> Iterator[Row]:
    (timing,) = time_interleaved({"run": run}, options.get_round_count(5)).values()
    published_seconds, published_rate = (Measurement([x]) for x in PUBLISHED_SECONDS_AND_RATES[name])
    case, records = f"TPG on {name}", run.records[1:]  # The first run is the warm-up.
    label = f"{case}, {GENERATION_COUNT} generations"
    seconds = Measurement(timing.seconds, timing.compile_seconds)
    details = {"active_steps": timing.work_count, "note": PYTPG_NOTE}
    yield Row(label, "s", seconds, PYTPG, published_seconds, bound=bound, details=details)
    yield Row(f"{case}, throughput", "steps/s", Measurement(timing.rate.samples), PYTPG, published_rate)
    for index, step_count in enumerate(np.cumsum(records[0].step_counts).tolist()):
        elapsed = Measurement([1000 * record.elapsed_seconds[index] for record in records])
        label = f"{case}, to the end of generation {index + 1}"
        yield Row(label, "ms", elapsed, details={"active_steps": step_count})
    yield Row(f"{case}, CPU use", "% of a core", Measurement([record.cpu_percent for record in records]))


def _compare_with_python(run: _TrainingRun, options: Options) -> Iterator[Row]:
    """Runs each generation's teams from the same initial states in popjax and in `plain_tpg`."""
    trainer, env, params = run.trainer, run.trainer.rollout.spec.env, run.trainer.params
    states = [jax.tree.map(np.array, run.initial_state.strategy_state)]
    states += [jax.tree.map(np.array, state.strategy_state) for state, _ in run.iterate_generations()][:-1]
    episodes = [sample_evaluation_episodes(env, jax.random.key(i), params, 1) for i in range(len(states))]
    graphs, python_episodes = jax.device_put([state.graph for state in states]), []
    for state, episode in zip(states, episodes, strict=True):
        leaves = jax.tree.leaves(state.graph._replace(programs=state.genes))
        teams = plain_tpg.read_teams(dict(zip(ARRAY_NAMES, leaves, strict=True)))
        observation = env.observe(LaneOps(), env.init_state(episode.start[0], params), params).tolist()
        python_episodes += [(teams, root, observation) for root in state.graph.root[::ROOT_STRIDE].tolist()]
    reader = PopulationReader(gather_members=cast(TPG, trainer.strategy).gather_members)
    count_steps = popjax.jit(lambda graph, episode: trainer.rollout(params, graph, episode, reader).steps)

    def run_rollouts() -> float:
        return sum(int(np.sum(count_steps(*pair))) for pair in zip(graphs, episodes, strict=True))

    def run_python() -> float:
        return sum(run_python_cartpole(*episode, MAX_STEPS) for episode in python_episodes)

    functions: dict[str, TimedFunction] = {"rollouts": run_rollouts, "run": run, "python": run_python}
    rollouts, whole_run, python = time_interleaved(functions, options.get_round_count(3)).values()
    for scope, timing in ("rollouts of the same teams", rollouts), ("whole run, against rollouts", whole_run):
        details = {"active_steps": timing.work_count, "baseline_active_steps": python.work_count}
        rate, baseline = Measurement(timing.rate.samples), Measurement(python.rate.samples)
        case = f"TPG on CartPole, {scope}"
        yield Row(case, "steps/s", rate, "plain Python", baseline, TARGET, details=details)


def measure_cartpole(options: Options) -> Iterator[Row]:
    """Times CartPole against PyTPG's published results and against plain Python."""
    run = _TrainingRun(popjax_envs.CartPole(max_steps=MAX_STEPS), options)
    yield from _compare_with_pytpg("CartPole", run, options, BOUND_SECONDS)
    yield from _compare_with_python(run, options)


def measure_lunar_lander(options: Options) -> Iterator[Row]:
    """Times LunarLander against PyTPG's published results."""
    return _compare_with_pytpg("LunarLander", _TrainingRun(popjax_envs.LunarLander(), options), options, None)
