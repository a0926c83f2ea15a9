"""The benchmarks at tiny sizes, their timing protocol and their command line."""

import importlib
import json
import os
import subprocess
import sys
import time
from dataclasses import replace

import jax
import numpy as np
import pytest

import popjax
from bench import (
    baselines,
    cma,
    gpu,
    kernels,
    lander,
    processes,
    report,
    simulators,
    throughput,
    timing,
    tpg,
    workloads,
)
from bench.__main__ import BENCHMARKS, main
from bench.rows import Measurement, Row
from bench.timing import Options

TINY = Options(tiny=True)
requires_cpu_affinity = pytest.mark.skipif(
    not hasattr(os, "sched_setaffinity"), reason="CPU affinity requires Linux"
)


def test_baselines_count_same_active_steps_as_popjax():
    rows = list(throughput.measure_cartpole(TINY))
    assert [row.baseline_name for row in rows] == ["gymnax baseline", "GymnaxProblem"] * 3
    for row in rows:
        assert row.details["active_steps"] == row.details["baseline_active_steps"], row.case
    long, mixed, short = (row.details["active_steps"] for row in rows[::2])
    assert long == 20 * 2 * 100
    assert long / 10 < mixed < long / 4
    assert short < long / 2


def test_tenth_of_mixed_population_reaches_step_limit():
    evaluation = workloads.Evaluation(replace(workloads.TINY_CARTPOLE, lengths="mixed"))
    evaluation()
    assert (np.asarray(evaluation.scores.steps) == 100).all(axis=1).sum() == 2


def test_mario_members_are_perturbed_copies_of_pretrained_agent():
    agent = popjax.load(workloads.PRETRAINED_AGENT)
    weights = workloads.MarioWorkload(member_count=3).weights
    assert len(np.unique(weights, axis=0)) == 3
    assert all(np.corrcoef(member, agent.weights)[0, 1] > 0.99 for member in weights)
    sizes = [
        workloads.MarioWorkload(1, sensors=name).weights.shape[1] for name in ("small", "medium", "large")
    ]
    assert sizes == [260, 580, 1060]


def test_cma_is_timed_against_both_baselines():
    rows = list(cma.measure_ask_and_tell(TINY))
    assert [(row.baseline_name, row.unit) for row in rows] == [("evosax CMA_ES", "ms"), ("pycma", "ms")]


def test_time_interleaved_alternates_after_warm_up(monkeypatch):
    monkeypatch.setattr(timing, "MIN_SAMPLE_SECONDS", 0)
    calls = []
    timings = timing.time_interleaved(
        {name: lambda name=name: calls.append(name) or 7 for name in "ab"}, round_count=2
    )
    assert "".join(calls) == "ababab"
    assert (timings["a"].work_count, len(timings["a"].seconds)) == (7, 2)


def test_ratio_above_one_favors_popjax_in_any_unit():
    low, high = Measurement([1, 1, 9]), Measurement([4])
    assert Row("", "steps/s", high, "baseline", low, target=4).to_dict()["met"] is True
    assert Row("", "s", low, "baseline", high).ratio == 4
    assert Row("", "s", low, "baseline", high, target=5).meets_targets is False
    assert [Row("", "s", high, bound=bound).meets_targets for bound in (3, 5, None)] == [False, True, None]


@requires_cpu_affinity
def test_pinned_child_has_one_core_one_device_and_no_cache(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "unused")
    original_cpus = os.sched_getaffinity(0)
    script = (
        "import os, popjax; print(len(os.sched_getaffinity(0)), os.environ['JAX_NUM_CPU_DEVICES'],"
        " os.environ.get('JAX_COMPILATION_CACHE_DIR'))"
    )
    with processes.start_python(["-c", script], core_count=1) as child:
        assert child.communicate()[0].split() == ["1", "1", "None"]
    assert os.sched_getaffinity(0) == original_cpus


def test_child_is_killed_at_deadline():
    with pytest.raises(processes.ChildError, match="timed out"):
        list(
            processes.iterate_in_child(
                "bench.startup:measure_imports", Options(round_count=10**6, deadline=time.time())
            )
        )


