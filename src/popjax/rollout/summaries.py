"""Episode summaries: values of each step that a rollout reduces as it runs, with no per-step history."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval
from jaxtyping import Array, Float32, Int32, PyTree

from popjax.policies.actor import Actor
from popjax.policies.lanewise import CPU_KERNEL_PRIMITIVES
from popjax.policies.layers import Shape
from popjax.rollout.host_env import HostEnv
from popjax.types import EnvParams, EnvState, Observations
from popjax.utils import fingerprints
from popjax.utils.names import suggest_name
from popjax.utils.object_snapshot import ObjectSnapshot, take_snapshot
from popjax.utils.summary_specs import Accessor, Summary, parse_path, parse_summaries
from popjax_envs.base import BatchedEnv
from popjax_envs.lane_ops import LaneOps

KEY_PREFIX = "summary:"
"""Precedes a summary's name in `Scores.info`."""
MAX_SUMMARY_SIZE = 2**16
"""The limit on the elements of all summaries of one episode."""
MAX_KERNEL_SUMMARY_SIZE = 256

COMBINERS: dict[str, Callable] = {
    "final": lambda xp, total, value, count: value,
    "sum": lambda xp, total, value, count: total + value,
    "mean": lambda xp, total, value, count: total + (value - total) / count,
    "min": lambda xp, total, value, count: xp.minimum(total, value),
    "max": lambda xp, total, value, count: xp.maximum(total, value),
}
"""By reduction, the function that adds the value of step `count`, which is at least 2, to `total`."""


class Step(NamedTuple):
    """One step of one episode, as a summary reads it.

    Attributes:
        state: The environment's own state after the step. It is None for an environment on the host.
        observation: The policy's flat input after the step, before any normalization.
        action: The policy's action: an index for a choice, and otherwise a flat vector.
        reward: The reward of the step.
        info: The environment's info of the step.
    """

    state: EnvState
    observation: Observations
    action: Array
    reward: Float32[Array, ""]
    info: Mapping[str, PyTree]


def get_inner_state(state: EnvState) -> EnvState:
    """Returns the library's state if `state` wraps one, and otherwise `state`."""
    return getattr(state, "inner", state)


@dataclass(frozen=True)
class Summarizer:
    """Summaries that are bound to an environment. It is hashable, as part of a `RolloutSpec`.

    Attributes:
        snapshot: Holds the `Summary` of each name. It differs whenever a user's function has changed.
        shapes: Each name with the shape of its value in one episode.
        reads_observation: Whether any summary depends on `Step.observation`.
        fits_single_kernel: Whether the summaries can be part of one CPU kernel.
        example_step: The shapes and dtypes of a step. For a `HostEnv`, an actual step.
    """

    snapshot: ObjectSnapshot
    shapes: tuple[tuple[str, Shape], ...] = ()
    reads_observation: bool = True
    fits_single_kernel: bool = False
    example_step: Any = field(default=None, compare=False, repr=False)

    @property
    def summaries(self) -> dict[str, Summary]:
        """Each summary by name."""
        return self.snapshot.value

    @property
    def size(self) -> int:
        """The number of elements that an episode accumulates."""
        return sum(math.prod(shape) for _, shape in self.shapes)

    def init_totals(self, xp: ModuleType = jnp) -> dict[str, Array]:
        """Returns the accumulators of an episode that has taken no step, by their key in `Scores.info`."""
        return {KEY_PREFIX + name: xp.zeros(shape, np.float32) for name, shape in self.shapes}

    def read_values(self, step: Step) -> dict[str, Array]:
        """Returns each summary's value in one step that has no lane axis."""
        with self.snapshot.track_side_effects():
            return read_values(self.summaries, step, jnp)

    def update_totals(self, totals: Mapping[str, Array], step: Step, count: Int32[Array, "*lanes"]) -> dict:
        """Adds the `count`th step of each lane's episode, counted from 1, to the accumulators in `totals`."""
        values = (jax.vmap(self.read_values, -1, -1) if count.ndim else self.read_values)(step)
        return combine_values(self.summaries, totals, values, count.astype(jnp.float32), jnp)

    def compute_checksum(self) -> int:
        """Returns a checksum of what the summaries compute, by which a resume recognizes functions."""
        if self.example_step.state is None:
            checksum = fingerprints.compute_checksum(read_values(self.summaries, self.example_step, np))
        else:
            checksum = fingerprints.compute_program_checksum(jax.jit(self.read_values), self.example_step)
        settings = [(name, summary.reduction, summary.bounds) for name, summary in self.summaries.items()]
        return fingerprints.compute_checksum((checksum, repr(settings)))


def read_values(summaries: Mapping[str, Summary], step: Step, xp: ModuleType) -> dict[str, Any]:
    """Returns each summary's float32 value in `step`. `xp` is `numpy` or `jax.numpy`.

    Raises:
        ValueError: If a path does not exist, or a value is not numeric.
    """
    values = {}
    for name, summary in summaries.items():
        value = summary.value(step) if callable(summary.value) else _follow_path(step, summary.value)
        try:
            values[name] = xp.asarray(value if value is not None else {}, np.float32)
        except (TypeError, ValueError):
            actual = f"has the fields {', '.join(fields)}" if (fields := _list_fields(value)) else "is not"
            raise ValueError(f"{name} must be a number or an array, and its value {actual}") from None
    return values


