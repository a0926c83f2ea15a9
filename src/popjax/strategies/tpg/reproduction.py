"""Refills the population with mutated clones, each of which behaves differently from every other team.

Teams and programs are immutable after the generation that creates them: a child mutates copies. Pointers lead
only to older teams, so the graph stays acyclic.
"""

from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32

from popjax.policies.program_graph.graph import Graph, Teams, traverse_graph
from popjax.policies.program_graph.programs import Programs, compute_bid, remove_introns
from popjax.strategies.registry import MIN_TEAM_SIZE
from popjax.strategies.tpg import base, mutation, selection
from popjax.strategies.tpg.primitives import Condition, HashKey, Index, Stack
from popjax.utils.loops import get_element, get_row, run_for_loop, run_if, set_row

TableT = TypeVar("TableT", Programs, Teams)


class ProgramPool(NamedTuple):
    """The programs of all teams.

    Attributes:
        genes: The programs with their introns, which a later mutation may activate.
        effective: The programs without introns.
        actions: Each program's action, or the bitwise complement of the team that it points to.
        bids: Each program's bid on each profile observation.
        free_indices: The unused rows.
        overflow_count: The number of programs that were not created because the pool was full.
    """

    genes: Programs
    effective: Programs
    actions: Int32[Array, " programs"]
    bids: Float32[Array, "programs observations"]
    free_indices: Stack
    overflow_count: Int32[Array, ""]


class ReproductionState(NamedTuple):
    """The population while children are added.

    Attributes:
        profiles: The behavior hash of each live team.
        duplicate_count: The number of children whose last attempt still had another team's profile.
    """

    pool: ProgramPool
    teams: Teams
    free_teams: Stack
    roots: Stack
    profiles: Stack
    duplicate_count: Int32[Array, ""]


Offspring = tuple[Stack, ProgramPool]
"""The program indices of a child, and the pool that holds those programs."""


class _Attempt(NamedTuple):
    attempt_count: Int32[Array, ""]
    is_duplicate: Bool[Array, ""]
    profile: Int32[Array, ""]
    child: Offspring
    teams: Teams


