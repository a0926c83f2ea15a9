"""Maps a network's outputs to an action. The trailing axes of the outputs are lanes."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from popjax.policies.layers import tanh
from popjax_envs.codec.specs import UNBOUNDED
from popjax_envs.hashing import mix_bits

Outputs = Float32[Array, "outputs *lanes"]
Choices = Int32[Array, "*lanes"]
LaneFlags = Bool[Array, "*lanes"]
LaneUInt = UInt32[Array, "*lanes"]
ActionKind = str | tuple[tuple[str, int], ...]
"""Either "choice", "buttons" or "continuous", or a composite action's heads as (kind, output size)."""
Bounds = tuple[tuple[float, ...], ...]
"""The lower bounds and the upper bounds of the continuous outputs, or empty if there are none."""

MAX_UNROLLED_OUTPUTS = 32
"""Up to this size, a chain of elementwise operations beats a reduction, as it vectorizes over the lanes."""
MIN_LEGAL_OUTPUT, ILLEGAL_OUTPUT = -1e30, -1e35
"""Masked outputs are finite, so that their softmax and its gradient are finite without a legal action too."""


class HeadSlices(NamedTuple):
    """The position of one head in the network's outputs, the action's values and the continuous outputs."""

    kind: str
    outputs: slice
    values: slice
    continuous: slice


def get_heads(action_kind: ActionKind, output_size: int) -> tuple[tuple[str, int], ...]:
    """Returns the kind and the output size of each head. An action that is not composite has one head."""
    return ((action_kind, output_size),) if isinstance(action_kind, str) else action_kind


def iterate_heads(action_kind: ActionKind, output_size: int) -> Iterator[HeadSlices]:
    """Yields the slices of each head, in order."""
    outputs = values = continuous = slice(0, 0)
    for kind, size in get_heads(action_kind, output_size):
        outputs = slice(outputs.stop, outputs.stop + size)
        values = slice(values.stop, values.stop + (1 if kind == "choice" else size))
        continuous = slice(continuous.stop, continuous.stop + (size if kind == "continuous" else 0))
        yield HeadSlices(kind, outputs, values, continuous)


def count_continuous_outputs(action_kind: ActionKind, output_size: int) -> int:
    """Returns the total size of the continuous heads."""
    return sum(size for kind, size in get_heads(action_kind, output_size) if kind == "continuous")


def select_action(action_kind: ActionKind, bounds: Bounds, outputs: Outputs) -> Array:
    """Returns the action for `outputs`. A composite action is a float32 vector of its heads' values."""
    if action_kind == "continuous":
        return _map_to_bounds(bounds, outputs)
    if isinstance(action_kind, str):
        return _argmax(outputs) if action_kind == "choice" else outputs > 0
    values = [
        select_action(head.kind, tuple(bound[head.continuous] for bound in bounds), outputs[head.outputs])
        for head in iterate_heads(action_kind, len(outputs))
    ]
    return jnp.concatenate([value.astype(jnp.float32).reshape(-1, *outputs.shape[1:]) for value in values])


def are_all_finite(outputs: Outputs) -> LaneFlags:
    """Returns whether every output of a lane is finite."""
    if len(outputs) > MAX_UNROLLED_OUTPUTS:
        return jnp.isfinite(outputs).all(axis=0)
    return functools.reduce(jnp.logical_and, (jnp.abs(output) < jnp.inf for output in outputs))


def mask_outputs(outputs: Outputs, mask: Outputs) -> Outputs:
    """Ranks the outputs whose `mask` is not positive below all others, even those that are -inf.

    A head without a legal choice selects index 0. NaN and +inf remain only in legal outputs.
    """
    return jnp.where(mask > 0, jnp.maximum(outputs, MIN_LEGAL_OUTPUT), ILLEGAL_OUTPUT)


def can_select_action(action_kind: ActionKind, outputs: Outputs) -> LaneFlags:
    """Like `are_all_finite`, but allows the -inf with which a module masks some values of a choice."""
    heads = list(iterate_heads(action_kind, len(outputs)))
    if all(head.kind != "choice" for head in heads):
        return are_all_finite(outputs)
    checks = [(_has_finite_maximum if h.kind == "choice" else are_all_finite, h.outputs) for h in heads]
    return functools.reduce(jnp.logical_and, (check(outputs[rows]) for check, rows in checks))


def _has_finite_maximum(outputs: Outputs) -> LaneFlags:
    if len(outputs) > MAX_UNROLLED_OUTPUTS:
        return (outputs < jnp.inf).all(axis=0) & (outputs > -jnp.inf).any(axis=0)
    is_bounded_above = functools.reduce(jnp.logical_and, (output < jnp.inf for output in outputs))
    return is_bounded_above & functools.reduce(jnp.logical_or, (output > -jnp.inf for output in outputs))


def _argmax(outputs: Outputs) -> Choices:
    if len(outputs) > MAX_UNROLLED_OUTPUTS:
        return outputs.argmax(axis=0).astype(jnp.int32)
    best_index, maximum = jnp.zeros(outputs.shape[1:], jnp.int32), outputs[0]
    for index in range(1, len(outputs)):
        is_larger = outputs[index] > maximum
        best_index = jnp.where(is_larger, index, best_index)
        maximum = jnp.where(is_larger, outputs[index], maximum)
    return best_index


def expand_lane_axes(values: np.ndarray, outputs: Outputs) -> np.ndarray:
    """Reshapes one value for each output so that it broadcasts against `outputs`."""
    return np.expand_dims(values, tuple(range(1, outputs.ndim)))


def _map_to_bounds(bounds: Bounds, outputs: Outputs) -> Outputs:
    """Applies tanh between two bounds, softplus beyond a single bound, and the identity without bounds."""
    low, high = (expand_lane_axes(np.array(bound, np.float32), outputs) for bound in bounds)
    has_low, has_high = low > -UNBOUNDED, high < UNBOUNDED
    center, half_range = high / 2 + low / 2, high / 2 - low / 2
    values = jnp.clip(center + half_range * tanh(outputs), low, high)
    if (has_low & has_high).all():
        return values
    if (has_low != has_high).any():
        excess = jnp.log1p(jnp.exp(-jnp.abs(outputs)))  # The difference between softplus and ReLU.
        above_low = low + jnp.maximum(outputs, 0) + excess
        below_high = high + jnp.minimum(outputs, 0) - excess
        values = jnp.where(has_low & has_high, values, jnp.where(has_low, above_low, below_high))
    return jnp.where(has_low | has_high, values, outputs)


def add_sampling_noise(action_kind: ActionKind, outputs: Outputs, seed: LaneUInt, step: LaneUInt) -> Outputs:
    """Adds noise that makes `select_action` sample, and that depends only on `seed` and `step`.

    Gumbel noise samples a choice from the softmax, and logistic noise samples a button from the sigmoid.
    Continuous outputs are unchanged.
    """
    indices = expand_lane_axes(np.arange(len(outputs), dtype=np.uint32), outputs)
    bits = mix_bits(mix_bits(seed ^ mix_bits(step)) + indices)
    uniform = ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23

    def add_noise(head: HeadSlices) -> Outputs:
        logits, samples = outputs[head.outputs], uniform[head.outputs]
        if head.kind == "continuous":
            return logits
        return logits - jnp.log(-jnp.log(samples) if head.kind == "choice" else 1 / samples - 1)

    return jnp.concatenate([add_noise(head) for head in iterate_heads(action_kind, len(outputs))])
