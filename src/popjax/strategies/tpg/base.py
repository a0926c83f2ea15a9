"""The fields of `TPG`, which its mutation and reproduction operators read."""

from popjax.policies.program_graph.graph import GraphLayout
from popjax.strategies.base import Strategy, static_field


class TPGSettings(Strategy):
    """The base class of `TPG`, which documents these fields."""

    population: int = static_field(360)
    survival: float = static_field(0.5)
    first_team_size: int = static_field(5)
    add_program: float = 0.7
    delete_program: float = 0.7
    new_program: float = 0.2
    mutate_program: float = 0.2
    delete_instruction: float = 0.7
    add_instruction: float = 0.7
    swap_instructions: float = 1.0
    mutate_instruction: float = 1.0
    mutate_action: float = 0.1
    team_pointer: float = 0.5
    profile_size: int = static_field(50)
    attempts: int = static_field(16)
    burst_every: int = static_field(10)
    burst_size: int = static_field(10)
    layout: GraphLayout = static_field(None, is_derived=True)
