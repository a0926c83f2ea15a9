"""`train` and `resume`."""

import contextlib
import logging
import shlex
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from popjax.api.run import Run
from popjax.backends.host.worker_pool import keep_worker_pool
from popjax.config.settings import merge_settings, validate_settings
from popjax.distributed.process_group import ClusterError, get_process_group
from popjax.evaluation.policy import Policy, load
from popjax.storage import archive_file, checkpoint, config_file, files, metrics, provenance, run_directory
from popjax.storage.run_directory import CONFIG_FILE, RESULT_FILE, START_FILE, RunDirectory
from popjax.storage.run_state import BestCandidate, RunState, check_settings, from_checkpoint
from popjax.training import publisher, stopping
from popjax.training.context import RunContext, resolve_arguments
from popjax.training.loop import Callback, TrainingLoop
from popjax.training.user_objects import UserObjects, split_arguments
from popjax.training.validation import Validator
from popjax.types import EnvLike, HostWeights
from popjax.utils import fingerprints, signals
from popjax.utils.threads import run_in_thread

RESCORING_SETTINGS = {"test_episodes", "archive_episodes"}
"""A resume may change these too, as they affect only the reported score."""

logger = logging.getLogger("popjax")


def train(
    env: EnvLike = None,
    *,
    out: files.PathLike | None = None,
    config: files.PathLike | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Evolves a policy, selects it on validation episodes and scores it on test episodes.

    Args:
        env: "mario", "cartpole", "lunar-lander", "gymnax:ID", "gymnasium:ID", or an environment object of
            either library. A config file may name it instead.
        out: The run directory, which must not contain a run yet. The default is a new one under `runs/`.
        config: A TOML file of settings, such as another run's `config.toml`. Keywords override it.
        callback: Called with a DataFrame of the new rows of metrics, after each batch of generations.
        progress: Whether to show a progress bar.
        **settings: The flags of `popjax train`, with underscores. `policy` may also be a Flax module,
            `strategy` an object from `popjax.strategies` or from evosax, `fitness` a function
            `(scores, weights) -> [members]`, and `randomize` a function `(key, params) -> params`.

    Returns:
        The finished run. In a notebook, an interrupted run is returned too.

    Raises:
        ValueError: If a setting is invalid. Nothing has been written then.
        MemoryError: If the run would not fit in memory.
        KeyboardInterrupt: On SIGINT, SIGTERM or SIGHUP, once the run is saved.
    """
    with _enter_command("train", callback) as stack:
        arguments = resolve_arguments(env, config, settings)
        path = None if out is None else run_directory.parse_local_path("out", out)
        if path is not None and get_process_group().is_primary:
            run_directory.check_unused(path)
        context = RunContext(*arguments)
        start_weights = context.start.weights if context.start else None
        _check_processes_agree(context, start_weights)

        def create_directory() -> RunDirectory:
            new_path = path or run_directory.make_default_directory(context.settings.env)
            new_path.mkdir(parents=True, exist_ok=True)
            directory = stack.enter_context(run_directory.lock_run_directory(new_path))
            run_directory.check_unused(new_path)
            if context.start:
                _copy_start(context.start, new_path / START_FILE, context.user_objects)
            record = provenance.get_provenance(context.settings, context.learner.execution_plan)
            config_file.write_config(new_path / CONFIG_FILE, context.settings, record)
            return directory

        directory, validator = _open_on_primary(create_directory), Validator(context)
        run_state = _init_run_state(context, validator, start_weights)
        return _run_loop(TrainingLoop(context, validator, directory, run_state), callback, progress)


def resume(
    run: files.PathLike | Run,
    *,
    env: EnvLike = None,
    callback: Callback | None = None,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Continues from a run's last checkpoint, to the same result as if it had never stopped.

    Args:
        run: A run directory, or a `Run`, which also supplies the objects that it was trained with.
        env: Needed only if the run was trained on an environment object that has no name.
        callback: As for `train`.
        progress: Whether to show a progress bar.
        **settings: New stop rules (`generations` is the new total), `test_episodes`, `device`, `backend`,
            `hang_seconds` or `tensorboard`; and any objects or functions of your own that the run had.

    Returns:
        The finished run.

    Raises:
        ValueError: If any other setting, or an object, differs from that of the run.
    """
    path = run.folder if isinstance(run, Run) else run_directory.parse_local_path("run", run)
    with _enter_command("resume", callback) as stack:
        broadcast = get_process_group().broadcast_from_primary

        def open_directory() -> RunDirectory:
            run_directory.check_is_run(path)
            return stack.enter_context(run_directory.lock_run_directory(path))

        directory = _open_on_primary(open_directory)
        stored = broadcast(lambda: config_file.read_run_settings(directory.path).to_dict())
        overrides, user_objects = split_arguments(env, settings)
        if "start" in overrides:
            raise ValueError("cannot resume with a new start: give it to a new run")
        if isinstance(run, Run):
            passed = {name: value for name, value in user_objects._asdict().items() if value is not None}
            user_objects = run.user_objects._replace(**passed)
        resolved = validate_settings(merge_settings(stored, overrides))
        check_settings(stored, resolved, RESCORING_SETTINGS)
        validator = Validator(context := RunContext(resolved, user_objects))
        _check_processes_agree(context, None)

        saved = broadcast(lambda: _read_saved_state(directory.path, context))
        if "arrays" in saved:
            run_state = _restore_run_state(context, checkpoint.Checkpoint(**saved))
        else:
            run_state = _init_run_state(context, validator, saved.get("start"))
        weights = broadcast(lambda: _read_other_weights(directory.path, context, run_state.best_candidate))
        candidate = None if weights is None else run_in_thread(validator.validate_weights, [weights]).result()
        generation = run_state.generation
        resume_number, logged_count = broadcast(lambda: _record_resume(directory.path, context, generation))
        stored_policy = candidate and publisher.StoredPolicy(candidate, logged_count, resume_number)
        loop = TrainingLoop(context, validator, directory, run_state, stored_policy)
        return _run_loop(loop, callback, progress)


@contextlib.contextmanager
def _enter_command(name: str, callback: Callback | None) -> Iterator[contextlib.ExitStack]:
    """Handles signals and the failures of other processes, and yields a stack for the run's resources."""
    group = get_process_group()
    with signals.handle_signals(), group.propagate_failures(), contextlib.ExitStack() as stack:
        group.check_equal({"commands": name})
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function of a DataFrame, not {callback!r:.60}")
        stack.enter_context(keep_worker_pool())
        yield stack


def _open_on_primary(open_directory: Callable[[], RunDirectory]) -> RunDirectory:
    """Calls `open_directory` in the primary process. The others get a directory that ignores writes."""
    group = get_process_group()
    directory = open_directory() if group.is_primary else None
    path = group.broadcast_from_primary(lambda: directory and str(directory.path))
    return directory or RunDirectory(Path(str(path)))


def _copy_start(start: Policy, path: Path, user_objects: UserObjects) -> None:
    """Stores a copy of `start`, so that the run can be repeated even if the original changes."""
    if not path.exists():
        start.save(path)
    elif not np.array_equal(load(path, user_objects.policy).weights, start.weights):
        raise FileExistsError(f"{path} holds another policy than start; move it, or choose another out")


def _check_processes_agree(context: RunContext, start_weights: HostWeights | None) -> None:
    group, values = get_process_group(), context.settings.to_dict()
    versions = provenance.get_library_versions(context.settings)
    values |= {f"versions of {name}": version for name, version in versions.items()}
    group.check_equal(values | {"weights to start from": fingerprints.compute_checksum(start_weights)})
    expected = group.broadcast_from_primary(lambda: context.fingerprints)
    if name := fingerprints.find_changed_object(expected, context.fingerprints):
        raise ValueError(f"the processes were started with different objects as {name}")


def _read_saved_state(path: Path, context: RunContext) -> dict[str, Any]:
    """Returns the fields of the last checkpoint, or without one, any initial weights under "start"."""
    if latest := checkpoint.load_latest_checkpoint(path / run_directory.CHECKPOINT_DIRECTORY):
        check_settings(latest.metadata["settings"], context.settings, RESCORING_SETTINGS)
        return latest._asdict()
    if (path / RESULT_FILE).exists():
        raise FileNotFoundError(
            f"{path} has no complete checkpoint, and running it again would overwrite its results; "
            "train a new run with it as `start`"
        )
    logger.warning("%s has no complete checkpoint, so the run restarts from generation 0.", path)
    if not context.settings.start:
        return {}
    context.check_start(start := load(context.settings.start, context.user_objects.policy))
    return {"start": start.weights}


def _read_other_weights(path: Path, context: RunContext, best_candidate: BestCandidate) -> HostWeights | None:
    """Returns the weights of the policy file, unless it is unreadable or holds `best_candidate`."""
    try:
        weights = load(path, context.user_objects.policy).weights
    except (FileNotFoundError, ValueError):
        return None
    expected = context.make_policy(best_candidate.weights).weights
    return weights if weights.shape == expected.shape and not np.array_equal(weights, expected) else None


def _record_resume(path: Path, context: RunContext, generation: int) -> list[int]:
    """Adds a resume from `generation` to the config file, and deletes the result of the now unfinished run.

    Returns:
        The number of this resume, and the highest generation that the run has ever logged.
    """
    settings, stored = context.settings, config_file.read_provenance(path / CONFIG_FILE)
    current = provenance.get_provenance(settings, context.learner.execution_plan)
    if differences := provenance.describe_differences(stored, current, generation):
        logger.warning("This resume may not repeat the run exactly: %s.", "; ".join(differences))
    if (logged_count := metrics.count_logged_generations(path)) is None:
        # Without metrics, a policy file can be of any generation.
        logged_count = stopping.MAX_GENERATIONS if (path / run_directory.POLICY_FILE).exists() else 0
    updated = provenance.append_resume(stored, current, generation, logged_count)
    # The result goes first, so that it never appears together with the new settings.
    (path / RESULT_FILE).unlink(missing_ok=True)
    archive_file.delete_archive(path)
    settings = settings.model_copy(update={"start": settings.start and Path(START_FILE)})
    config_file.write_config(path / CONFIG_FILE, settings, updated)
    resumes = updated["resumes"].values()
    return [len(resumes), max(record.get("logged_generations", 0) for record in resumes)]


def _init_run_state(context: RunContext, validator: Validator, start_weights: HostWeights | None) -> RunState:
    state = run_in_thread(context.init_state, start_weights).result()
    state, _ = get_process_group().synchronize_state(state)
    if start_weights is None:
        return RunState(state, BestCandidate(context.get_candidates(state)[0], -np.inf))
    # The initial weights are validated, so that further training cannot end with a worse policy.
    return RunState(state, run_in_thread(validator.validate_state, state).result())


def _restore_run_state(context: RunContext, saved: checkpoint.Checkpoint) -> RunState:
    state_shapes = context.get_state_shapes()
    run_state = from_checkpoint(saved, state_shapes, context.actor.weight_count, context.fingerprints)
    if (actual := run_state.generation) > (total := stopping.get_last_generation(context.settings)):
        raise ValueError(f"the run is already at generation {actual}, past a total of {total} generations")
    return run_state


def _describe_saved_state(loop: TrainingLoop) -> str:
    if not loop.directory.is_writable:
        return "Stopped. Process 0 saves the run, and `popjax resume` continues it."
    command, generation = shlex.join(["popjax", "resume", str(loop.directory.path)]), loop.saved_generation
    if generation < loop.run_state.generation:
        return f"Stopped. To go on from generation {generation}, the last that could be saved: {command}"
    return f"Stopped at generation {generation}. To go on: {command}"


def _is_notebook_interrupt(error: BaseException) -> bool:
    """Returns whether `error` interrupts a notebook's cell, the only interrupt that does not propagate."""
    is_interrupt = isinstance(error, KeyboardInterrupt) and not isinstance(error, signals.TerminationSignal)
    is_in_cell = "ipykernel" in sys.modules and threading.current_thread() is threading.main_thread()
    return is_interrupt and is_in_cell and get_process_group().size == 1


def _run_loop(loop: TrainingLoop, callback: Callback | None, show_progress: bool) -> Run:
    try:
        stop_reason = loop.run(callback, show_progress)
        result = loop.finish(stop_reason)
    except (ChildProcessError, TimeoutError, ClusterError, KeyboardInterrupt) as error:
        error.add_note(_describe_saved_state(loop))
        if not _is_notebook_interrupt(error):
            raise
        stop_reason, result = "interrupt", None
    return Run(
        folder=loop.directory.path,
        settings=loop.context.settings,
        policy=loop.publisher.policy,
        result=result,
        stopped_by=stop_reason,
        rows=loop.rows,
        user_objects=loop.context.user_objects,
        backend=loop.context.learner.backend,
        elites=loop.elites,
    )
