"""The rich sensors, observed in static scenarios so that no test compiles a step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from popjax.backends.cpu_kernel.lane_ops import SkippingLaneOps
from popjax_envs import Mario
from popjax_envs.mario import Kind, Tile
from popjax_envs.mario.forecast import HORIZON_FRAMES, MAX_SPEED, PLANS, URGENCY_FRAMES
from popjax_envs.mario.player import FIRE, HORIZONTAL_DRAG, LARGE, SMALL
from popjax_envs.mario.rich_sensors import RICH_INPUTS, read_rich_sensors
from popjax_envs.mario.scene import get_sensor_grids
from tests.popjax_envs.mario_scenario import FLOOR_Y, MarioScenario, make_pit, make_wall

PLAYER_X = 168
"""The center of column 10."""
RUNNING_XA = MAX_SPEED * HORIZONTAL_DRAG
"""The player's `xa` between two frames at maximum speed, after drag."""


class StaticScenario(MarioScenario):
    """A scenario whose `step` simulates nothing, which avoids compiling a step."""

    def __init__(self, *patches, mode=FIRE, **player):
        super().__init__(*patches, mode=mode, x=PLAYER_X)
        self.set_player(**player)

    def step(self, buttons="", frame_count=1):
        self.state = self.state.replace(time=np.int32(0))

    def set_sprite(self, slot, **columns):
        table = {name: values.copy() for name, values in self.state.sprites.table.items()}
        for name, value in columns.items():
            table[name][slot] = value
        self.set_sprites(table=table)

    def set_sprites(self, **fields):
        self.state = self.state.replace(sprites=self.state.sprites.replace(**fields))

    def get_inputs(self):
        return dict(zip(RICH_INPUTS, self.observe("rich"), strict=True))

    def find_plans_with(self, event):
        inputs = self.get_inputs()
        return {plan for plan in PLANS if inputs[f"{plan}_{event}"]}


def approx_urgency(frame):
    return pytest.approx(1 - (frame - 1) / URGENCY_FRAMES)


def test_observation_space_contains_negative_inputs():
    space = Mario(seeds=[1], sensors="rich").observation_space()
    assert space.shape == (len(RICH_INPUTS),)
    assert space.contains(StaticScenario(xa=-RUNNING_XA).observe("rich"))


def test_last_inputs_match_grid_sensors():
    assert StaticScenario(may_jump=False).observe("rich")[-3:].tolist() == [1, 0, 1]
    assert StaticScenario(on_ground=False).observe("rich")[-3:].tolist() == [0, 1, 1]


def test_flat_level_has_no_events():
    nonzero_inputs = {name for name, value in StaticScenario().get_inputs().items() if value}
    assert nonzero_inputs == {"run_advance", "leap_advance", "on_ground", "may_jump", "constant"}


@pytest.mark.parametrize(
    ("player", "name", "value"),
    [
        ({"xa": -MAX_SPEED / 2}, "xa", -0.5),
        ({"ya": 10, "on_ground": False}, "ya", 0.5),
        ({"ya": 10}, "ya", 0),
        ({"jump_timer": 4}, "ascent", 0.5),
        ({"sliding": True}, "sliding", 1),
        ({"can_shoot": True}, "can_shoot", 1),
        ({"can_shoot": True, "mode": LARGE}, "can_shoot", 0),
    ],
)
def test_player_state_inputs(player, name, value):
    assert StaticScenario(**player).get_inputs()[name] == pytest.approx(value)


def test_advance_is_fraction_of_max_speed():
    inputs = StaticScenario(xa=RUNNING_XA).get_inputs()
    assert inputs["run_advance"] == inputs["leap_advance"] == pytest.approx(1, abs=0.01)
    assert 0.1 < inputs["stop_advance"] == inputs["hop_advance"] < 0.2


def test_wall_urgency_matches_collision_frame():
    scenario = StaticScenario(make_wall(15), xa=RUNNING_XA)
    assert scenario.find_plans_with("wall") == {"run", "leap"}
    assert scenario.get_inputs()["run_wall"] == approx_urgency(np.ceil((15 * 16 - 4 - PLAYER_X) / MAX_SPEED))
    assert scenario.get_inputs()["run_advance"] == pytest.approx(67 / (MAX_SPEED * HORIZON_FRAMES), abs=0.01)


