"""The lander as one rigid body, in SI units and with Gymnasium's shape and masses.

The origin of the body frame is the joint about which both legs rotate. Observations report its position.
"""

from flax import struct

from popjax_envs.lane_ops import LaneOps
from popjax_envs.lunar_lander.vectors import Scalar, Vector
from popjax_envs.trigonometry import sin_cos

TIME_STEP = 1 / 50
PIXEL_SIZE = 1 / 30
"""Meters per pixel, the unit in which Gymnasium defines the shapes."""

_HULL_PIXELS = (-17, -10), (17, -10), (17, 0), (14, 17), (-14, 17), (-17, 0)
HULL_VERTICES = tuple(Vector(x, y) * PIXEL_SIZE for x, y in _HULL_PIXELS)
"""The hull's polygon in the body frame, in counterclockwise order."""

MASS, INERTIA = 4.9589, 0.9122
"""The mass and the moment of inertia of the hull and both extended legs."""
COM_OFFSET, HULL_COM_OFFSET = 0.0888, 0.1013
"""The height above the origin of the center of mass: that of the whole lander, and that of the hull alone."""


class SpatialVector(struct.PyTreeNode):
    """A spatial vector about the center of mass: a linear and an angular velocity, or the two impulses."""

    linear: Vector
    angular: Scalar

    def __add__(self, other: "SpatialVector") -> "SpatialVector":
        return SpatialVector(self.linear + other.linear, self.angular + other.angular)

    def __mul__(self, factor: Scalar) -> "SpatialVector":
        return SpatialVector(self.linear * factor, self.angular * factor)

    def dot(self, other: "SpatialVector") -> Scalar:
        """Returns the dot product of the three components."""
        return self.linear.dot(other.linear) + self.angular * other.angular

    def apply_inverse_mass(self) -> "SpatialVector":
        """Returns the change in the lander's velocity that this impulse causes."""
        return SpatialVector(self.linear * (1 / MASS), self.angular * (1 / INERTIA))

    def apply_impulse(self, impulse: "SpatialVector") -> "SpatialVector":
        """Returns this velocity after `impulse` has acted on the lander."""
        return self + impulse.apply_inverse_mass()


class Pose(struct.PyTreeNode):
    """The lander's position and orientation in the world frame.

    Attributes:
        position: The center of mass.
        angle: In radians, counterclockwise from upright.
        rotation: The cosine and sine of `angle`.
    """

    position: Vector
    angle: Scalar
    rotation: Vector

    @classmethod
    def from_angle(cls, lane_ops: LaneOps, position: Vector, angle: Scalar) -> "Pose":
        """Returns the pose with `rotation` computed from `angle`."""
        sin, cos = sin_cos(lane_ops, angle)
        return cls(position, angle, Vector(cos, sin))

    @property
    def y_axis(self) -> Vector:
        """The unit vector from the origin toward the top of the lander."""
        return self.rotation.perpendicular

    @property
    def origin(self) -> Vector:
        """The position of the body frame's origin."""
        return self.position - self.y_axis * COM_OFFSET

    def to_spatial_impulse(self, impulse: Vector, offset: Vector) -> SpatialVector:
        """Returns the linear `impulse`, applied at `offset` from the origin, together with its moment."""
        return SpatialVector(impulse, (offset - self.y_axis * COM_OFFSET).cross(impulse))

    def integrate(self, lane_ops: LaneOps, velocity: SpatialVector) -> "Pose":
        """Returns the pose after one time step at `velocity`."""
        position = self.position + velocity.linear * TIME_STEP
        angle = self.angle + velocity.angular * TIME_STEP
        return Pose.from_angle(lane_ops, *lane_ops.prevent_fusion((position, angle)))
