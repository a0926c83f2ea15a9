"""The dynamics, with the observations, actions, rewards and termination of Gymnasium's LunarLander-v3."""

from dataclasses import dataclass
from enum import IntEnum

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float32, Int32, PRNGKeyArray, UInt32

from popjax_envs.base import BatchedEnv, Info, SpaceSpec, Transition
from popjax_envs.lane_ops import LaneOps
from popjax_envs.lunar_lander import body, engines, terrain
from popjax_envs.lunar_lander.body import COM_OFFSET, PIXEL_SIZE, TIME_STEP, Pose, SpatialVector
from popjax_envs.lunar_lander.contacts import ContactConstraint, SolverState, solve_contacts
from popjax_envs.lunar_lander.legs import LEG_SIDES, Leg
from popjax_envs.lunar_lander.terrain import WORLD_HALF_WIDTH, WORLD_HEIGHT, TerrainPatch
from popjax_envs.lunar_lander.vectors import Scalar, Vector

TERMINAL_REWARD = 100.0
"""Replaces the reward of the last step: positive for a landing, and negative for any other termination."""

SLEEP_LINEAR_SPEED, SLEEP_ANGULAR_SPEED, SLEEP_STEP_COUNT = 0.01, 0.0349, 25
"""Box2D puts bodies to sleep once all have been below these speeds for half a second. That is a landing."""
LEG_COM_DISTANCE = 0.9
"""The distance from the joint to a leg's center of mass, in meters."""

INITIAL_JOINT_ANGLE, INITIAL_Y_OFFSET, INITIAL_SPIN_RATIO = 0.492, 0.006, -0.112
"""Measured after Gymnasium's first step, which moves the legs within their joint limits. The spin ratio is
the angular velocity per unit of horizontal velocity."""


class Outcome(IntEnum):
    """The value of `info["outcome"]`. `STRAYED` means that the lander left the world horizontally."""

    FLYING = 0
    LANDED = 1
    CRASHED = 2
    STRAYED = 3


class LunarLanderParams(struct.PyTreeNode):
    """The physical constants and the step limit.

    Attributes:
        gravity: The vertical acceleration, in m/s².
        main_engine_power: In Gymnasium's units.
        side_engine_power: In Gymnasium's units.
        dispersion: The scale of the thrust noise.
        initial_push: The maximum random force along each axis in the step before the first action, in N.
        leg_torque: The maximum torque of a joint motor, in N m.
        friction: The coefficient of friction between a foot and the terrain.
        max_steps_in_episode: The step at which an episode is truncated.
    """

    gravity: float = -10.0
    main_engine_power: float = 13.0
    side_engine_power: float = 0.6
    dispersion: float = 1.0
    initial_push: float = 1000.0
    leg_torque: float = 40.0
    friction: float = 0.02**0.5
    max_steps_in_episode: int = 1000


class LunarLanderState(struct.PyTreeNode):
    """The state of an episode.

    Attributes:
        pose: The body's position and orientation.
        velocity: The body's linear and angular velocity.
        legs: The right and the left leg.
        heights: The y of each terrain vertex.
        hull_separation: The hull's signed distance from the terrain.
        seed: The seed of the thrust noise.
        rest_step_count: The number of consecutive steps below the sleep speeds.
        outcome: A value of `Outcome`.
        time: The number of steps taken.
    """

    pose: Pose
    velocity: SpatialVector
    legs: tuple[Leg, ...]
    heights: Float32[Array, "11 *lanes"]
    hull_separation: Scalar
    seed: UInt32[Array, "*lanes"]
    rest_step_count: Int32[Array, "*lanes"]
    outcome: Int32[Array, "*lanes"]
    time: Int32[Array, "*lanes"]


def to_uniform_samples(words: UInt32[Array, " n"]) -> Float32[Array, " n"]:
    """Converts random 32-bit words to uniform samples in [0, 1)."""
    return (words >> 8).astype(jnp.float32) * 2.0**-24