def test_leap_clears_pipe():
    assert StaticScenario((Tile.PIPE, [15, 16], [11, 12]), xa=RUNNING_XA).find_plans_with("wall") == {"run"}


@pytest.mark.parametrize(("mode", "blocked"), [(SMALL, False), (LARGE, True)])
def test_only_small_player_fits_under_low_ceiling(mode, blocked):
    assert ("run" in StaticScenario((Tile.STONE, 14, 11), mode=mode).find_plans_with("wall")) == blocked


def test_platform_causes_no_wall_or_pit_event():
    scenario = StaticScenario(
        make_pit(range(12, 30)), (Tile.PLATFORM, range(12, 30), [11, 13]), xa=RUNNING_XA
    )
    assert scenario.find_plans_with("wall") == scenario.find_plans_with("pit") == set()


@pytest.mark.parametrize(
    ("columns", "expected"),
    [([11, 12, 13], {"run", "stop", "hop"}), ([14, 15, 16], {"run"}), ([24, 25], set())],
)
def test_pit_event_depends_on_plan(columns, expected):
    assert StaticScenario(make_pit(columns), xa=RUNNING_XA).find_plans_with("pit") == expected


def test_early_leap_lands_in_pit():
    assert "leap" in StaticScenario(make_pit([20, 21, 22]), xa=RUNNING_XA).find_plans_with("pit")


def test_ceiling_shortens_leap():
    scenario = StaticScenario(make_pit([14, 15, 16]), (Tile.STONE, range(9, 14), 10), xa=RUNNING_XA)
    assert "leap" in scenario.find_plans_with("pit")


@pytest.mark.parametrize(("jump_timer", "expected"), [(6, False), (0, True)])
def test_airborne_leap_only_extends_ascent(jump_timer, expected):
    scenario = StaticScenario(make_pit(range(10, 17)), jump_timer=jump_timer)
    scenario.place_in_air(PLAYER_X, FLOOR_Y - 20, xa=RUNNING_XA, ya=-3)
    assert ("leap" in scenario.find_plans_with("pit")) == expected


def test_hurt_urgency_includes_enemy_velocity():
    scenario = StaticScenario(xa=RUNNING_XA)
    scenario.spawn_sprite(Kind.GOOMBA, PLAYER_X + 100)
    assert scenario.find_plans_with("hurt") == {"run"}
    assert scenario.get_inputs()["run_hurt"] == approx_urgency(np.ceil((100 - 14) / (MAX_SPEED + 1.75)))


@pytest.mark.parametrize(("kind", "hurts"), [(Kind.GOOMBA, False), (Kind.SPIKY, True)])
def test_stomp_hurts_only_on_spiked_enemy(kind, hurts):
    scenario = StaticScenario()
    scenario.place_in_air(PLAYER_X, FLOOR_Y - 30, ya=8)
    scenario.spawn_sprite(kind, PLAYER_X + 4)
    assert ("stop" in scenario.find_plans_with("hurt")) == hurts
    assert (scenario.get_inputs()["enemy_spiky"] > 0) == hurts


@pytest.mark.parametrize(("frame_count", "hurts"), [(2, True), (30, False)])
def test_invulnerability_suppresses_hurt_event(frame_count, hurts):
    scenario = StaticScenario(invulnerable_timer=frame_count)
    scenario.spawn_sprite(Kind.GOOMBA, PLAYER_X + 40)
    assert ("run" in scenario.find_plans_with("hurt")) == hurts


@pytest.mark.parametrize(("height", "hurts"), [(0, True), (48, False)])
def test_bullet_is_predicted_at_constant_height(height, hurts):
    scenario = StaticScenario()
    scenario.spawn_sprite(Kind.BULLET, PLAYER_X + 60, FLOOR_Y - height)
    assert ("stop" in scenario.find_plans_with("hurt")) == hurts


@pytest.mark.parametrize("winged", [False, True])
def test_winged_enemy_is_predicted_to_jump_over_player(winged):
    scenario = StaticScenario()
    scenario.spawn_sprite(Kind.GOOMBA, PLAYER_X + 30, winged=winged)
    assert ("stop" in scenario.find_plans_with("hurt")) != winged


