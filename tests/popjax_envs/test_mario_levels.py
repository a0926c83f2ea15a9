"""The level generator against the Java game's levels, and the validation of `Level`."""

import copy
import dataclasses
import pickle
import zlib

import numpy as np
import pytest
from hypothesis import given, strategies as st

from popjax_envs.mario import generator
from popjax_envs.mario.generator import MAX_DIFFICULTY, generate_level
from popjax_envs.mario.java_random import make_java_rng
from popjax_envs.mario.level import COLUMN_COUNT, ROW_COUNT, Kind, Level, Tile

SEEDS = st.integers(-(2**31), 2**31 - 1)
DIFFICULTIES = st.integers(0, 40) | st.integers(0, MAX_DIFFICULTY)
EMPTY_TILES = np.zeros((ROW_COUNT, COLUMN_COUNT), int)


def load_levels(data):
    spawns = np.split(data["spawns"], data["spawn_start"][1:-1])
    return [Level(*parts) for parts in zip(data["tiles"], spawns, data["exit_col"], strict=True)]


def count_rng_steps(seed, next_int):
    """Returns how many raw values `next_int` has consumed, by searching the stream for its next one."""
    next_value, reference_rng = next_int(2**31), make_java_rng(seed)
    return [reference_rng(2**31) for _ in range(1000)].index(next_value)


def make_tiles(code):
    tiles = EMPTY_TILES.copy()
    tiles[3, 7] = code
    return tiles


def test_generated_levels_equal_java_levels(java_levels):
    expected = load_levels(java_levels)
    assert len(expected) == 4000
    for seed, difficulty, level in zip(java_levels["seed"], java_levels["difficulty"], expected, strict=True):
        assert generate_level(seed, difficulty) == level, (seed, difficulty)


def test_java_trace_levels_round_trip(java_traces):
    levels = load_levels(java_traces)
    assert len(levels) == 240
    np.testing.assert_array_equal([level.tiles for level in levels], java_traces["tiles"])
    np.testing.assert_array_equal(np.concatenate([level.spawns for level in levels]), java_traces["spawns"])


@pytest.mark.parametrize(
    ("seed", "state", "raw_values"),
    [
        (1, 25214903916, [1569548985, 215764588, 880641847, 874970313]),
        (-1, 281449761806738, [577549913, 943952225, 26349579, 1176895439]),
    ],
)
def test_rng_raw_values_match_java(seed, state, raw_values):
    next_int = make_java_rng(seed)
    assert [next_int(2**31) for _ in raw_values] == raw_values
    assert (state * 25214903917 + 11) % 2**48 >> 17 == raw_values[0]


def test_rng_bounded_values_match_java():
    assert list(map(make_java_rng(1), [10, 5, 4, 102])) == [5, 3, 1, 33]


def test_first_segments_match_java():
    builder = generator._LevelBuilder(seed=1, difficulty=10)
    for method_name, start, width, floor, rng_step_count in [
        ("add_start_segment", 0, 13, 13, 3),
        ("add_pipe_segment", 13, 9, 14, 11),
        ("add_pipe_segment", 22, 12, 14, 19),
        ("add_gap_segment", 34, 9, 14, 24),
        ("add_cannon_segment", 43, 11, 12, 42),
        ("add_pipe_segment", 54, 12, 14, 53),
        ("add_cannon_segment", 66, 8, 12, 67),
        ("add_hill_segment", 74, 15, 13, 135),
        ("add_hill_segment", 89, 14, 12, 184),
    ]:
        getattr(builder, method_name)()
        assert (len(builder.floor_rows), builder.floor_rows[start]) == (start + width, floor)
        # Counting consumes the value that would select the next segment type.
        assert count_rng_steps(1, builder.next_int) == rng_step_count


