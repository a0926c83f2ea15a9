"""The policies that the `policy` setting can select, and their options. Imports no JAX."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from popjax.registry import Entry, Options, Registry
from popjax.utils.setting_types import Int, LayerSizes

PoolSize = Annotated[Int, Field(ge=2, le=2**22)]
POOL_SIZES_PER_MEMBER = {"max_teams": 4, "max_programs": 16}
"""The default pools of a program graph hold at least this many items for each member."""


@dataclass(frozen=True)
class PolicyEntry(Entry):
    """Describes a policy, whose `target` takes the fields of `options` as keywords.

    The target is usually a subclass of `popjax.policies.Network`, with an attribute for each option.

    Attributes:
        genome: What a strategy must evolve for this policy: "weights" or "program graph".
    """

    genome: str = "weights"


class LinearOptions(Options, frozen=True):
    """The options of `linear`."""

    bias: bool | None = None
    """Whether layers have a bias."""


class LayerOptions(LinearOptions, frozen=True):
    """The options of `mlp`, `srn`, `gru` and `per-action`."""

    hidden: LayerSizes | None = None
    """Sizes of the hidden layers, such as 10 or 32,16."""


class ConvOptions(LayerOptions, frozen=True):
    """The options of `conv`."""

    channels: LayerSizes | None = None
    """The channel count of each convolution, such as 32,64,64."""


class GraphOptions(Options, frozen=True):
    """The options of `graph`."""

    max_teams: PoolSize | None = None
    """The capacity of the whole population's team pool."""
    max_programs: PoolSize | None = None
    """The capacity of the whole population's program pool."""
    max_team_size: PoolSize | None = None
    """The maximum number of programs in a team."""
    max_instructions: PoolSize | None = None
    """The maximum number of instructions in a program."""

    @classmethod
    def derive_defaults(cls, settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
        population = settings["population"]
        return {name: max(settings[name], size * population) for name, size in POOL_SIZES_PER_MEMBER.items()}


_NETWORKS = "popjax.policies.networks"
_DQN_SIZES = {"hidden": [512], "channels": [32, 64, 64]}
_CONV_DEFAULTS = {**_DQN_SIZES, "strategy": "open-es", "episodes": 1, "sigma": 0.02}
_NO_WRAPPERS = {"normalize": False, "sample": False}
_POOL_DEFAULTS = {"max_teams": 2048, "max_programs": 8192, "max_team_size": 200, "max_instructions": 96}

POLICIES = Registry(
    "policy",
    "popjax.policies",
    [
        PolicyEntry("linear", f"{_NETWORKS}:Linear", "One matrix", LinearOptions, {"hidden": []}),
        PolicyEntry("mlp", f"{_NETWORKS}:MLP", "Layers of tanh units, then a linear layer", LayerOptions),
        PolicyEntry("srn", f"{_NETWORKS}:SRN", "An MLP with a recurrent first hidden layer", LayerOptions),
        PolicyEntry("gru", f"{_NETWORKS}:GRU", "An MLP whose first hidden layer is a GRU", LayerOptions),
        PolicyEntry("conv", f"{_NETWORKS}:Conv", "The DQN network, for images", ConvOptions, _CONV_DEFAULTS),
        PolicyEntry(
            "per-action",
            f"{_NETWORKS}:PerAction",
            "One MLP that scores each action from that action's own inputs",
            LayerOptions,
            {"sigma": 0.1, "init_scale": 0.05},
        ),
        PolicyEntry(
            "graph",
            "popjax.policies.program_graph.actor:TangledGraph",
            "A Tangled Program Graph, for the strategy tpg",
            GraphOptions,
            dict(strategy="tpg", population=360, episodes=1, hidden=[], **_NO_WRAPPERS, **_POOL_DEFAULTS),
            genome="program graph",
        ),
    ],
)
