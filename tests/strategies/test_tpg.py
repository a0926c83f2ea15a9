"""Tangled Program Graphs, tested against a reference interpreter that shares no code with them."""

import dataclasses
import functools
import re

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given, settings, strategies as st

import popjax
import popjax_envs
from bench import plain_tpg, tpg
from popjax import cli
from popjax.backends.selection import make_rollout
from popjax.backends.xla.executors import ScanExecutor
from popjax.envs.resolution import resolve_env
from popjax.policies import TangledGraph
from popjax.policies.program_graph import listing, pruning
from popjax.policies.program_graph.actor import GraphActor
from popjax.policies.program_graph.graph import ARRAY_NAMES, GraphLayout
from popjax.policies.program_graph.programs import Programs, compute_bid, remove_introns
from popjax.rollout.ring_buffer import append_to_ring_buffer, get_latest_observations
from popjax.rollout.sampling import sample_evaluation_episodes
from popjax.rollout.spec import RING_BUFFER_KEY, RolloutSpec
from popjax.strategies import TPG
from popjax.strategies.base import prepare_strategy
from popjax.strategies.tpg.mutation import mutate_program
from popjax.strategies.tpg.primitives import HashKey
from popjax.training.context import resolve_arguments
from popjax_envs.lane_ops import LaneOps
from tests.runs import assert_same_run

ADD, SUBTRACT, MULTIPLY, DIVIDE, COSINE, NEGATE = range(6)
X0, X1 = 8, 9
LAYOUT = GraphLayout(
    input_size=4, action_count=2, max_teams=40, max_team_size=6, max_programs=100, max_instructions=24
)
POLICY = TangledGraph(LAYOUT.max_teams, LAYOUT.max_programs, LAYOUT.max_team_size, LAYOUT.max_instructions)
ACTOR = GraphActor.from_graph(POLICY, (4,), 2, "choice")
SEEDS = st.integers(0, 2**32 - 1)


def encode_instruction(operation, destination, source):
    return operation + 8 * destination + 64 * source


def sample_graph(seed, action_count=2):
    """Half of the actions are pointers, so the graph has cycles and teams without an atomic action."""
    rng = np.random.default_rng(seed)
    input_size, _, team_count, team_size, program_count, program_length = LAYOUT
    sample_int = functools.partial(rng.integers, 0, dtype=np.int32)
    code = encode_instruction(
        *(sample_int(bound, (program_count, program_length)) for bound in (6, 3, 8 + input_size))
    )
    targets = sample_int(rng.choice([3, team_count]), program_count)
    actions = np.where(rng.random(program_count) < 0.5, ~targets, sample_int(action_count, program_count))
    root, team_programs = sample_int(team_count, ()), sample_int(program_count, (team_count, team_size))
    sizes, lengths = 1 + sample_int(team_size, team_count), sample_int(program_length + 1, program_count)
    return dict(zip(ARRAY_NAMES, (root, team_programs, sizes, actions, code, lengths), strict=True))


def build_graph(*teams):
    """Returns the arrays of a graph. Each team is a list of pairs of an action and its instructions."""
    arrays = {name: np.zeros(shape, np.int32) for name, shape in LAYOUT.shapes.items()}
    program_indices = iter(range(LAYOUT.max_programs))
    for team_index, team in enumerate(teams):
        arrays["teams.size"][team_index] = len(team)
        for slot, (action, instructions) in enumerate(team):
            arrays["teams.programs"][team_index, slot] = program = next(program_indices)
            arrays["programs.action"][program], arrays["programs.length"][program] = action, len(instructions)
            arrays["programs.code"][program, : len(instructions)] = [
                encode_instruction(*fields) for fields in instructions
            ]
    return arrays


def sample_observations(seed, count=24):
    """Includes zeros, for division by zero, and magnitudes that overflow and underflow."""
    rng = np.random.default_rng(seed)
    scales = rng.choice([0, 1, 1, 1, 1, 1e-25, 1e25], (count, LAYOUT.input_size))
    return (scales * rng.normal(size=scales.shape)).astype(np.float32)


