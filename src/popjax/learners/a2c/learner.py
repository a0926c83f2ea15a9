"""The pure actor-critic. A generation is a sequence of updates, each on a short trajectory of every lane."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float32, PRNGKeyArray, UInt32

from popjax.backends.base import ExecutionPlan
from popjax.backends.trajectories import CollectorState, TrajectoryCollector
from popjax.envs.resolution import resolve_env
from popjax.learners import base, memory
from popjax.learners.a2c import update
from popjax.learners.a2c.exploration import sample_noise
from popjax.learners.a2c.options import Options
from popjax.learners.a2c.update import ActorCriticWeights, ModelState, Networks
from popjax.learners.base import GenerationMetrics, GenerationResult, Learner
from popjax.policies import MLP, NetworkActor, Normalized, actions, factory, network_actor
from popjax.policies.normalization import NormalizationStats, append_stats
from popjax.rollout.sampling import sample_training_episodes
from popjax.rollout.spec import EpisodeSeeds, RolloutSpec
from popjax.strategies.base import strip_weak_types
from popjax.types import EnvLike, EnvParams, IntScalar, PolicyLike, WeightMatrix, Weights

EPISODES_PER_LANE = 16
"""The number of episodes sampled for each lane in a generation. A lane that finishes more repeats them."""
BYTES_PER_LANE, BYTES_PER_UPDATE = 2**15, 32


class ActorCriticState(NamedTuple):
    """The state of `ActorCritic`."""

    key: UInt32[Array, "2"]
    """Constant. Each generation folds its index into it."""
    generation: IntScalar
    stage: IntScalar
    model: ModelState
    workers: CollectorState


UpdateCarry = tuple[ModelState, CollectorState]


class ActorCritic(Learner[ActorCriticState]):
    """A synchronous A3C (Mnih et al., 2016), whose workers are lanes that step and update together.

    Args:
        env: As for `Trainer`, but it must be written in JAX.
        policy: The actor, a Flax module that is not recurrent. The default is `MLP()`.
        patience: The stall timeout in steps, as for `Trainer`.
        stages: The number of curriculum stages, as for `Trainer`.
        init_scale: The standard deviation of the actor's initial weights. If None, its initializers are used.
        device: As for `Trainer`.
        backend: As for `Trainer`, except "gpu-kernel", which records no trajectories.
        **options: The fields of `popjax.learners.a2c.Options`, such as `population` and `learning_rate`.

    Raises:
        ValueError: If the environment or the policy is not supported, or an option is invalid.
        MemoryError: If an update would not fit in the device's free memory.
    """

    _LEAVES = "options", "params", "init_scale"
    _STATIC = "actor", "collector", "networks", "stage_count"

    def __init__(
        self,
        env: EnvLike,
        policy: PolicyLike = None,
        *,
        patience: int | None = None,
        stages: int = 1,
        init_scale: float | None = None,
        device: str | None = None,
        backend: str | None = "auto",
        **options: Any,
    ) -> None:
        env, self.params = resolve_env(env, encoding=network_actor.get_encoding(policy))
        self.actor = actor = factory.make_env_actor(MLP() if policy is None else policy, env)
        if not isinstance(actor, NetworkActor):
            raise ValueError("a2c follows the gradient of a network, and a program graph has none")
        if actor.module_adapter.is_recurrent:
            name = type(actor.module_adapter.module).__name__
            raise ValueError(f"a2c cannot train a recurrent policy such as {name}; use mlp, or evolve it")
        self.options, self.init_scale = Options(**options), init_scale
        self.options.validate(actor.trainable_weight_count)
        mlp = MLP(self.options.critic_hidden)
        self.options = self.options.replace(critic_hidden=mlp.hidden)  # Unlike a list, it is hashable.
        critic = Normalized(mlp) if actor.normalize else mlp
        self.networks = Networks(actor, NetworkActor.from_policy(critic, actor.input_shape, 1, "continuous"))
        self.stage_count = base.validate_stage_count(env, self.params, stages)
        spec = RolloutSpec.for_env(env, self.params, actor, stall_timeout_steps=patience)
        self.collector = TrajectoryCollector.from_spec(spec, self.options.lane_count, device, backend)

        lane_count, horizon = self.options.lane_count, self.options.horizon
        required_bytes = update.estimate_update_bytes(self.networks, lane_count * (horizon + 1))
        required_bytes += BYTES_PER_LANE * lane_count + BYTES_PER_UPDATE * self.options.updates
        subject = f"a2c with {lane_count:,} lanes and a horizon of {horizon:,}"
        remedy = "reduce population, episodes, horizon or the sizes of the networks"
        memory.check_free_memory(self.execution_plan, required_bytes, subject, lambda: remedy)

    @classmethod
    def from_algorithm(cls, env: EnvLike, policy: PolicyLike, algorithm: Options, **keywords: Any) -> Self:
        """Returns the learner for `algorithm`. `keywords`, such as `episodes`, take precedence over it."""
        return cls(env, policy, **vars(algorithm) | keywords)

    @property
    def execution_plan(self) -> ExecutionPlan:
        return self.collector.execution_plan

    def init(self, key: PRNGKeyArray, weights: Weights | None = None) -> ActorCriticState:
        """Returns the initial state. The actor starts from `weights` if given, and the critic at random."""
        actor, zero = self.actor, jnp.int32(0)
        actor_key, critic_key, episode_key = jax.random.split(key, 3)
        actor_weights, observation_stats = base.init_weights(actor, actor_key, weights, self.init_scale)
        continuous_count = actions.count_continuous_outputs(actor.action_kind, actor.output_size)
        log_std = jnp.full(continuous_count, jnp.log(self.options.sigma), jnp.float32)
        critic_weights = self.networks.critic.init_module_weights(critic_key)
        model_weights = ActorCriticWeights(actor_weights, critic_weights, log_std)
        return_stats = NormalizationStats(jnp.float32(0), *jnp.zeros((2, 1), jnp.float32))
        optimizer_state = update.make_a2c_optimizer(self.options).init(model_weights)
        model = ModelState(model_weights, optimizer_state, observation_stats, return_stats)
        episodes = self._sample_episodes(episode_key, stage=zero, episodes_per_lane=1)
        workers = self.collector.init_state(episodes, jax.tree.map(jnp.asarray, self.params))
        state = ActorCriticState(jax.random.key_data(key), zero, zero, model, workers)
        return self.execution_plan.replicate(strip_weak_types(state))

    def step(self, state: ActorCriticState, params: EnvParams = None) -> GenerationResult[ActorCriticState]:
        """Runs one generation.

        A lane's score is the return of its last finished episode, or else of its first episode so far. If an
        update is not finite, every fitness is NaN and the generation leaves the model unchanged.
        """
        learner = jax.tree.map(jnp.asarray, self if params is None else self.with_params(params))
        # Under `vmap` the runs execute sequentially, as batching would turn every branch into a select.
        return jax.custom_batching.sequential_vmap(ActorCritic._step)(learner, state)

    def _step(self, state: ActorCriticState) -> GenerationResult[ActorCriticState]:
        actor, options = self.actor, self.options
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key), ~state.generation)
        episode_key, noise_key = jax.random.split(key)
        episodes = self._sample_episodes(episode_key, state.stage, EPISODES_PER_LANE)
        workers = state.workers._replace(counts=jax.tree.map(jnp.zeros_like, state.workers.counts))
        seeds = jax.random.bits(noise_key, (options.updates, 2), jnp.uint32)

        def run_update(carry: UpdateCarry, seed: UInt32[Array, "2"]) -> tuple[UpdateCarry, None]:
            model, workers = carry
            count = options.horizon * options.lane_count
            noise = sample_noise(actor.action_kind, seed, actor.output_size, count, model.weights.log_std)
            frame_noise = noise.reshape(-1, options.horizon, options.lane_count).swapaxes(0, 1)
            weights = append_stats(model.weights.actor, model.observation_stats)
            workers, trajectory = self.collector(self.params, weights, frame_noise, episodes, workers)
            return (update.update_model(self.networks, options, model, trajectory, noise), workers), None

        (model, workers), _ = jax.lax.scan(run_update, (state.model, workers), seeds)

        is_finite = jnp.isfinite(jnp.concatenate(model.weights)).all()
        partial_returns = workers.episode_state.score.returns
        scores = jnp.where(jnp.isnan(workers.last_return), partial_returns, workers.last_return)
        scores = jnp.where(is_finite & jnp.isfinite(scores), scores, jnp.nan)
        metrics = self._make_metrics(scores, state._replace(workers=workers))
        stage = metrics.get_next_stage(self.stage_count)
        model = optax.tree.where(is_finite, model, state.model)
        return ActorCriticState(state.key, state.generation + 1, stage, model, workers), metrics

    def _sample_episodes(self, key: PRNGKeyArray, stage: IntScalar, episodes_per_lane: int) -> EpisodeSeeds:
        """Returns `episodes_per_lane` blocks of one episode for each lane. A worker's lanes are adjacent."""
        env, options = self.collector.spec.env, self.options
        copy_count = options.population if options.shared_episodes else 1
        count = episodes_per_lane * options.lane_count // copy_count
        seeds = sample_training_episodes(
            env, self.params, key, count, stage, self.stage_count, without_replacement=False
        )
        indices = jnp.tile(jnp.arange(count).reshape(episodes_per_lane, -1), copy_count).ravel()
        return seeds if copy_count == 1 else jax.tree.map(lambda values: values[indices], seeds)

    def _make_metrics(self, scores: Float32[Array, " lanes"], state: ActorCriticState) -> GenerationMetrics:
        counts, worker_count = dict(state.workers.counts), self.options.population
        steps = counts.pop("steps").reshape(worker_count, -1).sum(axis=1, dtype=jnp.int32)
        totals = {name: count.sum(dtype=jnp.int32) for name, count in counts.items()}
        fitness = scores.reshape(worker_count, -1).mean(axis=1)
        return GenerationMetrics(fitness, steps, totals.pop("wins"), state.stage, totals)

    def make_empty_metrics(self, state: ActorCriticState) -> GenerationMetrics:
        return self._make_metrics(state.workers.last_return, state)

    def candidates(self, state: ActorCriticState) -> tuple[Weights, ...]:
        """Returns only the actor's weights. Without exploration noise, it takes its most probable action."""
        return (append_stats(state.model.weights.actor, state.model.observation_stats),)

    def sample_members(self, state: ActorCriticState, key: PRNGKeyArray, count: int) -> WeightMatrix:
        raise ValueError("a2c trains one policy, and has no population to show")

    def between_episodes(self, state: ActorCriticState) -> ActorCriticState:
        return state._replace(workers=state.workers._replace(is_done=jnp.ones_like(state.workers.is_done)))
