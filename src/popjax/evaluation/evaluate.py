"""`evaluate`: the scores of given weights."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float32, PRNGKeyArray, PyTree

from popjax.backends import base, compilation, histories, selection
from popjax.envs.randomization import Randomize
from popjax.envs.variation import resolve_varied_env
from popjax.learners.base import check_no_context_mesh
from popjax.learners.memory import check_free_memory
from popjax.policies import factory, network_actor
from popjax.rollout.sampling import sample_evaluation_episodes
from popjax.rollout.spec import MAX_JOB_COUNT, EpisodeSeeds, RolloutSpec, Scores
from popjax.types import EnvLike, EnvParams, IntScalar, PolicyLike, WeightMatrix
from popjax_envs.validation import validate_int

MAX_SEED = 2**32 - 1
FEWER_EPISODES = "evaluate fewer members or episodes at a time"


def evaluate(
    env: EnvLike,
    policy: PolicyLike,
    weights: Float32[ArrayLike, "members weights"],
    episodes: int | None = None,
    seed: int | PRNGKeyArray = 0,
    *,
    params: EnvParams = None,
    env_options: Mapping[str, Any] | None = None,
    randomize: Randomize = None,
    device: str | None = None,
    backend: str | None = "auto",
    summaries: Any = None,
    trajectories: bool = False,
) -> Any:
    """Runs every member on the same episodes. It can be called under `jit`, `scan` and `vmap`.

    Args:
        env: A gymnax environment or a `Simulator`.
        policy: A network from `popjax.policies`, or your own Flax module.
        weights: A row for each member, layer after layer: the kernel row by row, then the bias.
        episodes: The number of episodes. Mario's levels run in order, by default each once. Other
            environments sample their episodes from `seed`, by default one.
        seed: An integer or a JAX random key. `jax.random.key(n)` gives the same episodes as `n`.
        params: Replaces `env.default_params`.
        env_options: New values for fields of the params, by name.
        randomize: Draws the params of each episode: `(low, high)` by name, or a function
            `(key, params) -> params`.
        device: "cpu" or "gpu". The default is the one that is faster for this workload.
        backend: "gpu-kernel", "cpu-kernel" or "xla". The default, "auto", is the fastest that supports it.
        summaries: What to keep of each episode, such as "height=max:observation[1]", or a mapping from names
            to such texts, to functions of a step, or to `Summary` objects.
        trajectories: Whether to record every step too. Each episode then takes the time and the memory of
            one that lasts until the step limit.

    Returns:
        `Scores`: the return, the step count and the `summaries` of each member in each episode. With
        `trajectories`, a pair of those and the `Trajectories`.

    Raises:
        ValueError: If `weights` does not have a column for each weight of the policy, or another value is
            invalid.
        MemoryError: If the summaries or the trajectories would not fit in memory.
    """
    if not jax.sharding.get_abstract_mesh().empty and not _has_tracers((weights, seed, params)):
        # The rollout has its own mesh, so its scores are moved to the caller's mesh afterwards.
        with jax.set_mesh(None):
            keywords = {"params": params, "device": device, "backend": backend}
            keywords |= {"env_options": env_options, "randomize": randomize}
            keywords |= {"summaries": summaries, "trajectories": trajectories}
            scores = evaluate(env, policy, weights, episodes, seed, **keywords)
        return jax.device_put(scores, jax.P())
    check_no_context_mesh("evaluate under jit, scan or vmap")

    env, params = resolve_varied_env(env, params, network_actor.get_encoding(policy), env_options, randomize)
    if episodes is None:
        fixed_episodes = jax.eval_shape(env.get_fixed_episodes, params)
        episodes = 1 if fixed_episodes is None else len(fixed_episodes)
    episode_count = validate_int("episodes", episodes, 1, MAX_JOB_COUNT)
    weights = (jnp if isinstance(weights, jax.Array) else np).asarray(weights, np.float32)
    if weights.ndim != 2:
        raise ValueError(f"weights must have shape [members, weights], not {list(weights.shape)}")
    actor = factory.make_env_actor(policy, env)
    if weights.shape[1] != actor.weight_count:
        expected, shapes = actor.weight_count, actor.weight_shapes
        raise ValueError(f"this policy needs {expected} weights a member, not {weights.shape[1]}: {shapes}")
    spec = RolloutSpec.for_env(env, params, actor, summaries)
    rollout = selection.plan_rollout(spec, params, len(weights), episode_count, device, backend)
    if spec.summarizer:
        required_bytes = rollout.estimate_bytes(episode_count)
        check_free_memory(rollout.execution_plan, required_bytes, "summaries", lambda: FEWER_EPISODES)
    arrays = rollout.execution_plan.replicate((params, weights, _validate_seed(seed)))
    # A nested jit may not have compiler options.
    is_direct = rollout.is_eager or _has_tracers(arrays)
    if trajectories:
        length = _validate_trajectory_length(rollout, params, episode_count)
        record: Any = _record_weights if is_direct else _record_weights_jitted
        return record(rollout, episode_count, length, *arrays)
    score: Any = score_weights if is_direct else score_weights_jitted
    return score(rollout, episode_count, *arrays, None)


def score_weights(
    rollout: base.Rollout,
    episode_count: int,
    params: EnvParams,
    weights: WeightMatrix,
    seed: Array,
    active_count: IntScalar | None,
) -> Scores:
    """Samples `episode_count` episodes from `seed`, and runs the first `active_count` (None: all)."""
    episodes = _sample_episodes(rollout, episode_count, params, seed)
    return rollout(params, weights, episodes, episode_limit=active_count)


score_weights_jitted = compilation.jit(score_weights, static_argnums=(0, 1))


def _sample_episodes(rollout: base.Rollout, count: int, params: EnvParams, seed: Array) -> EpisodeSeeds:
    key = seed if _is_key(seed) else jax.random.key(seed)
    return sample_evaluation_episodes(rollout.spec.env, key, params, count)


def _record_weights(
    rollout: base.Rollout,
    episode_count: int,
    length: int,
    params: EnvParams,
    weights: WeightMatrix,
    seed: Array,
) -> tuple[Scores, histories.Trajectories]:
    episodes = _sample_episodes(rollout, episode_count, params, seed)
    return histories.record_trajectories(rollout, params, weights, episodes, length)


_record_weights_jitted = compilation.jit(_record_weights, static_argnums=(0, 1, 2))


def _validate_trajectory_length(rollout: base.Rollout, params: EnvParams, episode_count: int) -> int:
    """Returns the step limit, unless it is unknown or the trajectories do not fit in memory."""
    if (length := rollout.spec.env.get_step_limit(params)) is None:
        raise ValueError(
            "trajectories needs a step limit; give params a finite max_steps_in_episode, untraced"
        )
    required_bytes = histories.estimate_trajectory_bytes(rollout, params, episode_count, length)
    subject = (
        f"trajectories, with {length:,} steps in each of {rollout.member_count * episode_count:,} episodes,"
    )
    check_free_memory(rollout.execution_plan, required_bytes, subject, lambda: FEWER_EPISODES)
    return length


def _has_tracers(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _is_key(seed: Array) -> bool:
    return jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key)


def _validate_seed(seed: Any) -> Any:
    """Returns an integer scalar or a typed key. Raw key data, as `jax.random.PRNGKey` returns, is wrapped."""
    if isinstance(seed, jax.Array | np.ndarray) and (seed.shape, seed.dtype) == ((2,), np.uint32):
        return jax.random.wrap_key_data(jnp.asarray(seed), impl="threefry2x32")
    if not isinstance(seed, jax.Array):
        return np.uint32(validate_int("seed", seed, 0, MAX_SEED))
    if seed.shape or not (_is_key(seed) or jnp.issubdtype(seed.dtype, jnp.integer)):
        raise ValueError(f"seed must be one integer or one key, not {seed.dtype} of shape {seed.shape}")
    return seed
