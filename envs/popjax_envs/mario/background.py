"""Draws the static parts of a level: the sky, the tiles, the hills and the exit gate."""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageDraw

from popjax_envs import pixel_art as px
from popjax_envs.mario.level import CELL_SIZE, COLUMN_COUNT, ROW_COUNT, Tile

WIDTH = COLUMN_COUNT * CELL_SIZE
HEIGHT = ROW_COUNT * CELL_SIZE

_GEM = "...yy... ..ywyy.. .ywyyyy. ywyyyyyo yyyyyyoo .yyyyoo. ..yyoo.. ...oo..."
_BOLT = "....ww.. ...ww... ..ww.... .wwwwww. ....ww.. ...ww... ..ww.... ..w....."
_GROUND_TILES = (Tile.GROUND, Tile.BURIED)


class LevelLayers(NamedTuple):
    """Two RGBA layers of a whole level. Piranhas are drawn between them, so that their pipes occlude them."""

    background: Image.Image
    foreground: Image.Image


def draw_sky(left: int, width: int) -> Image.Image:
    """Returns the parallax background for a camera at `left`. More distant layers scroll more slowly."""
    view = Image.new("RGB", (width, HEIGHT), px.SKY)
    for layer, parallax_divisor in zip(_get_parallax_layers(), (8, 4, 2), strict=True):
        for x in range(-(left // parallax_divisor % layer.width), width, layer.width):
            view.paste(layer, (x, 0), layer)
    view.paste(px.WATER, (0, HEIGHT - 7, width, HEIGHT))  # The water is visible only in pits.
    view.paste(px.WHITE, (0, HEIGHT - 8, width, HEIGHT - 7))
    return view


def get_level_layers(tiles: UInt8[np.ndarray, "15 320"], exit_col: int) -> LevelLayers:
    """Returns the layers for `tiles`. They are cached, so the caller must not modify them."""
    return _render_level_layers(np.asarray(tiles, np.uint8).tobytes(), int(exit_col))


@lru_cache(maxsize=2)  # The tiles change in few of a replay's frames.
def _render_level_layers(tile_bytes: bytes, exit_col: int) -> LevelLayers:
    tiles = np.frombuffer(tile_bytes, np.uint8).reshape(ROW_COUNT, COLUMN_COUNT)
    background, foreground = Image.new("RGBA", (WIDTH, HEIGHT)), Image.new("RGBA", (WIDTH, HEIGHT))
    _draw_hills(ImageDraw.Draw(background), tiles)
    floor = min(np.flatnonzero(np.isin(tiles[:, exit_col], _GROUND_TILES)), default=ROW_COUNT)
    _draw_gate(ImageDraw.Draw(background), exit_col * CELL_SIZE, int(floor) * CELL_SIZE)
    merged = np.where(tiles == Tile.BURIED, Tile.GROUND, tiles)
    padded = np.pad(merged, 1, "edge").tolist()
    for row, column in np.argwhere(tiles).tolist():
        left, tile, right = padded[row + 1][column : column + 3]
        image = _get_tile_image(tile, padded[row][column + 1] != tile, left != tile, right != tile)
        foreground.paste(image, (column * CELL_SIZE, row * CELL_SIZE))
    return LevelLayers(background, foreground)


@cache
def _get_parallax_layers() -> list[Image.Image]:
    period = 640
    clouds, far, near = layers = [Image.new("RGBA", (period, HEIGHT)) for _ in range(3)]
    canvas = ImageDraw.Draw(clouds)
    for x, y, length in ((30, 48, 54), (150, 82, 38), (236, 36, 62), (390, 66, 48), (520, 42, 58)):
        canvas.rounded_rectangle((x, y, x + length, y + 9), 4, px.WHITE)
        canvas.rounded_rectangle((x + 9, y - 7, x + length * 2 // 3, y + 6), 6, px.WHITE)
    peaks = (150, 104, 138, 122, 158, 96, 134, 116, 162, 126, 150)
    skyline = [(64 * index, y) for index, y in enumerate(peaks)]
    ImageDraw.Draw(far).polygon([*skyline, (period, HEIGHT), (0, HEIGHT)], px.FAR_RIDGE)
    angles = np.linspace(0, 2 * np.pi, period + 1)
    ridge_heights = (172 + 12 * np.sin(3 * angles) + 6 * np.sin(7 * angles + 1)).round().tolist()
    ImageDraw.Draw(near).polygon([*enumerate(ridge_heights), (period, HEIGHT), (0, HEIGHT)], px.NEAR_RIDGE)
    return layers


def _draw_hills(canvas: ImageDraw.ImageDraw, tiles: UInt8[np.ndarray, "15 320"]) -> None:
    """Draws a cliff under each platform, from the top row down so that lower cliffs are in front."""
    for row in range(ROW_COUNT):
        ends = np.flatnonzero(np.diff(tiles[row] == Tile.PLATFORM, prepend=False, append=False))
        for start, stop in ends.reshape(-1, 2).tolist():
            if not tiles[-1, start:stop].all():  # A cliff would hide the pit below.
                continue
            left, right, top = start * CELL_SIZE + 1, stop * CELL_SIZE - 2, row * CELL_SIZE + 2
            canvas.rectangle((left, top, right, HEIGHT), px.SAND, px.TAN)
            canvas.rectangle((right - 3, top, right, HEIGHT), px.TAN)
            for band, y in enumerate(range(top + 14, HEIGHT, 12)):
                for x in range(left + 5 + band % 2 * 13, right - 12, 26):
                    canvas.line((x, y, x + 6, y), px.TAN)


def _draw_gate(canvas: ImageDraw.ImageDraw, x: int, floor: int) -> None:
    top = floor - 72
    for post in (x - 22, x + 18):
        canvas.rectangle((post, top, post + 4, floor), px.WHITE, px.INK)
        canvas.ellipse((post - 1, top - 6, post + 5, top), px.GOLD, px.INK)
    canvas.rectangle((x - 18, top + 4, x + 18, top + 20), px.WHITE, px.INK)
    for row in range(3):
        for column in range(row % 2, 7, 2):
            left, upper = x - 17 + 5 * column, top + 5 + 5 * row
            canvas.rectangle((left, upper, left + 4, upper + 4), px.INK)


@cache
def _get_tile_image(tile: int, open_above: bool, open_left: bool, open_right: bool) -> Image.Image:
    """A side is open where the neighboring tile is of a different type."""
    image = Image.new("RGBA", (CELL_SIZE, CELL_SIZE))
    canvas = ImageDraw.Draw(image)
    match tile:
        case Tile.GROUND:
            _draw_soil(canvas, open_left, open_right)
            if open_above:
                _draw_grass(canvas)
        case Tile.PLATFORM:
            _draw_grass(canvas)
        case Tile.BRICK:
            _draw_block(canvas, px.CLAY, px.RUST)
            for joint in ((1, 5, 14, 5), (1, 10, 14, 10), (5, 1, 5, 5), (10, 5, 10, 10), (5, 10, 5, 14)):
                canvas.line(joint, px.RUST)
        case Tile.COIN_BLOCK:
            _draw_block(canvas, px.NAVY, px.INK)
            image.alpha_composite(px.make_image(_GEM), (4, 4))
        case Tile.POWER_UP_BLOCK:
            _draw_block(canvas, px.VIOLET, px.PLUM)
            image.alpha_composite(px.make_image(_BOLT), (4, 4))
        case Tile.COIN:
            image.alpha_composite(px.add_outline(px.make_image(_GEM)), (3, 3))
        case Tile.CANNON:
            _draw_block(canvas, px.SLATE, px.INK)
            for muzzle_x in (0, 13):
                canvas.rectangle((muzzle_x, 3, muzzle_x + 2, 12), px.INK)
            canvas.ellipse((5, 5, 10, 10), px.RED, px.INK)
        case Tile.PIPE:
            _draw_pipe(canvas, open_above, open_left, open_right)
        case Tile.STONE:
            _draw_block(canvas, px.GRAY, px.SLATE)
            canvas.line((2, 6, 2, 2, 9, 2), px.SILVER)
    return image


def _draw_soil(canvas: ImageDraw.ImageDraw, open_left: bool, open_right: bool) -> None:
    canvas.rectangle((0, 0, 15, 15), px.SOIL)
    canvas.rectangle((3, 11, 5, 12), px.DARK_SOIL)
    canvas.line((11, 4, 12, 4), px.DARK_SOIL)
    for is_open, x in ((open_left, 0), (open_right, 14)):
        if is_open:
            canvas.rectangle((x, 0, x + 1, 15), px.DARK_SOIL)


def _draw_grass(canvas: ImageDraw.ImageDraw) -> None:
    for color, depth in ((px.FOREST, 5), (px.GREEN, 3)):
        canvas.rectangle((0, 0, 15, depth), color)
        for x in (2, 10):
            canvas.rectangle((x, 0, x + 3, depth + 1), color)
    canvas.rectangle((0, 0, 15, 1), px.LIME)


def _draw_block(canvas: ImageDraw.ImageDraw, fill: px.Color, outline: px.Color) -> None:
    canvas.rounded_rectangle((0, 0, 15, 15), 2, fill, outline)


def _draw_pipe(canvas: ImageDraw.ImageDraw, open_above: bool, open_left: bool, open_right: bool) -> None:
    canvas.rectangle((0, 0, 15, 15), px.WATER)
    canvas.line((0, 15, 15, 15), px.NAVY)
    if open_left:
        canvas.rectangle((4, 0, 5, 14), px.SKY)
    if open_right:
        canvas.rectangle((11, 0, 15, 15), px.NAVY)
    if open_above:
        canvas.rectangle((-1, 0, 16, 6), px.SILVER, px.INK)
        canvas.point((4, 3, 11, 3), px.SLATE)
    for is_open, x in ((open_left, 0), (open_right, 15)):
        if is_open:
            canvas.line((x, 0, x, 15), px.INK)
