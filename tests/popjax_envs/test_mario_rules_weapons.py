"""Shells and fireballs."""

import numpy as np
import pytest

from popjax_envs.mario import Kind
from popjax_envs.mario.player import FIRE, LARGE, SMALL
from tests.popjax_envs.mario_scenario import FLOOR_Y, MarioScenario, make_wall


def make_carrying_scenario():
    """Returns a scenario with a large player at x = 100 who faces right, and the slot of its held shell."""
    scenario = MarioScenario(mode=LARGE, x=100)
    shell = scenario.spawn_sprite(Kind.SHELL, 110, heading=0)
    scenario.step("run", 2)
    return scenario, shell


def get_knockback(sprite):
    """Returns the velocity of a knocked-out sprite, or None for any other."""
    return (sprite.xa, sprite.ya) if sprite.knocked_out else None


@pytest.mark.parametrize("facing", [-1, 1])
def test_kicked_shell_follows_player_facing(facing):
    scenario = MarioScenario(x=100)
    scenario.set_player(facing=facing)
    shell = scenario.spawn_sprite(Kind.SHELL, 100 + 10 * facing, heading=0)
    trajectory = scenario.step(frame_count=4)
    assert trajectory.get_sprite(shell).x.tolist() == [100 + facing * gap for gap in (10, 21, 32, 43)]
    assert trajectory.player.invulnerable_timer.tolist() == [1, 0, 0, 0]
    assert scenario.player.mode == FIRE


def test_stomp_kicks_resting_shell_and_stops_moving_shell():
    scenario = MarioScenario()
    shell = scenario.spawn_sprite(Kind.SHELL, 100, heading=0)
    scenario.drop_on(100)
    assert (scenario.get_sprite(shell).heading, scenario.player.jump_timer) == (1, 8)
    scenario.drop_on(111)
    assert scenario.step(frame_count=3).get_sprite(shell).x.tolist() == [111] * 3


def test_shell_rebounds_from_wall():
    scenario = MarioScenario(make_wall(10))
    shell = scenario.spawn_sprite(Kind.SHELL, 140, heading=1)
    assert scenario.step(frame_count=3).get_sprite(shell).x.tolist() == [151, 155, 144]


def test_player_carries_shell_while_run_is_held():
    scenario, shell = make_carrying_scenario()
    trajectory = scenario.step("left run", 5)
    assert trajectory.get_sprite(shell).x == pytest.approx(trajectory.player.x - 8)
    assert (trajectory.get_sprite(shell).y == FLOOR_Y - 2).all()

    scenario.place_on_ground(200)
    assert scenario.step(frame_count=2).get_sprite(shell).x.tolist() == [184, 173]
    assert scenario.player.mode == LARGE


def test_pickup_from_above_has_no_bounce():
    scenario = MarioScenario(mode=LARGE)
    shell = scenario.spawn_sprite(Kind.SHELL, 100, heading=0)
    scenario.drop_on(100, "run")
    assert (scenario.get_sprite(shell).carried, scenario.player.jump_timer) == (True, 0)


@pytest.mark.parametrize("from_above", [False, True])
def test_pickup_after_damage_works_only_from_side(from_above):
    scenario = MarioScenario(mode=LARGE, x=100)
    scenario.spawn_sprite(Kind.SPIKY, 100)
    slot = scenario.spawn_sprite(Kind.SHELL, 100, heading=0)
    if from_above:
        scenario.place_in_air(100, FLOOR_Y - 14, ya=5)
    scenario.step("run")
    shell = scenario.get_sprite(slot)
    assert (scenario.player.mode, shell.heading, shell.carried) == (SMALL, 1, not from_above)


def test_second_pickup_leaves_first_shell_static_and_attacking():
    scenario, first = make_carrying_scenario()
    second = scenario.spawn_sprite(Kind.SHELL, 86, heading=0)
    scenario.step("run")
    scenario.place_on_ground(40)
    goomba = scenario.spawn_sprite(Kind.GOOMBA, 120)
    scenario.step("run", 3)
    assert scenario.get_sprite(first).x == 108
    assert scenario.get_sprite(first).y == FLOOR_Y - 2
    assert scenario.get_sprite(second).x == 48
    assert scenario.get_sprite(goomba).knocked_out
    assert not scenario.get_sprite(first).knocked_out


def test_held_shell_is_destroyed_by_first_hit():
    scenario, shell = make_carrying_scenario()
    first, second = scenario.spawn_sprite(Kind.SPIKY, 122), scenario.spawn_sprite(Kind.SPIKY, 122)
    scenario.step("run")
    knockbacks = [get_knockback(scenario.get_sprite(slot)) for slot in (shell, first, second)]
    assert knockbacks == [(-2, -5), (2, -5), None]
    assert not scenario.get_sprite(shell).carried


