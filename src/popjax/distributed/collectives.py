"""The process group of a cluster, whose messages travel through JAX's CPU collectives.

The default JAX back end stays local to each process (see `join_cluster`). `multihost_utils` builds its meshes
from popjax.types import Device
from that back end, so it serves here only for arrays that are already sharded over the cluster's mesh.
"""

import contextlib
import contextvars
import functools
import json
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError

import jax
import numpy as np
from flax.serialization import msgpack_restore, msgpack_serialize
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import UInt8

from popjax.distributed.process_group import ClusterError, ProcessGroup, T
from popjax.types import Device
from popjax.utils.fingerprints import compute_checksum

ByteRows = UInt8[np.ndarray, "*processes length"]

MIN_CAPACITY, MAX_CAPACITY = 120, 2**20
"""The bounds on the payload bytes that travel in the same collective as a message's header."""
FAILURE_REPORT_TIMEOUT_SECONDS = 20
"""How long a failing process waits for the others to receive its error message."""
PROCESS_LOST_MESSAGE = "the cluster has stopped, as one of its processes was killed or cut off"

_block_exited = contextvars.ContextVar[threading.Event]("block_exited")
"""Set when a `propagate_failures` block ends, so that a thread that outlives an interrupted run cannot send
messages into the next run."""


class ClusterProcessGroup(ProcessGroup):
    """The processes of a cluster.

    Args:
        devices: One CPU device of each process, ordered by process index.
        index: This process's index.
    """

    def __init__(self, devices: Sequence[Device], index: int) -> None:
        self.size, self.index, self.is_connected = len(devices), index, True
        self._sharding = NamedSharding(Mesh(np.array(devices), ("processes",)), PartitionSpec("processes"))
        self._local_device = devices[index]
        self._lock = threading.Lock()
        # Follows the last message's length, so that a message of that length takes one collective, not two.
        self._capacity = MIN_CAPACITY

    def connect(self) -> None:
        """Gathers `device_counts`. Call it at once: Gloo connects on first use, and times out after 30 s."""
        counts = {platform: jax.local_device_count(platform) for platform in ("cpu", jax.default_backend())}
        with self.propagate_failures():
            self.device_counts = self.gather(counts)

    @contextlib.contextmanager
    def propagate_failures(self) -> Iterator[None]:
        if not self.is_connected:
            raise ClusterError("the cluster has lost a process; restart all its processes")
        token = _block_exited.set(block_exited := threading.Event())
        try:
            yield
            self.gather(None)
        except BaseException as error:
            if not block_exited.is_set():
                self._report_failure(str(error) or type(error).__name__)
            raise
        finally:
            block_exited.set()
            _block_exited.reset(token)

    def gather(self, value: T) -> list[T]:
        return [msgpack_restore(message) for message in self._exchange_messages(msgpack_serialize(value))]

    def broadcast_from_primary(self, make_value: Callable[[], T]) -> T:
        message = msgpack_serialize(make_value()) if self.is_primary else b""
        length = self.gather(len(message))[0]
        with self._lock:  # The other processes contribute zeros, so the sum is the primary's message.
            return msgpack_restore(self._run_collective(message, length, sum_rows=True).tobytes())

    def check_equal(self, mapping: Mapping[str, object]) -> None:
        expected, *others = map(json.loads, self.gather(json.dumps(mapping)))
        for index, actual in enumerate(others, 1):
            for key in expected | actual:
                if (first := expected.get(key)) != (other := actual.get(key)):
                    values = f"{first!r:.60} in process 0, and {other!r:.60} in process {index}"
                    raise ValueError(f"the processes were started with different {key}: {values}")

    def synchronize_state(self, state: T, *seconds: float) -> tuple[T, Sequence[float]]:
        checksums, clock_readings = zip(*self.gather([compute_checksum(state), list(seconds)]), strict=True)
        if len(set(checksums)) > 1:
            if self.is_primary:
                _warn_once_of_divergence()
            leaves, treedef = jax.tree.flatten(state)
            primary_leaves = self.broadcast_from_primary(lambda: list(map(np.asarray, leaves)))
            state = jax.tree.unflatten(treedef, primary_leaves)
        return state, clock_readings[0]

    def _report_failure(self, reason: str) -> None:
        """Sends `reason` from a thread, because a collective has no timeout of its own."""

        def send_reason() -> None:
            with contextlib.suppress(ClusterError, CancelledError):
                self._exchange_messages(reason.encode(errors="replace"), has_failed=True)

        thread = threading.Thread(target=contextvars.copy_context().run, args=[send_reason], daemon=True)
        thread.start()
        try:
            thread.join(FAILURE_REPORT_TIMEOUT_SECONDS)
        finally:
            self.is_connected &= not thread.is_alive()

    def _exchange_messages(self, message: bytes, has_failed: bool = False) -> list[bytes]:
        """All-gathers messages of any length, and raises a ClusterError if any process sets `has_failed`."""
        with self._lock:
            if _block_exited.get().is_set():
                raise CancelledError
            capacity = self._capacity
            header = np.array([len(message) << 1 | has_failed], "<i8").tobytes()
            rows = self._run_collective(header + message[:capacity], len(header) + capacity)
            headers, payloads = np.hsplit(rows, [len(header)])
            lengths, failure_flags = np.divmod(headers.copy().view("<i8").ravel(), 2)
            if (overflow_length := int(lengths.max()) - capacity) > 0:
                payloads = np.hstack([payloads, self._run_collective(message[capacity:], overflow_length)])
            self._capacity = int(np.clip(lengths.max(), MIN_CAPACITY, MAX_CAPACITY))
            messages = [payload[:length].tobytes() for payload, length in zip(payloads, lengths, strict=True)]
            if failure_flags.any():
                _block_exited.get().set()
                index = failure_flags.argmax()
                raise ClusterError(f"process {index} of the cluster stopped: {messages[index].decode()}")
            return messages

    def _run_collective(self, message: bytes, length: int, sum_rows: bool = False) -> ByteRows:
        """Returns a row for each process's `message`, zero-padded to `length`, or the sum of those rows."""
        row = jax.device_put(np.frombuffer(message.ljust(length, b"\0"), np.uint8)[None], self._local_device)
        rows = jax.make_array_from_single_device_arrays((self.size, length), self._sharding, [row])
        self.sent_byte_count += length
        try:
            return process_allgather(rows.sum(axis=0, dtype=np.uint8) if sum_rows else rows, tiled=True)
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            self.is_connected = False
            _block_exited.get().set()
            raise ClusterError(PROCESS_LOST_MESSAGE) from error


@functools.cache
def _warn_once_of_divergence() -> None:
    message = "the processes round differently, so process 0 broadcasts its state when theirs has diverged"
    warnings.warn(f"{message}; identical processors and core counts would avoid that", stacklevel=1)