@jax.jit
def compute_output(arrays, observation):
    return ACTOR.act(arrays, ACTOR.init_actor_state(0), jnp.asarray(observation, jnp.float32))


@jax.jit
def compute_bids(program, observation):
    """Returns the bids with and without introns, and the program without introns."""
    effective = remove_introns(program)
    pool = jax.tree.map(lambda *both: jnp.stack(both), program, effective)
    return [compute_bid(pool, jnp.int32(index), observation) for index in (0, 1)], effective


def get_first_program(arrays):
    return Programs(arrays["programs.code"][0], arrays["programs.length"][0])


@given(SEEDS)
@settings(max_examples=100)
def test_actions_match_reference_interpreter(seed):
    arrays = sample_graph(seed, action_count=1000)
    teams, pruned = plain_tpg.read_teams(arrays), pruning.prune_graph(arrays)
    for observation in sample_observations(seed):
        expected = plain_tpg.select_action(teams, int(arrays["root"]), observation.tolist())
        assert compute_output(arrays, observation)[:2] == (expected, True)
        assert plain_tpg.select_action(plain_tpg.read_teams(pruned), 0, observation.tolist()) == expected


@given(SEEDS)
@settings(max_examples=200)
def test_intron_removal_preserves_bid(seed):
    arrays = sample_graph(seed)
    for observation in sample_observations(seed, 4):
        (full_bid, effective_bid), _ = compute_bids(get_first_program(arrays), observation)
        assert full_bid == effective_bid
        assert np.isfinite(full_bid)


FLOAT32_MAX = float(np.finfo(np.float32).max)


@pytest.mark.parametrize(
    ("instructions", "x", "expected"),
    [
        ([(ADD, 0, X0), (SUBTRACT, 0, X1)], (5, 3), 2),
        ([(ADD, 0, X0), (MULTIPLY, 0, X1)], (5, 3), 15),
        ([(ADD, 0, X0), (DIVIDE, 0, X1)], (6, 3), 2),
        ([(COSINE, 0, X0)], (np.pi, 0), -1),
        ([(ADD, 0, X0), (NEGATE, 0, X1)], (2, 3), -2),
        ([(ADD, 0, X0), (NEGATE, 0, X1)], (3, 3), 3),
        ([(ADD, 0, X0), (DIVIDE, 0, X1)], (6, 0), 6),
        ([(ADD, 0, X0), (MULTIPLY, 0, X1)], (-1e30, 1e30), -FLOAT32_MAX),
        ([(ADD, 0, X0), (DIVIDE, 0, X1), (SUBTRACT, 0, 0)], (1e30, 1e-30), 0),
        ([(ADD, 0, X0), (MULTIPLY, 0, X0), (MULTIPLY, 0, X1)], (1e-20, 1e30), 0),
    ],
)
def test_operation_results_and_edge_cases(instructions, x, expected):
    arrays, observation = build_graph([(0, instructions)]), np.float32([*x, 0, 0])
    assert compute_bids(get_first_program(arrays), observation)[0] == [expected, expected]
    assert plain_tpg.compute_bid(plain_tpg.read_teams(arrays)[0][0], observation.tolist()) == expected


def test_only_effective_instructions_are_kept_and_listed():
    no_op, unused, overwritten = (MULTIPLY, 1, X0), (ADD, 2, X0), (ADD, 0, X1)
    arrays = build_graph([(1, [no_op, unused, overwritten, (ADD, 1, X0), (COSINE, 0, 1), (NEGATE, 0, X1)])])
    code, length = compute_bids(get_first_program(arrays), np.zeros(4, np.float32))[1]
    assert list(map(listing.format_instruction, code[:length].tolist())) == [
        "r1 += x0",
        "r0 = cos(r1)",
        "negate r0 if < x1",
    ]


