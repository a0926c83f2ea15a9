"""Formats a pruned graph as text."""

from typing import NamedTuple

from popjax.policies.actor import HostArrays
from popjax.policies.program_graph.graph import Graph
from popjax.policies.program_graph.programs import REGISTER_COUNT, Instruction

TEMPLATES = "{x} += {y}", "{x} -= {y}", "{x} *= {y}", "{x} /= {y}", "{x} = cos({y})", "negate {x} if < {y}"
"""The text of each operation, with the destination `x` and the source `y`."""


class ProgramListing(NamedTuple):
    """One program of a team, with its action and its instructions as text."""

    program_index: int
    action: int
    action_label: str
    instructions: list[str]


def format_instruction(word: int) -> str:
    """Formats a packed instruction. The registers are r0 to r7, and the inputs are x0, x1 and so on."""
    operation, destination, source = Instruction.unpack(word)
    source_name = f"r{source}" if source < REGISTER_COUNT else f"x{source - REGISTER_COUNT}"
    return TEMPLATES[operation].format(x=f"r{destination}", y=source_name)


def _format_action(action: int, has_buttons: bool) -> str:
    if action < 0:
        return f"team {~action}"
    if not has_buttons:
        return f"action {action}"
    pressed_buttons = [str(button) for button in range(action.bit_length()) if action >> button & 1]
    return f"press {'+'.join(pressed_buttons) or 'nothing'}"


def list_programs(arrays: HostArrays, has_buttons: bool) -> list[list[ProgramListing]]:
    """Returns the programs of each team, starting with the root team."""
    _, teams, actions, programs = Graph.from_arrays(arrays)
    listings = []
    for index, action in enumerate(actions.tolist()):
        words = programs.code[index, : programs.length[index]].tolist()
        instructions = [format_instruction(word) for word in words] or ["r0 = 0"]
        listings.append(ProgramListing(index, action, _format_action(action, has_buttons), instructions))
    return [[listings[i] for i in row[:size]] for row, size in zip(teams.programs, teams.size, strict=True)]


def format_listing(teams: list[list[ProgramListing]]) -> str:
    """Returns a line for each team, followed by an indented line for each of its programs."""
    lines = []
    for team_index, team in enumerate(teams):
        lines.append(f"team {team_index}")
        for program_index, _, action_label, instructions in team:
            lines.append(f"  program {program_index} -> {action_label}: {'; '.join(instructions)}")
    return "\n".join(lines)
