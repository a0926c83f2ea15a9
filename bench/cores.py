"""A whole `popjax.train("mario")` on two cores, against one."""

import time
from collections.abc import Iterator

from bench.processes import iterate_in_child
from bench.rows import Measurement, Row
from bench.timing import Options
from bench.training import TINY_MARIO_SETTINGS, compute_steady_state_rate, run_training

TARGET = 1.7
SETTINGS = {"generations": 1280}


def run_child(options: Options) -> Iterator[dict[str, float]]:
    """Trains once, and yields the run's rate and frame count."""
    history = run_training("mario", **(TINY_MARIO_SETTINGS if options.tiny else SETTINGS)).history
    yield {"rate": compute_steady_state_rate(history), "frames": float(history.frames.iloc[-1])}


def measure_training(options: Options) -> Iterator[Row]:
    """Times cold processes, and their generations without start-up."""
    runs: dict[int, list[dict[str, float]]] = {2: [], 1: []}
    for _ in range(options.get_round_count(2)):
        for core_count, results in runs.items():
            start_time = time.perf_counter()
            (result,) = iterate_in_child("bench.cores:run_child", options, core_count)
            results.append(result | {"seconds": time.perf_counter() - start_time})

    # Linear algebra on two threads rounds differently, so the two runs diverge.
    details = {"active_steps": runs[2][0]["frames"], "baseline_active_steps": runs[1][0]["frames"]}
    generation_count = (TINY_MARIO_SETTINGS if options.tiny else SETTINGS)["generations"]
    case = f"Mario on two cores, {generation_count} generations"
    for scope, unit, key in ("whole cold process", "s", "seconds"), ("generations alone", "frames/s", "rate"):
        two_cores, one_core = (Measurement([result[key] for result in results]) for results in runs.values())
        yield Row(f"{case}, {scope}", unit, two_cores, "one core", one_core, TARGET, details=details)
