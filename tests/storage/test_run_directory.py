"""The files in a run directory are consistent, and neither stored results nor user files are lost."""

import json
import math
import shutil
import time
import tomllib

import jax
import numpy as np
import pandas as pd
import pytest

import popjax
from popjax.backends.base import ExecutionPlan
from popjax.backends.host import worker_pool
from popjax.storage import checkpoint, metrics
from popjax.storage.result_file import read_result
from popjax.storage.run_directory import RunDirectory, lock_run_directory
from popjax.storage.run_state import RunState
from popjax.training import loop, stopping
from popjax.training.compile_time import measure_compilation
from popjax.training.context import RunContext
from popjax.training.validation import Validator
from tests.runs import assert_same_run

SETTINGS = {"population": 11, "episodes": 3, "sigma": 0.1, "progress": False}


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    return popjax.train("cartpole", generations=30, out=tmp_path_factory.mktemp("finished"), **SETTINGS)


@pytest.fixture
def run_directory(finished_run, tmp_path):
    return shutil.copytree(finished_run.folder, tmp_path / "run")


def read_config_table(run_directory):
    return tomllib.loads((run_directory / "config.toml").read_text())


def test_metrics_plot_and_result_agree_on_final_validation(tmp_path):
    popjax.train("cartpole", generations=2, out=tmp_path, **SETTINGS)
    for generation_limit, expected_generations in (2, [2]), (13, [8, 13]), (13, [8, 13]), (16, [8, 16]):
        run = popjax.resume(tmp_path, generations=generation_limit, progress=False)
        validation = pd.read_csv(tmp_path / "metrics.csv", index_col="generation").validation.dropna()
        (line,) = (line for line in popjax.plot(tmp_path).axes[0].lines if line.get_label() == "validation")
        assert list(validation.index) == list(line.get_xdata()) == expected_generations
        assert list(run.history.validation.dropna()) == pytest.approx(list(validation))
        assert read_result(tmp_path)["validation"] == pytest.approx(validation.max())


@pytest.mark.parametrize("also_deleted", ["result.json", "metrics.csv"])
def test_resume_without_checkpoint_keeps_better_policy(finished_run, run_directory, also_deleted, caplog):
    shutil.rmtree(run_directory / "checkpoints")
    for name in {"result.json", also_deleted}:
        (run_directory / name).unlink()
    for stop_rule in {"seconds": 1e-3}, {"generations": 2}:
        assert popjax.resume(run_directory, progress=False, **stop_rule).result == finished_run.result
        np.testing.assert_array_equal(popjax.load(run_directory).weights, finished_run.policy.weights)
    assert "restarts from generation 0" in caplog.text
    assert "remains the run's policy" in caplog.text
    popjax.resume(run_directory, generations=30, progress=False)
    assert_same_run(run_directory, finished_run.folder)


def test_resume_backs_up_better_previous_policy(tmp_path, monkeypatch, caplog):
    short_run = popjax.train("cartpole", generations=7, out=tmp_path, **SETTINGS)
    validate = Validator.validate_state
    monkeypatch.setattr(
        Validator, "validate_state", lambda *arguments: validate(*arguments)._replace(score=0.0)
    )

    def assert_policy_unchanged(rows):
        np.testing.assert_array_equal(popjax.load(tmp_path).weights, short_run.policy.weights)

    long_run = popjax.resume(tmp_path, generations=20, progress=False, callback=assert_policy_unchanged)
    backup = popjax.load(tmp_path / "policy.before-resume-1.safetensors")
    np.testing.assert_array_equal(backup.weights, short_run.policy.weights)
    assert not np.array_equal(long_run.policy.weights, backup.weights)
    assert "policy.before-resume-1.safetensors" in caplog.text


