"""How a rollout reads the population and the episodes that it is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from jaxtyping import Array, Int32, PyTree

from popjax.policies.low_rank import LowRankMembers
from popjax.types import Population, Weights
from popjax.utils.loops import get_row

BuildMember = Callable[[Population, Int32[Array, ""]], Weights]
"""Maps a population and a member's index to that member's weights."""
GatherMembers = Callable[[Population, Int32[Array, " selected"]], Population]
"""Maps a population and indices to those members, in the form that `Actor.stack_members` returns."""
GatherFactors = Callable[[Population, Int32[Array, " selected"]], LowRankMembers]
"""Maps a population and indices to those members, in the layout `RolloutSpec.low_rank_layout`."""


class PopulationReader(NamedTuple):
    """Describes the layout of a rollout's inputs. It is hashable, so it can be a static argument of `jit`.

    Attributes:
        build_member: Builds one member's weights.
        gather_members: If not None, selects members that share their arrays, without building each.
        shared_episodes: Whether all members run the same episodes. If not, the episodes are a flattened
            [episodes, members] table.
        gather_factors: If not None, selects low-rank members, for a back end that does not build each.
    """

    build_member: BuildMember = get_row
    gather_members: GatherMembers | None = None
    shared_episodes: bool = True
    gather_factors: GatherFactors | None = None

    def make_shard_reader(self) -> "PopulationReader":
        """Returns the reader of a shard, which is a pair of a population and the indices of some members."""
        return self._replace(
            build_member=_ShardReader(self.build_member),
            gather_members=self.gather_members and _ShardReader(self.gather_members),
            gather_factors=self.gather_factors and _ShardReader(self.gather_factors),
        )


ROW_READER = PopulationReader()
"""Reads a row of weights for each member, and gives all members the same episodes."""


@dataclass(frozen=True)
class _ShardReader:
    """Unlike a closure, it compares by value, so equal readers share compiled code."""

    read: BuildMember | GatherMembers | GatherFactors

    def __call__(self, shard: tuple[Population, Int32[Array, " shard"]], index: Array) -> PyTree:
        population, member_indices = shard
        return self.read(population, member_indices[index])
