"""Converts the objects that a user passes into settings, and fingerprints those that no setting describes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from popjax.config.settings import Settings, list_options, merge_env_options, normalize_keys
from popjax.envs.randomization import RandomizedEnv, Sampler
from popjax.envs.resolution import describe_env, find_adapter
from popjax.learners.base import Learner
from popjax.learners.evolution import Trainer
from popjax.policies import Actor, NetworkActor, factory
from popjax.policies.network_actor import get_encoding, unwrap_policy
from popjax.policies.registry import POLICIES
from popjax.registry import CUSTOM
from popjax.rollout.objective import FitnessFunction, Objective, make_trial_scores
from popjax.rollout.spec import ResolvedEnv, RolloutSpec
from popjax.strategies import Strategy, as_strategy, base, describe_strategy
from popjax.strategies.registry import STRATEGIES
from popjax.types import EnvLike, EnvParams, PolicyLike
from popjax.utils import fingerprints
from popjax.utils.object_snapshot import ObjectSnapshot, snapshot_pytree
from popjax.utils.summary_specs import describe_summaries

MAX_TRIAL_WEIGHT_COUNT = 2000
"""With more weights, a strategy's trial would be slow, and is omitted."""
TRIAL_RESULT_SIZE = 16
FUNCTION_SETTINGS = "fitness", "randomize"
"""The settings whose value may be a function."""
SUMMARY_SETTINGS = "summaries", "descriptor"
"""The settings whose value may contain functions."""

TrialResults = Float32[Array, " results"]


class UserObjects(NamedTuple):
    """The user's objects that no setting describes. They are never stored, so a resume needs them again."""

    env: EnvLike = None
    policy: PolicyLike = None
    strategy: Strategy | None = None
    fitness: FitnessFunction | None = None
    randomize: Sampler | None = None
    summaries: Any = None
    descriptor: Any = None

    def get_value(self, settings: Settings, name: str) -> Any:
        """Returns the setting `name`, or its object if it is "custom". A missing one is a ValueError."""
        if (value := getattr(settings, name, None)) != CUSTOM:
            return value
        if (value := getattr(self, name)) is None:
            raise ValueError(f"this needs the {name} function of its run: pass it as `{name}`, from Python")
        return value

    def compute_fingerprints(self, actor: Actor) -> dict[str, Any]:
        """Returns the stored fingerprints of `env`, `policy` and `strategy`. `actor` is that of the run."""
        results = {}
        if self.env is not None:
            results["env"] = find_adapter(env=self.env).compute_fingerprint(self.env)
        if self.policy is not None:
            assert isinstance(actor, NetworkActor)
            data_checksum = fingerprints.compute_data_checksum(actor.module_adapter.get_static_parts())
            checksums = data_checksum, fingerprints.compute_program_checksum(_run_module_trial, actor)
            results["policy"] = fingerprints.ObjectFingerprint(0, _run_module_trial(actor), checksums)
        if self.strategy is not None:
            results["strategy"] = _compute_strategy_fingerprint(self.strategy, actor.search_space)
        return {name: fingerprint.to_json() for name, fingerprint in results.items()}

    def compute_function_fingerprints(self, learner: Learner, training_env: ResolvedEnv) -> dict[str, Any]:
        """Returns the stored fingerprints of the functions. The arguments are those of the run."""
        results = {}
        if self.fitness is not None:
            assert isinstance(learner, Trainer)
            shape = learner.strategy.population, learner.episodes
            arguments: Any = learner.objective, learner.rollout.spec, shape
            results["fitness"] = _compute_function_fingerprint(self.fitness, _run_fitness_trial, *arguments)
        if isinstance(learner, Trainer) and (summarizer := learner.rollout.spec.summarizer):
            for name in SUMMARY_SETTINGS:
                if getattr(self, name) is not None:
                    results[name] = fingerprints.ObjectFingerprint(summarizer.compute_checksum())
        if self.randomize is not None:
            results["randomize"] = _compute_function_fingerprint(
                self.randomize, _run_draw_trial, *training_env
            )
        return {name: fingerprint.to_json() for name, fingerprint in results.items()}


def get_object_name(value: Any) -> str:
    """Returns the name of a function, or else that of the object's class."""
    return str(getattr(value, "__name__", type(value).__name__)).strip("<>")


