"""The studies, their result store and their command line."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bench.__main__
import popjax
from bench.__main__ import main
from bench.processes import PROJECT_ROOT
from bench.studies import command, mario, profiling
from bench.studies.curriculum import DISTANCE_COLUMNS, CurriculumStudy
from bench.studies.population import FIRST_UNSEEN_SEED, PopulationStudy
from bench.studies.results import ResultStore
from bench.studies.scaling import ScalingStudy
from bench.workloads import PRETRAINED_AGENT

FIRST_SAMPLE, SECOND_SAMPLE = [3.0, 5.0, 4.5, 7.0], [6.0, 9.5, 8.0, 7.5]


def run_quick_study(name, directory, capsys, *flags):
    assert main([name, "--quick", "--json", "--out", str(directory), *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (directory / "figure.png").read_bytes().startswith(b"\x89PNG")
    assert all(table["title"] in (directory / "table.md").read_text("utf-8") for table in report["tables"])
    rows = pd.read_csv(directory / "rows.csv")
    assert len(report["rows"]) == len(rows)
    return rows


def test_strategies_study_runs_in_quick_mode(tmp_path, capsys):
    assert run_quick_study("strategies", tmp_path, capsys).score.between(-200, 0).all()


# The three studies are one test, so that their shared programs compile once.
@pytest.mark.slow
def test_mario_studies_run_in_quick_mode(tmp_path, capsys):
    rows = run_quick_study("curriculum", tmp_path / "curriculum", capsys)
    assert list(rows.configuration) == ["medium-mlp-cma-es"] * 2 + ["runner"]
    assert rows.level_seed.nunique() == 2
    assert rows.reached[:2].between(0, 3).all()
    assert (rows[DISTANCE_COLUMNS] > 0).all(axis=None)

    rows = run_quick_study("scaling", tmp_path / "scaling", capsys, "--only", "medium-100-cpu")
    assert (rows[["seconds", "frames", "distance", "sequential_microseconds_a_frame"]] > 0).all(axis=None)
    assert list(rows.filter(like="_share").sum(axis=1)) == pytest.approx([1, 0])

    rows = run_quick_study("population", tmp_path / "population", capsys)
    assert (rows.frames_at_frames >= PopulationStudy.quick_budgets["frames"]).all()
    assert (rows.generations_at_generations == PopulationStudy.quick_budgets["generations"]).all()
    assert rows.frames_at_generations.nunique() == 2

    # `time_network_share` requires that padding leaves the episodes unchanged.
    env, weights = mario.make_env("medium", [5], [1]), popjax.load(PRETRAINED_AGENT).weights[None]
    expected = popjax.evaluate(env, profiling.NETWORK, weights)
    actual = popjax.evaluate(env, profiling.PADDED_NETWORK, profiling.pad_hidden_layer(weights))
    assert (expected.returns.item(), expected.steps.item()) == (actual.returns.item(), actual.steps.item())


@pytest.fixture
def run_indices(monkeypatch):
    """Replaces the curriculum's runs, and returns their indices. The third call is interrupted."""
    calls = []

    def measure_run(self, agent, run_index):
        calls.append(run_index)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return {"reached": run_index} | dict.fromkeys(DISTANCE_COLUMNS, 1234.5)

    monkeypatch.setattr(CurriculumStudy, "measure_run", measure_run)
    return calls


def test_interrupted_study_resumes_after_last_complete_row(run_indices, tmp_path, capsys):
    arguments = ["curriculum", "--only", "small-mlp-cma-es", "--runs", "4", "--out", str(tmp_path)]
    assert main(arguments) == 130
    assert "the same command resumes" in capsys.readouterr().err
    path = tmp_path / "rows.csv"
    path.write_bytes(path.read_bytes()[:-4])
    assert main(arguments) == main(arguments) == 0
    assert run_indices == [0, 1, 2, 1, 2, 3]
    rows = pd.read_csv(path)
    assert list(rows.run) == [0, 1, 2, 3]
    assert (rows[DISTANCE_COLUMNS] == 1234.5).all(axis=None)
    assert "| 1297" in capsys.readouterr().out


@pytest.mark.parametrize("contents", ["", "configur", "configuration,run\n", "configuration,run\nsma"])
def test_file_truncated_before_first_row_is_empty(contents, tmp_path):
    (tmp_path / "rows.csv").write_text(contents)
    with (results := ResultStore(tmp_path)).open({}):
        results.append_row({"configuration": "a", "run": 0})
    assert results.read_rows().to_dict("records") == [{"configuration": "a", "run": 0}]


