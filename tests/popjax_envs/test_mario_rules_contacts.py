"""Stomps, damage, item pickups, and the frozen frame after a mode change."""

import numpy as np
import pytest

from popjax_envs.mario import Kind, Outcome
from popjax_envs.mario.player import FIRE, LARGE, SMALL
from tests.popjax_envs.mario_scenario import FLOOR_Y, MarioScenario

KOOPAS = Kind.RED_KOOPA, Kind.GREEN_KOOPA


@pytest.mark.parametrize(
    ("kind", "height"), [(Kind.GOOMBA, 12), (Kind.RED_KOOPA, 24), (Kind.BULLET, 12), (Kind.SHELL, 12)]
)
def test_stomp_bounces_player_from_sprite_center(kind, height):
    scenario = MarioScenario()
    scenario.spawn_sprite(kind, 104)
    scenario.set_player(invulnerable_timer=20)
    scenario.drop_on(100)
    player = scenario.player
    assert player.y == FLOOR_Y - height / 2
    assert player.jump_timer == 8
    assert player.invulnerable_timer == 1
    assert player.mode == FIRE
    assert scenario.step("jump", 8).dy == pytest.approx(-1.9 * np.arange(8, 0, -1), abs=1e-4)


def test_squashed_goomba_is_harmless_for_ten_ticks():
    scenario = MarioScenario()
    goomba = scenario.spawn_sprite(Kind.GOOMBA, 100)
    scenario.drop_on(100)
    scenario.place_on_ground(100)
    track = scenario.step(frame_count=10).get_sprite(goomba)
    assert track.present.tolist() == [True] * 9 + [False]
    assert (track.x == 98.25).all()
    assert scenario.player.mode == FIRE


@pytest.mark.parametrize("kind", KOOPAS)
def test_squashed_koopa_spawns_shell(kind):
    scenario = MarioScenario()
    koopa = scenario.spawn_sprite(kind, 100)
    scenario.drop_on(100)
    (shell,) = scenario.find_sprites(Kind.SHELL)
    assert scenario.get_sprite(koopa).squashed
    assert (shell.x, shell.y, shell.heading) == (98.25, FLOOR_Y - 5, 0)


@pytest.mark.parametrize("kind", [Kind.GOOMBA, *KOOPAS])
def test_stomp_removes_only_wings(kind):
    scenario = MarioScenario()
    slot = scenario.spawn_sprite(kind, 100, winged=True)
    scenario.drop_on(100)
    walker = scenario.get_sprite(slot)
    assert (walker.winged, walker.squashed, walker.ya, scenario.player.jump_timer) == (False, False, 0, 8)
    assert not scenario.find_sprites(Kind.SHELL)


def test_stomped_bullet_falls_through_ground():
    scenario = MarioScenario()
    bullet = scenario.spawn_sprite(Kind.BULLET, 100)
    scenario.drop_on(100)
    track = scenario.step(frame_count=20).get_sprite(bullet)
    assert track.y[:3] == pytest.approx(FLOOR_Y + np.cumsum([1, 1.95, 2.8525]))
    assert (track.x == 96).all()
    assert not track.present[-1]


@pytest.mark.parametrize(("kind", "winged"), [(Kind.SPIKY, False), (Kind.SPIKY, True), (Kind.PIRANHA, False)])
def test_spiked_enemies_damage_from_above(kind, winged):
    scenario = MarioScenario()
    slot = scenario.spawn_sprite(kind, 100, winged=winged)
    scenario.drop_on(100)
    assert scenario.player.mode == LARGE
    assert scenario.player.jump_timer == 0
    assert scenario.get_sprite(slot).winged == winged


@pytest.mark.parametrize(
    ("kind", "speed", "contact_range"),
    [(Kind.GOOMBA, 1.75, 12), (Kind.PIRANHA, 0, 8), (Kind.BULLET, 4, 16), (Kind.SHELL, 11, 16)],
)
@pytest.mark.parametrize(("gap", "mode"), [(0, FIRE), (-0.25, LARGE)])
def test_contact_range_of_each_enemy(kind, speed, contact_range, gap, mode):
    scenario = MarioScenario(x=100)
    scenario.spawn_sprite(kind, 100 + contact_range + speed + gap)
    scenario.step()
    assert (scenario.player.mode, scenario.player.x) == (mode, 100)


