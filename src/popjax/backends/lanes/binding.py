"""How the lanes of a batch access their members' weights."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32, PyTree

from popjax.backends.lanes.executor import LaneExecutor
from popjax.backends.loops import for_each_lane
from popjax.policies.actor import Actor, ActorOutput, ActorState, InterpretedActor
from popjax.policies.layers import matmul_affine
from popjax.rollout.spec import Act
from popjax.types import IntScalar, LaneMask, NamedArrays, Observations, Population, WeightMatrix
from popjax.utils.loops import get_row, set_row


class LaneBinding(NamedTuple):
    """Connects a group of members to the lanes."""

    load_lane_params: Callable[[IntScalar], PyTree]
    """Maps a member's index to what a lane holds of it: its weights, its index, its root, or nothing."""
    make_act: Callable[[PyTree, LaneMask], Act]
    """See `LaneProgram.make_act`."""
    member_count: int


def make_lane_binding(actor: Actor, executor: LaneExecutor, members: Population) -> LaneBinding:
    """Binds `members`, which is a result of `actor.stack_members`, in the way that suits `executor`."""
    if isinstance(actor, InterpretedActor):
        return _bind_roots(actor, executor, members)
    if executor.affine is None or not actor.supports_lane_axis:
        return _bind_member_indices(actor, members)
    return _bind_weights(actor, executor, members)


def _bind_roots(actor: InterpretedActor, executor: LaneExecutor, pool: Population) -> LaneBinding:
    """Gives each lane its member's root. No two lanes share instructions, so they decide in sequence."""

    def make_act(roots: Int32[Array, " lanes"], is_active: LaneMask) -> Act:
        def compute_choices(observations: Observations) -> tuple[Array, Array]:
            def update_lane(lane: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
                result = actor.compute_choice(pool, get_row(roots, lane), get_row(observations, lane, axis=1))
                return jax.tree.map(lambda values, value: set_row(values, value, lane), results, result)

            return for_each_lane(is_active, update_lane, (jnp.zeros_like(roots), jnp.ones_like(is_active)))

        def act(state: ActorState, observations: Observations) -> ActorOutput:
            return actor.decode_choice(*executor.compile_scalar_loops(compute_choices)(observations), state)

        return act

    member_roots = actor.get_roots(pool)
    return LaneBinding(functools.partial(get_row, member_roots), make_act, len(member_roots))


def _bind_member_indices(actor: Actor, weights: WeightMatrix) -> LaneBinding:
    """Gathers the weights for each chunk of steps, because a batched matrix product needs the lanes first."""
    act, load_arrays = functools.partial(actor.act, affine=matmul_affine), _make_loader(actor, weights)

    def make_act(member_indices: Int32[Array, "*lanes"], _: Array) -> Act:
        has_lane_axis = member_indices.ndim > 0  # If not, the executor maps over the lanes itself.
        if len(weights) == 1:
            shared_act = jax.vmap(act, (None, -1, -1), -1) if has_lane_axis else act
            return functools.partial(shared_act, actor.unpack_weights(weights[0]))
        if not has_lane_axis:
            return functools.partial(act, load_arrays(member_indices))
        return functools.partial(jax.vmap(act, (0, -1, -1), -1), jax.vmap(load_arrays)(member_indices))

    return LaneBinding(lambda member_index: member_index, make_act, len(weights))


def _bind_weights(actor: Actor, executor: LaneExecutor, weights: WeightMatrix) -> LaneBinding:
    """Gives each lane a copy of its member's weights, unless there is one member, which all lanes share."""

    def make_act(arrays: NamedArrays, _: Array) -> Act:
        return functools.partial(actor.act, arrays, affine=executor.affine)

    if len(weights) > 1:
        return LaneBinding(_make_loader(actor, weights), make_act, len(weights))
    shared_arrays = {name: array[..., None] for name, array in actor.unpack_weights(weights[0]).items()}
    return LaneBinding(lambda _: (), lambda _, is_active: make_act(shared_arrays, is_active), member_count=1)


def _make_loader(actor: Actor, weights: WeightMatrix) -> Callable[[IntScalar], NamedArrays]:
    return lambda member_index: actor.unpack_weights(get_row(weights, member_index))
