"""`RunContext`: the objects that a run's settings resolve to."""

import pkgutil
from concurrent.futures import Future
from typing import Any, Self

import jax
import numpy as np

from popjax import pretrained, runtime
from popjax.backends.compilation import jit
from popjax.config.resolution import resolve_settings
from popjax.config.settings import (
    NETWORK_SETTINGS,
    SELECTION_SETTINGS,
    Settings,
    list_options,
    merge_settings,
    validate_settings,
)
from popjax.distributed.process_group import get_process_group
from popjax.envs.randomization import randomize_env
from popjax.envs.resolution import describe_env, find_adapter, make_task
from popjax.envs.task import EvaluationSet
from popjax.evaluation.evaluator import Evaluator
from popjax.evaluation.fitness import PolicyFitness
from popjax.evaluation.policy import Policy, inherit_settings, load, make_wrapped_network
from popjax.learners.base import Learner
from popjax.learners.evolution import Trainer
from popjax.policies.factory import takes_pytree
from popjax.registry import CUSTOM
from popjax.rollout.objective import make_objective
from popjax.rollout.spec import ResolvedEnv
from popjax.rollout.summaries import make_summarizer
from popjax.storage import config_file, files, metrics, run_directory
from popjax.strategies.factory import describe_strategy, make_algorithm
from popjax.strategies.registry import STRATEGIES, StrategyEntry
from popjax.training import batching, generations, stopping
from popjax.training.user_objects import UserObjects, get_object_name, split_arguments
from popjax.types import EnvLike, HostWeights, LearnerState, Weights
from popjax.utils import setting_types, threads
from popjax.utils.summary_specs import Summary
from popjax_envs.base import Env
from popjax_envs.validation import validate_int

# The learner is an argument of each program, so that runs of one shape share them, as in a sweep.
_run_generations = jit(generations.run_generations)
_run_generations_batched = jit(generations.run_generations_batched)


@jit
def _init_state(learner: Learner, seed: jax.Array, weights: Weights | None) -> LearnerState:
    return learner.init(jax.random.key(seed), weights)


@jit
def _get_candidates(learner: Learner, state: LearnerState) -> tuple[Weights, ...]:
    return learner.candidates(state)


