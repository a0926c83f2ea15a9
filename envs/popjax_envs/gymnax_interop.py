"""Calls any gymnax environment, wrapped or not, through one reset and one step with consistent dtypes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, PRNGKeyArray, PyTree

from popjax_envs.base import EnvParams, EnvState
from popjax_envs.codec.spaces import flatten_observation

GymnaxEnv: TypeAlias = Any
"""An object with the interface of gymnax 1.1 or 0.x. A wrapper need not subclass `Environment`."""
Encoder: TypeAlias = Callable[[PyTree], Float32[Array, " inputs"]]
"""Converts an environment's observation to a policy's input vector."""


class StepResult(NamedTuple):
    """The result of `step_env`."""

    observation: Float32[Array, " inputs"]
    state: EnvState
    reward: Float32[Array, ""]
    terminated: Bool[Array, ""]
    truncated: Bool[Array, ""]


def has_raw_methods(env: GymnaxEnv) -> bool:
    """Returns whether `reset_env` and `step_env` define `env`, which has not overridden `reset` or `step`."""
    from gymnax.environments.environment import Environment  # Slow, but the creator of `env` has imported it.

    return hasattr(type(env), "step_env") and all(
        getattr(type(env), name, base_method) is base_method and name not in getattr(env, "__dict__", ())
        for name, base_method in (("reset", Environment.reset), ("step", Environment.step))
    )


def has_own_truncation(env: GymnaxEnv) -> bool:
    """Returns whether `env` overrides gymnax's `is_truncated`, which applies `max_steps_in_episode`."""
    from gymnax.environments.environment import Environment

    method = getattr(env, "is_truncated", None)
    return method is not None and getattr(method, "__func__", None) is not Environment.is_truncated


def call_reset(env: GymnaxEnv, key: PRNGKeyArray, params: EnvParams) -> tuple[PyTree, EnvState]:
    """Returns the first observation and state, unconverted."""
    return (env.reset_env if has_raw_methods(env) else env.reset)(key, _copy_containers(params))


def reset_env(
    env: GymnaxEnv, key: Array, params: EnvParams, action: PyTree, encode: Encoder = flatten_observation
) -> tuple[Float32[Array, " inputs"], EnvState]:
    """Returns the encoded first observation, and the first state with the dtypes that a step needs.

    A reset often returns a Python 0 for a field that a step makes a float, so a step is traced with `action`,
    which may be any valid action.

    Raises:
        ValueError: If a step changes the pytree structure of the state.
    """
    observation, state = call_reset(env, key, params)
    next_state = jax.eval_shape(lambda state: _call_step(env, key, state, action, params)[1], state)
    if str(expected := jax.tree.structure(state)) != str(actual := jax.tree.structure(next_state)):
        raise ValueError(f"a step must keep the structure of the state, and changes {expected} to {actual}")
    state = jax.tree.map(lambda old, new: jnp.asarray(old, jnp.result_type(old, new)), state, next_state)
    return encode(observation), state


def step_env(*arguments: Any, **options: Any) -> StepResult:
    """Like `step_env_with_info`, but returns only the result."""
    return step_env_with_info(*arguments, **options)[0]


def step_env_with_info(
    env: GymnaxEnv,
    key: PRNGKeyArray,
    state: EnvState,
    action: PyTree,
    params: EnvParams,
    encode: Encoder = flatten_observation,
    *,
    use_final_observation: bool = False,
    previous_inputs: Float32[Array, " inputs"] | None = None,
) -> tuple[StepResult, dict[str, PyTree]]:
    """Advances one episode by one step, and also returns the numeric entries of the environment's info.

    Args:
        env: The environment.
        key: The key for this step.
        state: A state from `reset_env` or from this function.
        action: An element of the action space.
        params: The environment's parameters.
        encode: Converts the observation.
        use_final_observation: Whether to return `info["final_observation"]` on truncation. A wrapper's
            `step` resets automatically, so its own observation then belongs to the next episode.
        previous_inputs: The encoded observation to return on truncation if a wrapper reports no final one.

    Raises:
        ValueError: If the reward or a flag is not a scalar.
    """
    observation, next_state, reward, terminated, truncated, info = _call_step(env, key, state, action, params)
    next_state = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), next_state, state)
    reward = _to_scalar("reward", reward)
    terminated, truncated = _to_scalar("terminated", terminated), _to_scalar("truncated", truncated)
    terminated, truncated = terminated.astype(bool), truncated.astype(bool)
    inputs = encode(observation)
    final_observation = None if has_raw_methods(env) else info.get("final_observation")
    # A wrapper that transforms observations may leave the final one untransformed.
    if use_final_observation and _get_shapes(final_observation) == _get_shapes(observation):
        inputs = jnp.where(truncated, encode(final_observation), inputs)
    elif previous_inputs is not None and not has_raw_methods(env):
        inputs = jnp.where(truncated, previous_inputs, inputs)
    result = StepResult(inputs, next_state, reward.astype(jnp.float32), terminated, truncated)
    return result, select_numeric_entries(info)


def select_numeric_entries(info: Mapping[Any, Any]) -> dict[str, PyTree]:
    """Returns the entries whose key is a string and whose leaves are all arrays or numbers."""

    def is_numeric(leaf: object) -> bool:
        is_numpy = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biuf"
        return is_numpy or isinstance(leaf, jax.Array | int | float)

    entries = {key: value for key, value in info.items() if isinstance(key, str)}
    return {key: value for key, value in entries.items() if all(map(is_numeric, jax.tree.leaves(value)))}


def _call_step(env: GymnaxEnv, key: Array, state: EnvState, action: PyTree, params: EnvParams) -> tuple:
    """Returns `(observation, state, reward, terminated, truncated, info)` for every version of the API."""
    state, params = _copy_containers((state, params))
    if has_raw_methods(env):
        observation, state, reward, terminated, info = env.step_env(key, state, action, params)
        info = info if isinstance(info, Mapping) else {}
        has_limit = hasattr(state, "time") and getattr(params, "max_steps_in_episode", None) is not None
        can_truncate = has_own_truncation(env) or (has_limit and hasattr(env, "is_truncated"))
        return observation, state, reward, terminated, can_truncate and env.is_truncated(state, params), info
    observation, state, reward, *flags = env.step(key, state, action, params)
    info = flags.pop() if isinstance(flags[-1], Mapping) else {}
    if len(flags) == 1:  # gymnax 0.x has one `done`, and `LegacyStepAPIWrapper` keeps both flags in `info`.
        done = jnp.asarray(flags[0], bool)
        truncated = "truncated" in info and jnp.logical_and(done, info["truncated"])
        flags = [done & jnp.logical_or(info.get("terminated", False), jnp.logical_not(truncated)), truncated]
    return observation, state, reward, *flags[:2], info


def _copy_containers(tree: PyTree) -> PyTree:
    """Protects the caller's dicts and lists from an environment that updates them in place."""
    return jax.tree.map(lambda leaf: leaf, tree)


def _get_shapes(tree: PyTree) -> tuple[object, list[tuple[int, ...]]]:
    return jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]


def _to_scalar(name: str, value: PyTree) -> Array:
    leaves = jax.tree.leaves(value)
    if len(leaves) != 1 or jnp.size(leaves[0]) != 1:
        raise ValueError(
            f"{name} must be a scalar, and a step returns one of shape {jax.tree.map(jnp.shape, value)}; "
            "reduce it to one value in the environment or in a wrapper"
        )
    return jnp.reshape(leaves[0], ())
