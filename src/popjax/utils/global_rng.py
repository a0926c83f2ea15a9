"""The global random generators of Python and NumPy, which many environments use instead of a seeded one."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np

# ruff: noqa: NPY002


def seed_generators(seed_value: int) -> None:
    """Seeds both generators."""
    random.seed(seed_value)
    np.random.seed(seed_value)


def get_generator_state() -> object:
    """Returns a comparable copy of both generators' state, which changes with every sample."""
    _, words, *rest = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), rest


@contextlib.contextmanager
def use_temporary_seed(seed_value: int) -> Iterator[None]:
    """Seeds both generators for the duration of the block, and then restores their state."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    seed_generators(seed_value)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