def _compute_observation(state: LunarLanderState) -> list[Scalar]:
    """Gymnasium reports the position of the body's origin, but the velocity of the hull's center of mass."""
    pose, linear, angular = state.pose, state.velocity.linear, state.velocity.angular
    hull_velocity = linear + pose.y_axis.perpendicular * (angular * (body.HULL_COM_OFFSET - COM_OFFSET))
    return [
        pose.origin.x * (1 / WORLD_HALF_WIDTH),
        (pose.origin.y - (terrain.PAD_HEIGHT + 18 * PIXEL_SIZE)) * (2 / WORLD_HEIGHT),
        hull_velocity.x * (WORLD_HALF_WIDTH * TIME_STEP),
        hull_velocity.y * (WORLD_HEIGHT / 2 * TIME_STEP),
        pose.angle,
        angular * (20 * TIME_STEP),
        *(leg.contact_sensor for leg in state.legs),
    ]


def _compute_shaping_potential(state: LunarLanderState) -> Scalar:
    x, y, x_velocity, y_velocity, angle, _, right_contact, left_contact = _compute_observation(state)
    contact_bonus = 10 * (right_contact + left_contact)
    distance, speed = jnp.sqrt(x**2 + y**2), jnp.sqrt(x_velocity**2 + y_velocity**2)
    return contact_bonus - 100 * (distance + speed + abs(angle))


def _is_at_rest(solution: SolverState) -> Bool[Array, "*lanes"]:
    linear, angular = solution.velocity.linear, solution.velocity.angular
    is_at_rest = (linear.dot(linear) <= SLEEP_LINEAR_SPEED**2) & (abs(angular) <= SLEEP_ANGULAR_SPEED)
    for side, forces in zip(LEG_SIDES, solution.leg_forces, strict=True):
        is_at_rest &= abs(angular + side * forces.joint_velocity) * LEG_COM_DISTANCE <= SLEEP_LINEAR_SPEED
    return is_at_rest


