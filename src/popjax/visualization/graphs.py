"""Draws a program graph, with each program's effective instructions beside it.

Lengths and coordinates are in inches, and y increases downward.
"""

import itertools
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.patches import Circle, FancyArrowPatch, PathPatch
from matplotlib.path import Path as BezierPath

from popjax.evaluation.policy import Policy, load
from popjax.policies.program_graph.actor import GraphActor
from popjax.policies.program_graph.listing import ProgramListing, format_listing, list_programs
from popjax.storage.files import PathLike
from popjax.visualization.curves import FIGURE_SUFFIXES, SavableFigure
from popjax.visualization.files import RunLike, validate_output_path

MAX_LINE_COUNT, MAX_LINE_LENGTH = 160, 118
FIGURE_WIDTH, TITLE_HEIGHT, LINE_HEIGHT, PADDING, NODE_RADIUS = 12.0, 0.55, 0.14, 0.08, 0.15
TEAM_X, PROGRAM_X, ACTION_X, CODE_X = 1.9, 2.9, 3.35, 4.45
DARK_GRAY, LIGHT_GRAY = "0.2", "0.65"
TEXT_STYLE: dict[str, Any] = {"va": "center", "fontsize": 7.5, "color": DARK_GRAY}
CUBIC_BEZIER_CODES = BezierPath.MOVETO, BezierPath.CURVE4, BezierPath.CURVE4, BezierPath.CURVE4


class GraphFigure(SavableFigure):
    """A figure of a program graph.

    Attributes:
        listing: The complete graph as text. The figure is truncated after `MAX_LINE_COUNT` lines.
    """

    listing: str


class _ProgramRow(NamedTuple):
    team_index: int
    program: ProgramListing
    code_lines: list[str]
    y: float


def graph(source: Policy | RunLike | PathLike, out: PathLike | None = None) -> GraphFigure:
    """Draws the teams of a policy that the strategy `tpg` trained, in breadth-first order from the root.

    Args:
        source: A `Run`, a `Policy`, a run directory or a policy file.
        out: The path of a `.png`, `.svg` or `.pdf` file to save the figure to.

    Returns:
        A Matplotlib figure with a `save` method, and the graph as text in `listing`.

    Raises:
        ValueError: If the policy is not a program graph.
    """
    out = None if out is None else validate_output_path(out, *FIGURE_SUFFIXES)
    source = source.policy if isinstance(source, RunLike) else source
    policy = source if isinstance(source, Policy) else load(source)
    if not isinstance(policy.actor, GraphActor):
        raise ValueError(f"policy = {policy.settings['policy']!r} is not a program graph, which tpg evolves")
    teams = list_programs(policy.arrays, policy.actor.action_kind == "buttons")
    rows = list(itertools.takewhile(lambda row: row.y < MAX_LINE_COUNT * LINE_HEIGHT, _lay_out_rows(teams)))
    title = f"{policy.settings['env']}: {policy.actor.describe(policy.weights)}"
    if len(rows) < sum(map(len, teams)):
        title += f"; drawn as far as team {rows[-1].team_index}"

    body_height = max((row.y + LINE_HEIGHT * len(row.code_lines) for row in rows), default=0) + 2 * PADDING
    figure = GraphFigure(figsize=(FIGURE_WIDTH, TITLE_HEIGHT + body_height), dpi=110)
    figure.listing = format_listing(teams)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, FIGURE_WIDTH), ylim=(body_height, -TITLE_HEIGHT))
    axes.set_axis_off()
    axes.text(PADDING, -0.6 * TITLE_HEIGHT, title, fontsize=11, parse_math=False)
    _draw_teams(axes, rows)
    if out:
        figure.save(out)
    return figure


def _lay_out_rows(teams: list[list[ProgramListing]]) -> Iterator[_ProgramRow]:
    y = 0.0
    for team_index, team in enumerate(teams):
        for program in team:
            code = "; ".join(line.replace(" ", "\N{NO-BREAK SPACE}") for line in program.instructions)
            code_lines = textwrap.wrap(code, MAX_LINE_LENGTH, break_on_hyphens=False)
            yield _ProgramRow(team_index, program, code_lines, y)
            y += LINE_HEIGHT * len(code_lines) + PADDING
        y += 2 * PADDING


def _draw_teams(axes: Axes, rows: list[_ProgramRow]) -> None:
    teams = {index: list(team) for index, team in itertools.groupby(rows, lambda row: row.team_index)}
    team_ys = {index: (team[0].y + team[-1].y) / 2 for index, team in teams.items()}
    for index, y in team_ys.items():
        fill_color = "gold" if index == 0 else "white"
        axes.add_patch(Circle((TEAM_X, y), NODE_RADIUS, facecolor=fill_color, edgecolor=DARK_GRAY, zorder=3))
        axes.text(TEAM_X, y, str(index), ha="center", va="center", fontsize=9, zorder=4)
        for row in teams[index]:
            _draw_program(axes, row, y)
        # A negative action is the bitwise complement of the index of the team that it points to.
        for target_index in sorted({~row.program.action for row in teams[index]} & team_ys.keys() - {index}):
            _draw_team_edge(axes, y, team_ys[target_index])


def _draw_program(axes: Axes, row: _ProgramRow, team_y: float) -> None:
    program_index, action, action_label, _ = row.program
    middle_x = (TEAM_X + PROGRAM_X) / 2
    vertices = (TEAM_X, team_y), (middle_x, team_y), (middle_x, row.y), (PROGRAM_X - PADDING / 2, row.y)
    axes.add_patch(PathPatch(BezierPath(vertices, CUBIC_BEZIER_CODES), fill=False, color=LIGHT_GRAY))
    fill, border = ("white", DARK_GRAY) if action < 0 else (matplotlib.colormaps["Set3"](action % 12), "none")
    box_style = {"boxstyle": "round,pad=0.2", "facecolor": fill, "edgecolor": border}
    axes.text(PROGRAM_X, row.y, f"P{program_index}", **TEXT_STYLE)
    axes.text(ACTION_X, row.y, action_label, bbox=box_style, **TEXT_STYLE)
    for line_index, line in enumerate(row.code_lines):
        axes.text(CODE_X, row.y + line_index * LINE_HEIGHT, line, family="monospace", **TEXT_STYLE)


def _draw_team_edge(axes: Axes, start_y: float, end_y: float) -> None:
    """Draws an arc between two teams. A longer arc extends further to the left, so that few arcs overlap."""
    node_x = TEAM_X - NODE_RADIUS
    control_x = node_x * 2 / (abs(end_y - start_y) + 2) - 0.2
    vertices = (node_x, start_y), (control_x, start_y), (control_x, end_y), (node_x, end_y)
    arc = BezierPath(vertices, CUBIC_BEZIER_CODES)
    axes.add_patch(FancyArrowPatch(path=arc, arrowstyle="-|>", mutation_scale=11, color=DARK_GRAY))
