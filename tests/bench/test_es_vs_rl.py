"""`python -m bench es-vs-rl` and its tuning."""

import collections
import itertools
import json

import pandas as pd
import pytest

from bench.__main__ import main
from bench.studies import es_vs_rl, learning_curves
from bench.studies.energy import start_energy_meter
from bench.studies.es_vs_rl import TUNED_SETTINGS, EsVsRlStudy, list_core_counts
from bench.studies.es_vs_rl_tuning import TuningStudy


def test_sample_time_gets_last_completed_state():
    clock = itertools.count(100, 10).__next__  # Each step takes 10 s.
    states = learning_curves.collect_states([5, 9, 10, 25, 31], lambda count: count + 1, 0, clock)
    assert states == [0, 0, 1, 2, 3]


def test_core_counts_double_and_scale_population():
    assert [list_core_counts(n) for n in (1, 2, 6, 8)] == [[1], [1, 2], [1, 2, 4, 6], [1, 2, 4, 8]]
    for name, factor in ("open-es", 4), ("cma-es", 4), ("a2c", 1):
        assert es_vs_rl.scale_settings(name, 4)["population"] == factor * TUNED_SETTINGS[name]["population"]


def test_tuned_settings_come_from_equally_large_grids():
    candidates = TuningStudy().get_configurations().values()
    assert collections.Counter(candidate.strategy for candidate in candidates) == dict.fromkeys(
        TUNED_SETTINGS, 24
    )
    assert all((strategy, settings, 1) in candidates for strategy, settings in TUNED_SETTINGS.items())
    assert TuningStudy.first_seed > EsVsRlStudy.first_seed + 10**6


def test_energy_meter_sums_package_counters_or_returns_none(tmp_path):
    assert start_energy_meter(tmp_path)() is None
    zone_names = {"intel-rapl:0": "package-0", "intel-rapl:1": "package-1", "intel-rapl:0:0": "core"}

    def set_counters(*counts):
        for (zone, name), count in zip(zone_names.items(), counts, strict=True):
            (tmp_path / zone).mkdir(exist_ok=True)
            for file, text in ("name", name), ("energy_uj", count), ("max_energy_range_uj", 10**7):
                (tmp_path / zone / file).write_text(f"{text}\n")

    set_counters(1_000_000, 9_500_000, 0)
    read_joules = start_energy_meter(tmp_path)
    assert read_joules() is None  # A constant counter measures nothing.
    set_counters(3_000_000, 500_000, 700_000)
    assert read_joules() == 3
    (tmp_path / "intel-rapl:1" / "energy_uj").unlink()
    assert read_joules() is None


def test_tables_summarize_rows():
    study = EsVsRlStudy(max_steps=100)
    costs = {
        "strategy": "a2c",
        "cores": 2,
        "seconds": 2,
        "cpu_seconds": 3,
        "frames": 8e6,
        "compile_seconds": 5,
    }
    rows = pd.DataFrame(
        costs
        | {"joules": 60}
        | {f"reward at {i}": 100 if i >= solve_index else 10 for i in range(len(study.sample_times))}
        for solve_index in (6, 12, 99)
    )
    reward_cells, cost_cells, _ = (table.cells.iloc[0] for table in study.make_tables(rows))
    assert reward_cells[["0.01 s", "0.1 s", "solved"]].tolist() == [40, 70, "2 of 3"]
    assert reward_cells["median s to solve"] == pytest.approx(0.1)
    assert cost_cells[["million frames/s", "CPU %", "joules per run", "watts"]].tolist() == [4, 150, 60, 30]
    assert study.make_tables(rows.assign(joules=None))[1].cells["watts"].tolist() == ["not available"]


def test_command_writes_row_per_run_and_figure(tmp_path, monkeypatch, capsys):
    def iterate_in_process(generator, options, core_count, environ, **kwargs):
        return learning_curves.measure_learning_curves(options, **json.loads(json.dumps(kwargs)))

    monkeypatch.setattr(es_vs_rl, "iterate_in_child", iterate_in_process)
    assert main(["es-vs-rl", "--quick", "--only", "open-es-on-1", "--json", "--out", str(tmp_path)]) == 0
    rows = pd.DataFrame(json.loads(capsys.readouterr().out)["rows"])
    assert rows[["strategy", "run"]].to_numpy().tolist() == [["open-es", 0], ["open-es", 1]]
    assert es_vs_rl.select_rewards(rows).stack().between(8, 500).all()
    assert (rows.frames > 0).all()
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
