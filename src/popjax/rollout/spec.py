"""The definition of an episode and its score, which every back end shares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from popjax.policies.actor import Actor, ActorOutput, ActorState
from popjax.policies.low_rank import LowRankLayout
from popjax.policies.normalization import update_moments
from popjax.rollout.host_accumulator import HostAccumulatorFactory
from popjax.rollout.ring_buffer import StepCount, append_to_ring_buffer
from popjax.rollout.summaries import (
    KEY_PREFIX,
    Step,
    Summarizer,
    get_inner_state,
    make_example_action,
    make_summarizer,
)
from popjax.types import EnvParams, EnvState, IntScalar, Observations
from popjax.utils.loops import get_row
from popjax_envs.base import BatchedEnv
from popjax_envs.lane_ops import LaneOps
from popjax_envs.validation import validate_int

MAX_JOB_COUNT = 2**26
"""The limit on members times episodes in one rollout."""
MAX_STALL_TIMEOUT_STEPS = 2**31 - 1
MAX_UNCOMPENSATED_STEPS = 500
"""Up to this many rewards, a plain float32 sum has a relative error of at most about 1e-5."""

MOMENTS_KEY = "observations"
"""The key in `Scores.info` of the moments of an episode's observations."""
RING_BUFFER_KEY = "recent"
"""The key in `Scores.info` of an episode's last observations."""
ACCUMULATORS: dict[str, Callable] = {MOMENTS_KEY: update_moments, RING_BUFFER_KEY: append_to_ring_buffer}
"""By key, the function `(accumulator, observation, step_count) -> accumulator`."""

Act = Callable[[ActorState, Observations], ActorOutput]
"""`Actor.act`, bound to the weights of each lane."""
Wrapper = Callable[[Callable], Callable]
Info = Mapping[str, Array]


class ResolvedEnv(NamedTuple):
    """An environment with its parameters."""

    env: Any
    """A `BatchedEnv` or a `HostEnv`."""
    params: EnvParams


class Scores(NamedTuple):
    """The result of each member in each episode.

    Attributes:
        returns: The sum of the rewards. It is NaN where the policy's output was not finite.
        steps: The length of the episode.
        info: The environment's info at the last step, and any accumulators.
    """

    returns: Float32[Array, "members episodes"]
    steps: Int32[Array, "members episodes"]
    info: Info

    @property
    def summaries(self) -> dict[str, Float32[Array, "members episodes ..."]]:
        """The value of each requested summary, by name. The axes of an array value come last."""
        summaries, batch_ndim = {}, self.returns.ndim
        for key, values in self.info.items():
            if key.startswith(KEY_PREFIX):
                # Any axes of a `vmap` or a `scan` precede the value's, and members and episodes follow them.
                start = max(batch_ndim - 2, 0)
                axes = list(range(values.ndim))
                stop = start + values.ndim - batch_ndim
                order = *axes[:start], *axes[stop:], *axes[start:stop]
                summaries[key.removeprefix(KEY_PREFIX)] = values.transpose(order)
        return summaries


class EpisodeSeeds(NamedTuple):
    """The random inputs that determine an episode."""

    start: Array
    """The argument of the environment's `init_state`."""
    seed: UInt32[Array, "*episodes"]
    """The seed of sampled actions."""

    def get_episode(self, index: IntScalar) -> "EpisodeSeeds":
        """Returns the seeds of the episode `index`."""
        return jax.tree.map(lambda x: get_row(x, index), self)


class EpisodeState(NamedTuple):
    """The state of the running episode in each lane."""

    env_state: EnvState
    actor_state: ActorState
    score: Scores
    best_return: Float32[Array, "*lanes"]
    """The highest return so far. It and its step are tracked only with a stall timeout."""
    best_return_step: Int32[Array, "*lanes"]
    rounding_error: Float32[Array, "*lanes"] | None = None
    """The Kahan compensation term of `score.returns`, if `RolloutSpec.uses_kahan_sum`."""


class StepResult(NamedTuple):
    """One transition in each lane."""

    episode_state: EpisodeState
    is_done: Bool[Array, "*lanes"]
    """Whether the episode terminated, was truncated, stalled or failed."""
    observation: Observations
    """The observation that `action` responds to."""
    action: Array
    reward: Float32[Array, "*lanes"]
    terminated: Bool[Array, "*lanes"]
    """Whether the environment reached a terminal state."""


def needs_kahan_sum(env: BatchedEnv, params: EnvParams) -> bool:
    """Returns False if `params` limit every episode to `MAX_UNCOMPENSATED_STEPS`."""
    max_steps = env.get_step_limit(params)
    return max_steps is None or max_steps > MAX_UNCOMPENSATED_STEPS


