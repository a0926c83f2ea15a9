"""Mario as a `BatchedEnv`."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32, PRNGKeyArray

from popjax_envs.base import BatchedEnv, SpaceSpec, Transition
from popjax_envs.lane_ops import LaneOps
from popjax_envs.mario.frame import simulate_first_frame, simulate_frame
from popjax_envs.mario.level import Outcome
from popjax_envs.mario.player import Buttons
from popjax_envs.mario.rich_sensors import RICH_INPUTS, read_rich_sensors
from popjax_envs.mario.sensors import GRID_SIZES, get_input_size, read_grid_sensors
from popjax_envs.mario.state import MarioParams, MarioState, make_initial_state

INPUT_SIZES = {name: get_input_size(size) for name, size in GRID_SIZES.items()} | {"rich": len(RICH_INPUTS)}
"""The length of an observation for each value of `sensors`."""


@dataclass(frozen=True)
class BatchedMario(BatchedEnv):
    """Mario's dynamics. An episode is identified by an index into `params.levels`."""

    sensors: str = "medium"
    accepts_lane_params = has_rare_events = True
    info_names = "outcome", "overflows"
    counter_names = ("overflows",)
    default_descriptor = (
        "ground_fraction=mean:state.player.on_ground in 0..1, mean_y=mean:state.player.y in 64..240"
    )

    def __post_init__(self) -> None:
        if self.sensors not in INPUT_SIZES:
            raise ValueError(f"sensors must be one of {', '.join(INPUT_SIZES)}, not {self.sensors!r}")

    @property
    def space_spec(self) -> SpaceSpec:
        return SpaceSpec(INPUT_SIZES[self.sensors], len(Buttons._fields), "buttons")

    def sample_episode(self, key: PRNGKeyArray, params: MarioParams) -> Int32[Array, ""]:
        return jax.random.randint(key, (), 0, len(params.levels), jnp.int32)

    def get_fixed_episodes(self, params: MarioParams) -> Int32[Array, " levels"]:
        return jnp.arange(len(params.levels), dtype=jnp.int32)

    def is_success(
        self, steps: Int32[Array, "..."], info: Mapping[str, Int32[Array, "..."]], params: MarioParams
    ) -> Bool[Array, "..."]:
        return info["outcome"] == int(Outcome.WON)

    def init_state(self, episode: Int32[Array, ""], params: MarioParams) -> MarioState:
        return make_initial_state(episode, params)

    def init_first_decision_state(self, episode: Int32[Array, ""], params: MarioParams) -> MarioState:
        return simulate_first_frame(self.init_state(episode, params), params.levels)

    def is_terminated(self, state: MarioState, params: MarioParams) -> Bool[Array, "*lanes"]:
        return state.player.outcome != int(Outcome.RUNNING)

    def observe(
        self, lane_ops: LaneOps, state: MarioState, params: MarioParams
    ) -> Float32[Array, "inputs *lanes"]:
        if self.sensors == "rich":
            return read_rich_sensors(lane_ops, state)
        return read_grid_sensors(lane_ops, state, GRID_SIZES[self.sensors])

    def step(
        self, lane_ops: LaneOps, state: MarioState, action: Bool[Array, "5 *lanes"], params: MarioParams
    ) -> Transition:
        """Simulates a frame. The first reward includes the initial x, so the return is the player's x."""
        if action.shape[:1] != (len(Buttons._fields),):
            raise ValueError(
                f"action must hold five buttons {Buttons._fields}, not an array of shape {action.shape}"
            )
        buttons = Buttons(*lane_ops.prevent_fusion(action.astype(bool) & (state.time >= 0)))
        next_state = simulate_frame(lane_ops, state, buttons, params.levels)
        progress = next_state.player.x - jnp.where(state.time > 0, state.player.x, 0)
        was_running = ~self.is_terminated(state, params) & (state.time >= 0)
        reward = jnp.where(was_running, progress, 0)
        info = {"outcome": next_state.player.outcome, "overflows": next_state.sprites.overflow_count}
        return Transition(next_state, reward, self.is_terminated(next_state, params), info)