@requires_cpu_affinity
def test_json_flag_prints_only_json(tmp_path):
    plot = tmp_path / "plots" / "startup.png"
    arguments = ["startup", "--only", "imports", "--rounds", "2", "--json", "--plot", plot]
    output = subprocess.check_output([sys.executable, "-m", "bench", *arguments], cwd=processes.PROJECT_ROOT)
    results = json.loads(output)
    assert results["machine"]["processor"]
    assert results["versions"]["jax"] == jax.__version__
    assert [row["case"] for row in results["rows"]] == ["popjax --help", "import popjax"]
    for row in results["rows"]:
        assert {"unit", "peer", "theirs", "ratio", "target", "bound", "met"} <= row.keys()
        assert row["ours"]["spread"][0] <= row["ours"]["median"] <= row["ours"]["spread"][1]
        assert len(row["ours"]["samples"]) == 2
    assert "| import popjax |" in report.format_report(results)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_help_lists_benchmarks_whose_groups_exist(capsys):
    assert main(["--help"]) == 0
    text = capsys.readouterr().out
    for name, benchmark in BENCHMARKS.items():
        assert f"\n  {name} " in text
        module = importlib.import_module(f"bench.{benchmark.module}")
        assert all(callable(getattr(module, f"measure_{group}")) for group in benchmark.groups)


@pytest.mark.parametrize(
    "arguments",
    ["speed", "cma --only mario", "cma ask_and_tell", "--only mario", "--rounds 0", "--plot a.txt"],
)
def test_invalid_arguments_are_rejected(arguments, capsys):
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("bench: ")


def test_only_accepts_several_groups(monkeypatch):
    generators = []
    monkeypatch.setattr("bench.__main__.iterate_in_child", lambda name, *_: generators.append(name) or [])
    assert main(["foreign", "--only", "modules", "environments", "--tiny"]) == 0
    assert generators == ["bench.third_party:measure_modules", "bench.third_party:measure_environments"]


def test_missing_gpu_prints_one_line_and_writes_no_file(capfd, monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.chdir(tmp_path)
    assert main(["gpu", "--json"]) == 1
    assert capfd.readouterr() == (
        "",
        "bench: JAX finds no GPU; an NVIDIA GPU requires popjax's `cuda` extra\n",
    )
    assert not list(tmp_path.iterdir())


def test_gpu_cartpole_benchmark_runs_on_cpu(tmp_path):
    rows = list(gpu.measure_cartpole(TINY, device="cpu"))
    assert [row.baseline_name for row in rows] == [gpu.CPU, gpu.XLA, baselines.GYMNAX, gpu.EVOSAX, None]
    assert all(row.details["active_steps"] == row.details["baseline_active_steps"] for row in rows[:-1])
    assert (rows[-1].unit, rows[-1].measurement.median) == ("% equal", 100)
    machine = {"processor": "any", "avx512": False, "card": rows[0].details["card"]}
    report.plot_report({"machine": machine, "rows": [row.to_dict() for row in rows]}, tmp_path / "gpu.svg")
    assert "CartPole long" in (tmp_path / "gpu.svg").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "group", [gpu.measure_training, gpu.measure_mario, gpu.measure_sweep, gpu.measure_mario_baseline]
)
def test_gpu_mario_benchmarks_run_on_cpu(group):
    assert min(row.measurement.median for row in group(TINY, device="cpu")) > 0


@pytest.mark.slow
def test_lander_benchmark_compares_with_gymnasium():
    transfer_row, *speed_rows = lander.measure_policies(TINY)
    assert (transfer_row.bound, transfer_row.meets_targets) == (200, False)  # It trains for two generations.
    assert [(row.baseline_name, row.target) for row in speed_rows] == [("Gymnasium", 200)] * 2
    # None of the four landers can reach the ground in 40 steps.
    assert all(row.details["baseline_active_steps"] > 4 * 40 for row in speed_rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    "group", [tpg.measure_cartpole, simulators.measure_lunar_lander, simulators.measure_frostbite]
)
def test_benchmarks_that_use_internals_count_steps_on_both_sides(group):
    rows = [row for row in group(TINY) if "baseline_active_steps" in row.details]
    assert min(row.measurement.median for row in rows) > 0
    assert min(row.baseline.median for row in rows) > 0


def test_kernel_benchmark_reports_both_architectures():
    (row,) = kernels.measure_built_in(TINY)
    assert row.details["sm_80"]["register_count"] > 72 < row.details["sm_90"]["register_count"]  # 72 weights