class RunContext:
    """The resolved objects of a run, and the compiled calls on them.

    The constructor makes every check that can fail, so that a run that cannot work leaves nothing on disk.

    Args:
        settings: The complete settings.
        user_objects: The objects that `settings` name as "custom".
        start: The policy with the initial weights, or None.
    """

    def __init__(self, settings: Settings, user_objects: UserObjects, start: Policy | None = None) -> None:
        self.settings, self.user_objects, self.start = settings, user_objects, start
        self.task = task = make_task(settings, user_objects.env)
        task.randomize = user_objects.get_value(settings, "randomize")
        for name, limit in task.episode_limits.items():
            validate_int(name, getattr(settings, name) or 1, 1, limit)
        if settings.stop_at_goal and type(task.env).is_success is Env.is_success:
            raise ValueError("stop_at_goal needs an environment with a goal, like the built-ins; use target")
        if settings.tensorboard:
            metrics.import_summary_writer()
        if start:
            self.check_start(start)

        self.network = make_wrapped_network(settings, user_objects.policy)
        training_env = randomize_env(task.get_training_env(0), task.randomize)
        self.learner = self._make_learner(training_env)
        self.actor = self.learner.actor
        self.summaries = self._resolve_summaries(training_env)
        self.policy_fitness = self._make_policy_fitness()
        self.fingerprints = user_objects.compute_fingerprints(self.actor)
        self.fingerprints |= user_objects.compute_function_fingerprints(self.learner, training_env)
        if user_objects.strategy is not None:
            self.learner.check_storable(self.get_state_shapes())
        for name in task.episode_limits:
            if count := getattr(settings, name):
                # The training levels stand in for those of the evaluation, which are slow to generate.
                evaluation_set = task.make_evaluation_set(task.get_training_env(0), count, seed=0, title=name)
                self.make_evaluator(evaluation_set, self.summaries).check_memory(name, self.actor)
        self._training_envs: dict[int, Future[ResolvedEnv]] = {}
        self._validation_evaluator: Future[Evaluator] | None = None

    @classmethod
    def from_arguments(cls, env: EnvLike, config: files.PathLike | None, keywords: dict[str, Any]) -> Self:
        """Returns the context of a new run, from the arguments of `popjax.train`."""
        return cls(*resolve_arguments(env, config, keywords))

    def _make_learner(self, training_env: ResolvedEnv) -> Learner:
        settings, strategy = self.settings, self.user_objects.strategy
        entry = STRATEGIES.find_entry(settings.strategy)
        if entry is None and strategy is None:
            raise ValueError("this needs the strategy object of its run: pass it as `strategy`, from Python")
        names = "episodes", "shared_episodes", "patience", "init_scale", "device", "backend"
        keywords = {name: getattr(settings, name) for name in names}
        if not entry or entry.selects_members:
            optional_names = *SELECTION_SETTINGS, "summaries"
            values = {name: self.user_objects.get_value(settings, name) for name in optional_names}
            keywords |= {name: value for name, value in values.items() if value}
        if getattr(settings, "descriptor", None) == CUSTOM:  # Its text is an option of the algorithm.
            keywords["descriptor"] = self.user_objects.get_value(settings, "descriptor")
        learner = pkgutil.resolve_name((entry or StrategyEntry).learner).from_algorithm(
            training_env,
            self.network,
            _make_algorithm(settings) if entry else strategy,
            stages=self.task.stage_count,
            **keywords,
        )
        return learner.distribute() if get_process_group().size > 1 else learner

    def _resolve_summaries(self, training_env: ResolvedEnv) -> dict[str, Summary] | None:
        """Returns the summaries that training accumulates, or for another learner, those of the setting."""
        if isinstance(self.learner, Trainer):
            summarizer = self.learner.rollout.spec.summarizer
        else:
            summaries = self.user_objects.get_value(self.settings, "summaries")
            summarizer = make_summarizer(summaries, *training_env, self.actor)
        return summarizer.summaries if summarizer else None

    def _make_policy_fitness(self) -> PolicyFitness | None:
        """Returns None if policies are compared by their mean return."""
        settings = self.settings
        if (fitness := self.user_objects.get_value(settings, "fitness")) in (None, "mean"):
            return None
        name = fitness if isinstance(fitness, str) else get_object_name(fitness)
        sizes = settings.population, settings.episodes, self.actor.trainable_weight_count
        return PolicyFitness(name, make_objective(fitness), *sizes)

    def check_start(self, start: Policy) -> None:
        """Raises ValueError unless the policy `start` has this run's network and spaces."""
        start.check_compatible(self.task)
        values = self.settings.to_dict()
        for name in NETWORK_SETTINGS:
            if (actual := start.settings.get(name)) != (expected := values.get(name)):
                raise ValueError(f"start has {name} = {actual}, unlike this run, which has {expected}")

    def get_state_shapes(self) -> LearnerState:
        """Returns the shapes and dtypes of the learner's state."""
        return _init_state.eval_shape(self.learner, np.uint32(0), None)

    def init_state(self, weights: HostWeights | None) -> LearnerState:
        """Returns the learner's initial state."""
        return _init_state(self.learner, np.uint32(self.settings.seed), weights)

    def get_candidates(self, state: LearnerState) -> tuple[HostWeights, ...]:
        """Returns `Learner.candidates` in host memory."""
        learner = self.learner.with_params(None)  # This avoids copying the levels.
        return jax.device_get(_get_candidates(learner, self.learner.execution_plan.replicate(state)))

    def make_policy(self, weights: HostWeights) -> Policy:
        """Returns this run's policy with `weights`."""
        return Policy(self.settings, self.network, self.actor, weights, self.task.codec)

    def make_evaluator(self, evaluation_set: EvaluationSet, summaries: Any = None) -> Evaluator:
        """Returns an evaluator on the run's device platform and on all of its processes."""
        device = self.learner.backend.device
        return Evaluator(
            evaluation_set, device, self.settings.backend, is_distributed=True, summaries=summaries
        )

    def prepare_validation(self) -> Future[Evaluator]:
        """Starts to generate and compile the validation in a thread, unless that has already been done."""

        def prepare() -> Evaluator:
            summaries = self.summaries if self.settings.fitness == CUSTOM else None
            evaluator = self.make_evaluator(
                self.task.randomize_set(self.task.get_validation_set()), summaries
            )
            evaluator.precompile(self.actor)
            return evaluator

        self._validation_evaluator = self._validation_evaluator or threads.run_in_thread(prepare)
        return self._validation_evaluator

    def get_training_env(self, generation: int) -> ResolvedEnv:
        """Returns the environment of `generation`. While a GPU trains, the CPU generates the next levels."""
        if (interval := self.task.refresh_interval) is None:
            return self.task.get_training_env(generation)
        first = generation - generation % interval
        has_next = first < generation and first + interval < stopping.get_last_generation(self.settings)
        starts = [first, first + interval] if has_next and self.learner.backend.device == "gpu" else [first]
        self._training_envs = {
            start: self._training_envs.get(start) or threads.run_in_thread(self.task.get_training_env, start)
            for start in starts
        }
        return self._training_envs[first].result()

    def _make_arguments(self, state: LearnerState, generation: int, count: int) -> tuple[Any, ...]:
        learner = self.learner.with_params(self.get_training_env(generation).params)
        arguments = learner, state, np.int32(count), np.bool_(self.settings.stop_at_goal)
        return self.learner.execution_plan.replicate(arguments)

    def precompile(self, state: LearnerState, generation: int) -> None:
        """Compiles the program of `run_generations`, and on another core that of the validation."""
        if self.learner.is_eager:
            return
        arguments = self._make_arguments(state, generation, count=0)
        if batching.is_active():
            batching.call_batched(_run_generations_batched, arguments)
            return
        lowered = _run_generations.lower(*arguments)
        if runtime.get_core_count() > 1:
            self.prepare_validation()
        lowered.compile()

    def run_generations(self, state: LearnerState, generation: int, count: int) -> generations.CallResult:
        """Runs up to `count` generations after `generation`, and returns the state and a row for each."""
        if generation and self.task.refresh_interval and generation % self.task.refresh_interval == 0:
            state = self.learner.between_episodes(state)
        arguments = self._make_arguments(state, generation, count)
        if self.learner.is_eager:
            return generations.run_generations_eagerly(*arguments)
        if batching.is_active():
            state, rows = batching.call_batched(_run_generations_batched, arguments)
        else:
            state, rows = _run_generations(*arguments)
        row_count = int(state.generation) - generation
        return state, jax.tree.map(lambda values: np.asarray(values)[:row_count], rows)


