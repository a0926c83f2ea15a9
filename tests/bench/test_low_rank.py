"""The low-rank benchmark at a tiny size."""

import numpy as np
import pytest

from bench import low_rank
from bench.timing import Options


def test_both_libraries_start_from_same_weights():
    searches = (
        low_rank.make_popjax_search(low_rank.TINY_TASK),
        low_rank.make_evosax_search(low_rank.TINY_TASK),
    )
    np.testing.assert_array_equal(*(search.get_mean(search.init(3)) for search in searches))


@pytest.mark.slow
def test_both_libraries_count_same_steps():
    rows = list(low_rank.measure_throughput(Options(tiny=True)))
    counts = [row.details[key] for row in rows for key in ("active_steps", "baseline_active_steps")]
    assert counts == [16 * 20] * 4


@pytest.mark.slow
def test_training_ends_at_target_or_is_reported_as_missed():
    (row,) = low_rank.measure_learning(Options(tiny=True))
    for name in "popjax", low_rank.EVOSAX:
        (run,) = row.details[name]
        is_reached = run["score"] >= low_rank.TINY_TASK.target_score
        assert is_reached or (run["generation_count"] == 2 and "missed" in row.details["note"])
