"""Compares clusters of real processes on the loopback address with a single process."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import psutil
import pytest

import popjax
from popjax.backends.host.worker_pool import keep_worker_pool
from popjax.distributed import cluster
from popjax.storage.metrics import read_history
from tests.distributed.cluster_process import RUN_SETTINGS, UNEVEN_SHARDS
from tests.runs import FREQUENT_CHECKPOINT_SCRIPT, assert_same_run, list_checkpoints, wait_for_new_checkpoint

ROOT = Path(__file__).parents[2]
UNEVEN_SHARDS_FLAGS = [
    f"--{name.replace('_', '-')}={UNEVEN_SHARDS[name]}"
    for name in ("population", "validate_every", "validation_episodes", "test_episodes")
]
ENDLESS_TRAIN_COMMAND = "train", "cartpole", *UNEVEN_SHARDS_FLAGS, "--generations", 10**6
SLURM_PORTS = range(2**16 - 2**12, 2**16)
"""JAX indexes this range with the job ID, modulo its length, to choose the coordinator's port."""


class ClusterResults(NamedTuple):
    reference_directory: Path
    process_directories: list[Path]
    reports: list[dict]


def find_free_port(candidates=(0,)):
    for port in candidates:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)) as server:
            return server.getsockname()[1]
    raise OSError(f"every port in {candidates} is in use")


@contextlib.contextmanager
def start_processes(commands, variables=None):
    """Starts Python with each command's arguments, and kills the processes when the block ends."""
    with contextlib.ExitStack() as stack:
        processes = []
        for index, command in enumerate(commands):
            environment = os.environ | (variables[index] if variables else {})
            options = {"stderr": subprocess.PIPE, "text": True, "cwd": ROOT, "env": environment}
            process = stack.enter_context(subprocess.Popen([sys.executable, *map(str, command)], **options))
            stack.callback(process.kill)
            processes.append(process)
        yield processes


def start_cli_cluster(*arguments, process_counts=(2, 2)):
    command = "-c", FREQUENT_CHECKPOINT_SCRIPT, *arguments, "--coordinator", f"127.0.0.1:{find_free_port()}"
    return start_processes(
        [*command, "--processes", count, "--process-id", index] for index, count in enumerate(process_counts)
    )


