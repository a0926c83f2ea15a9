"""Player movement and episode termination."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

from popjax_envs.mario import Kind, Outcome, Tile
from popjax_envs.mario.player import FIRE, LARGE, SMALL, Buttons
from tests.popjax_envs.mario_scenario import FLOOR_Y, MarioScenario, make_pit, make_wall


def test_player_spawns_at_top_and_lands():
    scenario = MarioScenario(x=None)
    assert scenario.player.x == 32
    assert scenario.player.y == 0
    assert scenario.player.facing == 1
    assert scenario.player.mode == FIRE

    trajectory = scenario.step(frame_count=20)
    assert trajectory.dy[:12] == pytest.approx(20 * (1 - 0.85 ** np.arange(1, 13)), abs=1e-3)
    assert scenario.player.y == FLOOR_Y
    assert trajectory.player.may_jump.argmax() == trajectory.player.on_ground.argmax() + 1


@pytest.mark.parametrize(
    ("buttons", "acceleration"), [("right", 0.6), ("right run", 1.2), ("left", -0.6), ("left run", -1.2)]
)
def test_drag_limits_speed(buttons, acceleration):
    scenario = MarioScenario(x=800)
    expected_dx = acceleration / 0.11 * (1 - 0.89 ** np.arange(1, 61))
    assert scenario.step(buttons, 60).dx == pytest.approx(expected_dx, abs=1e-3)
    assert scenario.player.facing == np.sign(acceleration)


def test_player_stops_below_half_pixel_per_frame():
    scenario = MarioScenario()
    scenario.set_player(xa=0.7)
    assert scenario.step(frame_count=5).dx == pytest.approx([0.7, 0.623, 0.55447, 0, 0], abs=1e-4)


def test_left_and_right_cancel_and_face_right():
    scenario = MarioScenario()
    scenario.set_player(facing=-1)
    scenario.step("left right", 3)
    assert (scenario.player.x, scenario.player.facing) == (32, 1)


def test_player_stops_at_left_boundary():
    scenario = MarioScenario()
    scenario.step("left", 20)
    assert (scenario.player.x, scenario.player.xa) == (0, 0)


@pytest.mark.parametrize(("buttons", "start", "stop"), [("right run", 100, 155), ("left run", 240, 180)])
def test_player_stops_at_wall(buttons, start, stop):
    scenario = MarioScenario(make_wall(10), x=start)
    scenario.step(buttons, 20)
    assert (scenario.player.x, scenario.player.xa) == (stop, 0)


def test_held_jump_ascends_for_eight_frames():
    trajectory = MarioScenario().step("jump", 8)
    assert trajectory.dy == pytest.approx(-1.9 * np.array([7, 7, 6, 5, 4, 3, 2, 1]), abs=1e-4)
    assert trajectory.player.y[-1] == pytest.approx(FLOOR_Y - 66.5)


def test_released_jump_cannot_resume():
    scenario = MarioScenario()
    scenario.step("jump")
    assert scenario.step().dy == pytest.approx([-8.305], abs=1e-4)
    assert scenario.step("jump").dy == pytest.approx([-8.305 * 0.85 + 3], abs=1e-4)


def test_jump_must_be_released_between_jumps():
    scenario = MarioScenario()
    assert scenario.step("jump", 40).player.on_ground[25:].all()
    scenario.step()
    assert scenario.step("jump").dy == pytest.approx([-13.3], abs=1e-4)


@pytest.mark.parametrize(("mode", "height"), [(SMALL, 12), (LARGE, 24)])
def test_ceiling_ends_jump(mode, height):
    player = MarioScenario((Tile.STONE, range(5), 9), mode=mode).step("jump", 8).player
    peak_index = player.y.argmin()
    assert player.y[peak_index] == 160 + height
    assert player.ya[peak_index] == 3
    assert player.jump_timer[peak_index] == 0


def test_wall_slide_halves_fall_speed():
    scenario = MarioScenario(make_wall(5))
    scenario.place_in_air(75, 100, ya=4)
    assert scenario.step("right run", 2).dy == pytest.approx([4, (4 * 0.85 + 3) / 2], abs=1e-4)
    assert scenario.player.sliding


def test_wall_shorter_than_player_causes_no_slide():
    scenario = MarioScenario((Tile.STONE, 5, 6))
    scenario.place_in_air(75, 100)
    assert not scenario.step("right run", 2).player.sliding.any()
    assert scenario.player.x == 75


def test_wall_jump_continues_after_release():
    scenario = MarioScenario(make_wall(10))
    scenario.place_in_air(155, 100)
    scenario.step("right run", 2)
    first_frame, later_frames = scenario.step("jump"), scenario.step(frame_count=6)
    assert [*first_frame.dx, *later_frames.dx] == pytest.approx([-6] * 7)
    assert [*first_frame.dy, *later_frames.dy] == pytest.approx([-12, -12, -10, -8, -6, -4, -2], abs=1e-4)
    assert scenario.player.facing == -1


@pytest.mark.parametrize(
    ("mode", "buttons", "fits"), [(SMALL, "", True), (LARGE, "", False), (LARGE, "down", True)]
)
def test_only_short_player_fits_one_cell_gap(mode, buttons, fits):
    scenario = MarioScenario((Tile.STONE, range(5, 10), 11), mode=mode, x=70)
    scenario.set_player(xa=8)
    scenario.step(buttons, 3)
    assert scenario.player.x == pytest.approx(70 + 8 * (1 + 0.89 + 0.89**2) if fits else 75)


@pytest.mark.parametrize(("mode", "ducks"), [(SMALL, False), (LARGE, True), (FIRE, True)])
def test_ducking_disables_steering(mode, ducks):
    scenario = MarioScenario(mode=mode)
    scenario.step("down right", 3)
    assert scenario.player.ducking == ducks
    assert (scenario.player.x == 32) == ducks


def test_ducking_lasts_until_landing():
    scenario = MarioScenario()
    scenario.step("down jump")
    player = scenario.step(frame_count=15).player
    landing_index = player.on_ground.argmax()
    assert player.ducking.tolist() == [frame <= landing_index for frame in range(15)]


def test_platform_blocks_only_from_above():
    scenario = MarioScenario((Tile.PLATFORM, range(5), 10))
    scenario.step("jump", 25)
    assert (scenario.player.y, scenario.player.on_ground) == (159, True)


@pytest.mark.parametrize("tile", [Tile.PLATFORM, Tile.BURIED, Tile.COIN])
def test_player_passes_through_non_solid_tiles(tile):
    assert (MarioScenario((tile, 4, [11, 12])).step("right", 20).dx > 0).all()


@pytest.mark.parametrize("tile", sorted(set(Tile) - {Tile.EMPTY, Tile.PLATFORM, Tile.BURIED, Tile.COIN}))
def test_player_stops_at_solid_tiles(tile):
    assert MarioScenario((tile, 4, 12)).step("right", 15).player.x[-1] == 59


@pytest.mark.parametrize(("y", "x"), [(-16, 83), (-15, 75)])
def test_top_row_extends_one_cell_above_level(y, x):
    scenario = MarioScenario(make_wall(5))
    scenario.place_in_air(75, y, xa=8)
    scenario.step()
    assert scenario.player.x == x


def test_player_dies_below_level():
    trajectory = MarioScenario(make_pit(range(5))).step(frame_count=10)
    assert trajectory.terminated.tolist() == (trajectory.player.y > 256).tolist()
    assert trajectory.info["outcome"][-1] == Outcome.FELL


def test_pit_walls_extend_below_level():
    scenario = MarioScenario(make_pit(range(5)), mode=SMALL)
    scenario.place_in_air(72, 254, xa=8)
    scenario.step()
    assert scenario.player.x == 75


@pytest.mark.parametrize(
    ("x", "y", "outcome"), [(156, 50, Outcome.RUNNING), (157, 50, Outcome.WON), (157, 255, Outcome.WON)]
)
def test_passing_exit_wins_at_any_height(x, y, outcome):
    scenario = MarioScenario(make_pit(range(8, 13)), exit_col=10)
    scenario.place_in_air(x, y, xa=4, ya=4)
    scenario.step()
    assert (scenario.player.x, scenario.player.outcome) == (x + 4, outcome)


def test_idle_player_stays_on_ground_until_timeout():
    # `ya` decays throughout. If it reached 0, `on_ground` would be false for a frame.
    scenario = MarioScenario((Tile.STONE, [10, 14], 12), spawns=[(Kind.GOOMBA, 0, 12, 12)])
    trajectory = scenario.step(frame_count=700)
    assert trajectory.player.on_ground.all()
    assert trajectory.get_sprite(0).on_ground.all()

    scenario.skip_to_frame(2998)
    last_frames = scenario.step(frame_count=3)
    assert last_frames.info["outcome"].tolist() == [Outcome.RUNNING, Outcome.RUNNING, Outcome.OUT_OF_TIME]
    assert trajectory.rewards.sum() + last_frames.rewards.sum() == 32


@pytest.mark.parametrize("frozen", [False, True])
def test_last_frame_ignores_walls_and_exit(frozen):
    scenario = MarioScenario(make_wall(10), exit_col=10, x=155)
    goomba = scenario.spawn_sprite(Kind.GOOMBA, 100)
    scenario.set_player(xa=9, frozen=frozen)
    scenario.skip_to_frame(3000)
    scenario.step("left jump run")
    assert scenario.player.x == 164
    assert scenario.player.y == FLOOR_Y + 3
    assert scenario.player.outcome == Outcome.OUT_OF_TIME
    assert scenario.get_sprite(goomba).x == 100
    assert not scenario.find_sprites(Kind.FIREBALL)


@given(st.lists(st.tuples(st.sets(st.sampled_from(Buttons._fields)), st.integers(1, 8)), max_size=10))
def test_player_cannot_leave_enclosed_area(presses):
    scenario = MarioScenario(
        make_wall(4), make_wall(9), (Tile.STONE, range(4, 10), 6), (Tile.BRICK, 6, 10), x=100
    )
    for buttons, frame_count in presses:
        trajectory = scenario.step(" ".join(buttons), frame_count)
        assert ((trajectory.player.x >= 84) & (trajectory.player.x < 140)).all()
        assert ((trajectory.player.y >= 112 + 12) & (trajectory.player.y <= FLOOR_Y)).all()
        assert (trajectory.count_sprites(Kind.FIREBALL) <= 2).all()
