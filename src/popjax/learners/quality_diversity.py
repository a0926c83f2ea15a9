"""`QualityDiversity`: a `Trainer` whose strategy also receives each member's descriptor."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32

from popjax import types
from popjax.envs.variation import resolve_varied_env
from popjax.learners.base import GenerationResult
from popjax.learners.evolution import Trainer, TrainState
from popjax.policies import MLP, factory, network_actor
from popjax.policies.normalization import append_stats
from popjax.rollout.spec import Scores
from popjax.rollout.summaries import Summarizer, make_summarizer
from popjax.strategies.quality_diversity.base import Bounds, QualityDiversityStrategy
from popjax.strategies.quality_diversity.map_elites import MapElites
from popjax.types import Population, Weights
from popjax.utils.summary_specs import CUSTOM_TEXT, parse_summaries

MAX_DESCRIPTOR_SIZE = 256
RESERVED_NAMES = "cell", "fitness", "training_fitness"
"""The columns that an archive's table has besides the descriptor."""


class QualityDiversity(Trainer):
    """Runs `MapElites`, `CMAMAE` or `NoveltyES`. The elites are in `state.strategy_state.archive`.

    A member's descriptor is the mean over its episodes of the summaries in `descriptor`.

    Args:
        env: As for `Trainer`.
        policy: As for `Trainer`, but not a program graph.
        strategy: The default is `MapElites()`.
        descriptor: Summaries, in any form that `popjax.evaluate` takes. The default is the strategy's, or
            else the environment's.
        summaries: Further summaries, for a `fitness` function.
        **keywords: The other keywords of `Trainer`.

    Attributes:
        descriptor_shapes: The name and the shape of each summary of the descriptor.

    Raises:
        ValueError: If there is no descriptor, or as for `Trainer`.
    """

    strategy: QualityDiversityStrategy

    _STATIC = (*Trainer._STATIC, "descriptor_shapes")  # type: ignore[assignment]

    def __init__(
        self,
        env: types.EnvLike,
        policy: types.PolicyLike = None,
        strategy: QualityDiversityStrategy | None = None,
        *,
        descriptor: Any = None,
        summaries: Any = None,
        **keywords: Any,
    ) -> None:
        strategy = MapElites() if strategy is None else strategy
        if not isinstance(strategy, QualityDiversityStrategy):
            raise ValueError(f"strategy must be a MapElites, CMAMAE or NoveltyES, not {strategy!r:.60}")
        variation = keywords.pop("env_options", None), keywords.pop("randomize", None)
        env = resolve_varied_env(env, None, network_actor.get_encoding(policy), *variation)
        actor = factory.make_env_actor(MLP() if policy is None else policy, env.env)
        descriptor = descriptor or strategy.descriptor or getattr(env.env, "default_descriptor", None)
        if descriptor == CUSTOM_TEXT:
            raise ValueError("this needs the descriptor of its run: pass it as `descriptor`, from Python")
        if not (summarizer := make_summarizer(descriptor, *env, actor, "descriptor")):
            raise ValueError(
                "descriptor is not set, and this environment has no default; name what distinguishes two "
                "behaviors, such as 'x=final:observation[0] in -1..1, y=mean:observation[1] in 0..2'"
            )
        self.descriptor_shapes = summarizer.shapes
        names = [*RESERVED_NAMES, *self.descriptor_names]
        if duplicates := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"descriptor gives the archive a second column {duplicates[0]!r}; rename it")
        normalization_size = actor.weight_count - actor.trainable_weight_count
        strategy = strategy.replace(descriptor=None).bind_descriptor(
            _list_bounds(summarizer), normalization_size
        )

        all_summaries = {} if summaries is None else parse_summaries(summaries)
        for name, summary in parse_summaries(descriptor).items():
            if all_summaries.setdefault(name, summary) != summary:
                raise ValueError(f"summaries and descriptor define {name!r} differently; rename one")
        super().__init__(env, policy, strategy, summaries=all_summaries, **keywords)

    @property
    def descriptor_names(self) -> list[str]:
        """A name for each element of the descriptor. Those of an array are numbered from 0."""
        sizes = ((name, math.prod(shape), bool(shape)) for name, shape in self.descriptor_shapes)
        return [f"{name}_{i}" if is_array else name for name, size, is_array in sizes for i in range(size)]

    def compute_descriptors(self, scores: Scores) -> Float32[Array, "members descriptors"]:
        """Averages the descriptor's summaries over each member's episodes that did not fail."""
        summaries, shape = scores.summaries, scores.returns.shape
        values = jnp.concatenate(
            [summaries[name].reshape(*shape, -1) for name, _ in self.descriptor_shapes], -1
        )
        return values.mean(axis=1, where=jnp.isfinite(scores.returns)[..., None])

    def _tell(self, state: TrainState, members: Population, scores: Scores) -> GenerationResult[TrainState]:
        normalization = append_stats(jnp.zeros(0, jnp.float32), state.normalization_stats)
        behavior = {"descriptors": self.compute_descriptors(scores), "normalization": normalization}
        state = state._replace(strategy_state=state.strategy_state._replace(**behavior))
        state, metrics = super()._tell(state, members, scores)
        return state, metrics._replace(totals={**metrics.totals, **self.strategy.facts(state.strategy_state)})

    def candidates(self, state: TrainState) -> tuple[Weights, ...]:
        """Adds an elite to the candidates of `Trainer`, as the best fitness is often a lucky one."""
        centre, best_member = super().candidates(state)
        archive = state.strategy_state.archive
        fitness, cells = jax.lax.top_k(archive.fitness, min(2, len(archive.fitness)))
        elites = jnp.hstack([archive.weights[cells], archive.normalization[cells]])
        best, second = jnp.where(fitness[:, None] > -jnp.inf, elites, centre)[jnp.array([0, -1])]
        return (best, second, best_member) if self.strategy.searches_archive else (centre, best, best_member)


def _list_bounds(summarizer: Summarizer) -> Bounds:
    """Returns an item for each element of the descriptor."""
    if not 1 <= summarizer.size <= MAX_DESCRIPTOR_SIZE:
        raise ValueError(f"descriptor must have 1 to {MAX_DESCRIPTOR_SIZE} elements, not {summarizer.size:,}")
    bounds: Bounds = ()
    for name, shape in summarizer.shapes:
        pairs, size = summarizer.summaries[name].bounds or (None,), math.prod(shape)
        if len(pairs) not in (1, size):
            raise ValueError(
                f"descriptor {name} has {size} element(s), and its bounds have {len(pairs)} pairs"
            )
        bounds += pairs if len(pairs) == size else pairs * size
    return bounds
