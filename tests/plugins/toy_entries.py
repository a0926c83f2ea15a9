"""The registry entries that a third-party package exports through its entry points."""

from typing import Annotated

from pydantic import Field

from popjax.envs.registry import EnvEntry, LibraryOptions
from popjax.policies.registry import PolicyEntry
from popjax.registry import Options
from popjax.strategies.registry import StrategyEntry


class EliteMeanOptions(Options):
    step_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    """The fraction of the distance to the elite's mean that one update covers."""


class ReluOptions(Options):
    width: Annotated[int, Field(ge=1)] | None = None
    """The number of hidden units."""


STRATEGY = StrategyEntry("external-es", "toy_strategy:EliteMean", "An external strategy", EliteMeanOptions)
POLICY = PolicyEntry("external-net", "toy_network:ReluNetwork", "An external network", ReluOptions)
ENV = EnvEntry("external:ID", "toy_library:CorridorAdapter", "An external library", LibraryOptions)
