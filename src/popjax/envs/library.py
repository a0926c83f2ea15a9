"""What the adapters of libraries whose environments are `LibraryBatchedEnv`s share."""

import dataclasses
import functools
import json
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, PRNGKeyArray

from popjax.envs.base import EnvAdapter
from popjax.envs.registry import EnvEntry
from popjax.envs.vmapped import PRNG_IMPL, LibraryBatchedEnv, VmappedState
from popjax.registry import CUSTOM
from popjax.rollout.spec import ResolvedEnv
from popjax.types import EnvLike, EnvParams, LibraryEnv
from popjax.utils import fingerprints
from popjax.utils.setting_types import parse_env_options
from popjax_envs.codec import LATEST_ENCODING
from popjax_envs.codec.spaces import sample_action


class LibraryAdapter(EnvAdapter):
    """A subclass implements `accepts`, `list_ids`, `construct` and `wrap`, and optionally `guess_ids`.

    `wrap` returns a `LibraryBatchedEnv`.
    """

    @abstractmethod
    def construct(self, env_id: str, options: dict[str, Any]) -> EnvLike:
        """Returns a new environment for a canonical ID. `make` caches it, and rewords any error."""

    def guess_ids(self, env: LibraryEnv, params: EnvParams) -> Iterable[tuple[str, dict[str, Any]]]:
        """Returns pairs of an ID and `env_options` that may make `env`. `describe` verifies each in turn."""
        return ()

    def make(self, env_id: str, options: dict[str, Any]) -> EnvLike:
        options_json = json.dumps(options, sort_keys=True)
        return _make_env(type(self), self.entry, self.get_canonical_id(env_id), options_json)

    def describe(self, env: LibraryEnv, params: EnvParams) -> dict[str, Any]:
        """Two environments are equal if their params, their spaces and their traced programs are."""
        actual = self.wrap(env, params, LATEST_ENCODING)
        for env_id, options in self.guess_ids(env, params):
            try:
                options = parse_env_options(options) or {}  # `config.toml` must be able to store them.
                expected = self.resolve(name := self.entry.prefix + env_id, None, options, LATEST_ENCODING)
            except ValueError:
                continue
            if _is_equal(actual, expected):
                return {"env": name, "env_options": options or None, "max_steps": actual.env.max_steps}
        return {}

    def limit_steps(self, resolved_env: ResolvedEnv, max_steps: int | None) -> ResolvedEnv:
        env, params = resolved_env
        return ResolvedEnv(dataclasses.replace(env, max_steps=max_steps or env.max_steps), params)

    def compute_fingerprint(self, env: EnvLike) -> fingerprints.ObjectFingerprint:
        batched_env, params = self.resolve(CUSTOM, env, None, LATEST_ENCODING)
        params_checksum = fingerprints.compute_checksum((params, batched_env.max_steps))
        data_checksum = fingerprints.compute_data_checksum(batched_env.snapshot.value)
        checksums = data_checksum, fingerprints.compute_program_checksum(_run_trial, batched_env, params)
        return fingerprints.ObjectFingerprint(params_checksum, _run_trial(batched_env, params), checksums)


@functools.lru_cache(maxsize=64)  # Compiled programs are cached for each object.
def _make_env(cls: type[LibraryAdapter], entry: EnvEntry, env_id: str, options_json: str) -> EnvLike:
    try:
        return cls(entry).construct(env_id, json.loads(options_json))
    except (TypeError, ValueError, KeyError, AttributeError, AssertionError, NotImplementedError) as error:
        options = f" with env_options {options_json}" if json.loads(options_json) else ""
        raise ValueError(f"cannot make {entry.prefix}{env_id}{options}: {error}") from error


def _is_equal(first: ResolvedEnv, second: ResolvedEnv) -> bool:
    comparisons = (
        lambda env, params: (env.codec, fingerprints.compute_checksum(params)),
        lambda env, params: _run_trial.lower(env, params).as_text(),
    )
    return all(summarize(*first) == summarize(*second) for summarize in comparisons)


@jax.jit(static_argnums=0)
def _run_trial(env: LibraryBatchedEnv, params: EnvParams) -> Float32[Array, "2"]:
    """Returns the sums of the absolute observations and of the rewards in a few random steps."""

    def step(state: VmappedState, key: PRNGKeyArray) -> tuple[VmappedState, Array]:
        is_done = state.terminated | state.truncated
        result, _ = env.step_inner(key, state, sample_action(env.codec.action, key), params)
        sums = jnp.where(is_done, 0, jnp.array([abs(result.observation).sum(), result.reward]))
        return state._replace(
            inner=result.state, terminated=is_done | result.terminated | result.truncated
        ), sums

    keys = jax.random.split(jax.random.key(0, impl=PRNG_IMPL), fingerprints.TRIAL_STEP_COUNT)
    state = env.init_state(env.sample_episode(keys[0], params), params)
    return jax.lax.scan(step, state, keys)[1].sum(axis=0)
