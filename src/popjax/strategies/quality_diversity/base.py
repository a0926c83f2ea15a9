"""The base class of the strategies that select by behavior as well as by fitness."""

from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32, PRNGKeyArray, PyTree

from popjax.strategies.base import Strategy, static_field, validate_options
from popjax.strategies.quality_diversity.archive import ArchiveState, CellLayout, Descriptors
from popjax.types import Fitness, IntScalar, Population, Weights

FILLED_CELLS_KEY = "filled_cells"
ARCHIVE_COPY_COUNT = 3

Bounds = tuple[tuple[float, float] | None, ...]
"""The range of each element of a descriptor, or None for an element without one."""


class QualityDiversityState(NamedTuple):
    """The state of a `QualityDiversityStrategy`.

    Attributes:
        archive: The elites. If the descriptor has no bounds, it keeps only the best member so far.
        search: The state of the subclass's own search.
        descriptors: The descriptors of the generation that `tell` receives next.
        normalization: The observation statistics that this generation was evaluated with.
    """

    archive: ArchiveState
    search: PyTree
    descriptors: Descriptors
    normalization: Float32[Array, " statistics"]


class QualityDiversityStrategy(Strategy):
    """A strategy whose `tell` also needs each member's descriptor, in `state.descriptors`.

    `bind_descriptor` must be called first. `popjax.QualityDiversity` does both. A subclass implements
    `init_search`, `ask` and `update_search`.

    Attributes:
        descriptor: The summaries that describe a behavior. The default is the environment's.
        grid: The number of cells along each descriptor, or one number for all. The default gives about 1,024.
        centroids: The number of cells of a centroidal Voronoi archive, which replaces the grid.
        min_fitness: The fitness that adds nothing to the QD score.
        archive_episodes: The number of test episodes for each elite of a run's reported archive.
        layout: The cells, or None if the descriptor has no bounds.
        searches_archive: Whether new members derive from the elites, so that an archive is required.
    """

    descriptor: Any = static_field(None)
    grid: tuple[int, ...] | int | None = static_field(None)
    centroids: int | None = static_field(None)
    min_fitness: float | None = None
    archive_episodes: int | None = static_field(None)
    layout: CellLayout | None = static_field(None, is_derived=True)
    descriptor_size: int = static_field(0, is_derived=True)
    normalization_size: int = static_field(0, is_derived=True)

    searches_archive: ClassVar[bool] = True

    def bind_descriptor(self, bounds: Bounds, normalization_size: int = 0) -> Self:
        """Returns a copy for descriptors within `bounds`.

        Args:
            bounds: An item for each element of the descriptor.
            normalization_size: The number of observation statistics to store with each elite.

        Raises:
            ValueError: If an archive is needed and a bound is missing, or if the cells are invalid.
        """
        validate_options(self)
        grid = None if self.grid is None else tuple(np.ravel(self.grid).tolist())
        pairs, layout = tuple(filter(None, bounds)), None
        if len(pairs) == len(bounds):
            layout = CellLayout.from_options(pairs, grid, self.centroids)
        elif self.searches_archive or pairs or grid or self.centroids:
            remedy = "write 'x=final:state.x in LOW..HIGH', or popjax.Summary(function, bounds=(LOW, HIGH))"
            raise ValueError(f"an archive needs bounds for each element of descriptor; {remedy}")
        return self.replace(layout=layout, descriptor_size=len(bounds), normalization_size=normalization_size)

    def check(self, weights: int) -> None:
        """Also requires that `bind_descriptor` has been called."""
        super().check(weights)
        if not self.descriptor_size:
            raise ValueError(
                f"{type(self).__name__} needs each member's descriptor; use popjax.QualityDiversity in place "
                "of Trainer, or give popjax.train the strategy's name and the descriptor as a keyword"
            )

    def bytes_needed(self, weight_count: int) -> int:
        """Adds the archive and its copies, and the distances to the centroids."""
        layout, archive_size = self.layout, 0
        if layout:
            archive_size = (
                ARCHIVE_COPY_COUNT * layout.cell_count * (weight_count + self.normalization_size + 4)
            )
            archive_size += 0 if layout.grid_shape else self.population * layout.cell_count
        return 4 * archive_size + super().bytes_needed(weight_count)

    def init(self, key: PRNGKeyArray, mean: Weights) -> QualityDiversityState:
        """Returns an empty archive, and a search that starts at `mean`."""
        archive = ArchiveState.make_empty(self.layout, len(mean), self.normalization_size)
        search = self.init_search(key, jnp.asarray(mean, jnp.float32))
        descriptors = jnp.zeros((self.population, self.descriptor_size), jnp.float32)
        return QualityDiversityState(
            archive, search, descriptors, jnp.zeros(self.normalization_size, jnp.float32)
        )

    def init_search(self, key: PRNGKeyArray, mean: Weights) -> PyTree:
        """Returns the initial `QualityDiversityState.search`."""
        raise NotImplementedError

    def tell(
        self, key: Array, members: Population, fitness: Fitness, state: QualityDiversityState
    ) -> QualityDiversityState:
        """Inserts the members and updates the search. A member whose descriptor is not finite has failed."""
        is_valid = jnp.isfinite(fitness) & jnp.isfinite(state.descriptors).all(axis=1)
        fitness = jnp.where(is_valid, fitness, jnp.nan).astype(jnp.float32)
        cells = jnp.zeros(self.population, jnp.int32)
        if self.layout:
            cells = self.layout.find_cells(state.descriptors, state.archive.centroids)
        weights = jax.vmap(self.member, (None, 0))(members, jnp.arange(self.population, dtype=jnp.int32))
        state = state._replace(archive=state.archive.insert(cells, fitness, weights, state.normalization))
        return state._replace(search=self.update_search(key, members, fitness, cells, state))

    def update_search(
        self,
        key: PRNGKeyArray,
        members: Population,
        fitness: Fitness,
        cells: Int32[Array, " members"],
        state: QualityDiversityState,
    ) -> PyTree:
        """Returns the next `state.search`, by default unchanged. `state.archive` already has the members."""
        return state.search

    def facts(self, state: QualityDiversityState) -> dict[str, IntScalar]:
        """Returns the number of cells that have an elite."""
        return {FILLED_CELLS_KEY: state.archive.is_filled.sum(dtype=jnp.int32)} if self.layout else {}


def get_best_elite(archive: ArchiveState, default: Weights) -> Weights:
    """Returns the trainable weights with the highest fitness, or `default` if the archive is empty."""
    return jnp.where(archive.is_filled.any(), archive.weights[archive.fitness.argmax()], default)
