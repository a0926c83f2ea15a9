"""`sweep`: a run for every seed and setting. Runs of one shape share their compiled programs."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from tqdm import tqdm

from popjax.api.run import Run
from popjax.api.sweeps.cases import MAX_RUNS, Case, assign_directories, expand_cases, make_titles, plan_case
from popjax.api.sweeps.results import Sweep, read_run_summary
from popjax.api.training import resume, train
from popjax.config.settings import STOP_RULES, normalize_keys
from popjax.distributed.process_group import get_process_group
from popjax.storage import config_file, files, result_file, run_directory
from popjax.training import batching
from popjax.training.context import RunContext
from popjax.training.user_objects import UserObjects
from popjax.types import EnvLike
from popjax.utils.threads import run_in_thread
from popjax_envs.validation import validate_int


class _PendingRun(NamedTuple):
    case: Case
    complete: Callable[[], Run]
    has_own_backend: bool = False
    """Whether it keeps a stored `device` or `backend`, and so may not have the program of its case."""


def sweep(
    env: EnvLike = None,
    vary: Mapping[str, Iterable[Any]] | Sequence[Mapping[str, Any]] | None = None,
    *,
    seeds: int | Iterable[int] = 5,
    out: files.PathLike | None = None,
    config: files.PathLike | None = None,
    progress: bool = True,
    **settings: Any,
) -> Sweep:
    """Trains every case with every seed. Called again with the same `out`, it continues where it stopped.

    On a GPU, runs of one shape train concurrently and share each kernel launch.

    Args:
        env: As for `train`.
        vary: The values of each setting, for all their combinations; or a list of the cases' settings.
        seeds: The seeds, or their number.
        out: Holds a run directory for each case and seed. The default is a new directory under `runs/`.
        config: As for `train`.
        progress: Whether to show a progress bar.
        **settings: The settings that all cases share, as for `train`.

    Returns:
        The results of all runs.
    """
    if get_process_group().size > 1:
        raise ValueError("a sweep needs no cluster: give each machine a sweep with seeds of its own")
    seeds = seeds if isinstance(seeds, Iterable) else range(validate_int("seeds", seeds, 1, MAX_RUNS))
    seeds = [validate_int("seed", seed, 0, 2**32 - 1) for seed in itertools.islice(seeds, MAX_RUNS + 1)]
    if len(set(seeds)) != len(seeds):
        raise ValueError("seeds must all differ, or the confidence intervals would be too narrow")
    values, settings = expand_cases({} if vary is None else vary), normalize_keys(settings)
    run_count = validate_int("cases times seeds", len(values) * len(seeds), 1, MAX_RUNS)
    if any("seed" in table for table in (settings, *values)):
        raise ValueError("give the seeds of a sweep as `seeds`")
    varied = tuple(dict.fromkeys(name for table in values for name in table))
    out = None if out is None else run_directory.parse_local_path("out", out)
    shared = {"env": env} | _read_stored_defaults(out) | settings
    cases = [plan_case(shared | table, varied, config) for table in values]

    out = out or run_directory.make_default_directory("sweep")
    directories = assign_directories(out, cases)
    # Seed by seed, so that an interrupted sweep has results for every case.
    pending = [
        run
        for seed in seeds
        for case, directory in zip(cases, directories, strict=True)
        if (run := _get_pending_run(case, seed, directory / f"seed-{seed}"))
    ]
    with tqdm(total=run_count, initial=run_count - len(pending), unit="run", disable=not progress) as bar:
        for batch, batch_size in _group_runs(pending):
            _complete_batch(batch, batch_size)
            bar.update(len(batch))

    rows = [
        {"case": title, **case.labels, "seed": seed, **read_run_summary(directory / f"seed-{seed}")}
        for case, title, directory in zip(cases, make_titles(cases), directories, strict=True)
        for seed in seeds
    ]
    return Sweep(out, varied, pd.DataFrame(rows))


def _read_stored_defaults(output_directory: Path | None) -> dict[str, Any]:
    """A sweep whose stored runs all have the first encoding keeps it, so that its runs stay comparable."""
    paths = output_directory.glob(f"*/seed-*/{run_directory.CONFIG_FILE}") if output_directory else ()
    return {"encoding": 1} if {config_file.read_config(path).get("encoding") for path in paths} == {1} else {}


def _get_pending_run(case: Case, seed: int, path: Path) -> _PendingRun | None:
    """Returns None if the run is finished under the case's stop rules."""
    if not (path / run_directory.CONFIG_FILE).exists():
        complete = functools.partial(train, out=path, seed=seed, progress=False, **case.keywords)
        return _PendingRun(case, complete)
    stored = config_file.read_run_settings(path)
    rules = {name: getattr(case.settings, name) for name in STOP_RULES}
    if result_file.read_result(path) and rules == {name: getattr(stored, name) for name in STOP_RULES}:
        return None
    placement = {name: getattr(case.settings, name) for name in ("device", "backend")}
    objects = {name: value for name, value in case.keywords.items() if name in UserObjects._fields}
    keywords = objects | placement | rules
    has_own_backend = any(getattr(stored, name) and not value for name, value in placement.items())
    return _PendingRun(case, functools.partial(resume, path, progress=False, **keywords), has_own_backend)


def _group_runs(runs: Sequence[_PendingRun]) -> list[tuple[list[_PendingRun], int]]:
    """Returns batches in the order of their first runs, each with the size that its shape is compiled for.

    A run with a time budget has the device to itself, so that the budget means what it does in `train`.
    """
    indices_by_key: dict[Hashable, list[int]] = {}
    for index, run in enumerate(runs):
        runs_alone = run.case.has_time_budget or run.has_own_backend
        indices_by_key.setdefault(index if runs_alone else run.case.program_key, []).append(index)
    batches = []
    for indices in indices_by_key.values():
        batch_count = -(-len(indices) // runs[indices[0]].case.max_batch_size)
        size = -(-len(indices) // batch_count)
        batches += [(indices[start : start + size], size) for start in range(0, len(indices), size)]
    return [([runs[index] for index in indices], size) for indices, size in sorted(batches)]


def _complete_batch(runs: Sequence[_PendingRun], batch_size: int) -> None:
    if batch_size > 1:
        batching.run_batched([run.complete for run in runs], batch_size)
        return
    ((case, complete, _),) = runs
    if case.has_time_budget:
        run_in_thread(_compile_case, case).result()
    if complete().stopped_by == "interrupt":  # In a notebook, `train` returns instead of raising.
        raise KeyboardInterrupt


def _compile_case(case: Case) -> None:
    """Compiles ahead, or the first seed would spend part of its time budget on it."""
    context = RunContext(case.settings, case.user_objects, case.start)
    context.precompile(context.init_state(None), generation=0)
    context.prepare_validation().result()