@pytest.mark.parametrize(("flag", "setting"), [("--tiny", "quick"), ("--generations=7", "generations")])
def test_rows_with_other_settings_are_rejected(flag, setting, run_indices, tmp_path, capsys):
    arguments = ["curriculum", "--only", "runner", "--out", str(tmp_path)]
    assert main(arguments) == 0
    capsys.readouterr()
    assert main([*arguments, flag]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert f"rows made with {setting} = " in line
    assert run_indices == [0]


def test_locked_directory_is_rejected(tmp_path, capsys):
    with ResultStore(tmp_path).open({}):
        assert main(["curriculum", "--out", str(tmp_path)]) == 1
    assert "another process" in capsys.readouterr().err


def test_scaling_reports_students_t_test():
    common = {"sensors": "large", "population": 500, "compile_seconds": [20, 0, 0, 0], "distance": 1}
    common |= dict.fromkeys(["network_share", "game_share", "strategy_share"], 1 / 3)
    common |= {"microseconds_a_frame": FIRST_SAMPLE, "sequential_microseconds_a_frame": SECOND_SAMPLE}
    cpu, gpu = {"device": "cpu", "seconds": SECOND_SAMPLE}, {"device": "gpu", "seconds": FIRST_SAMPLE}
    rows = pd.concat([pd.DataFrame(common | cpu), pd.DataFrame(common | gpu)])
    times, sequential, devices, _ = (table.cells.iloc[0] for table in ScalingStudy().make_tables(rows))
    assert times["seconds ±"] == pytest.approx(stats.tstd(SECOND_SAMPLE))
    assert (times["with compiling"], times["published seconds"]) == (np.mean(SECOND_SAMPLE) + 20, 10501)
    for record in sequential, devices:
        assert (record.t, record.p) == pytest.approx(
            tuple(stats.ttest_ind(FIRST_SAMPLE, SECOND_SAMPLE, equal_var=True))
        )
        assert record.significant == "yes"


def test_population_reports_students_intervals():
    columns = {"sensors": "medium", "weights": 580, "levels": "own", "population": 32}
    for budget, distances in ("frames", FIRST_SAMPLE), ("generations", SECOND_SAMPLE):
        columns |= {
            f"distance_at_{budget}": distances,
            f"frames_at_{budget}": 1,
            f"generations_at_{budget}": 1,
        }
    for table, distances in zip(
        PopulationStudy().make_tables(pd.DataFrame(columns)), (FIRST_SAMPLE, SECOND_SAMPLE), strict=True
    ):
        mean, margin = table.cells.loc[0, ["distance", "distance ±"]]
        interval = stats.ttest_1samp(distances, 0).confidence_interval(0.95)
        assert (mean - margin, mean + margin) == pytest.approx(tuple(interval))
        assert f"{mean:.3g} ± {margin:.3g}" in table.to_markdown()


def test_unseen_seeds_are_disjoint_from_test_and_training_seeds():
    unseen = mario.get_strided_seeds(FIRST_UNSEEN_SEED, PopulationStudy().unseen_levels)
    assert 1000 < unseen[0] < unseen[-1] < mario.get_training_seeds(0, 340)[0]
    assert mario.get_training_seeds(0, 340)[-1] < mario.get_training_seeds(1, 340)[0]


@pytest.mark.parametrize("flags", ["--runs 0", "--runs few", "--only tiny", "--frames 1.5", "--rounds 2"])
def test_invalid_flag_prints_one_line(flags, tmp_path, capsys):
    assert main(["population", "--out", str(tmp_path / "out"), *flags.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("bench: ")
    assert any(word in line for word in flags.split())
    assert not list(tmp_path.iterdir())


def test_help_lists_studies_without_importing_jax():
    assert bench.__main__.STUDY_SUMMARIES.keys() == command.STUDIES.keys()
    arguments = [sys.executable, "-X", "importtime", "-m", "bench", "--help"]
    process = subprocess.run(arguments, cwd=PROJECT_ROOT, capture_output=True, text=True, check=True)
    assert all(f"\n  {name} " in process.stdout for name in command.STUDIES)
    assert "jax" not in process.stderr.split()
