"""The agents of the 2009 Mario AI benchmark, and the calls into popjax that the Mario studies share."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import ArrayLike, Float32

import popjax
import popjax_envs
from popjax.policies import MLP, SRN
from popjax.types import EnvLike, LearnerState, PolicyLike
from popjax_envs.mario import generate_level

SENSORS = "small", "medium", "large"
NETWORKS = {"mlp": MLP((10,), bias=False), "srn": SRN((10,), bias=False)}
"""The benchmark's networks. Their last input is a constant, which replaces the bias."""
SIGMA = 0.1
"""The standard deviation of the benchmark's initial weights and of its mutations."""
SEED_STRIDE = 9973
"""Consecutive seeds give slightly correlated levels."""
FIRST_TRAINING_SEED = 2**24

# One generation per call keeps Ctrl-C responsive. As an argument, a new trainer needs no compilation.
run_generation = popjax.jit(popjax.Trainer.step)
_generate_cached_level = functools.lru_cache(maxsize=8192)(generate_level)


def get_strided_seeds(first_seed: int, seed_count: int) -> range:
    """Returns level seeds that are `SEED_STRIDE` apart."""
    return range(first_seed, first_seed + SEED_STRIDE * seed_count, SEED_STRIDE)


def get_training_seeds(run_index: int, seed_count: int) -> range:
    """Returns level seeds that are disjoint from those of other runs and from all evaluation seeds."""
    return get_strided_seeds(FIRST_TRAINING_SEED + SEED_STRIDE * seed_count * run_index, seed_count)


def make_env(sensors: str, difficulties: Sequence[int], seeds: Sequence[int]) -> EnvLike:
    """Returns Mario with a level for each difficulty and seed, ordered by difficulty."""
    levels = [_generate_cached_level(seed, difficulty) for difficulty in difficulties for seed in seeds]
    return popjax_envs.Mario(levels, sensors=sensors)


def init_run(trainer: popjax.Trainer, run_index: int) -> tuple[popjax.Trainer, LearnerState]:
    """Returns `trainer` on its devices, so that no step has to transfer the levels, and the initial state."""
    state = trainer.init(jax.random.key(run_index))
    return jax.device_put(trainer, state.key.sharding), state


def compute_mean_distance(
    env: EnvLike, network: PolicyLike, weights: Float32[ArrayLike, " weights"], device: str | None = None
) -> float:
    """Evaluates `weights` on all levels of `env`, with no stall timeout."""
    scores = popjax.evaluate(env, network, np.asarray(weights)[None], device=device)
    return float(np.asarray(scores.returns).mean(dtype=float))
