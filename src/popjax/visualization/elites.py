"""Selects elites of an archive, and arranges their episodes side by side."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import numpy as np
from PIL import Image, ImageDraw
from pydantic import BaseModel, Field

from popjax.envs.rendering import RenderedEpisode
from popjax.storage.archive_file import Archive
from popjax.utils.model_validation import validate_model
from popjax.utils.setting_types import Int, IntegerList

MAX_TILE_COUNT = 16
MAX_WIDTH, MIN_TILE_WIDTH = 960, 230
"""In pixels. A tile is wide enough for its label."""
LINE_HEIGHT, GAP = 12, 2
SHOWN_FITNESS_QUANTILE = 0.75
"""`elites` selects among the cells above this quantile of the fitness."""


class _Selection(BaseModel):
    cell: Annotated[tuple[Int, ...], IntegerList, Field(min_length=1, max_length=MAX_TILE_COUNT)] | None
    elites: Annotated[Int, Field(ge=1, le=MAX_TILE_COUNT)] | None


def select_cells(archive: Archive, cell: Any, elite_count: int | None) -> list[int]:
    """Returns the cells that the arguments `cell` and `elites` of `replay` select.

    For `elites`, the first is the best cell. Each further one is the good cell that is farthest from those.
    """
    selection = validate_model(_Selection, {"cell": cell, "elites": elite_count})
    if selection.cell and selection.elites:
        raise ValueError("give one of cell and elites, not both")
    if selection.cell:
        return list(selection.cell)
    if not (count := min(selection.elites or 0, len(archive.cells))):
        raise ValueError("elites needs a filled cell, and the archive is empty")
    good_count = max(count, round((1 - SHOWN_FITNESS_QUANTILE) * len(archive.cells)))
    good_rows = np.argsort(-archive.fitness, kind="stable")[:good_count]
    points, selected = archive.scaled_descriptors[good_rows], [0]
    while len(selected) < count:
        distances = np.linalg.norm(points[:, None] - points[selected], axis=-1).min(axis=1)
        distances[selected] = -1
        selected.append(int(distances.argmax()))
    return archive.cells[good_rows[selected]].tolist()


def format_label(archive: Archive, cell: int) -> str:
    """Returns a line with the cell and its mean score, and one for each of the first two descriptors."""
    row = archive.find_row(cell)
    descriptors = list(zip(archive.descriptor_names, archive.descriptors[row], strict=True))[:2]
    lines = [f"{name} {value:.3g}" for name, value in descriptors]
    return "\n".join([f"cell {cell}, mean score {archive.fitness[row]:.4g}", *lines])


def tile_episodes(
    episodes: Sequence[RenderedEpisode], labels: Sequence[str]
) -> tuple[Iterator[Image.Image], int, int]:
    """Returns images of all `episodes` at the same simulated time, their number, and their interval."""
    interval_ms = max(episode.interval_ms for episode in episodes)
    duration_ms = max((episode.image_count - 1) * episode.interval_ms for episode in episodes)
    times = range(0, duration_ms + interval_ms, interval_ms)
    column_count = len(episodes) if len(episodes) <= 3 else math.ceil(math.sqrt(len(episodes)))
    max_width = MAX_WIDTH // column_count - GAP
    streams = [_iterate_tiles(*pair, times, max_width) for pair in zip(episodes, labels, strict=True)]

    def join_tiles(*tiles: Image.Image) -> Image.Image:
        width, height = (size + GAP for size in tiles[0].size)
        row_count = math.ceil(len(tiles) / column_count)
        image = Image.new("RGB", (column_count * width - GAP, row_count * height - GAP), "white")
        for index, tile in enumerate(tiles):
            image.paste(tile, (index % column_count * width, index // column_count * height))
        return image

    return map(join_tiles, *streams), len(times), interval_ms


def _iterate_tiles(
    episode: RenderedEpisode, label: str, times: range, max_width: int
) -> Iterator[Image.Image]:
    """Yields the labeled image at each of `times`. The last image stays once the episode has ended."""
    next_index = 0
    for time in times:
        index = min(time // episode.interval_ms, episode.image_count - 1)
        if index >= next_index:
            image = next(itertools.islice(episode.images, index - next_index, None))
            tile, next_index = _make_tile(image, label, max_width), index + 1
        yield tile


def _make_tile(image: Image.Image, label: str, max_width: int) -> Image.Image:
    image = image.convert("RGB").reduce(math.ceil(image.width / max_width))
    lines = label.splitlines()
    label_height = LINE_HEIGHT * len(lines) + 2 * GAP
    tile = Image.new("RGB", (max(image.width, MIN_TILE_WIDTH), image.height + label_height), "white")
    tile.paste(image, (0, label_height))
    for index, line in enumerate(lines):
        ImageDraw.Draw(tile).text((GAP, GAP + index * LINE_HEIGHT), line, "black")
    return tile
