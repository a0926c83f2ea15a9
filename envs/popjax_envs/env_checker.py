"""A conformance check for gymnax environments."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from popjax_envs import gymnax_interop
from popjax_envs.base import EnvParams, EnvState, get_declared_step_limit
from popjax_envs.codec.spaces import get_space_type, sample_action
from popjax_envs.codec.specs import Spec
from popjax_envs.gymnax_interop import GymnaxEnv
from popjax_envs.spaces import make_codec

EPISODE_COUNT, MAX_STEP_COUNT = 8, 200


class EnvCheckError(ValueError):
    """Lists the errors that `check` found."""


class _Trajectory(NamedTuple):
    """Each field has leading axes for episodes and steps."""

    is_active: Array
    observations: Array
    rewards: Array
    time_increments: Array
    terminated: Array


def check(env: GymnaxEnv, params: EnvParams = None) -> None:
    """Checks that an environment is fit for training, by running random episodes under `jit` and `vmap`.

    Args:
        env: A gymnax environment, or the `(env, params)` pair that `gymnax.make` returns.
        params: The environment's parameters. If None, `env.default_params` is used.

    Raises:
        ValueError: If the environment cannot be traced, changes a shape, produces NaN, does not increment
            `state.time`, is not deterministic or ignores its action. The message lists every error found.
    """
    env, params = env if isinstance(env, tuple) else (env, params)
    errors, cause = [f"{type(env).__name__} failed the environment check:"], None
    try:
        errors.extend(_find_errors(env, params))
    except EnvCheckError as fatal_error:
        errors.append(str(fatal_error))
        cause = fatal_error.__cause__
    if len(errors) > 1:
        raise EnvCheckError("\n- ".join(errors)) from cause


@contextlib.contextmanager
def _translate_exceptions(call_name: str) -> Iterator[None]:
    try:
        yield
    except jax.errors.JAXTypeError as error:
        remedy = "use jnp.where and jax.numpy on arrays, in place of Python's `if`, `int` and NumPy"
        raise EnvCheckError(f"{call_name} cannot be traced ({type(error).__name__}): {remedy}") from error
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise EnvCheckError(f"{call_name} raises {type(error).__name__}: {first_line}") from error


def _validate_result(method_name: str, result: Any, expected_names: Sequence[str]) -> Any:
    count = len(result) if isinstance(result, tuple | list) else 1
    if count != len(expected_names):
        raise EnvCheckError(f"{method_name} must return ({', '.join(expected_names)}), not {count} values")
    return result


def _find_errors(env: GymnaxEnv, params: EnvParams) -> Iterator[str]:
    """Yields a message for each error, and raises `EnvCheckError` for one that prevents further checks."""
    if isinstance(env, type):
        raise EnvCheckError(f"pass an instance, {env.__name__}(), not the class")
    is_raw = gymnax_interop.has_raw_methods(env)
    reset_name, step_name = ("reset_env", "step_env") if is_raw else ("reset", "step")
    required_names = "default_params", reset_name, step_name, "action_space"
    if missing_names := [name for name in required_names if name not in dir(env) and not hasattr(env, name)]:
        raise EnvCheckError(f"env lacks {', '.join(missing_names)}; subclass gymnax's Environment")
    with _translate_exceptions("default_params"):
        params = env.default_params if params is None else params
        limit = get_declared_step_limit(params)
        applies_limit = is_raw and limit is not None and not gymnax_interop.has_own_truncation(env)
        step_count = int(min(limit, MAX_STEP_COUNT)) if applies_limit else MAX_STEP_COUNT
    key = jax.random.key(0)
    with _translate_exceptions(reset_name):
        # Each check traces a new lambda, as JAX would reuse the cached trace of a method.
        result = jax.eval_shape(lambda *args: gymnax_interop.call_reset(env, *args), key, params)
    observation, state = _validate_result(reset_name, result, ["observation", "state"])
    with _translate_exceptions("action_space"):
        codec = make_codec(env, params, observation)
        codec.make_space_spec()
        action = sample_action(codec.action, key)
    with _translate_exceptions(step_name):
        result = jax.eval_shape(lambda *args: getattr(env, step_name)(*args), key, state, action, params)
    has_one_flag = is_raw or (isinstance(result, tuple) and len(result) == 5)
    flag_names = ["terminated"] if has_one_flag else ["terminated", "truncated"]
    result_names = ["observation", "state", "reward", *flag_names, "info"]
    step = dict(zip(result_names, _validate_result(step_name, result, result_names), strict=True))

    if applies_limit and hasattr(env, "is_truncated") and not hasattr(state, "time"):
        raise EnvCheckError("the state needs a field `time`, the number of steps taken")
    shape_errors = list(_find_shape_errors({"observation": observation, "state": state}, step))
    yield from shape_errors
    yield from _find_space_errors(env, params, observation)
    if not shape_errors:
        yield from _find_value_errors(env, params, codec.action, step_count)


def _find_shape_errors(reset: dict[str, PyTree], step: dict[str, PyTree]) -> Iterator[str]:
    """Compares the abstract results of a reset and of a step, each by name."""
    for name, tree in reset.items():
        if str(expected := jax.tree.structure(tree)) != str(actual := jax.tree.structure(step[name])):
            yield f"the {name} has structure {expected} after reset_env, and {actual} after step_env"
            continue
        leaves = zip(jax.tree.leaves_with_path(tree), jax.tree.leaves(step[name]), strict=True)
        for (path, old), new in leaves:
            if old.shape != new.shape:
                field = name + jax.tree_util.keystr(path)
                yield f"{field} has shape {old.shape} after reset_env, and {new.shape} after step_env"
    for name in "reward", "terminated":
        if getattr(step[name], "size", None) != 1:
            yield f"{name} must be a scalar, not {step[name]}"


def _find_space_errors(env: GymnaxEnv, params: EnvParams, observation: PyTree) -> Iterator[str]:
    with contextlib.suppress(NotImplementedError, AttributeError):  # The observation space is optional.
        space = env.observation_space(params)
        declared_shape = tuple(np.atleast_1d(space.shape).tolist())
        is_discrete_scalar = get_space_type(space) == "Discrete" and observation.size == 1
        if declared_shape != observation.shape and not is_discrete_scalar:
            yield f"observation_space has shape {declared_shape}, and observations have {observation.shape}"


def _run_episodes(env: GymnaxEnv, params: EnvParams, spec: Spec, step_count: int) -> _Trajectory:
    """Episodes `2 * i` and `2 * i + 1` have the same environment key, and different actions."""

    def run_step(carry: tuple[EnvState, Any], keys: tuple[Array, Array]) -> tuple[PyTree, _Trajectory]:
        (state, is_active), (env_key, action_key) = carry, keys
        step = gymnax_interop.step_env(env, env_key, state, sample_action(spec, action_key), params)
        has_time = gymnax_interop.has_raw_methods(env) and hasattr(state, "time")
        time_increment = step.state.time - state.time if has_time else jnp.int32(1)
        record = _Trajectory(is_active, step.observation, step.reward, time_increment, step.terminated)
        return (step.state, is_active & ~step.terminated & ~step.truncated), record

    def run_episode(env_key: Array, action_key: Array) -> _Trajectory:
        keys = jax.random.split(env_key, step_count), jax.random.split(action_key, step_count)
        _, state = gymnax_interop.reset_env(env, env_key, params, sample_action(spec, env_key))
        return jax.lax.scan(run_step, (state, True), keys)[1]

    env_keys = jnp.repeat(jax.random.split(jax.random.key(0), EPISODE_COUNT), 2)
    action_keys = jax.random.split(jax.random.key(1), 2 * EPISODE_COUNT)
    return jax.device_get(jax.jit(jax.vmap(run_episode))(env_keys, action_keys))


def _find_value_errors(env: GymnaxEnv, params: EnvParams, spec: Spec, step_count: int) -> Iterator[str]:
    if step_count < 1:
        raise EnvCheckError(f"max_steps_in_episode must be at least 1, not {step_count}")
    with _translate_exceptions("an episode under jit and vmap"):
        first, second = (_run_episodes(env, params, spec, step_count) for _ in range(2))
    mask = first.is_active
    if not all(np.array_equal(a[mask], b[mask], equal_nan=True) for a, b in zip(first, second, strict=True)):
        yield "the same key gives different episodes; sample from `key`, and keep mutable data in the state"
    for name, values in ("an observation", first.observations), ("a reward", first.rewards):
        if not np.isfinite(values[mask]).all():
            yield f"{name} is NaN or infinite under random actions"
    if (first.time_increments[mask] != 1).any():
        yield "step_env must add 1 to state.time, and must not reset the episode"
    if step_count == 1 and not first.terminated.all():
        yield "max_steps_in_episode is 1, which is gymnax's default, so episodes are truncated after one step"
    outputs = first.observations, first.rewards, first.terminated
    if all(np.array_equal(values[::2][mask[::2]], values[1::2][mask[::2]]) for values in outputs):
        yield "the action changes neither the observations nor the rewards"
