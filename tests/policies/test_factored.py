"""Networks that are evaluated from low-rank factors, against the same networks with materialized matrices."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from popjax.policies import GRU, MLP, SRN, Conv, Normalized
from popjax.policies.factored import act_factored, count_weights_per_lane
from popjax.policies.factory import make_actor
from popjax.strategies import OpenES
from popjax.strategies.base import bind_low_rank

OUTPUT_SIZE = 3
BOUNDS = (-1.0,) * OUTPUT_SIZE, (1.0,) * OUTPUT_SIZE


class LinenLSTM(nn.Module):
    """`OptimizedLSTMCell` concatenates the kernels of its gates."""

    def initialize_carry(self, key, input_shape):
        return jnp.full(12, 0.1), jnp.full(12, -0.2)

    @nn.compact
    def __call__(self, carry, x):
        carry, x = nn.OptimizedLSTMCell(12)(carry, x)
        return carry, nn.Dense(OUTPUT_SIZE)(x)


class LinenContractions(nn.Module):
    """Uses its matrices in each orientation, on a sequence, and inside `jit` and `remat`."""

    @nn.compact
    def __call__(self, x):
        first, second = (self.param(name, nn.initializers.normal(), (5, 6)) for name in ("first", "second"))
        x = nn.LayerNorm()(nn.remat(nn.Dense)(5)(x))
        x = jax.jit(jnp.matmul)(nn.gelu(x @ first), second.T) + jnp.einsum("ij,tj->it", first, x @ second).T
        x = nn.MultiHeadDotProductAttention(num_heads=1, use_bias=False)(x)
        return (jnp.concatenate([first, second]) @ jnp.append(x.mean(axis=0), 1))[:OUTPUT_SIZE]


class LinenEmbedding(nn.Module):
    """No rule covers a lookup, a product of two weight matrices, or a loop."""

    @nn.compact
    def __call__(self, x):
        square = self.param("square", nn.initializers.normal(), (4, 4))
        x = nn.Embed(6, 4)(jnp.argmax(x)) @ (square @ square)
        return nn.Dense(OUTPUT_SIZE)(jax.lax.fori_loop(0, 2, lambda _, x: jnp.tanh(x @ square), x))


def make_nnx_mlp():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(6, 12, rngs=rngs), nnx.relu, nnx.Linear(12, OUTPUT_SIZE, rngs=rngs))


def make_case(network, shape, rank, materialized_count=0, is_slow=False):
    marks = [pytest.mark.slow] * is_slow
    return pytest.param(network, shape, rank, materialized_count, id=type(network).__name__, marks=marks)


@pytest.mark.parametrize(
    ("network", "shape", "rank", "materialized_count"),
    [
        make_case(Normalized(MLP((12, 12))), (6,), rank=1),
        make_case(SRN((12,), bias=False), (6,), rank=10, is_slow=True),
        make_case(GRU((12,)), (6,), rank=2, is_slow=True),
        make_case(Conv((12,), channels=(2,)), (5, 5, 2), rank=1),
        make_case(LinenLSTM(), (6,), rank=2),
        make_case(LinenContractions(), (2, 6), rank=3, is_slow=True),
        make_case(LinenEmbedding(), (6,), rank=1, materialized_count=6 * 4 + 3 * 16),
        make_case(make_nnx_mlp(), (6,), rank=1),
    ],
)
def test_factored_actions_match_materialized_member(network, shape, rank, materialized_count):
    actor = make_actor(network, shape, OUTPUT_SIZE, "continuous", BOUNDS)
    _, layout = bind_low_rank(OpenES(rank=rank), actor)
    rng, size = np.random.default_rng(0), actor.trainable_weight_count
    mean, stats = np.split(0.3 * rng.standard_normal(actor.weight_count, np.float32), [size])
    noise = rng.standard_normal(layout.noise_size, np.float32)
    observation = rng.standard_normal(actor.input_size, np.float32)

    @jax.jit
    def compute_outputs(mean, stats, noise, observation):
        state = jax.tree.map(lambda x: x + 0.5, actor.init_actor_state(jnp.uint32(0)))
        shared = actor.unpack_weights(jnp.append(mean, stats))
        member = actor.unpack_weights(jnp.append(layout.perturb_weights(mean, -0.2, noise), stats))
        factored = act_factored(actor, layout.perturb_arrays(shared, -0.2, noise), state, observation)
        return factored, actor.act(member, state, observation), actor.act(shared, state, observation)

    actual, expected, unperturbed = compute_outputs(mean, np.abs(stats) + 0.5, noise, observation)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5), actual, expected)
    assert np.abs(actual.action - unperturbed.action).max() > 0.01
    assert count_weights_per_lane(actor, layout) == layout.noise_size + materialized_count
