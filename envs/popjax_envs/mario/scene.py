"""Converts a packed `MarioState` of NumPy values to the `Scene` that `drawing` takes."""

import math
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float32, UInt8, UInt32

from popjax_envs.lane_ops import TABLE_ROW_COUNT as SLOT_COUNT
from popjax_envs.mario.collision import HALF_WIDTH, SHORT_HEIGHT, TALL_HEIGHT
from popjax_envs.mario.drawing import LOST, EntitySprite, PlayerSprite, Scene
from popjax_envs.mario.level import CELL_SIZE, ROW_COUNT, Kind, Level, Outcome, Tile
from popjax_envs.mario.player import SMALL, Player
from popjax_envs.mario.rich_sensors import RICH_INPUTS
from popjax_envs.mario.sensors import FLAG_COUNT, get_cell_order
from popjax_envs.mario.sprites import Sprites
from popjax_envs.mario.state import MarioState
from popjax_envs.mario.terrain import BLOCK_TILES, Terrain, intersect_planes, merge_planes


class SceneBuilder:
    """Builds the scenes of one episode. It tracks coins, which the state omits, so pass states in order."""

    def __init__(self, level: Level) -> None:
        self._exit_col, self._tiles = level.exit_col, level.tiles.copy()
        self._previous: PlayerSprite | None = None

    def __call__(self, state: MarioState) -> Scene:
        """Returns the scene of `state`."""
        (player,) = get_player_sprites(state.player)
        self._collect_coins(self._previous or player, player)
        self._previous = player
        tiles = _apply_block_hits(self._tiles, state.terrain)
        return Scene(tiles, self._exit_col, int(state.frame), player, list(_iterate_sprites(state.sprites)))

    def _collect_coins(self, previous: PlayerSprite, player: PlayerSprite) -> None:
        """Removes coins along the whole segment between the positions, as frames may have been skipped."""
        height = SHORT_HEIGHT if player.mode == SMALL or player.ducking else TALL_HEIGHT
        endpoints = (previous.x, previous.y), (player.x, player.y)
        for x, y in np.linspace(*endpoints, 2 + int(math.dist(*endpoints) / HALF_WIDTH)):
            rows, columns = _get_cell_slice(y - height, y), _get_cell_slice(x - HALF_WIDTH, x + HALF_WIDTH)
            touched = self._tiles[rows, columns]
            touched[touched == Tile.COIN] = Tile.EMPTY


def get_player_sprites(player: Player) -> list[PlayerSprite]:
    """Returns a `PlayerSprite` for each lane of `player`."""
    columns = (
        player.x,
        player.y,
        player.facing.astype(int),
        player.mode,
        player.ducking,
        player.on_ground,
        player.invulnerable_timer > 0,
        np.where(player.outcome > Outcome.WON, LOST, player.outcome),
    )
    lanes = zip(*(np.ravel(column).tolist() for column in columns), strict=True)
    return [PlayerSprite(*values) for values in lanes]


def get_sensor_grids(observation: Float32[np.ndarray, " inputs"]) -> Bool[np.ndarray, "2 size size"] | None:
    """Returns the terrain and sprite grids of `observation`, or None for the rich sensors."""
    if len(observation) == len(RICH_INPUTS):
        return None
    grid_size = math.isqrt((len(observation) - FLAG_COUNT) // 2)
    grids, (rows, columns) = np.zeros((2, grid_size, grid_size), bool), get_cell_order(grid_size)
    grids[:, rows, columns] = observation[:-FLAG_COUNT].reshape(2, -1) > 0
    return grids


def _get_cell_slice(start: float, stop: float) -> slice:
    return slice(max(int(start // CELL_SIZE), 0), max(int(stop // CELL_SIZE) + 1, 0))


def _unpack_plane(plane: UInt32[np.ndarray, "320"]) -> Bool[np.ndarray, "15 320"]:
    return plane >> np.arange(1, ROW_COUNT + 1, dtype=np.uint32)[:, None] & 1 != 0


def _apply_block_hits(tiles: UInt8[np.ndarray, "15 320"], terrain: Terrain) -> UInt8[np.ndarray, "15 320"]:
    """Returns `tiles` with broken bricks removed and emptied blocks replaced by stone."""
    is_solid = _unpack_plane(np.asarray(intersect_planes(terrain.collision)))
    was_hit = np.isin(tiles, BLOCK_TILES) & ~_unpack_plane(np.asarray(merge_planes(terrain.blocks)))
    return np.where(was_hit, np.where(is_solid, Tile.STONE, Tile.EMPTY), tiles).astype(np.uint8)


def _iterate_sprites(sprites: Sprites) -> Iterator[EntitySprite]:
    x, y, heading = (sprites.table[name].tolist() for name in ("x", "y", "heading"))
    winged, dying = int(sprites.winged), int(sprites.dead | sprites.expired)
    for kind in Kind:
        slots = int(sprites.get_slots(kind) & sprites.present)
        for slot in range(SLOT_COUNT):
            if slots & (bit := 1 << slot):
                is_winged, is_dying = bool(winged & bit), bool(dying & bit)
                yield EntitySprite(kind, x[slot], y[slot], int(heading[slot]), is_winged, is_dying)
