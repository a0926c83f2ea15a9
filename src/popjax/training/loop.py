"""`TrainingLoop`: between compiled calls it logs, validates, saves and applies the stop rules."""

import contextlib
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from popjax.distributed.process_group import get_process_group
from popjax.evaluation.result import Result
from popjax.storage import metrics, result_file
from popjax.storage.checkpoint import save_checkpoint
from popjax.storage.run_directory import CHECKPOINT_DIRECTORY, RunDirectory
from popjax.storage.run_state import BestCandidate, RunState, to_checkpoint
from popjax.training import archives, compile_time, generations, progress, stopping, validation
from popjax.training.batching import read_clock
from popjax.training.context import RunContext
from popjax.training.publisher import PolicyPublisher, StoredPolicy
from popjax.utils import signals
from popjax.utils.threads import run_in_thread

CALL_SECONDS = 0.4
"""The target duration of one compiled call."""
CHECKPOINT_SECONDS = 5.0
MAX_CHECKPOINT_FRACTION = 0.02
"""The checkpoint interval grows if checkpoints would take more than this fraction of the time."""
SLOW_CALL_SECONDS = 10.0
"""A checkpoint is written during a longer call, before a cluster's failed process can abort this one."""
MAX_COMPILE_FRACTION = 0.5
"""A run warns if compilation took more than this fraction of a `seconds` budget."""

logger = logging.getLogger("popjax")

T = TypeVar("T")
Callback = Callable[[Any], object]


def _add_validation(rows: metrics.Rows, candidate: BestCandidate) -> metrics.Rows:
    """Returns `rows` with the scores of `candidate` in the last one."""
    return rows | {name: np.append(rows[name][:-1], value) for name, value in candidate.columns.items()}


