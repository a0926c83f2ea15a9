"""The `Strategy` base class, the protocols of its optional capabilities, and the validation of its fields."""

from collections.abc import Mapping
from typing import Any, Protocol, cast, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int32, PRNGKeyArray, PyTree

from popjax.policies.actor import Actor
from popjax.policies.layers import Shape
from popjax.policies.low_rank import LowRankLayout, LowRankMembers
from popjax.policies.normalization import STATS_ARRAY_NAMES
from popjax.registry import Options
from popjax.strategies.registry import PositiveFloat, find_entry
from popjax.types import Fitness, IntScalar, Observations, Population, StrategyState, Weights
from popjax.utils.model_validation import validate_model
from popjax_envs.validation import validate_int

MAX_MATRIX_DIMENSION = 46_340
"""The dimension of the largest square matrix whose element count fits in an int32."""


def static_field(default: Any, is_derived: bool = False) -> Any:
    """Declares a dataclass field that determines the compiled program, and so is not a pytree leaf.

    A field with `is_derived` is not a setting, so `describe_strategy` ignores it.
    """
    return struct.field(pytree_node=False, default=default, metadata={"is_derived": is_derived})


def strip_weak_types(tree: PyTree) -> PyTree:
    """Makes each leaf strongly typed. Otherwise the first update does, and the second one recompiles."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), tree)


def count_state_elements(strategy: "Strategy", weight_count: int) -> int:
    """Returns the number of array elements in the strategy's state, without allocating it."""
    mean = jax.ShapeDtypeStruct((weight_count,), jnp.float32)
    return sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(strategy.init, jax.random.key(0), mean)))


class Strategy(struct.PyTreeNode):
    """A black-box optimizer with an ask-and-tell interface. It maximizes the fitness.

    A subclass implements `init`, `ask`, `tell` and `centre` as pure functions of a state: any pytree of
    arrays whose shapes and dtypes never change. The other methods have defaults.

    A strategy is itself a pytree. Its real-valued settings are the leaves, so changing them needs no
    recompilation, and `vmap` can sweep them.

    Attributes:
        population: The population size: the number of members in a generation.
        sigma: The initial step size.
    """

    population: int = static_field(64)
    sigma: float = 0.3

    def check(self, weights: int) -> None:
        """Validates the settings, including the options that the class's registry entry declares.

        Args:
            weights: The number of weights to optimize.

        Raises:
            ValueError: If a setting is invalid, or unsuitable for that number. The message names it.
        """
        validate_options(self)

    def bytes_needed(self, weight_count: int) -> int:
        """Estimates the peak memory per device, in bytes. The default is ten copies of the population."""
        return 4 * 10 * self.population * weight_count

    def init(self, key: PRNGKeyArray, mean: Weights) -> StrategyState:
        """Returns the initial state.

        Args:
            key: The random key.
            mean: The initial weights, around which the first population is sampled.
        """
        raise NotImplementedError

    def ask(self, key: PRNGKeyArray, state: StrategyState) -> tuple[Population, StrategyState]:
        """Samples the population of one generation.

        Args:
            key: The random key.
            state: The result of `init` or `tell`.

        Returns:
            The population, and the state to pass to `tell`. The population is a matrix with a row of weights
            for each member, or any pytree from which `member` builds those rows.
        """
        raise NotImplementedError

    def member(self, members: Population, index: IntScalar) -> Weights:
        """Returns the weights of member `index`. A strategy that stores only seeds rebuilds them here."""
        return jax.lax.dynamic_index_in_dim(members, index, keepdims=False)

    def tell(self, key: Array, members: Population, fitness: Fitness, state: StrategyState) -> StrategyState:
        """Updates the state from an evaluated population.

        Args:
            key: The random key.
            members: The population that `ask` returned.
            fitness: Each member's fitness. Higher is better, and NaN marks a member that failed.
            state: The state that `ask` returned.

        Returns:
            The state for the next generation.
        """
        raise NotImplementedError

    def centre(self, state: StrategyState) -> Weights:
        """Returns the recommended solution, such as the distribution's mean or the elite."""
        raise NotImplementedError

    def batch(self, state: StrategyState) -> IntScalar:
        """Returns the index of the next generation among the generations that are ranked together.

        Those generations are evaluated on the same episodes. The default, 0, ranks each one separately.
        """
        return jnp.int32(0)

    def facts(self, state: StrategyState) -> dict[str, IntScalar]:
        """Returns additional metrics: an int32 scalar for each column name. The default has none."""
        return {}


@runtime_checkable
class UsesSearchSpace(Protocol):
    """A strategy whose genome is structured, so that it needs more than the number of weights."""

    def bind_search_space(self, search_space: Any) -> Strategy:
        """Returns a validated copy for an actor's `search_space`, or raises a ValueError."""


