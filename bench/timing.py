"""The timing protocol that all benchmarks share."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bench.rows import Measurement, Row

TimedFunction = Callable[[], float]
"""Blocks until its work is done, and returns the amount of work: active steps, or generations."""

MIN_SAMPLE_SECONDS = 0.1
"""A faster function is called repeatedly within one sample."""


@dataclass(frozen=True)
class Options:
    """The command-line options that every group receives."""

    tiny: bool = False
    """Whether to use the sizes of a smoke test."""
    round_count: int | None = None
    deadline: float | None = None
    """A value of `time.time`."""

    def get_round_count(self, default: int) -> int:
        """Returns `round_count` if it is set, 1 for a smoke test, and otherwise `default`."""
        return self.round_count or (1 if self.tiny else default)


class Timing(NamedTuple):
    """The samples of one `TimedFunction`."""

    work_count: float
    seconds: list[float]
    compile_seconds: float | None

    @property
    def rate(self) -> Measurement:
        """Units of work per second."""
        return Measurement([self.work_count / seconds for seconds in self.seconds], self.compile_seconds)

    @property
    def milliseconds_per_unit(self) -> Measurement:
        """Milliseconds per unit of work."""
        samples = [1000 * seconds / self.work_count for seconds in self.seconds]
        return Measurement(samples, self.compile_seconds)


def time_interleaved(
    functions: Mapping[str, TimedFunction], round_count: int, is_warm: bool = False
) -> dict[str, Timing]:
    """Samples the functions in round-robin order, so that background load affects them equally.

    The first call of each function is a warm-up, and its excess over the slowest sample counts as compile
    time. With `is_warm`, the caller has already made that call.
    """
    cold_seconds = {name: _take_sample(function, 0)[1] for name, function in functions.items() if not is_warm}
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in functions}
    for _ in range(round_count):
        for name, function in functions.items():
            samples[name].append(_take_sample(function, MIN_SAMPLE_SECONDS))
    timings = {}
    for name, pairs in samples.items():
        work_counts, seconds = zip(*pairs, strict=True)
        compile_seconds = None if is_warm else max(0, cold_seconds[name] - max(seconds))
        timings[name] = Timing(work_counts[0], list(seconds), compile_seconds)
    return timings


def _take_sample(function: TimedFunction, min_seconds: float) -> tuple[float, float]:
    """Returns the amount of work and the mean seconds per call."""
    start_time, call_count = time.perf_counter(), 0
    while True:
        work_count, call_count = function(), call_count + 1
        if (elapsed := time.perf_counter() - start_time) >= min_seconds:
            return work_count, elapsed / call_count


def count_active_steps(steps: ArrayLike) -> int:
    """Blocks until the step counts `steps` are ready, and sums them without int32 overflow."""
    return int(np.asarray(steps).sum(dtype=np.int64))


def compare_rates(
    case: object, timings: Mapping[str, Timing], baseline_name: str, target: float | None = None
) -> Row:
    """Returns a row with the steps per second of `timings["popjax"]` and of `timings[baseline_name]`."""
    timing, baseline = timings["popjax"], timings[baseline_name]
    details = {"active_steps": timing.work_count, "baseline_active_steps": baseline.work_count}
    return Row(str(case), "steps/s", timing.rate, baseline_name, baseline.rate, target, details=details)


class TimingProxy:
    """Wraps a function, or an object's methods, and adds the seconds of each call to `totals[name]`."""

    def __init__(self, target: Any, totals: dict[str, float], name: str) -> None:
        self._target, self._totals, self._name = target, totals, name

    def __getattr__(self, method_name: str) -> "TimingProxy":
        proxy = TimingProxy(getattr(self._target, method_name), self._totals, self._name)
        setattr(self, method_name, proxy)
        return proxy

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the target and records the duration."""
        start_time = time.perf_counter()
        result = self._target(*args, **kwargs)
        self._totals[self._name] += time.perf_counter() - start_time
        return result
