"""The executors of the CPU kernel: a small batch of lanes that stays in the cache."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from popjax.backends.compilation import T, compile_as_single_kernel, has_compiler_options
from popjax.backends.cpu_kernel.lane_ops import SkippingLaneOps
from popjax.backends.cpu_kernel.layers import unrolled_affine
from popjax.backends.lanes.executor import JobQueue, LaneBatch, LaneExecutor, LaneProgram, Status
from popjax.backends.lanes.planning import CPU_LANE_COUNT
from popjax.backends.loops import for_each_lane, reduce_lanes
from popjax.types import BoolScalar, LaneMask
from popjax.utils.loops import get_row, set_row
from popjax_envs.lane_ops import LaneOps, fusion_barrier

MIN_ROLLED_LANE_COUNT = 48
"""With XLA's default options, LLVM unrolls a loop over fewer lanes, and then fails to vectorize it."""


@dataclass(frozen=True)
class KernelExecutor(LaneExecutor):
    """Compiles the whole rollout as one kernel. Branches are cheap, so a chunk ends when a lane does."""

    affine: ClassVar[Any] = staticmethod(unrolled_affine)

    def run_chunk(self, program: LaneProgram, batch: LaneBatch) -> LaneBatch:
        lane_ops = self.make_lane_ops(batch.status == Status.ACTIVE)
        act = program.make_act(batch.lane_params, batch.status == Status.ACTIVE)

        def can_continue(batch: LaneBatch) -> BoolScalar:
            """Returns whether some lane is active and none has finished."""
            return reduce_lanes(lax.bitwise_or, batch.status) == Status.ACTIVE

        return lax.while_loop(can_continue, lambda batch: program.step_batch(lane_ops, act, batch), batch)

    def refill_lanes(self, program: LaneProgram, queue: JobQueue) -> JobQueue:
        def refill_lane(lane: Array, queue: JobQueue) -> JobQueue:
            results = queue.batch.job_index, queue.batch.episode_state.score
            done_job, score = jax.tree.map(lambda x: fusion_barrier(get_row(x, lane, x.ndim - 1)), results)
            scores = _set_last_axis(queue.scores, score, done_job)
            job = queue.next_job_index
            status = jnp.where(job < queue.job_count, Status.ACTIVE, Status.IDLE)
            batch = _set_last_axis(queue.batch, LaneBatch(job, status, *program.start_job(job)), lane)
            return queue._replace(next_job_index=job + 1, scores=scores, batch=batch)

        return for_each_lane(queue.batch.status == Status.FINISHED, refill_lane, queue)

    def reset_lanes(self, mask: LaneMask, init_lane: Callable[[Array], T], tree: T) -> T:
        return for_each_lane(mask, lambda lane, tree: _set_last_axis(tree, init_lane(lane), lane), tree)

    def adapt_to_compiler_options(self) -> LaneExecutor:
        if self.lane_count == CPU_LANE_COUNT and not has_compiler_options.get():
            return replace(self, lane_count=MIN_ROLLED_LANE_COUNT)
        return self

    def make_lane_ops(self, is_active: LaneMask) -> LaneOps:
        return SkippingLaneOps(fusion_barrier(jnp.where(is_active, ~np.uint32(0), 0)))

    def compile_rollout(self, function: Callable[..., T]) -> Callable[..., T]:
        return compile_as_single_kernel(function)

    def compile_scalar_loops(self, function: Callable[..., T]) -> Callable[..., T]:
        return function


@dataclass(frozen=True)
class SplitKernelExecutor(KernelExecutor):
    """Compiles the environment's calls as separate kernels, for a network that cannot be part of one."""

    affine = None

    def refill_lanes(self, program: LaneProgram, queue: JobQueue) -> JobQueue:
        return compile_as_single_kernel(super().refill_lanes)(program, queue)

    def compile_rollout(self, function: Callable[..., T]) -> Callable[..., T]:
        return function

    def compile_env_call(self, function: Callable[..., T]) -> Callable[..., T]:
        return compile_as_single_kernel(function)


def _set_last_axis(tree: T, item: T, index: Array) -> T:
    return jax.tree.map(lambda values, value: set_row(values, value, index, values.ndim - 1), tree, item)
