"""Draws the one-player games from their observations, because Pgx itself only writes SVG."""

from collections.abc import Iterator

import numpy as np
from pgx.minatar.utils import get_cmap
from PIL import Image, ImageDraw, ImageFont

from popjax.envs.rendering import LibraryRenderer
from popjax.types import EnvParams, EnvState, LibraryEnv

TILE_SIZE, TILE_MARGIN, FONT_SIZE = 96, 4, 28
MINATAR_CELL_SIZE = 36


class Play2048Renderer(LibraryRenderer):
    """Draws each tile with its number, in a hue that follows its exponent."""

    step_ms = 100

    def draw_states(
        self, env: LibraryEnv, states: Iterator[EnvState], params: EnvParams
    ) -> Iterator[np.ndarray]:
        font = ImageFont.load_default(FONT_SIZE)
        for state in states:
            exponents = state.observation.argmax(axis=-1)
            image = Image.new("RGB", (TILE_SIZE * len(exponents),) * 2, "dimgray")
            canvas = ImageDraw.Draw(image)
            for (row, column), exponent in np.ndenumerate(exponents):
                corner = TILE_SIZE * np.array([column, row])
                box = *(corner + TILE_MARGIN), *(corner + TILE_SIZE - TILE_MARGIN)
                canvas.rectangle(box, f"hsl({30 * exponent % 360}, 70%, 75%)" if exponent else "darkgray")
                if exponent:
                    canvas.text(tuple(corner + TILE_SIZE // 2), str(2**exponent), "black", font, "mm")
            yield np.asarray(image)


class MinAtarRenderer(LibraryRenderer):
    """Draws each cell in Pgx's color for its last active channel."""

    step_ms = 100
    is_pixel_art = True

    def draw_states(
        self, env: LibraryEnv, states: Iterator[EnvState], params: EnvParams
    ) -> Iterator[np.ndarray]:
        for state in states:
            channel_count = state.observation.shape[-1]
            palette = (255 * np.array([(0, 0, 0), *get_cmap(channel_count)])).astype(np.uint8)
            indices = (state.observation.astype(bool) * np.arange(1, channel_count + 1)).max(axis=-1)
            yield palette[indices].repeat(MINATAR_CELL_SIZE, axis=0).repeat(MINATAR_CELL_SIZE, axis=1)
