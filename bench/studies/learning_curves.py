"""Reward over time for one learner on CartPole. `bench.studies.es_vs_rl` runs this in child processes."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

import popjax
import popjax_envs
from bench.studies.energy import start_energy_meter
from bench.timing import Options
from popjax.learners.base import Learner
from popjax.training.context import RunContext
from popjax.types import LearnerState

TEST_EPISODE_COUNT = 32
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}

_init = popjax.jit(lambda learner, seed: learner.init(jax.random.key(seed)))
_step = popjax.jit(lambda learner, state: learner.step(state))
_get_first_candidate = popjax.jit(lambda learner, state: learner.candidates(state)[0])


def collect_states(
    sample_times: Sequence[float],
    step: Callable[[LearnerState], LearnerState],
    state: LearnerState,
    clock: Callable[[], float],
) -> list[LearnerState]:
    """Returns the last state that was complete at each of `sample_times`, in seconds from now."""
    states: list[LearnerState] = []
    start_time = clock()
    while len(states) < len(sample_times):
        next_state, elapsed = step(state), clock() - start_time
        states += [state for sample_time in sample_times[len(states) :] if sample_time < elapsed]
        state = next_state
    return states


def _train_learner(
    learner: Learner, seed: int, sample_times: Sequence[float], clock_name: str
) -> tuple[np.ndarray, dict[str, Any]]:
    """Returns the learner's first candidate at each sample time, and the run's resource usage."""
    frame_counts = []

    def step(state: LearnerState) -> LearnerState:
        state, metrics = jax.block_until_ready(_step(learner, state))
        frame_counts.append(np.asarray(metrics.steps).sum(dtype=float))
        return state

    initial_state = jax.block_until_ready(_init(learner, np.uint32(seed)))
    read_joules, start_time, start_cpu_time = start_energy_meter(), time.perf_counter(), time.process_time()
    states = collect_states(sample_times, step, initial_state, CLOCKS[clock_name])
    joules = read_joules()
    seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
    usage = {"seconds": seconds, "cpu_seconds": cpu_seconds, "joules": joules, "frames": sum(frame_counts)}
    return np.stack([_get_first_candidate(learner, state) for state in states]), usage


def measure_learning_curves(
    options: Options,
    runs: Sequence[tuple[Mapping[str, Any], int]],
    sample_times: Sequence[float],
    clock_name: str,
) -> Iterator[dict[str, Any]]:
    """Yields a row for each pair of `popjax.train` settings and a seed. Evaluation is not timed."""
    compile_seconds: dict[str, float] = {}
    for settings, seed in runs:
        context = RunContext.from_arguments("cartpole", None, dict(settings))
        learner = context.learner.execution_plan.replicate(context.learner)
        if str(settings) not in compile_seconds:
            start_time = time.perf_counter()
            jax.block_until_ready(_step(learner, _init(learner, np.uint32(seed))))
            compile_seconds[str(settings)] = time.perf_counter() - start_time
        weights, row = _train_learner(learner, seed, sample_times, clock_name)
        env = popjax_envs.CartPole(max_steps=settings["max_steps"])
        scores = popjax.evaluate(env, context.network, weights, episodes=TEST_EPISODE_COUNT, seed=seed)
        rewards = np.asarray(scores.returns).mean(axis=1, dtype=float)
        row["compile_seconds"] = compile_seconds[str(settings)]
        yield row | {f"reward at {t:.3g}": reward for t, reward in zip(sample_times, rewards, strict=True)}
