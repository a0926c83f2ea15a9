"""Learning curves, drawn on figures that are independent of pyplot's global state."""

import io
import math
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator
from matplotlib.typing import ColorType

from popjax.storage import archive_file, metrics
from popjax.storage.files import PathLike, write_atomically
from popjax.storage.run_directory import METRICS_FILE
from popjax.utils.names import suggest_name
from popjax.visualization.files import RunLike, validate_output_path
from popjax.visualization.heat_maps import draw_heat_map

X_LABELS = {"generation": "Generation", "frames": "Frames played", "seconds": "Seconds, compilation included"}
FIGURE_SUFFIXES = ".png", ".svg", ".pdf"
MAX_POINTS = 200
"""A longer curve is averaged over adjacent generations, which are scored on different episodes."""
LINE_STYLES: dict[str, dict[str, Any]] = {
    "best": {"linewidth": 0.9, "alpha": 0.65},
    "median": {"linewidth": 2},
    "worst": {"linewidth": 0.9, "alpha": 0.65, "linestyle": ":"},
    "validation": {"linewidth": 0, "marker": "o", "markersize": 5, "markerfacecolor": "white", "zorder": 3},
}
BAND_STYLE: dict[str, Any] = {"alpha": 0.15, "linewidth": 0}
RUN_LEGEND_STYLE: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
MAX_LEGEND_ROWS = 15


class SavableFigure(Figure):
    """A Matplotlib figure that a notebook displays with any Matplotlib back end."""

    def save(self, path: PathLike) -> Path:
        """Writes the figure to a `.png`, `.svg` or `.pdf` file, and returns the expanded path."""
        path = validate_output_path(path, *FIGURE_SUFFIXES)
        write_atomically(path, self._encode_image(path.suffix[1:].lower()))
        return path

    def _repr_png_(self) -> bytes:
        return self._encode_image("png")

    def _encode_image(self, image_format: str) -> bytes:
        self.savefig(buffer := io.BytesIO(), format=image_format)
        return buffer.getvalue()


class Chart:
    """Builds a figure of named curves. It validates `x` and `output_path` before any data is read."""

    def __init__(self, x: str, output_path: PathLike | None) -> None:
        if x not in X_LABELS:
            raise ValueError(f"x = {x!r}: unknown name; {suggest_name(str(x), X_LABELS)}")
        self._x = x
        self._path = None if output_path is None else validate_output_path(output_path, *FIGURE_SUFFIXES)
        self.figure = SavableFigure(figsize=(8, 4.2), dpi=110, layout="constrained")
        self.axes = self.figure.add_subplot(axisbelow=True, xlabel=X_LABELS[x])

    def add_side_panel(self) -> Axes:
        """Widens the figure, and returns new axes to the right of the curves."""
        self.figure.set_figwidth(12.5)
        grid = self.figure.add_gridspec(1, 2, width_ratios=(3, 2))
        self.axes.set_subplotspec(grid[0])
        return self.figure.add_subplot(grid[1])

    def finalize_figure(self, curve_names: list[str], y_label: str) -> SavableFigure:
        """Formats the axes, labels the curves, and saves the figure if there is an output path."""
        x_max = self.axes.dataLim.x1
        self.axes.set(ylabel=y_label, xlim=(0, 1.02 * x_max if x_max > 0 else 1))
        self.axes.xaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10], integer=self._x != "seconds"))
        if self._x == "frames":
            self.axes.xaxis.set_major_formatter(EngFormatter())
        self.axes.spines[["top", "right"]].set_visible(False)
        self.axes.grid(axis="y", color="0.9")
        _label_curves(self.axes, curve_names)
        if self._path:
            self.figure.save(self._path)
        return self.figure


def get_colors(color_count: int) -> list[ColorType]:
    """Returns distinct colors, from a continuous colormap if the categorical one has too few."""
    if color_count <= 10:
        return [matplotlib.colormaps["tab10"](index) for index in range(color_count)]
    return list(matplotlib.colormaps["turbo"](np.linspace(0.05, 0.95, color_count)))


