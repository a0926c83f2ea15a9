"""Generates the overground levels of the 2009 Mario AI benchmark, identical in every cell.

A level comes from one random stream, so the order of the `next_int` calls must match the Java generator's,
including the calls whose result is unused.
"""

import numpy as np
from jaxtyping import UInt8

from popjax_envs.mario.java_random import make_java_rng
from popjax_envs.mario.level import COLUMN_COUNT, ROW_COUNT, Kind, Level, Tile
from popjax_envs.validation import validate_int

# Above this, the total weight of the segment kinds no longer fits a Java int.
MAX_DIFFICULTY = (2**31 - 1 - 22) // 8

_SEGMENT_START_LIMIT = 256  # No segment starts at or after this column.
_EXIT_OFFSET = 8
_NO_FLOOR = ROW_COUNT
_WALKERS = (Kind.RED_KOOPA.value, Kind.GREEN_KOOPA.value, Kind.GOOMBA.value, Kind.SPIKY.value)
_GOOMBA, _PIRANHA = Kind.GOOMBA.value, Kind.PIRANHA.value
_PLATFORM, _COIN, _BRICK = Tile.PLATFORM.value, Tile.COIN.value, Tile.BRICK.value
_COIN_BLOCK, _POWER_UP_BLOCK = Tile.COIN_BLOCK.value, Tile.POWER_UP_BLOCK.value
_CANNON, _PIPE, _STONE = Tile.CANNON.value, Tile.PIPE.value, Tile.STONE.value


def generate_level(seed: int | np.integer, difficulty: int | np.integer) -> Level:
    """Returns the benchmark's level for a signed 32-bit seed and a difficulty of 0 or more.

    >>> generate_level(seed=1, difficulty=3).exit_col
    267
    """
    seed = validate_int("seed", seed, -(2**31), 2**31 - 1)
    difficulty = validate_int("difficulty", difficulty, 0, MAX_DIFFICULTY)
    return _LevelBuilder(seed, difficulty).build()


