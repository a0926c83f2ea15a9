"""The state of a run, and its conversion to and from a checkpoint."""

from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import jax
import numpy as np

from popjax.config.settings import STOP_RULES, Settings
from popjax.storage import metrics
from popjax.storage.checkpoint import Checkpoint
from popjax.storage.checkpoint_keys import OPTIONAL_KEYS, iterate_keys
from popjax.types import HostWeights, LearnerState
from popjax.utils.fingerprints import Fingerprints, check_fingerprints

MUTABLE_SETTINGS = {*STOP_RULES, "device", "backend", "tensorboard", "hang_seconds", "start"}
"""The settings that a resume may change."""
FITNESS_KEY = "champion-fitness"


class BestCandidate(NamedTuple):
    """Weights with their validation score, which is -inf if they failed or have not been validated.

    Attributes:
        fitness: Their fitness on the validation episodes, or None if that is the mean return.
    """

    weights: HostWeights
    score: float
    fitness: float | None = None

    @property
    def sort_key(self) -> tuple[float, float]:
        """Orders candidates by their fitness, and those that tie by their score."""
        return self.score if self.fitness is None else self.fitness, self.score

    @property
    def columns(self) -> dict[str, float]:
        """Its values in the metrics of the generation that was validated."""
        return {"validation": self.score} | (
            {} if self.fitness is None else {"validation_fitness": self.fitness}
        )

    def select_better(self, other: "BestCandidate") -> "BestCandidate":
        """Returns `other` if it is better, or if this candidate has no score."""
        return other if other.sort_key > self.sort_key or self.score == -np.inf else self


class RunState(NamedTuple):
    """All that a run has learned. It is one value, so that an interrupt never finds it partly updated.

    Attributes:
        history: The metrics of each compiled call.
        compile_seconds: The part of the last row's `seconds` that was spent on compilation.
    """

    learner_state: LearnerState
    best_candidate: BestCandidate
    history: tuple[metrics.Rows, ...] = ()
    compile_seconds: float = 0.0

    @property
    def last_row(self) -> metrics.Row:
        """The metrics of the last generation."""
        if not self.history:
            return {"generation": 0, "frames": 0, "seconds": 0}
        return {name: float(values[-1]) for name, values in self.history[-1].items()}

    @property
    def generation(self) -> int:
        """The number of finished generations."""
        return int(self.last_row["generation"])


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_checkpoint(run_state: RunState, settings: Settings, fingerprints: Fingerprints) -> Checkpoint:
    """Converts `run_state` to host arrays. A typed key in an environment's state is stored as its data."""
    best = run_state.best_candidate
    tree = {"state": run_state.learner_state, "champion": {"weights": best.weights, "score": best.score}}
    leaves = [np.asarray(jax.random.key_data(x) if _is_key(x) else x) for x in jax.tree.leaves(tree)]
    # Orbax refuses empty arrays.
    arrays = {key: leaf for key, leaf in zip(iterate_keys(tree), leaves, strict=True) if leaf.size}
    history = metrics.concatenate_rows(run_state.history)
    metadata = {"settings": settings.to_dict(), "columns": list(history), "objects": fingerprints}
    if best.fitness is not None:
        arrays[FITNESS_KEY] = np.asarray(best.fitness)
    arrays["history"] = np.stack(list(history.values()))
    return Checkpoint(arrays, metadata | {"compile_seconds": run_state.compile_seconds})


def from_checkpoint(
    checkpoint: Checkpoint, state_shapes: LearnerState, weight_count: int, fingerprints: Fingerprints
) -> RunState:
    """Inverts `to_checkpoint`, or raises ValueError if the shapes or the fingerprints do not match."""
    check_fingerprints(checkpoint.metadata["objects"], fingerprints)

    def read_leaf(key: str, expected: Any) -> Any:
        if not expected.size or (key in OPTIONAL_KEYS and key not in checkpoint.arrays):
            return np.zeros(expected.shape, expected.dtype)
        if key not in checkpoint.arrays:
            raise ValueError(f"cannot resume: the checkpoint lacks {key!r} for this policy and strategy")
        array: Any = np.asarray(checkpoint.arrays[key])
        array = jax.random.wrap_key_data(array, dtype=expected.dtype) if _is_key(expected) else array
        if array.shape != expected.shape:
            raise ValueError(f"cannot resume: {key!r} has shape {array.shape}, expected {expected.shape}")
        return array

    candidate_shapes = {"weights": np.zeros(weight_count, np.float32), "score": np.float64(0)}
    tree = {"state": state_shapes, "champion": candidate_shapes}
    leaves, treedef = jax.tree.flatten(tree)
    tree = jax.tree.unflatten(treedef, map(read_leaf, iterate_keys(tree), leaves))
    history = dict(zip(checkpoint.metadata["columns"], checkpoint.arrays["history"], strict=True))
    fitness = float(checkpoint.arrays[FITNESS_KEY]) if FITNESS_KEY in checkpoint.arrays else None
    best = BestCandidate(tree["champion"]["weights"], float(tree["champion"]["score"]), fitness)
    return RunState(tree["state"], best, (history,), checkpoint.metadata.get("compile_seconds", 0.0))


def check_settings(stored: Mapping[str, Any], settings: Settings, ignored: Set[str] = frozenset()) -> None:
    """Raises ValueError if `settings` differ from `stored` outside `MUTABLE_SETTINGS` and `ignored`."""
    implicit = {"encoding": 1, "fitness": "mean"}  # Runs up to 0.3.0 do not record `encoding`.
    old, new = {**implicit, **stored}, implicit | settings.to_dict()
    for name in sorted((old.keys() | new.keys()) - MUTABLE_SETTINGS - ignored):
        if old.get(name) != new.get(name):
            actual, expected = f"{new.get(name)!r:.60}", f"{old.get(name)!r:.60}"
            raise ValueError(f"cannot resume with {name} = {actual}: the run was trained with {expected}")
