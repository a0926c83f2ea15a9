"""The loop that keeps a batch of lanes filled from a queue of jobs, which each back end specializes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32, PyTree, UInt32

from popjax.backends.compilation import T, compile_as_single_kernel
from popjax.rollout.spec import Act, EpisodeState, Scores
from popjax.types import BoolScalar, IntScalar, LaneMask
from popjax_envs.lane_ops import LaneOps


class Status:
    """The status of a lane. `FINISHED` and `ACTIVE` are separate bits, so one OR summarizes a batch."""

    IDLE, FINISHED, ACTIVE = np.arange(3, dtype=np.uint32)


class LaneBatch(NamedTuple):
    """The state of the lanes of one device. Every leaf has the lanes on its last axis."""

    job_index: Int32[Array, " lanes"]
    status: UInt32[Array, " lanes"]
    lane_params: PyTree
    """What each lane holds of its member; see `LaneBinding`."""
    episode_state: EpisodeState

    def has_work(self) -> BoolScalar:
        """Returns whether any lane is active, or has a score to store."""
        return (self.status != Status.IDLE).any()


class JobQueue(NamedTuple):
    """The jobs of one device, which start in the order of their indices, and the lanes that run them."""

    next_job_index: IntScalar
    job_count: IntScalar
    scores: Scores
    """On the last axis, an entry for each job and then a scratch entry for lanes that have no result."""
    batch: LaneBatch


class LaneProgram(NamedTuple):
    """What an executor runs in its lanes."""

    start_job: Callable[[IntScalar], tuple[PyTree, EpisodeState]]
    """Maps a job index to the `lane_params` and the initial `episode_state` of one lane."""
    make_act: Callable[[PyTree, LaneMask], Act]
    """Maps `lane_params` and the mask of the active lanes to the policy of those lanes."""
    step_batch: Callable[[LaneOps, Act, LaneBatch], LaneBatch]
    """Advances every lane by one environment step."""


@dataclass(frozen=True)
class LaneExecutor(ABC):
    """Schedules a batch of lanes. Executors differ in their loops and kernels, never in the episodes.

    Attributes:
        lane_count: The size of the batch.
        lanes_per_member: This many adjacent lanes run one member and start together, to share its weights.
        affine: Computes a dense layer for lanes that hold their own weights. None selects matrix products.
    """

    lane_count: int
    lanes_per_member: int = field(default=1, kw_only=True)
    affine: ClassVar[Any] = None

    def run_queue(self, program: LaneProgram, job_count: IntScalar, capacity: int) -> Scores:
        """Runs the jobs with indices below `job_count`, and returns `capacity` scores on the last axis."""

        def make_zeros(types: PyTree, last_axis_size: int) -> PyTree:
            return jax.tree.map(lambda x: jnp.zeros((*x.shape, last_axis_size), x.dtype), types)

        def refill_and_run(queue: JobQueue) -> JobQueue:
            queue = self.refill_lanes(program, queue)
            return queue._replace(batch=self.run_chunk(program, queue.batch))

        # Every lane starts as if it had finished the scratch job, so that the first refill fills the batch.
        param_types, state_types = jax.eval_shape(program.start_job, jnp.int32(0))
        job_indices = jnp.full(self.lane_count, capacity, jnp.int32)
        statuses = jnp.full(self.lane_count, Status.FINISHED)
        batch = LaneBatch(job_indices, statuses, *make_zeros((param_types, state_types), self.lane_count))
        queue = JobQueue(jnp.int32(0), job_count, make_zeros(state_types.score, capacity + 1), batch)
        queue = jax.lax.while_loop(lambda queue: queue.batch.has_work(), refill_and_run, queue)
        return jax.tree.map(lambda x: x[..., :capacity], queue.scores)

    @abstractmethod
    def run_chunk(self, program: LaneProgram, batch: LaneBatch) -> LaneBatch:
        """Advances `batch` by some steps. A lane that finishes keeps the score of its last step."""

    @abstractmethod
    def refill_lanes(self, program: LaneProgram, queue: JobQueue) -> JobQueue:
        """Stores the scores of the finished lanes in `queue`, and starts its next jobs in them."""

    @abstractmethod
    def reset_lanes(self, mask: LaneMask, init_lane: Callable[[Array], T], tree: T) -> T:
        """Replaces each lane of `tree` that is in `mask` with `init_lane(lane_index)`."""

    def adapt_to_compiler_options(self) -> "LaneExecutor":
        """Returns the executor that suits the compiler options of the `jit` that is being traced."""
        return self

    def make_lane_ops(self, is_active: LaneMask) -> LaneOps:
        """Returns the environment's lane operations, which may skip work that no active lane needs."""
        return LaneOps()

    def compile_rollout(self, function: Callable[..., T]) -> Callable[..., T]:
        """Wraps a function that runs many steps."""
        return function

    def compile_env_call(self, function: Callable[..., T]) -> Callable[..., T]:
        """Wraps an environment's `observe` or `step`."""
        return function

    def compile_scalar_loops(self, function: Callable[..., T]) -> Callable[..., T]:
        """Wraps an interpreted actor's loops, which need their own kernel unless they are already in one."""
        return compile_as_single_kernel(function)
