"""Policies: Flax modules and program graphs, and the actors that compute actions with them."""

import lazy_loader

# The public names are listed in __init__.pyi. They load on first use, so that `registry` imports no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