def combine_values(
    summaries: Mapping[str, Summary], totals: Mapping, values: Mapping, count: Any, xp: ModuleType
) -> dict[str, Any]:
    """Returns `totals` after the step `count`. Step 1 overwrites whatever was accumulated before it."""
    updated = {}
    for name, summary in summaries.items():
        combined = COMBINERS[summary.reduction](xp, totals[KEY_PREFIX + name], values[name], count)
        updated[KEY_PREFIX + name] = xp.where(count > 1, combined, values[name])
    return updated


_parse_path_cached = functools.cache(parse_path)


def _follow_path(step: Step, path: str) -> Any:
    root, *accessors = _parse_path_cached(path)
    if (value := getattr(step, str(root))) is None:
        raise ValueError(f"{path}: this environment steps on the host, and exposes observation and info only")
    for accessor in accessors:
        value = _get_child(value, accessor, path)
    return value


def _get_child(value: Any, accessor: Accessor, path: str) -> Any:
    if isinstance(accessor, str):
        with contextlib.suppress(KeyError, AttributeError):
            return value[accessor] if isinstance(value, Mapping) else getattr(value, accessor)
        remedy = suggest_name(accessor, fields) if (fields := _list_fields(value)) else "it has no fields"
        raise ValueError(f"{path} has no field {accessor!r}; {remedy}")
    is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    length = len(value) if is_sequence else 0
    # JAX would clamp an index that is out of range.
    if not (range(length)[accessor] if isinstance(accessor, slice) else -length <= accessor < length):
        raise ValueError(f"{path} is out of range, as the indexed value has {length} elements")
    return value[accessor]


def _list_fields(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return list(map(str, value))
    if dataclasses.is_dataclass(value):
        return [member.name for member in dataclasses.fields(value)]
    return list(getattr(value, "_fields", ()))


def make_summarizer(
    summaries: Any, env: BatchedEnv | HostEnv, params: EnvParams, actor: Actor, setting: str = "summaries"
) -> Summarizer | None:
    """Validates an argument of `parse_summaries` on one step of `env`. Returns None if it is None or empty.

    Raises:
        ValueError: If `summaries` is malformed, or does not fit the environment. The message names `setting`.
    """
    try:
        if summaries is None or not (parsed := parse_summaries(summaries)):
            return None
        summarizer = _bind_summaries(Summarizer(take_snapshot(parsed)), env, params, actor)
    except ValueError as error:
        raise ValueError(f"{setting}: {error}") from error
    if summarizer.size > MAX_SUMMARY_SIZE:
        raise ValueError(f"{setting} has {summarizer.size:,} elements, and the limit is {MAX_SUMMARY_SIZE:,}")
    return dataclasses.replace(summarizer, fits_single_kernel=_fits_single_kernel(summarizer))


def _bind_summaries(summarizer: Summarizer, env: Any, params: EnvParams, actor: Actor) -> Summarizer:
    if not env.is_traceable:
        step, reads_observation = _take_host_step(env, actor), True
        values = read_values(summarizer.summaries, step, np)
    else:
        step = _take_step.eval_shape(env, actor, params)
        jaxpr, values = jax.make_jaxpr(summarizer.read_values, return_shape=True)(step)
        _, is_used = partial_eval.dce_jaxpr(jaxpr.jaxpr, [True] * len(values))
        reads_observation = jax.tree.unflatten(jax.tree.structure(step), is_used).observation
    shapes = tuple((name, values[name].shape) for name in summarizer.summaries)
    return Summarizer(summarizer.snapshot, shapes, reads_observation, example_step=step)


def _fits_single_kernel(summarizer: Summarizer) -> bool:
    if summarizer.example_step.state is None or summarizer.size > MAX_KERNEL_SUMMARY_SIZE:
        return False
    equations = fingerprints.iterate_equations(
        jax.make_jaxpr(summarizer.read_values)(summarizer.example_step).jaxpr
    )
    return {equation.primitive.name for equation in equations} <= CPU_KERNEL_PRIMITIVES


@jax.jit(static_argnums=0)
def make_example_action(actor: Actor) -> Array:
    """Returns an action of `actor`, of which callers use the shape and the dtype."""
    arrays = actor.unpack_weights(jnp.zeros(actor.weight_count, jnp.float32))
    observation = jnp.zeros(actor.input_size, jnp.float32)
    return actor.act(arrays, actor.init_actor_state(jnp.uint32(0)), observation).action


@jax.jit(static_argnums=(0, 1))
def _take_step(env: BatchedEnv, actor: Actor, params: EnvParams) -> Step:
    state, action = (
        env.init_state(env.sample_episode(jax.random.key(0), params), params),
        make_example_action(actor),
    )
    state, reward, _, info = env.step(LaneOps(), state, action, params)
    return Step(get_inner_state(state), jnp.zeros(actor.input_size, jnp.float32), action, reward, info)


@functools.lru_cache(maxsize=8)
def _take_host_step(env: HostEnv, actor: Actor) -> Step:
    """The entries of a Gymnasium environment's info are only known from an actual step."""
    action_type = make_example_action.eval_shape(actor)
    action: Any = np.zeros(action_type.shape, action_type.dtype)
    with contextlib.closing(env.factory(False)) as instance:
        instance.reset(seed=0)
        observation, reward, *_, info = instance.step(env.codec.decode(action))
    return Step(None, env.codec.encode(observation), action, np.float32(np.sum(reward)), info)  # type: ignore[arg-type]
