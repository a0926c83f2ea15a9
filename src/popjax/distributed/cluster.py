"""Starts and shuts down JAX's multi-process runtime. Only this module uses JAX's private API for that."""

import atexit
import contextlib
import os
import socket
import subprocess
import sys
from typing import Any
from urllib.parse import urlsplit

import jax

# JAX has no public function that returns the coordinator address that it derives from a launcher.
from jax._src.clusters import OmpiCluster, SlurmCluster

# `jax.distributed.initialize` refuses to run once a back end has started, and does not expose its client.
from jax._src.distributed import global_state

# JAX has no public way to make a second CPU client, or to choose the address at which Gloo listens.
from jax._src.lib import _jax, xla_client

from popjax.distributed.collectives import PROCESS_LOST_MESSAGE, ClusterProcessGroup
from popjax.distributed.process_group import get_process_group, set_process_group
from popjax_envs.validation import validate_int

MAX_PROCESS_COUNT = 2**14
JOIN_TIMEOUT_SECONDS = 300
HEARTBEAT_TIMEOUT_SECONDS = 20
SHUTDOWN_TIMEOUT_SECONDS = 10**6
"""One process may continue alone for long after the run, for example to render a replay."""


class AbortReporter:
    """Prints a message if JAX aborts this process, which it does without running Python when a peer is lost.

    A child process reads messages from a pipe, and prints the last one when the pipe closes.
    """

    SCRIPT = "import sys; last = sys.stdin.read().splitlines()[-1]; last and print(last, file=sys.stderr)"
    _child: subprocess.Popen[bytes] | None = None

    def set_message(self, message: str) -> None:
        """Replaces the message. An empty `message` prints nothing."""
        if not self._child and message:
            command = [sys.executable, "-IS", "-c", self.SCRIPT]
            self._child = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, start_new_session=True)
            atexit.register(self.set_message, "")
        if self._child and self._child.stdin:
            with contextlib.suppress(BrokenPipeError):  # A scheduler's SIGTERM reaches the child too.
                self._child.stdin.write(f"{message}\n".encode())


_abort_reporter = AbortReporter()


def join_cluster(
    coordinator: str | None = None, processes: int | None = None, process_id: int | None = None
) -> int:
    """Makes `train` and `resume` share their work with other processes.

    Call it at the start of every process. It returns when all have joined. Arguments that are None are read
    from SLURM or Open MPI. The runtime has no authentication, so use it on a trusted network only.

    Args:
        coordinator: HOST:PORT, the only address at which process 0 listens.
        processes: The number of processes.
        process_id: This process's index, from 0. Process 0 writes the run directory.

    Returns:
        This process's index.

    Raises:
        ValueError: If an argument is invalid or missing, or the processes disagree on `processes`.
    """
    if jax.distributed.is_initialized():
        raise ValueError("this process has joined a cluster already")
    if None in (coordinator, processes, process_id):
        coordinator, processes, process_id = _fill_from_launcher(coordinator, processes, process_id)
    process_count = validate_int("processes", processes, 1, MAX_PROCESS_COUNT)
    index = validate_int("process_id", process_id, 0, process_count - 1)
    coordinator, local_host = _resolve_addresses(str(coordinator), must_listen=index == 0)

    remedy = f"Start all {process_count} within {JOIN_TIMEOUT_SECONDS} s, each with a distinct process_id."
    _abort_reporter.set_message(f"popjax: process {index} could not join at {coordinator}. {remedy}")
    jax.config.update("jax_enable_preemption_service", False)  # The service would swallow SIGTERM.
    # A back end that starts before the runtime stays local. Otherwise, Gloo would connect every pair of this
    # host's CPU devices by TCP.
    jax.devices()
    global_state.initialize(
        coordinator,
        process_count,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
        initialization_timeout=JOIN_TIMEOUT_SECONDS,
        heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS,
        shutdown_timeout_seconds=SHUTDOWN_TIMEOUT_SECONDS,
    )
    remedy = "`popjax resume` continues from the last checkpoint."
    _abort_reporter.set_message(f"popjax: {PROCESS_LOST_MESSAGE}. {remedy}")
    runtime_client: Any = global_state.client
    _check_process_counts(runtime_client, process_count, index)
    cpu_client: Any = xla_client.make_cpu_client(
        asynchronous=False,
        distributed_client=runtime_client,
        node_id=index,
        num_nodes=process_count,
        num_devices=1,
        # By default Gloo listens at whatever the host name resolves to: a public address, or on Debian a
        # loopback address.
        collectives=_jax.make_gloo_tcp_collectives(runtime_client, hostname=local_host),
    )
    set_process_group(group := ClusterProcessGroup(cpu_client.devices(), index))
    group.connect()
    return index