@pytest.mark.parametrize(
    ("seed", "difficulty", "rng_step_count", "exit_col", "tile_crc", "spawn_count", "spawn_crc"),
    [
        (1, 0, 506, 264, 0xCBFE16E2, 6, 0x6B7B5E23),
        (1, 1, 506, 271, 0xDAE9DC76, 10, 0x51F41B9D),
        (1, 2, 550, 268, 0x40D39A54, 21, 0x995EDDEF),
        (1, 3, 484, 267, 0x91764DEB, 21, 0x6D835E93),
        (1, 10, 449, 269, 0x3706D9D1, 38, 0xCB004A34),
        (1, 20, 403, 272, 0x4CFAC8A4, 20, 0x70A90E17),
        (0, 5, 450, 276, 0xAFEC5DA0, 37, 0x82D1CF4C),
        (-1, 5, 496, 268, 0xF7E08170, 25, 0xBDFBC628),
        (2147483647, 5, 474, 266, 0x6497F605, 21, 0xB9D95499),
        # In these three levels, the RNG rejects a raw value.
        (1194041, 0, 519, 264, 0xA3F0854C, 4, 0xA572F350),
        (1194041, 3, 493, 276, 0x6D7DABA0, 19, 0xEDEA60C8),
        (12780118, 10, 469, 273, 0xCB8E21F3, 22, 0x73D67ACA),
    ],
)
def test_level_checksums_match_java(
    seed, difficulty, rng_step_count, exit_col, tile_crc, spawn_count, spawn_crc
):
    level = generate_level(seed, difficulty)
    assert (level.exit_col, len(level.spawns)) == (exit_col, spawn_count)
    assert zlib.crc32(level.tiles.tobytes()) == tile_crc
    assert zlib.crc32(level.spawns.astype("<i2").tobytes()) == spawn_crc
    builder = generator._LevelBuilder(seed, difficulty)
    builder.build()
    assert count_rng_steps(seed, builder.next_int) == rng_step_count


@pytest.mark.parametrize(
    ("difficulty", "spawn_count", "cannon_count"),
    [(0, 16, 0), (3, 46, 18), (5, 54, 25), (10, 81, 35), (20, 101, 38)],
)
def test_max_spawn_and_cannon_counts_of_test_levels(difficulty, spawn_count, cannon_count):
    levels = [generate_level(seed, difficulty) for seed in range(1, 1001)]
    assert max(len(level.spawns) for level in levels) == spawn_count
    assert max(np.count_nonzero(level.tiles == Tile.CANNON) for level in levels) == cannon_count


