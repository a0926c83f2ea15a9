"""An archive: the descriptor space divided into cells, each of which keeps its best solution, the elite."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32, PRNGKeyArray

from popjax.types import Fitness, WeightMatrix

DEFAULT_CELL_COUNT = 1024
MAX_CELL_COUNT = 2**24
MAX_DEFAULT_GRID_DIMENSION = 6
"""With more descriptors, a grid of `DEFAULT_CELL_COUNT` cells has too few along each."""
SAMPLES_PER_CENTROID, LLOYD_ITERATION_COUNT = 32, 16
MAX_SAMPLE_SIZE = 2**21
"""The limit on samples times descriptors in the computation of centroids, unless it leaves too few."""

Descriptors = Float32[Array, "members descriptors"]
Centroids = Float32[Array, "cells descriptors"]


@dataclass(frozen=True)
class CellLayout:
    """Divides a box into a grid, or into the Voronoi cells of evenly spread centroids (Vassiliades, 2018).

    Attributes:
        bounds: The lower and the upper bound of each descriptor.
        grid_shape: The number of cells along each descriptor, or None for Voronoi cells.
    """

    bounds: tuple[tuple[float, float], ...]
    grid_shape: tuple[int, ...] | None
    cell_count: int

    @classmethod
    def from_options(
        cls, bounds: tuple[tuple[float, float], ...], grid: tuple[int, ...] | None, centroid_count: int | None
    ) -> Self:
        """Returns the layout that the options `grid` and `centroids` select, or else the default one."""
        dimension = len(bounds)
        if grid and centroid_count:
            raise ValueError(f"grid = {list(grid)} and centroids = {centroid_count} conflict; give only one")
        if centroid_count or (not grid and dimension > MAX_DEFAULT_GRID_DIMENSION):
            return cls(bounds, None, centroid_count or DEFAULT_CELL_COUNT)
        grid = grid or (round(DEFAULT_CELL_COUNT ** (1 / dimension)),)
        if len(grid) not in (1, dimension):
            raise ValueError(
                f"grid = {list(grid)} must have 1 number, or {dimension}: one for each descriptor"
            )
        grid_shape = grid * (dimension // len(grid))
        if (cell_count := math.prod(grid_shape)) > MAX_CELL_COUNT:
            remedy = "use a coarser grid, or centroids"
            raise ValueError(
                f"grid gives {cell_count:,} cells, and the limit is {MAX_CELL_COUNT:,}; {remedy}"
            )
        return cls(bounds, grid_shape, cell_count)

    def scale_descriptors(self, descriptors: Descriptors) -> Descriptors:
        """Maps `bounds` to the unit cube."""
        lower, upper = np.array(self.bounds, np.float32).T
        return (descriptors - lower) / (upper - lower)

    def make_centroids(self) -> Centroids | None:
        """Returns the centroids in the unit cube, or None for a grid."""
        return None if self.grid_shape else jnp.asarray(_compute_centroids(self.cell_count, len(self.bounds)))

    def find_cells(self, descriptors: Descriptors, centroids: Centroids | None) -> Int32[Array, " members"]:
        """Returns the cell of each row. A descriptor outside its bounds counts as on the nearer one."""
        points = jnp.clip(jnp.nan_to_num(self.scale_descriptors(descriptors)), 0, 1)
        if self.grid_shape is None:
            distances = compute_squared_distances(points, jnp.asarray(centroids))
            return distances.argmin(axis=1).astype(jnp.int32)
        indices = (points * np.array(self.grid_shape, np.float32)).astype(jnp.int32)
        return jnp.ravel_multi_index(tuple(indices.T), self.grid_shape, mode="clip").astype(jnp.int32)


def compute_squared_distances(points: Descriptors, others: Array) -> Float32[Array, "members others"]:
    """Returns the squared Euclidean distance between each row of `points` and each row of `others`."""
    return jnp.square(points[:, None] - others).sum(axis=-1)


@functools.lru_cache(maxsize=4)
def _compute_centroids(count: int, dimension: int) -> Float32[np.ndarray, "cells descriptors"]:
    """Runs Lloyd's algorithm on uniform samples. The seed is fixed, so that all runs have the same cells."""
    from scipy.spatial import KDTree  # The import is slow.

    samples_per_centroid = np.clip(MAX_SAMPLE_SIZE // (count * dimension), 2, SAMPLES_PER_CENTROID)
    samples = np.random.default_rng(0).random((samples_per_centroid * count, dimension))
    centroids = samples[:count].copy()
    for _ in range(LLOYD_ITERATION_COUNT):
        _, cells = KDTree(centroids).query(samples)
        sizes, sums = np.bincount(cells, minlength=count)[:, None], np.zeros_like(centroids)
        np.add.at(sums, cells, samples)
        np.divide(sums, sizes, out=centroids, where=sizes > 0)
    return centroids.astype(np.float32)


class ArchiveState(NamedTuple):
    """The elite of each cell.

    Attributes:
        weights: The trainable weights.
        normalization: The observation statistics that the elite was evaluated with. It may have no column.
        fitness: The training fitness, or -inf for an empty cell.
        centroids: The result of `CellLayout.make_centroids`.
    """

    weights: Float32[Array, "cells weights"]
    normalization: Float32[Array, "cells statistics"]
    fitness: Float32[Array, " cells"]
    centroids: Centroids | None

    @classmethod
    def make_empty(cls, layout: CellLayout | None, weight_count: int, normalization_size: int) -> Self:
        """Returns an archive without elites. Without a `layout`, it has a single cell."""
        count, centroids = (layout.cell_count, layout.make_centroids()) if layout else (1, None)
        weights, normalization = (
            jnp.zeros((count, size), jnp.float32) for size in (weight_count, normalization_size)
        )
        return cls(weights, normalization, jnp.full(count, -jnp.inf, jnp.float32), centroids)

    @property
    def is_filled(self) -> Bool[Array, " cells"]:
        """Whether each cell has an elite."""
        return self.fitness > -np.inf

    def insert(self, cells: Array, fitness: Fitness, members: WeightMatrix, normalization: Array) -> Self:
        """Makes each cell's best member its elite, if it is better than the present one."""
        is_better = select_best_members(cells, fitness, len(self.fitness)) & (fitness > self.fitness[cells])
        targets = jnp.where(is_better, cells, len(self.fitness))
        return self._replace(
            weights=self.weights.at[targets].set(members, mode="drop"),
            normalization=self.normalization.at[targets].set(normalization, mode="drop"),
            fitness=self.fitness.at[targets].set(fitness, mode="drop"),
        )

    def sample_cells(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Int32[Array, "..."]:
        """Samples filled cells uniformly, with replacement. An empty archive gives cell 0."""
        counts = jnp.cumsum(self.is_filled, dtype=jnp.int32)
        ranks = jax.random.randint(key, shape, 0, counts[-1], jnp.int32)
        return jnp.where(counts[-1] > 0, jnp.searchsorted(counts, ranks, side="right"), 0)


def select_best_members(cells: Array, fitness: Fitness, cell_count: int) -> Bool[Array, " members"]:
    """Returns the mask of each cell's best member: the first in a tie, and never one that failed."""
    fitness, indices = jnp.where(jnp.isfinite(fitness), fitness, -jnp.inf), jnp.arange(len(cells))
    is_best = (fitness == jax.ops.segment_max(fitness, cells, cell_count)[cells]) & (fitness > -jnp.inf)
    return indices == jax.ops.segment_min(jnp.where(is_best, indices, len(cells)), cells, cell_count)[cells]
