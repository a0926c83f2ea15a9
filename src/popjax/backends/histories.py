"""Records every step of every episode. Unlike a rollout's, its memory grows with the step limit."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float32, PyTree

from popjax.backends.base import Rollout
from popjax.backends.cpu_kernel.layers import unrolled_affine
from popjax.backends.lanes.planning import HUGE_NETWORK_WEIGHT_COUNT
from popjax.policies.layers import matmul_affine
from popjax.rollout.host_accumulator import TRAJECTORY_KEYS
from popjax.rollout.spec import EpisodeSeeds, EpisodeState, RolloutSpec, Scores
from popjax.rollout.summaries import get_inner_state, make_example_action
from popjax.types import EnvParams, WeightMatrix, Weights
from popjax_envs.lane_ops import LaneOps

COPY_COUNT = 3
"""The trajectories exist as recorded, with the initial step prepended, and arranged by member."""


class Trajectories(NamedTuple):
    """Every step of each member's episodes, padded to the step limit.

    `actions[..., t]` responds to `observations[..., t]`. After an episode's last step, its observation and
    state repeat, and its actions and rewards are 0.

    Attributes:
        observations: The policy's flat inputs, before any normalization.
        actions: An index for a choice, and otherwise a flat vector.
        rewards: The reward of each step.
        states: The environment's own states, with the leading axes of `observations`. It is None for an
            environment on the host.
    """

    observations: Float32[Array, "members episodes steps+1 inputs"]
    actions: Array
    rewards: Float32[Array, "members episodes steps"]
    states: PyTree


def estimate_trajectory_bytes(rollout: Rollout, params: EnvParams, episode_count: int, length: int) -> int:
    """Returns the memory that `record_trajectories` needs for episodes of `length` steps."""
    env, actor = rollout.spec.env, rollout.spec.actor

    def init_state(params: EnvParams) -> PyTree:
        return env.init_state(env.sample_episode(jax.random.key(0), params), params)

    state = None if rollout.is_eager else jax.eval_shape(init_state, params)
    leaves = jax.tree.leaves((state, make_example_action.eval_shape(actor)))
    step_size = sum(leaf.size for leaf in leaves) + actor.input_size + 1
    return COPY_COUNT * 4 * step_size * (length + 1) * rollout.member_count * episode_count


def record_trajectories(
    rollout: Rollout, params: EnvParams, weights: WeightMatrix, episodes: EpisodeSeeds, length: int
) -> tuple[Scores, Trajectories]:
    """Runs each member on `episodes`, which must take at most `length` steps."""
    if rollout.is_eager:
        spec = dataclasses.replace(rollout.spec, host_trajectory_length=length)
        scores = dataclasses.replace(rollout, spec=spec)(params, weights, episodes)
        info: dict[str, Any] = dict(scores.info)
        arrays: Any = (np.moveaxis(info.pop(key), (-2, -1), (0, 1)) for key in TRAJECTORY_KEYS)
        return scores._replace(info=info), Trajectories(*arrays, states=None)  # type: ignore[misc]
    record = functools.partial(_record_episode, rollout.spec, params, length)
    scores, trajectories = jax.vmap(jax.vmap(record, (None, 0)), (0, None))(weights, episodes)
    return jax.tree.map(lambda values: jnp.moveaxis(values, (0, 1), (-2, -1)), scores), trajectories


def _record_episode(
    spec: RolloutSpec, params: EnvParams, length: int, weights: Weights, episode: EpisodeSeeds
) -> tuple[Scores, Trajectories]:
    actor, env, lane_ops = spec.actor, spec.env, LaneOps()
    # A small network adds in the order of the kernels, so that it tends to take the same actions.
    is_small = actor.supports_lane_axis and actor.weight_count < HUGE_NETWORK_WEIGHT_COUNT
    affine: Any = unrolled_affine if is_small else matmul_affine
    act = functools.partial(actor.act, actor.unpack_weights(weights), affine=affine)

    def observe_state(state: EpisodeState) -> tuple[Array, PyTree]:
        return env.observe(lane_ops, state.env_state, params), get_inner_state(state.env_state)

    def run_step(carry: tuple[EpisodeState, Bool[Array, ""]], _: None) -> tuple[tuple, tuple]:
        state, is_done = carry
        step = spec.step_episode(lane_ops, act, params, state)
        state = optax.tree.where(is_done, state, step.episode_state)
        outputs = step.action, step.reward
        outputs = optax.tree.where(is_done, optax.tree.zeros_like(outputs), outputs)
        return (state, is_done | step.is_done), (observe_state(state), outputs)

    state = spec.init_episode(episode, params)
    state = state._replace(env_state=env.init_first_decision_state(episode.start, params))
    (final_state, _), (observed, outputs) = jax.lax.scan(run_step, (state, jnp.bool_(False)), length=length)
    observations, states = jax.tree.map(
        lambda first, rest: jnp.concatenate([jnp.asarray(first)[None], rest]), observe_state(state), observed
    )
    return final_state.score, Trajectories(observations, *outputs, states)  # type: ignore[call-arg]
