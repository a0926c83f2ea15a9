"""Tangled Program Graphs (Kelly and Heywood, 2017), with the parameters of MacInnis (2024)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float32, Int32, PRNGKeyArray

from popjax.backends.compilation import compile_as_single_kernel
from popjax.policies.program_graph.graph import Graph, GraphLayout, Teams
from popjax.policies.program_graph.programs import Programs, remove_introns
from popjax.strategies.fitness import compute_centered_ranks, mask_failures
from popjax.strategies.registry import MIN_TEAM_SIZE
from popjax.strategies.tpg import base, mutation, reproduction
from popjax.strategies.tpg.primitives import HashKey, Index, Stack
from popjax.strategies.tpg.selection import TeamMask, TeamScores, find_reachable, make_team_mask, select_roots
from popjax.types import Fitness, IntScalar, Observations, Weights
from popjax.utils.loops import get_row
from popjax_envs.validation import validate_int

SCORE_DECAY = 0.9
"""Multiplies a team's score in each generation in which the team is evaluated."""


class TPGState(NamedTuple):
    """The state of `TPG`.

    Attributes:
        graph: All teams, with a root for each member. Its programs have only their effective instructions.
        genes: The same programs with their introns.
        is_alive: Whether each team is in use.
        scores: Each team's decayed sum of centered ranks, which is robust to one noisy episode.
        best_team: The survivor with the highest score.
        observations: The observations that define a team's profile.
        generation: The number of finished generations.
        metrics: The result of `TPG.facts`.
    """

    graph: Graph
    genes: Programs
    is_alive: TeamMask
    scores: TeamScores
    best_team: Index
    observations: Float32[Array, "inputs observations"]
    generation: IntScalar
    metrics: dict[str, IntScalar]