@pytest.mark.parametrize(
    ("kind", "by_shell", "by_fireball"),
    [
        (Kind.GOOMBA, (2, -5), (2, -5)),
        (Kind.RED_KOOPA, (2, -5), (2, -5)),
        (Kind.GREEN_KOOPA, (2, -5), (2, -5)),
        (Kind.PIRANHA, (2, -5), (2, -5)),
        (Kind.SPIKY, (2, -5), None),
        (Kind.BULLET, (0, 1), None),
        (Kind.MUSHROOM, None, None),
    ],
)
@pytest.mark.parametrize("weapon", [Kind.SHELL, Kind.FIREBALL])
def test_attack_effect_on_each_kind(kind, by_shell, by_fireball, weapon):
    scenario = MarioScenario()
    attacker, target = scenario.spawn_sprite(weapon, 190, heading=1), scenario.spawn_sprite(kind, 205)
    scenario.step()
    assert get_knockback(scenario.get_sprite(target)) == (by_shell if weapon == Kind.SHELL else by_fireball)
    assert scenario.get_sprite(attacker).expired == (weapon == Kind.FIREBALL and kind != Kind.MUSHROOM)
    assert len(scenario.find_sprites(Kind.SHELL)) == (weapon == Kind.SHELL)


@pytest.mark.parametrize(("weapon", "kills"), [(Kind.SHELL, [1, 1, 1]), (Kind.FIREBALL, [1, 0, 0])])
def test_shell_hits_all_targets_and_fireball_only_first(weapon, kills):
    scenario = MarioScenario()
    scenario.spawn_sprite(weapon, 190, heading=1)
    targets = [scenario.spawn_sprite(Kind.GOOMBA, 205, winged=True) for _ in kills]
    scenario.step()
    assert [scenario.get_sprite(slot).knocked_out for slot in targets] == kills
    assert [not scenario.get_sprite(slot).winged for slot in targets] == kills


def test_colliding_shells_destroy_each_other_and_skip_later_targets():
    scenario = MarioScenario()
    slots = (
        scenario.spawn_sprite(Kind.SHELL, 190, heading=1),
        scenario.spawn_sprite(Kind.SHELL, 215),
        scenario.spawn_sprite(Kind.GOOMBA, 205),
    )
    scenario.step()
    assert [get_knockback(scenario.get_sprite(slot)) for slot in slots] == [(-2, -5), (2, -5), None]


@pytest.mark.parametrize(("heading", "velocity"), [(0, (2, -5)), (-1, None)])
def test_fireball_destroys_only_resting_shell(heading, velocity):
    scenario = MarioScenario()
    fireball = scenario.spawn_sprite(Kind.FIREBALL, 190, heading=1)
    shell = scenario.spawn_sprite(Kind.SHELL, 205, heading=heading)
    scenario.step()
    assert get_knockback(scenario.get_sprite(shell)) == velocity
    assert scenario.get_sprite(fireball).expired


@pytest.mark.parametrize("facing", [-1, 1])
def test_fireball_has_constant_xa_and_bounces(facing):
    scenario = MarioScenario(x=160)
    scenario.set_player(facing=facing)
    track = scenario.step("run", 6).get_sprite(0)
    assert track.x.tolist() == (160 + facing * (6 + 8 * np.arange(1, 7))).tolist()
    assert track.y == pytest.approx([191, 196.3, 202.835, FLOOR_Y, FLOOR_Y - 9.5, FLOOR_Y - 9.5 - 7.525])


@pytest.mark.parametrize(("mode", "counts"), [(SMALL, [0] * 3), (LARGE, [0] * 3), (FIRE, [1, 2, 2])])
def test_each_press_shoots_once_up_to_two_fireballs(mode, counts):
    scenario = MarioScenario(mode=mode)
    for count in counts:
        assert scenario.step("run", 2).count_sprites(Kind.FIREBALL).tolist() == [count, count]
        scenario.step()


def test_fireball_expires_at_wall_and_despawns_next_frame():
    track = MarioScenario(make_wall(10), x=135).step("run", 3).get_sprite(0)
    assert (track.x[1], track.y[1]) == (155, 186)
    assert track.expired.tolist() == [False, True, False]
    assert track.present.tolist() == [True, True, False]


@pytest.mark.parametrize(("frozen", "dead"), [(False, [True, True]), (True, [False, True])])
def test_new_fireball_attacks_unless_frame_is_frozen(frozen, dead):
    scenario = MarioScenario(x=100)
    koopa = scenario.spawn_sprite(Kind.GREEN_KOOPA, 125)
    scenario.set_player(frozen=frozen)
    trajectory = scenario.step("run", 2)
    assert trajectory.get_sprite(koopa).knocked_out.tolist() == dead
    assert trajectory.get_sprite(1).x[0] == 114


def test_attackers_beyond_eight_overflow():
    scenario = MarioScenario()
    for index in range(10):
        scenario.spawn_sprite(Kind.SHELL, 100 + 20 * index, heading=1)
    assert scenario.step().info["overflows"] == [2]
