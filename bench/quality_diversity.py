"""The benchmark `qd`: the speed of MAP-Elites against QDax, and scores on the sphere and in the maze."""

import importlib.util
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import popjax
import popjax_envs
from bench import sphere
from bench.processes import UnavailableError
from bench.rows import Measurement, Row
from bench.timing import Options, time_interleaved
from bench.workloads import SEED
from popjax.strategies.quality_diversity.map_elites import MapElites
from popjax_envs.maze import DeceptiveMaze

WARM_UP_GENERATION_COUNT, TIMED_GENERATION_COUNT = 100, 2
SPEED_TARGET, SPHERE_TARGET = 10, 0.95
LANDER_DESCRIPTOR = "x=final:observation[0] in -1..1, y_velocity=min:observation[3] in -1.6..0"
MAZE_DESCRIPTOR = "x=final:state.x in 0..1, y=final:state.y in 0..1"
MAZE_SEED_COUNT, MAZE_GOAL_SCORE = 10, 1


def _require_package(name: str) -> None:
    if importlib.util.find_spec(name) is None:
        raise UnavailableError(f"this benchmark requires `pip install {name}`")


def _describe_landing(observations: Array, is_live: Array) -> Array:
    final_x = observations[is_live.sum() - 1, 0]
    return jnp.stack([final_x, observations[:, 3].min(where=is_live, initial=jnp.inf)])


@popjax.jit
def _run_generations(learner: popjax.Trainer, state: Any, count: int) -> tuple[Any, Array]:
    """Returns the state, and the number of steps."""

    def run_generation(_: Array, carry: tuple[Any, Array]) -> tuple[Any, Array]:
        state, step_count = carry
        state, metrics = learner.step(state)
        return state, step_count + metrics.steps.sum(dtype=jnp.float32)

    return lax.fori_loop(0, count, run_generation, (state, jnp.float32(0)))


def measure_speed(options: Options) -> Iterator[Row]:
    """Times whole generations on the lander. Both libraries continue from one archive."""
    _require_package("qdax")
    from bench.qdax_baseline import make_qdax_map_elites

    env, (member_count, episode_count) = popjax_envs.LunarLander(), (8, 1) if options.tiny else (256, 8)
    learner = popjax.QualityDiversity(
        env, None, MapElites(member_count), descriptor=LANDER_DESCRIPTOR, episodes=episode_count
    )
    state, _ = _run_generations(learner, learner.init(jax.random.key(SEED)), WARM_UP_GENERATION_COUNT)
    run_qdax = make_qdax_map_elites(
        env, learner, state.strategy_state.archive, _describe_landing, TIMED_GENERATION_COUNT
    )
    evaluation_count = TIMED_GENERATION_COUNT * member_count
    lengths: dict[str, Any] = {}

    def time_popjax() -> float:
        _, step_count = _run_generations(learner, state, TIMED_GENERATION_COUNT)
        lengths["mean_episode_length"] = float(step_count) / (evaluation_count * episode_count)
        return evaluation_count

    def time_qdax() -> float:
        lengths["baseline_mean_episode_length"] = float(run_qdax().mean())
        return evaluation_count

    timings = time_interleaved({"popjax": time_popjax, "qdax": time_qdax}, options.get_round_count(3))
    rate, baseline = Measurement(timings["popjax"].rate.samples), timings["qdax"].rate
    note = "the mean episode has {:.0f} of 1000 steps, and {:.0f} in QDax".format(*lengths.values())
    case = f"MAP-Elites, LunarLander, {member_count} x {episode_count}"
    yield Row(case, "evaluations/s", rate, "QDax", baseline, SPEED_TARGET, details=lengths | {"note": note})


def measure_sphere(options: Options) -> Iterator[Row]:
    """Compares the QD scores with those of pyribs. Each round is a seed."""
    _require_package("ribs")
    generation_count, seeds = (
        3 if options.tiny else sphere.GENERATION_COUNT,
        range(options.get_round_count(1)),
    )
    for name, strategy in sphere.STRATEGIES.items():
        start_time = time.process_time()
        archives = [sphere.run_popjax(strategy, generation_count, seed) for seed in seeds]
        split_time = time.process_time()
        baselines = [sphere.run_pyribs(name, generation_count, seed) for seed in seeds]
        details = {
            "filled_cells": list(map(len, archives)),
            "baseline_filled_cells": list(map(len, baselines)),
            "cpu_seconds": split_time - start_time,
            "baseline_cpu_seconds": time.process_time() - split_time,
        }
        scores, baseline = (Measurement([float(x.sum()) for x in group]) for group in (archives, baselines))
        yield Row(
            f"{name}, sphere, QD score", "score", scores, "pyribs", baseline, SPHERE_TARGET, details=details
        )


def measure_maze(options: Options) -> Iterator[Row]:
    """Counts the seeds in which a run with the default settings returns a policy that reaches the goal."""
    seeds = range(options.get_round_count(MAZE_SEED_COUNT))
    common: Any = {"episodes": 1, "validation_episodes": 1, "test_episodes": 1, "progress": False}
    common |= {"target": MAZE_GOAL_SCORE} | ({"generations": 2} if options.tiny else {})
    keywords_by_strategy: dict[str, Any] = {"novelty-es": {"descriptor": MAZE_DESCRIPTOR}, "open-es": {}}
    for strategy, keywords in keywords_by_strategy.items():
        with tempfile.TemporaryDirectory() as directory:
            runs: list[Any] = [
                popjax.train(
                    DeceptiveMaze(),
                    strategy=strategy,
                    seed=seed,
                    out=f"{directory}/{seed}",
                    **common,
                    **keywords,
                )
                for seed in seeds
            ]
        scores = [run.result.mean for run in runs]
        success_count = Measurement([sum(score > MAZE_GOAL_SCORE for score in scores)])
        bound = 0.9 * len(seeds) if keywords else None
        case = f"{strategy}, maze, seeds of {len(seeds)} that reach the goal"
        yield Row(case, "score", success_count, bound=bound, details={"scores": scores})
