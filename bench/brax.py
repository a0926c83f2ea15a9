"""The benchmark `brax`: Brax's environments, against evosax's `BraxProblem` with the same weights."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import brax.envs
import jax
import jax.numpy as jnp
from evosax.problems import MLP, BraxProblem
from jax import Array

from bench.baselines import prepare_evosax_problem
from bench.rows import Row
from bench.timing import Options, TimedFunction, compare_rates, count_active_steps, time_interleaved
from bench.workloads import SEED, Evaluation, GymnaxWorkload, Layers

EVOSAX = "evosax BraxProblem"
ROUND_COUNT = 3
WEIGHT_SCALE = 0.1


@dataclass(frozen=True)
class BraxWorkload(GymnaxWorkload):
    """Small random weights, as in a first generation. `spring` is the physics that evosax defaults to."""

    max_steps: int = 1000
    backend: str = "spring"

    def __str__(self) -> str:
        shape = f"{self.member_count} x {self.episode_count} x {self.max_steps}"
        return f"Brax {self.env_id}, {self.backend}, {shape}"

    @functools.cached_property
    def env(self) -> Any:
        return brax.envs.create(self.env_id, self.max_steps, backend=self.backend)

    @functools.cached_property
    def layers(self) -> Layers:
        return jax.tree.map(lambda array: WEIGHT_SCALE * array, super().layers)


MIXED = BraxWorkload("hopper", member_count=64, episode_count=2, hidden_sizes=(32,))
"""Each hopper falls, at a step that depends on its weights."""
LONG = BraxWorkload("reacher", member_count=128, episode_count=2, hidden_sizes=(32,), backend="generalized")
"""This environment never terminates. `generalized` is the physics that Brax defaults to."""
TINY = BraxWorkload("fast", member_count=2, episode_count=2, max_steps=5)


def make_evosax_rollout(workload: BraxWorkload) -> TimedFunction:
    """Returns `BraxProblem` without normalization. XLA removes all of its history but the `done` flags."""
    layer_sizes = *workload.hidden_sizes, workload.env.action_size
    problem = BraxProblem(
        workload.env_id,
        MLP(layer_sizes, output_fn=lambda outputs, key: jnp.tanh(outputs)),
        episode_length=workload.max_steps,
        num_rollouts=workload.episode_count,
        use_normalize_obs=False,
        env_kwargs={"backend": workload.backend},
    )
    key = jax.random.key(SEED)
    state = problem.init(key)
    population = prepare_evosax_problem(problem, workload)

    @jax.jit
    def evaluate(key: Array, population: Any) -> tuple[Array, Array]:
        fitness, _, info = problem.eval(key, population, state)
        return fitness, info["env_states"].done.argmax(axis=-1) + 1

    return lambda: count_active_steps(jax.block_until_ready(evaluate(key, population))[1])


def _compare(workload: BraxWorkload, options: Options, target: float) -> Row:
    workload = TINY if options.tiny else workload
    functions: dict[str, TimedFunction] = {
        "popjax": Evaluation(workload),
        EVOSAX: make_evosax_rollout(workload),
    }
    timings = time_interleaved(functions, options.get_round_count(ROUND_COUNT))
    return compare_rates(workload, timings, EVOSAX, target)


def measure_mixed(options: Options) -> Iterator[Row]:
    """Times episodes that differ in length."""
    yield _compare(MIXED, options, target=3)


def measure_long(options: Options) -> Iterator[Row]:
    """Times episodes that all last until the step limit, so that popjax has no steps to skip."""
    yield _compare(LONG, options, target=1)