def leave_cluster() -> None:
    """Shuts the runtime down in a process that exits without running `atexit` handlers.

    It waits for the other processes, because JAX aborts them if process 0 exits first.
    """
    if get_process_group().is_connected:
        jax.distributed.shutdown()
    _abort_reporter.set_message("")


def _fill_from_launcher(coordinator: str | None, size: int | None, rank: int | None) -> tuple[str, int, int]:
    """Returns the arguments, with each None replaced by the value from Open MPI or SLURM."""
    launcher: Any
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        # Under Open MPI 5, JAX 0.11 would need mpi4py to read the size and the rank.
        launcher, size_variable, rank_variable = OmpiCluster, "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"
        if coordinator is None and "OMPI_MCA_orte_hnp_uri" not in os.environ:
            raise ValueError("Open MPI 5 does not provide the address of process 0: give coordinator too")
    elif SlurmCluster.is_env_present():
        launcher, size_variable, rank_variable = SlurmCluster, "SLURM_NTASKS", "SLURM_PROCID"
    else:
        raise ValueError("without srun or mpirun, a cluster needs coordinator, processes and process_id")
    size = int(os.environ[size_variable]) if size is None else size
    rank = int(os.environ[rank_variable]) if rank is None else rank
    return coordinator or launcher.get_coordinator_address(None, None), size, rank


def _resolve_addresses(coordinator: str, must_listen: bool) -> tuple[str, str]:
    """Returns the coordinator's numeric IP:PORT, and the IP address at which it can reach this process."""
    try:
        url = urlsplit(f"//{coordinator.strip()}")
        if not (url.hostname and url.port):
            raise ValueError("write it as HOST:PORT, such as 10.0.0.1:7000")
        candidates = socket.getaddrinfo(url.hostname, url.port, type=socket.SOCK_STREAM)
        family, *_, address = min(candidates, key=lambda candidate: candidate[0] != socket.AF_INET)
        if (host := address[0]) in ("0.0.0.0", "::"):
            raise ValueError("give the one address of process 0 that the others can reach")
        if must_listen:  # On a port that is in use, JAX would crash or share it with another run.
            socket.create_server(address, family=family).close()
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # Selects a route, and sends nothing.
            local_host = probe.getsockname()[0]
    except (ValueError, OSError) as error:
        raise ValueError(f"coordinator = {coordinator!r:.60}: {error}") from error
    return (f"[{host}]:{url.port}" if family == socket.AF_INET6 else f"{host}:{url.port}"), local_host


def _check_process_counts(runtime_client: Any, process_count: int, index: int) -> None:
    """Raises if `process_count` differs between processes, for which JAX would time out after minutes."""
    runtime_client.key_value_set(f"popjax/processes/{index}", str(process_count))
    runtime_client.wait_at_barrier("popjax/processes", 1000 * JOIN_TIMEOUT_SECONDS)
    counts = {int(count) for _, count in runtime_client.key_value_dir_get("popjax/processes/")}
    if len(counts) > 1:
        jax.distributed.shutdown()
        _abort_reporter.set_message("")
        raise ValueError(f"the processes were started with different processes: {sorted(counts)}")
