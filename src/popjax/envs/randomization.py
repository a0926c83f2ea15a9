"""Domain randomization: an environment whose params are drawn anew for each episode."""

import functools
import inspect
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32, PRNGKeyArray

from popjax.envs.params import ParamsField, check_params, derive_params, find_field
from popjax.rollout.spec import ResolvedEnv
from popjax.types import EnvParams, EnvState, Observations
from popjax.utils.object_snapshot import ObjectSnapshot, take_snapshot
from popjax.utils.setting_types import parse_ranges
from popjax_envs.base import BatchedEnv, Env, EpisodeSeed, Info, SpaceSpec, Transition
from popjax_envs.lane_ops import LaneOps

DRAW_STREAM = 0x52414E44
"""The `fold_in` constant that separates an episode's draws from the environment's own randomness."""
MAX_DRAW_SIZE = 2**16
"""The limit on the numbers drawn for one episode, as each lane holds a copy of them."""
STEP_LIMIT_NAME = "max_steps_in_episode"
FORWARDED_ATTRIBUTES = *inspect.get_annotations(Env), *inspect.get_annotations(BatchedEnv)
"""These have defaults in the base classes, so `__getattr__` does not see them."""

Sampler = Callable[[PRNGKeyArray, EnvParams], EnvParams]
Randomize: TypeAlias = Mapping[str, Any] | str | Sampler | None
"""Ranges by field name, their command-line text, or a function `(key, params) -> params`."""
Draws = tuple[Array, ...]
"""An episode's values of the leaves `RandomizedEnv.leaf_indices` of the params."""


class _Range(NamedTuple):
    """The bounds of a field, with the elements of array bounds in row-major order."""

    field: ParamsField
    low: tuple[float, ...]
    high: tuple[float, ...]

    def get_bounds(self) -> np.ndarray:
        return np.reshape((self.low, self.high), (2, *self.field.shape))


@dataclass(frozen=True)
class _RangeSampler:
    """Draws every element uniformly. A field's key depends on its name only, and not on the other fields."""

    ranges: tuple[_Range, ...]

    def __call__(self, key: PRNGKeyArray, params: EnvParams) -> EnvParams:
        for field_range in self.ranges:
            field, (low, high) = field_range.field, field_range.get_bounds()
            field_key = jax.random.fold_in(
                key, np.uint32(zlib.crc32(f"{field.name}{field.indices}".encode()))
            )
            if field.kind == "f":
                value = jax.random.uniform(field_key, field.shape, jnp.float32, low, high)
            else:
                value = jax.random.randint(field_key, field.shape, low * 1, high + 1, jnp.int32)
            params = field.set_value(params, value.astype(bool) if field.kind == "b" else value)
        return params


@dataclass(frozen=True)
class _FunctionSampler:
    """A user's function, which is traced again if a value that it reads has changed."""

    snapshot: ObjectSnapshot

    def __call__(self, key: PRNGKeyArray, params: EnvParams) -> EnvParams:
        with self.snapshot.track_side_effects():
            # The copy lets the function modify a mapping in place.
            return self.snapshot.value(key, jax.tree.map(lambda leaf: leaf, params))


class RandomizedEpisode(NamedTuple):
    """The seed of an episode of the inner environment, and the params that were drawn for it."""

    start: EpisodeSeed
    draws: Draws


class RandomizedState(NamedTuple):
    """The inner environment's state, whose attributes it forwards, and the params of its episode."""

    env_state: EnvState
    draws: Draws

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.env_state, name)


