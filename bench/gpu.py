"""The GPU kernel against `xla`, the gymnax baseline and evosax on the same GPU, and against all CPU cores.

Each group takes the platform as `device`, so that the tests can run it on the CPU.
"""

import concurrent.futures
import functools
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np

import popjax
from bench import baselines
from bench.baselines import GYMNAX
from bench.processes import UnavailableError
from bench.rows import Measurement, Row
from bench.timing import Options, TimedFunction, compare_rates, time_interleaved
from bench.training import compute_steady_state_rate, run_training
from bench.workloads import TINY_CARTPOLE, TINY_MARIO, CartPoleWorkload, Evaluation, MarioWorkload, Workload

CPU, XLA, EVOSAX = "popjax on the CPU", "popjax's xla back end", "evosax GymnaxProblem"
ROUND_COUNT = 3
MIN_AGREEMENT_PERCENT = 99
"""A GPU fuses other multiplications and additions than a CPU, which occasionally changes an action."""
BASELINE_TARGET, MARIO_BOUND, TRAINING_BOUND = 10, 500e6, 50e6
XLA_GENERATION_COUNT, CPU_GENERATION_COUNT = 8, 160
"""The baselines are too slow for the whole default Mario run."""
SWEEP_SEED_COUNT, SWEEP_GENERATION_COUNT = 8, 256
MARIO_WORKLOADS = [MarioWorkload(4096, 64), MarioWorkload(128, 16), MarioWorkload(8, 4)]

WorkloadT = TypeVar("WorkloadT", bound=Workload)
TINY_TRAINING = {
    "population": 4,
    "episodes": 1,
    "max_steps": 20,
    "validation_episodes": 2,
    "test_episodes": 2,
}


def measure_cartpole(options: Options, device: str = "gpu") -> Iterator[Row]:
    """Times large populations against all baselines, and small ones against the CPU."""
    large = [CartPoleWorkload("long", 8192), CartPoleWorkload("long", 512), CartPoleWorkload("mixed", 512)]
    small = [CartPoleWorkload(lengths, size) for lengths in ("long", "mixed") for size in (64, 8)]
    if options.tiny:
        large, small = [TINY_CARTPOLE], []
    cases = {workload: _make_evaluations(workload, device) for workload in large + small}
    for workload in large:
        cases[workload][XLA] = Evaluation(workload, device, backend="xla")
        cases[workload][GYMNAX] = baselines.make_cartpole_baseline(workload, device)
        cases[workload][EVOSAX] = baselines.make_evosax_rollout(workload)
    for workload, row in _compare_cases(cases, options, device):
        details = row.details | {"sweep": f"CartPole {workload.lengths}"}
        yield replace(row, details=details, target=BASELINE_TARGET if row.baseline_name == GYMNAX else None)


def measure_mario(options: Options, device: str = "gpu") -> Iterator[Row]:
    """Times each population size against the CPU, and the largest against `xla`."""
    workloads = [TINY_MARIO] if options.tiny else MARIO_WORKLOADS
    cases = {workload: _make_evaluations(workload, device) for workload in workloads}
    cases[workloads[0]][XLA] = Evaluation(workloads[0], device, backend="xla")
    for _, row in _compare_cases(cases, options, device):
        if row.baseline_name:
            bound = MARIO_BOUND if row.baseline_name == XLA else None
            row = replace(row, unit="frames/s", bound=bound, details=row.details | {"sweep": "Mario"})
        yield row


def measure_mario_baseline(options: Options, device: str = "gpu") -> Iterator[Row]:
    """Times Mario against the gymnax baseline. This group runs last, as the baseline compiles for minutes."""
    workload, details = TINY_MARIO if options.tiny else MARIO_WORKLOADS[0], _describe_device(device)
    functions: dict[str, TimedFunction] = {
        "popjax": Evaluation(workload, device, backend="gpu-kernel"),
        GYMNAX: baselines.make_mario_baseline(workload, device),
    }
    row = compare_rates(workload, time_interleaved(functions, options.get_round_count(ROUND_COUNT)), GYMNAX)
    yield replace(row, unit="frames/s", details=row.details | details)


