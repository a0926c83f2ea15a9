"""The objective of selection: from each member's scores to its fitness. Reported scores never use it."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float32, Int32

from popjax.policies.lanewise import depends_on_inputs
from popjax.rollout import failures
from popjax.rollout.spec import RolloutSpec, Scores
from popjax.types import WeightMatrix
from popjax.utils.object_snapshot import ObjectSnapshot, take_snapshot
from popjax.utils.setting_types import parse_fitness

Fitness = Float32[Array, " members"]
FitnessFunction = Callable[[Scores, WeightMatrix], Fitness]
Returns = Float32[Array, "members episodes"]
EpisodeMask = Bool[Array, " episodes"]


class Objective(struct.PyTreeNode):
    """Computes the fitness by which members are ranked. `make_objective` builds one.

    Attributes:
        statistic: "mean", "median", "min" or "cvar". With a `function`, it is "mean".
        function: The user's `FitnessFunction`, or None.
        fraction: For "cvar", the fraction of the episodes that count.
        alive_bonus: The reward per step to subtract from each return first, or None.
    """

    statistic: str = struct.field(pytree_node=False, default="mean")
    function: ObjectSnapshot | None = struct.field(pytree_node=False, default=None)
    fraction: float | None = None
    alive_bonus: float | None = None

    @property
    def is_mean_return(self) -> bool:
        """Whether the fitness is the environment's own mean return."""
        return self.statistic == "mean" and self.function is None and self.alive_bonus is None

    def compute_fitness(
        self, scores: Scores, shared_episodes: bool, get_weights: Callable[[], WeightMatrix]
    ) -> Fitness:
        """Returns each member's fitness, which is NaN if the member failed or the result is not finite.

        Args:
            scores: The scores of one generation.
            shared_episodes: Whether all members ran the same episodes. If so, an episode that failed for all
                of them does not count.
            get_weights: Returns the trainable weights. They are only computed if `function` uses them.
        """
        if self.alive_bonus is not None:
            scores = scores._replace(returns=scores.returns - self.alive_bonus * scores.steps)
        mean_returns, _ = failures.compute_fitness(scores.returns, shared_episodes)
        if self.statistic == "mean" and self.function is None:
            return mean_returns
        is_excluded = failures.find_excluded_episodes(scores.returns, shared_episodes)
        if self.function is None:
            fitness = self._compute_statistic(scores.returns, is_excluded)
        else:
            # The function needs a fixed shape, so the first valid episode replaces each excluded one.
            indices = jnp.where(is_excluded, is_excluded.argmin(), jnp.arange(len(is_excluded)))
            scores = select_episodes(scores, indices)
            # Even in an eager call, `jit` removes the computation of unused weights.
            fitness = jax.jit(lambda scores: self.call_function(scores, get_weights()))(scores)
        return jnp.where(jnp.isfinite(mean_returns) & jnp.isfinite(fitness), fitness, jnp.nan)

    def _compute_statistic(self, returns: Returns, is_excluded: EpisodeMask) -> Fitness:
        ordered, count = jnp.sort(jnp.where(is_excluded, jnp.inf, returns)), (~is_excluded).sum()
        if self.statistic == "min":
            return ordered[:, 0]
        if self.statistic == "median":
            return (ordered[:, (count - 1) // 2] + ordered[:, count // 2]) / 2
        assert self.fraction is not None
        # The episode at the boundary of the worst fraction counts in part.
        shares = jnp.clip(self.fraction * count - jnp.arange(len(is_excluded)), 0, 1)
        return (jnp.where(shares > 0, ordered, 0) * shares).sum(axis=1) / shares.sum()

    def call_function(self, scores: Scores, weights: WeightMatrix) -> Fitness:
        """Returns the result of the user's function, or raises ValueError if it has the wrong shape."""
        assert self.function is not None
        with self.function.track_side_effects():
            fitness: Any = self.function.value(scores, weights)
        if (shape := getattr(fitness, "shape", None)) != (expected := scores.returns.shape[:1]):
            actual = f"{fitness!r:.60}" if shape is None else f"shape {shape}"
            raise ValueError(
                f"fitness must return an array of shape {expected}, with a number for each member, not "
                f"{actual}; reduce the episodes with axis=1"
            )
        return jnp.asarray(fitness, jnp.float32)

    def check_function(self, spec: RolloutSpec, member_count: int, episode_count: int) -> bool:
        """Traces the user's function, if there is one, and returns whether it uses the weights."""
        if self.function is None:
            return False

        def call(weights: WeightMatrix) -> Fitness:
            return self.call_function(make_trial_scores(spec, member_count, episode_count), weights)

        shape = member_count, spec.actor.trainable_weight_count
        try:
            return depends_on_inputs(call, jax.ShapeDtypeStruct(shape, jnp.float32))
        except (KeyError, jax.errors.JAXTypeError) as error:
            reason = f"{type(error).__name__}: {str(error).splitlines()[0]}"
            remedy = "write it with jax.numpy, and request each summary that it reads with `summaries`"
            raise ValueError(f"cannot trace the fitness function ({reason}); {remedy}") from error


def select_episodes(scores: Scores, indices: Int32[Array, "..."]) -> Scores:
    """Indexes the episodes, which are the last axis of every array."""
    return jax.tree.map(lambda values: values[..., indices], scores)


def make_trial_scores(spec: RolloutSpec, member_count: int, episode_count: int) -> Scores:
    """Returns arbitrary, fixed scores with the shapes and dtypes of a generation's."""
    wave = jnp.sin(jnp.arange(member_count * episode_count)).reshape(member_count, episode_count)
    steps = (10 + 9 * wave).astype(jnp.int32)
    info = dict.fromkeys(spec.env.info_names, steps % 4)
    for index, (key, total) in enumerate((spec.summarizer.init_totals() if spec.summarizer else {}).items()):
        info[key] = total[..., None, None] + jnp.cos(wave + index).astype(jnp.float32)
    return Scores(100 * wave.astype(jnp.float32), steps, info)


def make_objective(
    fitness: str | FitnessFunction | None = None, alive_bonus: float | None = None
) -> Objective:
    """Returns the objective for these arguments of `Trainer`.

    Raises:
        ValueError: If `fitness` is an unknown name, or `alive_bonus` is not a finite number.
    """
    if alive_bonus is not None and not isinstance(alive_bonus, jax.core.Tracer):
        if isinstance(alive_bonus, bool | str) or jnp.ndim(alive_bonus) or not math.isfinite(alive_bonus):
            raise ValueError(f"alive_bonus must be a finite number, not {alive_bonus!r:.60}")
        alive_bonus = float(alive_bonus) or None
    if callable(fitness):
        return Objective(function=take_snapshot(fitness), alive_bonus=alive_bonus)
    statistic, _, fraction = parse_fitness("mean" if fitness is None else fitness).partition(":")
    return Objective(statistic, fraction=float(fraction) if fraction else None, alive_bonus=alive_bonus)
