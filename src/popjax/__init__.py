"""Evolve controllers for control tasks, with the whole population inside one compiled JAX program."""

import lazy_loader

from popjax import runtime

runtime.request_cpu_devices()
runtime.disable_collective_timeout()

# The public names are listed in __init__.pyi. They load on first use, so that importing is quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
