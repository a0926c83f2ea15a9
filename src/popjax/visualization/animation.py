"""GIF encoding, and the `Replay` object that holds a GIF with its episode's metadata."""

import base64
import html
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from popjax.storage.files import PathLike, write_atomically
from popjax.visualization.files import validate_output_path

LAST_FRAME_MS = 1500


@dataclass(frozen=True, repr=False)
class Replay:
    """An animation of one episode, which a notebook displays inline.

    Attributes:
        gif: The encoded GIF file.
        episode: The value of `level` that reproduces the episode: Mario's level seed, or else the 1-based
            index of the test episode.
        score: The episode's return, or the highest return in a population. NaN if the network's output was
            not finite.
        steps: The episode's length.
        caption: A one-line summary of the episode.
    """

    gif: bytes
    episode: int
    score: float
    steps: int
    caption: str

    def save(self, path: PathLike) -> Path:
        """Writes the GIF to `path`, which must end in `.gif`, and returns the expanded path."""
        write_atomically(path := validate_output_path(path, ".gif"), self.gif)
        return path

    def __repr__(self) -> str:
        return self.caption

    def _repr_html_(self) -> str:
        """Embeds the GIF in HTML, because not every notebook front end supports the MIME type image/gif."""
        encoded_gif, caption = base64.b64encode(self.gif).decode(), html.escape(self.caption)
        return f'<img src="data:image/gif;base64,{encoded_gif}" alt="{caption}"><p>{caption}</p>'


def quantize_pixel_art(frames: Iterator[Image.Image]) -> Iterator[Image.Image]:
    """Quantizes pixel-art `frames` to a shared palette, which grows by each frame's new colors.

    Pillow's per-frame palette search would take five times as long as the rest of a replay.
    """
    colors: dict = {}  # The keys are an ordered set of RGB triples.
    palette = Image.new("P", (1, 1))
    for frame in frames:
        colors |= dict.fromkeys(color for _, color in frame.getcolors() or ())
        palette.putpalette([channel for color in colors for channel in color])
        yield frame.quantize(palette=palette, dither=Image.Dither.NONE)


def encode_gif(frames: Iterator[Image.Image], frame_count: int, frame_ms: int) -> bytes:
    """Returns a looping GIF that shows each frame for `frame_ms`, and the last for `LAST_FRAME_MS`."""
    buffer, durations = io.BytesIO(), [frame_ms] * (frame_count - 1) + [LAST_FRAME_MS]
    next(frames).save(buffer, "GIF", save_all=True, append_images=frames, duration=durations, loop=0)
    return buffer.getvalue()
