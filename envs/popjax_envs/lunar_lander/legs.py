"""The two legs: their joint angles, the contact points of their feet, and their contact sensors."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from popjax_envs.lane_ops import LaneOps
from popjax_envs.lunar_lander.body import PIXEL_SIZE, TIME_STEP, Pose
from popjax_envs.lunar_lander.terrain import TerrainPatch, detect_contact
from popjax_envs.lunar_lander.vectors import Scalar, Vector
from popjax_envs.trigonometry import sin_cos

LEG_SIDES = 1, -1
"""The sign of each leg's x. The right leg is first, as in the observation."""
FOOT_VERTICES = Vector(18, -26) * PIXEL_SIZE, Vector(22, -26) * PIXEL_SIZE
"""The inner and the outer vertex of the right foot, in the body frame at a joint angle of 0."""
MIN_JOINT_ANGLE, MAX_JOINT_ANGLE = 0.35, 0.85
"""The joint limits in radians, at which a leg is fully extended and fully folded."""
ANGULAR_SLOP = 0.035
"""The angle by which Box2D lets a joint exceed its limit."""
NO_SEGMENT = 99.0
"""A `segment_x` outside the terrain."""


class FootContact(NamedTuple):
    """The vertex of a foot that is nearer to the terrain.

    Attributes:
        offset: Its position relative to the body's origin, along the world's axes.
        normal: The normal of the segment below it.
        separation: Its signed distance from that segment.
        segment_x: The left end of that segment.
    """

    offset: Vector
    normal: Vector
    separation: Scalar
    segment_x: Scalar


def find_contact(lane_ops: LaneOps, side: int, angle: Scalar, pose: Pose, patch: TerrainPatch) -> FootContact:
    """Returns the contact point of the foot on `side`, whose joint is at `angle`."""
    sin, cos = sin_cos(lane_ops, pose.angle + side * angle)
    inner, outer = (Vector(side * vertex.x, vertex.y).rotate(Vector(cos, sin)) for vertex in FOOT_VERTICES)
    inner_separation, outer_separation = (patch.compute_separation(pose.origin + v) for v in (inner, outer))
    is_inner = lane_ops.prevent_fusion(inner_separation - outer_separation) <= 0
    offset = lane_ops.prevent_fusion(jax.tree.map(lambda a, b: jnp.where(is_inner, a, b), inner, outer))
    point = pose.origin + offset
    normal, separation = patch.get_normal(point), patch.compute_separation(point)
    return lane_ops.prevent_fusion(FootContact(offset, normal, separation, patch.get_segment_x(point)))


class LegForces(NamedTuple):
    """The solver's result for one leg: the contact impulses on its foot, and its joint's angular velocity."""

    normal_impulse: Scalar
    friction_impulse: Scalar
    joint_velocity: Scalar


class Leg(struct.PyTreeNode):
    """The state of one leg.

    Attributes:
        joint_angle: In radians. It increases as the leg folds outward.
        foot: The contact point at the current pose.
        forces: The previous step's solution, which warm-starts the solver.
        contact_segment_x: The segment that the foot touched in the previous step, or `NO_SEGMENT`.
        contact_sensor: The observed value: 1 for contact, and otherwise 0.
        side: An element of `LEG_SIDES`.
    """

    joint_angle: Scalar
    foot: FootContact
    forces: LegForces
    contact_segment_x: Scalar
    contact_sensor: Scalar
    side: int = struct.field(pytree_node=False)

    @classmethod
    def from_joint_angle(cls, side: int, joint_angle: Scalar, pose: Pose, patch: TerrainPatch) -> "Leg":
        """Returns a leg that has no contact and whose joint is at rest."""
        zero = jnp.zeros_like(joint_angle)
        foot = find_contact(LaneOps(), side, joint_angle, pose, patch)
        forces = LegForces(zero, zero, zero)
        return cls(joint_angle, foot, forces, zero + NO_SEGMENT, contact_sensor=zero, side=side)

    def integrate(
        self, lane_ops: LaneOps, forces: LegForces, bias_velocity: Scalar, pose: Pose, patch: TerrainPatch
    ) -> "Leg":
        """Returns the leg after one time step, at whose end the lander has `pose`.

        `bias_velocity` is the joint's share of the position correction, and applies to this step only.
        """
        angle = self.joint_angle + (forces.joint_velocity + bias_velocity) * TIME_STEP
        angle = lane_ops.prevent_fusion(jnp.minimum(angle, MAX_JOINT_ANGLE + ANGULAR_SLOP))
        foot = find_contact(lane_ops, self.side, angle, pose, patch)
        has_contact = detect_contact(self.foot.separation, foot.separation)
        segment_x = jnp.where(has_contact, foot.segment_x, NO_SEGMENT)
        # In Gymnasium, leaving a segment clears the sensor, even if the foot has slid onto the next one.
        sensor_on_change = jnp.where(self.contact_segment_x == NO_SEGMENT, 1.0, 0.0)
        sensor = jnp.where(segment_x == self.contact_segment_x, self.contact_sensor, sensor_on_change)
        return Leg(angle, foot, forces, segment_x, sensor, self.side)
