"""A program graph as arrays of fixed shape, and its traversal."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from popjax.policies.actor import Decision
from popjax.policies.program_graph.programs import Programs
from popjax.types import BoolScalar, FloatScalar, HostWeights, IntScalar, WeightMatrix, Weights
from popjax.utils.flat_arrays import count_elements, flatten_arrays, unflatten_arrays
from popjax.utils.loops import get_element, get_row, run_for_loop, set_row

ARRAY_NAMES = "root", "teams.programs", "teams.size", "programs.action", "programs.code", "programs.length"
"""The stored name of each leaf of a `Graph`, in order."""


class Teams(NamedTuple):
    """One team, or a pool of teams."""

    programs: Int32[Array, "*teams slots"]
    """The indices of each team's programs. The slots from its `size` on are padding."""
    size: Int32[Array, "*teams"]


class Graph(NamedTuple):
    """Pools of teams and programs, with the root team of each member that shares them."""

    root: Int32[Array, "*members"]
    teams: Teams
    actions: Int32[Array, " programs"]
    """Each program's action index, or its pointer to a team, which is the negative value `~team_index`."""
    programs: Programs

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "Graph":
        """Builds a graph from JAX or NumPy arrays whose keys are `ARRAY_NAMES`."""
        root, team_programs, team_sizes, actions, code, lengths = (arrays[name] for name in ARRAY_NAMES)
        return cls(root, Teams(team_programs, team_sizes), actions, Programs(code, lengths))

    def flatten(self) -> Weights:
        """Returns one member as a flat vector, which can be used wherever a network's weights are."""
        return flatten_arrays(jax.tree.leaves(self))


class GraphLayout(NamedTuple):
    """The sizes of a graph's observation, action space and pools."""

    input_size: int
    action_count: int
    max_teams: int
    max_team_size: int
    max_programs: int
    max_instructions: int

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each named array."""
        team_shapes = (self.max_teams, self.max_team_size), (self.max_teams,)
        program_shapes = (self.max_programs, self.max_instructions), (self.max_programs,)
        return dict(zip(ARRAY_NAMES, [(), *team_shapes, (self.max_programs,), *program_shapes], strict=True))

    @property
    def size(self) -> int:
        """The length of a flat vector."""
        return count_elements(self.shapes)

    def unpack(self, weights: Weights | HostWeights) -> dict[str, Any]:
        """Splits a flat vector into int32 arrays. Sizes and lengths are loop bounds, so they are clipped."""
        arrays = {name: x.astype("int32") for name, x in unflatten_arrays(weights, self.shapes).items()}
        limits = {"teams.size": self.max_team_size, "programs.length": self.max_instructions}
        return arrays | {name: arrays[name].clip(0, limit) for name, limit in limits.items()}


def concatenate_graphs(layout: GraphLayout, weights: WeightMatrix) -> Graph:
    """Merges members that each have their own pools into one graph."""

    def offset_indices(member_index: IntScalar, member_weights: Weights) -> Graph:
        root, teams, actions, programs = Graph.from_arrays(layout.unpack(member_weights))
        offset = member_index * layout.max_teams
        teams = teams._replace(programs=teams.programs + member_index * layout.max_programs)
        return Graph(root + offset, teams, jnp.where(actions < 0, actions - offset, actions), programs)

    graphs = jax.vmap(offset_indices)(jnp.arange(len(weights), dtype=jnp.int32), weights)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), graphs)


class _Traversal(NamedTuple):
    action: IntScalar
    is_finite: BoolScalar
    visited_teams: Int32[Array, " words"]
    """A bit set, with 32 teams in each word."""


def traverse_graph(graph: Graph, root: IntScalar, get_bid: Callable[[IntScalar], FloatScalar]) -> Decision:
    """Follows the highest bids from the team `root` to an action.

    The first of equal bids wins. A pointer to a visited team is skipped, and a team that has only such
    pointers selects action 0.

    Returns:
        The action index, and whether no bid was NaN.
    """

    def visit_team(state: _Traversal) -> _Traversal:
        team, visited = ~state.action, state.visited_teams
        visited = set_row(visited, get_row(visited, team >> 5) | 1 << (team & 31), team >> 5)

        def compare_bid(slot: IntScalar, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            best_action, is_finite, best_bid = carry
            program = get_element(graph.teams.programs, team, slot)
            action, bid = get_row(graph.actions, program), get_bid(program)
            is_visited = (action < 0) & (get_row(visited, ~action >> 5) >> (~action & 31) & 1 == 1)
            is_best = (bid > best_bid) & ~is_visited
            best_action = jnp.where(is_best, action, best_action)
            return best_action, is_finite & ~jnp.isnan(bid), jnp.where(is_best, bid, best_bid)

        carry: tuple[Array, ...] = jnp.int32(0), state.is_finite, jnp.float32(-jnp.inf)
        action, is_finite, _ = run_for_loop(get_row(graph.teams.size, team), compare_bid, carry)
        return _Traversal(action, is_finite, visited)

    visited = jnp.zeros((len(graph.teams.size) + 31) // 32, jnp.int32)
    state = _Traversal(~root, jnp.bool_(True), visited)
    state = jax.lax.while_loop(lambda state: state.action < 0, visit_team, state)
    return state.action, state.is_finite