@pytest.mark.parametrize(
    ("env", "name", "value"),
    [
        ("cartpole", "test_episodes", 10**8),
        ("cartpole", "validation_episodes", 10**8),
        ("mario", "validation_episodes", 1001),
        ("mario", "test_episodes", 200_001),
        ("cartpole", "callback", "print"),
    ],
)
def test_invalid_setting_is_rejected_before_anything_is_written(tmp_path, env, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        popjax.train(env, out=tmp_path / "run", **{name: value})
    assert not (tmp_path / "run").exists()


def test_episode_count_beyond_memory_is_rejected_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr(ExecutionPlan, "get_free_bytes", lambda _: 10**9)
    with pytest.raises(MemoryError, match="test_episodes = 60,000,000"):
        popjax.train("cartpole", out=tmp_path / "run", test_episodes=6 * 10**7, **SETTINGS)
    assert not (tmp_path / "run").exists()


def test_simulator_run_logs_each_generation_before_starting_next(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CALL_SECONDS", 1e9)
    batches, counts = [], {"population": 2, "episodes": 1, "validation_episodes": 1, "test_episodes": 1}
    with worker_pool.keep_worker_pool(1):
        popjax.train("gymnasium:CartPole-v1", generations=4, out=tmp_path, callback=batches.append, **counts)
    assert list(map(len, batches)) == [1, 1, 1, 1]


def test_ambiguous_integer_in_config_file_is_rejected(tmp_path):
    (tmp_path / "config.toml").write_text("generations = 1.000")
    with pytest.raises(ValueError, match=r"generations.*1\.000"):
        popjax.train("cartpole", config=tmp_path / "config.toml", out=tmp_path / "run")


def test_resume_accepts_new_test_episodes(run_directory):
    assert popjax.resume(run_directory, test_episodes=7, progress=False).result.episodes == 7
    assert popjax.resume(run_directory, generations=31, progress=False).result.episodes == 7


def test_checkpoint_cleanup_preserves_user_files(run_directory):
    directory = run_directory / "checkpoints"
    user_names = {"8.bak", "30.old", "007", "2024.notes"}
    for name in user_names | {"9.removed", "9.orbax-checkpoint-tmp"}:
        shutil.copytree(directory / "30", directory / name)
    for name in "1", "31":
        (directory / name).mkdir()
        (directory / name / "notes.txt").write_text(name)
    (directory / "2").write_text("a file")
    (directory / "3").symlink_to(directory / "8.bak")
    for generation_limit in 31, 32:
        popjax.resume(run_directory, generations=generation_limit, progress=False)
    expected_names = user_names | {"1", "2", "3", "31.replaced-1", "31", "32"}
    assert {path.name for path in directory.iterdir()} == expected_names
    assert (directory / "31.replaced-1" / "notes.txt").read_text() == "31"


def test_other_start_file_is_not_overwritten(finished_run, tmp_path):
    other_policy = popjax.train("cartpole", generations=1, out=tmp_path / "other", **SETTINGS).policy
    other_policy.save(tmp_path / "start.safetensors")
    with pytest.raises(FileExistsError, match="another policy"):
        popjax.train("cartpole", start=finished_run, out=tmp_path, **SETTINGS)
    np.testing.assert_array_equal(popjax.load(tmp_path / "start.safetensors").weights, other_policy.weights)


@pytest.mark.parametrize("change", ["rename", "rename_parent", "replace", "chdir", "rename_in_checkpoint"])
def test_run_continues_after_directory_is_moved(finished_run, tmp_path, monkeypatch, change):
    monkeypatch.chdir(tmp_path)
    old_path = tmp_path / "runs" / "a"
    new_path = {"rename_parent": tmp_path / "moved" / "a", "chdir": old_path}.get(change, tmp_path / "b")
    save_checkpoint = checkpoint.save_checkpoint

    def apply_change(rows):
        if rows.generation[0] != 1 or change == "rename_in_checkpoint":
            return
        if change == "chdir":
            monkeypatch.chdir(old_path)
        elif change == "rename_parent":
            old_path.parent.rename(new_path.parent)
        else:
            old_path.rename(new_path)
        if change == "replace":
            old_path.mkdir()

    def rename_and_save(*arguments):
        if not new_path.exists():
            old_path.rename(new_path)
        save_checkpoint(*arguments)

    monkeypatch.setattr(loop, "save_checkpoint", rename_and_save)
    run = popjax.train("cartpole", generations=30, out="runs/a", callback=apply_change, **SETTINGS)
    assert run.folder == new_path.resolve()
    assert (new_path / "checkpoints" / "30").is_dir()
    assert read_result(new_path)["mean"] == finished_run.result.mean
    assert_same_run(new_path, finished_run.folder)
    assert old_path == new_path or not any(old_path.glob("*"))


def test_write_to_deleted_directory_raises(tmp_path):
    (path := tmp_path / "run").mkdir()
    with lock_run_directory(path) as directory:
        shutil.rmtree(path)
        with pytest.raises(FileNotFoundError):
            directory.write(lambda path: (path / "file").write_text(""))


def test_each_resume_records_hardware_and_versions(run_directory, caplog):
    original = read_config_table(run_directory)
    assert original["hardware"]["core_count"] == popjax.runtime.get_core_count()
    popjax.resume(run_directory, generations=31, progress=False)
    assert not caplog.text

    path = run_directory / "config.toml"
    text = path.read_text().replace(f'\nversions.jax = "{jax.__version__}"', '\nversions.jax = "0.1"')
    path.write_text(text.replace("\nhardware.core_count = ", "\nhardware.core_count = 100"))
    run = popjax.resume(run_directory, generations=32, backend="xla", progress=False)
    for name in "versions.jax", "hardware.core_count", "hardware.rollout_backend is xla":
        assert name in caplog.text
    config = read_config_table(run_directory)
    assert config["versions"] == original["versions"] | {"jax": "0.1"}
    assert [resume["generation"] for resume in config["resumes"].values()] == [30, 31]
    assert config["resumes"]["2"]["versions"] == original["versions"]
    assert config["resumes"]["2"]["hardware"]["rollout_backend"] == run.backend.name == "xla"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("removed_count", "expected_row_count"), [(0, 30), (2, 29), (20, 29)])
def test_metrics_without_final_newline_keep_complete_rows(
    run_directory, newline, removed_count, expected_row_count
):
    path = run_directory / "metrics.csv"
    text = path.read_text().rstrip()
    path.write_text(text[: text.rindex(",") + 1 - removed_count] if removed_count else text, newline=newline)
    assert len(metrics.read_history(path)) == expected_row_count
    assert metrics.count_logged_generations(run_directory) == expected_row_count


@pytest.mark.parametrize(
    "content", [b"", b'{"format": 1, "stopped', b'{"format": 1}', b"[]", b"\xff\x00\x01"]
)
def test_corrupt_result_counts_as_missing_and_resume_recreates_it(run_directory, content, caplog):
    expected = read_result(run_directory)
    (run_directory / "result.json").write_bytes(content)
    assert read_result(run_directory) is None
    assert "result.json is truncated or corrupt" in caplog.text
    popjax.resume(run_directory, progress=False)
    assert read_result(run_directory) == expected


def test_result_without_compile_seconds_is_read_and_later_format_is_rejected(run_directory):
    summary = read_result(run_directory)
    del summary["compile_seconds"]
    (run_directory / "result.json").write_text(json.dumps(summary), "utf-8-sig")
    assert math.isnan(read_result(run_directory)["compile_seconds"])
    (run_directory / "result.json").write_text(json.dumps(summary | {"format": 2}))
    with pytest.raises(ValueError, match="upgrade popjax"):
        read_result(run_directory)


def test_compile_seconds_add_up_over_resumes_and_exhausted_budget_warns(tmp_path, monkeypatch, caplog):
    perf_counter, simulated_delays = time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: perf_counter() + sum(simulated_delays))
    monkeypatch.setattr(RunContext, "precompile", lambda *_: simulated_delays.append(1000))
    popjax.train("cartpole", seconds=900, out=tmp_path, **SETTINGS)
    assert "of seconds = 900, so the score is that of only 1 generation" in caplog.text
    run = popjax.resume(tmp_path, generations=3, progress=False)
    assert 2000 <= read_result(tmp_path)["compile_seconds"] <= run.history.seconds.iloc[-1]


