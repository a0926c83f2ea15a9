"""The Brax benchmark at a tiny size."""

from bench import brax
from bench.timing import Options


def test_both_sides_run_the_same_steps():
    (row,) = brax.measure_mixed(Options(tiny=True))
    assert row.details == {"active_steps": 20, "baseline_active_steps": 20}
