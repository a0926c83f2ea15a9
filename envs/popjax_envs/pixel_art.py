"""The palette, bitmap font and image operations that all renderers share.

The palette is small, and nothing is anti-aliased, so that the colors of a replay fit in one GIF palette.
"""

from functools import cache

import numpy as np
from PIL import Image, ImageFilter

Color = tuple[int, int, int]

INK = (43, 45, 66)
SLATE = (92, 103, 132)
GRAY = (148, 158, 178)
SILVER = (200, 208, 220)
WHITE = (255, 252, 244)
SKY = (190, 229, 240)
FAR_RIDGE = (172, 214, 230)
NEAR_RIDGE = (156, 203, 216)
WATER = (74, 144, 196)
NAVY = (52, 88, 158)
BLUE = (72, 138, 240)
CYAN = (110, 235, 225)
LIME = (172, 220, 104)
GREEN = (104, 184, 96)
FOREST = (58, 134, 94)
SAND = (226, 206, 164)
TAN = (204, 178, 138)
SOIL = (156, 112, 86)
DARK_SOIL = (126, 88, 74)
GOLD = (255, 208, 74)
ORANGE = (250, 140, 52)
RED = (228, 72, 76)
RUST = (172, 66, 60)
CLAY = (222, 130, 96)
PINK = (250, 150, 176)
VIOLET = (164, 112, 220)
PLUM = (108, 72, 160)

_COLORS_BY_LETTER = {
    "#": INK,
    "s": SLATE,
    "e": GRAY,
    "i": SILVER,
    "w": WHITE,
    "n": NAVY,
    "b": BLUE,
    "c": CYAN,
    "l": LIME,
    "g": GREEN,
    "f": FOREST,
    "a": SAND,
    "t": TAN,
    "y": GOLD,
    "o": ORANGE,
    "r": RED,
    "u": RUST,
    "k": PINK,
    "v": VIOLET,
    "p": PLUM,
}

# Glyphs are three pixels wide and five high: one octal digit for each row.
_FONT = """
    0:75557 1:26227 2:71747 3:71317 4:55711 5:74717 6:74757 7:71122 8:75757 9:75717 A:25755 B:65656 C:34443
    D:65556 E:74647 F:74644 G:34553 H:55755 I:72227 J:11152 K:55655 L:44447 M:57755 N:65555 O:25552 P:65644
    Q:25563 R:65655 S:34216 T:72222 U:55557 V:55552 W:55775 X:55255 Y:55222 Z:71247 -:00700 /:11244
"""
_GLYPHS = {" ": "00000"} | {entry[0]: entry[2:] for entry in _FONT.split()}


def make_image(rows: str) -> Image.Image:
    """Returns an RGBA image from whitespace-separated `rows` of palette letters. A dot is transparent."""
    pixels = [
        [(0, 0, 0, 0) if letter == "." else (*_COLORS_BY_LETTER[letter], 255) for letter in row]
        for row in rows.split()
    ]
    return Image.fromarray(np.array(pixels, np.uint8))


def add_outline(image: Image.Image) -> Image.Image:
    """Returns the RGBA `image` with a dark outline, which adds one pixel on every side."""
    padded = image.crop((-1, -1, image.width + 1, image.height + 1))
    dilation = ImageFilter.Kernel((3, 3), (0, 1, 0, 1, 1, 1, 0, 1, 0), scale=1)
    alpha = padded.getchannel("A").crop((-1, -1, padded.width + 1, padded.height + 1))
    result = Image.new("RGBA", padded.size)
    result.paste(INK, (-1, -1), alpha.filter(dilation))
    result.alpha_composite(padded)
    return result


def upscale_image(image: Image.Image, factor: int) -> Image.Image:
    """Returns `image` scaled by `factor`, with nearest-neighbor resampling."""
    return image.resize((image.width * factor, image.height * factor), Image.Resampling.NEAREST)


def write_label(image: Image.Image, text: str, left: int, top: int) -> None:
    """Draws `text`, which consists of capital letters, digits, spaces, `-` and `/`, on a dark background."""
    image.paste(INK, (left + 1, top, left + 4 * len(text) + 4, top + 11))
    image.paste(INK, (left, top + 1, left + 4 * len(text) + 5, top + 10))
    for index, character in enumerate(text):
        image.paste(WHITE, (left + 3 + 4 * index, top + 3), _render_glyph(character))


@cache
def _render_glyph(character: str) -> Image.Image:
    rows = np.array([int(digit) for digit in _GLYPHS[character]])
    return Image.fromarray((rows[:, None] & np.array([[4, 2, 1]])) > 0)
