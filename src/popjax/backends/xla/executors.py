"""The executors of `xla`: a wide batch of lanes that runs fixed-length chunks of straight-line steps."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Int32

from popjax.backends.lanes.executor import JobQueue, LaneBatch, LaneExecutor, LaneProgram, Status, T
from popjax.policies import layers
from popjax.rollout.spec import Act
from popjax.types import LaneMask
from popjax_envs.lane_ops import LaneOps


@dataclass(frozen=True)
class ScanExecutor(LaneExecutor):
    """Scans chunks of steps that contain no loop or branch, which suits a GPU.

    Attributes:
        starts_jobs_serially: Whether a refill computes initial states one at a time, for only the lanes that
            need one. Otherwise it computes one for every lane, and discards most.
    """

    steps_per_chunk: int = 32
    starts_jobs_serially: bool = False
    affine: ClassVar[Any] = staticmethod(layers.affine)

    def run_chunk(self, program: LaneProgram, batch: LaneBatch) -> LaneBatch:
        return lax.cond(batch.has_work(), functools.partial(self._run_steps, program), lambda x: x, batch)

    def refill_lanes(self, program: LaneProgram, queue: JobQueue) -> JobQueue:
        batch = queue.batch
        is_block_finished = (batch.status == Status.FINISHED).reshape(-1, self.lanes_per_member).all(axis=1)
        is_finished = is_block_finished.repeat(self.lanes_per_member)
        indices, new_scores = jnp.where(is_finished, batch.job_index, -1), batch.episode_state.score
        scores = jax.tree.map(lambda stored, new: stored.at[..., indices].set(new), queue.scores, new_scores)
        jobs = queue.next_job_index + jnp.cumsum(is_finished, dtype=jnp.int32) - 1
        is_starting = is_finished & (jobs < queue.job_count)

        def start_jobs() -> LaneBatch:
            return LaneBatch(jobs, jnp.uint32(Status.ACTIVE), *jax.vmap(program.start_job, out_axes=-1)(jobs))

        batch = batch._replace(status=jnp.where(is_finished, Status.IDLE, batch.status))
        if self.starts_jobs_serially:
            batch = _start_jobs_serially(program, jobs, is_starting, batch)
        else:
            batch = _replace_lanes(is_starting, start_jobs, batch)
        return JobQueue(jobs[-1] + 1, queue.job_count, scores, batch)

    def reset_lanes(self, mask: LaneMask, init_lane: Callable[[Array], T], tree: T) -> T:
        init_lanes = jax.vmap(init_lane, out_axes=-1)
        return _replace_lanes(mask, lambda: init_lanes(jnp.arange(self.lane_count, dtype=jnp.int32)), tree)

    def _run_steps(self, program: LaneProgram, batch: LaneBatch) -> LaneBatch:
        act = program.make_act(batch.lane_params, batch.status == Status.ACTIVE)
        return self._scan_steps(program, act, batch)

    def _scan_steps(self, program: LaneProgram, act: Act, batch: LaneBatch) -> LaneBatch:
        def run_step(batch: LaneBatch, _: None) -> tuple[LaneBatch, None]:
            next_batch = program.step_batch(LaneOps(), act, batch)
            state = next_batch.episode_state
            score = optax.tree.where(batch.status == Status.ACTIVE, state.score, batch.episode_state.score)
            return next_batch._replace(episode_state=state._replace(score=score)), None

        return lax.scan(run_step, batch, length=self.steps_per_chunk)[0]


@dataclass(frozen=True)
class MatmulExecutor(ScanExecutor):
    """Uses matrix products on a CPU, for a large network or for a rollout that does not fit the kernel."""

    affine = None

    def _run_steps(self, program: LaneProgram, batch: LaneBatch) -> LaneBatch:
        """Runs under `vmap`, as matrix products, gathers and scatters are fastest with the lanes first."""

        def run_block(block: LaneBatch) -> LaneBatch:
            act = program.make_act(block.lane_params[0], (block.status == Status.ACTIVE).any())
            return jax.vmap(functools.partial(self._scan_steps, program, act))(block)

        block_shape = self.lane_count // self.lanes_per_member, self.lanes_per_member
        blocks = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0).reshape(*block_shape, *x.shape[:-1]), batch)
        blocks = jax.vmap(run_block)(blocks)
        return jax.tree.map(lambda x: jnp.moveaxis(x.reshape(self.lane_count, *x.shape[2:]), 0, -1), blocks)


def _start_jobs_serially(
    program: LaneProgram, jobs: Int32[Array, " lanes"], mask: LaneMask, batch: LaneBatch
) -> LaneBatch:
    """Starts the job `jobs[i]` in each lane i of `mask`."""
    (lane_indices,) = jnp.nonzero(mask, size=len(mask))

    def start_job(index: Array, batch: LaneBatch) -> LaneBatch:
        lane_index = lane_indices[index]
        lane = LaneBatch(jobs[lane_index], jnp.uint32(Status.ACTIVE), *program.start_job(jobs[lane_index]))
        return jax.tree.map(lambda lanes, value: lanes.at[..., lane_index].set(value), batch, lane)

    return lax.fori_loop(0, mask.sum(), start_job, batch)


def _replace_lanes(mask: LaneMask, make_lanes: Callable[[], T], tree: T) -> T:
    """Takes the lanes in `mask` from `make_lanes()`, which is evaluated only if there are any."""
    return lax.cond(mask.any(), lambda old: optax.tree.where(mask, make_lanes(), old), lambda old: old, tree)
