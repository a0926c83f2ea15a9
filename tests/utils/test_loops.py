"""The branch of a scalar loop runs its body once or not at all."""

import jax
import pytest

from popjax.utils.loops import run_if


@pytest.mark.parametrize(("predicate", "expected"), [(True, 4), (False, 3)])
def test_run_if_applies_body_only_if_predicate_holds(predicate, expected):
    assert jax.jit(lambda flag: run_if(flag, lambda count: count + 1, 3))(predicate) == expected
