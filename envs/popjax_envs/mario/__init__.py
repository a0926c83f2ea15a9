"""The game of the 2009 Mario AI benchmark (Togelius, Karakovskiy, Koutník and Schmidhuber)."""

from popjax_envs.mario.generator import generate_level
from popjax_envs.mario.level import Kind, Level, Outcome, Tile

__all__ = ["Kind", "Level", "Outcome", "Tile", "generate_level"]
