"""Formats and plots a report from its JSON form."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes

JsonObject = Mapping[str, Any]
BAR_COLORS = {True: "tab:green", False: "tab:red", None: "tab:blue"}
TINY_WARNING = "These sizes are a smoke test: the measurements are not meaningful."


def _format_number(value: float) -> str:
    for magnitude, suffix in (1e9, "G"), (1e6, "M"), (1e3, "k"):
        if value >= magnitude * 0.9995:
            return f"{value / magnitude:.3g}{suffix}"
    return f"{value:.3g}"


def _format_measurement(measurement: JsonObject | None) -> str:
    if measurement is None:
        return ""
    median, low, high = map(_format_number, [measurement["median"], *measurement["spread"]])
    return f"{median} ({low}-{high})" if len(measurement["samples"]) > 1 else median


def _format_row(row: JsonObject) -> dict[str, str]:
    compile_seconds = [row[side]["compile_seconds"] for side in ("ours", "theirs") if row[side]]
    targets = [row["target"] and f"{row['target']:g}x", row["bound"] and _format_number(row["bound"])]
    return {
        "case": row["case"],
        "unit": row["unit"],
        "popjax": _format_measurement(row["ours"]),
        "against": row["peer"] or "",
        "baseline": _format_measurement(row["theirs"]),
        "compile s": " / ".join(f"{seconds:.1f}" for seconds in compile_seconds if seconds is not None),
        "ratio": "" if row["ratio"] is None else f"{_format_number(row['ratio'])}x",
        "target": ", ".join(filter(None, targets)),
        "met": {True: "yes", False: "NO", None: ""}[row["met"]],
    }


def _format_hardware(machine: JsonObject) -> str:
    processor = f"{machine['processor']} {'with' if machine['avx512'] else 'without'} AVX-512"
    return f"{machine['card']}, {processor}" if machine["card"] else processor


def format_report(report: JsonObject) -> str:
    """Returns a Markdown table of the rows, followed by their notes, the hardware and the versions."""
    table = pd.DataFrame(map(_format_row, report["rows"])).to_markdown(index=False, disable_numparse=True)
    lines = [table, "", "Median (minimum-maximum). A ratio above 1 favors popjax."]
    if report["tiny"]:
        lines.append(TINY_WARNING)
    notes = (f"{row['case']}: {row['facts']['note']}" for row in report["rows"] if "note" in row["facts"])
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    return "\n".join([*lines, *dict.fromkeys(notes), f"{_format_hardware(report['machine'])}; {versions}"])


def plot_report(report: JsonObject, path: Path) -> None:
    """Writes a panel of ratios, a panel per unit for rows without a baseline, and a panel per sweep."""
    from matplotlib.figure import Figure

    panels: dict[tuple[Callable[..., None], str], list[JsonObject]] = {}
    for row in report["rows"]:
        if "sweep" in row["facts"] and row["theirs"]:
            panels.setdefault((_draw_sweep, row["facts"]["sweep"]), []).append(row)
        else:
            title = "times better than the baseline" if row["theirs"] else row["unit"]
            panels.setdefault((_draw_bars, title), []).append(row)
    heights = [3.5 if draw is _draw_sweep else 0.9 + 0.28 * len(rows) for (draw, _), rows in panels.items()]
    figure = Figure(figsize=(11, 0.5 + sum(heights)), layout="constrained")
    figure.suptitle(_format_hardware(report["machine"]))
    subfigures = figure.subfigures(len(panels), height_ratios=heights, squeeze=False)
    for subfigure, ((draw, title), rows) in zip(subfigures.flat, panels.items(), strict=True):
        draw(subfigure.subplots(), title, rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def _draw_bars(axes: "Axes", title: str, rows: list[JsonObject]) -> None:
    for index, row in enumerate(rows):
        if row["theirs"]:
            origin, value, target = 1, row["ratio"], row["target"]
        else:
            origin, value, target = 0, row["ours"]["median"], row["bound"]
        bars = axes.barh(index, value - origin, left=origin, color=BAR_COLORS[row["met"]])
        axes.bar_label(bars, [_format_number(value)], padding=3)
        if target:
            axes.plot(target, index, "k|", markersize=14)
    labels = [f"{row['case']}, against {row['peer']}" if row["peer"] else row["case"] for row in rows]
    axes.set_yticks(range(len(rows)), labels, fontsize=8)
    axes.set(xscale="log" if rows[0]["theirs"] else "linear", xlabel=f"{title} (| marks a target)")
    axes.margins(x=0.1)
    axes.invert_yaxis()


def _draw_sweep(axes: "Axes", title: str, rows: list[JsonObject]) -> None:
    curves: dict[str, dict[int, float]] = {}
    for row in rows:
        for name, measurement in ("popjax", row["ours"]), (row["peer"], row["theirs"]):
            curves.setdefault(name, {})[row["facts"]["members"]] = measurement["median"]
    for name, points in curves.items():
        axes.loglog(*zip(*sorted(points.items()), strict=True), "o-", label=name)
    axes.set(title=title, xlabel="members", ylabel=f"active {rows[0]['unit']}")
    axes.legend()
