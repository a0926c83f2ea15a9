"""The cases of a sweep: their settings, their labels and their directories."""

import inspect
import itertools
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from popjax.api.run import Run
from popjax.config.settings import NETWORK_SETTINGS, Settings, normalize_keys
from popjax.evaluation.policy import Policy, load
from popjax.registry import CUSTOM
from popjax.storage import checkpoint, config_file, files, result_file, run_state
from popjax.storage.run_directory import CHECKPOINT_DIRECTORY, CONFIG_FILE, START_FILE
from popjax.strategies.registry import STRATEGIES
from popjax.training.context import RunContext
from popjax.training.user_objects import UserObjects, get_object_name
from popjax.utils.fingerprints import Fingerprints, check_fingerprints, compute_checksum

MAX_RUNS = 10_000
MAX_BATCH_SIZE = 32
STATE_COPY_COUNT = 16
"""A generous bound on the copies of its state that a batched run holds."""
MAX_DIRECTORY_NAME_LENGTH = 150
STRATEGY_LABEL_SETTINGS = "population", "sigma", *STRATEGIES.option_names
NETWORK_LABEL_SETTINGS = tuple(dict.fromkeys(["hidden", "bias", "channels", *NETWORK_SETTINGS[1:]]))
"""The settings in a network object's label. Their order is part of the names of stored directories."""


@dataclass(frozen=True)
class Case:
    """One combination of the varied settings, checked and resolved.

    Attributes:
        keywords: The arguments of `train`, but for `seed` and `out`.
        labels: One table cell for each varied setting.
        has_object_labels: Whether a varied value is an object or a policy, which its label does not identify.
        program_key: Equal for cases that share a compiled program.
        max_batch_size: How many runs of this shape can share a launch.
    """

    keywords: dict[str, Any]
    settings: Settings
    user_objects: UserObjects
    start: Policy | None
    fingerprints: Fingerprints
    labels: dict[str, Any]
    has_object_labels: bool
    program_key: Hashable
    max_batch_size: int

    @property
    def has_time_budget(self) -> bool:
        """Whether `seconds` is meant to end its runs, unlike a preset's safety limit."""
        is_only_budget = self.settings.generations is None and self.settings.evaluations is None
        return self.settings.seconds is not None and ("seconds" in self.keywords or is_only_budget)

    def check_stored_run(self, run_directory: Path) -> None:
        """Raises ValueError if the run there has other settings, objects or `start`, the seed aside."""
        stored = config_file.read_run_settings(run_directory)
        run_state.check_settings(stored.to_dict(), self.settings, {"seed"})
        if result := result_file.read_result(run_directory):
            check_fingerprints(result["objects"], self.fingerprints)
        elif latest := checkpoint.load_latest_checkpoint(run_directory / CHECKPOINT_DIRECTORY):
            check_fingerprints(latest.metadata["objects"], self.fingerprints)
        stored_weights = load(stored.start, self.user_objects.policy).weights if stored.start else ()
        if not np.array_equal(stored_weights, self.start.weights if self.start else ()):
            raise ValueError(f"cannot resume with this start: {run_directory} was trained from other weights")


def expand_cases(vary: Any) -> list[dict[str, Any]]:
    """Returns the varied settings of each case."""
    if not isinstance(vary, Mapping):
        if not isinstance(vary, Sequence) or not all(isinstance(case, Mapping) for case in vary):
            raise ValueError("vary must map settings to lists of values, or be a list of dicts of settings")
        return [normalize_keys(case) for case in vary]
    for name, values in vary.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise ValueError(f"vary needs a list of values for {name}, not {values!r:.40}")
    combinations = itertools.islice(itertools.product(*vary.values()), MAX_RUNS + 1)
    return [normalize_keys(dict(zip(vary, values, strict=True))) for values in combinations]


