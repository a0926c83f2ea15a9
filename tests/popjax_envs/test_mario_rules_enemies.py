"""Enemy spawning, movement and despawning."""

import numpy as np
import pytest

from popjax_envs.mario import Kind, Tile
from tests.popjax_envs.mario_scenario import FLOOR_Y, MarioScenario, make_pit

WALKERS = Kind.GOOMBA, Kind.RED_KOOPA, Kind.GREEN_KOOPA, Kind.SPIKY
PIPE = Tile.PIPE, [10, 11], [11, 12]


def step_at(scenario, *positions):
    for x in positions:
        scenario.place_on_ground(x)
        scenario.step()


@pytest.mark.parametrize("kind", WALKERS)
def test_walker_moves_toward_player(kind):
    scenario = MarioScenario(spawns=[(kind, 0, 15, 12)])
    (walker,) = scenario.find_sprites(kind)
    track = scenario.step(frame_count=10).get_sprite(walker.slot)
    assert [walker.x, *track.x] == pytest.approx(248 - 1.75 * np.arange(1, 12))
    assert (track.y == FLOOR_Y).all()


@pytest.mark.parametrize(("column", "heading"), [(0, 1), (1, 1), (2, 1), (3, -1)])
def test_walker_spawned_beside_player_heads_right(column, heading):
    assert MarioScenario(spawns=[(Kind.GOOMBA, 0, column, 5)]).get_sprite(0).heading == heading


def test_walker_turns_at_wall():
    scenario = MarioScenario((Tile.STONE, 9, 12), spawns=[(Kind.GOOMBA, 0, 10, 12)])
    x = scenario.step(frame_count=4).get_sprite(0).x
    assert x == pytest.approx([164.5, 164, 165.75, 167.5])


@pytest.mark.parametrize(
    ("kind", "fits"), [(Kind.GOOMBA, True), (Kind.SPIKY, True), (Kind.GREEN_KOOPA, False)]
)
def test_koopa_does_not_fit_one_cell_gap(kind, fits):
    x = MarioScenario((Tile.STONE, 9, 11), spawns=[(kind, 0, 10, 12)]).step(frame_count=10).get_sprite(0).x
    assert (x.min() < 164) == fits


@pytest.mark.parametrize("kind", WALKERS)
def test_only_red_koopa_turns_at_ledge(kind):
    scenario = MarioScenario((Tile.PLATFORM, [10, 11], 8), spawns=[(kind, 0, 11, 7)])
    track = scenario.step(frame_count=50).get_sprite(0)
    if kind == Kind.RED_KOOPA:
        assert (track.x.min(), track.x.max(), track.y.max()) == (164, 187, 127)
    else:
        assert track.y[-1] == FLOOR_Y


@pytest.mark.parametrize(("winged", "drag", "gravity"), [(0, 0.85, 2), (1, 0.95, 0.6)])
def test_wings_slow_fall(winged, drag, gravity):
    y = MarioScenario(spawns=[(Kind.GOOMBA, winged, 15, 0)]).step(frame_count=8).get_sprite(0).y
    expected_dy = gravity / (1 - drag) * (1 - drag ** np.arange(1, 9))
    assert np.diff(y, prepend=15) == pytest.approx(expected_dy, abs=1e-4)


@pytest.mark.parametrize("kind", WALKERS)
def test_winged_walker_bounces(kind):
    y = MarioScenario(spawns=[(kind, 1, 15, 12)]).step(frame_count=3).get_sprite(0).y
    assert y == pytest.approx([FLOOR_Y, FLOOR_Y - 10, FLOOR_Y - 10 - 8.9])


def test_enemy_spawns_one_column_outside_view():
    scenario = MarioScenario(spawns=[(Kind.GOOMBA, 0, 21, 12), (Kind.SPIKY, 0, 22, 12)])
    assert scenario.find_sprites(Kind.GOOMBA)
    step_at(scenario, 175)
    assert not scenario.find_sprites(Kind.SPIKY)
    step_at(scenario, 176)
    assert scenario.find_sprites(Kind.SPIKY)


@pytest.mark.parametrize(
    ("x", "y", "is_present"),
    [
        (376, 50, True),
        (375, 50, False),
        (824, 50, True),
        (825, 50, False),
        (500, -65, False),
        (500, 305, False),
    ],
)
def test_sprite_despawns_64_pixels_outside_view(x, y, is_present):
    scenario = MarioScenario(x=600)
    bullet = scenario.spawn_sprite(Kind.BULLET, x, y)
    assert scenario.step().get_sprite(bullet).present == [is_present]


@pytest.mark.parametrize("distant_x", [32, 1200])
def test_fallen_enemy_respawns_when_column_reenters_view(distant_x):
    scenario = MarioScenario(make_pit(range(38, 43)), spawns=[(Kind.GOOMBA, 0, 40, 12)], x=500)
    counts = scenario.step(frame_count=30).count_sprites(Kind.GOOMBA)
    assert (counts[0], counts[-1]) == (1, 0)
    step_at(scenario, distant_x, 500)
    assert len(scenario.find_sprites(Kind.GOOMBA)) == 1


