"""The benchmark `low-rank`: `open-es` at rank 1 on a large MLP, against evosax's `Open_ES`.

Both sides have the same network, initial weights, step size, optimizer and fitness shaping. In a generation,
all members run one shared episode. A generation is one compiled call, which includes ask and tell.
"""

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from evosax.algorithms import Open_ES
from jax import Array, lax

import popjax
from bench.baselines import make_action_selector, make_episode_runner
from bench.rows import Measurement, Row
from bench.timing import Options, TimedFunction, compare_rates, count_active_steps, time_interleaved
from bench.workloads import SEED, Layers
from popjax.envs.resolution import resolve_env
from popjax.policies import MLP
from popjax.strategies.base import strip_weak_types
from popjax.types import EnvParams, Weights

EVOSAX, EVOSAX_SERIAL = "evosax Open_ES, vmap", "evosax Open_ES, lax.map"
THROUGHPUT_TARGET, LEARNING_TARGET = 10, 5
ROUND_COUNT, SEED_COUNT = 3, 5
VALIDATION_EPISODE_COUNT, VALIDATION_SEED = 32, 1000


@dataclass(frozen=True)
class Task:
    """A gymnax environment, and the settings that both libraries train with.

    Attributes:
        target_score: Training ends when the search's mean has this average return on the validation episodes.
        max_generations: Training that reaches this limit counts as a miss, with the time that it took.
    """

    env_id: str
    max_steps: int
    target_score: float = np.inf
    sigma: float = 0.05
    learning_rate: float = 0.01
    member_count: int = 1024
    hidden_sizes: tuple[int, ...] = (256, 256, 256)
    max_generations: int = 8

    def __str__(self) -> str:
        return f"{self.env_id}, {self.member_count} x 1 x {self.max_steps}, hidden {self.hidden_sizes}"

    @functools.cached_property
    def env(self) -> tuple[Any, EnvParams]:
        """The environment and its params."""
        env, params = gymnax.make(self.env_id)
        return env, params.replace(max_steps_in_episode=self.max_steps)

    def make_layers(self, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns LeCun-normal kernels and zero biases."""
        rng, spec = np.random.default_rng(seed), resolve_env(self.env).env.space_spec
        return [
            (rng.standard_normal((rows, columns), np.float32) / rows**0.5, np.zeros(columns, np.float32))
            for rows, columns in itertools.pairwise((spec.input_size, *self.hidden_sizes, spec.output_size))
        ]

    def make_weights(self, seed: int) -> Weights:
        """Returns `make_layers(seed)` as a flat vector, whose order is the same in both libraries."""
        return jnp.asarray(
            np.concatenate([array.ravel() for array in jax.tree.leaves(self.make_layers(seed))])
        )

    def validate_weights(self, weights: Weights) -> float:
        """Returns the average return of `weights` on the validation episodes."""
        network, episode_count = MLP(self.hidden_sizes), VALIDATION_EPISODE_COUNT
        scores = popjax.evaluate(self.env, network, np.atleast_2d(weights), episode_count, VALIDATION_SEED)
        return float(scores.returns.mean())


THROUGHPUT_TASK = Task("Pendulum-v1", max_steps=200)
LEARNING_TASKS = [
    Task("CartPole-v1", max_steps=200, target_score=100, sigma=0.1, learning_rate=0.02),
    Task("Acrobot-v1", max_steps=200, target_score=-100),
]
"""The scores take a few generations, because one generation of the baseline takes about ten seconds."""
TINY_TASK = Task(
    "CartPole-v1", 20, target_score=19, member_count=16, hidden_sizes=(32, 32), max_generations=2
)


class Search(NamedTuple):
    """One library's evolution strategy on a task."""

    init: Callable[[int], Any]
    """Maps a seed to the initial state."""
    step: Callable[[Any], tuple[Any, Array]]
    """Runs a generation, and returns the next state and the members' step counts."""
    get_mean: Callable[[Any], Weights]


def make_popjax_search(task: Task, rank: int | None = 1) -> Search:
    """Returns `Trainer.step` with `OpenES` of this `rank`."""
    strategy = popjax.strategies.OpenES(task.member_count, task.sigma, task.learning_rate, rank=rank)
    trainer = popjax.Trainer(task.env, MLP(task.hidden_sizes), strategy, episodes=1, device="cpu")

    def init_state(seed: int) -> Any:
        return trainer.init(jax.random.key(seed), task.make_weights(seed))

    def run_generation(state: Any) -> tuple[Any, Array]:
        state, metrics = trainer.step(state)
        return state, metrics.steps

    return Search(init_state, popjax.jit(run_generation), lambda state: trainer.candidates(state)[0])


def make_evosax_search(task: Task, is_serial: bool = False) -> Search:
    """Returns evosax's `Open_ES` around the gymnax baseline, without its metrics.

    With `is_serial`, the members run one at a time, so that each one's weights stay in the CPU cache.
    """
    env, env_params = task.env
    algorithm = Open_ES(
        task.member_count,
        task.make_layers(SEED),
        optimizer=optax.adam(task.learning_rate),
        std_schedule=optax.constant_schedule(task.sigma),
        metrics_fn=lambda *_: {},
    )
    params = algorithm.default_params
    run_episode = make_episode_runner(env, env_params, env.reset_env, make_action_selector(env, env_params))

    def init_state(seed: int) -> Any:
        key = jax.random.key(seed)
        state = algorithm.init(key, task.make_layers(seed), params)
        return key, strip_weak_types(state)  # This prevents a second compilation.

    def run_generation(carry: Any) -> tuple[Any, Array]:
        key, state = carry
        key, ask_key, episode_key, tell_key = jax.random.split(key, 4)
        population, state = algorithm.ask(ask_key, state, params)

        def run_member(layers: Layers) -> tuple[Array, Array]:
            return run_episode(layers, episode_key)

        steps, returns = lax.map(run_member, population) if is_serial else jax.vmap(run_member)(population)
        return (key, algorithm.tell(tell_key, population, -returns, state, params)[0]), steps

    return Search(init_state, jax.jit(run_generation), lambda carry: carry[1].mean)


def _make_first_generation(search: Search) -> TimedFunction:
    state = search.init(SEED)
    return lambda: count_active_steps(jax.block_until_ready(search.step(state))[1])


def measure_throughput(options: Options) -> Iterator[Row]:
    """Times whole generations on a task whose episodes all have the same length."""
    task = replace(TINY_TASK, env_id=THROUGHPUT_TASK.env_id) if options.tiny else THROUGHPUT_TASK
    searches = {
        "popjax": make_popjax_search(task),
        EVOSAX: make_evosax_search(task),
        EVOSAX_SERIAL: make_evosax_search(task, is_serial=True),
    }
    functions = {name: _make_first_generation(search) for name, search in searches.items()}
    timings = time_interleaved(functions, options.get_round_count(ROUND_COUNT))
    yield compare_rates(task, timings, EVOSAX, THROUGHPUT_TARGET)
    yield compare_rates(task, timings, EVOSAX_SERIAL)


class TrainingResult(NamedTuple):
    """The time of a run's generations, without compilation and validation, and where the run ended."""

    seconds: float
    generation_count: int
    score: float


def train_to_target(task: Task, search: Search, seed: int) -> TrainingResult:
    """Runs at least one generation, and validates after each."""
    state, result = jax.block_until_ready(search.init(seed)), TrainingResult(0, 0, -np.inf)
    while result.score < task.target_score and result.generation_count < task.max_generations:
        start_time = time.perf_counter()
        state, _ = jax.block_until_ready(search.step(state))
        seconds = result.seconds + time.perf_counter() - start_time
        score = task.validate_weights(search.get_mean(state))
        result = TrainingResult(seconds, result.generation_count + 1, score)
    return result


def _compile_search(search: Search) -> tuple[Search, float]:
    state, start_time = search.init(SEED), time.perf_counter()
    compiled_step = search.step.lower(state).compile()  # type: ignore[attr-defined]
    return search._replace(step=compiled_step), time.perf_counter() - start_time


def measure_learning(options: Options) -> Iterator[Row]:
    """Times each task to its target score. A round is a seed, which the two libraries run in turn."""
    for task in [TINY_TASK] if options.tiny else LEARNING_TASKS:
        compiled = [_compile_search(make(task)) for make in (make_popjax_search, make_evosax_search)]
        searches, compile_times = zip(*compiled, strict=True)
        seeds = range(options.get_round_count(SEED_COUNT))
        by_seed = [[train_to_target(task, search, seed) for search in searches] for seed in seeds]
        results = dict(zip(["popjax", EVOSAX], zip(*by_seed, strict=True), strict=True))
        measurement, baseline = (
            Measurement([run.seconds for run in runs], compile_seconds)
            for runs, compile_seconds in zip(results.values(), compile_times, strict=True)
        )
        details: dict[str, Any] = {name: [run._asdict() for run in runs] for name, runs in results.items()}
        details["note"] = "; ".join(_describe_runs(task, name, runs) for name, runs in results.items())
        case = f"{task}, to a score of {task.target_score:g}"
        yield Row(case, "s", measurement, EVOSAX, baseline, LEARNING_TARGET, details=details)


def _describe_runs(task: Task, name: str, runs: tuple[TrainingResult, ...]) -> str:
    counts = (
        f"{run.generation_count}{'' if run.score >= task.target_score else ' (missed)'}" for run in runs
    )
    return f"generations of {name}: {', '.join(counts)}"
