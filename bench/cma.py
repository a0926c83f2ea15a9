"""CMA-ES in isolation: milliseconds per ask and tell, on the sphere function."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import popjax
from bench import baselines
from bench.rows import Measurement, Row
from bench.timing import Options, TimedFunction, time_interleaved
from bench.workloads import SEED
from popjax.types import StrategyState

WEIGHT_COUNT, SIGMA = 1060, 0.3
TARGETS_BY_POPULATION = {100: 8, 500: 5}
GENERATION_COUNT = 65
"""popjax refactorizes every 13 to 65 generations at these sizes, so each sample includes that cost."""
BASELINE_GENERATION_COUNT = 4


def _make_popjax_cma(member_count: int, mean: np.ndarray) -> TimedFunction:
    """The strategy's state persists between calls of the result."""
    strategy = popjax.strategies.CMAES(member_count, SIGMA)

    def step(_: Array, carry: tuple[Array, StrategyState]) -> tuple[Array, StrategyState]:
        key, state = carry
        key, ask_key, tell_key = jax.random.split(key, 3)
        population, state = strategy.ask(ask_key, state)
        return key, strategy.tell(tell_key, population, -jnp.square(population).sum(axis=1), state)

    advance = popjax.jit(lambda carry: lax.fori_loop(0, GENERATION_COUNT, step, carry))
    key = jax.random.key(SEED)
    carry = key, strategy.init(key, jnp.asarray(mean))

    def run_generations() -> float:
        nonlocal carry
        carry = jax.block_until_ready(advance(carry))
        return GENERATION_COUNT

    return run_generations


def measure_ask_and_tell(options: Options) -> Iterator[Row]:
    """Times each population size against evosax and pycma."""
    weight_count, targets = (100, {10: 1}) if options.tiny else (WEIGHT_COUNT, TARGETS_BY_POPULATION)
    mean = np.ones(weight_count, np.float32)
    for member_count, target in targets.items():
        functions = {
            "popjax": _make_popjax_cma(member_count, mean),
            "evosax": baselines.make_evosax_cma(member_count, mean, SIGMA, BASELINE_GENERATION_COUNT),
            "pycma": baselines.make_pycma(member_count, mean, SIGMA, BASELINE_GENERATION_COUNT),
        }
        timings = time_interleaved(functions, options.get_round_count(3))
        measurement, evosax, pycma = (timing.milliseconds_per_unit for timing in timings.values())
        case = f"CMA-ES, {weight_count} weights, population {member_count}"
        yield Row(case, "ms", measurement, "evosax CMA_ES", evosax, target)
        yield Row(case, "ms", measurement, "pycma", Measurement(pycma.samples))
