"""Tangled Program Graphs in plain Python, from the method's description: a test oracle and a baseline.

It shares no code with popjax. It reads the arrays of a policy file as docs/tpg.md describes them.
"""

import math
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

REGISTER_COUNT = 8
FLOAT32_MAX, FLOAT32_MIN_NORMAL = (2 - 2**-23) * 2.0**127, 2.0**-126


class Program(NamedTuple):
    """A register machine program, and the action that it bids for."""

    instructions: list[tuple[int, int, int]]
    """The opcode, the destination and the source of each instruction."""
    action: int
    """A negative value points to the team with the index `-1 - action`."""


def read_teams(arrays: Mapping[str, Any]) -> list[list[Program]]:
    """Returns the programs of each team in the arrays of a policy file."""
    lists = {name: values.tolist() for name, values in arrays.items()}
    programs = [
        Program([(word % 8, word // 8 % 8, word // 64) for word in code[:length]], action)
        for code, length, action in zip(
            lists["programs.code"], lists["programs.length"], lists["programs.action"], strict=True
        )
    ]
    return [
        [programs[index] for index in indices[:size]]
        for indices, size in zip(lists["teams.programs"], lists["teams.size"], strict=True)
    ]


def compute_bid(program: Program, observation: Sequence[float]) -> float:
    """Runs `program` on `observation`, and returns its first register."""
    values = array("f", [0.0] * REGISTER_COUNT)  # The array rounds each stored value to float32.
    values.extend(observation)
    for opcode, destination, source in program.instructions:
        x, s = values[destination], values[source]
        if opcode == 0:
            x += s
        elif opcode == 1:
            x -= s
        elif opcode == 2:
            x *= s
        elif opcode == 3:
            x = x / s if s else x
        elif opcode == 4:
            x = math.cos(s)
        elif x < s:
            x = -x
        if x and not FLOAT32_MIN_NORMAL <= abs(x) <= FLOAT32_MAX:
            x = math.copysign(FLOAT32_MAX, x) if abs(x) > 1 else 0.0
        values[destination] = x
    return values[0]


def select_action(teams: Sequence[Sequence[Program]], team_index: int, observation: Sequence[float]) -> int:
    """Follows the highest bids from the team `team_index` to an action, and visits no team twice."""
    visited = set()
    while True:
        visited.add(team_index)
        bidders = [program for program in teams[team_index] if -1 - program.action not in visited]
        if not bidders:
            return 0
        action = max(bidders, key=lambda program: compute_bid(program, observation)).action
        if action >= 0:
            return action
        team_index = -1 - action
