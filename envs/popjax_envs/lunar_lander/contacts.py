"""A sequential-impulse solver for the contacts between the feet and the terrain.

A joint motor extends each leg slowly up to its limit, and saturates under a load above its maximum torque.
The motors therefore stop a gentle landing at once, while in a hard one the legs fold until the hull hits.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool

from popjax_envs.lane_ops import LaneOps
from popjax_envs.lunar_lander.body import TIME_STEP, Pose, SpatialVector
from popjax_envs.lunar_lander.legs import MAX_JOINT_ANGLE, MIN_JOINT_ANGLE, Leg, LegForces
from popjax_envs.lunar_lander.terrain import CONTACT_MARGIN, MIN_SEPARATION
from popjax_envs.lunar_lander.vectors import Scalar

MOTOR_SPEED = 0.3
"""In radians per second."""
LEG_INERTIA = 0.059
"""A leg's moment of inertia about its joint."""
MIN_LEVER_ARM = 0.02
"""A normal impulse with a shorter or negative lever arm about the joint does not fold the leg."""
REST_SEPARATION, BAUMGARTE_FACTOR = 0.015, 0.2
"""As in Box2D, one step restores `MIN_SEPARATION` in full, and this fraction of `REST_SEPARATION`."""
SOLVER_ITERATION_COUNT = 4
"""Projected Gauss-Seidel needs so few iterations because it starts from the previous step's impulses."""


class ContactAxis(NamedTuple):
    """The normal or the tangent direction of a contact.

    Attributes:
        jacobian: The impulse on the lander for a unit impulse on the foot along this axis.
        lever_arm: The foot's velocity along this axis for a unit joint velocity.
        locked_mass: The effective mass along this axis while the motor holds its target velocity.
        free_mass: The effective mass while the motor is saturated, so that the joint yields.
    """

    jacobian: SpatialVector
    lever_arm: Scalar
    locked_mass: Scalar
    free_mass: Scalar

    @classmethod
    def from_jacobian(cls, jacobian: SpatialVector, lever_arm: Scalar) -> "ContactAxis":
        """Returns the axis with its effective masses computed."""
        inverse_mass = jacobian.dot(jacobian.apply_inverse_mass())
        locked_mass, free_mass = 1 / inverse_mass, 1 / (inverse_mass + lever_arm**2 * (1 / LEG_INERTIA))
        return cls(jacobian, lever_arm, locked_mass, free_mass)

    def compute_velocity(self, body_velocity: SpatialVector, joint_velocity: Scalar) -> Scalar:
        """Returns the foot's velocity along this axis."""
        return self.jacobian.dot(body_velocity) + self.lever_arm * joint_velocity


