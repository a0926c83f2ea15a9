"""The base classes that run a library's one-episode JAX environment in every lane, by way of `vmap`."""

import contextlib
import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import Array, ArrayLike, Bool, Float32, Int32, PRNGKeyArray, PyTree, UInt32

from popjax.policies.lanewise import CPU_KERNEL_PRIMITIVES
from popjax.types import EnvParams, EnvState, LibraryEnv, Observations, RawObservation
from popjax.utils.fingerprints import iterate_equations
from popjax.utils.object_snapshot import ObjectSnapshot, take_snapshot
from popjax_envs.base import MAX_EPISODE_STEPS, BatchedEnv, Info, SpaceSpec, Transition
from popjax_envs.codec import Codec
from popjax_envs.codec.spaces import read_observation
from popjax_envs.codec.specs import Spec
from popjax_envs.gymnax_interop import StepResult
from popjax_envs.lane_ops import LaneOps

RANDOM_PRIMITIVES = {f"random_{name}" for name in ("wrap", "unwrap", "fold_in", "split", "bits")}
KERNEL_PRIMITIVES = CPU_KERNEL_PRIMITIVES | RANDOM_PRIMITIVES | {"iota", "dynamic_slice"}
MAX_KERNEL_STATE_SIZE = 256
PRNG_IMPL = "threefry2x32"
"""Under `vmap`, JAX's other generators use the first lane's key for all lanes."""

KeyData = UInt32[Array, "2"]


class VmappedState(NamedTuple):
    """The state of an episode. `inner` is the library's own state."""

    time: Int32[Array, "*lanes"]
    key: UInt32[Array, "2 *lanes"]
    observation: Observations
    terminated: Bool[Array, "*lanes"]
    truncated: Bool[Array, "*lanes"]
    inner: EnvState


class ParamTypes(NamedTuple):
    """The structure, shapes and dtypes of params, in a hashable form."""

    treedef: PyTreeDef
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def from_params(cls, params: EnvParams) -> "ParamTypes":
        leaves, treedef = jax.tree.flatten(params)
        avals = map(jax.typeof, leaves)
        return cls(
            treedef, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in avals)
        )

    def unflatten(self) -> EnvParams:
        """Returns params whose leaves are `jax.ShapeDtypeStruct`s."""
        return self.treedef.unflatten(self.leaves)


@dataclass(frozen=True)
class VmappedEnv(BatchedEnv):
    """An episode is a key, from which the keys of the reset and of every step are derived.

    Attributes:
        snapshot: A copy of the library's environment.
        max_steps: A step limit that is not among the params, or None.
    """

    snapshot: ObjectSnapshot
    codec: Codec
    fits_single_kernel: bool = False
    max_steps: int | None = None

    @abstractmethod
    def reset_inner(self, key: PRNGKeyArray, params: EnvParams) -> tuple[Float32[Array, " inputs"], EnvState]:
        """Returns the encoded first observation, and the library's state with the dtypes of every step."""

    @abstractmethod
    def step_inner(
        self, key: PRNGKeyArray, state: VmappedState, action: PyTree, params: EnvParams
    ) -> tuple[StepResult, Info]:
        """Advances `state.inner` by the decoded `action`. Episode summaries can read the info."""

    @functools.cached_property
    def space_spec(self) -> SpaceSpec:
        return self.codec.make_space_spec()

    def get_step_limit(self, params: EnvParams) -> int | None:
        return self.max_steps

    def encode(self, observation: RawObservation) -> Float32[Array, " inputs"]:
        """Converts the library's observation to a policy's inputs."""
        return self.codec.encode(observation, jnp)

    def make_example_action(self) -> PyTree:
        """Returns an action of the library, for tracing a step."""
        return self.codec.decode(np.zeros(self.codec.action.flat_action_size, np.float32), jnp)

    def sample_episode(self, key: PRNGKeyArray, params: EnvParams) -> KeyData:
        return jax.random.key_data(key)[:2]

    def init_state(self, episode: KeyData, params: EnvParams) -> VmappedState:
        observation, inner = self.reset_inner(_wrap_key(episode), params)
        return VmappedState(jnp.int32(0), episode, observation, jnp.bool_(False), jnp.bool_(False), inner)

    def is_terminated(self, state: VmappedState, params: EnvParams) -> Bool[Array, "*lanes"]:
        return state.terminated

    def is_truncated(self, state: VmappedState, params: EnvParams) -> Bool[Array, "*lanes"]:
        return state.truncated | (state.time >= (self.max_steps or MAX_EPISODE_STEPS))

    def observe(self, lane_ops: LaneOps, state: VmappedState, params: EnvParams) -> Observations:
        return state.observation

    def step(self, lane_ops: LaneOps, state: VmappedState, action: Array, params: EnvParams) -> Transition:
        step = functools.partial(self.step_lane, params)
        return (jax.vmap(step, in_axes=-1, out_axes=-1) if state.time.ndim else step)(state, action)

    def step_lane(self, params: EnvParams, state: VmappedState, action: Array) -> Transition:
        """Steps one episode, whose arrays have no lane axis."""
        action, key = self.codec.decode(action, jnp), jax.random.fold_in(_wrap_key(state.key), ~state.time)
        (observation, inner, reward, terminated, truncated), info = self.step_inner(
            key, state, action, params
        )
        next_state = VmappedState(state.time + 1, state.key, observation, terminated, truncated, inner)
        return Transition(next_state, reward, terminated, info)


