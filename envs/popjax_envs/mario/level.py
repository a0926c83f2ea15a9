"""The definition of a level: a tile map, the enemies' spawn points and an exit."""

from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Int16, Integer, UInt8
from numpy.typing import ArrayLike

from popjax_envs.validation import validate_int

ROW_COUNT = 15
COLUMN_COUNT = 320
CELL_SIZE = 16  # The side of a tile in pixels.
MIN_EXIT_COLUMN = 2  # The player starts at the left edge of this column.


class Tile(IntEnum):
    """The contents of a cell of the tile map."""

    EMPTY = 0
    GROUND = 1
    PLATFORM = 2  # Blocks only a fall.
    BRICK = 3
    COIN_BLOCK = 4
    POWER_UP_BLOCK = 5
    COIN = 6
    CANNON = 7
    BURIED = 8  # The interior of the ground, which sensors show but which has no collision.
    PIPE = 9
    STONE = 10


class Kind(IntEnum):
    """A kind of sprite. A spawn point can have GOOMBA to PIRANHA; the others spawn during an episode."""

    NONE = 0
    GOOMBA = 1
    RED_KOOPA = 2
    GREEN_KOOPA = 3
    SPIKY = 4
    PIRANHA = 5
    BULLET = 6
    SHELL = 7
    FIREBALL = 8
    MUSHROOM = 9
    FIRE_FLOWER = 10


class Outcome(IntEnum):
    """How an episode ended."""

    RUNNING = 0
    WON = 1
    FELL = 2
    KILLED = 3
    OUT_OF_TIME = 4


_MAX_TILE = int(max(Tile))
_SPAWN_FIELDS = ("kind", "winged flag", "column", "row")
_SPAWN_MINIMUMS = np.array([Kind.GOOMBA, 0, 0, 0])
_SPAWN_MAXIMUMS = np.array([Kind.PIRANHA, 1, COLUMN_COUNT - 1, ROW_COUNT - 1])


@dataclass(frozen=True, eq=False)
class Level:
    """An immutable level, built from lists or arrays of any integer type.

    Attributes:
        tiles: The `Tile` at each [row, column], with row 0 at the top.
        spawns: One (kind, winged, column, row) for each enemy, kept sorted by column and then row.
        exit_col: The player wins by passing the left edge of this column.

    Raises:
        ValueError: If a shape, dtype or value is invalid, or two spawn points share a cell.
    """

    tiles: UInt8[np.ndarray, "15 320"]
    spawns: Int16[np.ndarray, "spawns 4"]
    exit_col: int

    if TYPE_CHECKING:  # The constructor accepts more types than the fields hold.

        def __init__(self, tiles: ArrayLike, spawns: ArrayLike, exit_col: int | np.integer) -> None: ...

    def __post_init__(self) -> None:
        object.__setattr__(self, "tiles", _validate_tiles(self.tiles))
        object.__setattr__(self, "spawns", _validate_spawns(self.spawns))
        object.__setattr__(
            self, "exit_col", validate_int("exit_col", self.exit_col, MIN_EXIT_COLUMN, COLUMN_COUNT - 1)
        )

    def __eq__(self, other: object) -> bool:
        return self._get_key() == other._get_key() if isinstance(other, Level) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._get_key())

    def __reduce__(self) -> tuple[object, ...]:
        # Copies go through the constructor, or their arrays would be writeable.
        return type(self), (self.tiles, self.spawns, self.exit_col)

    def _get_key(self) -> tuple[bytes, bytes, int]:
        return self.tiles.tobytes(), self.spawns.tobytes(), self.exit_col


def _validate_tiles(values: ArrayLike) -> UInt8[np.ndarray, "15 320"]:
    tiles = _to_integer_array("tiles", values)
    if tiles.shape != (ROW_COUNT, COLUMN_COUNT):
        raise ValueError(
            f"tiles must have shape ({ROW_COUNT}, {COLUMN_COUNT}), rows first, not {tiles.shape}"
        )
    if tiles.min() < 0 or tiles.max() > _MAX_TILE:
        row, column = np.argwhere((tiles < 0) | (tiles > _MAX_TILE))[0]
        raise ValueError(
            f"unknown tile code {tiles[row, column]} at row {row}, column {column}; "
            f"codes run from 0 to {_MAX_TILE}"
        )
    return _make_read_only_copy(tiles, np.uint8)


def _validate_spawns(values: ArrayLike) -> Int16[np.ndarray, "spawns 4"]:
    spawns = _to_integer_array("spawns", values)
    if spawns.shape == (0,):
        spawns = spawns.reshape(0, 4)
    if spawns.ndim != 2 or spawns.shape[1] != 4:
        raise ValueError(f"spawns must have shape (n, 4), as (kind, winged, column, row), not {spawns.shape}")
    out_of_range = (spawns < _SPAWN_MINIMUMS) | (spawns > _SPAWN_MAXIMUMS)
    if out_of_range.any():
        index, field = np.argwhere(out_of_range)[0]
        raise ValueError(
            f"spawn {index} has {_SPAWN_FIELDS[field]} {spawns[index, field]}, "
            f"which must be from {_SPAWN_MINIMUMS[field]} to {_SPAWN_MAXIMUMS[field]}"
        )
    spawns = spawns.astype(np.int16)
    cells = (spawns[:, 2] * ROW_COUNT + spawns[:, 3]).tolist()
    if len(set(cells)) < len(cells):
        column, row = divmod(next(cell for cell in cells if cells.count(cell) > 1), ROW_COUNT)
        raise ValueError(f"two spawns share the cell at column {column}, row {row}")
    return _make_read_only_copy(spawns[np.argsort(cells)], np.int16)


def _to_integer_array(name: str, values: ArrayLike) -> Integer[np.ndarray, "..."]:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} must have rows of equal length") from error
    # NumPy gives an empty list a float type.
    if array.size and array.dtype.kind not in "iu":
        raise ValueError(f"{name} must hold integers of at most 64 bits, not {array.dtype} values")
    return array


def _make_read_only_copy(array: Integer[np.ndarray, "*shape"], dtype: type) -> Integer[np.ndarray, "*shape"]:
    copy: np.ndarray = array.astype(dtype, order="C")
    copy.flags.writeable = False
    return copy
