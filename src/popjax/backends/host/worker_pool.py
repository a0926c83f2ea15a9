"""A loky worker process for each core, with a shared job queue and detection of workers that hang."""

import contextlib
import contextvars
import functools
import gc
import os
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent import futures
from pathlib import Path

import jax
import loky
import numpy as np
import psutil
from filelock import FileLock
from numpy.lib.format import open_memmap

from popjax import runtime
from popjax.backends.host import worker
from popjax.backends.host.messages import EpisodeResult, Jobs, Leaves, RolloutRequest
from popjax.rollout.host_env import HostEnv
from popjax.utils import host_memory

BYTES_PER_WORKER = 400e6
MIN_JOBS_PER_LANE = 8
"""With fewer, one worker would hold the last episodes in its lanes while the others were idle."""
POLL_INTERVAL_SECONDS, STARTUP_TIMEOUT_SECONDS = 0.25, 300
STATUS_FILE, STATUS_ROW_SIZE = "status.npy", 16
"""Shared memory, in rows of whole cache lines. A worker's row starts with its heartbeat count and its job
index, and the last row with the index of the next job in the queue."""
WORKER_ENVIRONMENT = {
    **dict.fromkeys(["PJRT_NPROC", "JAX_NUM_CPU_DEVICES", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1"),
    "OPENCV_FOR_THREADS_NUM": "1",
    "JAX_PLATFORMS": "cpu",
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false",
    **dict.fromkeys(["PYGAME_HIDE_SUPPORT_PROMPT", "SDL_NO_SIGNAL_HANDLERS"], "1"),
    **dict.fromkeys(["SDL_AUDIODRIVER", "SDL_VIDEODRIVER"], "dummy"),
}
"""Makes a worker single-threaded, silent and headless."""

_current_pool = contextvars.ContextVar["WorkerPool"]("worker_pool")


@contextlib.contextmanager
def keep_worker_pool(max_workers: int | None = None) -> Iterator["WorkerPool"]:
    """Opens a block in which all host rollouts share one pool. A nested block uses the outer block's pool."""
    if pool := _current_pool.get(None):
        yield pool
        return
    with contextlib.closing(WorkerPool(max_workers)) as pool:
        token = _current_pool.set(pool)
        try:
            yield pool
        finally:
            _current_pool.reset(token)


class WorkerPool:
    """Worker processes that start on first use. Cores, memory and `max_workers` limit their number."""

    def __init__(self, max_workers: int | None) -> None:
        self._max_workers, self._is_closed = max_workers or runtime.get_core_count(), False
        self._executor: loky.ProcessPoolExecutor | None = None
        self._lock = threading.Lock()  # After an interrupt, one thread closes the pool while another uses it.

    def run_jobs(self, env: HostEnv, request: RolloutRequest, leaves: Leaves) -> list[EpisodeResult]:
        """Returns the results in job order.

        Raises:
            ChildProcessError: If a worker raises or crashes.
            TimeoutError: If a step takes longer than `env.step_timeout_seconds`.
        """
        with self._lock:
            if self._is_closed:
                raise futures.CancelledError
            self._executor = self._executor or self._start_workers()
            # The workers memory-map the population, because the parents of a deep GA exceed 100 MB.
            paths = [self._directory / f"{index}.npy" for index in range(len(leaves))]
            for path, leaf in zip(paths, leaves, strict=True):
                path.unlink(missing_ok=True)
                np.save(path, leaf, allow_pickle=False)
            self._shared_status[:] = 0
            task_count = min(self._worker_count, len(request.jobs))
            lane_count = max(1, len(request.jobs) // (task_count * MIN_JOBS_PER_LANE))
            with _block_sigint():
                submit = functools.partial(self._executor.submit, _run_worker, self._directory)
                tasks = [submit(index, request, paths, lane_count) for index in range(task_count)]
        try:
            self._wait_for_tasks(tasks, env, request.jobs)
        except BaseException:
            with self._lock:
                self._stop_workers()
            raise
        return sorted((result for task in tasks for result in task.result()), key=lambda x: x.job_index)

    def close(self) -> None:
        """Kills the workers. Later calls of `run_jobs` raise a CancelledError."""
        with self._lock:
            self._is_closed = True
            self._stop_workers()

    def _start_workers(self) -> loky.ProcessPoolExecutor:
        memory_limit = int(host_memory.get_available_bytes() // BYTES_PER_WORKER)
        self._worker_count = max(1, min(self._max_workers, runtime.get_core_count(), memory_limit))
        self._directory = Path(tempfile.mkdtemp(prefix="popjax-"))
        status_shape = self._worker_count + 1, STATUS_ROW_SIZE
        self._shared_status = open_memmap(self._directory / STATUS_FILE, "w+", np.int64, status_shape)
        variables = WORKER_ENVIRONMENT | {"JAX_ENABLE_X64": str(jax.config.read("jax_enable_x64"))}
        initializer = functools.partial(_init_worker, self._directory, os.getpid())
        return loky.ProcessPoolExecutor(self._worker_count, initializer=initializer, env=variables)

    def _stop_workers(self) -> None:
        if executor := self._executor:
            self._executor = None
            executor.shutdown(kill_workers=True)
            shutil.rmtree(self._directory, ignore_errors=True)

    def _wait_for_tasks(self, tasks: Sequence[futures.Future], env: HostEnv, jobs: Jobs) -> None:
        """Measures time in polls, so that a suspension of the whole run does not count as a hang."""
        last_heartbeats, idle_seconds, pending = np.zeros(len(tasks), int), np.zeros(len(tasks)), set(tasks)
        while pending:
            pending = futures.wait(tasks, POLL_INTERVAL_SECONDS, futures.FIRST_EXCEPTION).not_done
            heartbeats, job_indices = np.array(self._shared_status[: len(tasks), :2]).T
            idle_seconds = np.where(heartbeats == last_heartbeats, idle_seconds + POLL_INTERVAL_SECONDS, 0)
            last_heartbeats = heartbeats
            for index, task in enumerate(tasks):
                has_started = heartbeats[index] > 0
                location = f" in the episode with seed {jobs[job_indices[index], 1]}" if has_started else ""
                if task not in pending and (error := task.exception()):
                    description = _describe_error(error, location)
                    raise ChildProcessError(f"the simulator {env.name} {description}") from error
                timeout_seconds = env.step_timeout_seconds if has_started else STARTUP_TIMEOUT_SECONDS
                if task in pending and idle_seconds[index] >= timeout_seconds:
                    raise TimeoutError(
                        f"the simulator {env.name} hung{location}: it did not respond for "
                        f"{idle_seconds[index]:g} s; if it is only slow, raise hang_seconds"
                    )


@contextlib.contextmanager
def _block_sigint() -> Iterator[None]:
    """Processes that start in the block inherit the signal mask, which protects them while they import."""
    set_mask = getattr(signal, "pthread_sigmask", lambda *_: ())  # Windows has no signal masks.
    previous_mask = set_mask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        set_mask(signal.SIG_SETMASK, previous_mask)


def _describe_error(error: BaseException, location: str) -> str:
    if isinstance(error, futures.BrokenExecutor):
        exit_codes = str(error).partition("exit codes of the workers are {")[2].partition("}")[0]
        return f"crashed, or was killed for its memory use: {exit_codes or str(error).splitlines()[0]}"
    return f"failed{location}: {type(error).__name__}: {error}"


def _init_worker(directory: Path, parent_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent process handles Ctrl-C.
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # A thread switch outweighs a small network.
    gc.freeze()  # Environments trigger full collections, which would otherwise traverse all of JAX's objects.

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(POLL_INTERVAL_SECONDS)
        for child in psutil.Process().children(recursive=True):  # An environment may have started a server.
            with contextlib.suppress(psutil.Error):
                child.kill()
        shutil.rmtree(directory, ignore_errors=True)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _run_worker(
    directory: Path, worker_index: int, request: RolloutRequest, paths: Sequence[Path], lane_count: int
) -> list[EpisodeResult]:
    shared_status = open_memmap(directory / STATUS_FILE)
    lock = FileLock(directory / "lock", poll_interval=1e-4)
    worker_row, queue_row = shared_status[worker_index].data, shared_status[-1].data

    def claim_jobs() -> Iterator[int]:
        while True:
            with lock:
                job_index, queue_row[0] = queue_row[0], queue_row[0] + 1
            if job_index >= len(request.jobs):
                return
            yield job_index

    def send_heartbeat(job_index: int) -> None:
        worker_row[0], worker_row[1] = worker_row[0] + 1, job_index

    population = [np.load(path, mmap_mode="c") for path in paths]
    return worker.run_jobs(request, population, claim_jobs(), lane_count, send_heartbeat)