@runtime_checkable
class SupportsGather(Protocol):
    """A strategy whose members share arrays, which a rollout reads without a copy for each member."""

    def gather_members(self, members: Population, indices: Int32[Array, " selected"]) -> Population:
        """Returns the members at `indices`, in the form in which their actor evaluates them together."""


@runtime_checkable
class SupportsLowRank(Protocol):
    """A strategy whose members can differ by low-rank matrices, which a rollout applies as two factors."""

    @property
    def low_rank_layout(self) -> LowRankLayout | None:
        """The layout of a member's noise, or None if the members are not low-rank."""

    def bind_weight_shapes(self, weight_shapes: Mapping[str, Shape]) -> Strategy:
        """Returns a copy for a flat vector that consists of arrays of these shapes, in this order."""

    def gather_factors(self, members: Population, indices: Int32[Array, " selected"]) -> LowRankMembers:
        """Returns the members at `indices`, which equal those of `member`, without forming their matrices."""


@runtime_checkable
class UsesObservations(Protocol):
    """A strategy that needs the last observations of each generation."""

    @property
    def observation_count(self) -> int:
        """The number of observations that `record_observations` expects."""

    def record_observations(self, state: StrategyState, observations: Observations) -> StrategyState:
        """Returns `state` with `observations` stored. The learner calls it between `ask` and `tell`."""


@runtime_checkable
class WrapsAlgorithm(Protocol):
    """A strategy that wraps a third-party algorithm, and may correct its update rules."""

    def init_uncorrected(self, key: PRNGKeyArray, mean: Weights) -> StrategyState:
        """Like `Strategy.init`, but the state follows the wrapped algorithm's original rules."""


def prepare_strategy(strategy: Strategy, search_space: object) -> Strategy:
    """Validates a strategy for an actor, and returns the strategy to train with.

    Args:
        strategy: The strategy as the user configured it.
        search_space: The actor's search space. For a network, it is the number of trainable weights.

    Raises:
        ValueError: If a setting is invalid, or if the strategy cannot optimize this kind of genome.
    """
    if isinstance(strategy, UsesSearchSpace):
        return strategy.bind_search_space(search_space)
    if not isinstance(search_space, int):
        raise ValueError("the policy graph has no weights to search: it needs the strategy tpg")
    strategy.check(search_space)
    return strategy


def bind_low_rank(strategy: Strategy, actor: Actor) -> tuple[Strategy, LowRankLayout | None]:
    """Returns the strategy to train `actor` with, and its layout if its members are low-rank."""
    if not isinstance(strategy, SupportsLowRank):
        return strategy, None
    shapes = {name: shape for name, shape in actor.weight_shapes.items() if name not in STATS_ARRAY_NAMES}
    bound = strategy.bind_weight_shapes(shapes)
    return bound, cast(SupportsLowRank, bound).low_rank_layout


class _StepSizeOptions(Options, frozen=True):
    sigma: PositiveFloat


def validate_options(algorithm: Any) -> None:
    """Validates `population`, `sigma` and the options in the registry entry of the object's class.

    A subclass inherits the entries of its base classes. A real-valued field may be an array, which is
    validated element by element. A traced value is skipped. Values that the model would convert, such as "8"
    or 8.0 for an integer, are rejected, as the object keeps the original.

    Raises:
        ValueError: If a field has the wrong type or is out of bounds. The message names the field.
    """
    validate_int("population", algorithm.population, 2, 2**31 - 1)
    entries = filter(None, map(find_entry, type(algorithm).__mro__))
    models: list[type[Options]] = [_StepSizeOptions, *(entry.options for entry in entries)]
    for model in models:
        for name in model.model_fields:
            value = getattr(algorithm, name)
            if value is None and getattr(type(algorithm), name, None) is not None:
                raise ValueError(f"{name} = None: omit it to use the default")
            for element in [] if isinstance(value, jax.core.Tracer) else np.ravel(value).tolist():
                parsed = getattr(validate_model(model, {name: element}), name)
                is_converted = isinstance(parsed, int | float) and not isinstance(element, int | type(parsed))
                if is_converted or (isinstance(parsed, int) and np.ndim(value)):
                    raise ValueError(f"{name} = {value!r}: should have the type {type(parsed).__name__}")


def check_even_population(population: int, reason: str) -> None:
    """Raises a ValueError that states `reason` if `population` is odd."""
    if population % 2:
        raise ValueError(f"population must be even, not {population}: {reason}")


def check_matrix_size(strategy_name: str, weight_count: int) -> None:
    """Raises a ValueError if a square matrix with `weight_count` rows is too large to index."""
    if weight_count > MAX_MATRIX_DIMENSION:
        size = f"{weight_count:,} by {weight_count:,} weights, {4e-9 * weight_count**2:,.0f} GB each"
        remedy = "sep-cma-es, open-es and deep-ga store none"
        raise ValueError(f"strategy {strategy_name} stores matrices of {size}; {remedy}")
