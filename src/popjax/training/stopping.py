"""The validation schedule and the stop rules. Only the rule `seconds` depends on wall-clock time."""

import numpy as np

from popjax.config.settings import Settings
from popjax.registry import CUSTOM
from popjax.storage import metrics
from popjax.storage.run_state import RunState

MAX_GENERATIONS = 2**31 - 1
MAX_FAILED_GENERATIONS = 16
"""A run stops with an error after this many consecutive generations in which every member fails."""


def get_last_generation(settings: Settings) -> int:
    """Returns the last generation that the settings `generations` and `evaluations` allow."""
    evaluation_limit = settings.evaluations and settings.evaluations // settings.population
    return min(limit for limit in (settings.generations, evaluation_limit, MAX_GENERATIONS) if limit)


def get_next_validation(settings: Settings, generation: int) -> int:
    """Returns the first validated generation after `generation`.

    The interval starts at `validate_every`, and doubles whenever the run is 16 intervals long.
    """
    interval = settings.validate_every
    while 16 * interval <= generation:
        interval *= 2
    return get_next_multiple(interval, generation)


def get_next_multiple(interval: int, generation: int) -> int:
    """Returns the smallest multiple of `interval` that is greater than `generation`."""
    return (generation // interval + 1) * interval


def get_stop_reason(settings: Settings, run_state: RunState) -> str | None:
    """Returns the name of the first stop rule that `run_state` satisfies, or None.

    Raises:
        FloatingPointError: If every member failed in each of the last `MAX_FAILED_GENERATIONS` generations,
            or in each generation of a run that would now stop.
    """
    if run_state.generation == 0:
        return None
    row = run_state.last_row
    rules = {
        "goal": settings.stop_at_goal and row["wins"],
        "target": settings.target is not None and run_state.best_candidate.score >= settings.target,
        "generations": run_state.generation >= (settings.generations or MAX_GENERATIONS),
        "evaluations": run_state.generation >= get_last_generation(settings),
        "seconds": settings.seconds is not None and row["seconds"] >= settings.seconds,
    }
    reason = next((name for name, is_satisfied in rules.items() if is_satisfied), None)
    if row["failed"] == settings.population:
        _check_consecutive_failures(settings, run_state, is_stopping=reason is not None)
    return reason


def _check_consecutive_failures(settings: Settings, run_state: RunState, is_stopping: bool) -> None:
    history, last = metrics.concatenate_rows(run_state.history), run_state.generation
    first = 1 + int(np.max(history["generation"][history["failed"] < settings.population], initial=0))
    if last - first + 1 >= MAX_FAILED_GENERATIONS or (is_stopping and first == 1):
        cause = (
            "an output, a reward or the fitness" if settings.fitness == CUSTOM else "an output or a reward"
        )
        message = f"every member failed in generation {first}: {cause} was not finite"
        raise FloatingPointError(message + (f", as in each generation up to {last}" if last > first else ""))


def estimate_remaining_seconds(settings: Settings, row: metrics.Row, generation_seconds: float) -> float:
    """Returns the time until a limit is reached. The rules `target` and `goal` may stop the run earlier."""
    seconds = (get_last_generation(settings) - row["generation"]) * generation_seconds
    return max(0, min(seconds, settings.seconds - row["seconds"]) if settings.seconds else seconds)