def test_present_enemy_does_not_respawn():
    scenario = MarioScenario(spawns=[(Kind.GOOMBA, 0, 22, 12)])
    step_at(scenario, 176, 170, 176)
    assert len(scenario.find_sprites(Kind.GOOMBA)) == 1


@pytest.mark.parametrize("winged", [0, 1])
def test_enemy_respawns_with_wings_unless_killed(winged):
    scenario = MarioScenario(spawns=[(Kind.GOOMBA, winged, 10, 12)])
    scenario.drop_on(165)
    assert not scenario.get_sprite(0).winged
    step_at(scenario, 1000, 32)
    assert [goomba.winged for goomba in scenario.find_sprites(Kind.GOOMBA)] == [True] * winged


def test_full_level_spawns_every_enemy_in_both_directions():
    columns = range(30, 286)
    scenario = MarioScenario(spawns=[(Kind.SPIKY, 0, column, 0) for column in columns], exit_col=319)
    for positions in range(32, 5000, 64), range(5000, 0, -64):
        spawned_columns = []
        for x in positions:
            scenario.set_player(invulnerable_timer=9)
            step_at(scenario, x)
            spawned_columns += [
                int(spiky.x // 16) for spiky in scenario.find_sprites(Kind.SPIKY) if spiky.y == 15
            ]
        assert sorted(spawned_columns) == list(columns)
    assert scenario.state.sprites.overflow_count == 0


def test_piranha_spawns_mid_jump_then_waits_forty_ticks():
    scenario = MarioScenario(PIPE, spawns=[(Kind.PIRANHA, 0, 10, 11)])
    jump_y = 199 + np.cumsum(1 - 9 * 0.9 ** np.arange(100))[4:]
    jump_y = jump_y[: np.argmax(jump_y >= 200) + 1]
    initial, track = scenario.get_sprite(0), scenario.step(frame_count=len(jump_y) + 40).get_sprite(0)
    assert [initial.y, *track.y] == pytest.approx([*jump_y, *[200] * 40, 192], abs=1e-3)
    assert (track.x == 175).all()


@pytest.mark.parametrize(("distance", "jumps"), [(24, False), (25, True)])
def test_piranha_waits_while_player_is_near(distance, jumps):
    scenario = MarioScenario(PIPE, x=175 - distance)
    piranha = scenario.spawn_sprite(Kind.PIRANHA, 175, 200)
    assert (scenario.step(frame_count=45).get_sprite(piranha).y.min() < 200) == jumps


def test_cannon_fires_every_hundred_ticks_through_walls():
    trajectory = MarioScenario((Tile.CANNON, 10, 5), (Tile.STONE, 8, 5)).step(frame_count=125)
    frame_numbers = trajectory.states.frame
    assert frame_numbers[np.diff(trajectory.count_sprites(Kind.BULLET), prepend=0) > 0].tolist() == [20, 120]
    in_flight = (frame_numbers >= 20) & (frame_numbers < 40)
    assert trajectory.get_sprite(0).x[in_flight].tolist() == list(range(156, 76, -4))
    assert (trajectory.get_sprite(0).y[in_flight] == 95).all()


@pytest.mark.parametrize(("x", "headings"), [(151, [-1]), (152, []), (184, []), (185, [1]), (400, [])])
def test_cannon_aims_at_player_unless_adjacent_or_out_of_view(x, headings):
    scenario = MarioScenario((Tile.CANNON, 10, 5), x=x)
    scenario.step(frame_count=19)
    assert [bullet.heading for bullet in scenario.find_sprites(Kind.BULLET)] == headings


def test_spawns_beyond_pool_capacity_overflow():
    spawns = [(Kind.GOOMBA, 0, column, row) for column in range(12, 22) for row in range(4)]
    scenario = MarioScenario((Tile.CANNON, 5, 5), spawns=spawns)
    assert len(scenario.find_sprites(Kind.GOOMBA)) == 32
    assert max(goomba.x for goomba in scenario.find_sprites(Kind.GOOMBA)) < 20 * 16
    assert scenario.step().info["overflows"] == [8]
    assert scenario.step("run").info["overflows"] == [9]
    assert scenario.step(frame_count=7).info["overflows"][-2:].tolist() == [9, 10]
    assert not scenario.find_sprites(Kind.FIREBALL) + scenario.find_sprites(Kind.BULLET)


def test_dropped_enemy_spawns_when_column_reenters_view():
    scenario = MarioScenario(spawns=[(Kind.SPIKY, 0, 22, 12)])
    for _ in range(32):
        scenario.spawn_sprite(Kind.BULLET, 100, 50)
    step_at(scenario, 176)
    assert (scenario.find_sprites(Kind.SPIKY), scenario.state.sprites.overflow_count) == ([], 1)
    step_at(scenario, 1000, 176)
    assert scenario.find_sprites(Kind.SPIKY)
