"""The base class of the training algorithms, with the checks and the initialization that they share."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32, PRNGKeyArray

from popjax.backends.base import BackendChoice, ExecutionPlan
from popjax.policies import Actor, NetworkActor
from popjax.policies.normalization import NormalizationStats
from popjax.rollout.spec import MAX_JOB_COUNT
from popjax.types import EnvLike, EnvParams, PolicyLike, WeightMatrix, Weights
from popjax_envs.base import Env
from popjax_envs.validation import validate_int

State = TypeVar("State")

LOADED_OBSERVATION_COUNT = 1e6
"""The number of observations that the normalization statistics of given weights count as."""


def check_no_context_mesh(caller: str) -> None:
    """Raises a ValueError under `jax.set_mesh`, as one traced program cannot also use a rollout's mesh."""
    if not (mesh := jax.sharding.get_abstract_mesh()).empty:
        raise ValueError(
            f"{caller} shards over its own devices, and cannot run in the context mesh {dict(mesh.shape)}; "
            "call it inside `with jax.set_mesh(None):`"
        )


def validate_stage_count(env: Env, params: EnvParams, stage_count: int) -> int:
    """Returns `stage_count` as an int, or raises ValueError if it does not divide the fixed episodes."""
    stage_count = validate_int("stages", stage_count, 1, MAX_JOB_COUNT)
    episodes = jax.eval_shape(env.get_fixed_episodes, params)
    if stage_count > 1 and (episodes is None or len(episodes) % stage_count):
        raise ValueError(f"stages = {stage_count} needs an environment whose level count is a multiple of it")
    return stage_count


def init_weights(
    actor: Actor, key: PRNGKeyArray, weights: Weights | None, init_scale: float | None
) -> tuple[Weights, NormalizationStats | None]:
    """Returns the initial trainable weights and normalization statistics.

    Args:
        actor: The actor that the weights are for.
        key: The key of random weights.
        weights: A vector of `actor.weight_count` elements to start from, or None.
        init_scale: The standard deviation of random weights. If None, the module's initializers are used.

    Raises:
        ValueError: If `weights` has the wrong shape.
    """
    if weights is not None and weights.shape != (actor.weight_count,):
        raise ValueError(f"this policy needs weights of shape {(actor.weight_count,)}, not {weights.shape}")
    stats = _init_stats(actor, weights) if isinstance(actor, NetworkActor) and actor.normalize else None
    if weights is not None:
        return jnp.asarray(weights[: actor.trainable_weight_count], jnp.float32), stats
    if init_scale is None:
        return actor.init_module_weights(key), stats
    return init_scale * jax.random.normal(key, (actor.trainable_weight_count,), jnp.float32), stats


def _init_stats(actor: NetworkActor, weights: Weights | None) -> NormalizationStats:
    count, (mean, std) = 0.0, jnp.zeros((2, actor.input_size), jnp.float32)
    if weights is not None:
        count = LOADED_OBSERVATION_COUNT
        mean, std = jnp.asarray(weights[actor.trainable_weight_count :], jnp.float32).reshape(2, -1)
    is_binary = (mean == 0) & ((std == 1) | (count == 0)) if actor.module_adapter.encoding > 1 else None
    return NormalizationStats(jnp.float32(count), mean, jnp.square(std), is_binary)


class GenerationMetrics(NamedTuple):
    """The outcome of one generation. Under `scan` or `vmap`, every array has leading batch axes.

    Attributes:
        fitness: Each member's mean return, or NaN if it failed.
        steps: The number of environment steps of each member.
        wins: The number of episodes that reached the goal.
        stage: The curriculum stage.
        totals: The environment's counters, such as Mario's overflows, and the strategy's, such as restarts.
        objective: The values that members were ranked by, if `fitness` or `alive_bonus` is set, or else None.
    """

    fitness: Float32[Array, "*batch members"]
    steps: Int32[Array, "*batch members"]
    wins: Int32[Array, "*batch"]
    stage: Int32[Array, "*batch"]
    totals: Mapping[str, Int32[Array, "*batch"]]
    objective: Float32[Array, "*batch members"] | None = None

    @property
    def best(self) -> Float32[Array, "*batch"]:
        """The highest fitness."""
        return jnp.nanmax(self.fitness, axis=-1)

    @property
    def mean(self) -> Float32[Array, "*batch"]:
        """The mean fitness of the members that did not fail."""
        return jnp.nanmean(self.fitness, axis=-1)

    def get_next_stage(self, stage_count: int) -> Int32[Array, "*batch"]:
        """Returns the stage of the next generation, which is one higher after a win."""
        return jnp.minimum(self.stage + jnp.minimum(self.wins, 1), stage_count - 1)