@pytest.mark.parametrize(("buttons", "mode"), [("", LARGE), ("down", FIRE)])
def test_player_ducks_under_bullet(buttons, mode):
    scenario = MarioScenario(x=100)
    scenario.spawn_sprite(Kind.BULLET, 130, FLOOR_Y - 16)
    scenario.step(buttons, 15)
    assert scenario.player.mode == mode


def test_damage_repeats_every_32_frames_and_third_kills():
    scenario = MarioScenario(x=100)
    scenario.spawn_sprite(Kind.PIRANHA, 100)
    trajectory = scenario.step(frame_count=65)
    assert trajectory.player.mode.tolist() == [LARGE] * 32 + [SMALL] * 33
    assert trajectory.info["outcome"].tolist() == [Outcome.RUNNING] * 64 + [Outcome.KILLED]


def test_mode_change_freezes_sprites_for_one_frame():
    scenario = MarioScenario(x=100)
    scenario.spawn_sprite(Kind.PIRANHA, 100)
    goomba = scenario.spawn_sprite(Kind.GOOMBA, 200)
    trajectory = scenario.step("right", 3)
    assert trajectory.get_sprite(goomba).x.tolist() == [198.25, 198.25, 196.5]
    assert trajectory.states.tick_count.tolist() == [2, 2, 3]
    assert trajectory.states.frame.tolist() == [2, 3, 4]
    assert (trajectory.dx > 0).all()


def test_stomp_hits_newer_enemy_and_blocks_damage_from_older():
    scenario = MarioScenario()
    older = scenario.spawn_sprite(Kind.GOOMBA, 100)
    scenario.step()
    newer = scenario.spawn_sprite(Kind.GOOMBA, 100)
    scenario.drop_on(100)
    assert (scenario.get_sprite(older).squashed, scenario.get_sprite(newer).squashed) == (False, True)
    assert scenario.player.mode == FIRE


def test_damaged_player_squashes_without_bouncing():
    scenario = MarioScenario()
    scenario.spawn_sprite(Kind.SPIKY, 100)
    goomba = scenario.spawn_sprite(Kind.GOOMBA, 100)
    scenario.drop_on(100)
    assert scenario.get_sprite(goomba).squashed
    assert scenario.player.mode == LARGE
    assert scenario.player.y == FLOOR_Y - 9
    assert scenario.player.invulnerable_timer == 32


def test_player_takes_no_damage_after_winning():
    scenario = MarioScenario(exit_col=10, mode=SMALL, x=160)
    scenario.spawn_sprite(Kind.SPIKY, 165)
    assert scenario.step("right").info["outcome"] == [Outcome.WON]


@pytest.mark.parametrize(
    ("item", "modes"), [(Kind.MUSHROOM, [LARGE, LARGE, FIRE]), (Kind.FIRE_FLOWER, [FIRE, FIRE, FIRE])]
)
@pytest.mark.parametrize("mode", [SMALL, LARGE, FIRE])
def test_item_never_lowers_mode(item, modes, mode):
    scenario = MarioScenario(mode=mode, x=100)
    scenario.spawn_sprite(item, 110)
    scenario.step()
    assert (scenario.player.mode, scenario.player.frozen) == (modes[mode], modes[mode] != mode)
    assert not scenario.find_sprites(item)


def test_item_after_damage_is_consumed_without_effect():
    scenario = MarioScenario(x=100)
    scenario.spawn_sprite(Kind.SPIKY, 100)
    scenario.spawn_sprite(Kind.FIRE_FLOWER, 100)
    scenario.step()
    assert scenario.player.mode == LARGE
    assert not scenario.find_sprites(Kind.FIRE_FLOWER)


def test_contacts_beyond_four_overflow_and_are_deferred():
    scenario = MarioScenario(x=100)
    for _ in range(6):
        scenario.spawn_sprite(Kind.FIRE_FLOWER, 100)
    trajectory = scenario.step(frame_count=2)
    assert trajectory.count_sprites(Kind.FIRE_FLOWER).tolist() == [2, 0]
    assert trajectory.info["overflows"].tolist() == [2, 2]