class ContactConstraint(NamedTuple):
    """The non-penetration and friction constraints of one foot, for one step.

    Attributes:
        normal: The axis of the non-penetration constraint.
        tangent: The axis of the friction constraint.
        separation: The foot's signed distance from the terrain.
        motor_velocity: The motor's target joint velocity.
        unloaded_velocity: The joint velocity after a step at the motor's maximum torque, with no contact
            impulse. It is -inf if the leg cannot fold.
    """

    normal: ContactAxis
    tangent: ContactAxis
    separation: Scalar
    motor_velocity: Scalar
    unloaded_velocity: Scalar

    @classmethod
    def from_leg(cls, leg: Leg, pose: Pose, max_torque: float) -> "ContactConstraint":
        """Returns the constraint of `leg`, whose motor exerts at most `max_torque`."""
        offset, normal = leg.foot.offset, leg.foot.normal
        lever_arm = leg.side * offset.cross(normal)
        can_fold = (leg.joint_angle < MAX_JOINT_ANGLE) & (lever_arm > MIN_LEVER_ARM)
        jacobian = pose.to_spatial_impulse(normal, offset)
        normal_axis = ContactAxis.from_jacobian(jacobian, jnp.maximum(lever_arm, MIN_LEVER_ARM))
        jacobian = pose.to_spatial_impulse(normal.perpendicular, offset)
        tangent_axis = ContactAxis.from_jacobian(jacobian, leg.side * offset.dot(normal))
        motor_velocity = jnp.where(leg.joint_angle > MIN_JOINT_ANGLE, -MOTOR_SPEED, 0)
        unloaded_velocity = leg.forces.joint_velocity - max_torque * (TIME_STEP / LEG_INERTIA)
        unloaded_velocity = jnp.where(can_fold, unloaded_velocity, -jnp.inf)
        return cls(normal_axis, tangent_axis, leg.foot.separation, motor_velocity, unloaded_velocity)

    @property
    def is_active(self) -> Bool[Array, "*lanes"]:
        """Whether the foot is in contact with the terrain."""
        return self.separation < CONTACT_MARGIN

    def _compute_saturated_velocity(self, normal_impulse: Scalar, friction_impulse: Scalar) -> Scalar:
        """Returns the joint velocity under these impulses and the motor's maximum torque."""
        angular_impulse = normal_impulse * self.normal.lever_arm + friction_impulse * self.tangent.lever_arm
        return self.unloaded_velocity + angular_impulse * (1 / LEG_INERTIA)

    def warm_start(self, previous: LegForces) -> LegForces:
        """Returns the solver's initial estimate, which keeps the `previous` impulses of an active contact."""
        normal_impulse = jnp.where(self.is_active, previous.normal_impulse, 0)
        friction_impulse = jnp.where(self.is_active, previous.friction_impulse, 0)
        joint_velocity = jnp.maximum(self.unloaded_velocity, self.motor_velocity)
        return LegForces(normal_impulse, friction_impulse, joint_velocity)

    def solve_velocity(
        self, lane_ops: LaneOps, velocity: SpatialVector, forces: LegForces, friction: float
    ) -> tuple[SpatialVector, LegForces]:
        """Returns the body's velocity and this leg's forces after one update, with the other leg's fixed."""
        normal, tangent = self.normal, self.tangent
        # The foot stops with the motor either holding or saturated, whichever takes the smaller impulse.
        locked_excess = normal.compute_velocity(velocity, self.motor_velocity) * normal.locked_mass
        joint_velocity = self._compute_saturated_velocity(forces.normal_impulse, forces.friction_impulse)
        free_excess = normal.compute_velocity(velocity, joint_velocity) * normal.free_mass
        excess = jnp.maximum(locked_excess, free_excess)
        normal_impulse = jnp.where(self.is_active, jnp.maximum(forces.normal_impulse - excess, 0), 0)
        normal_impulse = lane_ops.prevent_fusion(normal_impulse)
        velocity = velocity.apply_impulse(normal.jacobian * (normal_impulse - forces.normal_impulse))

        joint_velocity = self._compute_saturated_velocity(normal_impulse, forces.friction_impulse)
        joint_velocity = lane_ops.prevent_fusion(jnp.maximum(joint_velocity, self.motor_velocity))
        mass = jnp.where(joint_velocity > self.motor_velocity, tangent.free_mass, tangent.locked_mass)
        static_impulse = forces.friction_impulse - tangent.compute_velocity(velocity, joint_velocity) * mass
        friction_impulse = jnp.clip(static_impulse, -friction * normal_impulse, friction * normal_impulse)
        friction_impulse = lane_ops.prevent_fusion(friction_impulse)
        velocity = velocity.apply_impulse(tangent.jacobian * (friction_impulse - forces.friction_impulse))
        return lane_ops.prevent_fusion(velocity), LegForces(normal_impulse, friction_impulse, joint_velocity)

    def solve_position(self) -> tuple[SpatialVector, Scalar]:
        """Returns the bias velocities of the body and the joint, which resolve a penetration in this step."""
        penetration = MIN_SEPARATION - self.separation
        relaxation = BAUMGARTE_FACTOR * jnp.maximum(REST_SEPARATION - self.separation, 0)
        speed = jnp.maximum(penetration, relaxation) * (1 / TIME_STEP)
        can_fold = self.unloaded_velocity > -jnp.inf
        impulse = speed * jnp.where(can_fold, self.normal.free_mass, self.normal.locked_mass)
        joint_velocity = jnp.where(can_fold, impulse * self.normal.lever_arm * (1 / LEG_INERTIA), 0)
        return (self.normal.jacobian * impulse).apply_inverse_mass(), joint_velocity


class SolverState(NamedTuple):
    """The body's velocity and each leg's forces."""

    velocity: SpatialVector
    leg_forces: list[LegForces]


def solve_contacts(
    lane_ops: LaneOps, constraints: list[ContactConstraint], initial: SolverState, friction: float
) -> SolverState:
    """Solves the velocity constraints of both feet.

    Args:
        lane_ops: Lets a back end skip the iterations while no foot is in contact.
        constraints: The constraint of each leg.
        initial: The unconstrained velocity, and the previous step's forces.
        friction: The coefficient of Coulomb friction.
    """
    velocity = initial.velocity
    leg_forces = list(map(ContactConstraint.warm_start, constraints, initial.leg_forces))
    for constraint, forces in zip(constraints, leg_forces, strict=True):
        impulse = constraint.normal.jacobian * forces.normal_impulse
        velocity = velocity.apply_impulse(impulse + constraint.tangent.jacobian * forces.friction_impulse)

    def run_iteration(state: SolverState) -> SolverState:
        velocity, forces = state.velocity, list(state.leg_forces)
        for index, constraint in enumerate(constraints):
            velocity, forces[index] = constraint.solve_velocity(lane_ops, velocity, forces[index], friction)
        return SolverState(velocity, forces)

    has_contact = constraints[0].is_active | constraints[1].is_active
    state = lane_ops.prevent_fusion(SolverState(velocity, leg_forces))
    return lane_ops.repeat_while(lambda _: has_contact, run_iteration, state, SOLVER_ITERATION_COUNT)
