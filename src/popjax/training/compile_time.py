"""Measures the time that JAX spends on tracing, lowering and compiling within a call."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax.monitoring

T = TypeVar("T")

_thread_state = threading.local()
"""While a measurement is active on a thread, `spans` is a list of disjoint (start, end) times."""


def _record_span(event: str, start_time: float, end_time: float, **_: Any) -> None:
    spans = getattr(_thread_state, "spans", None)
    if spans is not None and event.startswith("/jax/core/compile/"):
        while spans and spans[-1][0] >= start_time:  # The new span contains this one.
            spans.pop()
        spans.append((start_time, end_time))


jax.monitoring.register_event_time_span_listener(_record_span)


def measure_compilation(function: Callable[..., T], *args: Any) -> tuple[T, float]:
    """Returns `function(*args)`, and the seconds that it spent compiling on the calling thread."""
    _thread_state.spans = []
    try:
        return function(*args), sum((end - start for start, end in _thread_state.spans), 0.0)
    finally:
        _thread_state.spans = None
