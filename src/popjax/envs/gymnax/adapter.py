"""The adapter of `gymnax:ID`, and of any object with gymnax's interface."""

import dataclasses
import functools
import inspect
import json
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments.classic_control.cartpole import EnvParams as CartPoleParams
from gymnax.environments.spaces import Box, Discrete
from jaxtyping import Array, Float32, PRNGKeyArray

from popjax.envs.base import EnvAdapter, split_params
from popjax.envs.gymnax.batched_env import GymnaxBatchedEnv
from popjax.envs.params import derive_params, refresh_params, replace_params
from popjax.registry import CUSTOM
from popjax.rollout.spec import ResolvedEnv
from popjax.types import EnvLike, EnvParams, EnvState, LibraryEnv
from popjax.utils import fingerprints
from popjax_envs import gymnax_interop, spaces
from popjax_envs.base import get_declared_step_limit
from popjax_envs.codec import LATEST_ENCODING, specs


class GymnaxAdapter(EnvAdapter):
    """Adapts gymnax environments and their wrappers."""

    def accepts(self, env: object) -> bool:
        return not isinstance(env, type) and hasattr(env, "default_params")

    def list_ids(self) -> list[str]:
        return list(gymnax.registered_envs)

    def list_constructor_options(self, env_id: str) -> list[str]:
        env, params = _make_env(self.get_canonical_id(env_id), "{}")
        return [name for name in inspect.signature(type(env)).parameters if not hasattr(params, name)]

    def make(self, env_id: str, options: dict[str, Any]) -> EnvLike:
        return _make_env(self.get_canonical_id(env_id), json.dumps(options, sort_keys=True))

    def wrap(self, env: LibraryEnv, params: EnvParams, encoding: int) -> ResolvedEnv:
        params = env.default_params if params is None else params
        params = refresh_params(params) if encoding > 1 else params  # Stored runs keep their dynamics.
        return ResolvedEnv(GymnaxBatchedEnv.from_gymnax(env, params, encoding), params)

    def describe(self, env: LibraryEnv, params: EnvParams) -> dict[str, Any]:
        params = env.default_params if params is None else params
        return {"env": f"gymnax:{env.name}"} if _is_registered(env, params) else {}

    def limit_steps(self, resolved_env: ResolvedEnv, max_steps: int | None) -> ResolvedEnv:
        env, params = super().limit_steps(resolved_env, max_steps)
        is_in_params = env.applies_limit and get_declared_step_limit(params) is not None
        return ResolvedEnv(env if is_in_params else dataclasses.replace(env, max_steps=max_steps), params)

    def compute_fingerprint(self, env: EnvLike) -> fingerprints.ObjectFingerprint:
        batched_env, _ = self.resolve(CUSTOM, env, None, LATEST_ENCODING)
        env_object, params = split_params(env)  # Stored fingerprints are of the params as they were given.
        params = env_object.default_params if params is None else params
        data_checksum = fingerprints.compute_data_checksum(batched_env.gymnax_env)
        checksums = data_checksum, fingerprints.compute_program_checksum(_run_trial, batched_env, params)
        trial = _run_trial(batched_env, params)
        return fingerprints.ObjectFingerprint(fingerprints.compute_checksum(params), trial, checksums)


@functools.lru_cache(maxsize=64)  # Compiled programs are cached for each object.
def _make_env(env_id: str, options_json: str) -> tuple[LibraryEnv, EnvParams]:
    try:
        return gymnax.make(env_id, **json.loads(options_json))
    except TypeError as error:
        raise ValueError(f"cannot make gymnax:{env_id} with env_options {options_json}: {error}") from error


def _compute_cartpole_fields(params: CartPoleParams) -> dict[str, Any]:
    """Returns the two fields that gymnax stores, and does not derive."""
    return {
        "total_mass": params.masscart + params.masspole,
        "polemass_length": params.masspole * params.length,
    }


@derive_params.register
def _derive_cartpole_params(params: CartPoleParams, changed: frozenset[str]) -> CartPoleParams:
    sources = {"total_mass": {"masscart", "masspole"}, "polemass_length": {"masspole", "length"}}
    fields = _compute_cartpole_fields(params)
    stale_names = (name for name in fields if name not in changed and sources[name] & changed)
    return replace_params(params, **{name: fields[name] for name in stale_names})


@refresh_params.register
def _refresh_cartpole_params(params: CartPoleParams) -> CartPoleParams:
    for name, derived in _compute_cartpole_fields(params).items():
        stored, default = getattr(params, name), getattr(CartPoleParams(), name)
        if isinstance(stored, jax.core.Tracer):
            params = replace_params(params, **{name: jnp.where(stored == default, derived, stored)})
        elif np.all(np.float32(stored) == np.float32(default)):
            params = replace_params(params, **{name: derived})
    return params


def _is_registered(env: LibraryEnv, params: EnvParams) -> bool:
    """Returns whether `gymnax.make(env.name)` returns an equal environment, apart from the step limit."""
    if not type(env).__module__.startswith("gymnax.environments.") or env.name not in gymnax.registered_envs:
        return False
    default_env, default_params = gymnax.make(env.name)
    if type(params) is not type(default_params):
        return False
    default_params = default_params.replace(max_steps_in_episode=params.max_steps_in_episode)
    actual, actual_treedef = jax.tree.flatten((type(env), vars(env), params))
    expected, expected_treedef = jax.tree.flatten((type(default_env), vars(default_env), default_params))
    return str(actual_treedef) == str(expected_treedef) and all(map(np.array_equal, actual, expected))


@jax.jit(static_argnums=0)
def _run_trial(env: GymnaxBatchedEnv, params: EnvParams) -> Float32[Array, "2"]:
    """Returns the sums of the absolute observations and of the rewards in a few random steps."""

    def sample(key: PRNGKeyArray) -> Any:
        """Uses the space's own `sample` where that is finite, because stored fingerprints depend on it."""
        space = env.gymnax_env.action_space(params)
        is_bounded = np.all(np.abs(env.space_spec.bounds) < specs.UNBOUNDED)
        use_space = isinstance(space, Box | Discrete) and is_bounded
        return space.sample(key) if use_space else spaces.sample_action(env.codec.action, key)

    def step(carry: tuple[EnvState, Array], key: PRNGKeyArray) -> tuple[tuple[EnvState, Array], Array]:
        state, is_active = carry
        observation, state, reward, terminated, truncated = gymnax_interop.step_env(
            env.gymnax_env, key, state, sample(key), params
        )
        sums = jnp.where(is_active, jnp.array([abs(observation).sum(), reward]), 0)
        return (state, is_active & ~terminated & ~truncated), sums

    keys = jax.random.split(jax.random.key(0), fingerprints.TRIAL_STEP_COUNT)
    with env.snapshot.track_side_effects():
        _, state = gymnax_interop.reset_env(env.gymnax_env, keys[0], params, sample(keys[0]))
        return jax.lax.scan(step, (state, jnp.bool_(True)), keys)[1].sum(axis=0)
