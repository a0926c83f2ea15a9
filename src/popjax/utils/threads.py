"""Background threads, which make calls into XLA interruptible and concurrent."""

import contextvars
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def run_in_thread(function: Callable[..., T], *args: Any) -> Future[T]:
    """Calls `function(*args)` on a new thread, with a copy of the caller's context variables.

    Python handles no signal during a call into XLA, but it does while it waits for the returned future.
    """
    executor = ThreadPoolExecutor(1, "popjax")
    future = executor.submit(contextvars.copy_context().run, function, *args)
    executor.shutdown(wait=False)
    return future