def test_pointer_to_visited_team_is_skipped():
    high, low = [(ADD, 0, X0)], [(SUBTRACT, 0, X0)]
    arrays = build_graph([(~1, high), (5, low)], [(~0, high), (~1, high), (6, low), (7, [])])
    assert compute_output(arrays, np.float32([1, 0, 0, 0])).action == 7
    assert compute_output(arrays, np.float32([-1, 0, 0, 0])).action == 5
    assert not compute_output(arrays, np.float32([np.nan, 0, 0, 0])).is_finite


def test_each_button_combination_is_one_action():
    actor = GraphActor.from_graph(POLICY, (4,), 5, "buttons")
    assert actor.layout.action_count == 32
    assert actor.decode_choice(jnp.int32(0b11010), True, None).action.tolist() == [0, 1, 0, 1, 1]
    assert (
        listing.list_programs(build_graph([(0b11010, [])]), has_buttons=True)[0][0].action_label
        == "press 1+3+4"
    )


@pytest.mark.parametrize("executor", [None, ScanExecutor(5, steps_per_chunk=3)], ids=["kernel", "scan"])
def test_episode_lengths_match_reference_interpreter(executor):
    graphs = [sample_graph(seed) for seed in range(12)]
    env, env_params = resolve_env(popjax_envs.CartPole(max_steps=40))
    episodes = sample_evaluation_episodes(env, jax.random.key(0), env_params, 1)
    rollout = make_rollout(RolloutSpec(env, ACTOR, ring_buffer_size=50), len(graphs), 1, None, "auto")
    if executor is not None:
        execution_plan = dataclasses.replace(rollout.execution_plan, executor=executor)
        rollout = dataclasses.replace(rollout, execution_plan=execution_plan)
    members = np.stack([ACTOR.deserialize_weights(graph) for graph in graphs])
    scores = popjax.jit(rollout)(env_params, members, episodes)

    observation = env.observe(LaneOps(), env.init_state(episodes.start[0], env_params), env_params)
    expected = [
        tpg.run_python_cartpole(plain_tpg.read_teams(graph), int(graph["root"]), observation.tolist(), 40)
        for graph in graphs
    ]
    assert len(set(expected)) > 2
    assert scores.steps[:, 0].tolist() == expected
    np.testing.assert_allclose(
        scores.info[RING_BUFFER_KEY][0, :, :, 0].T, np.tile(observation, (len(graphs), 1)), rtol=1e-6
    )


@given(st.lists(st.integers(1, 9), min_size=4, max_size=4))
@settings(max_examples=10)
def test_ring_buffers_yield_latest_observations(lengths):
    buffer_size, observation_count, buffers = 5, 12, []
    episodes = [100 * index + np.arange(length, dtype=np.float32) for index, length in enumerate(lengths)]
    for episode in episodes:
        buffer = np.zeros((buffer_size, 1), np.float32)
        for count, observation in enumerate(episode, 1):
            buffer = jax.jit(append_to_ring_buffer)(buffer, observation[None], count)
        buffers.append(buffer)
    actual = jax.jit(get_latest_observations, static_argnums=2)(
        np.stack(buffers, -1)[..., None], np.int32(lengths)[:, None], observation_count
    )
    newest_first = np.concatenate([episode[-buffer_size:] for episode in episodes])[::-1]
    np.testing.assert_array_equal(actual[0], np.resize(newest_first, observation_count))


# Apart from `sigma`, the strategy's pytree leaves are its probabilities.
ZERO_PROBABILITIES = {path[0].name: 0.0 for path, _ in jax.tree.leaves_with_path(TPG(sigma=None))}


@jax.jit
def apply_mutations(seed, program, strategy):
    return mutate_program(HashKey(seed), strategy, program)


