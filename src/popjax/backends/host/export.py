"""Exports an actor as two programs, so that a worker needs no Python code of the network or the strategy."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import export
from jaxtyping import Array, Float32, Int32, PyTree, UInt32

from popjax.backends.host.messages import ExportedPrograms
from popjax.policies.layers import matmul_affine
from popjax.rollout.population_reader import BuildMember
from popjax.rollout.spec import RolloutSpec

LANE_COUNT = 16
"""The instances that share a call of a small network, because a call costs half as much as a cheap step."""
MAX_MULTI_LANE_WEIGHT_COUNT = 2**12
"""A larger network gets a single lane."""
MIN_COLUMN_COUNT = 16
"""A single lane stores a narrower matrix transposed, which makes a linear policy on pixels 4x faster."""

Leaves = list[Array]


@functools.lru_cache(maxsize=16)
def export_programs(
    spec: RolloutSpec, build_member: BuildMember, treedef: Any, leaf_types: tuple[jax.ShapeDtypeStruct, ...]
) -> ExportedPrograms:
    """Returns the programs for a population with the structure `treedef` and the leaves `leaf_types`.

    The programs take flat lists of arrays with a leading lane axis. A lane holds its member's arrays, which
    are constant, and a state: the accumulators, their step count, and the actor's state.
    """
    actor = spec.actor
    is_small = actor.supports_lane_axis and actor.weight_count <= MAX_MULTI_LANE_WEIGHT_COUNT
    lane_count = LANE_COUNT if is_small else 1

    def init_lane(population: Leaves, member_index: Int32[Array, ""], seed: UInt32[Array, ""]) -> PyTree:
        arrays = actor.unpack_weights(build_member(treedef.unflatten(population), member_index))
        accumulators = spec.init_accumulators()
        return arrays, (accumulators, jnp.int32(0) if accumulators else None, actor.init_actor_state(seed))

    index_type = jax.ShapeDtypeStruct((), np.int32)
    job_types = list(leaf_types), index_type, jax.ShapeDtypeStruct((), np.uint32)
    array_types, state_types = jax.eval_shape(init_lane, *job_types)
    is_narrow = [x.ndim == 2 and x.shape[1] < MIN_COLUMN_COUNT for x in jax.tree.leaves(array_types)]

    def transpose_narrow(arrays: Leaves) -> Leaves:
        return [x.T if narrow and lane_count == 1 else x for x, narrow in zip(arrays, is_narrow, strict=True)]

    def load_lane(lanes: list[Leaves], lane_index: Int32[Array, ""], *job: Any) -> list[Leaves]:
        arrays, state = map(jax.tree.leaves, init_lane(*job))
        lane = [transpose_narrow(arrays), state]
        return jax.tree.map(lambda rows, row: rows.at[lane_index].set(row), lanes, lane)

    def act_in_lane(arrays: Leaves, state: Leaves, observation: Float32[Array, " inputs"]) -> PyTree:
        accumulators, step_count, actor_state = jax.tree.unflatten(jax.tree.structure(state_types), state)
        named_arrays = jax.tree.unflatten(jax.tree.structure(array_types), transpose_narrow(arrays))
        action, is_finite, actor_state = actor.act(named_arrays, actor_state, observation, matmul_affine)
        if accumulators:
            step_count += 1
            accumulators = spec.update_accumulators(accumulators, observation, step_count)
        # NaN encodes `is_finite`, because fetching another output costs more than a small network.
        action = jnp.where(is_finite, action.astype(jnp.float32), jnp.nan)
        return action, jax.tree.leaves((accumulators, step_count, actor_state))

    def act(*arguments: PyTree) -> PyTree:
        if lane_count > 1:
            return jax.vmap(act_in_lane)(*arguments)
        # Under `vmap`, a convolution would take the slow path that gives each lane its own kernel.
        return jax.tree.map(lambda x: x[None], act_in_lane(*jax.tree.map(lambda x: x[0], arguments)))

    row_types = [jax.eval_shape(transpose_narrow, jax.tree.leaves(array_types)), jax.tree.leaves(state_types)]
    lane_types = jax.tree.map(lambda x: jax.ShapeDtypeStruct((lane_count, *x.shape), x.dtype), row_types)
    return ExportedPrograms(
        load_lane=_serialize_function(load_lane, lane_types, index_type, *job_types),
        act=_serialize_function(act, *lane_types, jax.ShapeDtypeStruct((lane_count, actor.input_size), "f4")),
        accumulator_names=tuple(sorted(spec.accumulator_row_counts)),
    )


def _serialize_function(function: Callable[..., PyTree], *argument_types: PyTree) -> bytes:
    return bytes(export.export(jax.jit(function), platforms=["cpu"])(*argument_types).serialize())