class TrainingLoop:
    """The host side of a run. In a cluster every process runs one, and all make the same decisions.

    Attributes:
        run_state: All that the run has learned so far.
        saved_generation: The generation of the newest checkpoint on disk.
        elites: The archive that `finish` published, if the learner keeps one.
    """

    def __init__(
        self,
        context: RunContext,
        validator: validation.Validator,
        directory: RunDirectory,
        run_state: RunState,
        stored_policy: StoredPolicy | None = None,
    ) -> None:
        self.context, self.directory, self.run_state = context, directory, run_state
        self.publisher = PolicyPublisher(context, directory, run_state.best_candidate, stored_policy)
        self.saved_generation = run_state.generation
        self.elites: Any = None
        self._settings, self._validator, self._group = context.settings, validator, get_process_group()
        self._final_candidate: BestCandidate | None = None
        self._compile_seconds, self._is_validation_compiled = run_state.compile_seconds, False
        self._start_time = read_clock() - run_state.last_row["seconds"]

    @property
    def rows(self) -> metrics.Rows:
        """The metrics so far, with the validation of the last generation if it has had one."""
        rows = metrics.concatenate_rows(self.run_state.history)
        return _add_validation(rows, self._final_candidate) if self._final_candidate else rows

    def run(self, callback: Callback | None, show_progress: bool) -> str:
        """Trains until a stop rule is met, and returns its name. The run is saved however it ends."""
        if self._is_validation_due():
            self._validate()
            self.publisher.publish(self.run_state.best_candidate)
        log = metrics.MetricsLog(self.directory, self.run_state.history, self._settings.tensorboard)
        if show_progress := show_progress and self._group.is_primary:
            print(self.context.learner.backend, file=sys.stderr)
        bar = progress.ProgressBar(self._settings, self.run_state.last_row, show_progress)
        try:
            with contextlib.closing(log), contextlib.closing(bar):
                stop_reason = self._train(log, bar, callback)
                self._save()
                if np.isnan(self.run_state.last_row["validation"]):
                    # Outside `run_state`, this score cannot affect a resume to a longer total.
                    state = self.run_state.learner_state
                    self._final_candidate = run_in_thread(self._validator.validate_state, state).result()
                    log.add_final_validation(self.rows)
        except BaseException:
            # If the disk is full, the first error is the one to report.
            with signals.defer_signals(), contextlib.suppress(OSError):
                self._save()
                metrics.write_history(self.directory, self.run_state.history)
            raise
        return stop_reason

    def finish(self, stop_reason: str) -> Result:
        """Publishes the best validated policy, and scores it on the test episodes."""
        context, run_state = self.context, self.run_state
        best = run_state.best_candidate.select_better(self._final_candidate or run_state.best_candidate)
        best = self.publisher.publish_final(best, run_state.generation)
        evaluator = context.make_evaluator(context.task.get_test_set(), context.summaries)
        weights = self.publisher.policy.weights
        arguments = context.task, context.actor, weights, context.policy_fitness
        result = run_in_thread(evaluator.compute_result, *arguments).result()
        archive_arguments = context, self.directory, run_state.learner_state, result
        self.elites, result = run_in_thread(archives.publish_archive, *archive_arguments).result()
        summary = {
            "stopped_by": stop_reason,
            "generations": run_state.generation,
            **{name: value if np.isfinite(value) else None for name, value in best.columns.items()},
            **({"validation_params": "randomized"} if context.task.randomize else {}),
            "excluded_validation_episodes": self._validator.excluded_episode_count,
            "compile_seconds": run_state.compile_seconds,
            "backend": context.learner.backend._asdict(),
            "objects": context.fingerprints,
            **result.to_dict(),
        }
        self.directory.write(lambda path: result_file.write_result(path, summary))
        budget = self._settings.seconds or 0
        is_mostly_compilation = run_state.compile_seconds > MAX_COMPILE_FRACTION * budget
        if stop_reason == "seconds" and is_mostly_compilation and self._group.is_primary:
            logger.warning(
                f"Compiling took {run_state.compile_seconds:.3g} s of seconds = {budget:g}, so the score is "
                f"that of only {run_state.generation} generation(s). Resume with more seconds."
            )
        return result

    def _call(self, function: Callable[..., T], *args: Any) -> T:
        """Returns `function(*args)`, interruptibly, and adds up the time that it spends compiling."""
        signals.raise_pending_signal()
        future = run_in_thread(compile_time.measure_compilation, function, *args)
        try:
            future.exception(SLOW_CALL_SECONDS)
        except TimeoutError:
            self._save()
        result, compile_seconds = future.result()
        self._compile_seconds += compile_seconds
        return result

    def _wait_for_compilation(self, compile_program: Callable[..., object], *args: Any) -> None:
        """Counts the whole call as compilation, as it may wait for another thread that compiles."""
        start_time, earlier_seconds = read_clock(), self._compile_seconds
        self._call(compile_program, *args)
        self._compile_seconds = earlier_seconds + read_clock() - start_time

    def _train(self, log: metrics.MetricsLog, bar: progress.ProgressBar, callback: Callback | None) -> str:
        if stopping.get_stop_reason(self._settings, self.run_state) is None:
            state, generation = self.run_state.learner_state, self.run_state.generation
            self._wait_for_compilation(self.context.precompile, state, generation)
        # A crash discards the earlier generations of the same call.
        max_count = 1 if self.context.task.adapter.can_crash else generations.MAX_GENERATIONS_PER_CALL
        count, next_checkpoint_time = 1, read_clock() + CHECKPOINT_SECONDS
        while (stop_reason := stopping.get_stop_reason(self._settings, self.run_state)) is None:
            previous = self.run_state
            call_seconds = self._advance(count)
            if self._is_validation_due():
                self._validate()
            log.append(self.run_state.history)
            bar.update(self.run_state.last_row, call_seconds)
            if self.run_state.best_candidate is not previous.best_candidate:
                self.publisher.publish(self.run_state.best_candidate)
            if (start_time := read_clock()) >= next_checkpoint_time:
                self._save()
                interval = max(CHECKPOINT_SECONDS, (read_clock() - start_time) / MAX_CHECKPOINT_FRACTION)
                next_checkpoint_time = start_time + interval
            if callback:
                callback(metrics.to_dataframe(self.run_state.history[-1]))
            target_count = (self.run_state.generation - previous.generation) * CALL_SECONDS / call_seconds
            count = int(np.clip(target_count, 1, min(8 * count, max_count)))
        return stop_reason

    def _advance(self, count: int) -> float:
        """Makes one compiled call of at most `count` generations, and returns its duration.

        The call does not run past a validation, a refresh of the levels or the last generation.
        """
        context, previous, generation = self.context, self.run_state, self.run_state.generation
        refresh_interval = context.task.refresh_interval or generations.MAX_GENERATIONS_PER_CALL
        next_refresh = stopping.get_next_multiple(refresh_interval, generation)
        next_validation = stopping.get_next_validation(self._settings, generation)
        limit = min(next_refresh, next_validation, stopping.get_last_generation(self._settings))
        count = min(count, limit - generation)
        self._call(context.get_training_env, generation)  # Generates new levels outside the timed call.
        start_time = read_clock()
        state, rows = self._call(context.run_generations, previous.learner_state, generation, count)
        clocks = (end_time := read_clock()) - self._start_time, end_time - start_time
        state, (seconds, call_seconds) = self._call(self._group.synchronize_state, state, *clocks)
        stage_columns, validates_fitness = context.task.get_stage_columns(), bool(context.policy_fitness)
        new_rows = metrics.make_rows(rows, previous.last_row, seconds, stage_columns, validates_fitness)
        best = previous.best_candidate
        if best.score == -np.inf:  # Until a candidate is validated, the learner's own estimate stands in.
            best = best._replace(weights=self._call(context.get_candidates, state)[0])
        self.run_state = RunState(state, best, (*previous.history, new_rows), self._compile_seconds)
        return call_seconds

    def _is_validation_due(self) -> bool:
        """Validation is a separate step, so that a run that is interrupted in it keeps its generations."""
        generation = self.run_state.generation
        if generation == 0 or generation != stopping.get_next_validation(self._settings, generation - 1):
            return False
        return np.isnan(self.run_state.last_row["validation"])

    def _validate(self) -> None:
        if not self._is_validation_compiled:
            self._wait_for_compilation(lambda: self.context.prepare_validation().result())
            self._is_validation_compiled = True
        candidate = self._call(self._validator.validate_state, self.run_state.learner_state)
        *earlier_chunks, rows = self.run_state.history
        rows = _add_validation(rows, candidate)
        best = self.run_state.best_candidate.select_better(candidate)
        self.run_state = self.run_state._replace(best_candidate=best, history=(*earlier_chunks, rows))

    def _save(self) -> None:
        def write_checkpoint(path: Path) -> None:
            checkpoint = to_checkpoint(self.run_state, self._settings, self.context.fingerprints)
            save_checkpoint(path / CHECKPOINT_DIRECTORY, self.run_state.generation, checkpoint)

        with signals.defer_signals():
            if self.run_state.generation > self.saved_generation:
                self.directory.write(write_checkpoint)
                self.saved_generation = self.run_state.generation
                self.publisher.publish(self.run_state.best_candidate)
