"""Mario as a gymnax environment."""

from collections.abc import Iterable

import numpy as np
from gymnax.environments import spaces

from popjax_envs.gymnax_wrapper import GymnaxWrapper
from popjax_envs.mario.dynamics import BatchedMario
from popjax_envs.mario.level import Level
from popjax_envs.mario.player import FIRE, SMALL
from popjax_envs.mario.state import MAX_FRAMES, TEST_SEEDS, MarioParams, generate_levels, pack_levels
from popjax_envs.spaces import ButtonSpace
from popjax_envs.validation import validate_int


class Mario(GymnaxWrapper):
    """The game of the 2009 Mario AI benchmark. `reset` samples one of the levels.

    Args:
        levels: The levels to play. If None, levels are generated from `difficulty` and `seeds`.
        difficulty: The difficulty of generated levels, from 0 to 15. Defaults to 5.
        seeds: A seed for each generated level. Defaults to the benchmark's test seeds, 1 to 1000.
        sensors: "small", "medium" or "large", which are the benchmark's, or "rich".
        start_mode: The player's initial mode: 0 small, 1 large, 2 fire.
        max_steps: The step count at which an episode is truncated, up to the game's limit of 3000 frames.

    Raises:
        ValueError: If an argument is out of range, or `levels` is combined with `difficulty` or `seeds`.
    """

    batched_env: BatchedMario

    def __init__(
        self,
        levels: Iterable[Level] | None = None,
        *,
        difficulty: int | None = None,
        seeds: Iterable[int] | None = None,
        sensors: str = "medium",
        start_mode: int = FIRE,
        max_steps: int = MAX_FRAMES,
    ) -> None:
        batched_env = BatchedMario(sensors)
        start_mode = validate_int("start_mode", start_mode, SMALL, FIRE)
        max_steps = validate_int("max_steps", max_steps, 1, MAX_FRAMES)
        if levels is not None and (difficulty is not None or seeds is not None):
            raise ValueError("pass either levels, or difficulty and seeds, but not both")
        for name, value in ("levels", levels), ("seeds", seeds):
            if value is not None and not isinstance(value, Iterable):
                raise ValueError(
                    f"{name} must be an iterable, not {value!r:.40}; put a single item in a list"
                )
        self.seeds = seeds if seeds is None or isinstance(seeds, range) else tuple(seeds)
        self.difficulty = 5 if difficulty is None and levels is None else difficulty
        if self.difficulty is not None:
            levels = generate_levels([self.difficulty], TEST_SEEDS if self.seeds is None else self.seeds)
        self.levels = () if levels is None else tuple(levels)
        super().__init__(batched_env, MarioParams(pack_levels(self.levels), np.int32(start_mode), max_steps))

    def action_space(self, params: MarioParams | None = None) -> ButtonSpace:
        return ButtonSpace(self.num_actions)

    def observation_space(self, params: MarioParams | None = None) -> spaces.Box:
        low = -1 if self.batched_env.sensors == "rich" else 0
        return spaces.Box(low, 1, (self.batched_env.space_spec.input_size,))
