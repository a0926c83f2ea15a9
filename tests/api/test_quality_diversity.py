"""Runs of the quality-diversity strategies: their archive, its files and pictures, and resuming."""

import io
import json

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import popjax
from popjax.cli import app
from popjax.strategies import MapElites
from popjax.visualization.heat_maps import rasterize_archive
from popjax_envs import CartPole
from popjax_envs.maze import DeceptiveMaze
from tests.runs import assert_same_run

DESCRIPTOR = "x=final:state.x in -0.5..0.5, pushes=mean:action in 0..1"
SIZES = {"population": 16, "episodes": 2, "max_steps": 40, "validation_episodes": 8, "test_episodes": 8}
SETTINGS = SIZES | {"strategy": "map-elites", "descriptor": DESCRIPTOR, "grid": "6,4", "normalize": True}
MAZE_SETTINGS = {"episodes": 1, "validation_episodes": 1, "test_episodes": 1, "target": 1, "progress": False}


def train(out, **settings):
    return popjax.train("cartpole", out=out, progress=False, **SETTINGS | {"generations": 8} | settings)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"))


def test_archive_holds_each_cells_test_score_and_descriptor(run):
    archive = run.archive
    assert len(archive) >= 3
    assert archive.index.is_unique
    assert (archive.fitness != archive.training_fitness).any()
    for cell, row in archive.iterrows():
        assert run.load_cell(cell).test().mean == pytest.approx(row.fitness)
        assert cell == 4 * np.clip((row.x + 0.5) * 6 // 1, 0, 5) + min(row.pushes * 4 // 1, 3)
    pd.testing.assert_frame_equal(
        pd.read_csv(run.folder / "archive.csv", index_col="cell"), archive, check_dtype=False
    )


def test_report_has_coverage_and_qd_score(run):
    figures = json.loads((run.folder / "result.json").read_text())["archive"]
    assert figures["coverage"] == len(run.archive) / 24
    assert figures["qd_score"] == pytest.approx(run.archive.fitness.sum())
    assert figures["training_elites"] == run.history.filled_cells.iloc[-1]
    assert f"({len(run.archive)} of 24 cells)" in repr(run)
    assert run.settings.target is None


def test_cell_loads_from_run_directory(run, capsys):
    cell = int(run.archive.fitness.idxmin())
    app(["eval", str(run.folder), "--cell", str(cell), "--json"], standalone_mode=False)
    assert json.loads(capsys.readouterr().out)["mean"] == pytest.approx(run.archive.fitness.min())
    with pytest.raises(ValueError, match="is empty"):
        run.load_cell(min(set(range(24)) - set(run.archive.index)))


def test_resume_equals_uninterrupted_run(run, tmp_path):
    resumed = popjax.resume(train(tmp_path, generations=3).folder, generations=8, progress=False)
    assert_same_run(tmp_path, run.folder)
    pd.testing.assert_frame_equal(resumed.archive, run.archive)


def test_plot_adds_heat_map(run):
    for figure in run.plot(), popjax.plot(run.folder):
        axes = figure.axes[1]
        assert "QD score" in axes.get_title(loc="left")
        pixels = axes.images[0].get_array().T.ravel()
        np.testing.assert_allclose(pixels[run.archive.index], run.archive.fitness)
        assert pixels.count() == len(run.archive)


def test_replay_shows_elites_side_by_side(run):
    best_cell = run.archive.fitness.idxmax()
    tiled, single = run.replay(elites=3), popjax.replay(run.folder, cell=best_cell, level=1)
    assert f"cells {best_cell}, " in tiled.caption
    assert f"scores {single.score:.1f}, " in tiled.caption
    width, height = Image.open(io.BytesIO(tiled.gif)).size
    assert width > 3 * height
    with pytest.raises(ValueError, match="best or worst"):
        run.replay(elites=2, best=3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"descriptor": None}, "descriptor is not set"),
        ({"descriptor": "final:state.x"}, "needs bounds"),
        ({"descriptor": "final:state.y in 0..1"}, "descriptor: state.y has no field"),
        ({"descriptor": "fitness=sum:reward in 0..1"}, "second column"),
        ({"summaries": "x=max:reward"}, "differently"),
        ({"strategy": "cma-es", "grid": None}, "descriptor is a setting of map-elites"),
    ],
)
def test_invalid_settings_leave_nothing_on_disk(settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(tmp_path / "run", **settings)
    assert not list(tmp_path.iterdir())


def test_trainer_refuses_strategy_that_needs_descriptors():
    with pytest.raises(ValueError, match=r"popjax\.QualityDiversity"):
        popjax.Trainer(CartPole(), strategy=MapElites())


@pytest.mark.slow
def test_functions_as_descriptor_and_fitness_resume(tmp_path):
    descriptor = popjax.Summary(lambda step: step.observation[:2], "max", [(0, 1), (0, 2)])
    objects = {"descriptor": descriptor, "fitness": lambda scores, _: scores.returns @ jnp.array([0.3, 0.7])}
    settings = objects | {"strategy": "cma-mae", "grid": None, "centroids": 20}
    expected = train(tmp_path / "a", **settings)
    folder = train(tmp_path / "b", generations=3, **settings).folder
    with pytest.raises(ValueError, match="descriptor"):
        popjax.resume(
            folder,
            **objects | {"descriptor": popjax.Summary(lambda step: step.observation[2:], "max", (0, 1))},
        )
    resumed = popjax.resume(folder, generations=8, progress=False, **objects)
    pd.testing.assert_frame_equal(resumed.archive, expected.archive)
    assert list(resumed.archive) == ["fitness", "value_0", "value_1", "training_fitness"]
    assert set(np.unique(rasterize_archive(resumed.elites))[:-1]) == set(resumed.archive.fitness)


@pytest.mark.slow
def test_runs_on_host_environment(tmp_path):
    settings = SETTINGS | {"descriptor": "x=final:observation[0] in -0.5..0.5", "grid": 6, "generations": 2}
    run = popjax.train("gymnasium:CartPole-v1", out=tmp_path, progress=False, **settings)
    assert run.load_cell(run.archive.index[0]).test().mean == pytest.approx(run.archive.fitness.iloc[0])


@pytest.mark.slow
def test_novelty_escapes_dead_end_that_traps_open_es(tmp_path):
    trapped = popjax.train(DeceptiveMaze(), strategy="open-es", out=tmp_path / "a", **MAZE_SETTINGS)
    settings = MAZE_SETTINGS | {"descriptor": lambda step: step.observation}
    run = popjax.train(DeceptiveMaze(), strategy="novelty-es", out=tmp_path / "b", **settings)
    assert trapped.result.mean < 0.03 < 1 < run.result.mean
    with pytest.raises(ValueError, match="has no archive"):
        run.load_cell(0)
