"""The rich observation: forecasts, the nearest enemy and the player's state."""

import jax.numpy as jnp
from jaxtyping import Array, Float32

from popjax_envs.lane_ops import LaneOps
from popjax_envs.mario.fixed_point import from_fixed_point
from popjax_envs.mario.forecast import ASCENT_FRAMES, MAX_SPEED, PLANS, Forecast, compute_forecast
from popjax_envs.mario.level import CELL_SIZE
from popjax_envs.mario.player import FIRE, Player
from popjax_envs.mario.state import MarioState
from popjax_envs.mario.threats import Threats, find_nearest_threats

MAX_FALL_SPEED = 20
ENEMY_SENSOR_RANGE = 8 * CELL_SIZE
"""The distance in pixels at which the enemy inputs reach 0."""

RICH_INPUTS = (
    *(f"{plan}_{event}" for event in Forecast._fields for plan in PLANS),
    *("enemy_ahead", "enemy_above", "enemy_spiky"),
    *("xa", "ya", "ascent", "sliding", "can_shoot"),
    *("on_ground", "may_jump", "constant"),
)
"""The names of the inputs, in order."""

NamedInputs = dict[str, Array]


def read_rich_sensors(lane_ops: LaneOps, state: MarioState) -> Float32[Array, "inputs *lanes"]:
    """Returns the observation, in the order of `RICH_INPUTS`."""
    threats = find_nearest_threats(lane_ops, state)
    inputs = _get_forecast_inputs(compute_forecast(lane_ops, state, threats))
    inputs |= _get_enemy_inputs(state.player, threats) | _get_player_inputs(state.player)
    return jnp.stack(lane_ops.prevent_fusion([inputs[name].astype(jnp.float32) for name in RICH_INPUTS]))


def _get_forecast_inputs(forecast: Forecast) -> NamedInputs:
    events = forecast._asdict()
    return {f"{plan}_{event}": events[event][index] for event in events for index, plan in enumerate(PLANS)}


def _get_enemy_inputs(player: Player, threats: Threats) -> NamedInputs:
    dx = from_fixed_point(threats.initial.x[0]) - player.x
    dy = from_fixed_point(threats.initial.y[0]) - player.y
    proximity = jnp.maximum(1 - jnp.maximum(jnp.abs(dx), jnp.abs(dy)) / ENEMY_SENSOR_RANGE, 0)
    return {
        "enemy_ahead": proximity * jnp.clip(dx / CELL_SIZE, -1, 1),
        "enemy_above": proximity * jnp.clip(-dy / (2 * CELL_SIZE), -1, 1),
        "enemy_spiky": jnp.where(threats.is_spiked[0], proximity, 0),
    }


def _get_player_inputs(player: Player) -> NamedInputs:
    return {
        "xa": player.xa / MAX_SPEED,
        "ya": jnp.where(player.on_ground, 0, player.ya / MAX_FALL_SPEED),
        "ascent": player.jump_timer / ASCENT_FRAMES,
        "sliding": player.sliding,
        "can_shoot": player.can_shoot & (player.mode == FIRE),
        "on_ground": player.on_ground,
        "may_jump": player.may_jump,
        "constant": jnp.ones_like(player.x),
    }
