"""Runs episodes a few steps at a time, for replays.

One compiled program serves every episode length and frame interval. It keeps no history: the caller asks
for the steps that it needs.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float32, PyTree

from popjax.backends import base, compilation, loops, selection
from popjax.backends.lanes.binding import make_lane_binding
from popjax.backends.lanes.planning import CPU_LANE_COUNT, HUGE_NETWORK_WEIGHT_COUNT
from popjax.backends.lanes.rollout import LaneRollout
from popjax.backends.registry import AUTO
from popjax.policies import Actor
from popjax.rollout.spec import MAX_STALL_TIMEOUT_STEPS, EpisodeSeeds, EpisodeState, ResolvedEnv, RolloutSpec
from popjax.types import EnvParams, IntScalar, Observations, Population, WeightMatrix
from popjax_envs.base import MAX_EPISODE_STEPS

MAX_STEPS_PER_CALL = 2**16
"""Python cannot be interrupted during a compiled call."""


class RecordedStep(NamedTuple):
    """One step of each member, which is on the last axis. A finished member keeps its final values."""

    episode_state: EpisodeState
    is_active: Bool[Array, " members"]
    observation: Observations
    action: Array
    """The action that an active member takes next, in response to `observation`."""


class _MemberBatch(NamedTuple):
    """The members that share a batch of lanes, and what each lane holds of them."""

    members: Population
    lane_params: PyTree


@functools.partial(compilation.jit, static_argnums=0)
def _init_batch(
    rollout: LaneRollout, params: EnvParams, weights: WeightMatrix, episode: EpisodeSeeds
) -> tuple[_MemberBatch, RecordedStep]:
    actor, executor = rollout.spec.actor, rollout.execution_plan.executor
    members = actor.stack_members(weights)

    def init_lane(member_index: IntScalar) -> tuple[PyTree, RecordedStep]:
        state = rollout.spec.init_episode(episode, params)
        observation = jnp.zeros(actor.input_size, jnp.float32)
        arrays = actor.unpack_weights(weights[0])
        output_types = jax.eval_shape(actor.act, arrays, state.actor_state, observation)
        step = RecordedStep(state, jnp.bool_(True), observation, jnp.zeros_like(output_types.action))
        return make_lane_binding(actor, executor, members).load_lane_params(member_index), step

    lane_params, step = jax.vmap(init_lane, out_axes=-1)(jnp.arange(executor.lane_count) % len(weights))
    return _MemberBatch(members, lane_params), step


@functools.partial(compilation.jit, static_argnums=0)
def _advance_batch(
    rollout: LaneRollout, params: EnvParams, step_count: IntScalar, batch: _MemberBatch, step: RecordedStep
) -> RecordedStep:
    """Runs up to `step_count` steps. The result has the observation and the action of the last one."""
    spec, executor = rollout.spec, rollout.execution_plan.executor

    def run_steps() -> RecordedStep:
        binding = make_lane_binding(spec.actor, executor, batch.members)
        act = binding.make_act(batch.lane_params, step.is_active)

        def should_continue(remaining_count: Array, step: RecordedStep) -> Array:
            return (remaining_count > 0) & step.is_active.any()

        def run_step(remaining_count: Array, step: RecordedStep) -> tuple[Array, RecordedStep]:
            remaining_count -= 1
            lane_ops = executor.make_lane_ops(step.is_active)
            result = spec.step_episode(lane_ops, act, params, step.episode_state, executor.compile_env_call)
            next_step = RecordedStep(result.episode_state, ~result.is_done, result.observation, result.action)
            # The barrier keeps the select out of the step, which is then fused and rounded as in training.
            return remaining_count, optax.tree.where(step.is_active, lane_ops.prevent_fusion(next_step), step)

        return loops.run_cursor_loop(should_continue, run_step, step_count, step)

    return executor.compile_rollout(run_steps)()


class Recorder:
    """Runs the same episode for each row of `weights`, without a stall timeout."""

    def __init__(
        self,
        resolved_env: ResolvedEnv,
        actor: Actor,
        weights: Float32[np.ndarray, "members weights"],
        episode: EpisodeSeeds,
        device: str | None = None,
    ) -> None:
        # This timeout never expires, but makes each episode track its `best_return_step`.
        spec = RolloutSpec(resolved_env.env, actor, stall_timeout_steps=MAX_STALL_TIMEOUT_STEPS)
        self._rollout = cast(LaneRollout, selection.make_rollout(spec, CPU_LANE_COUNT, 1, device, AUTO))
        self._member_count, plan = len(weights), self._rollout.execution_plan
        # A single member is copied to each lane, to reuse the compiled program, unless it is huge.
        is_single_and_huge = len(weights) == 1 and actor.weight_count >= HUGE_NETWORK_WEIGHT_COUNT
        batch_size = 1 if is_single_and_huge else plan.executor.lane_count
        batch_shape = base.ceil_divide(len(weights), batch_size), batch_size, weights.shape[1]
        inputs = jax.device_get(resolved_env.params), list(np.resize(weights, batch_shape))
        self._params, weight_batches = jax.device_put(inputs, plan.devices[0])
        results = [_init_batch(self._rollout, self._params, batch, episode) for batch in weight_batches]
        self._batches, self._initial_steps = zip(*results, strict=True)
        self._initial_time = int(self._initial_steps[0].episode_state.env_state.time[0])

    def record_final_step(self) -> RecordedStep:
        """Returns the step in which each member's episode ends."""
        step_limit = self._rollout.spec.env.get_step_limit(self._params) or MAX_EPISODE_STEPS
        return self._concatenate(self._advance(self._initial_steps, step_limit - self._initial_time))

    def record_steps(self, times: Iterable[int]) -> Iterator[RecordedStep]:
        """Yields the step at each of `times`, which must be increasing."""
        next_steps, next_time = self._initial_steps, self._initial_time
        for time in times:
            steps = self._advance(next_steps, time - next_time)
            next_steps, next_time = self._advance(steps, 1), time + 1
            observation, action = self._concatenate((step.observation, step.action) for step in next_steps)
            yield self._concatenate(steps)._replace(observation=observation, action=action)

    def _advance(self, steps: tuple[RecordedStep, ...], step_count: int) -> tuple[RecordedStep, ...]:
        """Advances each batch, whose state is the corresponding item of `steps`."""
        while step_count > 0 and any(np.asarray(step.is_active).any() for step in steps):
            call_step_count = np.int32(min(step_count, MAX_STEPS_PER_CALL))
            advance = functools.partial(_advance_batch, self._rollout, self._params, call_step_count)
            steps = tuple(map(advance, self._batches, steps))
            step_count -= MAX_STEPS_PER_CALL
        return steps

    def _concatenate(self, trees: Iterable[PyTree]) -> PyTree:
        """Joins a pytree of each batch, and drops the lanes that only pad the last batch."""
        return jax.tree.map(lambda *parts: np.concatenate(parts, axis=-1)[..., : self._member_count], *trees)
