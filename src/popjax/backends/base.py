"""The interface of a back end: a `Backend` turns a `RolloutSpec` into a `Rollout` with an `ExecutionPlan`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from popjax.policies import Actor, InterpretedActor
from popjax.rollout.population_reader import ROW_READER, PopulationReader
from popjax.rollout.spec import EpisodeSeeds, RolloutSpec, Scores
from popjax.types import Device, EnvParams, IntScalar, Population
from popjax.utils import host_memory

T = TypeVar("T")

DEVICE_AXIS = "devices"
"""The name of the only axis of an `ExecutionPlan`'s mesh."""
MAX_GPU_GROUP_WEIGHT_COUNT = 2**28
"""The most weights that a rollout builds at a time on a GPU."""
BYTES_PER_EPISODE = 96
"""The memory for the keys and the start value of each distinct episode."""


class BackendChoice(NamedTuple):
    """The back end that computes a run's rollouts, its device platform, and why they were selected."""

    name: str
    device: str
    reason: str

    def __str__(self) -> str:
        return f"Back end {self.name} on the {self.device.upper()}: {self.reason}"


@dataclass(frozen=True)
class ExecutionPlan:
    """Where a rollout runs. A back end's subclass adds its own schedule.

    Attributes:
        devices: The JAX devices that hold the rollout's inputs and the learner's state.
        backend: The name of the back end.
        reason: Why this back end and these devices were selected.
        max_batch_size: How many runs can share a launch under `vmap` before the devices are saturated.
    """

    devices: tuple[Device, ...]
    _: KW_ONLY
    backend: str
    reason: str = field(default="", compare=False)
    max_batch_size: int = field(default=1, compare=False)

    @property
    def backend_choice(self) -> BackendChoice:
        """The summary of this plan that a run reports."""
        return BackendChoice(self.backend, self.devices[0].platform, self.reason)

    @property
    def mesh(self) -> Mesh:
        """The devices, along `DEVICE_AXIS`."""
        return Mesh(np.array(self.devices), (DEVICE_AXIS,))

    def replicate(self, tree: PyTree) -> PyTree:
        """Copies `tree` to every device."""
        return jax.device_put(tree, NamedSharding(self.mesh, PartitionSpec()))

    def map_devices(self, function: Callable[..., T]) -> Callable[..., T]:
        """Wraps `function` to run on every device. Its arguments and its results must be replicated."""
        specs = PartitionSpec()
        return jax.shard_map(function, mesh=self.mesh, in_specs=specs, out_specs=specs, check_vma=False)

    def get_free_bytes(self) -> int:
        """Returns the memory that is available to each device."""
        if stats := self.devices[0].memory_stats():
            return stats["bytes_limit"] - stats["bytes_in_use"]
        return host_memory.get_available_bytes() // len(self.devices)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RolloutInputs:
    """The arguments of `Rollout.__call__` as one pytree. `episodes` has `episode_count` for each member."""

    population: Population
    episode_limit: IntScalar | np.int32
    params: EnvParams
    episodes: EpisodeSeeds
    reader: PopulationReader = field(metadata={"static": True})
    episode_count: int = field(metadata={"static": True})