@given(SEEDS, DIFFICULTIES)
def test_ground_is_solid_only_where_exposed(seed, difficulty):
    tiles = generate_level(seed, difficulty).tiles
    ground = np.isin(tiles, [Tile.GROUND, Tile.BURIED])
    padded = np.pad(ground, 1, "edge")
    enclosed = padded[:-2, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    np.testing.assert_array_equal(tiles == Tile.BURIED, ground & enclosed)


@given(SEEDS, DIFFICULTIES)
def test_start_and_exit_have_only_ground(seed, difficulty):
    level = generate_level(seed, difficulty)
    assert 264 <= level.exit_col <= 282
    for segment in (level.tiles[:, :10], level.tiles[:, level.exit_col - 8 :]):
        assert set(segment.flat) <= {Tile.EMPTY, Tile.GROUND, Tile.BURIED}
        assert segment[-1].all()


@given(SEEDS, DIFFICULTIES)
def test_walkers_spawn_on_surface_and_piranhas_in_pipe(seed, difficulty):
    level = generate_level(seed, difficulty)
    for kind, winged, column, row in level.spawns:
        if kind == Kind.PIRANHA:
            assert not winged
            assert (level.tiles[row : row + 2, column : column + 2] == Tile.PIPE).all()
        else:
            assert level.tiles[row + 1, column] in (Tile.GROUND, Tile.PLATFORM)


@given(SEEDS)
def test_difficulty_zero_has_no_gaps_cannons_or_wings(seed):
    level = generate_level(seed, 0)
    assert level.tiles[-1].all()
    assert Tile.CANNON not in level.tiles
    assert not level.spawns[:, 1].any()


def test_numpy_integers_do_not_overflow():
    assert generate_level(np.int8(-7), np.uint8(200)) == generate_level(-7, 200)
    assert generate_level(np.array(5), np.array(3)) == generate_level(5, 3)


@pytest.mark.parametrize(
    ("seed", "difficulty", "message"),
    [
        (2**31, 0, "seed must be from -2147483648 to 2147483647"),
        (-(2**31) - 1, 0, "seed must be from"),
        (1.0, 0, "seed must be an integer"),
        (True, 0, "seed must be an integer"),
        (1, -1, "difficulty must be from 0"),
        (1, MAX_DIFFICULTY + 1, "difficulty must be from 0"),
        (1, "3", "difficulty must be an integer"),
    ],
)
def test_invalid_seed_or_difficulty_raises(seed, difficulty, message):
    with pytest.raises(ValueError, match=message):
        generate_level(seed, difficulty)


@given(SEEDS, st.randoms(), st.sampled_from([np.int16, np.uint16, np.int32, np.int64, np.uint64]))
def test_level_ignores_spawn_order_and_dtype(seed, random, dtype):
    level = generate_level(seed, 10)
    shuffled = random.sample(level.spawns.tolist(), len(level.spawns))
    converted = Level(np.asfortranarray(level.tiles, dtype), np.array(shuffled, dtype), dtype(level.exit_col))
    assert converted == level == Level(level.tiles.tolist(), shuffled, level.exit_col)
    assert hash(converted) == hash(level)
    assert converted.tiles.dtype == np.uint8
    assert converted.spawns.dtype == np.int16
    assert type(converted.exit_col) is int
    assert converted.spawns.tolist() == sorted(shuffled, key=lambda spawn: spawn[2:])


def test_level_equality_compares_every_field():
    level = Level(EMPTY_TILES, [], 100)
    assert level.spawns.shape == (0, 4)
    assert level != dataclasses.replace(level, tiles=make_tiles(Tile.COIN))
    assert level != dataclasses.replace(level, spawns=[(Kind.SPIKY, True, 5, 5)])
    assert level != dataclasses.replace(level, exit_col=101)
    assert level != "a level"


def test_level_is_immutable():
    tiles = EMPTY_TILES.astype(np.uint8)
    level = Level(tiles, [(Kind.GOOMBA, 0, 5, 5)], 100)
    tiles[0, 0] = Tile.BRICK
    for instance in (level, copy.deepcopy(level), pickle.loads(pickle.dumps(level))):
        assert not instance.tiles.any()
        assert not instance.tiles.flags.writeable
        assert not instance.spawns.flags.writeable
    with pytest.raises(dataclasses.FrozenInstanceError):
        level.exit_col = 5


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("tiles", EMPTY_TILES.T, r"shape \(15, 320\)"),
        ("tiles", [], r"shape \(15, 320\)"),
        ("tiles", [[0, 0], [0]], "rows of equal length"),
        ("tiles", EMPTY_TILES + 0.5, "tiles must hold integers"),
        ("tiles", make_tiles(11), "unknown tile code 11 at row 3, column 7"),
        ("tiles", make_tiles(-1), "unknown tile code -1"),
        ("tiles", make_tiles(257), "unknown tile code 257"),
        ("spawns", [1, 0, 5, 5], r"shape \(n, 4\)"),
        ("spawns", [[1, 5, 5]], r"shape \(n, 4\)"),
        ("spawns", None, "spawns must hold integers"),
        ("spawns", [[1, 0, 5.5, 5]], "spawns must hold integers"),
        ("spawns", [[Kind.NONE, 0, 5, 5]], "kind 0"),
        ("spawns", [[1, 0, 5, 5], [Kind.BULLET, 0, 6, 5]], "spawn 1 has kind 6"),
        ("spawns", [[1, 2, 5, 5]], "winged flag 2"),
        ("spawns", [[1, 0, 320, 5]], "column 320"),
        ("spawns", [[1, 0, 2**16 + 5, 5]], "column 65541"),
        ("spawns", [[1, 0, 5, -1]], "row -1"),
        ("spawns", [[1, 0, 5, 15]], "row 15"),
        ("spawns", [[1, 0, 9, 5], [1, 0, 2, 2], [4, 1, 9, 5]], "share the cell at column 9, row 5"),
        ("exit_col", 320, "exit_col must be from 2 to 319"),
        ("exit_col", 1, "exit_col must be from 2 to 319"),
        ("exit_col", 100.0, "exit_col must be an integer"),
    ],
)
def test_invalid_level_raises(field, value, message):
    with pytest.raises(ValueError, match=message):
        Level(**{"tiles": EMPTY_TILES, "spawns": [], "exit_col": 100, field: value})
