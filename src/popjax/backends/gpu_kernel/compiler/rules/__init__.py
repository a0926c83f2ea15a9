"""The lowering rules. Importing this package registers them."""

from . import control_flow, decompositions, elementwise, indexing, random, reductions, shapes

__all__ = ["control_flow", "decompositions", "elementwise", "indexing", "random", "reductions", "shapes"]