@dataclass(frozen=True)
class Rollout(ABC):
    """A function from a population to its scores. It is hashable, so it can be a static argument of `jit`.

    Attributes:
        spec: What is computed.
        member_count: The size of the population.
        execution_plan: Where it is computed.
        is_eager: Whether it must be called with concrete arrays, outside any `jit`.
    """

    spec: RolloutSpec
    member_count: int
    execution_plan: ExecutionPlan

    is_eager: ClassVar[bool] = False

    def __call__(
        self,
        params: EnvParams,
        population: Population,
        episodes: EpisodeSeeds,
        reader: PopulationReader = ROW_READER,
        episode_limit: IntScalar | None = None,
    ) -> Scores:
        """Runs every member's episodes.

        Args:
            params: The environment's parameters.
            population: The members, in the form that `reader` reads.
            episodes: The episodes, in the order that `reader.shared_episodes` describes.
            reader: Builds the members' weights from `population`.
            episode_limit: If not None, each member runs only this many episodes, and the other scores are
                undefined. It may be traced, so that one compiled program serves several episode counts.

        Returns:
            Scores whose last two axes are members and episodes.
        """
        episode_count = len(episodes.seed) // (1 if reader.shared_episodes else self.member_count)
        limit = np.int32(episode_count) if episode_limit is None else episode_limit
        return self.compute_scores(RolloutInputs(population, limit, params, episodes, reader, episode_count))

    @abstractmethod
    def compute_scores(self, inputs: RolloutInputs) -> Scores:
        """Implements `__call__`. Each back end defines this method, and callers use `__call__`."""

    def adapt_to_shard(self, member_count: int, global_plan: ExecutionPlan) -> "Rollout":
        """Returns a copy for `member_count` members of a population whose own plan is `global_plan`."""
        return replace(self, member_count=member_count)

    @property
    def weight_copy_count(self) -> int:
        """How many members' weights a device holds. The default covers building one member at a time."""
        return 3

    def count_weight_words(self) -> int:
        """Returns how many float32 values a device holds of the members."""
        return self.spec.actor.weights_per_member * self.weight_copy_count

    def estimate_bytes(self, episode_count: int) -> int:
        """Returns the memory that each device needs to run `episode_count` episodes for each member."""
        actor = self.spec.actor
        accumulator_size = actor.input_size * sum(self.spec.accumulator_row_counts.values())
        score_size = 2 + len(self.spec.env.info_names) + accumulator_size + self.spec.summary_size
        # The scores exist twice: in job order, and by member.
        score_word_count = 2 * score_size * self.member_count * episode_count
        return 4 * (score_word_count + self.count_weight_words()) + BYTES_PER_EPISODE * episode_count


class Backend(ABC):
    """One way to compute rollouts. Back ends differ in schedule, never in logic.

    In both methods, `device` is "cpu", "gpu", or None for the back end's default.
    """

    @abstractmethod
    def find_obstacle(self, spec: RolloutSpec, params: EnvParams, device: str | None) -> str | None:
        """Returns why this back end cannot run `spec` on `device`, or None if it can.

        Only the shapes and dtypes of the environment's `params` matter.
        """

    @abstractmethod
    def make_rollout(
        self, spec: RolloutSpec, member_count: int, episode_count: int, device: str | None
    ) -> Rollout:
        """Returns a rollout that is tuned for `episode_count` episodes for each of `member_count` members.

        The caller has checked that `find_obstacle` returns None.
        """


def find_devices(device: str | None) -> list[Device]:
    """Returns the local devices of the platform `device`. None selects the GPUs if there are any."""
    if device not in (None, "cpu", "gpu"):
        raise ValueError(f"device must be 'cpu' or 'gpu', not {device!r}")
    try:
        return jax.local_devices(backend=device)
    except RuntimeError as error:
        if device != "gpu":
            raise
        message = "device is 'gpu', but JAX finds no GPU; an NVIDIA card needs popjax's `cuda` extra"
        raise ValueError(message) from error


def find_actor_devices(actor: Actor, device: str | None) -> list[Device]:
    """Like `find_devices`, but an interpreted actor gets the CPU, as its scalar loops are slow elsewhere."""
    if not isinstance(actor, InterpretedActor):
        return find_devices(device)
    if device == "gpu":
        raise ValueError("device is 'gpu', but an interpreted policy (a program graph) runs on the CPU alone")
    return find_devices("cpu")


def ceil_divide(dividend: Any, divisor: Any) -> Any:
    """Divides integers, or integer arrays, and rounds up."""
    return -(-dividend // divisor)


def choose_group_size(count: int, max_size: int) -> int | None:
    """Returns the size of the fewest equal groups, of at most `max_size`, that hold `count` items.

    The result is None if one group holds them all. A `max_size` below 1 counts as 1.
    """
    group_count = ceil_divide(count, max(1, max_size))
    return None if group_count == 1 else ceil_divide(count, group_count)
