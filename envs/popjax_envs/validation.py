"""Validation of the arguments that users pass."""

import numpy as np


def validate_int(name: str, value: object, minimum: int, maximum: int | None = None) -> int:
    """Returns `value` as a Python int.

    Args:
        name: The parameter's name, for the error message.
        value: A Python or NumPy integer. A bool is rejected.
        minimum: The inclusive lower bound.
        maximum: The inclusive upper bound, or None if there is none.

    Raises:
        ValueError: If `value` is not an integer or is out of bounds.
    """
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise ValueError(f"{name} must be an integer, not {value!r}")
    if int(value) < minimum or (maximum is not None and int(value) > maximum):
        expected = f"at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        raise ValueError(f"{name} must be {expected}, not {value}")
    return int(value)
