"""Selects the teams that survive a generation."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from popjax.backends.compilation import compile_as_single_kernel
from popjax.policies.program_graph.graph import Graph
from popjax.strategies.tpg.primitives import Index, Stack
from popjax.utils.loops import get_element, get_row, run_for_loop, set_row

TeamMask = Bool[Array, " teams"]
TeamIndices = Int32[Array, " selected"]
TeamScores = Float32[Array, " teams"]
TraversalCarry = tuple[Stack, Bool[Array, " programs"], TeamMask]
"""The teams left to visit, the programs reached, and the teams that a reached program points to."""


class ReachableSet(NamedTuple):
    """Masks of the reachable teams and programs, and of the teams that those programs point to."""

    teams: TeamMask
    programs: Bool[Array, " programs"]
    referenced_teams: TeamMask


@compile_as_single_kernel
def find_reachable(graph: Graph, start_mask: TeamMask) -> ReachableSet:
    """Returns everything that is reachable from the teams in `start_mask`, including those teams."""

    def has_pending(carry: TraversalCarry) -> Bool[Array, ""]:
        pending, _, _ = carry
        return pending.size > 0

    def visit_team(carry: TraversalCarry) -> TraversalCarry:
        pending, programs, referenced = carry
        pending, team = pending.pop()

        def visit_program(slot: Index, carry: TraversalCarry) -> TraversalCarry:
            pending, programs, referenced = carry
            program = get_element(graph.teams.programs, team, slot)
            target = ~get_row(graph.actions, program)
            is_pointer, was_referenced = target >= 0, get_row(referenced, target)
            pending = pending.push(target, is_pointer & ~was_referenced & ~get_row(start_mask, target))
            programs = set_row(programs, jnp.bool_(True), program)
            return pending, programs, set_row(referenced, was_referenced | is_pointer, target)

        return run_for_loop(get_row(graph.teams.size, team), visit_program, (pending, programs, referenced))

    carry = Stack.from_mask(start_mask), jnp.zeros(len(graph.actions), bool), jnp.zeros_like(start_mask)
    _, programs, referenced = lax.while_loop(has_pending, visit_team, carry)
    return ReachableSet(start_mask | referenced, programs, referenced)


def make_team_mask(teams: TeamIndices, max_teams: int) -> TeamMask:
    """Returns a mask of length `max_teams` that is true at the indices `teams`."""
    return jnp.zeros(max_teams, bool).at[teams].set(True)


def select_roots(
    graph: Graph, is_alive: TeamMask, ranking: TeamIndices, survivor_count: int, scores: TeamScores
) -> Stack:
    """Returns the survivors, then the teams that become roots as only eliminated roots pointed to them.

    Those teams fill at most half of the vacancies, in order of `scores`, so that children get the rest.
    `ranking` lists the current roots from best to worst.
    """
    is_kept = is_alive & ~make_team_mask(ranking[survivor_count:], len(is_alive))
    is_unreferenced = is_kept & ~find_reachable(graph, is_kept).referenced_teams
    is_new_root = is_unreferenced & ~make_team_mask(ranking, len(is_alive))
    vacancy_count = len(ranking) - survivor_count
    _, new_roots = lax.top_k(jnp.where(is_new_root, scores, -jnp.inf), vacancy_count)
    root_count = survivor_count + jnp.minimum(is_new_root.sum(dtype=jnp.int32), vacancy_count // 2)
    return Stack(jnp.concatenate([ranking[:survivor_count], new_roots]), root_count)
