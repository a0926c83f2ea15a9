"""Refuses a run that cannot fit in memory, before it allocates."""

import dataclasses
from collections.abc import Callable
from functools import partial

from popjax.backends.base import BYTES_PER_EPISODE, ExecutionPlan, Rollout
from popjax.strategies import Strategy, make_strategy

GIGABYTE = 1e9
LOW_MEMORY_STRATEGIES = "sep-cma-es", "open-es"
MIN_SUGGESTED_SIZE = 16
"""A remedy suggests only a population or a weight count above this."""
COMPILATION_BYTES = 300 * 10**6
"""Host memory that the compiler and the libraries loaded later take, whatever the size of the run."""
BYTES_PER_MATRIX_ELEMENT = 8
"""The float32 weights that a fitness function receives, and one temporary copy."""
CHECKPOINT_FRACTION = 0.5
"""The host's copies of the state while a checkpoint is written, relative to `Strategy.bytes_needed`."""


def check_free_memory(
    plan: ExecutionPlan, required_bytes: int, subject: str, get_remedy: Callable[[], str] = lambda: "lower it"
) -> None:
    """Raises MemoryError, with the result of `get_remedy`, unless each device has `required_bytes` free."""
    if required_bytes > (free_bytes := plan.get_free_bytes()):
        required, free = (len(plan.devices) * size / GIGABYTE for size in (required_bytes, free_bytes))
        shortage = f"needs about {required:,.1f} GB, and {free:,.1f} GB is free"
        raise MemoryError(f"{subject} {shortage}; {get_remedy()}")


def estimate_device_bytes(
    strategy: Strategy, rollout: Rollout, episode_count: int, weight_count: int, shared_episodes: bool
) -> int:
    """Returns the peak memory of a run on each device. CPU devices share the host's part equally."""
    devices, strategy_bytes = rollout.execution_plan.devices, strategy.bytes_needed(weight_count)
    rollout = dataclasses.replace(rollout, member_count=strategy.population)
    rollout_bytes = rollout.estimate_bytes(episode_count)
    if not shared_episodes:
        rollout_bytes += BYTES_PER_EPISODE * strategy.population * episode_count
    is_cpu = devices[0].platform == "cpu"
    host_bytes = COMPILATION_BYTES + CHECKPOINT_FRACTION * strategy_bytes if is_cpu else 0
    return strategy_bytes + rollout_bytes + int(host_bytes / len(devices))


def check_memory(
    strategy: Strategy,
    rollout: Rollout,
    episode_count: int,
    shared_episodes: bool,
    builds_weights: bool = False,
) -> None:
    """Raises MemoryError if evolution with `strategy` and `rollout` does not fit, and suggests what would.

    With `builds_weights`, a fitness function needs the weights of all members at once.
    """
    actor, plan, population = rollout.spec.actor, rollout.execution_plan, strategy.population
    weight_count, free_bytes = actor.trainable_weight_count, plan.get_free_bytes()

    def estimate_bytes(strategy: Strategy, weight_count: int = weight_count) -> int:
        matrix_bytes = BYTES_PER_MATRIX_ELEMENT * strategy.population * weight_count if builds_weights else 0
        return matrix_bytes + estimate_device_bytes(
            strategy, rollout, episode_count, weight_count, shared_episodes
        )

    def find_largest(get_bytes: Callable[[int], int], size: int) -> int:
        """Returns, within 10%, the largest number up to `size` that fits in `free_bytes`, or else 2."""
        while size > 2 and get_bytes(size) > free_bytes:
            size = max(2, size * 9 // 10)
        return size

    def get_remedy() -> str:
        if not isinstance(actor.search_space, int):
            return "lower population, episodes, max_teams or max_programs"
        remedy = "a smaller network with fewer episodes"
        size = find_largest(lambda size: estimate_bytes(strategy.replace(population=size)), population)
        if size > MIN_SUGGESTED_SIZE:
            remedy = f"a population of {size:,}"
        elif (size := find_largest(partial(estimate_bytes, strategy), weight_count)) > MIN_SUGGESTED_SIZE:
            remedy = f"a network of {size:,} weights"
        for name in LOW_MEMORY_STRATEGIES:
            if estimate_bytes(make_strategy(name, population + population % 2, sigma=1.0)) <= free_bytes:
                return f"the strategy {name} or {remedy} would fit"
        return f"{remedy} would fit"

    size = f"{weight_count:,} weights" if isinstance(actor.search_space, int) else "these pools"
    check_free_memory(plan, estimate_bytes(strategy), f"population {population:,} with {size}", get_remedy)
