"""The 100-dimensional sphere of Fontaine and Nikolaidis (2023), with the settings of pyribs's example."""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import popjax
from popjax.strategies.quality_diversity.base import QualityDiversityState, QualityDiversityStrategy
from popjax.strategies.quality_diversity.cma_mae import CMAMAE
from popjax.strategies.quality_diversity.map_elites import MapElites

DIMENSION, GRID_SHAPE, GENERATION_COUNT = 100, (100, 100), 10_000
EMITTER_COUNT, EMITTER_SIZE, SIGMA, THRESHOLD_RATE = 15, 36, 0.5, 0.01
POPULATION = EMITTER_COUNT * EMITTER_SIZE
LIMIT = 5.12
OPTIMUM = 0.4 * LIMIT
BOUNDS = ((-LIMIT * DIMENSION / 2, LIMIT * DIMENSION / 2),) * 2

STRATEGIES = {
    "map-elites": MapElites(POPULATION, SIGMA, grid=GRID_SHAPE, line_sigma=0),
    "cma-mae": CMAMAE(
        POPULATION,
        SIGMA,
        grid=GRID_SHAPE,
        min_fitness=0,
        emitters=EMITTER_COUNT,
        threshold_rate=THRESHOLD_RATE,
    ),
}


def evaluate_sphere(solutions: Any, xp: ModuleType) -> tuple[Any, Any]:
    """Returns the fitness, which is 100 at the optimum and 0 in the farthest corner, and the descriptors."""
    fitness = 100 * (1 - xp.square(solutions - OPTIMUM).mean(axis=1) / (LIMIT + OPTIMUM) ** 2)
    folded = xp.where(abs(solutions) <= LIMIT, solutions, LIMIT / xp.where(solutions == 0, 1, solutions))
    return fitness, folded.reshape(len(solutions), 2, -1).sum(axis=2)


def run_popjax(strategy: QualityDiversityStrategy, generation_count: int, seed: int) -> np.ndarray:
    """Returns the fitness of each filled cell."""
    strategy, key = strategy.bind_descriptor(BOUNDS), jax.random.key(seed)

    def run_generation(generation: Array, state: QualityDiversityState) -> QualityDiversityState:
        ask_key, tell_key = jax.random.split(jax.random.fold_in(key, generation))
        members, state = strategy.ask(ask_key, state)
        fitness, descriptors = evaluate_sphere(members, jnp)
        return strategy.tell(tell_key, members, fitness, state._replace(descriptors=descriptors))

    run = popjax.jit(
        lambda: lax.fori_loop(0, generation_count, run_generation, strategy.init(key, jnp.zeros(DIMENSION)))
    )
    archive = jax.device_get(run().archive)
    return archive.fitness[archive.is_filled].astype(float)


def run_pyribs(name: str, generation_count: int, seed: int) -> np.ndarray:
    """Like `run_popjax`, for pyribs's counterpart of `STRATEGIES[name]`."""
    from ribs.archives import GridArchive
    from ribs.emitters import EvolutionStrategyEmitter, GaussianEmitter
    from ribs.schedulers import Scheduler

    grid: Any = {"solution_dim": DIMENSION, "dims": GRID_SHAPE, "ranges": BOUNDS, "seed": seed}
    elites, origin = GridArchive(**grid), np.zeros(DIMENSION)
    if name == "map-elites":
        emitter = GaussianEmitter(elites, sigma=SIGMA, x0=origin, batch_size=POPULATION, seed=seed)
        scheduler = Scheduler(elites, [emitter])
    else:
        thresholds = GridArchive(**grid, learning_rate=THRESHOLD_RATE, threshold_min=0)
        rules: Any = {"ranker": "imp", "selection_rule": "mu", "restart_rule": "basic"}
        emitters = [
            EvolutionStrategyEmitter(
                thresholds, x0=origin, sigma0=SIGMA, batch_size=EMITTER_SIZE, seed=int(child), **rules
            )
            for child in np.random.SeedSequence(seed).generate_state(EMITTER_COUNT)
        ]
        scheduler = Scheduler(thresholds, emitters, result_archive=elites)
    for _ in range(generation_count):
        scheduler.tell(*evaluate_sphere(scheduler.ask(), np))
    return np.asarray(elites.data("objective"))