def test_compilation_is_measured_once_and_only_when_it_happens():
    inner = jax.jit(lambda x: x + 1)
    outer = jax.jit(lambda x: inner(x) * 2)
    start_time = time.time()
    result, compile_seconds = measure_compilation(outer, 1)
    assert 0 < compile_seconds <= time.time() - start_time
    assert measure_compilation(outer, 1) == (result, 0)


def test_secondary_process_neither_writes_nor_concatenates_metrics(tmp_path, monkeypatch):
    log = metrics.MetricsLog(RunDirectory(tmp_path), (), tensorboard=True)
    monkeypatch.setattr(metrics, "concatenate_rows", lambda _: pytest.fail("concatenated the history"))
    log.append([{"generation": np.ones(1)}])
    assert not any(tmp_path.iterdir())


def test_column_that_appears_later_is_filled_with_zeros(tmp_path):
    history = [{"generation": np.array([float(index)])} for index in (1, 2, 3)]
    history[1]["failed_episodes"] = np.array([4.0])
    with lock_run_directory(tmp_path) as directory:
        log = metrics.MetricsLog(directory, (), tensorboard=False)
        for row_count in 1, 2, 3:
            log.append(history[:row_count])
    assert (tmp_path / "metrics.csv").read_text() == "generation,failed_episodes\n1,0\n2,4\n3,0\n"


@pytest.mark.parametrize(
    ("failures", "generation_limit", "first_generation"),
    [
        ([1], 30, None),
        ([0, 1], 2, None),
        ([1] * 15 + [0, 1], 30, None),
        ([1, 1], 2, 1),
        ([0] + [1] * 16, 30, 2),
    ],
)
def test_only_persistent_failure_of_every_member_stops_run(
    finished_run, failures, generation_limit, first_generation
):
    settings = finished_run.settings.model_copy(update={"generations": generation_limit})
    rows = {"generation": 1.0 + np.arange(len(failures)), "failed": settings.population * np.array(failures)}
    run_state = RunState(learner_state=None, best_candidate=None, history=(rows,))
    if first_generation is None:
        expected_reason = "generations" if generation_limit == 2 else None
        assert stopping.get_stop_reason(settings, run_state) == expected_reason
    else:
        message = f"every member failed in generation {first_generation}:"
        with pytest.raises(FloatingPointError, match=message):
            stopping.get_stop_reason(settings, run_state)
