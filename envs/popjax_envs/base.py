"""The base classes of environments, which define everything that a rollout calls."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32, PRNGKeyArray, PyTree

from popjax_envs.lane_ops import LaneOps

EnvParams: TypeAlias = PyTree
"""An environment's parameters, such as its physical constants or its levels."""
EnvState: TypeAlias = PyTree
"""An environment's state in one episode, or in each lane."""
EpisodeSeed: TypeAlias = PyTree
"""The few numbers that determine an episode's initial state and all its randomness."""
Info: TypeAlias = Mapping[str, PyTree]
"""A step's diagnostic values: an int32 array for each of `Env.info_names`, and others for summaries."""

MAX_EPISODE_STEPS = 2**24
"""The step limit of an episode that has no finite one. A float32 return cannot count further."""


class SpaceSpec(NamedTuple):
    """An environment's observation and action spaces, as a policy's inputs and outputs.

    Attributes:
        input_size: The length of a flattened observation.
        output_size: The number of network outputs.
        action_kind: How the outputs become an action. "choice" selects the index of the largest output,
            "buttons" presses a button for each output above 0, and "continuous" maps each output into its
            bounds. A composite action lists its heads as `(kind, output_count)` pairs, and is a float32
            vector of their values.
        bounds: The lower bounds and the upper bounds of the continuous outputs, or `()` if there are none.
        input_shape: The shape of an observation that is not a vector, such as an image, or else `()`.
    """

    input_size: int
    output_size: int
    action_kind: str | tuple[tuple[str, int], ...]
    bounds: tuple[tuple[float, ...], ...] = ()
    input_shape: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape in which a network receives an observation."""
        return self.input_shape or (self.input_size,)


class Transition(NamedTuple):
    """The result of `BatchedEnv.step`."""

    state: EnvState
    reward: Float32[Array, "*lanes"]
    terminated: Bool[Array, "*lanes"]
    info: Info


def get_declared_step_limit(params: EnvParams) -> Any:
    """Returns `max_steps_in_episode` unconverted, or None if `params` has no such field or key."""
    if isinstance(params, Mapping):
        return params.get("max_steps_in_episode")
    return getattr(params, "max_steps_in_episode", None)


def get_concrete_step_limit(params: EnvParams) -> int | None:
    """Returns `max_steps_in_episode` as an int, or None if it is missing, infinite or traced."""
    limit = get_declared_step_limit(params)
    if limit is None or isinstance(limit, jax.core.Tracer) or not math.isfinite(limit):
        return None
    return math.ceil(float(limit))


class Env(ABC):
    """The interface that all environments share, whether their dynamics run in JAX or on the host.

    Attributes:
        info_names: The keys of a step's `info`.
        counter_names: The subset of `info_names` whose final values are summed over episodes.
        is_traceable: Whether JAX can trace a step.
        default_descriptor: The `descriptor` of a quality-diversity run that sets none.
    """

    info_names: ClassVar[tuple[str, ...]] = ()
    counter_names: ClassVar[tuple[str, ...]] = ()
    is_traceable: ClassVar[bool] = True
    default_descriptor: str | None = None

    @property
    @abstractmethod
    def space_spec(self) -> SpaceSpec:
        """The inputs and outputs of a policy for this environment."""

    @abstractmethod
    def sample_episode(self, key: PRNGKeyArray, params: EnvParams) -> EpisodeSeed:
        """Returns the seed of one random episode.

        No other method receives a key, so an environment derives all its randomness from this seed. Every
        member of a population is evaluated on the same seeds.
        """

    def get_fixed_episodes(self, params: EnvParams) -> Array | None:
        """Returns the seeds of all episodes along axis 0, or None unless they are a finite list."""
        return None

    def is_success(self, steps: Int32[Array, "..."], info: Info, params: EnvParams) -> Bool[Array, "..."]:
        """Returns whether each finished episode reached the environment's goal. By default, none did.

        Args:
            steps: The length of each episode.
            info: The `info` of each episode's last step.
            params: The environment's parameters.
        """
        return jnp.zeros_like(steps, bool)

    def get_step_limit(self, params: EnvParams) -> int | None:
        """Returns the maximum length of an episode, or None if that is unknown."""
        return get_concrete_step_limit(params)


class BatchedEnv(Env):
    """An environment whose dynamics are pure JAX functions of a batch of lanes.

    A lane is one running episode. `sample_episode` and `init_state` handle one episode, and the caller
    applies `vmap`. The other methods receive arrays whose trailing axes are the lanes, and must also work
    with no such axis. Work that depends on the data goes through a `LaneOps`. A step never resets.

    A subclass must be hashable and compare by value, as a frozen dataclass does, so that equal environments
    share compiled programs. As in gymnax, its state has a field `time`, the number of steps taken, and its
    params have a field `max_steps_in_episode`. If `init_state` sets `time` below 0, `step` must ignore the
    action and give a reward of 0 until `time` reaches 0.

    Attributes:
        fits_single_kernel: Whether the dynamics use only operations that compile into one CPU kernel.
        has_rare_events: Whether a step is much cheaper when `LaneOps` skips the work that no lane needs.
        has_costly_step: Whether a step costs far more than a policy's, so that idle lanes are the main waste.
        has_costly_reset: Whether `init_state` costs as much as many steps, as generating a world does.
        accepts_lane_params: Whether a scalar field of the params may have a value for each lane.
    """

    fits_single_kernel: bool = True
    has_rare_events: ClassVar[bool] = False
    has_costly_step: ClassVar[bool] = False
    has_costly_reset: ClassVar[bool] = False
    accepts_lane_params: ClassVar[bool] = False

    @abstractmethod
    def init_state(self, episode: EpisodeSeed, params: EnvParams) -> EnvState:
        """Returns the initial state, without lane axes, for a seed from `sample_episode`."""

    def init_first_decision_state(self, episode: EpisodeSeed, params: EnvParams) -> EnvState:
        """Returns the state at `time` 0. Override this if `init_state` starts at a negative `time`."""
        return self.init_state(episode, params)

    @abstractmethod
    def is_terminated(self, state: EnvState, params: EnvParams) -> Bool[Array, "*lanes"]:
        """Returns whether each lane is in a terminal state, regardless of `max_steps_in_episode`."""

    def is_truncated(self, state: EnvState, params: EnvParams) -> Bool[Array, "*lanes"]:
        """Returns whether each lane has reached the step limit, which defaults to `MAX_EPISODE_STEPS`."""
        limit = get_declared_step_limit(params)
        if limit is None:
            limit = MAX_EPISODE_STEPS
        elif jnp.issubdtype(jnp.result_type(limit), jnp.floating):
            limit = jnp.where(limit < jnp.inf, limit, MAX_EPISODE_STEPS)
        return state.time >= limit

    @abstractmethod
    def observe(self, lane_ops: LaneOps, state: EnvState, params: EnvParams) -> Float32[Array, "n *lanes"]:
        """Returns each lane's flat observation, whose length is `space_spec.input_size`."""

    @abstractmethod
    def step(self, lane_ops: LaneOps, state: EnvState, action: Array, params: EnvParams) -> Transition:
        """Advances every lane by one step.

        Args:
            lane_ops: The back end's implementation of loops, branches and indexing over lanes.
            state: The state of each lane.
            action: For the action kind "choice", an int32 index for each lane. Otherwise a vector for each
                lane along axis 0, which is boolean for "buttons" and float32 for the other kinds.
            params: The environment's parameters, which all lanes share.

        Returns:
            The transition. Its state has the structure, shapes and dtypes of `state`, and 1 added to `time`.
        """
