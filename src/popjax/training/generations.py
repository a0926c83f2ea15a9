"""The programs that run many generations in one call."""

import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from popjax.learners.base import GenerationMetrics, Learner
from popjax.types import BoolScalar, IntScalar, LearnerState

MAX_GENERATIONS_PER_CALL = 128
MAX_MEMBERS_PER_CALL = 2**21
"""A bound on generations times members in one call, and so on the memory of its metrics."""


CallResult = tuple[LearnerState, GenerationMetrics]
"""The state after a call, and a row of metrics for each generation."""


class _Carry(NamedTuple):
    generation_count: IntScalar
    should_stop: BoolScalar
    state: LearnerState
    metrics: GenerationMetrics


def run_generations(
    learner: Learner, state: LearnerState, count: IntScalar, stop_at_goal: BoolScalar
) -> CallResult:
    """Runs up to `count` generations. It stops early if all members fail, one wins, or the metrics are full.

    Returns:
        The state, and metrics whose rows after the last generation are padding.
    """

    def run_generation(carry: _Carry) -> _Carry:
        state, row = learner.step(carry.state)
        metrics = jax.tree.map(lambda rows, x: rows.at[carry.generation_count].set(x), carry.metrics, row)
        return _Carry(carry.generation_count + 1, _should_stop(row, stop_at_goal), state, metrics)

    empty_row = learner.make_empty_metrics(state)
    row_count = max(1, min(MAX_GENERATIONS_PER_CALL, MAX_MEMBERS_PER_CALL // empty_row.fitness.size))
    metrics = jax.tree.map(lambda x: jnp.zeros((row_count, *x.shape), x.dtype), empty_row)
    count = jnp.minimum(count, row_count)
    carry = _Carry(jnp.int32(0), jnp.bool_(False), state, metrics)
    carry = jax.lax.while_loop(lambda c: (c.generation_count < count) & ~c.should_stop, run_generation, carry)
    return carry.state, carry.metrics


def run_generations_batched(runs: list[tuple[Any, ...]]) -> list[CallResult]:
    """Calls `run_generations` with each run's arguments in lockstep, so that the rollouts share a launch."""
    learners, states, counts, stop_at_goal = jax.tree.map(lambda *leaves: jnp.stack(leaves), *runs)
    results = jax.vmap(run_generations, (0, 0, None, 0))(learners, states, counts.min(), stop_at_goal)
    return [jax.tree.map(operator.itemgetter(index), results) for index in range(len(runs))]


def run_generations_eagerly(
    learner: Learner, state: LearnerState, count: IntScalar, stop_at_goal: BoolScalar
) -> CallResult:
    """Like `run_generations`, for a learner that cannot be traced. The metrics are not padded."""
    rows: list[GenerationMetrics] = []
    while len(rows) < int(count) and not (rows and _should_stop(rows[-1], bool(stop_at_goal))):
        state, row = learner.step(state)
        rows.append(jax.device_get(row))
    return state, jax.tree.map(lambda *values: np.stack(values), *rows)


def _should_stop(metrics: GenerationMetrics, stop_at_goal: Any) -> Any:
    has_failed = metrics.fitness != metrics.fitness  # A test for NaN that works in both NumPy and JAX.
    return has_failed.all() | stop_at_goal & (metrics.wins > 0)