@dataclass(frozen=True)
class RandomizedEnv(BatchedEnv):
    """Runs each episode of `env` on its own params. It forwards the attributes that it lacks to `env`.

    The draws are made with the episode's seed, before the rollout, so they are equal on every back end, and
    the sampler may use operations that a kernel does not support.

    Attributes:
        sampled_names: The fields that `sampler` replaces.
        leaf_indices: The leaves of the params that differ between episodes, including the derived ones.
    """

    env: BatchedEnv
    sampler: Sampler
    sampled_names: frozenset[str]
    leaf_indices: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for name in FORWARDED_ATTRIBUTES:
            object.__setattr__(self, name, getattr(self.env, name))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)

    @property
    def space_spec(self) -> SpaceSpec:
        return self.env.space_spec

    def sample_params(self, key: PRNGKeyArray, params: EnvParams) -> EnvParams:
        """Returns the params of the episode with this key."""
        return derive_params(self.sampler(jax.random.fold_in(key, DRAW_STREAM), params), self.sampled_names)

    def _make_episode(self, start: EpisodeSeed, episode_params: EnvParams) -> RandomizedEpisode:
        leaves = jax.tree.leaves(episode_params)
        draws = (jnp.asarray(leaves[index], jnp.result_type(leaves[index])) for index in self.leaf_indices)
        return RandomizedEpisode(start, tuple(draws))

    def sample_episode(self, key: PRNGKeyArray, params: EnvParams) -> RandomizedEpisode:
        episode_params = self.sample_params(key, params)
        return self._make_episode(self.env.sample_episode(key, episode_params), episode_params)

    def complete_fixed_episode(self, key: PRNGKeyArray, start: Array, params: EnvParams) -> RandomizedEpisode:
        """Adds new draws to one element of `get_fixed_episodes`."""
        return self._make_episode(start, self.sample_params(key, params))

    def get_fixed_episodes(self, params: EnvParams) -> Array | None:
        return self.env.get_fixed_episodes(params)

    def is_success(self, steps: Int32[Array, "..."], info: Info, params: EnvParams) -> Bool[Array, "..."]:
        return self.env.is_success(steps, info, params)

    def get_step_limit(self, params: EnvParams) -> int | None:
        return self.env.get_step_limit(params)

    def _insert_draws(self, params: EnvParams, draws: Draws) -> EnvParams:
        # Derived fields may be static, such as a flag that enables a drawn force. The others are replaced.
        leaves, treedef = jax.tree.flatten(derive_params(params, self.sampled_names))
        replaced = dict(zip(self.leaf_indices, draws, strict=True))
        return jax.tree.unflatten(treedef, [replaced.get(index, leaf) for index, leaf in enumerate(leaves)])

    def init_state(self, episode: RandomizedEpisode, params: EnvParams) -> RandomizedState:
        env_state = self.env.init_state(episode.start, self._insert_draws(params, episode.draws))
        return RandomizedState(env_state, episode.draws)

    def _call_env(
        self, method: Callable, lane_ops: LaneOps, state: RandomizedState, params: EnvParams, *arrays: Array
    ) -> Any:
        """Returns `method(lane_ops, env_state, *arrays, params)`, with each lane's own params."""

        def call(lane_ops: LaneOps, state: RandomizedState, *arrays: Array) -> Any:
            return method(lane_ops, state.env_state, *arrays, self._insert_draws(params, state.draws))

        are_scalars = all(draw.ndim == state.time.ndim for draw in state.draws)
        if not state.time.ndim or (are_scalars and self.env.accepts_lane_params):
            return call(lane_ops, state, *arrays)
        return jax.vmap(functools.partial(call, LaneOps()), in_axes=-1, out_axes=-1)(state, *arrays)

    def is_terminated(self, state: RandomizedState, params: EnvParams) -> Bool[Array, "*lanes"]:
        return self._call_env(lambda _, *args: self.env.is_terminated(*args), LaneOps(), state, params)

    def is_truncated(self, state: RandomizedState, params: EnvParams) -> Bool[Array, "*lanes"]:
        return self._call_env(lambda _, *args: self.env.is_truncated(*args), LaneOps(), state, params)

    def observe(self, lane_ops: LaneOps, state: RandomizedState, params: EnvParams) -> Observations:
        return self._call_env(self.env.observe, lane_ops, state, params)

    def step(self, lane_ops: LaneOps, state: RandomizedState, action: Array, params: EnvParams) -> Transition:
        transition = self._call_env(self.env.step, lane_ops, state, params, action)
        return transition._replace(state=RandomizedState(transition.state, state.draws))


