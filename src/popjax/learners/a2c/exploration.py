"""The stochastic policy: exploration noise on the actor's outputs, and the log probability of an action.

A choice is sampled from the softmax of the outputs, and a button from its sigmoid. A continuous action is
Gaussian around its output, before the tanh that keeps it in bounds, with a learned standard deviation.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, UInt32

from popjax.policies.actions import ActionKind, Outputs, add_sampling_noise, iterate_heads

LogStd = Float32[Array, " continuous_outputs"]

MIN_STD_RATIO, MAX_STD_RATIO = 0.01, 3.0
"""The bounds of the standard deviation, as multiples of `sigma`.

Without an upper bound, the entropy bonus would raise it indefinitely once the tanh saturates.
"""


def clip_log_std(log_std: LogStd, sigma: float) -> LogStd:
    """Clips `log_std` to its bounds around the initial standard deviation `sigma`."""
    return jnp.clip(log_std, jnp.log(MIN_STD_RATIO * sigma), jnp.log(MAX_STD_RATIO * sigma))


def sample_noise(
    action_kind: ActionKind, seed: UInt32[Array, "2"], output_size: int, count: int, log_std: LogStd
) -> Outputs:
    """Returns noise of shape `(output_size, count)` to add to the actor's outputs."""
    zeros = jnp.zeros((output_size, count), jnp.float32)
    discrete = add_sampling_noise(action_kind, zeros, seed[0], seed[1] + jnp.arange(count, dtype=jnp.uint32))
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    gaussian = jnp.exp(log_std)[:, None] * jax.random.normal(key, (len(log_std), count), jnp.float32)
    heads = iterate_heads(action_kind, output_size)
    return jnp.concatenate(
        [gaussian[head.continuous] if head.kind == "continuous" else discrete[head.outputs] for head in heads]
    )


def compute_log_prob_and_entropy(
    action_kind: ActionKind, outputs: Outputs, log_std: LogStd, actions: Array, noise: Outputs
) -> tuple[Float32[Array, " samples"], Float32[Array, " samples"]]:
    """Returns the log probability of `actions`, and the entropy of their distribution.

    `actions` must have been selected from `outputs + noise`. The heads of an action are independent.
    """
    if not isinstance(action_kind, str):
        terms = [
            compute_log_prob_and_entropy(kind, outputs[rows], log_std[std_rows], actions[values], noise[rows])
            for kind, rows, values, std_rows in iterate_heads(action_kind, len(outputs))
        ]
        return jax.tree.map(lambda *head_terms: sum(head_terms), *terms)
    if action_kind == "choice":
        log_probs = jax.nn.log_softmax(outputs, axis=0)
        one_hot = jnp.arange(len(outputs))[:, None] == actions
        return jnp.where(one_hot, log_probs, 0).sum(axis=0), -(jnp.exp(log_probs) * log_probs).sum(axis=0)
    if action_kind == "buttons":
        log_pressed = jax.nn.log_sigmoid(outputs)
        log_released = log_pressed - outputs
        entropies = -log_released - jnp.exp(log_pressed) * outputs
        return jnp.where(actions, log_pressed, log_released).sum(axis=0), entropies.sum(axis=0)
    z_scores = (lax.stop_gradient(outputs + noise) - outputs) * jnp.exp(-log_std)[:, None]
    log_normalizer = (log_std + math.log(math.tau) / 2).sum()
    entropy = jnp.full(outputs.shape[1], log_normalizer + len(outputs) / 2)
    return -jnp.square(z_scores).sum(axis=0) / 2 - log_normalizer, entropy