def plan_case(keywords: dict[str, Any], varied: Sequence[str], config: files.PathLike | None) -> Case:
    """Raises whatever `train` would raise for `keywords` before its first generation."""
    context = RunContext.from_arguments(keywords["env"], config, keywords | {"env": None})
    settings, start = context.settings, context.start
    leaves, treedef = jax.tree.flatten(context.learner)
    return Case(
        keywords=keywords | {"config": config, "start": start},
        settings=settings,
        user_objects=context.user_objects,
        start=start,
        fingerprints=context.fingerprints,
        labels={name: _make_label(name, keywords.get(name), settings) for name in varied},
        has_object_labels=any(
            name == "start" or _is_object(name, keywords.get(name), settings) for name in varied
        ),
        program_key=(treedef, *map(jax.typeof, leaves)),
        max_batch_size=_get_max_batch_size(context),
    )


def _get_max_batch_size(context: RunContext) -> int:
    plan = context.learner.execution_plan
    if plan.max_batch_size == 1:
        return 1
    arrays = *jax.tree.leaves(context.get_state_shapes()), *map(jax.typeof, jax.tree.leaves(context.learner))
    run_bytes = STATE_COPY_COUNT * sum(array.size * array.dtype.itemsize for array in arrays)
    return max(1, min(plan.max_batch_size, MAX_BATCH_SIZE, plan.get_free_bytes() // run_bytes))


def _is_object(name: str, value: Any, settings: Settings) -> bool:
    if name in ("env", "policy", "strategy"):
        return not isinstance(value, str | None)
    return name in UserObjects._fields and getattr(settings, name) == CUSTOM


def _make_label(name: str, value: Any, settings: Settings) -> Any:
    """Lists are written as on the command line."""
    table = settings.to_dict()
    if name == "start" and isinstance(value, Policy):
        return f"policy {compute_checksum(value.weights):08x}"
    if name == "start" and value is not None:
        return str(value.folder if isinstance(value, Run) else value)
    if _is_object(name, value, settings):
        if name == "env" or table[name] == CUSTOM:
            return get_object_name(value) if inspect.isroutine(value) else type(value).__name__
        keys = NETWORK_LABEL_SETTINGS if name == "policy" else STRATEGY_LABEL_SETTINGS
        labels = (f"{key}:{_make_label(key, None, settings)}" for key in keys if table.get(key))
        return " ".join([table[name], *labels])
    if isinstance(label := table.get(name), dict):
        label = [f"{key}={option}" for key, option in label.items()]
    return ",".join(map(str, label)) if isinstance(label, list) else label


def _join_labels(labels: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={label}" for name, label in labels.items()) or "runs"


def make_titles(cases: Sequence[Case]) -> list[str]:
    """Returns a distinct title for each case."""
    titles = [_join_labels(case.labels) for case in cases]
    return [f"{title}-{n}" if titles.count(title) > 1 else title for n, title in enumerate(titles, 1)]


def assign_directories(output_directory: Path, cases: Sequence[Case]) -> list[Path]:
    """Returns each case's directory. Where a name does not identify a case, its stored runs do.

    Raises:
        ValueError: If a name identifies its case, and the runs stored under it are of another.
    """
    names = [_make_directory_name(case) for case in cases]
    directories: list[Path] = []
    for name, case in zip(names, cases, strict=True):
        if not case.has_object_labels and names.count(name) == 1:
            _check_stored_runs(output_directory / name, case)
            directories.append(output_directory / name)
            continue
        paths = sorted(output_directory.glob(f"{name}*"))
        stored = (path for path in paths if re.fullmatch(r"(-\d+)?", path.name.removeprefix(name)))
        matching = (path for path in stored if _holds_case(path, case))
        unused = (path for n in itertools.count(1) if not (path := output_directory / f"{name}-{n}").exists())
        candidates = itertools.chain(matching, unused)
        directories.append(next(path for path in candidates if path not in directories))
    return directories


def _make_directory_name(case: Case) -> str:
    """Leaves out the path of `start`, which may move."""
    labels = case.labels | ({"start": START_FILE} if case.labels.get("start") else {})
    return re.sub(r"[^\w.=+-]+", "_", _join_labels(labels).lower())[:MAX_DIRECTORY_NAME_LENGTH]


def _check_stored_runs(case_directory: Path, case: Case) -> None:
    for config_path in sorted(case_directory.glob(f"seed-*/{CONFIG_FILE}")):
        case.check_stored_run(config_path.parent)


def _holds_case(case_directory: Path, case: Case) -> bool:
    try:
        _check_stored_runs(case_directory, case)
    except ValueError:
        return False
    return True