class ReproductionOperator(NamedTuple):
    """Creates the children of one generation. Its fields are constant during that generation.

    Attributes:
        settings: The strategy, with its probabilities as float32 scalars.
        mutation_count: The number of mutations in each attempt at a child.
        observations: The observations that define a team's profile.
        pointer_targets: The teams that a new pointer may lead to.
        surviving: The teams and programs that remain from earlier generations.
        surviving_programs: The indices at which `surviving.programs` is true.
    """

    settings: base.TPGSettings
    mutation_count: Int32[Array, ""]
    observations: Float32[Array, "inputs observations"]
    parents: Stack
    pointer_targets: Stack
    surviving: selection.ReachableSet
    surviving_programs: Stack

    def refill_roots(self, key: HashKey, graph: Graph, genes: Programs, roots: Stack) -> ReproductionState:
        """Adds children until `roots` is full or no team is free."""

        def store_bids(index: Index, bids: Array) -> Array:
            program = self.surviving_programs.get_item(index)
            return set_row(bids, compute_bid(graph.programs, program, self.observations), program)

        def push_profile(index: Index, profiles: Stack) -> Stack:
            return profiles.push(_compute_profile(pool, graph.teams, surviving_teams.get_item(index)))

        layout, zero = self.settings.layout, jnp.int32(0)
        bids = jnp.zeros((layout.max_programs, self.observations.shape[1]), jnp.float32)
        bids = run_for_loop(self.surviving_programs.size, store_bids, bids)
        free_indices = Stack.from_mask(~self.surviving.programs)
        pool = ProgramPool(genes, graph.programs, graph.actions, bids, free_indices, overflow_count=zero)
        surviving_teams = Stack.from_mask(self.surviving.teams)
        profiles = run_for_loop(surviving_teams.size, push_profile, Stack.make_empty(layout.max_teams))
        free_teams = Stack.from_mask(~self.surviving.teams)
        return jax.lax.while_loop(
            lambda state: (state.roots.size < len(roots.items)) & (state.free_teams.size > 0),
            lambda state: self._add_child(key.fold_in(state.free_teams.size), state),
            ReproductionState(pool, graph.teams, free_teams, roots, profiles, duplicate_count=zero),
        )

    def _add_child(self, key: HashKey, state: ReproductionState) -> ReproductionState:
        parent_key, mutation_key = key.split(2)
        free_teams, child_index = state.free_teams.pop()

        def run_attempt(previous: _Attempt) -> _Attempt:
            def mutate_child(index: Index, child: Offspring) -> Offspring:
                return self._mutate_team(mutation_key.fold_in(previous.attempt_count).fold_in(index), *child)

            team, pool = run_for_loop(self.mutation_count, mutate_child, previous.child)
            teams = _set_entry(previous.teams, Teams(*team), child_index)
            profile = _compute_profile(pool, teams, child_index)
            attempt_count, is_duplicate = previous.attempt_count + 1, state.profiles.find_index(profile) >= 0
            return _Attempt(attempt_count, is_duplicate, profile, (team, pool), teams)

        clone = Stack(*_get_entry(state.teams, self.parents.sample_item(parent_key)))
        _, is_duplicate, profile, (team, pool), teams = jax.lax.while_loop(
            lambda attempt: (attempt.attempt_count < self.settings.attempts) & attempt.is_duplicate,
            run_attempt,
            _Attempt(jnp.int32(0), jnp.bool_(True), jnp.int32(0), (clone, state.pool), state.teams),
        )

        def remove_referenced_root(slot: Index, roots: Stack) -> Stack:
            action = get_row(pool.actions, team.get_item(slot))
            may_be_root = (action < 0) & ~get_row(self.surviving.referenced_teams, ~action)
            search_size = jnp.where(may_be_root, roots.size, 0)  # A size of 0 skips the linear search.
            index = roots._replace(size=search_size).find_index(~action)
            return roots.remove(index, index >= 0)

        roots = run_for_loop(team.size, remove_referenced_root, state.roots).push(child_index)
        profiles, duplicate_count = state.profiles.push(profile), state.duplicate_count + is_duplicate
        return ReproductionState(pool, teams, free_teams, roots, profiles, duplicate_count)

    def _mutate_team(self, key: HashKey, team: Stack, pool: ProgramPool) -> Offspring:
        """The team keeps at least `MIN_TEAM_SIZE` programs, one of which has an atomic action.

        A program that this child created is not shared, so it is mutated in place and needs no new row.
        """
        add_key, program_key, delete_key, create_key, slots_key = key.split(5)
        program = self.surviving_programs.sample_item(program_key)
        is_added = add_key.sample_bernoulli(self.settings.add_program) & (team.find_index(program) < 0)
        team, pool = self._delete_program(delete_key, team.push(program, is_added), pool)
        is_growing = create_key.sample_bernoulli(self.settings.new_program)
        is_growing &= team.size < len(team.items)

        def mutate_slot(slot: Index, child: Offspring) -> Offspring:
            (team, pool), (apply_key, write_key) = child, slots_key.fold_in(slot).split(2)
            is_new = slot == team.size
            is_selected = is_new | apply_key.sample_bernoulli(self.settings.mutate_program)
            needs_row = is_new | get_row(self.surviving.programs, team.get_item(slot))
            overflows = is_selected & needs_row & (pool.free_indices.size == 0)
            child = team, pool._replace(overflow_count=pool.overflow_count + overflows)
            write_program = partial(self._write_program, write_key, slot, needs_row)
            return run_if(is_selected & ~overflows, write_program, child)

        return run_for_loop(team.size + is_growing, mutate_slot, (team, pool))

    def _delete_program(self, key: HashKey, team: Stack, pool: ProgramPool) -> Offspring:
        apply_key, slot_key = key.split(2)
        slot = slot_key.sample_int(team.size)
        is_removable = (team.size > MIN_TEAM_SIZE) & _has_other_atomic_action(pool, team, slot)
        is_applied = apply_key.sample_bernoulli(self.settings.delete_program) & is_removable
        program = team.get_item(slot)
        is_freed = is_applied & ~get_row(self.surviving.programs, program)
        free_indices = pool.free_indices.push(program, is_freed)
        return team.remove(slot, is_applied), pool._replace(free_indices=free_indices)

    def _write_program(self, key: HashKey, slot: Index, needs_row: Condition, child: Offspring) -> Offspring:
        """Mutates the program in `slot`, or appends a random one if `slot` equals the team's size."""
        (team, pool), (code_key, resample_key, action_key, pointer_key, target_key) = child, key.split(5)
        is_new, old_index = slot == team.size, team.get_item(slot)
        layout, old_genes = self.settings.layout, _get_entry(pool.genes, old_index)
        mutate = partial(mutation.mutate_program, code_key, self.settings)
        genes = jax.lax.cond(is_new, lambda _: mutation.sample_program(code_key, layout), mutate, old_genes)
        may_point = ~is_new & (self.pointer_targets.size > 0) & _has_other_atomic_action(pool, team, slot)
        is_pointer = pointer_key.sample_bernoulli(self.settings.team_pointer) & may_point
        pointer = ~self.pointer_targets.sample_item(target_key)
        sampled_action = jnp.where(is_pointer, pointer, action_key.sample_int(layout.action_count))
        is_resampled = is_new | resample_key.sample_bernoulli(self.settings.mutate_action)
        action = jnp.where(is_resampled, sampled_action, get_row(pool.actions, old_index))

        free_indices, free_index = pool.free_indices.pop(needs_row)
        index = jnp.where(needs_row, free_index, old_index)
        effective = _set_entry(pool.effective, remove_introns(genes), index)
        bids = set_row(pool.bids, compute_bid(effective, index, self.observations), index)
        genes, actions = _set_entry(pool.genes, genes, index), set_row(pool.actions, action, index)
        team = Stack(set_row(team.items, index, slot), team.size + is_new)
        return team, ProgramPool(genes, effective, actions, bids, free_indices, pool.overflow_count)


def _get_entry(table: TableT, index: Index) -> TableT:
    return jax.tree.map(lambda rows: get_row(rows, index), table)


def _set_entry(table: TableT, entry: TableT, index: Index) -> TableT:
    return jax.tree.map(lambda rows, row: set_row(rows, row, index), table, entry)


def _has_other_atomic_action(pool: ProgramPool, team: Stack, slot: Index) -> Bool[Array, ""]:
    """Returns whether a program outside `slot` has an action that is not a pointer."""

    def should_skip(index: Index) -> Bool[Array, ""]:
        return (index < team.size) & ((index == slot) | (get_row(pool.actions, team.get_item(index)) < 0))

    return jax.lax.while_loop(should_skip, lambda index: index + 1, jnp.int32(0)) < team.size


def _compute_profile(pool: ProgramPool, teams: Teams, team_index: Index) -> Int32[Array, ""]:
    """Returns a hash of the team's actions on the profile observations."""
    graph = Graph(team_index, teams, pool.actions, pool.effective)

    def hash_action(column: Index, digest: HashKey) -> HashKey:
        action, _ = traverse_graph(graph, team_index, lambda program: get_element(pool.bids, program, column))
        return digest.fold_in(action)

    return run_for_loop(pool.bids.shape[1], hash_action, HashKey(jnp.uint32(0))).bits.astype(jnp.int32)
