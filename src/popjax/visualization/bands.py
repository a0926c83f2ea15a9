"""Learning curves of a sweep: each case's mean over its seeds, with a confidence band."""

import math

import numpy as np
import pandas as pd
from jaxtyping import Float

from popjax.evaluation.result import compute_confidence_margin
from popjax.storage.files import PathLike
from popjax.utils.names import suggest_name
from popjax.visualization.curves import BAND_STYLE, LINE_STYLES, MAX_POINTS, Chart, SavableFigure, get_colors


def plot_bands(history: pd.DataFrame, x: str, y: str, output_path: PathLike | None) -> SavableFigure:
    """Plots the column `y` of `history` against `x`, averaged over `seed` for each `case`.

    A run that stopped early contributes its last value to the rest of the curve.
    """
    chart = Chart(x, output_path)
    if y not in (columns := list(history.select_dtypes("number"))):
        raise ValueError(f"y = {y!r}: unknown name; {suggest_name(str(y), columns)}")
    if (history := history.dropna(subset=y)).empty:
        raise ValueError(f"y = {y!r}: no run has a value in this column yet")
    cases = history.groupby("case", sort=False)
    for (_, case), color in zip(cases, get_colors(len(cases)), strict=True):
        runs = case.groupby("seed")
        x_grid = np.linspace(runs[x].min().max(), case[x].max(), min(runs[x].size().max(), MAX_POINTS))
        curves = np.stack([_resample_curve(run[x], run[y], x_grid) for _, run in runs])
        mean = curves.mean(axis=0)
        if len(curves) > 1:
            margin = compute_confidence_margin(curves.std(axis=0, ddof=1), len(curves))
            chart.axes.fill_between(x_grid, mean - margin, mean + margin, color=color, **BAND_STYLE)
        marker = "o" if len(x_grid) == 1 else ""
        chart.axes.plot(x_grid, mean, color=color, marker=marker, **LINE_STYLES["median"])
    chart.figure.supxlabel("Mean over the seeds, with its 95% confidence interval", fontsize="medium")
    return chart.finalize_figure([str(name) for name, _ in cases], y.capitalize())


def _resample_curve(x: pd.Series, y: pd.Series, x_grid: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    moving_average = y.rolling(math.ceil(len(y) / MAX_POINTS), min_periods=1, center=True).mean()
    return np.interp(x_grid, x, moving_average)
