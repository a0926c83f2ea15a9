"""`popjax.train("mario")` on two single-core processes against one, and the overheads that limit scaling."""

import concurrent.futures
import os
import socket
import statistics
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np

import popjax
from bench.processes import iterate_in_child, pin_to_cpus
from bench.rows import Measurement, Row
from bench.timing import Options, TimingProxy
from bench.training import TINY_MARIO_SETTINGS, compute_steady_state_rate, run_training
from popjax.backends import distributed
from popjax.distributed.collectives import ClusterProcessGroup
from popjax.distributed.process_group import get_process_group

TARGET = 1.7
SETTINGS = {"generations": 512}


def run_child(options: Options, address: str | None, rank: int) -> Iterator[dict[str, float]]:
    """Trains alone, or in the cluster at `address`, and yields this process's measurements."""
    if address:
        popjax.join_cluster(address, 2, rank)
    group, seconds, samples = get_process_group(), {"rollout": 0.0, "exchange": 0.0}, []
    if isinstance(group, ClusterProcessGroup):
        group._run_collective = TimingProxy(group._run_collective, seconds, "exchange")  # type: ignore
    run_rollout = distributed._run_shard_jitted
    timed_rollout = TimingProxy(lambda *args: jax.block_until_ready(run_rollout(*args)), seconds, "rollout")

    def record_sample(rows: Any) -> None:
        generation = rows.generation.iloc[-1]
        samples.append([generation, time.perf_counter(), *seconds.values(), group.sent_byte_count])

    with mock.patch.object(distributed, "_run_shard_jitted", timed_rollout):
        settings = TINY_MARIO_SETTINGS if options.tiny else SETTINGS
        history = run_training("mario", callback=record_sample, **settings).history
    result = {"rate": compute_steady_state_rate(history), "frames": float(history.frames.iloc[-1])}
    if address:
        # There is a sample per compiled call. The medians exclude compilation, validation and checkpoints.
        generation_counts, *differences = np.diff(samples, axis=0).T
        total, rollout, waiting, byte_counts = differences / generation_counts
        durations = {"generation": total, "serial": total - rollout - waiting, "waiting": waiting}
        result |= {f"{name}_ms": 1000 * np.median(values) for name, values in durations.items()}
        byte_count = np.median(byte_counts)
        result |= {"bytes": byte_count, "exchange_ms": _time_exchange(int(byte_count))}
    yield result


def _time_exchange(byte_count: int) -> float:
    """Returns the milliseconds to exchange `byte_count` bytes when no process has to wait."""
    group, seconds = get_process_group(), []
    with group.propagate_failures():
        for _ in range(50):
            start_time = time.perf_counter()
            group.gather(bytes(byte_count))
            seconds.append(time.perf_counter() - start_time)
    return 1000 * statistics.median(seconds)


def _run_cluster(options: Options, process_count: int) -> dict[str, float]:
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}" if process_count > 1 else None
    cpus = sorted(os.sched_getaffinity(0))

    def run_process(rank: int) -> dict[str, float]:
        with pin_to_cpus(cpus[rank : rank + 1]):
            (result,) = iterate_in_child("bench.cluster:run_child", options, address=address, rank=rank)
        return result

    start_time = time.perf_counter()
    with concurrent.futures.ThreadPoolExecutor(process_count) as pool:
        primary_result, *_ = pool.map(run_process, range(process_count))
    return primary_result | {"seconds": time.perf_counter() - start_time}


def measure_training(options: Options) -> Iterator[Row]:
    """Times both cluster sizes, and breaks down a generation on two processes."""
    round_count = options.get_round_count(2)
    rounds = [{size: _run_cluster(options, size) for size in (2, 1)} for _ in range(round_count)]
    generation_count = (TINY_MARIO_SETTINGS if options.tiny else SETTINGS)["generations"]

    def collect(key: str, process_count: int = 2) -> Measurement:
        return Measurement([results[process_count][key] for results in rounds])

    details = {"active_steps": collect("frames").median, "baseline_active_steps": collect("frames", 1).median}
    for scope, unit, key, target in [
        ("generations alone", "frames/s", "rate", TARGET),
        ("whole cold processes", "s", "seconds", None),
    ]:
        case = f"Mario on two processes, {generation_count} generations, {scope}"
        yield Row(case, unit, collect(key), "one process", collect(key, 1), target, details=details)
    yield Row("A generation", "ms", collect("generation_ms"))
    yield Row("Its exchanges, with the wait for the slower process", "ms", collect("waiting_ms"))
    yield Row("The exchange of its scores alone", "ms", collect("exchange_ms"))
    yield Row("Its serial part: ask, tell, the check for drift, and metrics", "ms", collect("serial_ms"))
    serial_percents = [100 * results[2]["serial_ms"] / results[2]["generation_ms"] for results in rounds]
    yield Row("Its serial share", "%", Measurement(serial_percents))
    yield Row("What each process sends in it", "bytes", collect("bytes"))
