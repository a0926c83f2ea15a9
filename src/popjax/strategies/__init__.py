"""Strategies propose a population (`ask`) and learn from its fitness (`tell`). Higher is better.

The public names are listed in `__init__.pyi`. They load on first use, so that the registry imports no JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
