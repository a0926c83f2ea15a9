"""One gradient step on the losses of the actor and the critic, computed from one trajectory."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float32, PyTree

from popjax.backends.trajectories import Trajectory, apply_shared_network
from popjax.learners.a2c.exploration import LogStd, clip_log_std, compute_log_prob_and_entropy
from popjax.learners.a2c.options import Options
from popjax.policies import NetworkActor
from popjax.policies.actions import MIN_LEGAL_OUTPUT, Outputs
from popjax.policies.normalization import NormalizationStats, append_stats
from popjax.strategies.optimizers import make_optimizer
from popjax.types import Weights

MAX_GRADIENT_NORM = 1.0
"""The gradient of each network is clipped separately."""

Samples = Float32[Array, "features samples"]
"""One column for each frame of each lane."""


class Networks(NamedTuple):
    """The policy network and the value network."""

    actor: NetworkActor
    critic: NetworkActor


class ActorCriticWeights(NamedTuple):
    """The trainable parameters."""

    actor: Float32[Array, " actor"]
    critic: Float32[Array, " critic"]
    log_std: LogStd


class ModelState(NamedTuple):
    """The state that an update changes."""

    weights: ActorCriticWeights
    optimizer_state: optax.OptState
    observation_stats: NormalizationStats | None
    """None unless the policy is `Normalized`. The actor and the critic share them."""
    return_stats: NormalizationStats
    """The critic predicts standardized returns, so that one learning rate suits any scale of reward."""


def make_a2c_optimizer(options: Options) -> optax.GradientTransformation:
    """Returns the optimizer of `ActorCriticWeights`, which treats `log_std` as part of the actor."""
    clip = optax.clip_by_global_norm(MAX_GRADIENT_NORM)
    rates = {"actor": options.learning_rate, "critic": options.critic_learning_rate}
    optimizers = {name: optax.chain(clip, make_optimizer(options.optimizer, rates[name])) for name in rates}
    labels: Any = "actor", "critic", "actor"
    return optax.multi_transform(optimizers, ActorCriticWeights(*labels))


def compute_advantages(
    trajectory: Trajectory, values: Float32[Array, "frames+1 lanes"], discount: float, gae_lambda: float
) -> Float32[Array, "frames lanes"]:
    """Returns each frame's generalized advantage estimate (Schulman et al., 2016), or 0 if it is invalid.

    An invalid frame follows every episode, and so ends its sum. Only a terminal state has a value of 0.
    Where an episode or the horizon is truncated, the estimate bootstraps from the last observation's value.
    """
    next_values = jnp.where(trajectory.terminated, 0, discount * values[1:])
    td_errors = jnp.where(trajectory.is_valid, trajectory.rewards + next_values - values[:-1], 0)
    decays = jnp.where(trajectory.is_valid, discount * gae_lambda, 0)

    def accumulate(next_advantage: Array, frame: tuple[Array, Array]) -> tuple[Array, Array]:
        td_error, decay = frame
        advantage = td_error + decay * next_advantage
        return advantage, advantage

    return lax.scan(accumulate, jnp.zeros_like(values[0]), (td_errors, decays), reverse=True)[1]


def compute_loss(
    networks: Networks, options: Options, model: ModelState, trajectory: Trajectory, noise: Outputs
) -> tuple[Float32[Array, ""], NormalizationStats]:
    """Returns the mean loss over the valid frames, and `model.return_stats` updated with their returns.

    The gradient is on-policy: it is valid only at the weights that produced `trajectory` with `noise`.
    """
    is_valid, lane_count = trajectory.is_valid.ravel(), trajectory.is_valid.shape[1]
    observations = _mask_unused_observations(trajectory)
    sample_weights = is_valid / jnp.maximum(is_valid.sum(), 1).astype(jnp.float32)

    critic_weights = append_stats(model.weights.critic, model.observation_stats)
    predictions = _apply_network(networks.critic, critic_weights, observations)[0]
    values = model.return_stats.mean[0] + model.return_stats.std[0] * lax.stop_gradient(predictions)
    frame_values = values.reshape(-1, lane_count)
    advantages = compute_advantages(trajectory, frame_values, options.discount, options.gae_lambda).ravel()
    returns = values[:-lane_count] + advantages
    return_stats = _update_stats(model.return_stats, returns[None], is_valid)
    value_errors = predictions[:-lane_count] - (returns - return_stats.mean[0]) / return_stats.std[0]

    actor_weights = append_stats(model.weights.actor, model.observation_stats)
    outputs = _apply_network(networks.actor, actor_weights, observations[:, :-lane_count])
    if networks.actor.can_return_inf:
        outputs = jnp.maximum(outputs, MIN_LEGAL_OUTPUT)
    log_prob, entropy = compute_log_prob_and_entropy(
        networks.actor.action_kind, outputs, model.weights.log_std, _flatten_frames(trajectory.actions), noise
    )
    losses = jnp.square(value_errors) / 2 - _standardize(advantages, sample_weights) * log_prob
    return (sample_weights * (losses - options.entropy * entropy)).sum(), return_stats


def update_model(
    networks: Networks, options: Options, model: ModelState, trajectory: Trajectory, noise: Outputs
) -> ModelState:
    """Takes one optimizer step, and adds `trajectory` to the statistics."""

    def compute_loss_at(weights: ActorCriticWeights) -> tuple[Float32[Array, ""], NormalizationStats]:
        return compute_loss(networks, options, model._replace(weights=weights), trajectory, noise)

    gradient, return_stats = jax.grad(compute_loss_at, has_aux=True)(model.weights)
    optimizer = make_a2c_optimizer(options)
    updates, optimizer_state = optimizer.update(gradient, model.optimizer_state, model.weights)
    weights: Any = optax.apply_updates(model.weights, updates)
    weights = weights._replace(log_std=clip_log_std(weights.log_std, options.sigma))
    observation_stats = model.observation_stats and _update_stats(
        model.observation_stats, _flatten_frames(trajectory.observations[:-1]), trajectory.is_valid.ravel()
    )
    return ModelState(weights, optimizer_state, observation_stats, return_stats)


def estimate_update_bytes(networks: Networks, sample_count: int) -> int:
    """Returns the memory for one update: twice the gradient's residuals, plus the optimizer's state."""

    def count_residuals(network: NetworkActor) -> int:
        def run_forward_pass(weights: Weights, inputs: Samples) -> PyTree:
            return weights, inputs, jax.vjp(lambda weights: _apply_network(network, weights, inputs), weights)

        weights = jax.ShapeDtypeStruct((network.weight_count,), jnp.float32)
        inputs = jax.ShapeDtypeStruct((network.input_size, sample_count), jnp.float32)
        return sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(run_forward_pass, weights, inputs)))

    return 4 * sum(2 * count_residuals(network) + 8 * network.weight_count for network in networks)


def _flatten_frames(frames: Array) -> Array:
    """Reshapes [frames, ..., lanes] to [..., frames * lanes]."""
    return jnp.moveaxis(frames, 0, -2).reshape(*frames.shape[1:-1], -1)


def _mask_unused_observations(trajectory: Trajectory) -> Samples:
    """Zeroes the observations that the loss does not use, such as terminal ones, which may not be finite."""
    is_bootstrap = jnp.pad(trajectory.is_valid & ~trajectory.terminated, ((1, 0), (0, 0)))
    is_used = jnp.pad(trajectory.is_valid, ((0, 1), (0, 0))) | is_bootstrap
    return _flatten_frames(jnp.where(is_used[:, None], trajectory.observations, 0))


def _apply_network(network: NetworkActor, weights: Weights, observations: Samples) -> Samples:
    affine = _shared_affine if network.module_adapter.is_dense_network else None
    return apply_shared_network(network, network.unpack_weights(weights), observations, affine)


def _shared_affine(kernel: Float32[Array, "inputs outputs 1"], bias: Array | None, x: Samples) -> Samples:
    product = kernel[..., 0].T @ x
    return product if bias is None else product + bias


def _update_stats(stats: NormalizationStats, values: Samples, mask: Bool[Array, " n"]) -> NormalizationStats:
    """Adds each column of `values` that `mask` selects, as an episode of one step."""
    return stats.merge_moments(jnp.stack([values, jnp.zeros_like(values)])[..., None], mask[:, None] * 1)


def _standardize(values: Float32[Array, " n"], sample_weights: Float32[Array, " n"]) -> Float32[Array, " n"]:
    centered = values - (sample_weights * values).sum()
    return centered * lax.rsqrt((sample_weights * jnp.square(centered)).sum() + 1e-20)
