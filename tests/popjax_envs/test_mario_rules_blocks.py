"""Block hits, the items that they release, and their effect on sprites above the block."""

import pytest

from popjax_envs.mario import Kind, Tile
from popjax_envs.mario.player import FIRE, LARGE, SMALL
from tests.popjax_envs.mario_scenario import MarioScenario

ON_BLOCK_Y = 143
"""The y of a body that stands on row 9, where the blocks are."""


def hit_from_below(scenario, x=104):
    """Steps one frame in which the player hits row 9 from below. The center of column 6 is x = 104."""
    scenario.place_in_air(x, 162 + (12 if scenario.player.mode == SMALL else 24), ya=-5)
    scenario.step()


def count_items(scenario):
    return len(scenario.find_sprites(Kind.MUSHROOM)), len(scenario.find_sprites(Kind.FIRE_FLOWER))


@pytest.mark.parametrize(
    ("tile", "mode", "is_solid", "item_counts"),
    [
        (Tile.BRICK, SMALL, True, (0, 0)),
        (Tile.BRICK, LARGE, False, (0, 0)),
        (Tile.BRICK, FIRE, False, (0, 0)),
        (Tile.COIN_BLOCK, FIRE, True, (0, 0)),
        (Tile.POWER_UP_BLOCK, SMALL, True, (1, 0)),
        (Tile.POWER_UP_BLOCK, LARGE, True, (0, 1)),
        (Tile.POWER_UP_BLOCK, FIRE, True, (0, 1)),
        (Tile.STONE, FIRE, True, (0, 0)),
    ],
)
def test_block_releases_item_once(tile, mode, is_solid, item_counts):
    scenario = MarioScenario((tile, 6, 9), mode=mode)
    for _ in range(2):
        hit_from_below(scenario)
        assert (scenario.is_solid(6, 9), count_items(scenario)) == (is_solid, item_counts)


@pytest.mark.parametrize(
    ("columns", "x", "remaining"), [([6, 7], 110, [7]), ([6, 7], 113, [6]), ([7], 110, [])]
)
def test_player_hits_one_block_and_prefers_center_column(columns, x, remaining):
    scenario = MarioScenario((Tile.BRICK, columns, 9))
    hit_from_below(scenario, x)
    assert [column for column in columns if scenario.is_solid(column, 9)] == remaining


@pytest.mark.parametrize(("mode", "speed"), [(SMALL, 1.75), (LARGE, 0)])
def test_item_emerges_for_nine_ticks_then_mushroom_moves_right(mode, speed):
    scenario = MarioScenario((Tile.POWER_UP_BLOCK, 6, 9), mode=mode)
    hit_from_below(scenario)
    scenario.place_on_ground(32)
    initial, track = scenario.get_sprite(0), scenario.step(frame_count=10).get_sprite(0)
    assert [initial.y, *track.y] == [*range(151, ON_BLOCK_Y, -1), ON_BLOCK_Y, ON_BLOCK_Y, ON_BLOCK_Y]
    assert track.x.tolist() == [104] * 8 + [104 + speed, 104 + 2 * speed]


@pytest.mark.parametrize("tile", [Tile.BRICK, Tile.COIN_BLOCK, Tile.POWER_UP_BLOCK, Tile.STONE])
@pytest.mark.parametrize("kind", [Kind.GOOMBA, Kind.GREEN_KOOPA, Kind.SPIKY, Kind.PIRANHA])
def test_block_hit_kills_enemy_above_unless_stone(tile, kind):
    scenario = MarioScenario((tile, 6, 9), mode=SMALL)
    slot = scenario.spawn_sprite(kind, 104, ON_BLOCK_Y)
    hit_from_below(scenario)
    enemy = scenario.get_sprite(slot)
    assert enemy.knocked_out == (tile != Tile.STONE)
    assert tile == Tile.STONE or (enemy.xa, enemy.ya) == (-2, -5)