class LibraryStep(NamedTuple):
    """The result of `LibraryBatchedEnv.call_step`, in the library's own dtypes.

    `reward`, `terminated` and `truncated` each have one element.
    """

    observation: RawObservation
    state: EnvState
    reward: ArrayLike
    terminated: ArrayLike
    truncated: ArrayLike = False
    info: Info | None = None


@dataclass(frozen=True)
class LibraryBatchedEnv(VmappedEnv):
    """A `VmappedEnv` that is defined by three functions of the library's environment `env`.

    The libraries store keys in their states, so each `key` is a plain array, as `jax.random.PRNGKey` returns.
    """

    @staticmethod
    @abstractmethod
    def call_reset(env: LibraryEnv, key: KeyData, params: EnvParams) -> tuple[RawObservation, EnvState]:
        """Returns the library's first observation and state."""

    @staticmethod
    @abstractmethod
    def call_step(
        env: LibraryEnv, key: KeyData, state: EnvState, action: PyTree, params: EnvParams
    ) -> LibraryStep:
        """Advances one episode by one step, with no automatic reset."""

    @staticmethod
    @abstractmethod
    def read_action_spec(env: LibraryEnv, params: EnvParams) -> Spec:
        """Returns the spec of the actions that `call_step` accepts."""

    @classmethod
    def make_codec(cls, env: LibraryEnv, params: EnvParams, observation: RawObservation) -> Codec:
        """Returns the codec. `observation` holds the shapes and dtypes of what `call_reset` returns."""
        return Codec(read_observation(observation, None), cls.read_action_spec(env, params))

    @classmethod
    def from_library(cls, env: LibraryEnv, params: EnvParams, max_steps: int | None = None) -> Self:
        """Copies `env` as it stands, and inspects it for params of these shapes.

        Args:
            env: The library's environment.
            params: A pytree of arrays, which is `{}` if the library has none.
            max_steps: The default step limit, which the `max_steps` setting replaces, or None.
        """
        snapshot, param_types = take_env_snapshot(env, params), ParamTypes.from_params(params)
        observation, state = _reset.eval_shape(cls, snapshot, _KEY_DATA_TYPE, param_types.unflatten())
        with jax.ensure_compile_time_eval():
            batched_env = cls(snapshot, cls.make_codec(snapshot.value, params, observation))
        fits_kernel = _is_small(state) and fits_single_kernel(batched_env, param_types)
        return dataclasses.replace(batched_env, fits_single_kernel=fits_kernel, max_steps=max_steps)

    def reset_inner(self, key: PRNGKeyArray, params: EnvParams) -> tuple[Float32[Array, " inputs"], EnvState]:
        """A reset often returns an integer 0 for a field that a step makes a float, so a step is traced."""
        static_arguments, key_data = (type(self), self.snapshot), jax.random.key_data(key)
        observation, state = _reset(*static_arguments, key_data, params)
        state = jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), state)  # Removes weak types.
        step = _step.eval_shape(*static_arguments, key_data, state, self.make_example_action(), params)
        expected, actual = map(jax.tree.structure, (state, step.state))
        if expected != actual:  # type: ignore[operator]
            raise ValueError(
                f"a step must keep the structure of the state, and changes {expected} to {actual}"
            )
        state = jax.tree.map(lambda old, new: old.astype(jnp.result_type(old, new)), state, step.state)
        return self.encode(observation), state

    def step_inner(
        self, key: PRNGKeyArray, state: VmappedState, action: PyTree, params: EnvParams
    ) -> tuple[StepResult, Info]:
        step = _step(type(self), self.snapshot, jax.random.key_data(key), state.inner, action, params)
        inner = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), step.state, state.inner)
        reward = step.reward.reshape(()).astype(jnp.float32)
        terminated, truncated = (flag.reshape(()).astype(bool) for flag in (step.terminated, step.truncated))
        return StepResult(
            self.encode(step.observation), inner, reward, terminated, truncated
        ), step.info or {}