@dataclass(frozen=True)
class RolloutSpec:
    """Everything that determines a score apart from the arrays. It is hashable, and has no schedule.

    Attributes:
        env: The environment.
        actor: The policy, without its weights.
        stall_timeout_steps: An episode ends after this many steps without a new highest return. 0 and None
            disable the timeout.
        tracks_moments: Whether each episode accumulates the moments of its observations.
        ring_buffer_size: How many of its last observations each episode keeps.
        uses_kahan_sum: Whether rewards after `MAX_UNCOMPENSATED_STEPS` are added with Kahan summation.
        summarizer: The summaries that each episode accumulates, or None.
        host_trajectory_length: For a `HostEnv`, how many steps each episode records in full.
        low_rank_layout: The layout of low-rank members, which a back end may evaluate from their factors.
    """

    env: BatchedEnv
    actor: Actor
    stall_timeout_steps: int | None = None
    tracks_moments: bool = False
    ring_buffer_size: int = 0
    uses_kahan_sum: bool = True
    summarizer: Summarizer | None = None
    host_trajectory_length: int = 0
    low_rank_layout: LowRankLayout | None = None

    def __post_init__(self) -> None:
        if self.stall_timeout_steps is not None:
            timeout = validate_int("patience", self.stall_timeout_steps, 0, MAX_STALL_TIMEOUT_STEPS)
            object.__setattr__(self, "stall_timeout_steps", timeout or None)

    @classmethod
    def for_env(
        cls, env: BatchedEnv, params: EnvParams, actor: Actor, summaries: Any = None, **options: Any
    ) -> "RolloutSpec":
        """Returns a spec with `summaries` that uses Kahan summation only if `params` allow long episodes."""
        summarizer = make_summarizer(summaries, env, params, actor)
        return cls(env, actor, uses_kahan_sum=needs_kahan_sum(env, params), summarizer=summarizer, **options)

    @property
    def summary_size(self) -> int:
        """The number of elements in the summaries of one episode."""
        return self.summarizer.size if self.summarizer else 0

    @property
    def make_host_accumulator(self) -> HostAccumulatorFactory | None:
        """What a worker process needs for the summaries and the trajectory, or None if there are neither."""
        if not (summarizer := self.summarizer) and not self.host_trajectory_length:
            return None
        summaries, totals = (summarizer.summaries, summarizer.init_totals(np)) if summarizer else ({}, {})
        action = make_example_action.eval_shape(self.actor)
        return HostAccumulatorFactory(
            summaries, totals, action.shape, action.dtype, self.host_trajectory_length
        )

    @property
    def accumulator_row_counts(self) -> dict[str, int]:
        """The size of each enabled accumulator, in observations."""
        row_counts = {MOMENTS_KEY: 2 if self.tracks_moments else 0, RING_BUFFER_KEY: self.ring_buffer_size}
        return {key: row_count for key, row_count in row_counts.items() if row_count}

    def init_accumulators(self) -> dict[str, Array]:
        """Returns the empty accumulators of one episode."""
        row_counts, input_size = self.accumulator_row_counts, self.actor.input_size
        return {key: jnp.zeros((count, input_size), jnp.float32) for key, count in row_counts.items()}

    def update_accumulators(self, info: Info, observation: Observations, step_count: StepCount) -> Info:
        """Adds an episode's `step_count`th observation, counted from 1, to the accumulators in `info`."""
        keys = self.accumulator_row_counts
        return {key: ACCUMULATORS[key](info[key], observation, step_count) for key in keys}

    def init_episode(self, episode: EpisodeSeeds, params: EnvParams) -> EpisodeState:
        """Returns the initial state of one episode, without a lane axis."""
        zero_return, zero_count = jnp.float32(0), jnp.int32(0)
        info = dict.fromkeys(self.env.info_names, zero_count) | self.init_accumulators()
        info |= self.summarizer.init_totals() if self.summarizer else {}
        env_state = self.env.init_state(episode.start, params)
        actor_state = self.actor.init_actor_state(episode.seed)
        score = Scores(zero_return, zero_count, info)
        rounding_error = zero_return if self.uses_kahan_sum else None
        return EpisodeState(env_state, actor_state, score, zero_return, zero_count, rounding_error)

    def step_episode(
        self, lane_ops: LaneOps, act: Act, params: EnvParams, state: EpisodeState, wrap: Wrapper = lambda f: f
    ) -> StepResult:
        """Advances the episode in each lane by one step.

        Args:
            lane_ops: The back end's implementation of the environment's data-dependent operations.
            act: The policy.
            params: The environment's parameters.
            state: The state before the step.
            wrap: Wraps the environment's `observe` and `step`, for example to compile each apart.
        """
        observation = wrap(self.env.observe)(lane_ops, state.env_state, params)
        action, is_finite, actor_state = act(state.actor_state, observation)
        env_state, reward, terminated, env_info = wrap(self.env.step)(
            lane_ops, state.env_state, action, params
        )
        # If an environment starts before time 0, the actor's state ignores the steps until then.
        actor_state = jax.tree.map(
            lambda new, old: jnp.where(state.env_state.time < 0, old, new), actor_state, state.actor_state
        )
        info = {name: env_info[name] for name in self.env.info_names}
        info |= self.update_accumulators(state.score.info, observation, env_state.time)
        if summarizer := self.summarizer:
            next_observation = observation
            if summarizer.reads_observation:
                next_observation = wrap(self.env.observe)(lane_ops, env_state, params)
            step = Step(get_inner_state(env_state), next_observation, action, reward, env_info)
            info |= summarizer.update_totals(state.score.info, step, env_state.time)

        _, _, score, best_return, best_return_step, rounding_error = state
        addend = reward if rounding_error is None else reward - rounding_error
        returns = lane_ops.prevent_fusion(jnp.where(is_finite, score.returns + addend, jnp.nan))
        if rounding_error is not None:
            # Short episodes get the plain sum, so that their returns do not depend on `uses_kahan_sum`.
            is_long = env_state.time > MAX_UNCOMPENSATED_STEPS
            rounding_error = jnp.where(is_long, (returns - score.returns) - addend, 0)
        is_done = terminated | self.env.is_truncated(env_state, params) | jnp.isnan(returns)
        if self.stall_timeout_steps is not None:
            best_return_step = jnp.where(returns > best_return, env_state.time, best_return_step)
            best_return = jnp.where(returns > best_return, returns, best_return)
            is_done |= env_state.time - best_return_step >= self.stall_timeout_steps
        score = Scores(returns, env_state.time, info)
        state = EpisodeState(env_state, actor_state, score, best_return, best_return_step, rounding_error)
        return StepResult(state, is_done, observation, action=action, reward=reward, terminated=terminated)