@pytest.mark.parametrize(
    ("kind", "x", "dies"),
    [(Kind.GOOMBA, 117.5, True), (Kind.GOOMBA, 117.75, False), (Kind.PIRANHA, 113.75, True)],
)
def test_block_hit_kills_only_enemies_overlapping_cell(kind, x, dies):
    scenario = MarioScenario((Tile.BRICK, [6, 7], 9))
    enemy = scenario.spawn_sprite(kind, x, ON_BLOCK_Y)
    other_enemy = scenario.spawn_sprite(Kind.PIRANHA, 114, ON_BLOCK_Y)
    hit_from_below(scenario)
    assert scenario.get_sprite(enemy).knocked_out == dies
    assert not scenario.get_sprite(other_enemy).knocked_out


@pytest.mark.parametrize(("kind", "heading"), [(Kind.MUSHROOM, 1), (Kind.SHELL, 0)])
def test_block_hit_launches_mushroom_or_shell_backward(kind, heading):
    scenario = MarioScenario((Tile.COIN_BLOCK, 6, 9))
    slot = scenario.spawn_sprite(kind, 104, ON_BLOCK_Y, heading)
    hit_from_below(scenario)
    track = scenario.step(frame_count=2).get_sprite(slot)
    assert track.y[0] == ON_BLOCK_Y - 10
    assert track.x[1] < track.x[0]


def test_moving_shell_keeps_heading_after_block_hit():
    scenario = MarioScenario((Tile.COIN_BLOCK, 6, 9))
    shell = scenario.spawn_sprite(Kind.SHELL, 93, ON_BLOCK_Y, heading=1)
    hit_from_below(scenario)
    scenario.step()
    assert (scenario.get_sprite(shell).x, scenario.get_sprite(shell).y) == (115, ON_BLOCK_Y - 10)


@pytest.mark.parametrize(
    ("tile", "is_solid", "mushroom_count"),
    [(Tile.BRICK, False, 0), (Tile.COIN_BLOCK, True, 0), (Tile.POWER_UP_BLOCK, True, 1)],
)
def test_shell_hits_block_on_rebound(tile, is_solid, mushroom_count):
    scenario = MarioScenario((tile, 10, 12), mode=SMALL)
    shell = scenario.spawn_sprite(Kind.SHELL, 150, heading=1)
    assert scenario.step(frame_count=2).get_sprite(shell).x.tolist() == [155, 144]
    assert (scenario.is_solid(10, 12), count_items(scenario)) == (is_solid, (mushroom_count, 0))


def test_shell_between_rows_breaks_both_bricks():
    scenario = MarioScenario((Tile.BRICK, 10, [10, 11, 12]))
    scenario.spawn_sprite(Kind.SHELL, 150, 196, heading=1)
    scenario.step()
    assert [scenario.is_solid(10, row) for row in (10, 11, 12)] == [True, False, False]


@pytest.mark.parametrize("columns", [[10, 13], [10, 13, 16, 19]])
def test_shell_block_hits_beyond_two_overflow(columns):
    scenario = MarioScenario((Tile.BRICK, columns, 12))
    for column in columns:
        scenario.spawn_sprite(Kind.SHELL, 16 * column - 10, heading=1)
    assert scenario.step().info["overflows"] == [len(columns) - 2]
    assert [column for column in columns if scenario.is_solid(column, 12)] == columns[2:]


@pytest.mark.parametrize(("shell_first", "position"), [(True, (170, 186)), (False, (170.25, 191))])
def test_shell_block_hit_follows_sprite_priority(shell_first, position):
    scenario = MarioScenario((Tile.BRICK, 10, 12))
    sprites = [(Kind.SHELL, 150, 207, 1), (Kind.GOOMBA, 172, 191, -1)]
    for sprite in sprites if shell_first else reversed(sprites):
        scenario.spawn_sprite(*sprite)
    scenario.step()
    (goomba,) = scenario.find_sprites(Kind.GOOMBA)
    assert goomba.knocked_out
    assert (goomba.x, goomba.y) == position
