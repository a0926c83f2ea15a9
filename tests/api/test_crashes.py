"""Runs in subprocesses resume exactly after SIGKILL, SIGINT, SIGTERM and failed writes."""

import random
import signal
import subprocess
import sys
import time

import pytest

import popjax
from popjax.storage.metrics import read_history
from tests.runs import FREQUENT_CHECKPOINT_SCRIPT, assert_same_run, list_checkpoints, wait_for_new_checkpoint

pytestmark = pytest.mark.optimized

TRAIN_ARGUMENTS = "train", "cartpole", "--generations", 400, "--population", 33, "--episodes", 4


@pytest.fixture(scope="module")
def reference_directory(cli, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("uninterrupted")
    assert cli(*TRAIN_ARGUMENTS, "--out", run_directory).returncode == 0
    return run_directory


def start_cli(*arguments, setup_code=""):
    command = [sys.executable, "-c", setup_code + FREQUENT_CHECKPOINT_SCRIPT, *map(str, arguments)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("kill_count", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_run_resumes_exactly_after_random_sigkills(cli, reference_directory, tmp_path, kill_count):
    rng = random.Random(0)
    for attempt in range(kill_count):
        arguments = (*TRAIN_ARGUMENTS, "--out", tmp_path) if attempt == 0 else ("resume", tmp_path)
        with start_cli(*arguments) as process:
            wait_for_new_checkpoint(process, tmp_path)
            time.sleep(rng.uniform(0, 0.2))
            process.kill()
        assert attempt > 0 or process.returncode == -signal.SIGKILL
    final_resume = cli("resume", tmp_path)
    assert (final_resume.returncode, "damaged" in final_resume.stderr) == (0, False)
    assert_same_run(tmp_path, reference_directory)


def test_concurrent_resume_is_rejected_and_sigint_saves_checkpoint(cli, reference_directory, tmp_path):
    with start_cli(*TRAIN_ARGUMENTS, "--out", tmp_path) as process:
        wait_for_new_checkpoint(process, tmp_path)
        process.send_signal(signal.SIGSTOP)
        concurrent_resume = cli("resume", tmp_path)
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGCONT)
        stderr = process.communicate(timeout=60)[1]
    assert (concurrent_resume.returncode, "another run" in concurrent_resume.stderr) == (1, True)
    assert (process.returncode, "Traceback" in stderr) == (130, False)
    assert f"generation {max(map(int, list_checkpoints(tmp_path)))}. To go on: popjax resume" in stderr
    assert_same_run(popjax.resume(tmp_path, progress=False).folder, reference_directory)


def test_repeated_sigterm_during_a_checkpoint_saves_and_exits_with_143(reference_directory, tmp_path):
    with start_cli(*TRAIN_ARGUMENTS, "--out", tmp_path) as process:
        wait_for_new_checkpoint(process, tmp_path)
        while process.poll() is None and not any(tmp_path.glob("checkpoints/*tmp*")):
            time.sleep(0.001)
        process.terminate()
        process.send_signal(signal.SIGTERM)
        stderr = process.communicate(timeout=60)[1]
    logged_generation = len(read_history(tmp_path))
    assert (process.returncode, "Traceback" in stderr) == (143, False)
    assert max(map(int, list_checkpoints(tmp_path))) == logged_generation
    assert f"Stopped at generation {logged_generation}." in stderr


@pytest.mark.parametrize("max_bytes", [3_000, 20_000], ids=["metrics", "checkpoint"])
def test_run_resumes_exactly_after_write_failure(reference_directory, tmp_path, max_bytes, monkeypatch):
    # The size limit would truncate new entries of the bytecode and compilation caches.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "inf")
    setup_code = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({max_bytes}, {max_bytes}))"
    with start_cli(*TRAIN_ARGUMENTS, "--out", tmp_path, setup_code=setup_code) as process:
        stderr = process.communicate(timeout=120)[1]
    assert (process.returncode, "Traceback" in stderr) == (1, False)
    assert str(tmp_path) in stderr.splitlines()[-1]
    assert_same_run(popjax.resume(tmp_path, progress=False).folder, reference_directory)
