"""The low-rank members of `OpenES` and its update, against their definitions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from popjax.strategies import OpenES, noise
from popjax.strategies.factory import describe_strategy
from popjax.utils.flat_arrays import count_elements, unflatten_arrays
from tests.strategies.helpers import KEY, build_members, jit_unoptimized

SHAPES = {"kernel": (7, 9), "bias": (9,), "filter": (2, 2, 3), "column": (9, 1), "gain": ()}
MEAN = np.linspace(-1, 1, count_elements(SHAPES), dtype=np.float32)
POPULATION, SIGMA = 2000, 0.5
FITNESS = np.random.default_rng(0).standard_normal(POPULATION, np.float32)


@pytest.fixture(scope="module", params=[1, 3])
def generation(request):
    """Returns the rank, each member's perturbation, and the step of SGD at a learning rate of 1."""
    settings = {"learning_rate": 1.0, "optimizer": "sgd", "shaping": "standardised", "rank": request.param}
    strategy = OpenES(POPULATION, SIGMA, **settings).bind_weight_shapes(SHAPES)

    @jit_unoptimized
    def run_generation(mean, fitness):
        members, state = strategy.ask(KEY, strategy.init(KEY, mean))
        return build_members(strategy, members), strategy.tell(KEY, members, fitness, state).mean

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(noise, "CHUNK_SIZE", 2**14)  # The sum has several chunks, and padding.
        weights, next_mean = map(np.asarray, run_generation(MEAN, FITNESS))
    return request.param, (weights - MEAN) / SIGMA, next_mean - MEAN


def test_matrices_are_perturbed_at_requested_rank(generation):
    rank, perturbations, _ = generation
    kernels = np.stack([unflatten_arrays(row, SHAPES)["kernel"] for row in perturbations[:20]])
    assert (np.linalg.matrix_rank(kernels, tol=1e-4) == rank).all()


def test_perturbations_are_antithetic_and_have_identity_covariance(generation):
    _, perturbations, _ = generation
    np.testing.assert_allclose(perturbations[0::2], -perturbations[1::2], atol=1e-5)
    covariance = perturbations.T @ perturbations / POPULATION
    np.testing.assert_allclose(covariance, np.eye(len(MEAN)), atol=0.35)
    assert np.diag(covariance).mean() == pytest.approx(1, abs=0.05)


def test_update_is_fitness_weighted_mean_of_perturbations(generation):
    _, perturbations, step = generation
    utilities = (FITNESS - FITNESS.mean()) / FITNESS.std()
    np.testing.assert_allclose(step, utilities @ perturbations / (POPULATION * SIGMA), atol=1e-5)


def test_full_rank_traces_to_same_program_as_default():
    def trace_member(strategy):
        members, _ = jax.eval_shape(lambda: strategy.ask(KEY, strategy.init(KEY, MEAN)))
        return str(jax.make_jaxpr(strategy.member)(members, jnp.int32(0)))

    assert trace_member(OpenES(rank="full").bind_weight_shapes(SHAPES)) == trace_member(OpenES())


def test_bound_strategy_is_described_by_its_rank():
    assert describe_strategy(OpenES(rank=2).bind_weight_shapes(SHAPES))["rank"] == 2


@pytest.mark.parametrize("rank", [0, -1, 1001, 1.5, 2.0, True, "2", "low", (1, 2)])
def test_invalid_rank_is_rejected(rank):
    with pytest.raises(ValueError, match="rank"):
        OpenES(rank=rank).check(10)