class TPG(base.TPGSettings):
    """Keeps the best root teams, and refills the population with their mutated clones. `sigma` is unused.

    It implements `UsesSearchSpace`, `SupportsGather` and `UsesObservations`.

    Attributes:
        survival: The fraction of the roots that survive a generation.
        first_team_size: The maximum number of programs in a team of the first generation.
        add_program: The probability that a mutated team gains an existing program.
        delete_program: The probability that it loses a program.
        new_program: The probability that it gains a random program.
        mutate_program: The probability that each of its programs is replaced by a mutated copy.
        delete_instruction: The probability that such a copy loses an instruction.
        add_instruction: The probability that the copy gains a random instruction.
        swap_instructions: The probability that two of its instructions are swapped.
        mutate_instruction: The probability that one instruction gets a new operation, source or destination.
        mutate_action: The probability that its action is resampled.
        team_pointer: The probability that a resampled action is a pointer to a team.
        profile_size: The number of observations on which a child's actions are compared with other teams'.
        attempts: The maximum number of times that a child is mutated while it duplicates another team.
        burst_every: The number of generations between mutation bursts.
        burst_size: The number of mutations per attempt during a burst.
        layout: The actor's `GraphLayout`. It is None until `bind_search_space` sets it.
    """

    @property
    def observation_count(self) -> int:
        """The number of observations in a profile."""
        return self.profile_size

    def bind_search_space(self, search_space: object) -> "TPG":
        """Returns a copy with this layout, after checking that its pools can hold the population."""
        if not isinstance(layout := search_space, GraphLayout):
            raise ValueError("strategy tpg evolves program graphs, not weights: it needs the policy graph")
        self.check(layout.size)
        validate_int("first_team_size", self.first_team_size, MIN_TEAM_SIZE, layout.max_team_size)
        for name, size_per_member in ("max_teams", 2), ("max_programs", self.first_team_size):
            if (actual := getattr(layout, name)) < (minimum := size_per_member * self.population):
                expected = f"at least {minimum} for a population of {self.population}"
                raise ValueError(f"{name} must be {expected}, not {actual}")
        return self.replace(layout=layout)

    def bytes_needed(self, weight_count: int) -> int:
        """Counts a loop's copies of the pools, with and without introns, and of the profiles' arrays."""
        row_count = self.layout.max_programs + self.layout.input_size
        return 4 * (12 * weight_count + 3 * self.profile_size * row_count)

    def init(self, key: PRNGKeyArray, mean: Weights) -> TPGState:
        """Clones the root of the flattened graph `mean`, or samples random teams if that graph is empty."""
        layout, generation = self.layout, jnp.int32(0)
        initial_graph = Graph.from_arrays(layout.unpack(mean))
        clones = self._clone_root(initial_graph)
        is_empty = initial_graph.teams.size[initial_graph.root] == 0
        random_graph_and_genes = self._sample_teams(_make_hash_key(key))
        graph, genes = optax.tree.where(is_empty, random_graph_and_genes, (clones, clones.programs))
        live = find_reachable(graph, make_team_mask(graph.root, layout.max_teams))
        metrics = _make_metrics(live.teams.sum(), live.programs.sum(), 0, 0)
        scores = jnp.zeros(layout.max_teams, jnp.float32)
        observations = jnp.zeros((layout.input_size, self.profile_size), jnp.float32)
        return TPGState(graph, genes, live.teams, scores, graph.root[0], observations, generation, metrics)

    def _clone_root(self, graph: Graph) -> Graph:
        """Copies the root into one unreferenced team for each member."""
        live = find_reachable(graph, make_team_mask(graph.root, self.layout.max_teams))
        roots = jnp.argsort(live.referenced_teams)[: self.population].astype(jnp.int32)
        teams = jax.tree.map(lambda rows: rows.at[roots].set(rows[graph.root]), graph.teams)
        return graph._replace(root=roots, teams=teams)

    def _sample_teams(self, key: HashKey) -> tuple[Graph, Programs]:
        """Returns a graph and its genes. Teams share no programs, and their first two actions differ."""
        layout, (size_key, action_key, second_key, code_key) = self.layout, key.split(4)
        indices = jnp.arange(self.population * self.first_team_size, dtype=jnp.int32)
        roots, team_programs = indices[: self.population], indices.reshape(self.population, -1)
        sizes = MIN_TEAM_SIZE + size_key.fold_in(roots).sample_int(self.first_team_size - MIN_TEAM_SIZE + 1)
        actions = action_key.fold_in(team_programs).sample_int(layout.action_count)
        second = mutation.sample_other_index(second_key.fold_in(roots), actions[:, 0], layout.action_count)
        actions = actions.at[:, 1].set(second)
        genes = jax.vmap(lambda index: mutation.sample_program(code_key.fold_in(index), layout))(indices)
        effective = compile_as_single_kernel(lambda genes: jax.lax.map(remove_introns, genes))(genes)

        def pad_like(array: Array, target: Array) -> Array:
            return jnp.pad(array, [(0, n - m) for n, m in zip(target.shape, array.shape, strict=True)])

        empty = Graph.from_arrays(layout.unpack(jnp.zeros(layout.size, jnp.float32)))._replace(root=roots)
        graph = Graph(roots, Teams(team_programs, sizes), actions.ravel(), effective)
        return jax.tree.map(pad_like, (graph, genes), (empty, empty.programs))

    def ask(self, key: PRNGKeyArray, state: TPGState) -> tuple[Graph, TPGState]:
        """Returns the graph, whose roots are the members."""
        return state.graph, state

    def member(self, members: Graph, index: Index) -> Weights:
        """Returns the flattened graph with the member's root."""
        return members._replace(root=get_row(members.root, index)).flatten()

    def gather_members(self, members: Graph, indices: Int32[Array, " selected"]) -> Graph:
        """Returns the graph with only the roots at `indices`."""
        return members._replace(root=members.root[indices])

    def record_observations(self, state: TPGState, observations: Observations) -> TPGState:
        """Stores the observations on which `tell` computes the profiles."""
        return state._replace(observations=observations)

    def tell(self, key: PRNGKeyArray, members: Graph, fitness: Fitness, state: TPGState) -> TPGState:
        """Selects the survivors by fitness, breaking ties by score, and adds their children."""
        max_teams, max_programs, population = self.layout.max_teams, self.layout.max_programs, self.population
        survivor_count = min(max(1, round(self.survival * population)), population - 1)
        root_scores = SCORE_DECAY * state.scores[members.root] + compute_centered_ranks(fitness)
        ranking = members.root[jnp.lexsort((-root_scores, -mask_failures(fitness)))]
        scores, survivors = state.scores.at[members.root].set(root_scores), ranking[:survivor_count]
        roots = select_roots(members, state.is_alive, ranking, survivor_count, scores)

        is_root = np.arange(population) < roots.size
        root_mask = make_team_mask(jnp.where(is_root, roots.items, survivors[0]), max_teams)
        surviving = find_reachable(members, root_mask)
        # A root that gains a pointer must be replaced, so each root that may gain one needs a spare team.
        spare_team_count = (~surviving.teams).sum(dtype=jnp.int32) - (population - roots.size)
        is_excluded = is_root & (np.arange(population) >= spare_team_count)
        is_target = surviving.teams.at[jnp.where(is_excluded, roots.items, max_teams)].set(False, mode="drop")

        generation = state.generation + 1
        mutation_count = jnp.where(generation % self.burst_every == 0, jnp.int32(self.burst_size), 1)
        settings = jax.tree.map(jnp.float32, self)
        hash_key, parents = _make_hash_key(key), Stack(survivors, jnp.int32(survivor_count))

        def refill_roots() -> reproduction.ReproductionState:
            return reproduction.ReproductionOperator(
                settings=settings,
                mutation_count=mutation_count,
                observations=state.observations,
                parents=parents,
                pointer_targets=Stack.from_mask(is_target),
                surviving=surviving,
                surviving_programs=Stack.from_mask(surviving.programs),
            ).refill_roots(hash_key, members, state.genes, roots)

        pool, teams, free_teams, roots, _, duplicate_count = compile_as_single_kernel(refill_roots)()
        used_counts = max_teams - free_teams.size, max_programs - pool.free_indices.size
        return state._replace(
            graph=Graph(roots.items, teams, pool.actions, pool.effective),
            genes=pool.genes,
            is_alive=surviving.teams | make_team_mask(roots.items, max_teams),
            scores=jnp.where(surviving.teams, scores, 0),
            best_team=survivors[scores[survivors].argmax()],
            generation=generation,
            metrics=_make_metrics(*used_counts, pool.overflow_count + is_excluded.sum(), duplicate_count),
        )

    def centre(self, state: TPGState) -> Weights:
        """Returns the flattened graph whose root is the last survivor with the highest score."""
        return state.graph._replace(root=state.best_team).flatten()

    def facts(self, state: TPGState) -> dict[str, IntScalar]:
        """Returns the numbers of live teams and programs, of pool overflows and of duplicate children."""
        return state.metrics


def _make_hash_key(key: PRNGKeyArray) -> HashKey:
    return HashKey(jax.random.bits(key, dtype=jnp.uint32))


def _make_metrics(*counts: Array | int) -> dict[str, IntScalar]:
    return dict(zip(("teams", "programs", "pool_full", "duplicates"), map(jnp.int32, counts), strict=True))
