"""Two-dimensional vectors. Each component is a separate array, so that operations vectorize over lanes."""

from typing import Any, TypeAlias

from flax import struct
from jaxtyping import Array, Float32

Scalar: TypeAlias = Float32[Array, "*lanes"]
"""One float for each lane."""
Component: TypeAlias = Any
"""A `Scalar`, or a Python float in a constant vector."""


class Vector(struct.PyTreeNode):
    """A vector in the plane, whose x axis points right and whose y axis points up."""

    x: Component
    y: Component

    def __add__(self, other: "Vector") -> "Vector":
        return Vector(self.x + other.x, self.y + other.y)

    def __sub__(self, other: "Vector") -> "Vector":
        return Vector(self.x - other.x, self.y - other.y)

    def __mul__(self, factor: Component) -> "Vector":
        return Vector(self.x * factor, self.y * factor)

    def dot(self, other: "Vector") -> Component:
        """Returns the dot product."""
        return self.x * other.x + self.y * other.y

    def cross(self, other: "Vector") -> Component:
        """Returns the z component of the cross product."""
        return self.x * other.y - self.y * other.x

    def rotate(self, rotation: "Vector") -> "Vector":
        """Returns this vector rotated counterclockwise by the angle whose cosine and sine are `rotation`."""
        return Vector(rotation.x * self.x - rotation.y * self.y, rotation.y * self.x + rotation.x * self.y)

    @property
    def perpendicular(self) -> "Vector":
        """This vector rotated counterclockwise by 90 degrees."""
        return Vector(-self.y, self.x)

    @property
    def conjugate(self) -> "Vector":
        """The complex conjugate, which for a rotation is its inverse."""
        return Vector(self.x, -self.y)
