"""Signals to a run in this process. `test_crashes` and `test_cluster` signal the command line."""

import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import popjax
from popjax.storage import checkpoint
from popjax.storage.metrics import count_logged_generations
from popjax.training import loop
from popjax.training.context import RunContext
from popjax.utils.signals import HANDLED_SIGNALS, TerminationSignal, defer_signals, handle_signals
from tests import runs

SETTINGS = {"population": 11, "episodes": 3, "sigma": 0.1, "generations": 30, "progress": False}


@pytest.fixture(autouse=True)
def default_handlers(monkeypatch):
    """Installs the default handlers, because the test runner may ignore these signals."""
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    previous_handlers = {
        signal_number: signal.signal(signal_number, signal.SIG_DFL) for signal_number in HANDLED_SIGNALS
    }
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    for signal_number, handler in previous_handlers.items():
        signal.signal(signal_number, handler)


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    return popjax.train("cartpole", out=tmp_path_factory.mktemp("uninterrupted"), **SETTINGS)


def get_saved_generation(run_directory):
    return max(map(int, runs.list_checkpoints(run_directory)), default=0)


def train_with_signals(run_directory, signal_index=None, signal_numbers=()):
    """Counts the main thread's function calls from the first callback on, and signals at `signal_index`."""
    call_count = 0

    def count_call(frame, event, argument):
        nonlocal call_count
        if event == "call" and "popjax" in frame.f_globals.get("__name__", ""):
            call_count += 1
            if call_count == signal_index:
                for signal_number in signal_numbers:
                    signal.raise_signal(signal_number)
        if event == "return" and frame.f_code is loop.TrainingLoop.finish.__code__:
            sys.setprofile(None)

    def start_counting(rows):
        if rows.generation[0] == 1:
            sys.setprofile(count_call)

    try:
        popjax.train("cartpole", out=run_directory, callback=start_counting, **SETTINGS)
    finally:
        sys.setprofile(None)
    return call_count


def test_run_resumes_exactly_after_signal_at_random_call(reference_run, tmp_path, monkeypatch):
    # Maximal call lengths and a checkpoint after each call make the sequence of function calls reproducible.
    monkeypatch.setattr(loop, "CALL_SECONDS", 1e9)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "MAX_CHECKPOINT_FRACTION", float("inf"))
    call_count, rng = train_with_signals(tmp_path / "count"), random.Random(0)
    for signal_index in rng.sample(range(1, call_count), 10):
        run_directory = tmp_path / str(signal_index)
        with pytest.raises(KeyboardInterrupt) as interrupt:
            train_with_signals(run_directory, signal_index, rng.choices(HANDLED_SIGNALS, k=rng.randint(1, 3)))
        saved_generation = get_saved_generation(run_directory)
        assert count_logged_generations(run_directory) == saved_generation > 0
        assert f"Stopped at generation {saved_generation}." in interrupt.value.__notes__[0]
        assert popjax.resume(run_directory, progress=False).result == reference_run.result
        runs.assert_same_run(run_directory, reference_run.folder)


@pytest.mark.parametrize("signal_number", HANDLED_SIGNALS)
def test_second_signal_does_not_interrupt_final_checkpoint(tmp_path, monkeypatch, signal_number):
    save_checkpoint = checkpoint.save_checkpoint

    def signal_and_save(*arguments):
        os.kill(os.getpid(), signal_number)
        save_checkpoint(*arguments)

    monkeypatch.setattr(loop, "save_checkpoint", signal_and_save)
    with pytest.raises(KeyboardInterrupt):
        popjax.train(
            "cartpole", out=tmp_path, callback=lambda _: signal.raise_signal(signal_number), **SETTINGS
        )
    assert get_saved_generation(tmp_path) == 1
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_signal_swallowed_by_callback_still_stops_run(tmp_path):
    def swallow_signal(rows):
        with pytest.raises(TerminationSignal):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(TerminationSignal):
        popjax.train("cartpole", out=tmp_path, callback=swallow_signal, **SETTINGS)
    assert get_saved_generation(tmp_path) == 1


def test_logged_generations_are_saved_during_slow_call(tmp_path, monkeypatch):
    run_generations, save_checkpoint = RunContext.run_generations, checkpoint.save_checkpoint
    is_saved = threading.Event()

    def run_after_checkpoint(context, state, generation, generation_count):
        assert generation == 0 or is_saved.wait(60)
        return run_generations(context, state, generation, generation_count)

    def save_and_notify(*arguments):
        save_checkpoint(*arguments)
        is_saved.set()

    monkeypatch.setattr(loop, "SLOW_CALL_SECONDS", 0.01)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 1e9)
    monkeypatch.setattr(RunContext, "run_generations", run_after_checkpoint)
    monkeypatch.setattr(loop, "save_checkpoint", save_and_notify)
    popjax.train("cartpole", out=tmp_path, **SETTINGS | {"generations": 2})
    assert runs.list_checkpoints(tmp_path) == {"1", "2"}


def test_message_names_last_checkpoint_if_saving_fails(tmp_path, monkeypatch):
    def fail_to_save(*_):
        raise OSError("the disk is full")

    popjax.train("cartpole", out=tmp_path, **SETTINGS | {"generations": 3})
    monkeypatch.setattr(loop, "save_checkpoint", fail_to_save)
    with pytest.raises(KeyboardInterrupt) as interrupt:
        popjax.resume(tmp_path, generations=9, callback=lambda _: signal.raise_signal(signal.SIGINT))
    assert "from generation 3, the last that could be saved" in interrupt.value.__notes__[0]


def test_application_handlers_are_called_and_ignored_signals_stay_ignored():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    completed = []

    def signal_in_critical_section():
        with handle_signals(), handle_signals():
            signal.raise_signal(signal.SIGHUP)
            with defer_signals():
                signal.raise_signal(signal.SIGTERM)
                completed.append(True)

    with pytest.raises(SystemExit, match="7"):
        signal_in_critical_section()
    assert completed


def test_run_on_another_thread_saves_and_reraises_interrupt(reference_run, tmp_path, monkeypatch):
    run_generations = RunContext.run_generations

    def run_or_interrupt(context, state, generation, generation_count):
        if generation == 16:
            raise KeyboardInterrupt
        return run_generations(context, state, generation, generation_count)

    monkeypatch.setattr(RunContext, "run_generations", run_or_interrupt)
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    directories = tmp_path / "a", tmp_path / "b"
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(popjax.train, "cartpole", out=path, **SETTINGS) for path in directories]
        assert [type(future.exception()) for future in futures] == [KeyboardInterrupt] * 2
        assert list(map(get_saved_generation, directories)) == [16, 16]
        monkeypatch.undo()
        for run in pool.map(lambda path: popjax.resume(path, progress=False), directories):
            runs.assert_same_run(run.folder, reference_run.folder)