GenerationResult = tuple[State, GenerationMetrics]
"""The next state of a learner, and the metrics of the generation that led to it."""


class Learner(ABC, Generic[State]):
    """A training algorithm as the pure functions `init` and `step`.

    Its state is a pytree of plain arrays with a `generation` attribute, and a checkpoint stores it. A
    learner is itself a pytree: the attributes in `_LEAVES` can change without recompilation, and `_STATIC`
    lists the others.

    Attributes:
        actor: The actor that runs the `candidates`.
        params: The environment's parameters.
    """

    actor: Actor
    params: EnvParams

    _LEAVES: ClassVar[tuple[str, ...]]
    _STATIC: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    @classmethod
    def from_algorithm(cls, env: EnvLike, policy: PolicyLike, algorithm: Any, **keywords: Any) -> Self:
        """Builds the learner of a run. By default, it passes its arguments to the constructor.

        Args:
            env: The training environment.
            policy: The network or the program graph.
            algorithm: An instance of the target of the strategy's registry entry.
            **keywords: `episodes`, `shared_episodes`, `patience`, `stages`, `init_scale`, `device` and
                `backend`, as for `Trainer`. If they are set, also `fitness`, `alive_bonus` and `summaries`.
        """
        return cls(env, policy, algorithm, **keywords)  # type: ignore[call-arg]

    @property
    @abstractmethod
    def execution_plan(self) -> ExecutionPlan:
        """The plan whose devices hold the state."""

    @property
    def backend(self) -> BackendChoice:
        """The back end and the device platform that compute the rollouts, and why they were selected."""
        return self.execution_plan.backend_choice

    @property
    def is_eager(self) -> bool:
        """Whether `step` must be called with concrete arrays, outside any `jit`."""
        return False

    @abstractmethod
    def init(self, key: PRNGKeyArray, weights: Weights | None = None) -> State:
        """Returns the initial state, which starts from `weights`, or from random weights if that is None."""

    @abstractmethod
    def step(self, state: State, params: EnvParams = None) -> GenerationResult[State]:
        """Runs one generation, on `params` if they are given, and returns the next state and the metrics.

        If the fitness of every member is NaN, training cannot continue.
        """

    @abstractmethod
    def make_empty_metrics(self, state: State) -> GenerationMetrics:
        """Returns metrics of the right shapes, without the cost of tracing `step`."""

    @abstractmethod
    def candidates(self, state: State) -> tuple[Weights, ...]:
        """Returns the weight vectors to validate. The first is the learner's own estimate of the best."""

    @abstractmethod
    def sample_members(self, state: State, key: PRNGKeyArray, count: int) -> WeightMatrix:
        """Returns the first `count` members of a generation sampled from `state`."""

    def check_storable(self, state: State) -> None:
        """Raises a ValueError if a user's object makes states of this shape unfit for a checkpoint."""

    def between_episodes(self, state: State) -> State:
        """Returns `state` without episodes in progress. It must be called before the levels change."""
        return state

    def distribute(self) -> Self:
        """Returns a learner whose rollouts are divided among the processes of the cluster."""
        raise ValueError("a cluster divides the members of an evolutionary strategy, and this one has none")

    def with_params(self, params: EnvParams) -> Self:
        """Returns a copy with other environment parameters."""
        learner = copy.copy(self)
        learner.params = params
        return learner

    def _flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        leaves = tuple(getattr(self, name) for name in self._LEAVES)
        # JAX treats dataclasses with the same fields as the same structure, so the class is added.
        return leaves, (*(getattr(self, name) for name in self._STATIC), type(leaves[0]))

    @classmethod
    def _unflatten(cls, static: tuple[Any, ...], leaves: Any) -> Self:
        learner = object.__new__(cls)
        vars(learner).update(zip(cls._LEAVES + cls._STATIC, (*leaves, *static[:-1]), strict=True))
        return learner
