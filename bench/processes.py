"""Child processes. JAX counts the cores once, at start-up, so each measurement needs a new process."""

import contextlib
import dataclasses
import json
import os
import pkgutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from bench.rows import Row
from bench.timing import Options

PROJECT_ROOT = Path(__file__).parents[1]
CPU_ONLY_ENVIRON = {"JAX_PLATFORMS": "cpu"}
UNSET_VARIABLES = "JAX_NUM_CPU_DEVICES", "JAX_COMPILATION_CACHE_DIR", "JAX_ENABLE_COMPILATION_CACHE"


class UnavailableError(Exception):
    """This machine lacks the hardware or the software that a benchmark requires."""


class ChildError(Exception):
    """A child process failed or timed out."""


@contextlib.contextmanager
def pin_to_cpus(cpus: Sequence[int]) -> Iterator[None]:
    """Sets this thread's CPU affinity, which a child process inherits from its first instruction."""
    previous_cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, previous_cpus)


def _pin_to_core_count(core_count: int | None) -> contextlib.AbstractContextManager[None]:
    if core_count is None:
        return contextlib.nullcontext()
    if not hasattr(os, "sched_setaffinity"):
        raise UnavailableError("this benchmark sets its CPU affinity, which requires Linux")
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < core_count:
        raise UnavailableError(f"this benchmark requires {core_count} cores, but may use only {len(cpus)}")
    return pin_to_cpus(_sort_physical_cores_first(cpus)[:core_count])


def _sort_physical_cores_first(cpus: Sequence[int]) -> list[int]:
    """Moves the additional hardware threads of each physical core to the end."""

    def read_core_id(cpu: int) -> str:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return siblings.read_text() if siblings.exists() else str(cpu)

    core_ids = list(map(read_core_id, cpus))
    return sorted(cpus, key=lambda cpu: core_ids.index(read_core_id(cpu)) != cpus.index(cpu))


@contextlib.contextmanager
def start_python(
    arguments: Sequence[object],
    core_count: int | None = None,
    environ: Mapping[str, str] | None = None,
    capture_stderr: bool = False,
) -> Iterator["subprocess.Popen[str]"]:
    """Starts Python with piped output and no compilation cache, and kills it when the block exits."""
    inherited = {name: value for name, value in os.environ.items() if name not in UNSET_VARIABLES}
    with _pin_to_core_count(core_count):
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=PROJECT_ROOT,
            env=inherited | dict(environ or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if capture_stderr else None,
            text=True,
        )
    with process:
        try:
            yield process
        finally:
            process.kill()


def iterate_in_child(
    generator: str,
    options: Options,
    core_count: int | None = None,
    environ: Mapping[str, str] | None = None,
    **kwargs: Any,
) -> Iterator[dict[str, Any]]:
    """Runs `generator`, a "module:function", in a new process, and streams the JSON form of its items.

    Raises:
        ChildError: If the process fails, or is still running at `options.deadline`.
        UnavailableError: If the generator raises it.
    """
    request = json.dumps([generator, dataclasses.asdict(options), kwargs])
    with start_python(["-m", "bench.child", request], core_count, environ) as process:
        timer = threading.Timer(options.deadline - time.time(), process.kill) if options.deadline else None
        if timer:
            timer.start()
        try:
            for line in process.stdout or ():
                if "unavailable" in (item := json.loads(line)):
                    raise UnavailableError(item["unavailable"])
                yield item
        finally:
            if timer:
                timer.cancel()
        if status := process.wait():
            has_timed_out = options.deadline and time.time() >= options.deadline
            reason = "timed out" if has_timed_out else f"exited with status {status}"
            raise ChildError(f"{generator} {reason}")


def serve_request(request: str) -> None:
    """Runs the generator that `iterate_in_child` requested, and prints each item as a line of JSON."""
    generator, options, kwargs = json.loads(request)
    with os.fdopen(os.dup(1), "w", buffering=1) as channel:
        os.dup2(2, 1)  # Anything that a library prints goes to stderr, so that it cannot corrupt the results.
        try:
            for item in pkgutil.resolve_name(generator)(Options(**options), **kwargs):
                print(json.dumps(item.to_dict() if isinstance(item, Row) else item), file=channel)
        except UnavailableError as error:
            print(json.dumps({"unavailable": str(error)}), file=channel)