def take_env_snapshot(env: LibraryEnv, params: EnvParams) -> ObjectSnapshot:
    """Returns a copy of `env`, which is the same for as long as `env` and the structure of `params` are."""
    # Static fields of the params are mutable too. The id separates objects whose state is not visible.
    return take_snapshot(env, context=(id(env), jax.tree.map(lambda _: 0, params)))


def get_step_types(env: VmappedEnv, params: EnvParams) -> tuple[VmappedState, jax.ShapeDtypeStruct]:
    """Returns the shapes and dtypes of the state and of the action that `env.step_lane` takes."""
    dtype = {"choice": jnp.int32, "buttons": bool}.get(env.space_spec.action_kind, jnp.float32)  # type: ignore[arg-type]
    action = jax.ShapeDtypeStruct((env.codec.action.flat_action_size,), dtype)
    return jax.eval_shape(env.init_state, _KEY_DATA_TYPE, params), action


@functools.lru_cache(maxsize=64)
def fits_single_kernel(env: VmappedEnv, param_types: ParamTypes) -> bool:
    """Returns whether the state is small, and the dynamics use only operations of one CPU kernel."""
    params = param_types.unflatten()
    state, action = get_step_types(env, params)
    if not _is_small(state):
        return False
    jaxprs = (
        jax.make_jaxpr(env.init_state)(_KEY_DATA_TYPE, params).jaxpr,
        jax.make_jaxpr(env.step_lane)(params, state, action).jaxpr,
    )
    equations = (equation for jaxpr in jaxprs for equation in iterate_equations(jaxpr))
    return {equation.primitive.name for equation in equations} <= KERNEL_PRIMITIVES


_KEY_DATA_TYPE = jax.ShapeDtypeStruct((2,), jnp.uint32)


def _is_small(state: EnvState) -> bool:
    return sum(leaf.size for leaf in jax.tree.leaves(state)) <= MAX_KERNEL_STATE_SIZE


def _wrap_key(key_data: KeyData) -> PRNGKeyArray:
    return jax.random.wrap_key_data(key_data, impl=PRNG_IMPL)


@contextlib.contextmanager
def _trace_library(snapshot: ObjectSnapshot) -> Iterator[LibraryEnv]:
    with snapshot.track_side_effects(), jax.default_prng_impl(PRNG_IMPL):
        yield snapshot.value


# These two are jitted so that all programs share one trace of a library's code, which takes seconds.
@jax.jit(static_argnums=(0, 1))
def _reset(cls: type[LibraryBatchedEnv], snapshot: ObjectSnapshot, *arguments: Any) -> Any:
    with _trace_library(snapshot) as env:
        return cls.call_reset(env, *arguments)


@jax.jit(static_argnums=(0, 1))
def _step(cls: type[LibraryBatchedEnv], snapshot: ObjectSnapshot, *arguments: Any) -> Any:
    with _trace_library(snapshot) as env:
        return cls.call_step(env, *arguments)