def _make_range(params: EnvParams, name: str, bounds: list[Any]) -> _Range:
    field = find_field(params, "randomize", name, bounds)
    if not field.kind:
        raise ValueError(f"randomize: the field {name} holds no number; set it with env_options first")
    low, high = (np.broadcast_to(field.convert(x, f"randomize: {name}"), field.shape) for x in bounds)
    if not (np.isfinite([low, high]).all() and np.all(low <= high)):
        raise ValueError(f"randomize: {name} = {bounds!r:.60}: expected finite bounds with low <= high")
    for bound in low, high:
        check_params(field.set_value(params, bound))
    if not any(f"{leaf_name}.".startswith(f"{field.name}.") for leaf_name in _get_leaves_by_name(params)):
        raise ValueError(f"randomize: {name} is a static field, which only env_options can change")
    return _Range(field, tuple(low.ravel().tolist()), tuple(high.ravel().tolist()))


def _get_leaves_by_name(params: EnvParams) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(params)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _find_changed_leaves(sampler: Sampler, params: EnvParams) -> dict[str, int]:
    """Returns the index of each leaf that `sampler` replaces, by name, after checking its result."""
    changed = {}

    def trace(key: PRNGKeyArray, params: EnvParams) -> None:
        with jax.disable_jit():  # A jitted function would return new tracers for the unchanged leaves too.
            drawn = sampler(key, params)
        if jax.tree.structure(drawn) != jax.tree.structure(params):  # type: ignore[operator]
            raise ValueError(
                f"randomize must return params of the same structure and static fields as its argument, a "
                f"{type(params).__name__}, not {drawn!r:.60}"
            )
        pairs = zip(_get_leaves_by_name(params).items(), jax.tree.leaves(drawn), strict=True)
        for index, ((name, old), new) in enumerate(pairs):
            if jnp.shape(new) != old.shape:
                raise ValueError(f"randomize gave {name} the shape {jnp.shape(new)}, expected {old.shape}")
            if new is not old:
                changed[name] = index

    jax.eval_shape(trace, jax.eval_shape(jax.random.key, 0), params)
    return changed


def randomize_env(resolved_env: ResolvedEnv, randomize: Randomize) -> ResolvedEnv:
    """Returns an environment that draws params for each episode. Its own params remain the nominal ones.

    Args:
        resolved_env: An environment that is written in JAX.
        randomize: `(low, high)` by field name, or a function `(key, params) -> params`. A range of an integer
            field includes both bounds. None returns `resolved_env`.

    Raises:
        ValueError: If a name, a range or the function's result is invalid, or the environment is not in JAX.
    """
    env, params = resolved_env
    if not (ranges := randomize if callable(randomize) else parse_ranges(randomize)):
        return resolved_env
    if not isinstance(env, BatchedEnv):
        raise ValueError(
            "randomize needs an environment in JAX, and this one runs on the host; pass a Gymnasium object "
            "that draws its own parameters from `self.np_random` in `reset`"
        )
    sampler: Sampler
    if callable(ranges):
        sampler = _FunctionSampler(take_snapshot(ranges))
    else:
        sampler = _RangeSampler(tuple(_make_range(params, *item) for item in ranges.items()))
    if not (names := frozenset(_find_changed_leaves(sampler, params))):
        raise ValueError("randomize returned its params unchanged; return a copy with the drawn fields")
    if STEP_LIMIT_NAME in names:
        raise ValueError(
            f"randomize cannot change {STEP_LIMIT_NAME}, which all episodes share; set max_steps"
        )
    randomized_env = RandomizedEnv(env, sampler, names)
    derived_params = derive_params(params, names)
    indices = tuple(_find_changed_leaves(randomized_env.sample_params, derived_params).values())
    leaves = jax.tree.leaves(params)
    if (size := sum(np.size(leaves[index]) for index in indices)) > MAX_DRAW_SIZE:
        raise ValueError(
            f"randomize replaces {size:,} numbers in each episode; the limit is {MAX_DRAW_SIZE:,}"
        )
    return ResolvedEnv(replace(randomized_env, leaf_indices=indices), params)
