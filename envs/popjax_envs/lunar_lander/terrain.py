"""The terrain: a polyline of ten segments, of which the middle two are the level landing pad."""

import functools
import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float32

from popjax_envs.lane_ops import LaneOps
from popjax_envs.lunar_lander.body import HULL_VERTICES, Pose
from popjax_envs.lunar_lander.vectors import Scalar, Vector

WORLD_HALF_WIDTH, WORLD_HEIGHT = 10.0, 40 / 3
"""In meters. The center of the pad is at x = 0."""
VERTEX_COUNT, SEGMENT_WIDTH = 11, 2.0
VERTEX_X = np.linspace(-WORLD_HALF_WIDTH, WORLD_HALF_WIDTH, VERTEX_COUNT, dtype=np.float32)
PAD_VERTEX_INDICES = 4, 6
PAD_HEIGHT = WORLD_HEIGHT / 4
"""The height before smoothing, which lowers the pad by 1%."""
CONTACT_MARGIN, MIN_SEPARATION = 0.02, 0.005
"""Box2D's shapes have a skin: they are in contact within the margin, and come no closer than the minimum."""


def detect_contact(previous_separation: Scalar, separation: Scalar) -> Bool[Array, "*lanes"]:
    """Returns whether Box2D would report a contact, which is one step late unless penetration is deep."""
    # The comparisons are negated so that NaN counts as a contact, and therefore as a crash.
    return ~((previous_separation >= CONTACT_MARGIN) & (separation >= MIN_SEPARATION))


def generate_heights(samples: Float32[Array, "12"]) -> Float32[Array, "11"]:
    """Returns the height of each vertex, from uniform `samples` in [0, 1).

    Each height is averaged with its two neighbors. The last sample is the outer neighbor of both ends.
    """
    is_near_pad = abs(np.arange(VERTEX_COUNT + 1) - VERTEX_COUNT // 2) <= 2
    heights = jnp.where(is_near_pad, PAD_HEIGHT, samples * (WORLD_HEIGHT / 2))
    return 0.33 * (jnp.roll(heights, 1)[:-1] + heights[:-1] + heights[1:])


class TerrainPatch(struct.PyTreeNode):
    """The terrain within the lander's reach: the nearest vertex, and the normals of its two segments."""

    vertex: Vector
    normals: tuple[Vector, Vector]

    @classmethod
    def from_heights(cls, lane_ops: LaneOps, heights: Array, x: Scalar) -> "TerrainPatch":
        """Returns the patch around the interior vertex nearest to `x`. `heights` is `[11, *lanes]`."""

        def select_nearest(values: Any) -> Scalar:
            """A chain of selects is faster than a gather."""
            selected = values[0]
            for vertex_x, value in zip(VERTEX_X[2:-1].tolist(), values[1:], strict=True):
                selected = jnp.where(x > vertex_x - SEGMENT_WIDTH / 2, value, selected)
            return selected

        def compute_normal(rise: Scalar) -> Vector:
            return Vector(-rise, SEGMENT_WIDTH) * lax.rsqrt(rise**2 + SEGMENT_WIDTH**2)

        columns = VERTEX_X[1:-1], heights[:-2], heights[1:-1], heights[2:]
        vertex_x, left_y, vertex_y, right_y = lane_ops.prevent_fusion([*map(select_nearest, columns)])
        normals = compute_normal(vertex_y - left_y), compute_normal(right_y - vertex_y)
        return cls(Vector(vertex_x, vertex_y), lane_ops.prevent_fusion(normals))

    def get_normal(self, point: Vector) -> Vector:
        """Returns the upward unit normal of the segment below `point`."""
        left, right = self.normals
        is_left = point.x < self.vertex.x
        return Vector(jnp.where(is_left, left.x, right.x), jnp.where(is_left, left.y, right.y))

    def get_segment_x(self, point: Vector) -> Scalar:
        """Returns the x of the left end of the segment below `point`, which identifies that segment."""
        return jnp.where(point.x < self.vertex.x, self.vertex.x - SEGMENT_WIDTH, self.vertex.x)

    def compute_separation(self, point: Vector) -> Scalar:
        """Returns the signed distance of `point` from the segment below it, negative for penetration."""
        return (point - self.vertex).dot(self.get_normal(point))

    def compute_hull_separation(self, pose: Pose) -> Scalar:
        """Returns the least separation of a hull vertex from the terrain, or of `vertex` from the hull."""
        world_vertices = (pose.origin + vertex.rotate(pose.rotation) for vertex in HULL_VERTICES)
        vertex_separations = [self.compute_separation(vertex) for vertex in world_vertices]
        local_vertex = (self.vertex - pose.origin).rotate(pose.rotation.conjugate)
        edge_separations = [
            (local_vertex - start).cross((end - start) * (end - start).dot(end - start) ** -0.5)
            for start, end in itertools.pairwise((*HULL_VERTICES, HULL_VERTICES[0]))
        ]
        peak_separation = functools.reduce(jnp.maximum, edge_separations)
        return functools.reduce(jnp.minimum, vertex_separations, peak_separation)