@pytest.mark.parametrize(("timer", "hurts"), [(0, False), (38, True)])
def test_piranha_is_predicted_to_jump_after_wait(timer, hurts):
    scenario = StaticScenario()
    scenario.set_sprite(scenario.spawn_sprite(Kind.PIRANHA, PLAYER_X + 40, FLOOR_Y + 25), timer=timer)
    assert ("run" in scenario.find_plans_with("hurt")) == hurts


@pytest.mark.parametrize(
    ("kind", "heading", "is_detected"),
    [(Kind.SHELL, -1, True), (Kind.SHELL, 0, False), (Kind.MUSHROOM, -1, False), (Kind.FIREBALL, 1, False)],
)
def test_harmless_sprites_are_ignored(kind, heading, is_detected):
    scenario = StaticScenario()
    scenario.spawn_sprite(kind, PLAYER_X + 40, heading=heading)
    assert bool(scenario.find_plans_with("hurt")) == bool(scenario.get_inputs()["enemy_ahead"]) == is_detected


def test_dead_sprite_is_ignored():
    scenario = StaticScenario()
    scenario.set_sprites(squashed=np.uint32(1 << scenario.spawn_sprite(Kind.GOOMBA, PLAYER_X + 40)))
    np.testing.assert_array_equal(scenario.observe("rich"), StaticScenario().observe("rich"))


@pytest.mark.parametrize(
    ("dx", "dy", "ahead", "above"), [(64, 0, 0.5, 0), (-32, 0, -0.75, 0), (0, -64, 0, 0.5), (140, 0, 0, 0)]
)
def test_enemy_inputs_locate_nearest_enemy(dx, dy, ahead, above):
    scenario = StaticScenario()
    scenario.spawn_sprite(Kind.GOOMBA, PLAYER_X + 150)
    scenario.spawn_sprite(Kind.GOOMBA, PLAYER_X + dx, FLOOR_Y + dy)
    inputs = scenario.get_inputs()
    assert (inputs["enemy_ahead"], inputs["enemy_above"]) == pytest.approx((ahead, above))


def test_forecast_includes_third_nearest_enemy():
    scenario = StaticScenario()
    scenario.spawn_sprite(Kind.BULLET, PLAYER_X + 16, FLOOR_Y - 48)
    scenario.spawn_sprite(Kind.BULLET, PLAYER_X + 32, FLOOR_Y - 48)
    scenario.spawn_sprite(Kind.GOOMBA, PLAYER_X + 90)
    assert "run" in scenario.find_plans_with("hurt")


def test_rich_observation_has_no_sensor_grids():
    assert get_sensor_grids(StaticScenario().observe("rich")) is None


def make_random_scenario(seed):
    rng = np.random.default_rng(seed)
    scenario = StaticScenario(make_pit(rng.integers(11, 20) + np.arange(3)), make_wall(rng.integers(12, 30)))
    scenario.place_in_air(PLAYER_X, FLOOR_Y - rng.uniform(0, 60), *rng.uniform(-9, 9, 2))
    for kind in rng.integers(Kind.GOOMBA, len(Kind), seed % 7):
        x, y = PLAYER_X + rng.uniform(-40, 120), FLOOR_Y - rng.uniform(0, 50)
        scenario.spawn_sprite(kind, x, y, winged=kind <= Kind.SPIKY and rng.random() < 0.3)
    return scenario


def test_skipping_lane_ops_give_same_inputs():
    scenarios = [make_random_scenario(seed) for seed in range(32)]
    batched_state = jax.tree.map(
        lambda *lanes: np.stack(lanes, -1), *(scenario.state for scenario in scenarios)
    )
    read_batched = jax.jit(lambda active_mask, state: read_rich_sensors(SkippingLaneOps(active_mask), state))
    actual = read_batched(~jnp.zeros(len(scenarios), jnp.uint32), batched_state)
    np.testing.assert_allclose(actual.T, [scenario.observe("rich") for scenario in scenarios], atol=1e-6)
    assert np.abs(actual).max() <= 1
