"""The processes that take part in a run, and the collective operations between them."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")


class ClusterError(ConnectionError):
    """Another process of the cluster has failed or is unreachable."""


class ProcessGroup:
    """The group of one process, in which every collective operation is trivial.

    `join_cluster` replaces it with a subclass. Every process must call the same methods in the same order,
    inside `propagate_failures`. Values are what msgpack holds: lists, dicts, scalars and NumPy arrays.

    Attributes:
        size: The number of processes.
        index: This process's rank, from 0.
        is_connected: Whether this process has joined a cluster whose collectives still work.
        device_counts: For each process of a cluster, its number of devices by platform.
        sent_byte_count: The bytes sent so far, counted once however many processes receive them.
    """

    size: int = 1
    index: int = 0
    is_connected: bool = False
    device_counts: Sequence[Mapping[str, int]] = ()
    sent_byte_count: int = 0

    @property
    def is_primary(self) -> bool:
        """Whether this is process 0, which alone reads and writes the run directory."""
        return self.index == 0

    def propagate_failures(self) -> contextlib.AbstractContextManager[None]:
        """Opens a block that every process runs. If one raises, the others do at their next collective.

        Raises:
            ClusterError: If another process raises in the block, or is unreachable.
        """
        return contextlib.nullcontext()

    def gather(self, value: T) -> list[T]:
        """Returns every process's `value`, ordered by index."""
        return [value]

    def broadcast_from_primary(self, make_value: Callable[[], T]) -> T:
        """Returns the result of `make_value`, which only the primary process calls."""
        return make_value()

    def check_equal(self, mapping: Mapping[str, object]) -> None:
        """Checks that every process passes the same JSON-serializable `mapping`.

        Raises:
            ValueError: In every process, with the first key whose values differ.
        """

    def synchronize_state(self, state: T, *seconds: float) -> tuple[T, Sequence[float]]:
        """Returns the primary process's `state`, a pytree of arrays, and its clock readings `seconds`.

        The arrays are sent only if the processes' checksums of `state` differ.
        """
        return state, seconds


_process_group = ProcessGroup()


def get_process_group() -> ProcessGroup:
    """Returns the group of the cluster that this process has joined, or else the group of one process."""
    return _process_group


def set_process_group(group: ProcessGroup) -> None:
    """Makes `group` the result of `get_process_group`."""
    global _process_group
    _process_group = group