def wait_for_exit(processes):
    """Returns the exit codes and the standard error texts."""
    messages = [process.communicate(timeout=240)[1] for process in processes]
    return [process.returncode for process in processes], messages


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Trains the reference runs in this process, and then runs `cluster_process` on three processes."""
    directory = tmp_path_factory.mktemp("cluster")
    with keep_worker_pool(max_workers=1):
        for name, settings in RUN_SETTINGS.items():
            popjax.train(out=directory / "reference" / name, **settings)
    popjax.train(out=directory / "0" / "resumed", **UNEVEN_SHARDS | {"generations": 2})
    command = "-m", "tests.distributed.cluster_process", directory, f"127.0.0.1:{find_free_port()}"
    with start_processes([*command, index] for index in range(3)) as processes:
        exit_codes, messages = wait_for_exit(processes)
    assert exit_codes == [0, 0, 0], messages
    return ClusterResults(
        reference_directory=directory / "reference",
        process_directories=[directory / str(index) for index in range(3)],
        reports=[json.loads((directory / f"{index}.json").read_text()) for index in range(3)],
    )


@pytest.mark.parametrize("name", RUN_SETTINGS)
def test_cluster_run_equals_single_process_run(results, name):
    assert_same_run(results.process_directories[0] / name, results.reference_directory / name)


def test_single_process_run_resumes_on_cluster(results):
    assert_same_run(results.process_directories[0] / "resumed", results.reference_directory / "uneven-shards")


def test_only_primary_process_writes_files(results):
    assert [path for directory in results.process_directories[1:] for path in directory.iterdir()] == []


def test_processes_listen_only_at_coordinator_host(results):
    ips = {ip.removeprefix("::ffff:") for report in results.reports for ip in report["listening_ips"]}
    assert ips == {"127.0.0.1"}


def test_sent_bytes_are_independent_of_policy_size(results):
    byte_counts = results.reports[0]["sent_bytes"]
    assert byte_counts["simulator"] == byte_counts["wide-simulator"]
    assert min(byte_counts["simulator"]) < 2500  # A generation without a validation.


def test_diverged_state_is_synchronized(results):
    assert_same_run(
        results.process_directories[0] / "diverged", results.reference_directory / "uneven-shards"
    )
    assert results.reports[0]["diverged_weights"] == results.reports[2]["diverged_weights"]
    assert results.reports[0]["divergence_warning_count"] == 1


def test_errors_propagate_to_every_process(results):
    for errors in (report["errors"] for report in results.reports):
        assert "different seed: 0 in process 0, and 1 in process 2" in errors["mismatch"]
        assert "evolutionary strategy" in errors["a2c"]
        assert "division by zero" in errors["callback"]
        assert "already holds a run" in errors["existing_run"]
    assert "process 1 of the cluster stopped" in results.reports[2]["errors"]["callback"]
    assert (results.process_directories[0] / "failure" / "checkpoints" / "1").exists()
    assert not (results.process_directories[0] / "mismatch").exists()


def test_killed_process_is_reported_and_run_resumes_exactly(tmp_path):
    out = tmp_path / "run"
    for killed_index, command in (1, (*ENDLESS_TRAIN_COMMAND, "--out", out)), (0, ("resume", out)):
        with start_cli_cluster(*command) as processes:
            wait_for_new_checkpoint(processes[0], out)
            processes[killed_index].kill()
            (exit_code,), (message,) = wait_for_exit([processes[1 - killed_index]])
        assert exit_code != 0
        assert "one of its processes was killed" in message
        assert "popjax resume" in message
        assert "Traceback" not in message
    generation_count = 3 + max(map(int, list_checkpoints(out)))
    popjax.resume(out, generations=generation_count, progress=False)
    popjax.train(out=tmp_path / "reference", **UNEVEN_SHARDS | {"generations": generation_count})
    assert_same_run(out, tmp_path / "reference")


def test_sigterm_to_any_or_all_processes_saves_every_logged_generation(tmp_path):
    commands = (*ENDLESS_TRAIN_COMMAND, "--out", tmp_path), ("resume", tmp_path)
    for command, signaled_indices in zip(commands, ([1, 0], [1]), strict=True):
        with start_cli_cluster(*command) as processes:
            wait_for_new_checkpoint(processes[0], tmp_path)
            for index in signaled_indices:  # A scheduler signals the descendants too.
                parent = psutil.Process(processes[index].pid)
                for process in [*parent.children(recursive=True), parent]:
                    process.terminate()
            exit_codes, messages = wait_for_exit(processes)
        saved_generation = max(map(int, list_checkpoints(tmp_path)))
        expected_codes = [128 + signal.SIGTERM if index in signaled_indices else 1 for index in (0, 1)]
        assert exit_codes == expected_codes, messages
        assert f"Stopped at generation {saved_generation}." in messages[0]
        assert "Traceback" not in "".join(messages)
        assert len(read_history(tmp_path)) == saved_generation


def test_cluster_flag_reads_slurm_variables(results, tmp_path):
    job_id = SLURM_PORTS.index(find_free_port(SLURM_PORTS))
    job = {"SLURM_JOB_ID": str(job_id), "SLURM_STEP_NODELIST": "127.0.0.1,127.0.0.1", "SLURM_NTASKS": "2"}
    variables = [job | {"SLURM_PROCID": index, "SLURM_LOCALID": index} for index in "01"]
    flags = "--cluster", *UNEVEN_SHARDS_FLAGS, "--generations", 5, "--out", tmp_path
    with start_processes([["-m", "popjax", "train", "cartpole", *flags]] * 2, variables) as processes:
        exit_codes, messages = wait_for_exit(processes)
    assert exit_codes == [0, 0], messages
    assert_same_run(tmp_path, results.reference_directory / "uneven-shards")


def test_mismatched_process_counts_are_rejected(tmp_path):
    with start_cli_cluster("train", "cartpole", "--out", tmp_path, process_counts=(2, 3)) as processes:
        exit_codes, messages = wait_for_exit(processes)
    assert exit_codes == [1, 1]
    assert all("different processes: [2, 3]" in message for message in messages)


def test_training_opens_no_socket_without_cluster_flags(tmp_path, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "1")
    initial_connections, connections = psutil.Process().net_connections(), []
    popjax.train(
        out=tmp_path,
        callback=lambda _: connections.extend(psutil.Process().net_connections()),
        **UNEVEN_SHARDS,
    )
    assert set(connections) <= set(initial_connections)
    assert not jax.distributed.is_initialized()


def test_open_mpi_provides_ranks_and_before_version_5_the_coordinator(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "1")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_RANK", "0")
    assert cluster._fill_from_launcher("127.0.0.1:7000", None, None) == ("127.0.0.1:7000", 4, 1)
    with pytest.raises(ValueError, match="give coordinator too"):
        cluster._fill_from_launcher(None, None, None)
    monkeypatch.setenv("OMPI_MCA_orte_hnp_uri", "4096.0;tcp://127.0.0.1:34911")
    assert cluster._fill_from_launcher(None, None, None) == ("127.0.0.1:61441", 4, 1)


@pytest.mark.parametrize(
    "coordinator", ["127.0.0.1", "127.0.0.1:port", "127.0.0.1:70000", "0.0.0.0:7000", ":7000"]
)
def test_invalid_coordinator_is_rejected_before_a_socket_opens(coordinator, monkeypatch):
    monkeypatch.setattr(socket, "socket", lambda *_: pytest.fail("opened a socket"))
    with pytest.raises(ValueError, match="coordinator = "):
        cluster._resolve_addresses(coordinator, must_listen=True)


def test_port_in_use_is_rejected():
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(ValueError, match="in use"):
        cluster._resolve_addresses(f"127.0.0.1:{server.getsockname()[1]}", must_listen=True)