@dataclass(frozen=True)
class BatchedLunarLander(BatchedEnv):
    """LunarLander's dynamics: one rigid body with two motorized legs, above random terrain."""

    accepts_lane_params = True
    info_names = ("outcome",)
    default_descriptor = "final_x=final:observation[0] in -1..1, min_y_velocity=min:observation[3] in -1.6..0"

    @property
    def space_spec(self) -> SpaceSpec:
        """Eight inputs, and a choice of four actions."""
        return SpaceSpec(input_size=8, output_size=4, action_kind="choice")

    def sample_episode(self, key: PRNGKeyArray, params: LunarLanderParams) -> UInt32[Array, "15"]:
        """Returns random words: 12 for the terrain, 2 for the initial force, and 1 for the thrust noise."""
        return jax.random.bits(key, (15,), jnp.uint32)

    def is_success(self, steps: Array, info: Info, params: LunarLanderParams) -> Bool[Array, "..."]:
        """Returns whether each episode ended in a landing."""
        return info["outcome"] == Outcome.LANDED

    def init_state(self, episode: UInt32[Array, "15"], params: LunarLanderParams) -> LunarLanderState:
        """Returns the state after the idle step with which Gymnasium's reset ends."""
        samples = to_uniform_samples(episode)
        force = Vector(2 * samples[12] - 1, 2 * samples[13] - 1) * params.initial_push
        linear_velocity = (force * (1 / body.MASS) + Vector(0, params.gravity)) * TIME_STEP
        velocity = SpatialVector(linear_velocity, INITIAL_SPIN_RATIO * linear_velocity.x)
        position = Vector(0, WORLD_HEIGHT + COM_OFFSET + INITIAL_Y_OFFSET) + linear_velocity * TIME_STEP
        angle, joint_angle = velocity.angular * TIME_STEP, jnp.float32(INITIAL_JOINT_ANGLE)
        heights, seed = terrain.generate_heights(samples[:12]), episode[14]
        pose, zero = Pose.from_angle(LaneOps(), position, angle), jnp.zeros_like(angle, jnp.int32)
        patch = TerrainPatch.from_heights(LaneOps(), heights, position.x)
        legs = tuple(Leg.from_joint_angle(side, joint_angle, pose, patch) for side in LEG_SIDES)
        separation = patch.compute_hull_separation(pose)
        return LunarLanderState(
            pose, velocity, legs, heights, separation, seed, rest_step_count=zero, outcome=zero, time=zero
        )

    def observe(self, lane_ops: LaneOps, state: LunarLanderState, params: LunarLanderParams) -> Array:
        """Returns the position, velocity, angle, angular velocity and leg contacts, in Gymnasium's units."""
        return jnp.stack(_compute_observation(state))

    def step(
        self, lane_ops: LaneOps, state: LunarLanderState, action: engines.Action, params: LunarLanderParams
    ) -> Transition:
        """Integrates one semi-implicit Euler step. An action outside 0 to 3 is a crash."""
        pose, legs = state.pose, state.legs
        noise = lane_ops.prevent_fusion(
            engines.sample_thrust_noise(state.seed, state.time) * params.dispersion
        )
        powers = params.main_engine_power, params.side_engine_power
        velocity = state.velocity.apply_impulse(engines.compute_thrust(pose, action, noise, *powers))
        velocity += SpatialVector(Vector(0, params.gravity * TIME_STEP), jnp.float32(0))
        constraints = [ContactConstraint.from_leg(leg, pose, params.leg_torque) for leg in legs]
        constraints = lane_ops.prevent_fusion(constraints)
        unconstrained = SolverState(velocity, [leg.forces for leg in legs])
        solution = solve_contacts(lane_ops, constraints, unconstrained, params.friction)

        body_biases, joint_biases = zip(*map(ContactConstraint.solve_position, constraints), strict=True)
        pose = pose.integrate(lane_ops, sum(body_biases, solution.velocity))
        patch = TerrainPatch.from_heights(lane_ops, state.heights, pose.position.x)
        legs = tuple(
            leg.integrate(lane_ops, forces, bias, pose, patch)
            for leg, forces, bias in zip(legs, solution.leg_forces, joint_biases, strict=True)
        )
        rest_step_count = jnp.where(_is_at_rest(solution), state.rest_step_count + 1, 0)

        outcome = jnp.where(rest_step_count >= SLEEP_STEP_COUNT, Outcome.LANDED, Outcome.FLYING)
        outcome = jnp.where(abs(pose.origin.x) >= WORLD_HALF_WIDTH, Outcome.STRAYED, outcome)
        separation = lane_ops.prevent_fusion(patch.compute_hull_separation(pose))
        is_hull_clear = ~terrain.detect_contact(state.hull_separation, separation)
        is_intact = is_hull_clear & (action >= engines.IDLE) & (action <= engines.RIGHT)
        outcome = lane_ops.prevent_fusion(jnp.where(is_intact, outcome, Outcome.CRASHED).astype(jnp.int32))

        updates = {"legs": legs, "rest_step_count": rest_step_count, "time": state.time + 1}
        next_state = state.replace(pose=pose, velocity=solution.velocity, hull_separation=separation)
        next_state = next_state.replace(outcome=outcome, **lane_ops.prevent_fusion(updates))
        terminated = self.is_terminated(next_state, params)
        terminal_reward = jnp.where(outcome == Outcome.LANDED, TERMINAL_REWARD, -TERMINAL_REWARD)
        shaping_reward = _compute_shaping_potential(next_state) - _compute_shaping_potential(state)
        reward = jnp.where(terminated, terminal_reward, shaping_reward - engines.get_fuel_cost(action))
        return Transition(next_state, reward, terminated, {"outcome": outcome})

    def is_terminated(self, state: LunarLanderState, params: LunarLanderParams) -> Bool[Array, "*lanes"]:
        """Returns whether the lander has landed, crashed or left the world."""
        return state.outcome != Outcome.FLYING
