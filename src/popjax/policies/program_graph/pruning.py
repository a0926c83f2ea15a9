"""Converts between a member's pools and its stored form, which holds only what its root can reach."""

import numpy as np

from popjax.policies.actor import HostArrays
from popjax.policies.program_graph.graph import ARRAY_NAMES, Graph, GraphLayout
from popjax.policies.program_graph.programs import OPERATION_COUNT, REGISTER_COUNT, Instruction


def prune_graph(arrays: HostArrays) -> dict[str, np.ndarray]:
    """Returns the teams and programs that the root can reach, in arrays of minimal size.

    They are renumbered breadth first, so graphs that differ only in their pools give equal results.
    """
    root, teams, actions, programs = Graph.from_arrays(arrays)
    # Both dicts map an index in the pool to the index in the result.
    team_indices, program_indices = {int(root): 0}, dict[int, int]()
    queue, team_rows = [int(root)], []
    for team in queue:
        row = teams.programs[team, : teams.size[team]].tolist()
        team_rows.append([program_indices.setdefault(program, len(program_indices)) for program in row])
        for target in (~int(actions[program]) for program in row):
            if target >= 0 and target not in team_indices:
                team_indices[target] = len(team_indices)
                queue.append(target)

    code_rows = [programs.code[program, : programs.length[program]] for program in program_indices]
    pool_actions = [int(actions[program]) for program in program_indices]
    new_actions = [action if action >= 0 else ~team_indices[~action] for action in pool_actions]
    leaves = 0, *_pad_rows(team_rows), new_actions, *_pad_rows(code_rows)
    return {name: np.array(leaf, np.int32) for name, leaf in zip(ARRAY_NAMES, leaves, strict=True)}


def _pad_rows(rows: list) -> tuple[np.ndarray, list[int]]:
    """Returns `rows` as a zero-padded matrix, and their lengths."""
    lengths = [len(row) for row in rows]
    matrix = np.zeros((len(rows), max(lengths, default=0)), np.int32)
    for index, row in enumerate(rows):
        matrix[index, : len(row)] = row
    return matrix, lengths


def pad_graph(arrays: HostArrays, layout: GraphLayout) -> dict[str, np.ndarray]:
    """Pads the arrays of a pruned graph with zeros to the shapes of `layout`."""
    pools = {name: np.zeros(shape, np.int32) for name, shape in layout.shapes.items()}
    for name, pool in pools.items():
        pool[tuple(map(slice, arrays[name].shape))] = arrays[name]
    return pools


def is_valid_graph(arrays: HostArrays, layout: GraphLayout) -> bool:
    """Returns whether `arrays` fits `layout`, and every index, size and opcode in it is in range."""
    expected_types = {name: (len(shape), np.int32) for name, shape in layout.shapes.items()}
    if {name: (array.ndim, array.dtype) for name, array in arrays.items()} != expected_types:
        return False
    root, teams, actions, programs = Graph.from_arrays(arrays)
    team_count, program_count = len(teams.size), len(actions)
    operations, _, sources = Instruction.unpack(programs.code)
    closed_ranges = (
        (root, 0, team_count - 1),
        (teams.programs, 0, program_count - 1),
        (teams.size, 0, teams.programs.shape[1]),
        (actions, -team_count, layout.action_count - 1),
        (programs.length, 0, programs.code.shape[1]),
        (operations, 0, OPERATION_COUNT - 1),
        (sources, 0, REGISTER_COUNT + layout.input_size - 1),
    )
    return (
        len(teams.programs) == team_count
        and len(programs.code) == len(programs.length) == program_count
        and all(np.less_equal(arrays[name].shape, shape).all() for name, shape in layout.shapes.items())
        and all(((values >= low) & (values <= high)).all() for values, low, high in closed_ranges)
    )
