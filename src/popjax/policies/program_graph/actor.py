"""A Tangled Program Graph as a policy."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32, PRNGKeyArray

from popjax.backends.compilation import compile_as_single_kernel
from popjax.policies import actions
from popjax.policies.actions import ActionKind, Bounds, Choices, LaneFlags
from popjax.policies.actor import ActorOutput, ActorState, Decision, HostArrays, InterpretedActor
from popjax.policies.layers import Affine, Shape, affine
from popjax.policies.program_graph import pruning
from popjax.policies.program_graph.graph import Graph, GraphLayout, concatenate_graphs, traverse_graph
from popjax.policies.program_graph.programs import MAX_INPUTS, compute_bid
from popjax.policies.registry import GraphOptions
from popjax.types import HostWeights, IntScalar, NamedArrays, Observations, WeightMatrix, Weights
from popjax.utils.loops import get_row
from popjax.utils.model_validation import validate_attributes

MAX_BUTTONS = 24
"""Each combination of buttons is one action, whose index a float32 must hold exactly."""
MAX_ACTIONS = 2**MAX_BUTTONS
MAX_POOL_ELEMENTS = 2**26


@dataclass(frozen=True)
class TangledGraph:
    """A policy of teams of programs, in which the program with the highest bid selects the action.

    Attributes:
        max_teams: The capacity of the team pool, which the whole population shares.
        max_programs: The capacity of the program pool, which the whole population shares.
        max_team_size: The maximum number of programs in a team.
        max_instructions: The maximum number of instructions in a program.
    """

    max_teams: int = 2048
    max_programs: int = 8192
    max_team_size: int = 200
    max_instructions: int = 96

    def __post_init__(self) -> None:
        validate_attributes(GraphOptions, self)
        element_count = self.max_teams * self.max_team_size + self.max_programs * self.max_instructions
        if element_count > MAX_POOL_ELEMENTS:
            raise ValueError(
                "max_teams times max_team_size, plus max_programs times max_instructions, "
                f"must be at most {MAX_POOL_ELEMENTS:,}, not {element_count:,}"
            )


def _get_radices(action_kind: ActionKind, output_size: int) -> list[int]:
    """Returns the number of values that each element of a discrete action can take."""
    heads = actions.get_heads(action_kind, output_size)
    return [radix for kind, size in heads for radix in ([size] if kind == "choice" else [2] * size)]


def _split_digits(choice: Choices, radices: list[int]) -> list[Choices]:
    return [choice // math.prod(radices[i + 1 :]) % radix for i, radix in enumerate(radices)]


def _find_legal_value(observation: Observations, mask_start: int, count: int, value: IntScalar) -> IntScalar:
    """Returns the first of `count` values from `value` on whose flag is set, or `value` if none is."""

    def is_illegal(index: IntScalar) -> Array:
        return (index < value + count) & ~(get_row(observation, mask_start + index % count) > 0)

    return jax.lax.while_loop(is_illegal, lambda index: index + 1, value) % count


@dataclass(frozen=True)
class GraphActor(InterpretedActor):
    """The actor of a `TangledGraph`. Its weights are the flattened arrays of a `Graph`.

    Attributes:
        mask_start: The index in an observation of the action mask, or None. An illegal choice is replaced by
            the next legal one, in cyclic order.
    """

    layout: GraphLayout
    output_size: int
    action_kind: ActionKind
    bounds: Bounds = ()
    normalize: bool = False
    mask_start: int | None = None

    @classmethod
    def from_graph(
        cls,
        graph: TangledGraph,
        shape: Shape,
        output_size: int,
        action_kind: ActionKind,
        mask_start: int | None = None,
    ) -> Self:
        """Binds `graph` to observations of `shape` and to an action space.

        Raises:
            ValueError: If an action is continuous, or an instruction or an action index cannot be encoded.
        """
        if actions.count_continuous_outputs(action_kind, output_size):
            raise ValueError("a program graph chooses among actions, and this environment's are continuous")
        if action_kind == "buttons" and output_size > MAX_BUTTONS:
            raise ValueError(f"a program graph can press at most {MAX_BUTTONS} buttons, not {output_size}")
        if (input_size := math.prod(shape)) > MAX_INPUTS:
            raise ValueError(f"a program graph can read at most {MAX_INPUTS:,} inputs, not {input_size:,}")
        if (action_count := math.prod(_get_radices(action_kind, output_size))) > MAX_ACTIONS:
            raise ValueError(f"a program graph has at most {MAX_ACTIONS:,} actions, not {action_count:,}")
        layout = GraphLayout(input_size, action_count, **asdict(graph))
        return cls(layout, output_size, action_kind, mask_start=mask_start)

    @property
    def input_shape(self) -> Shape:
        return (self.layout.input_size,)

    @property
    def weight_shapes(self) -> dict[str, Shape]:
        return self.layout.shapes

    @property
    def search_space(self) -> GraphLayout:
        return self.layout

    def init_module_weights(self, key: PRNGKeyArray) -> Weights:
        """Returns the empty graph."""
        return jnp.zeros(self.weight_count, jnp.float32)

    def unpack_weights(self, weights: Weights | HostWeights) -> dict[str, Any]:
        return self.layout.unpack(weights)

    def stack_members(self, weights: WeightMatrix) -> Graph:
        return concatenate_graphs(self.layout, weights)

    def get_roots(self, pool: Graph) -> Int32[Array, " members"]:
        return pool.root

    def act(
        self, arrays: NamedArrays, state: ActorState, observation: Observations, affine: Affine = affine
    ) -> ActorOutput:
        graph = Graph.from_arrays(arrays)
        choice, is_finite = compile_as_single_kernel(self.compute_choice)(graph, graph.root, observation)
        return self.decode_choice(choice, is_finite, state)

    def compute_choice(self, pool: Graph, root: IntScalar, observation: Observations) -> Decision:
        choice, is_finite = traverse_graph(pool, root, lambda i: compute_bid(pool.programs, i, observation))
        if self.mask_start is None:
            return choice, is_finite
        radices, legal_choice = _get_radices(self.action_kind, self.output_size), jnp.int32(0)
        for index, digit in enumerate(_split_digits(choice, radices)):
            legal_digit = _find_legal_value(
                observation, self.mask_start + sum(radices[:index]), radices[index], digit
            )
            legal_choice = legal_choice * radices[index] + legal_digit
        return legal_choice, is_finite

    def decode_choice(self, choice: Choices, is_finite: LaneFlags, state: ActorState) -> ActorOutput:
        """Decodes button i from bit i, and a composite action from mixed-radix digits, the lowest last."""
        action = choice
        if self.action_kind == "buttons":
            action = jnp.stack([choice >> button & 1 == 1 for button in range(self.output_size)])
        elif self.action_kind != "choice":
            radices = _get_radices(self.action_kind, self.output_size)
            action = jnp.stack(_split_digits(choice, radices)).astype(jnp.float32)
        return ActorOutput(action, is_finite, state)

    def serialize_weights(self, weights: HostWeights) -> dict[str, np.ndarray]:
        return pruning.prune_graph(self.unpack_weights(weights))

    def can_deserialize(self, arrays: HostArrays) -> bool:
        return pruning.is_valid_graph(arrays, self.layout)

    def deserialize_weights(self, arrays: HostArrays) -> HostWeights:
        return super().deserialize_weights(pruning.pad_graph(arrays, self.layout))

    def describe(self, weights: HostWeights) -> str:
        """Returns the size of the pruned graph, such as "1 team, 3 programs, 12 instructions"."""
        arrays = self.serialize_weights(weights)
        lengths = arrays["programs.length"]
        counts = {"team": len(arrays["teams.size"]), "program": len(lengths), "instruction": lengths.sum()}
        return ", ".join(f"{count:,} {noun}{'' if count == 1 else 's'}" for noun, count in counts.items())
