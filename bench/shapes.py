"""Shapes other than the headline's. None may be slower than its baseline, or scale worse than linearly."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

import popjax
from bench import machine
from bench.baselines import GYMNAX, GYMNAX_STEPS_PER_JAVA_FRAME, JAVA, make_cartpole_baseline
from bench.processes import iterate_in_child
from bench.rows import Measurement, Row
from bench.throughput import compare_with_gymnax, compare_with_java
from bench.timing import Options, TimedFunction, time_interleaved
from bench.training import compute_steady_state_rate, run_training
from bench.workloads import (
    PRETRAINED_AGENT,
    SEED,
    TINY_CARTPOLE,
    TINY_MARIO,
    CartPoleWorkload,
    Evaluation,
    MarioWorkload,
    Workload,
)

ROUND_COUNT = 3
CARTPOLE = CartPoleWorkload(max_steps=300)
CARTPOLE_WORKLOADS = [
    CartPoleWorkload(member_count=16, episode_count=1),
    CartPoleWorkload(member_count=16),
    CartPoleWorkload(member_count=100, episode_count=1),
    CartPoleWorkload("mixed", member_count=500, episode_count=1),
    CartPoleWorkload(member_count=10_000, episode_count=1, max_steps=300),
    CartPoleWorkload(member_count=10_000, max_steps=30),
    CartPoleWorkload(member_count=16, episode_count=100, max_steps=1000),
    CartPoleWorkload(member_count=512, episode_count=100, max_steps=50),
    replace(CARTPOLE, hidden_sizes=()),
    replace(CARTPOLE, hidden_sizes=(32,)),
    CartPoleWorkload(member_count=128, max_steps=200, hidden_sizes=(64, 64)),
    CartPoleWorkload(member_count=128, episode_count=1, max_steps=200, hidden_sizes=(128, 128)),
    CartPoleWorkload(member_count=32, episode_count=32, max_steps=100, hidden_sizes=(128, 128)),
]
MARIO = MarioWorkload(episode_count=16)
MARIO_WORKLOADS = [
    *(replace(MARIO, difficulty=difficulty) for difficulty in (0, 5, 10)),
    *(replace(MARIO, sensors=sensors) for sensors in ("small", "large")),
    replace(MARIO, member_count=16),
    MarioWorkload(member_count=10_000, episode_count=1),
]
STUDY_WORKLOADS = [MarioWorkload(size, episode_count=1, straggler_count=size // 25) for size in (100, 500)]
SCALED_FIELDS = {"members": "member_count", "episodes": "episode_count", "steps": "max_steps"}


def _compare_cartpole(workloads: list[CartPoleWorkload], options: Options) -> Iterator[Row]:
    for workload in workloads:
        evaluation, baseline = Evaluation(workload), make_cartpole_baseline(workload)
        yield compare_with_gymnax(workload, evaluation, baseline, options.get_round_count(ROUND_COUNT))


def _compare_mario(workloads: list[MarioWorkload], options: Options) -> Iterator[Row]:
    baseline = make_cartpole_baseline(TINY_CARTPOLE if options.tiny else CARTPOLE)
    for workload in workloads:
        yield compare_with_java(workload, baseline, options.get_round_count(ROUND_COUNT))


def measure_cartpole(options: Options) -> Iterator[Row]:
    """Varies the population, the episodes and the network."""
    tiny_workloads = [replace(TINY_CARTPOLE, hidden_sizes=sizes) for sizes in ((), (4, 4))]
    return _compare_cartpole(tiny_workloads if options.tiny else CARTPOLE_WORKLOADS, options)


def measure_mario(options: Options) -> Iterator[Row]:
    """Varies the difficulty, the sensors and the population."""
    tiny_workload = replace(TINY_MARIO, sensors="large")
    return _compare_mario([tiny_workload] if options.tiny else MARIO_WORKLOADS, options)


def measure_studies(options: Options) -> Iterator[Row]:
    """Times the shape of the published studies: one level, and a few stragglers that delay the generation."""
    tiny_workload = MarioWorkload(4, episode_count=1, straggler_count=1)
    return _compare_mario([tiny_workload] if options.tiny else STUDY_WORKLOADS, options)


def _make_trainer_step(workload: Workload, jit: Callable[..., Any]) -> TimedFunction:
    """Repeats one generation, whose members are close to the workload's first member."""
    strategy = popjax.strategies.CMAES(workload.member_count, sigma=0.002)
    trainer = popjax.Trainer(workload.env, workload.network, strategy, episodes=workload.episode_count)
    state, step = trainer.init(jax.random.key(SEED), workload.weights[0]), jit(trainer.step)
    return lambda: float(np.sum(jax.block_until_ready(step(state))[1].steps))


