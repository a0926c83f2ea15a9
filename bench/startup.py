"""The wall-clock time of whole processes, including imports and compilation."""

import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from bench.processes import ChildError, start_python
from bench.rows import Measurement, Row
from bench.timing import Options
from popjax.config.resolution import resolve_settings

POPJAX = "-m", "popjax"
IMPORT = "-c", "import popjax, sys; sys.exit('importing popjax imported JAX' if 'jax' in sys.modules else 0)"


def _make_cache_environ(directory: str) -> dict[str, str]:
    """Redirects the compilation cache, because the command line would otherwise use the user's."""
    return {"JAX_COMPILATION_CACHE_DIR": str(Path(directory, "cache"))}


def _time_process(*arguments: object, environ: dict[str, str] | None = None) -> float:
    start_time = time.perf_counter()
    with start_python(arguments, environ=environ, capture_stderr=True) as process:
        output, _ = process.communicate()
    if process.returncode:
        raise ChildError(f"python {' '.join(map(str, arguments))} failed:\n{output}")
    return time.perf_counter() - start_time


def _time_first_generation(run_directory: Path, environ: dict[str, str]) -> float:
    arguments = *POPJAX, "train", "mario", "--out", run_directory
    metrics_path, start_time = run_directory / "metrics.csv", time.perf_counter()
    with start_python(arguments, environ=environ, capture_stderr=True) as process:
        while not metrics_path.exists() or metrics_path.read_bytes().count(b"\n") < 2:
            if process.poll() is not None:
                raise ChildError(f"popjax train mario exited early:\n{process.communicate()[0]}")
            time.sleep(0.02)
        return time.perf_counter() - start_time


def measure_imports(options: Options) -> Iterator[Row]:
    """Times the commands that must not import JAX."""
    for case, arguments in ("popjax --help", (*POPJAX, "--help")), ("import popjax", IMPORT):
        seconds = [_time_process(*arguments) for _ in range(options.get_round_count(5))]
        yield Row(case, "s", Measurement(seconds), bound=1)


def measure_cartpole(options: Options) -> Iterator[Row]:
    """Times a cold run against `bench.evosax_script`, with another seed in each round."""
    preset = resolve_settings({"env": "cartpole"})
    script = "-m", "bench.evosax_script", preset.population, preset.episodes, *preset.hidden, preset.sigma
    seconds, baseline_seconds, scores = [], [], []
    for seed in range(options.get_round_count(5)):
        with tempfile.TemporaryDirectory() as directory:
            run_directory = Path(directory, "run")
            arguments = *POPJAX, "train", "cartpole", "--seed", seed, "--out", run_directory
            seconds.append(_time_process(*arguments, environ=_make_cache_environ(directory)))
            scores.append(json.loads((run_directory / "result.json").read_text())["mean"])
        baseline_seconds.append(_time_process(*script, seed))
    details = {"test_scores": scores, "note": f"lowest test score {min(scores):g}"}
    case, baseline = "popjax train cartpole, cold, until solved", Measurement(baseline_seconds)
    yield Row(case, "s", Measurement(seconds), "evosax and gymnax script", baseline, 1.5, details=details)


def measure_mario(options: Options) -> Iterator[Row]:
    """Times the first generation with an empty compilation cache, and then with that cache filled."""
    bounds = {"cold": 20, "warm": 6}
    seconds: dict[str, list[float]] = {cache_state: [] for cache_state in bounds}
    for _ in range(options.get_round_count(3)):
        with tempfile.TemporaryDirectory() as directory:
            for name, samples in seconds.items():
                samples.append(_time_first_generation(Path(directory, name), _make_cache_environ(directory)))
    for cache_state, bound in bounds.items():
        case = f"popjax train mario, {cache_state} cache, to generation 1"
        yield Row(case, "s", Measurement(seconds[cache_state]), bound=bound)
