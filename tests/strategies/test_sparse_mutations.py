"""`deep-ga` with `mutations` resamples a few weights, and drifts across ties."""

import numpy as np
import pytest

from popjax.strategies import DeepGA
from tests.strategies.helpers import KEY, jit_unoptimized, run_generation

STRATEGY = DeepGA(population=258, sigma=2.0, parents=2, mutations=8)
MEAN = np.full(400, 100, np.float32)


@jit_unoptimized
def run_step(state, generation, fitness):
    return run_generation(STRATEGY, lambda _: fitness, state, generation)


def test_children_resample_the_expected_number_of_weights():
    _, members = run_step(STRATEGY.init(KEY, MEAN), 0, np.zeros(258, np.float32))
    candidates, children = np.split(np.asarray(members), [2])
    np.testing.assert_array_equal(candidates, [MEAN, MEAN])
    is_mutated = children != MEAN
    assert is_mutated.sum(axis=1).mean() == pytest.approx(8, rel=0.1)
    assert is_mutated.any(axis=0).mean() > 0.95
    assert (children[is_mutated].mean(), children[is_mutated].std()) == pytest.approx((0, 2), abs=0.15)


@pytest.mark.parametrize(("fitness", "has_drifted"), [(5, True), (np.nan, False)])
def test_elite_drifts_across_ties_but_not_across_failures(fitness, has_drifted):
    state = STRATEGY.init(KEY, MEAN).at[1, 0].set(0)
    for generation in range(3):
        state, _ = run_step(state, generation, np.full(258, fitness, np.float32))
    assert (STRATEGY.centre(state) != MEAN).any() == has_drifted
