"""The benchmark's grid sensors."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

from popjax_envs.mario import Kind, Tile
from tests.popjax_envs.mario_scenario import FLOOR_Y, MarioScenario, make_flat_level, make_wall

GRID_SIZES = {"small": 3, "medium": 5, "large": 7}


def get_grids(scenario, sensors="medium"):
    """Returns the terrain and sprite bits at [row, column]."""
    size = GRID_SIZES[sensors]
    grids = scenario.observe(sensors)[:-3].reshape(2, size, size)
    return grids.transpose(0, 2, 1) if sensors == "small" else grids


def get_sprite_cells(scenario, sensors="medium"):
    """Returns the occupied cells as (column, row) offsets from the player's cell."""
    offsets = np.argwhere(get_grids(scenario, sensors)[1]) - GRID_SIZES[sensors] // 2
    return {(column, row) for row, column in offsets}


@pytest.mark.parametrize(
    ("sensors", "input_size", "set_indices"),
    [
        ("small", 21, [2, 5, 7, 8, 9 + 3]),
        ("medium", 53, [13, *range(15, 25), 25 + 7]),
        ("large", 101, [25, *range(28, 42), 49 + 17]),
    ],
)
def test_input_order(sensors, input_size, set_indices):
    # There is a stone on the right, two rows of ground below and a sprite above. `facing` has no effect.
    scenario = MarioScenario((Tile.STONE, 7, 12), x=104)
    scenario.set_player(facing=-1)
    scenario.spawn_sprite(Kind.BULLET, 104, FLOOR_Y - 16)
    observation = scenario.observe(sensors)
    expected_grids = [float(index in set_indices) for index in range(input_size - 3)]
    assert observation.tolist() == [*expected_grids, 1, 1, 1]


def test_last_inputs_are_on_ground_may_jump_and_one():
    scenario = MarioScenario()
    scenario.place_in_air(32, FLOOR_Y - 2, ya=5)
    flags = [scenario.observe()[-3:].tolist()]
    for _ in range(2):
        scenario.step()
        flags.append(scenario.observe()[-3:].tolist())
    assert flags == [[0, 0, 1], [1, 0, 1], [1, 1, 1]]


@pytest.mark.parametrize("tile", Tile)
def test_terrain_grid_shows_all_tiles_except_coins(tile):
    assert get_grids(MarioScenario((tile, 7, 12), x=104))[0, 2, 3] == (tile not in (Tile.EMPTY, Tile.COIN))


def test_broken_brick_leaves_terrain_grid():
    scenario = MarioScenario((Tile.BRICK, 6, 10), x=104)
    assert get_grids(scenario)[0, 0, 2]
    scenario.step("jump")
    scenario.place_on_ground(104)
    assert not get_grids(scenario)[0, 0, 2]


@pytest.mark.parametrize("kind", list(Kind)[1:])
def test_sprite_marks_only_its_anchor_cell(kind):
    scenario = MarioScenario(x=104)
    scenario.spawn_sprite(kind, 136)
    scenario.step()
    assert get_sprite_cells(scenario) == {(2, 0)}


def test_sprite_grid_lags_one_tick():
    scenario = MarioScenario(x=104)
    scenario.spawn_sprite(Kind.BULLET, 129, FLOOR_Y - 32)
    actual = []
    for frozen in False, True, False:
        scenario.set_player(frozen=frozen)
        scenario.step()
        actual.append(get_sprite_cells(scenario))
    assert actual == [{(2, -2)}, {(2, -2)}, {(1, -2)}]


def test_sprite_grid_shows_dead_sprites():
    scenario = MarioScenario()
    scenario.spawn_sprite(Kind.GOOMBA, 104)
    scenario.drop_on(104)
    scenario.place_on_ground(104)
    scenario.step(frame_count=3)
    assert get_sprite_cells(scenario) == {(0, 0)}


@pytest.mark.parametrize(
    ("player", "sprite", "cells"),
    [
        ((8, 100), (-15, 100), {(0, 0)}),
        ((8, 100), (-16, 100), set()),
        ((100, 8), (100, -15), {(0, 0)}),
        ((100, 8), (100, -16), set()),
        ((100, 230), (100, 260), {(0, 2)}),
    ],
)
def test_sprite_grid_shows_cells_below_level_but_not_negative_cells(player, sprite, cells):
    scenario = MarioScenario()
    scenario.place_in_air(*player)
    scenario.spawn_sprite(Kind.BULLET, *sprite)
    assert get_sprite_cells(scenario) == cells


@given(
    sensors=st.sampled_from(list(GRID_SIZES)),
    x=st.integers(0, 100) | st.integers(5020, 5130),
    y=st.integers(-80, 270),
    offset=st.tuples(st.integers(-60, 60), st.integers(-60, 60)),
)
def test_grids_equal_zero_padded_window_of_level(sensors, x, y, offset):
    patches = (
        make_wall(0),
        make_wall(319),
        (Tile.PLATFORM, [2, 3, 317], [0, 4, 9]),
        (Tile.BURIED, [1, 315], [1, 7]),
    )
    scenario = MarioScenario(*patches)
    scenario.place_in_air(x, y)
    scenario.spawn_sprite(Kind.GOOMBA, x + offset[0], y + offset[1])
    column, row, radius = int(x / 16), int(y / 16), GRID_SIZES[sensors] // 2

    padded = np.pad(make_flat_level(*patches).tiles != Tile.EMPTY, 10)
    window = padded[row + 10 - radius : row + 11 + radius, column + 10 - radius : column + 11 + radius]
    np.testing.assert_array_equal(get_grids(scenario, sensors)[0], window)

    cell = int((x + offset[0]) / 16), int((y + offset[1]) / 16)
    relative = cell[0] - column, cell[1] - row
    visible = min(cell) >= 0 and max(map(abs, relative)) <= radius
    assert get_sprite_cells(scenario, sensors) == ({relative} if visible else set())
