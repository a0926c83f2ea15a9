"""The additional timings of the scaling study: a sequential baseline, the strategy, and the network."""

import functools
import time
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float32

import popjax
from bench.studies.mario import NETWORKS
from bench.timing import count_active_steps, time_interleaved
from popjax.policies import MLP
from popjax.strategies import Strategy
from popjax.types import EnvLike, LearnerState, PolicyLike, StrategyState

NETWORK = NETWORKS["mlp"]
(HIDDEN_SIZE,), BUTTON_COUNT = NETWORK.hidden, 5
PADDED_NETWORK = MLP((2 * HIDDEN_SIZE,), bias=False)
PROFILED_LEVEL_COUNT, ROUND_COUNT = 10, 3
STRATEGY_GENERATION_COUNT = 65
"""Enough generations to include CMA-ES's periodic factorization."""

_ask = popjax.jit(lambda strategy, *args: strategy.ask(*args))
_tell = popjax.jit(lambda strategy, *args: strategy.tell(*args))


def time_sequential_frame(
    strategy: Strategy, states: Sequence[LearnerState], envs: Sequence[EnvLike], seed: int
) -> float:
    """Returns the seconds per frame over a generation from each state, with one member per call."""
    rng, key = np.random.default_rng(seed), jax.random.key(seed)

    def run_generation(state: StrategyState, member_count: int = strategy.population) -> int:
        population, state = _ask(strategy, key, state)
        fitness, frame_count = np.zeros(strategy.population, np.float32), 0
        for index, weights in enumerate(np.asarray(population)[:member_count]):
            scores = popjax.evaluate(envs[int(rng.integers(len(envs)))], NETWORK, weights[None], device="cpu")
            fitness[index] = scores.returns.item()
            frame_count += count_active_steps(scores.steps)
        jax.block_until_ready(_tell(strategy, key, population, fitness, state))
        return frame_count

    strategy_states = jax.device_put([state.strategy_state for state in states], jax.devices("cpu")[0])
    run_generation(strategy_states[0], member_count=1)  # This call compiles.
    start_time = time.perf_counter()
    frame_count = sum(map(run_generation, strategy_states))
    return (time.perf_counter() - start_time) / frame_count


def time_strategy(strategy: Strategy, state: LearnerState, max_generations: int) -> float:
    """Returns the seconds per ask and tell on the run's devices, with an arbitrary ranking."""
    fitness = np.arange(strategy.population, dtype=np.float32)

    def time_generations(generation_count: int) -> float:
        # Reusing one key would move the distribution far from any state that a run reaches.
        keys = list(jax.random.split(jax.random.key(0), generation_count))
        strategy_state, start_time = state.strategy_state, time.perf_counter()
        for key in keys:
            population, strategy_state = _ask(strategy, key, strategy_state)
            strategy_state = jax.block_until_ready(_tell(strategy, key, population, fitness, strategy_state))
        return (time.perf_counter() - start_time) / generation_count

    time_generations(2)  # This call compiles.
    return time_generations(min(STRATEGY_GENERATION_COUNT, max_generations))


def pad_hidden_layer(weights: Float32[np.ndarray, "members weights"]) -> Float32[np.ndarray, "members _"]:
    """Returns weights for `PADDED_NETWORK` that compute the same outputs as `weights` do in `NETWORK`."""
    input_kernel, output_kernel = np.split(weights, [-HIDDEN_SIZE * BUTTON_COUNT], axis=1)
    padded = np.pad(input_kernel.reshape(len(weights), -1, HIDDEN_SIZE), [(0, 0), (0, 0), (0, HIDDEN_SIZE)])
    return np.hstack([padded.reshape(len(weights), -1), output_kernel, np.zeros_like(output_kernel)])


def time_network_share(
    trainer: popjax.Trainer, states: Sequence[LearnerState], envs: Sequence[EnvLike], member_count: int
) -> float:
    """Returns the network's fraction of rollout time. It is a difference, so noise can make it negative."""
    populations = [np.asarray(trainer.sample_members(s, jax.random.key(0), member_count)) for s in states]

    def run_rollouts(network: PolicyLike, populations: Sequence[np.ndarray]) -> int:
        return sum(
            count_active_steps(popjax.evaluate(env, network, weights, device="cpu").steps)
            for weights in populations
            for env in envs[:PROFILED_LEVEL_COUNT]
        )

    functions = {
        "original": functools.partial(run_rollouts, NETWORK, populations),
        "padded": functools.partial(run_rollouts, PADDED_NETWORK, list(map(pad_hidden_layer, populations))),
    }
    original, padded = time_interleaved(functions, ROUND_COUNT).values()
    return original.rate.median / padded.rate.median - 1
