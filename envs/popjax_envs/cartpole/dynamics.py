"""The cart and pole of Barto, Sutton and Anderson (1983), with the constants of Gymnasium's CartPole-v1."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float32, Int32, PRNGKeyArray

from popjax_envs.base import BatchedEnv, Info, SpaceSpec, Transition
from popjax_envs.lane_ops import LaneOps
from popjax_envs.trigonometry import sin_cos

MAX_INITIAL_VALUE = 0.05
"""Each state variable starts uniformly distributed within this distance of 0."""


class CartPoleParams(struct.PyTreeNode):
    """The physical constants and limits, in SI units and with Gymnasium's names."""

    gravity: float = 9.8
    masscart: float = 1.0
    masspole: float = 0.1
    length: float = 0.5
    """The distance from the pivot to the pole's center of mass."""
    force_mag: float = 10.0
    tau: float = 0.02
    """The time step."""
    theta_threshold_radians: float = math.radians(12)
    x_threshold: float = 2.4
    max_steps_in_episode: int = 500


class CartPoleState(struct.PyTreeNode):
    """The cart's position and velocity, the pole's angle and angular velocity, and the step count."""

    x: Float32[Array, "*lanes"]
    x_dot: Float32[Array, "*lanes"]
    theta: Float32[Array, "*lanes"]
    theta_dot: Float32[Array, "*lanes"]
    time: Int32[Array, "*lanes"]


@dataclass(frozen=True)
class BatchedCartPole(BatchedEnv):
    """CartPole's dynamics. Action 0 pushes the cart left, and action 1 pushes it right."""

    accepts_lane_params = True

    @property
    def space_spec(self) -> SpaceSpec:
        """Four state variables as inputs, and a choice of two actions."""
        return SpaceSpec(input_size=4, output_size=2, action_kind="choice")

    def sample_episode(self, key: PRNGKeyArray, params: CartPoleParams) -> Float32[Array, "4"]:
        """Returns the initial observation."""
        return jax.random.uniform(key, (4,), jnp.float32, -MAX_INITIAL_VALUE, MAX_INITIAL_VALUE)

    def is_success(self, steps: Array, info: Info, params: CartPoleParams) -> Bool[Array, "..."]:
        """Returns whether each episode lasted until the step limit."""
        return steps >= params.max_steps_in_episode

    def init_state(self, episode: Float32[Array, "4"], params: CartPoleParams) -> CartPoleState:
        """Returns the state whose observation is `episode`."""
        return CartPoleState(episode[0], episode[1], episode[2], episode[3], time=jnp.int32(0))

    def observe(self, lane_ops: LaneOps, state: CartPoleState, params: CartPoleParams) -> Array:
        """Returns `[x, x_dot, theta, theta_dot]`."""
        return jnp.stack([state.x, state.x_dot, state.theta, state.theta_dot])

    def step(
        self, lane_ops: LaneOps, state: CartPoleState, action: Int32[Array, "*lanes"], params: CartPoleParams
    ) -> Transition:
        """Integrates one explicit Euler step. The reward is always 1."""
        sin, cos = sin_cos(lane_ops, state.theta)
        inverse_mass = 1 / (params.masscart + params.masspole)
        mass_moment = params.masspole * params.length * inverse_mass
        motor_acc = (2 * action - 1).astype(jnp.float32) * (params.force_mag * inverse_mass)
        base_acc = motor_acc + mass_moment * state.theta_dot**2 * sin
        effective_length = params.length * 4 / 3 - mass_moment * cos**2
        theta_acc = lane_ops.prevent_fusion((params.gravity * sin - cos * base_acc) / effective_length)
        state = CartPoleState(
            x=state.x + params.tau * state.x_dot,
            x_dot=state.x_dot + params.tau * (base_acc - mass_moment * theta_acc * cos),
            theta=state.theta + params.tau * state.theta_dot,
            theta_dot=state.theta_dot + params.tau * theta_acc,
            time=state.time + 1,
        )
        return Transition(state, jnp.ones_like(state.x), self.is_terminated(state, params), {})

    def is_terminated(self, state: CartPoleState, params: CartPoleParams) -> Bool[Array, "*lanes"]:
        """Returns whether `x` or `theta` exceeds its threshold, or is NaN."""
        is_on_track = jnp.abs(state.x) <= params.x_threshold
        return ~(is_on_track & (jnp.abs(state.theta) <= params.theta_threshold_radians))