def sample_variants(mutation, length):
    before = [encode_instruction(ADD, line % 8, line // 8) for line in range(length)]
    program = Programs(np.resize(np.int32(before), LAYOUT.max_instructions), np.int32(length))
    strategy = TPG(layout=LAYOUT, **ZERO_PROBABILITIES | {mutation: 1.0})
    results = (apply_mutations(np.uint32(seed), program, strategy) for seed in range(80))
    return before, {tuple(code[:length].tolist()) for code, length in jax.device_get(list(results))}


def get_single_deletions(words):
    return {(*words[:line], *words[line + 1 :]) for line in range(len(words))}


def test_each_program_mutation_operator():
    before, deleted = sample_variants("delete_instruction", 4)
    assert deleted == get_single_deletions(before)
    added = sample_variants("add_instruction", 4)[1]
    assert all(tuple(before) in get_single_deletions(after) for after in added)
    assert {after[-1] % 8 for after in added} > {ADD}
    swapped = sample_variants("swap_instructions", 4)[1]
    assert [(sorted(after), np.not_equal(after, before).sum()) for after in swapped] == [(before, 2)] * 6
    changed_bits = np.bitwise_xor(list(sample_variants("mutate_instruction", 4)[1]), before)
    fields = np.stack([changed_bits & 7, changed_bits & 56, changed_bits >> 6]).astype(bool).sum(axis=2)
    assert (fields.sum(axis=0) <= 1).all()
    assert fields.any(axis=1).all()
    for mutation, length in ("delete_instruction", 1), ("add_instruction", LAYOUT.max_instructions):
        before, after = sample_variants(mutation, length)
        assert after == {tuple(before)}


MEMBER_COUNT = 20
STRATEGY = prepare_strategy(
    TPG(MEMBER_COUNT, first_team_size=3, profile_size=12, burst_every=5), LAYOUT._replace(action_count=5)
)
init_state = jax.jit(STRATEGY.init)


@popjax.jit
def update_state(strategy, seed, state, fitness, observations):
    state = strategy.record_observations(state, observations)
    return strategy.tell(jax.random.key(seed), state.graph, fitness, state)


def iterate_generations(seed, generation_count, initial_graph=None, **probabilities):
    """Yields each generation's initial state, its fitness, which has ties and failures, and its result."""
    rng, strategy = np.random.default_rng(seed), STRATEGY.replace(**probabilities)
    mean = ACTOR.deserialize_weights(initial_graph) if initial_graph else np.zeros(LAYOUT.size, np.float32)
    state = jax.device_get(init_state(jax.random.key(seed), mean))
    for _ in range(generation_count):
        fitness = rng.choice(np.float32([np.nan, *range(30)]), MEMBER_COUNT)
        observations = rng.normal(size=(LAYOUT.input_size, STRATEGY.profile_size)).astype(np.float32)
        after = jax.device_get(
            update_state(strategy, np.uint32(rng.integers(2**32)), state, fitness, observations)
        )
        yield state, fitness, after
        state = after


def read_reference_teams(state, introns=True):
    graph = state.graph._replace(programs=state.genes) if introns else state.graph
    return plain_tpg.read_teams(dict(zip(ARRAY_NAMES, jax.tree.leaves(graph), strict=True)))


def find_reachable_teams(teams, roots):
    """Raises a RecursionError if there is a cycle."""

    @functools.cache
    def find_descendants(team):
        return {team}.union(
            *(find_descendants(~program.action) for program in teams[team] if program.action < 0)
        )

    return set().union(*map(find_descendants, roots))


def get_program_indices(state, team):
    return state.graph.teams.programs[team, : state.graph.teams.size[team]].tolist()


def find_children(before, after):
    """Compares the teams' contents too, as a child may reuse the index of a deleted team."""
    old, new = read_reference_teams(before), read_reference_teams(after)
    return [team for team in after.graph.root.tolist() if not before.is_alive[team] or old[team] != new[team]]


@given(SEEDS, st.sampled_from([{}, {"mutate_action": 1.0}, {"new_program": 1.0, "mutate_program": 1.0}]))
@settings(max_examples=6)
def test_graph_invariants_hold_across_generations(seed, probabilities):
    for before, fitness, state in iterate_generations(seed, 60, **probabilities):
        teams, roots = read_reference_teams(state), state.graph.root.tolist()
        alive = find_reachable_teams(teams, roots)
        programs = {index for team in alive for index in get_program_indices(state, team)}
        referenced = {~program.action for team in alive for program in teams[team] if program.action < 0}
        assert sorted(roots) == sorted(alive - referenced)
        assert alive == set(np.flatnonzero(state.is_alive))
        assert (state.metrics["teams"], state.metrics["programs"]) == (len(alive), len(programs))
        assert int(state.best_team) in alive
        for team in alive:
            assert 2 <= len(set(get_program_indices(state, team))) == len(teams[team]) <= LAYOUT.max_team_size
            assert 0 <= max(program.action for program in teams[team]) < 5
            assert all(program.instructions for program in teams[team])
        arrays = dict(zip(ARRAY_NAMES, (np.int32(0), *jax.tree.leaves(state.graph)[1:]), strict=True))
        assert pruning.is_valid_graph(arrays, STRATEGY.layout)

        scores, old = np.nan_to_num(fitness, nan=-1), read_reference_teams(before)
        best_roots = before.graph.root[scores > np.sort(scores)[MEMBER_COUNT // 2 - 1]].tolist()
        assert all(
            team in alive and teams[team] == old[team] for team in find_reachable_teams(old, best_roots)
        )


@given(SEEDS)
@settings(max_examples=3)
def test_child_has_unique_profile_or_counts_as_duplicate(seed):
    for before, _, state in iterate_generations(seed, 12):
        observations, profiles = state.observations.T.tolist(), {}
        full, effective = read_reference_teams(state), read_reference_teams(state, introns=False)
        for team in np.flatnonzero(state.is_alive).tolist():
            profiles[team] = [plain_tpg.select_action(full, team, x) for x in observations]
            assert profiles[team] == [plain_tpg.select_action(effective, team, x) for x in observations]
        child_indices = find_children(before, state)
        duplicates = [child for child in child_indices if list(profiles.values()).count(profiles[child]) > 1]
        assert len(child_indices) >= MEMBER_COUNT // 4
        assert len(duplicates) <= 2 * state.metrics["duplicates"] < len(child_indices)


@pytest.mark.parametrize(
    ("probabilities", "growth", "makes_programs", "makes_pointers"),
    [
        ({}, 0, False, False),
        ({"add_program": 1.0}, 1, False, False),
        ({"delete_program": 1.0}, -1, False, False),
        ({"new_program": 1.0}, 1, True, False),
        ({"mutate_program": 1.0, "add_instruction": 1.0}, 0, True, False),
        ({"mutate_program": 1.0, "mutate_action": 1.0, "team_pointer": 1.0}, 0, True, True),
    ],
)
def test_each_team_mutation_operator(probabilities, growth, makes_programs, makes_pointers):
    ((before, _, state),) = iterate_generations(0, 1, **ZERO_PROBABILITIES | probabilities)
    old, new = read_reference_teams(before), read_reference_teams(state)
    parents = [team for team in before.graph.root.tolist() if state.is_alive[team] and old[team] == new[team]]
    initial_programs = [program for team in before.graph.root for program in old[team]]
    programs = [program for team in state.graph.root for program in new[team]]
    assert any(program not in initial_programs for program in programs) == makes_programs
    assert any(program.action < 0 for program in programs) == makes_pointers
    sizes = [len(new[team]) for team in state.graph.root]
    if growth:
        assert growth * (np.mean(sizes) - np.mean([len(old[team]) for team in parents])) > 0.1
    else:
        assert set(sizes) <= {2, 3}
    assert probabilities or state.metrics["duplicates"] == MEMBER_COUNT // 2


def test_burst_generation_repeats_mutation():
    min_team_sizes = [
        min(len(get_program_indices(after, child)) for child in find_children(before, after))
        for before, _, after in iterate_generations(1, 5, **ZERO_PROBABILITIES | {"new_program": 1.0})
    ]
    assert max(min_team_sizes[:4]) < min_team_sizes[4] == LAYOUT.max_team_size


def test_pool_overflow_is_reported_and_population_size_is_preserved():
    pointer_probabilities = {
        "mutate_action": 1.0,
        "team_pointer": 1.0,
        "new_program": 0.0,
        "mutate_program": 0.1,
    }
    for probabilities, pool, other_pool in (
        ({"mutate_program": 1.0}, "programs", "teams"),
        (pointer_probabilities, "teams", "programs"),
    ):
        states = [state for *_, state in iterate_generations(0, 40, **probabilities)]
        unconstrained_states = [
            state for state in states if state.metrics[other_pool] < getattr(LAYOUT, f"max_{other_pool}")
        ]
        assert any(
            s.metrics["pool_full"] and s.metrics[pool] >= getattr(LAYOUT, f"max_{pool}") - 2
            for s in unconstrained_states
        )
        assert {len(set(state.graph.root.tolist())) for state in states} == {MEMBER_COUNT}


def test_init_clones_root_of_initial_graph():
    initial_graph = build_graph([(~1, [(ADD, 0, X0)]), (0, [])], [(1, [(ADD, 0, X1)]), (2, [])])
    (state, _, after), *_ = iterate_generations(0, 1, initial_graph)
    teams, initial_teams = read_reference_teams(state), plain_tpg.read_teams(initial_graph)
    assert [teams[root] for root in set(state.graph.root.tolist())] == [initial_teams[0]] * MEMBER_COUNT
    assert teams[1] == initial_teams[1]
    assert len(find_children(state, after)) >= MEMBER_COUNT // 2


@pytest.fixture(scope="module")
def cartpole_run(tmp_path_factory):
    """The seed is one that solves the task in few generations."""
    return popjax.train(
        "cartpole", strategy="TPG", seed=5, out=tmp_path_factory.mktemp("tpg"), progress=False
    )


@pytest.mark.optimized
def test_default_parameters_solve_cartpole(cartpole_run):
    assert cartpole_run.result.mean >= 475
    probabilities = [
        getattr(cartpole_run.settings, name) for name in ZERO_PROBABILITIES if name != "mutate_action"
    ]
    assert probabilities == [0.7, 0.7, 0.2, 0.2, 0.7, 0.7, 1, 1, 0.5]
    assert (cartpole_run.settings.population, cartpole_run.settings.episodes) == (360, 1)


@pytest.mark.optimized
def test_resumed_run_matches_uninterrupted_run(tmp_path):
    expected = popjax.train("cartpole", strategy="tpg", generations=12, out=tmp_path / "full", progress=False)
    popjax.train(
        config=expected.folder / "config.toml", generations=5, out=tmp_path / "resumed", progress=False
    )
    assert_same_run(
        expected.folder, popjax.resume(tmp_path / "resumed", generations=12, progress=False).folder
    )


@pytest.mark.optimized
def test_saved_policy_matches_reference_interpreter(cartpole_run):
    policy, env = popjax.load(cartpole_run.folder), gymnasium.make("CartPole-v1")
    np.testing.assert_array_equal(policy.weights, cartpole_run.policy.weights)
    assert policy.test().mean == cartpole_run.result.mean
    assert (cartpole_run.folder / "policy.safetensors").stat().st_size < 100_000
    teams = plain_tpg.read_teams(safetensors.numpy.load_file(cartpole_run.folder / "policy.safetensors"))
    observation = env.reset(seed=0)[0]
    for _ in range(200):
        action = policy.act(observation)
        assert action == plain_tpg.select_action(teams, 0, observation.tolist())
        observation, _, is_terminated, *_ = env.step(action)
        assert not is_terminated


@pytest.mark.parametrize("name", ARRAY_NAMES)
@pytest.mark.optimized
def test_corrupt_policy_file_is_rejected(cartpole_run, name, tmp_path):
    with safetensors.safe_open(cartpole_run.folder / "policy.safetensors", "numpy") as file:
        metadata = file.metadata()
    arrays = cartpole_run.policy.arrays | {name: np.full_like(cartpole_run.policy.arrays[name], 10**6)}
    safetensors.numpy.save_file(arrays, tmp_path / "policy.safetensors", metadata)
    with pytest.raises(ValueError, match="is damaged"):
        popjax.load(tmp_path)


@pytest.mark.optimized
def test_best_graph_is_replayed_and_drawn(cartpole_run, tmp_path, capsys):
    assert cartpole_run.replay(level=1, max_steps=20).score == 20
    cli.app(["graph", str(cartpole_run.folder), "--out", str(tmp_path / "graph.svg")], standalone_mode=False)
    printed, arrays = capsys.readouterr().out, cartpole_run.policy.arrays
    assert (tmp_path / "graph.svg").read_text("utf-8").count("<path") > len(arrays["programs.action"])
    assert (
        len(re.findall(r"^  program \d+ -> (action|team) \d+: ", printed, re.M)) == arrays["teams.size"].sum()
    )
    with pytest.raises(ValueError, match="is not a program graph"):
        popjax.graph("pretrained:mario")


@pytest.mark.slow
def test_trains_on_simulator_and_reports_pool_overflow(tmp_path):
    size_settings = {
        "population": 8,
        "max_programs": 40,
        "mutate_program": 1,
        "max_steps": 30,
        "generations": 3,
    }
    evaluation_settings = {"validation_episodes": 2, "test_episodes": 2, "progress": False}
    run = popjax.train(
        "gymnasium:CartPole-v1", strategy="tpg", out=tmp_path, **size_settings | evaluation_settings
    )
    teams, env = plain_tpg.read_teams(run.policy.arrays), gymnasium.make("CartPole-v1")
    observation = env.reset(seed=0)[0]
    assert run.policy.act(observation) == plain_tpg.select_action(teams, 0, observation.tolist())
    assert 8 <= run.result.mean <= 30
    assert f"A full pool held mutations back in {(run.history.pool_full > 0).sum()} generations" in str(run)


def test_pool_sizes_scale_with_population():
    resolved = resolve_arguments("cartpole", None, {"policy": "graph", "population": 5000})[0]
    assert (resolved.strategy, resolved.max_teams, resolved.max_programs) == ("tpg", 20_000, 80_000)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"env": "gymnax:Pendulum-v1"}, "continuous"),
        ({"policy": "mlp"}, "policy mlp does not go with strategy tpg"),
        ({"policy": "graph", "strategy": "cma-es"}, "does not go with strategy cma-es"),
        ({"strategy": "cma-es", "max_teams": 9}, "max_teams is a setting of graph, not of mlp"),
        ({"strategy": "cma-es", "survival": 0.2}, "survival is a setting of"),
        ({"hidden": 8}, "no hidden layers"),
        ({"normalize": True}, "normalize is for networks"),
        ({"init_scale": 1}, "init_scale is for networks"),
        ({"max_teams": 500}, "max_teams must be at least 720"),
        ({"max_programs": 10**6}, "must be at most 67,108,864"),
        ({"first_team_size": 201}, "first_team_size must be from 2 to 200"),
        ({"team_pointer": 1.5}, "team_pointer = 1.5"),
        ({"device": "gpu"}, "on the CPU alone"),
    ],
)
def test_invalid_settings_are_rejected_before_any_output(overrides, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        popjax.train(**{"env": "cartpole", "strategy": "tpg", "out": tmp_path / "run"} | overrides)
    assert not (tmp_path / "run").exists()