class _LevelBuilder:
    """Builds a level by appending segments from left to right."""

    def __init__(self, seed: int, difficulty: int) -> None:
        self.next_int = make_java_rng(seed)
        self.difficulty = difficulty
        self.floor_rows = bytearray()  # The top row of the ground in each column so far.
        self.features = bytearray(
            ROW_COUNT * COLUMN_COUNT
        )  # All tiles except the ground, in row-major order.
        self.spawns: dict[tuple[int, int], tuple[int, int, int, int]] = {}

    def build(self) -> Level:
        self.add_start_segment()
        self.add_segments()
        exit_col = len(self.floor_rows) + _EXIT_OFFSET
        self.add_ground(COLUMN_COUNT - len(self.floor_rows))
        features = np.frombuffer(self.features, np.uint8).reshape(ROW_COUNT, COLUMN_COUNT)
        return Level(features | _make_ground_tiles(self.floor_rows), list(self.spawns.values()), exit_col)

    def add_start_segment(self) -> None:
        self.next_int(10)
        self.add_ground(10 + self.next_int(5))

    def add_segments(self) -> None:
        builders = (
            self.add_flat_segment,
            self.add_hill_segment,
            self.add_pipe_segment,
            self.add_gap_segment,
            self.add_cannon_segment,
        )
        weights = (20, 10, self.difficulty + 2, 2 * self.difficulty, max(0, 5 * self.difficulty - 10))
        total_weight = sum(weights)
        while len(self.floor_rows) < _SEGMENT_START_LIMIT:
            sample, index = self.next_int(total_weight), 0
            while sample >= weights[index]:
                sample -= weights[index]
                index += 1
            builders[index]()

    def add_flat_segment(self) -> None:
        span, floor_row = self.add_ground(2 + self.next_int(10))
        if len(span) >= 6:
            self.decorate(span[1:-1], floor_row)

    def add_hill_segment(self) -> None:
        next_int = self.next_int
        span, top = self.add_ground(10 + next_int(10))
        self.add_enemies(span[1:-1], top - 1)
        edges: set[int] = set()
        while (top := top - 2 - next_int(3)) > 0:
            width = 3 + next_int(5)
            left = span.start + 1 + next_int(len(span) - width - 2)
            hill = range(left, left + width)
            if not edges.isdisjoint((hill.start - 1, hill.start, hill.stop, hill.stop + 1)):
                return
            edges.update((hill.start, hill.stop))
            self.fill_row(hill, top, _PLATFORM)
            self.add_enemies(hill, top - 1)
            if next_int(4) == 0:
                self.decorate(hill, top)
                return

    def add_pipe_segment(self) -> None:
        next_int = self.next_int
        span, floor_row = self.add_ground(5 + next_int(10))
        left = span.start + 1 + next_int(4)
        while True:
            top = floor_row - 2 - next_int(2)  # This is sampled even for a pipe that does not fit.
            if left > span.stop - 3:
                return
            self.fill_column(left, range(top, floor_row), _PIPE)
            self.fill_column(left + 1, range(top, floor_row), _PIPE)
            if next_int(11) <= self.difficulty:
                self.add_spawn_point(_PIRANHA, False, left, top)
            left += 3 + next_int(4)

    def add_gap_segment(self) -> None:
        side_width, gap_width, has_stairs = 2 + self.next_int(4), 2 + self.next_int(2), self.next_int(3) == 0
        span, floor_row = self.add_ground(2 * side_width + gap_width)
        for column in span[side_width:-side_width]:
            self.floor_rows[column] = _NO_FLOOR
        if has_stairs:
            for step in range(2, side_width):
                stone_rows = range(floor_row - step + 1, floor_row)
                self.fill_column(span[step], stone_rows, _STONE)
                self.fill_column(span[-1 - step], stone_rows, _STONE)

    def add_cannon_segment(self) -> None:
        next_int = self.next_int
        span, floor_row = self.add_ground(2 + next_int(10))
        cannon_column = span.start + 1 + next_int(4)
        for column in span:
            if column > cannon_column:
                cannon_column += 2 + next_int(4)
            cannon_row = floor_row - 1 - next_int(4)  # This is sampled even in a column with no cannon.
            if column == cannon_column and column < span.stop - 1:
                self.features[cannon_row * COLUMN_COUNT + column] = _CANNON
                self.fill_column(column, range(cannon_row + 1, floor_row), _STONE)

    def decorate(self, span: range, floor_row: int) -> None:
        self.add_enemies(span, floor_row - 1)
        coin_columns = self.trim_span(span)
        if len(coin_columns) >= 2 and floor_row >= 3:
            self.fill_row(coin_columns, floor_row - 2, _COIN)
        block_columns = self.trim_span(span)
        if len(block_columns) >= 3 and floor_row >= 5:
            for column in block_columns:
                at_end = column in (span.start, span.stop - 1)
                self.features[(floor_row - 4) * COLUMN_COUNT + column] = self.sample_block(at_end)

    def trim_span(self, span: range) -> range:
        return range(span.start + self.next_int(4), span.stop - self.next_int(4))

    def sample_block(self, at_end: bool) -> int:
        is_question_block = not at_end and self.next_int(3) == 0
        if not is_question_block and self.next_int(4) != 0:  # One brick in four holds an item too.
            return _BRICK
        return _POWER_UP_BLOCK if self.next_int(4) == 0 else _COIN_BLOCK

    def add_enemies(self, span: range, row: int) -> None:
        next_int, difficulty = self.next_int, self.difficulty
        for column in span:
            if next_int(35) <= difficulty:
                kind = self.sample_walker_kind()
                self.add_spawn_point(kind, next_int(35) < difficulty, column, row)

    def sample_walker_kind(self) -> int:
        sampled_kind = _WALKERS[self.next_int(4)]  # This is sampled even if the difficulty overrides it.
        if self.difficulty >= 3:
            return sampled_kind
        return _WALKERS[self.next_int(3)] if self.difficulty > 0 else _GOOMBA

    def add_ground(self, width: int) -> tuple[range, int]:
        """Appends flat ground at a random height, and returns its columns and its top row."""
        start, floor_row = len(self.floor_rows), ROW_COUNT - 1 - self.next_int(4)
        self.floor_rows += bytes((floor_row,)) * width
        return range(start, start + width), floor_row

    def add_spawn_point(self, kind: int, winged: bool, column: int, row: int) -> None:
        self.spawns[column, row] = (kind, int(winged), column, row)  # Replaces any enemy in this cell.

    def fill_row(self, columns: range, row: int, tile: int) -> None:
        start = row * COLUMN_COUNT
        self.features[start + columns.start : start + columns.stop] = bytes((tile,)) * len(columns)

    def fill_column(self, column: int, rows: range, tile: int) -> None:
        for row in rows:
            self.features[row * COLUMN_COUNT + column] = tile


def _make_ground_column(floor_row: int, lower_neighbor: int) -> list[Tile]:
    """Ground is solid only where the cell above or beside it is not ground."""
    first_buried_row = max(floor_row + 1, lower_neighbor)
    return [
        Tile.EMPTY if row < floor_row else Tile.GROUND if row < first_buried_row else Tile.BURIED
        for row in range(ROW_COUNT)
    ]


_GROUND_COLUMNS = np.array(
    [
        [_make_ground_column(row, neighbor) for neighbor in range(ROW_COUNT + 1)]
        for row in range(ROW_COUNT + 1)
    ],
    np.uint8,
)


def _make_ground_tiles(floor_rows: bytearray) -> UInt8[np.ndarray, "15 320"]:
    # The outermost columns repeat, so that no wall forms at the ends of the level.
    padded = np.frombuffer(floor_rows[:1] + floor_rows + floor_rows[-1:], np.uint8)
    return _GROUND_COLUMNS[padded[1:-1], np.maximum(padded[:-2], padded[2:])].T