def measure_training(options: Options, device: str = "gpu") -> Iterator[Row]:
    """Times the default `popjax train mario`, including validation, checkpoints and level generation."""
    details = _describe_device(device)
    settings = TINY_TRAINING | {"generations": 4, "validate_every": 1} if options.tiny else {}
    start_time = time.perf_counter()
    run = run_training("mario", device=device, backend="gpu-kernel", **settings)
    seconds = Measurement([time.perf_counter() - start_time])
    rate = Measurement([compute_steady_state_rate(run.history)])
    note = {"note": f"test score {run.result and run.result.mean:.0f}"}
    yield Row("popjax train mario, cold, to the test score", "s", seconds, details=details | note)

    baseline_settings: dict[str, dict[str, Any]] = {
        XLA: {"device": device, "backend": "xla", "generations": XLA_GENERATION_COUNT} | settings,
        CPU: {"device": "cpu", "generations": CPU_GENERATION_COUNT} | settings,
    }
    _call_concurrently(
        functools.partial(run_training, "mario", **overrides | {"generations": 1})
        for overrides in baseline_settings.values()
    )
    for name, overrides in baseline_settings.items():
        history = run_training("mario", **overrides).history
        first, last = history.iloc[0], history.iloc[-1]
        baseline = Measurement([(last.frames - first.frames) / (last.seconds - first.seconds)])
        label, bound = f"{name}, {len(history)} generations", TRAINING_BOUND if name == XLA else None
        yield Row("popjax train mario", "frames/s", rate, label, baseline, bound=bound, details=details)


def measure_sweep(options: Options, device: str = "gpu") -> Iterator[Row]:
    """Times runs that share each kernel launch against the same runs in sequence, after compilation."""
    seed_count, generation_count = (2, 2) if options.tiny else (SWEEP_SEED_COUNT, SWEEP_GENERATION_COUNT)
    details = _describe_device(device)
    settings: dict[str, Any] = {"device": device, "backend": "gpu-kernel"}
    settings |= TINY_TRAINING if options.tiny else {}

    def run_sweep(**overrides: Any) -> None:
        with tempfile.TemporaryDirectory() as directory:
            popjax.sweep("mario", seeds=seed_count, out=directory, progress=False, **settings, **overrides)

    def run_sequentially(**overrides: Any) -> None:
        for seed in range(seed_count):
            run_training("mario", seed=seed, **settings, **overrides)

    def time_after_warm_up(function: Callable[..., None]) -> Measurement:
        function(generations=1)
        start_time = time.perf_counter()
        function(generations=generation_count)
        return Measurement([time.perf_counter() - start_time])

    batched, sequential = time_after_warm_up(run_sweep), time_after_warm_up(run_sequentially)
    case = f"A sweep of Mario, {seed_count} seeds x {generation_count} generations"
    yield Row(case, "s", batched, "sequential runs", sequential, details=details)


def _describe_device(device: str) -> dict[str, Any]:
    try:
        devices = jax.devices(device)
    except RuntimeError:
        raise UnavailableError("JAX finds no GPU; an NVIDIA GPU requires popjax's `cuda` extra") from None
    return {"card": f"{len(devices)} x {devices[0].device_kind}"}


def _make_evaluations(workload: Workload, device: str) -> dict[str, TimedFunction]:
    _describe_device(device)  # This raises UnavailableError if there is no GPU.
    return {"popjax": Evaluation(workload, device, backend="gpu-kernel"), CPU: Evaluation(workload, "cpu")}


def _call_concurrently(functions: Iterable[Callable[[], object]]) -> None:
    """Compiles in parallel, because sequential compilation would exceed the benchmark's timeout."""
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for future in [pool.submit(function) for function in functions]:
            future.result()


def _compare_cases(
    cases: Mapping[WorkloadT, Mapping[str, Any]], options: Options, device: str
) -> Iterator[tuple[WorkloadT, Row]]:
    """Yields, for each workload, a row per baseline and a row for the agreement of GPU and CPU scores."""
    _call_concurrently(function for functions in cases.values() for function in functions.values())
    for workload, functions in cases.items():
        timings = time_interleaved(functions, options.get_round_count(ROUND_COUNT), is_warm=True)
        details = _describe_device(device) | {"members": workload.member_count}
        for baseline_name in list(timings)[1:]:
            row = compare_rates(workload, timings, baseline_name)
            yield workload, replace(row, details=row.details | details)
        actual, expected = jax.device_get((functions["popjax"].scores, functions[CPU].scores))
        is_equal = (actual.steps == expected.steps) & (np.abs(actual.returns - expected.returns) <= 0.01)
        case, agreement = f"{workload}, scores on GPU and CPU", Measurement([100 * float(is_equal.mean())])
        yield workload, Row(case, "% equal", agreement, bound=MIN_AGREEMENT_PERCENT)