def measure_training(options: Options) -> Iterator[Row]:
    """Times whole generations, including ask and tell, against baselines that only run the episodes."""
    cartpole = TINY_CARTPOLE if options.tiny else CARTPOLE
    cartpole_baseline = make_cartpole_baseline(cartpole)
    generation_count, interval = (4, 1) if options.tiny else (64, 8)

    def compare(env_name: str, workload: Workload, unit: str, **settings: Any) -> Iterator[Row]:
        steps = {
            "Trainer.step under popjax.jit": _make_trainer_step(workload, popjax.jit),
            "Trainer.step under jax.jit": _make_trainer_step(workload, jax.jit),
        }
        timings = time_interleaved(steps | {GYMNAX: cartpole_baseline}, options.get_round_count(ROUND_COUNT))
        label, factor = (JAVA, 1 / GYMNAX_STEPS_PER_JAVA_FRAME) if env_name == "mario" else (GYMNAX, 1)
        baseline = timings[GYMNAX].rate.scale(factor)
        for variant in steps:
            yield Row(f"{workload}, {variant}", unit, timings[variant].rate, label, baseline, target=1)
        settings |= {"population": workload.member_count, "episodes": workload.episode_count}
        run = run_training(env_name, generations=generation_count, validate_every=interval, **settings)
        rate = Measurement([compute_steady_state_rate(run.history)])
        case = f"train {env_name}, {workload.member_count} x {workload.episode_count}"
        details = {"note": "one run, including validation, timed just after its baseline"}
        yield Row(case, unit, rate, label, baseline, target=1, details=details)

    yield from compare("cartpole", cartpole, "steps/s", max_steps=cartpole.max_steps)
    if not options.tiny:
        yield from compare("mario", MARIO, "frames/s", start=PRETRAINED_AGENT)


def measure_avx2(options: Options) -> Iterator[dict[str, Any]]:
    """Runs `run_avx2_child` with XLA's instruction set restricted to AVX2."""
    environ = {"XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2".strip()}
    return iterate_in_child("bench.shapes:run_avx2_child", options, environ=environ)


def run_avx2_child(options: Options) -> Iterator[Row]:
    """Times one shape of each environment."""
    rows = list(_compare_cartpole([TINY_CARTPOLE if options.tiny else CARTPOLE], options))
    rows += _compare_mario([] if options.tiny else [MARIO], options)
    note = {} if machine.has_avx512() else {"note": "this processor has no AVX-512"}
    return (replace(row, case=f"{row.case}, AVX2 only", details=row.details | note) for row in rows)


def measure_tenfold(options: Options) -> Iterator[Row]:
    """Multiplies each dimension by 10, and compares time and memory with linear growth."""
    workload = TINY_CARTPOLE if options.tiny else CartPoleWorkload()
    for dimension in ["members"] if options.tiny else SCALED_FIELDS:
        (costs,) = iterate_in_child("bench.shapes:run_tenfold_child", options, field=SCALED_FIELDS[dimension])
        for quantity, unit in ("time", "s"), ("peak memory", "MB"):
            original, scaled = map(Measurement, costs[unit])
            case = f"{workload}, ten times the {dimension}, {quantity}"
            yield Row(case, unit, scaled, "linear growth", original.scale(10), target=1)


def run_tenfold_child(options: Options, field: str) -> Iterator[dict[str, list[list[float]]]]:
    """Yields the seconds and this process's peak memory, before and after multiplying `field` by 10."""
    original = TINY_CARTPOLE if options.tiny else CartPoleWorkload()
    evaluations, peak_megabytes = {}, []
    for workload in original, replace(original, **{field: 10 * getattr(original, field)}):
        evaluations[str(workload)] = evaluation = Evaluation(workload)
        evaluation()
        # `getrusage` is unsuitable, because its peak starts at the parent's.
        kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        peak_megabytes.append([int(kilobytes) * 1024 / 1e6])
    timings = time_interleaved(evaluations, options.get_round_count(ROUND_COUNT))
    yield {"s": [timing.seconds for timing in timings.values()], "MB": peak_megabytes}
