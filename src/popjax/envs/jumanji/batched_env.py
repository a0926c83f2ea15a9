"""A Jumanji environment as a `BatchedEnv`."""

import copy

import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree
from jumanji import specs, wrappers

from popjax.envs.vmapped import KeyData, LibraryBatchedEnv, LibraryStep
from popjax.types import EnvParams, EnvState, LibraryEnv, RawObservation
from popjax_envs.codec import Codec
from popjax_envs.codec.codec import MASK_KEY
from popjax_envs.codec.spaces import read_action_array, read_observation
from popjax_envs.codec.specs import CategoricalSpec, Spec
from popjax_envs.gymnax_interop import select_numeric_entries

REDUNDANT_WRAPPERS = wrappers.AutoResetWrapper, wrappers.VmapWrapper, wrappers.VmapAutoResetWrapper
"""A rollout batches and resets episodes itself."""


class JumanjiBatchedEnv(LibraryBatchedEnv):
    """One policy acts for all agents, and gets the sum of their rewards. The state holds the random key."""

    @staticmethod
    def call_reset(env: LibraryEnv, key: KeyData, params: EnvParams) -> tuple[RawObservation, EnvState]:
        state, timestep = env.reset(key)
        return timestep.observation, state

    @staticmethod
    def call_step(
        env: LibraryEnv, key: KeyData, state: EnvState, action: PyTree, params: EnvParams
    ) -> LibraryStep:
        """A last step is a truncation if any agent's discount is not 0."""
        state, timestep = env.step(state, action)
        is_last, can_continue = timestep.last(), jnp.any(timestep.discount != 0)
        return LibraryStep(
            timestep.observation,
            state,
            reward=jnp.sum(timestep.reward),
            terminated=is_last & ~can_continue,
            truncated=is_last & can_continue,
            info=select_numeric_entries(timestep.extras or {}),
        )

    @staticmethod
    def read_action_spec(env: LibraryEnv, params: EnvParams) -> Spec:
        spec = env.action_spec
        if isinstance(spec, specs.DiscreteArray | specs.MultiDiscreteArray):
            return _make_categorical_spec(spec, spec.num_values)
        if not isinstance(spec, specs.Array):
            raise ValueError(f"action_spec must be a jumanji.specs.Array, not {spec!r:.80}")
        return read_action_array(spec, getattr(spec, "minimum", -np.inf), getattr(spec, "maximum", np.inf))

    @classmethod
    def make_codec(cls, env: LibraryEnv, params: EnvParams, observation: RawObservation) -> Codec:
        """MultiCVRP declares its choices as bounded integers, so their number is read from the mask."""
        spec, action = env.action_spec, cls.read_action_spec(env, params)
        mask_shape = getattr(getattr(observation, MASK_KEY, None), "shape", ())
        is_integer_array = jnp.issubdtype(spec.dtype, jnp.integer) and not isinstance(action, CategoricalSpec)
        if is_integer_array and mask_shape and mask_shape[:-1] == spec.shape:
            action = _make_categorical_spec(spec, mask_shape[-1])
        return Codec(read_observation(observation, None), action).with_action_mask()


def _make_categorical_spec(spec: specs.Array, value_counts: int | np.ndarray) -> CategoricalSpec:
    counts = tuple(np.broadcast_to(value_counts, spec.shape).ravel().tolist())
    return CategoricalSpec(spec.shape, np.dtype(spec.dtype).name, counts, starts=(0,) * len(counts))


def strip_wrappers(env: LibraryEnv) -> LibraryEnv:
    """Returns `env` without its `REDUNDANT_WRAPPERS`. The wrappers outside of those are copied."""
    if not isinstance(env, wrappers.Wrapper):
        return env
    inner_env = strip_wrappers(env._env)
    if type(env) in REDUNDANT_WRAPPERS:
        return inner_env
    if inner_env is not env._env:
        env = copy.copy(env)
        env._env = inner_env
    return env