def resolve_arguments(
    env: EnvLike, config: files.PathLike | None, keywords: dict[str, Any]
) -> tuple[Settings, UserObjects, Policy | None]:
    """Converts the arguments of `popjax.train` into those of `RunContext`."""
    overrides, user_objects = split_arguments(env, keywords)
    stored = {} if config is None else config_file.read_config(pretrained.resolve_path(config, ".toml"))
    overrides = merge_settings(stored, overrides)
    if isinstance(overrides.get("env"), str):
        overrides |= describe_env(overrides["env"])
    name = overrides.get("env", CUSTOM)

    if (start := overrides.pop("start", None)) is not None:
        start = getattr(start, "policy", start)  # A `Run` stands for its policy.
        start = start if isinstance(start, Policy) else load(start, user_objects.policy)
        overrides = inherit_settings(start, overrides) | {"start": run_directory.START_FILE}

    inferred = {}
    if name != CUSTOM or user_objects.env is not None:
        options = setting_types.parse_env_options(overrides.get("env_options"))
        inferred = find_adapter(name, user_objects.env).infer_settings(name, user_objects.env, options)
    settings = resolve_settings(overrides, inferred)
    normalizes_by_default = settings.normalize and "normalize" not in overrides and settings.encoding > 1
    # A module that takes a pytree computes with the environment's own values.
    module = user_objects.policy if normalizes_by_default else None
    if module is not None and takes_pytree(module, make_task(settings, user_objects.env).env):
        settings = resolve_settings(overrides | {"normalize": False}, inferred)
    # The strategy's own defaults are written out, so that a later version cannot change this run.
    if settings.strategy != CUSTOM and (described := describe_strategy(_make_algorithm(settings))):
        settings = validate_settings(settings.to_dict() | described)
    return settings, user_objects, start


def _make_algorithm(settings: Settings) -> Any:
    names = list_options(STRATEGIES)
    options = {name: value for name, value in settings if name in names and value is not None}
    return make_algorithm(settings.strategy, settings.population, settings.sigma, **options)
