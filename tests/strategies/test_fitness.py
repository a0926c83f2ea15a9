"""Fitness shaping under ties and failures."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy.stats import rankdata

from popjax.strategies.fitness import compute_centered_ranks, standardize_fitness
from tests.strategies.helpers import jit_unoptimized

compute_ranks, standardize = jit_unoptimized(compute_centered_ranks), jit_unoptimized(standardize_fitness)
FITNESS_VALUES = st.lists(
    st.sampled_from([np.nan, np.inf, -np.inf, 0, 500]) | st.integers(-(10**6), 10**6), min_size=4, max_size=4
).map(np.float32)


def test_close_values_are_standardized_accurately():
    shaped = standardize(np.float32([500, 500, 500, 499.875]))
    np.testing.assert_allclose(shaped, [0.577, 0.577, 0.577, -1.732], atol=1e-3)


@given(FITNESS_VALUES)
def test_ties_share_ranks_and_failures_rank_last(fitness):
    expected = rankdata(np.where(np.isfinite(fitness), fitness, -np.inf))
    np.testing.assert_allclose(compute_ranks(fitness), (expected - 1) / 3 - 0.5, atol=1e-6)


@given(FITNESS_VALUES)
def test_standardized_fitness_is_finite_and_lowest_for_failures(fitness):
    shaped = np.asarray(standardize(fitness))
    is_constant = len(set(np.where(np.isfinite(fitness), fitness, -np.inf))) == 1
    assert (shaped.mean(), shaped.std()) == pytest.approx((0, 0 if is_constant else 1), abs=1e-5)
    assert (shaped[~np.isfinite(fitness)] == shaped.min()).all()
