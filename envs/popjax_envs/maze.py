"""A maze whose reward leads into a dead end."""

from typing import Any

import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces
from jaxtyping import Array, Bool, Float32, PRNGKeyArray

START, GOAL = (0.5, 0.52), (0.5, 0.9)
WALLS = (0.2, 0.8, 0.55, 0.62), (0.2, 0.27, 0.25, 0.62), (0.73, 0.8, 0.25, 0.62)
"""The left, right, bottom and top edge of each wall. They form a cup that opens away from `GOAL`."""


@struct.dataclass
class MazeState(environment.EnvState):
    """The agent's position in the unit square."""

    x: Float32[Array, ""]
    y: Float32[Array, ""]


@struct.dataclass
class MazeParams(environment.EnvParams):
    """The distance per step along each axis, the radius of the goal, and the step limit."""

    max_steps_in_episode: int = 80
    speed: float = 0.03
    goal_radius: float = 0.08


def _is_free(x: Array, y: Array) -> Bool[Array, ""]:
    is_free = (x >= 0) & (x <= 1) & (y >= 0) & (y <= 1)
    for left, right, bottom, top in WALLS:
        is_free &= (x < left) | (x > right) | (y < bottom) | (y > top)
    return is_free


def _compute_distance(state: MazeState) -> Float32[Array, ""]:
    return jnp.sqrt(jnp.square(state.x - GOAL[0]) + jnp.square(state.y - GOAL[1]))


class DeceptiveMaze(environment.Environment):
    """A point that observes its position and chooses its velocity. Every episode is the same.

    The reward is the progress toward the goal in a straight line, plus 1 on arrival, which ends the episode.
    A return above 1 therefore means that the goal was reached. The dead end gives at most 0.03.
    """

    @property
    def default_params(self) -> MazeParams:
        return MazeParams()

    def reset_env(self, key: PRNGKeyArray, params: MazeParams) -> tuple[Array, MazeState]:
        state = MazeState(time=0, x=jnp.float32(START[0]), y=jnp.float32(START[1]))
        return self.get_obs(state), state

    def step_env(self, key: PRNGKeyArray, state: MazeState, action: Array, params: MazeParams) -> tuple:
        """Moves along each axis in turn, so that the agent slides along a wall."""
        velocity = params.speed * jnp.clip(action, -1, 1)
        x = jnp.where(_is_free(state.x + velocity[0], state.y), state.x + velocity[0], state.x)
        y = jnp.where(_is_free(x, state.y + velocity[1]), state.y + velocity[1], state.y)
        next_state = MazeState(time=state.time + 1, x=x, y=y)
        has_arrived = _compute_distance(next_state) < params.goal_radius
        reward = _compute_distance(state) - _compute_distance(next_state) + has_arrived
        return self.get_obs(next_state), next_state, reward, has_arrived, {}

    def get_obs(self, state: MazeState, params: Any = None, key: Any = None) -> Float32[Array, "2"]:
        """Returns the position, scaled to [-1, 1]."""
        return 2 * jnp.stack([state.x, state.y]) - 1

    def action_space(self, params: MazeParams | None = None) -> spaces.Box:
        return spaces.Box(-1, 1, (2,), jnp.float32)

    def observation_space(self, params: MazeParams | None = None) -> spaces.Box:
        return spaces.Box(-1, 1, (2,), jnp.float32)


def draw_maze(axes: Any) -> None:
    """Draws the walls, the start and the default goal on Matplotlib axes."""
    from matplotlib.patches import Circle, Rectangle

    for left, right, bottom, top in WALLS:
        axes.add_patch(Rectangle((left, bottom), right - left, top - bottom, color="0.3"))
    axes.add_patch(Circle(GOAL, MazeParams().goal_radius, color="tab:green", alpha=0.4))
    axes.plot(*START, "ko")
    axes.set(xlim=(0, 1), ylim=(0, 1), aspect="equal")
