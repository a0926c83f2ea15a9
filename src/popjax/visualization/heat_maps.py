"""The heat map of an archive."""

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes

from popjax.storage.archive_file import Archive

VORONOI_PIXEL_COUNT = 256
PROJECTED_CELL_COUNT = 32
"""The resolution at which Voronoi cells of other than two dimensions are shown."""


def draw_heat_map(axes: Axes, archive: Archive) -> None:
    """Colors each cell by its fitness. With more than two descriptors, shows the best over the others."""
    (x_name, *other_names), (x_bounds, *other_bounds) = archive.descriptor_names, archive.bounds.tolist()
    y_bounds = other_bounds[0] if other_bounds else (0, 1)
    # The scale ends at `min_fitness`, or else a few very low scores would take up most of it.
    is_clipped = (archive.fitness < archive.min_fitness).any() and archive.qd_score > 0
    image = axes.imshow(
        rasterize_archive(archive).T,
        origin="lower",
        extent=(*x_bounds, *y_bounds),
        aspect="auto",
        interpolation="nearest",
        vmin=archive.min_fitness if is_clipped else None,
    )
    label = f"Mean score on {archive.episode_count:,} test episodes"
    label += ",\nthe best over the other descriptors" if len(other_names) > 1 else ""
    axes.figure.colorbar(image, ax=axes, label=label, extend="min" if is_clipped else "neither")
    axes.set(xlabel=x_name, facecolor="0.95")
    if other_names:
        axes.set_ylabel(other_names[0])
    else:
        axes.set_yticks([])
    axes.locator_params(axis="x", nbins=5)
    statistics = archive.format_statistics()
    axes.set_title(statistics[0].upper() + statistics[1:], loc="left", fontsize="medium")


def rasterize_archive(archive: Archive) -> Float[np.ndarray, "x y"]:
    """Returns the highest fitness at each pixel of the first two descriptors, or NaN for no elite."""
    if archive.grid_shape:
        shape, indices = archive.grid_shape[:2], np.unravel_index(archive.cells, archive.grid_shape)[:2]
    elif len(archive.bounds) == 2:
        return _rasterize_voronoi_cells(archive)
    else:
        points = archive.scaled_descriptors[:, :2].T
        shape = [PROJECTED_CELL_COUNT] * len(points)
        indices = tuple(np.minimum(points * PROJECTED_CELL_COUNT, PROJECTED_CELL_COUNT - 1).astype(int))
    pixels = np.full(shape, np.nan)
    np.fmax.at(pixels, indices, archive.fitness)
    return pixels.reshape(shape[0], -1)


def _rasterize_voronoi_cells(archive: Archive) -> Float[np.ndarray, "x y"]:
    from scipy.spatial import KDTree  # The import is slow.

    fitness = np.full(archive.cell_count, np.nan)
    fitness[archive.cells] = archive.fitness
    centers = (np.indices((VORONOI_PIXEL_COUNT, VORONOI_PIXEL_COUNT)) + 0.5) / VORONOI_PIXEL_COUNT
    return fitness[KDTree(archive.centroids).query(np.moveaxis(centers, 0, -1))[1]]
