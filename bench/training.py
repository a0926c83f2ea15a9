"""Whole training runs. Benchmarks of cold processes import this module, so it imports only popjax."""

import tempfile
from typing import TYPE_CHECKING, Any

import popjax

if TYPE_CHECKING:
    import pandas as pd

TINY_MARIO_SETTINGS = {"generations": 4, "population": 32, "episodes": 2, "validate_every": 1}


def run_training(env_name: str, **settings: Any) -> "popjax.Run":
    """Calls `popjax.train` with a temporary run directory and no progress bar."""
    with tempfile.TemporaryDirectory() as directory:
        return popjax.train(env_name, out=directory, progress=False, **settings)


def compute_steady_state_rate(history: "pd.DataFrame") -> float:
    """Returns a run's active frames per second from its second validation on, when nothing more compiles."""
    first, last = history.dropna(subset="validation").iloc[1], history.iloc[-1]
    return float((last.frames - first.frames) / (last.seconds - first.seconds))
