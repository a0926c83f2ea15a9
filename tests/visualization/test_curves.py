"""Learning curves, from `Run` objects and from finished or unfinished run directories."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import popjax
from popjax.visualization.curves import MAX_POINTS


def write_metrics(directory, generation_count=20):
    generation = np.arange(1, generation_count + 1)
    scores = {"best": 3 * generation, "mean": 2 * generation, "median": generation + 1, "worst": 0, "std": 1}
    validation = np.where(generation % 8, np.nan, generation)
    columns = {
        "generation": generation,
        "frames": 100 * generation,
        "seconds": generation / 4,
        "validation": validation,
    }
    directory.mkdir(parents=True)
    pd.DataFrame(columns | scores).to_csv(directory / "metrics.csv", index=False)
    return directory


def get_lines_by_label(figure):
    return {line.get_label(): line for line in figure.axes[0].lines}


def get_legend_labels(figure):
    return [text.get_text() for text in figure.axes[0].get_legend().get_texts()]


@pytest.mark.parametrize("x", ["generation", "frames", "seconds"])
def test_curves_equal_metrics(tmp_path, x):
    history = pd.read_csv(write_metrics(tmp_path / "a") / "metrics.csv")
    lines = get_lines_by_label(popjax.plot(tmp_path / "a", x=x))
    for name in "best", "median", "worst", "validation":
        np.testing.assert_array_equal(lines[name].get_xydata(), history[[x, name]].dropna())


def test_single_generation_is_drawn_with_markers(tmp_path):
    run = popjax.train("cartpole", generations=1, out=tmp_path / "a", progress=False)
    figure = run.plot()
    assert get_lines_by_label(figure)["best"].get_marker() == "o"
    assert list(get_lines_by_label(figure)["best"].get_ydata()) == list(run.history.best)
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_incomplete_last_row_is_ignored(tmp_path):
    with (write_metrics(tmp_path / "a") / "metrics.csv").open("a") as file:
        file.write("21,21")
    assert len(get_lines_by_label(popjax.plot(tmp_path / "a"))["best"].get_xdata()) == 20


def test_long_curves_are_averaged_except_validation(tmp_path):
    lines = get_lines_by_label(popjax.plot(write_metrics(tmp_path / "a", 8001)))
    assert len(lines["median"].get_xdata()) <= MAX_POINTS
    assert len(lines["validation"].get_xdata()) == 1000


def test_run_names_are_not_parsed_as_mathtext(tmp_path):
    special_names = ["_hidden", r"$\broken{$", "é 5$"]
    directories = [write_metrics(tmp_path / name) for name in special_names]
    assert get_legend_labels(popjax.plot(*directories, out=tmp_path / "all.png")) == special_names
    popjax.plot(directories[1], out=tmp_path / "one.svg")


def test_duplicate_run_names_get_distinct_labels(tmp_path):
    directories = write_metrics(tmp_path / "a" / "run"), write_metrics(tmp_path / "b" / "run")
    assert len(set(get_legend_labels(popjax.plot(*directories)))) == 2


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [
        ([], {}, "at least one run"),
        (["missing"], {}, "not a run directory"),
        (["."], {}, "not a run directory"),
        (["foreign.bin"], {}, "holds no metrics"),
        (["empty.csv"], {}, "holds no metrics"),
        (["a"], {"x": "frame"}, "did you mean 'frames'"),
        (["a"], {"out": "a/metrics.csv"}, "must end in .png"),
        (["a"], {"out": "missing/a.png"}, "no directory"),
    ],
)
def test_invalid_argument_is_rejected(tmp_path, monkeypatch, runs, options, message):
    monkeypatch.chdir(tmp_path)
    write_metrics(tmp_path / "a")
    (tmp_path / "foreign.bin").write_bytes(bytes(range(256)))
    (tmp_path / "empty.csv").touch()
    with pytest.raises((ValueError, OSError), match=message):
        popjax.plot(*runs, **options)


def test_plot_command_writes_png(tmp_path):
    directories = write_metrics(tmp_path / "a"), write_metrics(tmp_path / "b", 5)
    command = [sys.executable, "-m", "popjax", "plot", *directories, "--x", "seconds"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert Image.open(tmp_path / "curves.png").format == "PNG"


def test_cli_import_loads_no_heavy_library():
    code = "import sys, popjax.cli; assert not {'jax', 'pandas', 'matplotlib'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
