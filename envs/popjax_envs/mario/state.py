"""The state of an episode, and the levels and parameters that stay constant during it."""

import itertools
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Float32, Int32, UInt32

from popjax_envs.mario.generator import generate_level
from popjax_envs.mario.level import CELL_SIZE, COLUMN_COUNT, Level, Tile
from popjax_envs.mario.player import Player, init_player
from popjax_envs.mario.sprites import Sprites, init_sprites
from popjax_envs.mario.terrain import Terrain, pack_plane, pack_terrain
from popjax_envs.validation import validate_int

MAX_FRAMES = 3000
TEST_SEEDS = range(1, 1001)
"""The seeds of the levels on which the benchmark scores agents."""
MAX_SPAWN_POINTS = 256
MAX_LEVELS = 200_000
"""The capacity of a `LevelBank`, in which each level takes 6 kB."""
MAX_DIFFICULTY = 15
"""The highest difficulty at which generated levels fit the sprite and spawn point tables."""


class LevelBank(struct.PyTreeNode):
    """Levels packed into arrays whose shapes depend only on the level count."""

    collision: UInt32[Array, "levels 320"]
    """The initial `Terrain.collision`."""
    blocks: UInt32[Array, "levels 320"]
    cannons: UInt32[Array, "levels 320"]
    spawn_points: Int32[Array, "levels 256"]
    """Column in bits 8 and up, row in 4-7, winged flag in 3 and kind in 0-2. Sorted, so in spawn order."""
    spawn_offsets: Int32[Array, "levels 321"]
    """The number of spawn points to the left of each column."""
    exit_x: Float32[Array, " levels"]

    def __len__(self) -> int:
        return len(self.exit_x)


def pack_levels(levels: Sequence[Level]) -> LevelBank:
    """Packs `levels` into device arrays.

    Raises:
        ValueError: If an item is not a `Level`, or the level count or a spawn point count is out of range.
    """
    validate_int("the number of levels", len(levels), 1, MAX_LEVELS)
    spawn_points = np.zeros((len(levels), MAX_SPAWN_POINTS), np.int32)
    spawn_offsets = np.zeros((len(levels), COLUMN_COUNT + 1), np.int32)
    for index, level in enumerate(levels):
        if not isinstance(level, Level):
            raise ValueError(f"levels must hold Level objects, not {level!r:.40}")
        if len(level.spawns) > MAX_SPAWN_POINTS:
            raise ValueError(
                f"level {index} has {len(level.spawns)} spawn points; the limit is {MAX_SPAWN_POINTS}"
            )
        spawn_points[index, : len(level.spawns)] = level.spawns @ np.array([1, 1 << 3, 1 << 8, 1 << 4])
        spawn_offsets[index] = np.searchsorted(level.spawns[:, 2], np.arange(COLUMN_COUNT + 1))
    tiles = np.stack([level.tiles for level in levels])
    exit_x = np.array([CELL_SIZE * level.exit_col for level in levels], np.float32)
    arrays = *pack_terrain(tiles), pack_plane(tiles, Tile.CANNON), spawn_points, spawn_offsets, exit_x
    return LevelBank(*jax.device_put(arrays))


def generate_levels(difficulties: Sequence[int], seeds: Sequence[int]) -> list[Level]:
    """Returns a level for each difficulty and seed, with the seed varying fastest."""
    validate_int("the number of levels", len(difficulties) * len(seeds), 1, MAX_LEVELS)
    difficulties = [validate_int("difficulty", difficulty, 0, MAX_DIFFICULTY) for difficulty in difficulties]
    levels = []
    for difficulty, seed in itertools.product(difficulties, seeds):
        levels.append(generate_level(seed, difficulty))
        time.sleep(0)  # Releases the GIL, for which a thread that drives a GPU would otherwise wait 5 ms.
    return levels


class MarioParams(struct.PyTreeNode):
    """The levels, the player's initial mode (0 small, 1 large, 2 fire) and the step limit."""

    levels: LevelBank
    start_mode: Int32[ArrayLike, ""]
    max_steps_in_episode: int = MAX_FRAMES


class MarioState(struct.PyTreeNode):
    """The state of one episode, or of one in each lane."""

    time: Int32[Array, "*lanes"]
    """The number of steps taken. Frame 1 takes no action, so this is `frame - 1`."""
    level_index: Int32[Array, "*lanes"]
    exit_x: Float32[Array, "*lanes"]
    player: Player
    sprites: Sprites
    terrain: Terrain
    tick_count: Int32[Array, "*lanes"]
    """The number of ticks, which are the frames that were not frozen."""
    visible_spawn_range: tuple[Int32[Array, "*lanes"], Int32[Array, "*lanes"]]
    """The start and stop indices of the spawn points that were in view at the last tick."""
    spawned_mask: UInt32[Array, "8 *lanes"]
    """The spawn points whose enemy is present or was killed, 32 per word."""

    @property
    def frame(self) -> Int32[Array, "*lanes"]:
        """The number of frames simulated."""
        return self.time + 1


def make_initial_state(level_index: Int32[Array, ""], params: MarioParams) -> MarioState:
    """Returns the state before frame 1."""
    levels, zero = params.levels, jnp.int32(0)
    return MarioState(
        time=jnp.int32(-1),
        level_index=level_index,
        exit_x=levels.exit_x[level_index],
        player=init_player(jnp.asarray(params.start_mode, jnp.int32)),
        sprites=init_sprites(),
        terrain=Terrain(levels.collision[level_index], levels.blocks[level_index]),
        tick_count=zero,
        visible_spawn_range=(zero, zero),
        spawned_mask=jnp.zeros(MAX_SPAWN_POINTS // 32, jnp.uint32),
    )
