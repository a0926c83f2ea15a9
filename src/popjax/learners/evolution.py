"""`Trainer`: a generation is ask, rollout, fitness and tell."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32, PRNGKeyArray, UInt32

from popjax import strategies, types
from popjax.backends import compilation, distributed
from popjax.backends.base import ExecutionPlan
from popjax.backends.selection import plan_rollout
from popjax.envs.params import refresh_params
from popjax.envs.randomization import Randomize
from popjax.envs.variation import resolve_varied_env
from popjax.learners import base
from popjax.learners.base import GenerationMetrics, GenerationResult, Learner
from popjax.learners.memory import check_memory
from popjax.policies import MLP, factory, network_actor
from popjax.policies.low_rank import LowRankMembers
from popjax.policies.normalization import NormalizationStats, append_stats
from popjax.rollout import failures, ring_buffer, sampling, spec as rollout_spec
from popjax.rollout.objective import Fitness, FitnessFunction, make_objective
from popjax.rollout.population_reader import PopulationReader
from popjax.rollout.spec import MAX_JOB_COUNT, EpisodeSeeds, RolloutSpec, Scores, needs_kahan_sum
from popjax.strategies.base import Strategy, SupportsGather, UsesObservations, bind_low_rank, prepare_strategy
from popjax.types import EnvParams, IntScalar, Population, StrategyState, WeightMatrix, Weights
from popjax.utils.object_snapshot import snapshot_pytree
from popjax_envs.validation import validate_int

ASK_KEY, EPISODE_KEY, TELL_KEY = range(3)


class TrainState(NamedTuple):
    """The state of a `Trainer`.

    Attributes:
        key: The run's key data. It is constant, and each generation folds its number into it.
        generation: The number of finished generations.
        stage: The curriculum stage of the next generation.
        best_member: The best member of the last generation, without normalization statistics.
        normalization_stats: The statistics of all observations so far, for a `Normalized` policy.
    """

    key: UInt32[Array, "2"]
    generation: IntScalar
    stage: IntScalar
    strategy_state: StrategyState
    best_member: Weights
    normalization_stats: NormalizationStats | None


class _SampledPopulation(NamedTuple):
    """All that a rollout needs to build the members of a generation."""

    strategy: Any
    members: Population
    normalization_stats: NormalizationStats | None

    def build_member(self, index: IntScalar) -> Weights:
        return append_stats(self.strategy.member(self.members, index), self.normalization_stats)

    def gather_members(self, indices: Int32[Array, " selected"]) -> Population:
        return self.strategy.gather_members(self.members, indices)

    def gather_factors(self, indices: Int32[Array, " selected"]) -> LowRankMembers:
        members = self.strategy.gather_factors(self.members, indices)
        return members._replace(mean=append_stats(members.mean, self.normalization_stats))


class Trainer(Learner[TrainState]):
    """Evolves a policy with pure `init` and `step` functions, which work under `jit`, `scan` and `vmap`.

    `popjax.jit` compiles them to the fastest code. A trainer is a pytree, so trainers that differ only in
    real-valued settings can share one compiled program.

    Args:
        env: A gymnax environment, or a `Simulator`, with which `step` runs only outside `jit`.
        policy: A Flax module, or a `TangledGraph` for `TPG`. The default is `MLP()`.
        strategy: One from `popjax.strategies`, or an evosax algorithm. The default is `CMAES()`.
        episodes: The number of episodes per member and generation.
        shared_episodes: Whether all members run the same episodes.
        fitness: What members are ranked by: "mean", "median", "min" or "cvar:FRACTION" of their returns, or a
            function `(scores, weights) -> [members]`. The metrics have it as `objective`.
        alive_bonus: The reward per step that selection subtracts from each return first.
        summaries: What to keep of each episode for a `fitness` function, as for `popjax.evaluate`.
        env_options: New values for fields of the environment's params, by name.
        randomize: Draws the params of each episode: `(low, high)` by name, or a function
            `(key, params) -> params`.
        patience: The stall timeout: an episode ends after this many steps without a new highest return. 0 and
            None disable it.
        stages: Splits the environment's fixed episodes, such as Mario's levels, into this many equal
            curriculum stages. Training advances one stage after each generation in which a member wins.
        init_scale: The standard deviation of the initial weights. The default is 0.3 for the built-in dense
            networks. Other modules use their own initializers.
        device: "cpu" or "gpu". The default is the one that is faster for this workload.
        backend: "gpu-kernel", "cpu-kernel" or "xla". The default, "auto", is the fastest that supports it.

    Raises:
        ValueError: If a setting is invalid, or the policy does not fit the environment or the strategy.
        MemoryError: If the run would not fit in memory.
    """

    strategy: Strategy

    _LEAVES = "strategy", "params", "init_scale", "objective"
    _STATIC = "actor", "rollout", "episodes", "shared_episodes", "stages", "_strategy_snapshot"

    def __init__(
        self,
        env: types.EnvLike,
        policy: types.PolicyLike = None,
        strategy: types.StrategyLike = None,
        *,
        episodes: int = 8,
        shared_episodes: bool = True,
        fitness: str | FitnessFunction = "mean",
        alive_bonus: float | None = None,
        summaries: Any = None,
        env_options: Mapping[str, Any] | None = None,
        randomize: Randomize = None,
        patience: int | None = None,
        stages: int = 1,
        init_scale: float | None = None,
        device: str | None = None,
        backend: str | None = "auto",
    ) -> None:
        env, self.params = resolve_varied_env(
            env, None, network_actor.get_encoding(policy), env_options, randomize
        )
        self.actor = actor = factory.make_env_actor(MLP() if policy is None else policy, env)
        strategy = strategies.CMAES() if strategy is None else strategies.as_strategy(strategy)
        # With a copy, a later change to the user's object cannot reuse this trainer's compiled program.
        strategy_copy, self._strategy_snapshot = snapshot_pytree(strategy)
        self.strategy, layout = bind_low_rank(prepare_strategy(strategy_copy, actor.search_space), actor)
        if init_scale is not None and not isinstance(actor.search_space, int):
            raise ValueError("init_scale is for networks, not for a program graph")
        self.init_scale = actor.init_scale if init_scale is None else init_scale

        # A member's steps are counted in an int32.
        max_episode_count = (2**31 - 1) // max(env.get_step_limit(self.params) or 1, 1)
        self.episodes = validate_int("episodes", episodes, 1, min(MAX_JOB_COUNT, max_episode_count))
        self.shared_episodes, self.objective = shared_episodes, make_objective(fitness, alive_bonus)
        self.stages = base.validate_stage_count(env, self.params, stages)
        buffer_size = 0
        if isinstance(self.strategy, UsesObservations):
            buffer_size = ring_buffer.get_ring_buffer_size(self.strategy.observation_count, actor.input_size)
        accumulators = {"tracks_moments": actor.normalize, "ring_buffer_size": buffer_size}
        options: dict[str, Any] = {"stall_timeout_steps": patience, "low_rank_layout": layout}
        spec = RolloutSpec.for_env(env, self.params, actor, summaries=summaries, **accumulators, **options)
        self.rollout = plan_rollout(spec, self.params, self.strategy.population, episodes, device, backend)
        uses_weights = self.objective.check_function(spec, self.strategy.population, self.episodes)
        check_memory(self.strategy, self.rollout, episodes, shared_episodes, uses_weights)

    @property
    def execution_plan(self) -> ExecutionPlan:
        return self.rollout.execution_plan

    @property
    def is_eager(self) -> bool:
        return self.rollout.is_eager

    def init(self, key: PRNGKeyArray, weights: Weights | None = None) -> TrainState:
        """Returns the initial state, with the search centered on `weights`, or else on random weights."""
        mean, stats = base.init_weights(self.actor, key, weights, self.init_scale)
        with self._strategy_snapshot.track_side_effects():
            strategy_state = self.strategy.init(key, mean)
        state = TrainState(jax.random.key_data(key), jnp.int32(0), jnp.int32(0), strategy_state, mean, stats)
        return self.execution_plan.replicate(state)

    def step(self, state: TrainState, params: EnvParams = None) -> GenerationResult[TrainState]:
        """Runs one generation.

        Args:
            state: The result of `init` or of the previous `step`.
            params: Replaces the environment's parameters, for example with new levels.

        Returns:
            The next state, and the metrics of this generation.
        """
        base.check_no_context_mesh("Trainer.step")
        trainer = jax.tree.map(
            jnp.asarray, self if params is None else self.with_params(refresh_params(params))
        )
        if params is not None and needs_kahan_sum(self.rollout.spec.env, params):
            spec = dataclasses.replace(self.rollout.spec, uses_kahan_sum=True)
            trainer.rollout = dataclasses.replace(self.rollout, spec=spec)
        # Under `vmap`, only the rollout is batched, by its back end's own rule. A batched ask or tell would
        # round differently from a single run's, and a batched factorization can deadlock on CPU devices.
        transform: Callable = jax.custom_batching.sequential_vmap
        # Inside a trace, JAX would reject the compiler options before an eager rollout raises its TypeError.
        if self.is_eager and not isinstance(jax.device_put(state.generation), jax.core.Tracer):
            transform = _jit_once

        members, strategy_state, episodes = transform(type(self)._ask)(trainer, state)
        gather = _SampledPopulation.gather_members if isinstance(self.strategy, SupportsGather) else None
        factors = _SampledPopulation.gather_factors if self.rollout.spec.low_rank_layout else None
        reader = PopulationReader(_SampledPopulation.build_member, gather, self.shared_episodes, factors)
        population = _SampledPopulation(trainer.strategy, members, state.normalization_stats)
        scores = trainer.rollout(trainer.params, population, episodes, reader)
        state = state._replace(strategy_state=strategy_state)
        return transform(type(self)._tell)(trainer, state, members, scores)

    def _ask(self, state: TrainState) -> tuple[Population, StrategyState, EpisodeSeeds]:
        # Generations that are ranked together run the episodes of the first of them.
        key = _split_key(state, state.generation - self.strategy.batch(state.strategy_state))[EPISODE_KEY]
        env, is_shared = self.rollout.spec.env, self.shared_episodes
        count = self.episodes * (1 if is_shared else self.strategy.population)
        episodes = sampling.sample_training_episodes(
            env, self.params, key, count, state.stage, self.stages, without_replacement=is_shared
        )
        with self._strategy_snapshot.track_side_effects():
            key = _split_key(state, state.generation)[ASK_KEY]
            return *self.strategy.ask(key, state.strategy_state), episodes

    def compute_fitness(self, members: Population, scores: Scores) -> Fitness:
        """Returns the value that each member is ranked by, which is NaN for one that failed."""
        indices = jnp.arange(len(scores.returns), dtype=jnp.int32)
        get_weights = functools.partial(jax.vmap(lambda index: self.strategy.member(members, index)), indices)
        return self.objective.compute_fitness(scores, self.shared_episodes, get_weights)

    def _tell(self, state: TrainState, members: Population, scores: Scores) -> GenerationResult[TrainState]:
        strategy, env, strategy_state = self.strategy, self.rollout.spec.env, state.strategy_state
        mean_returns, excluded_count = failures.compute_fitness(scores.returns, self.shared_episodes)
        fitness, objective = mean_returns, None
        if not self.objective.is_mean_return:
            fitness = objective = self.compute_fitness(members, scores)
            mean_returns = jnp.where(jnp.isnan(fitness), jnp.nan, mean_returns)
        best_member = strategy.member(members, jnp.nanargmax(fitness).astype(jnp.int32))
        totals = {name: scores.info[name].sum(dtype=jnp.int32) for name in env.counter_names}
        totals |= {failures.FAILED_EPISODES_KEY: excluded_count, **strategy.facts(strategy_state)}
        if isinstance(strategy, UsesObservations):
            buffers = scores.info[rollout_spec.RING_BUFFER_KEY]
            latest = ring_buffer.get_latest_observations(buffers, scores.steps, strategy.observation_count)
            strategy_state = strategy.record_observations(strategy_state, latest)
        with self._strategy_snapshot.track_side_effects():
            key = _split_key(state, state.generation)[TELL_KEY]
            strategy_state = strategy.tell(key, members, fitness, strategy_state)

        is_finite, stats = jnp.isfinite(scores.returns), state.normalization_stats
        wins = (env.is_success(scores.steps, scores.info, self.params) & is_finite).sum(dtype=jnp.int32)
        stats = stats and stats.merge_moments(scores.info[rollout_spec.MOMENTS_KEY], is_finite * scores.steps)
        step_counts = scores.steps.sum(axis=1, dtype=jnp.int32)
        metrics = GenerationMetrics(mean_returns, step_counts, wins, state.stage, totals, objective)
        stage = metrics.get_next_stage(self.stages)
        return TrainState(state.key, state.generation + 1, stage, strategy_state, best_member, stats), metrics

    def make_empty_metrics(self, state: TrainState) -> GenerationMetrics:
        fitness, zero = jnp.zeros(self.strategy.population, jnp.float32), jnp.int32(0)
        facts = self.strategy.facts(state.strategy_state)
        names = *self.rollout.spec.env.counter_names, failures.FAILED_EPISODES_KEY, *facts
        totals, objective = dict.fromkeys(names, zero), None if self.objective.is_mean_return else fitness
        return GenerationMetrics(fitness, fitness.astype(jnp.int32), zero, zero, totals, objective)

    def candidates(self, state: TrainState) -> tuple[Weights, ...]:
        """Returns the center of the search and the last generation's best member. Either can be better."""
        vectors = self.strategy.centre(state.strategy_state), state.best_member
        return tuple(append_stats(weights, state.normalization_stats) for weights in vectors)

    def sample_members(self, state: TrainState, key: PRNGKeyArray, count: int) -> WeightMatrix:
        members, _ = self.strategy.ask(key, state.strategy_state)
        population = _SampledPopulation(self.strategy, members, state.normalization_stats)
        return jax.vmap(population.build_member)(jnp.arange(count, dtype=jnp.int32))

    def distribute(self) -> Self:
        trainer = copy.copy(self)
        trainer.rollout = distributed.distribute_rollout(self.rollout)
        return trainer

    def check_storable(self, state: TrainState) -> None:
        if any(jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in jax.tree.leaves(state.strategy_state)):
            raise ValueError("a strategy's state cannot hold a typed key; store its jax.random.key_data")
        for name, value in jax.eval_shape(self.strategy.facts, state.strategy_state).items():
            if value.shape or value.dtype != jnp.int32:
                actual = f"{value.dtype}{list(value.shape)}"
                raise ValueError(f"the strategy's fact {name!r} must be one int32, not {actual}")


_jit_once = functools.cache(compilation.jit)


def _split_key(state: TrainState, generation: IntScalar) -> PRNGKeyArray:
    """Returns the keys of `generation`, at the indices `ASK_KEY`, `EPISODE_KEY` and `TELL_KEY`."""
    return jax.random.split(jax.random.fold_in(jax.random.wrap_key_data(state.key), ~generation), 3)