def split_arguments(env: EnvLike, keywords: Mapping[str, Any]) -> tuple[dict[str, Any], UserObjects]:
    """Replaces each object by the settings that describe it. An explicit keyword takes precedence over those.

    Returns:
        The settings, and the objects that settings cannot describe.
    """
    overrides, described = normalize_keys(keywords), {} if env is None else describe_env(env)
    objects = {"env": env} if described.get("env") == CUSTOM and not isinstance(env, str) else {}

    def check_no_conflict(part: object, names: Iterable[str]) -> None:
        for name in names:
            if name in overrides and overrides[name] != described.get(name):
                raise ValueError(f"{name} has no effect on your own {type(part).__name__}; set it there")

    if not isinstance(overrides.get("policy", ""), str):
        module, normalize, sample = unwrap_policy(policy := overrides.pop("policy"))
        described |= factory.describe_network(module) or {"policy": CUSTOM}
        described |= {name: True for name, value in (("normalize", normalize), ("sample", sample)) if value}
        described |= {"encoding": 1} if get_encoding(policy) == 1 else {}
        if described["policy"] == CUSTOM:
            check_no_conflict(module, POLICIES.option_names)
            objects["policy"] = module
    if not isinstance(overrides.get("strategy", ""), str):
        strategy = as_strategy(overrides.pop("strategy"))
        sigma = float(np.mean(strategy.sigma))  # An evosax algorithm may have one for each weight.
        custom_settings = {"strategy": CUSTOM, "population": strategy.population, "sigma": sigma}
        described |= describe_strategy(strategy) or custom_settings
        if described["strategy"] == CUSTOM:
            check_no_conflict(strategy, ("population", "sigma", *list_options(STRATEGIES)))
            objects["strategy"] = strategy
    for name, value in overrides.items():
        if not isinstance(value, str) and _needs_object(name, value):
            objects[name], overrides[name] = value, CUSTOM
    return described | merge_env_options(described, overrides), UserObjects(**objects)  # type: ignore[arg-type]


def _needs_object(name: str, value: Any) -> bool:
    """Returns whether `value` of the setting `name` holds a function, which a config file cannot store."""
    if name not in SUMMARY_SETTINGS:
        return name in FUNCTION_SETTINGS and callable(value)
    try:
        return describe_summaries(value) == CUSTOM
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error


def _compute_strategy_fingerprint(strategy: Strategy, search_space: object) -> fingerprints.ObjectFingerprint:
    params_checksum = fingerprints.compute_checksum(strategy)
    if not isinstance(weight_count := search_space, int):
        return fingerprints.ObjectFingerprint(params_checksum)
    strategy, snapshot = snapshot_pytree(strategy)
    arguments = strategy, weight_count, snapshot
    data_checksum = fingerprints.compute_data_checksum(snapshot.value)
    checksums = data_checksum, fingerprints.compute_program_checksum(_run_strategy_trial, *arguments)
    trial = _run_strategy_trial(*arguments) if weight_count <= MAX_TRIAL_WEIGHT_COUNT else ()
    return fingerprints.ObjectFingerprint(params_checksum, trial, checksums)


def _compute_function_fingerprint(
    function: Callable, run_trial: Any, *arguments: Any
) -> fingerprints.ObjectFingerprint:
    program_checksum = fingerprints.compute_program_checksum(run_trial, *arguments)
    checksums = fingerprints.compute_data_checksum(function), program_checksum
    return fingerprints.ObjectFingerprint(0, run_trial(*arguments), checksums)


@jax.jit(static_argnums=(1, 2))
def _run_fitness_trial(objective: Objective, spec: RolloutSpec, shape: tuple[int, int]) -> TrialResults:
    rows, columns = jnp.arange(shape[0]), jnp.arange(spec.actor.trainable_weight_count)
    weights = jnp.sin(rows[:, None] + columns).astype(jnp.float32)
    return objective.call_function(make_trial_scores(spec, *shape), weights)[:TRIAL_RESULT_SIZE]


@jax.jit(static_argnums=0)
def _run_draw_trial(env: RandomizedEnv, params: EnvParams) -> TrialResults:
    keys = jax.random.split(jax.random.key(0), TRIAL_RESULT_SIZE)
    draws = jax.vmap(env.sample_episode, (0, None))(keys, params).draws
    return sum(abs(values.astype(jnp.float32)).reshape(len(keys), -1).sum(axis=1) for values in draws)  # type: ignore[return-value]


@jax.jit(static_argnums=0)
def _run_module_trial(actor: NetworkActor) -> TrialResults:
    adapter = actor.module_adapter
    arrays = actor.unpack_weights(jnp.sin(jnp.arange(actor.weight_count)) / actor.input_size**0.5)
    observation = jnp.cos(jnp.arange(actor.input_size)).reshape(adapter.input_shape)
    _, outputs = adapter.apply(actor.get_module_arrays(arrays), adapter.init_carry(), observation)
    return jnp.ravel(outputs)[:TRIAL_RESULT_SIZE]


@jax.jit(static_argnums=(1, 2))
def _run_strategy_trial(strategy: Strategy, weight_count: int, snapshot: ObjectSnapshot) -> TrialResults:
    key, fitness = jax.random.key(0), jnp.arange(strategy.population, dtype=jnp.float32)
    # The trial identifies the user's object, so popjax's corrections of an algorithm must not affect it.
    init = strategy.init_uncorrected if isinstance(strategy, base.WrapsAlgorithm) else strategy.init
    with snapshot.track_side_effects():
        members, state = strategy.ask(key, init(key, jnp.zeros(weight_count, jnp.float32)))
        return strategy.centre(strategy.tell(key, members, fitness, state))[:TRIAL_RESULT_SIZE]
