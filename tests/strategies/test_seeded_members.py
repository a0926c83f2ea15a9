"""Members that are regenerated from seeds: their noise, the gradient estimate and the memory use."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec
from scipy import stats

from popjax.strategies import DeepGA, OpenES, noise
from popjax.strategies.optimizers import OPTIMIZERS
from tests.strategies.helpers import KEY, build_members, compute_sphere, jit_unoptimized, run_generation

# A weak hash would give correlated noise for these seeds, which differ in few bits.
SEEDS = np.uint32([[0, 0], [0, 1], [1, 1], [2**31, 0], [7, 2**31]])
generate_rows = jit_unoptimized(
    lambda seeds: jax.vmap(lambda seed: noise.generate_noise(seed, 20_000))(seeds)
)


def test_noise_is_standard_normal_and_uncorrelated():
    rows = np.asarray(generate_rows(SEEDS))
    assert stats.kstest(rows.ravel(), "norm").pvalue > 0.01
    correlations = np.corrcoef([*rows[:, 1:], rows[0, :-1]])
    np.testing.assert_allclose(correlations, np.eye(len(correlations)), atol=0.03)


@pytest.mark.parametrize("chunk_size", [1, 40_000, 10**6])
def test_weighted_sum_is_independent_of_chunk_size(chunk_size, monkeypatch):
    monkeypatch.setattr(noise, "CHUNK_SIZE", chunk_size)
    factors = np.float32([1, -2, 3, 0.5, 4])
    total = jit_unoptimized(lambda: noise.sum_weighted_noise(SEEDS, factors, 20_000))()
    np.testing.assert_allclose(total, factors @ np.asarray(generate_rows(SEEDS)), atol=1e-5)


@pytest.mark.parametrize("strategy", [OpenES(8), DeepGA(8)], ids=["open-es", "deep-ga"])
def test_member_is_independent_of_batching_and_sharding(strategy):
    def build_sequentially(members, indices):
        return jax.lax.map(lambda index: strategy.member(members, index), indices)

    @jit_unoptimized
    def build_both_ways(mean):
        members, _ = strategy.ask(KEY, strategy.init(KEY, mean))
        mesh, partition = Mesh(jax.devices()[:2], "members"), PartitionSpec("members")
        sharded = jax.shard_map(
            build_sequentially, mesh=mesh, in_specs=(PartitionSpec(), partition), out_specs=partition
        )
        return build_members(strategy, members), sharded(members, jnp.arange(8))

    np.testing.assert_array_equal(*build_both_ways(np.linspace(-1, 1, 37, dtype=np.float32)))


@pytest.mark.parametrize("strategy", [OpenES(1000), DeepGA(1000)], ids=["open-es", "deep-ga"])
def test_large_population_stays_within_memory_estimate(strategy):
    weight_count = 1_700_000

    def run_step(state):
        members, state = strategy.ask(KEY, state)
        fitness = jax.lax.map(
            lambda index: -compute_sphere(strategy.member(members, index)), jnp.arange(1000)
        )
        return strategy.tell(KEY, members, fitness, state)

    state = jax.eval_shape(strategy.init, KEY, jax.ShapeDtypeStruct((weight_count,), jnp.float32))
    memory = jit_unoptimized(run_step).lower(state).compile().memory_analysis()
    actual_bytes = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    assert actual_bytes <= strategy.bytes_needed(weight_count) < 0.5e9


def test_open_es_applies_gradient_and_weight_decay():
    slope = np.float32([3, -4, 0]) / 5
    strategy = OpenES(2000, 0.5, optimizer=optax.sgd(1.0), shaping="standardised", weight_decay=0.25)
    step = jit_unoptimized(
        lambda mean: run_generation(strategy, lambda x: x @ slope, strategy.init(KEY, mean), 0)[0]
    )
    np.testing.assert_allclose(step(np.ones(3, np.float32)).mean, 0.75 + slope / 0.5, atol=0.2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*key.*:UserWarning")
def test_each_optax_optimizer_preserves_state_types_or_is_rejected():
    def run_step(strategy):
        state = strategy.init(KEY, jnp.ones(3))
        return state, strategy.tell(KEY, strategy.ask(KEY, state)[0], jnp.zeros(4), state)

    unsupported_reasons = {
        "lbfgs": "more than a gradient",
        "polyak_sgd": "more than a gradient",
        "noisy_sgd": "random key",
    }
    for name in OPTIMIZERS:
        strategy = OpenES(4, optimizer=name)
        if name in unsupported_reasons:
            with pytest.raises(
                ValueError, match=f"optimizer {name} is not supported.*{unsupported_reasons[name]}"
            ):
                strategy.check(3)
        else:
            initial_state, next_state = jax.eval_shape(run_step, strategy)  # The learning rate is traced.
            assert initial_state == next_state, name
