"""Validation against a pydantic model, with errors of one line."""

from collections.abc import Mapping
from typing import Any, TypeVar

import pydantic

ModelT = TypeVar("ModelT", bound=pydantic.BaseModel)


def validate_model(model: type[ModelT], values: Mapping[str, Any]) -> ModelT:
    """Returns `model(**values)`.

    Raises:
        ValueError: If a value is missing or invalid. The message names the first such field.
    """
    try:
        return model(**values)
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
    if error["type"] == "missing":
        raise ValueError(f"{error['loc'][0]} is not set")
    reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not error["loc"] or reason.startswith((f"{error['loc'][0]} ", f"{error['loc'][0]}:")):
        raise ValueError(reason)
    raise ValueError(f"{error['loc'][0]} = {error['input']!r:.60}: {reason}")


def validate_attributes(model: type[pydantic.BaseModel], instance: object) -> None:
    """Replaces each attribute of `instance` that is a field of `model` with its validated value.

    Raises:
        ValueError: If an attribute is invalid or None.
    """
    for name, value in validate_model(model, {name: getattr(instance, name) for name in model.model_fields}):
        if value is None:
            raise ValueError(f"{name} = None: omit it to use the default of {type(instance).__name__}")
        object.__setattr__(instance, name, value)  # The instance may be a frozen dataclass.
