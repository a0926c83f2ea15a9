"""Converts SIGINT, SIGTERM and SIGHUP into one exception, and defers it while a run is being saved."""

import contextlib
import functools
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

HANDLED_SIGNALS = [member for member in signal.Signals if member.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class TerminationSignal(KeyboardInterrupt):
    """A signal whose default action would have terminated the process."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal.Signals(signal_number)

    def __str__(self) -> str:
        return self.signal_number.name


class _SignalState(threading.local):
    """Python runs handlers on the main thread, so `exception` stays None on all other threads."""

    is_installed = False
    is_deferred = False
    exception: BaseException | None = None


_state = _SignalState()


def _handle_signal(previous_handler: Any, signal_number: int, frame: FrameType | None) -> None:
    try:
        if previous_handler == signal.SIG_DFL:
            raise TerminationSignal(signal_number)
        previous_handler(signal_number, frame)
    except BaseException as exception:
        if _state.exception is None:
            _state.exception = exception
            if not _state.is_deferred:
                raise


@contextlib.contextmanager
def handle_signals() -> Iterator[None]:
    """Raises on the first signal in the block and ignores later ones, so that cleanup code completes.

    An application's own handler is still called, and the exception that it raises is treated the same way.
    An ignored signal stays ignored. A handler that was not installed from Python also stays, as it could not
    be restored. This has no effect off the main thread, or when nested.
    """
    if _state.is_installed or threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.getsignal(number) for number in HANDLED_SIGNALS}
    handlers = {number: old for number, old in handlers.items() if old not in (signal.SIG_IGN, None)}
    try:
        _state.is_installed = True
        for number, handler in handlers.items():
            signal.signal(number, functools.partial(_handle_signal, handler))
        yield
    finally:
        _state.is_deferred = True
        for number, handler in reversed(handlers.items()):
            signal.signal(number, handler)
        _state.is_installed, _state.is_deferred, _state.exception = False, False, None


@contextlib.contextmanager
def defer_signals() -> Iterator[None]:
    """Inside `handle_signals`, postpones a signal's exception to the end of the block."""
    was_deferred, earlier_exception = _state.is_deferred, _state.exception
    try:
        _state.is_deferred = True
        yield
    finally:
        _state.is_deferred = was_deferred
    if earlier_exception is None and not was_deferred:
        raise_pending_signal()


def raise_pending_signal() -> None:
    """Raises a received signal's exception again, as a finalizer or a callback may have swallowed it."""
    if _state.exception is not None:
        raise _state.exception
