"""`validate_int` accepts exactly the integers within its bounds."""

import numpy as np
import pytest

from popjax_envs.validation import validate_int


@pytest.mark.parametrize("value", [1, 2**70, np.uint8(3), np.array(3)])
def test_integer_is_converted_when_there_is_no_maximum(value):
    actual = validate_int("count", value, 1)
    assert (type(actual), actual) == (int, value)


@pytest.mark.parametrize(
    ("value", "maximum", "message"),
    [
        (0, None, "count must be at least 1, not 0"),
        (6, 5, "count must be from 1 to 5, not 6"),
        (2.0, None, "count must be an integer, not 2.0"),
        (True, None, "count must be an integer, not True"),
    ],
)
def test_invalid_value_is_rejected(value, maximum, message):
    with pytest.raises(ValueError, match=message):
        validate_int("count", value, 1, maximum)
