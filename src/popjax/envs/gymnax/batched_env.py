"""A gymnax environment as a `BatchedEnv`, by way of `vmap`."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import jax
from jaxtyping import Array, Bool, Float32, PRNGKeyArray, PyTree

from popjax.envs import vmapped
from popjax.envs.vmapped import ParamTypes, VmappedEnv, VmappedState
from popjax.policies.lanewise import depends_on_inputs
from popjax.types import EnvParams, EnvState, LibraryEnv
from popjax.utils.object_snapshot import ObjectSnapshot
from popjax_envs import gymnax_interop
from popjax_envs.base import BatchedEnv, Info, get_concrete_step_limit
from popjax_envs.gymnax_interop import StepResult
from popjax_envs.spaces import make_codec


@dataclass(frozen=True, kw_only=True)
class GymnaxBatchedEnv(VmappedEnv):
    """A gymnax environment, whose step limit is `max_steps_in_episode` unless `max_steps` is set.

    Attributes:
        applies_limit: Whether `max_steps_in_episode` truncates. If not, the environment has its own rule.
    """

    encoding: int
    applies_limit: bool = True

    @classmethod
    def from_gymnax(cls, env: LibraryEnv, params: EnvParams, encoding: int) -> "GymnaxBatchedEnv":
        """Copies `env` as it stands, and inspects it for params of these shapes."""
        snapshot, param_types = vmapped.take_env_snapshot(env, params), ParamTypes.from_params(params)
        codec = make_codec(snapshot.value, params, _infer_observation(snapshot, param_types), encoding)
        batched_env = cls(snapshot, codec, encoding=encoding)
        fits_kernel = vmapped.fits_single_kernel(batched_env, param_types)
        if encoding == 1:
            applies_limit = True
        elif gymnax_interop.has_raw_methods(env):
            applies_limit = not gymnax_interop.has_own_truncation(env)
        else:  # A `step` that never truncates gets the limit, unless that is only gymnax's default of 1.
            applies_limit = (
                not _can_truncate(batched_env, param_types) and get_concrete_step_limit(params) != 1
            )
        return dataclasses.replace(batched_env, fits_single_kernel=fits_kernel, applies_limit=applies_limit)

    @property
    def gymnax_env(self) -> LibraryEnv:
        """The copy of the user's environment."""
        return self.snapshot.value

    def get_step_limit(self, params: EnvParams) -> int | None:
        return self.max_steps or (get_concrete_step_limit(params) if self.applies_limit else None)

    def is_truncated(self, state: VmappedState, params: EnvParams) -> Bool[Array, "*lanes"]:
        if self.applies_limit and not self.max_steps:
            return state.truncated | BatchedEnv.is_truncated(self, state, params)
        return super().is_truncated(state, params)

    def reset_inner(self, key: PRNGKeyArray, params: EnvParams) -> tuple[Float32[Array, " inputs"], EnvState]:
        action = self.make_example_action()
        with self.snapshot.track_side_effects():
            return gymnax_interop.reset_env(self.gymnax_env, key, params, action, self.encode)

    def step_inner(
        self, key: PRNGKeyArray, state: VmappedState, action: PyTree, params: EnvParams
    ) -> tuple[StepResult, Info]:
        previous_inputs = state.observation if self.encoding > 1 else None
        options: dict[str, Any] = {"use_final_observation": True, "previous_inputs": previous_inputs}
        with self.snapshot.track_side_effects():
            return gymnax_interop.step_env_with_info(
                self.gymnax_env, key, state.inner, action, params, self.encode, **options
            )


@functools.lru_cache(maxsize=64)
def _infer_observation(snapshot: ObjectSnapshot, param_types: ParamTypes) -> Any:
    """Returns the shapes and dtypes of the observation that a reset returns."""
    reset = functools.partial(gymnax_interop.call_reset, snapshot.value)
    with snapshot.track_side_effects():
        return jax.eval_shape(lambda params: reset(jax.random.key(0), params)[0], param_types.unflatten())


@functools.lru_cache(maxsize=64)
def _can_truncate(env: GymnaxBatchedEnv, param_types: ParamTypes) -> bool:
    """Returns whether a step can report a truncation."""
    params = param_types.unflatten()
    arguments = params, *vmapped.get_step_types(env, params)
    return depends_on_inputs(lambda *arguments: env.step_lane(*arguments).state.truncated, *arguments)