def plot(*runs: RunLike | PathLike, x: str = "generation", out: PathLike | None = None) -> SavableFigure:
    """Plots each generation's best, median and worst score and standard deviation, and the validation scores.

    A single run that has an archive also gets its heat map, with the coverage and the QD score.

    Args:
        *runs: `Run` objects or run directories. A run need not be finished.
        x: The x axis: `"generation"`, `"frames"` or `"seconds"`.
        out: The path of a `.png`, `.svg` or `.pdf` file to save the figure to.

    Returns:
        A Matplotlib figure with a `save` method.

    Raises:
        ValueError: If `runs` is empty, a run has no metrics, or `x` or the suffix of `out` is invalid.
        OSError: If a path is not a run directory, or `out` cannot be written.
    """
    if not runs:
        raise ValueError("plot requires at least one run, got none")
    chart, colors = Chart(x, out), get_colors(len(runs))
    paths, histories = zip(*map(_read_history, runs), strict=True)
    for history, color in zip(histories, colors, strict=True):
        _draw_run(chart.axes, history, x, color)
    if len(runs) == 1 and (archive := _find_archive(runs[0])):
        draw_heat_map(chart.add_side_panel(), archive)
    _draw_style_legend(chart.figure, colors[0] if len(runs) == 1 else "0.35")
    names = [path.resolve().name for path in paths]
    return chart.finalize_figure(names if len(set(names)) == len(names) else list(map(str, paths)), "Score")


def _find_archive(run: RunLike | PathLike) -> archive_file.Archive | None:
    if isinstance(run, RunLike):
        return run.elites
    has_archive = (Path(run).expanduser() / archive_file.ARCHIVE_FILE).is_file()
    return archive_file.read_archive(run) if has_archive else None


def _read_history(run: RunLike | PathLike) -> tuple[Path, pd.DataFrame]:
    """Returns the path that labels `run`, and its plotted metrics. A missing column is filled with NaN."""
    if isinstance(run, RunLike):
        path, history = run.folder, metrics.to_dataframe(run.rows)
    else:
        path = Path(run).expanduser()
        if not (path.is_file() or (path / METRICS_FILE).is_file()):
            raise FileNotFoundError(f"{path} is not a run directory: it contains no {METRICS_FILE}")
        history = metrics.read_history(path)
    if history.empty:
        raise ValueError(f"{path} has not finished a generation yet")
    history = history.select_dtypes("number").reindex(columns=[*X_LABELS, *LINE_STYLES, "mean", "std"])
    return path.parent if path.name == METRICS_FILE else path, history


def _draw_run(axes: Axes, history: pd.DataFrame, x: str, color: ColorType) -> None:
    binned = history.groupby(np.arange(len(history)) // math.ceil(len(history) / MAX_POINTS)).mean()
    lower_bound = (binned["mean"] - binned["std"]).clip(lower=binned["worst"])
    upper_bound = (binned["mean"] + binned["std"]).clip(upper=binned["best"])
    axes.fill_between(binned[x], lower_bound, upper_bound, color=color, **BAND_STYLE)
    for column, style in LINE_STYLES.items():
        points = history.dropna(subset=column) if column == "validation" else binned
        # A line with a single point is invisible without a marker.
        marker_style = {"marker": "o", "markersize": 3 * style["linewidth"]} if len(points) == 1 else {}
        axes.plot(points[x], points[column], color=color, label=column, **marker_style | style)


def _draw_style_legend(figure: Figure, color: ColorType) -> None:
    *lines, markers = (Line2D([], [], color=color, label=key, **style) for key, style in LINE_STYLES.items())
    handles = [*lines, Patch(color=color, label="mean ± standard deviation", **BAND_STYLE), markers]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)


def _label_curves(axes: Axes, names: list[str]) -> None:
    if len(names) == 1:
        axes.set_title(names[0], loc="left", parse_math=False)
        return
    # The labels are placeholders at first, because `legend` drops those that start with an underscore.
    style, column_count = LINE_STYLES["median"], math.ceil(len(names) / MAX_LEGEND_ROWS)
    lines = [Line2D([], [], color=color, label="run", **style) for color in get_colors(len(names))]
    legend = axes.legend(handles=lines, ncols=column_count, **RUN_LEGEND_STYLE)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)
