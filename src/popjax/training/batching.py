"""Runs several training loops as coroutines, and merges their compiled calls into one.

Each loop is ordinary blocking code on a thread of its own. The scheduler resumes one at a time, until it
finishes or calls `call_batched`. When all have done either, it makes one call for all of them.
"""

import concurrent.futures
import contextvars
import queue
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from popjax.utils import signals, threads

BatchFunction = Callable[[list[Any]], Sequence[Any]]
"""Maps a list with each caller's argument to a sequence with each caller's result."""


class _Request(NamedTuple):
    function: BatchFunction
    argument: Any


class _Reply(NamedTuple):
    result: Any
    seconds: float
    """The duration of the merged call, divided by the number of callers."""


@dataclass(eq=False)
class _Coroutine:
    function: Callable[[], object]
    future: concurrent.futures.Future | None = None
    replies: queue.SimpleQueue[_Reply | None] = field(default_factory=queue.SimpleQueue)
    """None interrupts the coroutine."""
    requests: queue.SimpleQueue[_Request | None] = field(default_factory=queue.SimpleQueue)
    """None means that the coroutine has finished."""
    suspended_seconds: float = 0

    def resume(self, reply: _Reply | None) -> _Request | None:
        """Runs the coroutine until its next request, and returns that. Re-raises its exception, if any."""
        if self.future is None:
            self.future = threads.run_in_thread(self._run_function)
        else:
            self.replies.put(reply)
        if (request := self.requests.get()) is None:
            self.future.result()
        return request

    def _run_function(self) -> None:
        _current_coroutine.set(self)
        try:
            self.function()
        finally:
            self.requests.put(None)


_current_coroutine = contextvars.ContextVar[_Coroutine | None]("coroutine", default=None)


def is_active() -> bool:
    """Returns whether the caller runs under `run_batched`."""
    return _current_coroutine.get() is not None


def read_clock() -> float:
    """Returns `time.perf_counter()`, minus the time that the caller has waited for other coroutines."""
    coroutine = _current_coroutine.get()
    return time.perf_counter() - (coroutine.suspended_seconds if coroutine else 0)


def call_batched(function: BatchFunction, argument: Any) -> Any:
    """Returns the caller's element of `function(arguments)`. All coroutines must pass the same `function`."""
    coroutine, start_time = _current_coroutine.get(), time.perf_counter()
    assert coroutine is not None
    coroutine.requests.put(_Request(function, argument))
    if (reply := coroutine.replies.get()) is None:
        raise KeyboardInterrupt
    coroutine.suspended_seconds += time.perf_counter() - start_time - reply.seconds
    return reply.result


def run_batched(functions: Sequence[Callable[[], object]], batch_size: int) -> None:
    """Runs `functions` to completion.

    Each merged call is padded to `batch_size` arguments, so that it is compiled once. After a signal or an
    error in one function, `call_batched` raises KeyboardInterrupt in the others, which lets them save.
    """
    coroutines = [_Coroutine(function) for function in functions]
    with signals.handle_signals():
        try:
            requests = _resume_coroutines(dict.fromkeys(coroutines))
            while requests:
                requests = _resume_coroutines(_execute_batch(requests, batch_size))
        finally:
            with signals.defer_signals():
                for coroutine in coroutines:
                    coroutine.replies.put(None)
                    concurrent.futures.wait([coroutine.future] if coroutine.future else [])


def _resume_coroutines(replies: Mapping[_Coroutine, _Reply | None]) -> dict[_Coroutine, _Request]:
    """Sends each coroutine its reply, and returns the next request of each one that has not finished."""
    return {coroutine: request for coroutine in replies if (request := coroutine.resume(replies[coroutine]))}


def _execute_batch(requests: Mapping[_Coroutine, _Request], batch_size: int) -> dict[_Coroutine, _Reply]:
    functions, arguments = zip(*requests.values(), strict=True)
    padded, start_time = [*arguments, *arguments[:1] * (batch_size - len(arguments))], time.perf_counter()
    results = threads.run_in_thread(lambda: jax.block_until_ready(functions[0](padded))).result()
    seconds = (time.perf_counter() - start_time) / len(requests)
    return {coroutine: _Reply(result, seconds) for coroutine, result in zip(requests, results, strict=False)}
