"""Active steps per second through `popjax.evaluate`."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from bench import baselines, workloads
from bench.baselines import GYMNAX, GYMNAX_STEPS_PER_JAVA_FRAME, JAVA
from bench.rows import Row
from bench.timing import Options, TimedFunction, compare_rates, time_interleaved
from bench.workloads import TINY_CARTPOLE, TINY_MARIO, CartPoleWorkload, Evaluation, MarioWorkload
from popjax.types import PolicyLike

ROUND_COUNT = 5
CARTPOLE_TARGETS: dict[workloads.EpisodeLengths, float] = {"long": 10, "mixed": 60, "short": 60}
MARIO_TARGET = 25
MARIO_MAX_FRAMES = 3000


def compare_with_gymnax(
    case: object, evaluation: Evaluation, baseline: TimedFunction, round_count: int, target: float = 1
) -> Row:
    """Times `evaluation` against the gymnax baseline `baseline`."""
    timings = time_interleaved({"popjax": evaluation, GYMNAX: baseline}, round_count)
    return compare_rates(case, timings, GYMNAX, target)


def compare_with_java(
    workload: MarioWorkload,
    baseline: TimedFunction,
    round_count: int,
    target: float | None = 1,
    network: PolicyLike = None,
) -> Row:
    """Times Mario against the Java game's rate, derived from `baseline` on long CartPole episodes."""
    evaluation = Evaluation(workload, network=network)
    timing, gymnax_timing = time_interleaved({"popjax": evaluation, GYMNAX: baseline}, round_count).values()
    java_rate = gymnax_timing.rate.scale(1 / GYMNAX_STEPS_PER_JAVA_FRAME)
    score = float(np.mean(evaluation.scores.returns))
    timeout_count = int(np.sum(np.asarray(evaluation.scores.steps) >= MARIO_MAX_FRAMES - 1))
    details = {"active_steps": timing.work_count, "mean_score": score, "full_length": timeout_count}
    note = {"note": f"mean score {score:.0f}, episodes of full length: {timeout_count}"}
    return Row(str(workload), "frames/s", timing.rate, JAVA, java_rate, target, details=details | note)


def measure_cartpole(options: Options) -> Iterator[Row]:
    """Times long, mixed and short episodes against gymnax and evosax."""
    for lengths, target in CARTPOLE_TARGETS.items():
        workload = dataclasses.replace(TINY_CARTPOLE if options.tiny else CartPoleWorkload(), lengths=lengths)
        functions: dict[str, TimedFunction] = {
            "popjax": Evaluation(workload),
            GYMNAX: baselines.make_cartpole_baseline(workload),
            "GymnaxProblem": baselines.make_evosax_rollout(workload),
        }
        timings = time_interleaved(functions, options.get_round_count(ROUND_COUNT))
        yield compare_rates(workload, timings, GYMNAX, target)
        yield compare_rates(workload, timings, "GymnaxProblem")


def measure_mario(options: Options) -> Iterator[Row]:
    """Times a population on shared levels, and the worst case, in which no two lanes share a level."""
    baseline = baselines.make_cartpole_baseline(TINY_CARTPOLE if options.tiny else CartPoleWorkload())
    workload = TINY_MARIO if options.tiny else MarioWorkload()
    round_count = options.get_round_count(ROUND_COUNT)
    yield compare_with_java(workload, baseline, round_count, MARIO_TARGET)
    if not options.tiny:
        yield compare_with_java(MarioWorkload(1, episode_count=1000), baseline, round_count, target=None)
