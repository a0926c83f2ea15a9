"""Episodes recorded from the Java game, replayed frame by frame on every back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from popjax.backends.compilation import compile_as_single_kernel, jit
from popjax.backends.cpu_kernel.lane_ops import SkippingLaneOps
from popjax.backends.gpu_kernel.compiler import kernel
from popjax.backends.gpu_kernel.lane_ops import ScalarLaneOps
from popjax_envs.lane_ops import LaneOps
from popjax_envs.mario.bitmask import count_bits
from popjax_envs.mario.dynamics import BatchedMario
from popjax_envs.mario.level import Level, Outcome
from popjax_envs.mario.state import MarioParams, pack_levels
from tests.backends.kernels import make_kernel_runner

pytestmark = pytest.mark.optimized

ENV = BatchedMario("large")
LANE_OPS = {
    "cpu-kernel": lambda is_active: SkippingLaneOps(jnp.where(is_active, ~np.uint32(0), 0)),
    "gpu-kernel": lambda _: ScalarLaneOps(),
    "xla": lambda _: LaneOps(),
}
FLOAT_FIELDS = "x", "y", "xa", "ya"
EXACT_FIELDS = "on_ground", "may_jump", "mode", "facing", "jump_timer", "sliding", "ducking"
RENAMED_FIELDS = {"invulnerable_timer": "invulnerable", "frozen": "freeze"}
"""Further fields of `Player` that must match exactly, and their names in the traces."""


def replay_traces(traces, backend):
    """Returns the outputs after each recorded frame, in the order of `traces`."""
    spawns = np.split(traces["spawns"], traces["spawn_start"][1:-1])
    levels = pack_levels(list(map(Level, traces["tiles"], spawns, traces["exit_col"])))
    starts = traces["frame_start"]
    rows = starts[:-1] + np.arange(np.diff(starts).max())[:, None]
    is_recorded = rows < starts[1:]
    buttons = traces["buttons"][np.where(is_recorded, rows, 0)].transpose(0, 2, 1)

    def replay_frame(state, inputs):
        action, is_active = inputs
        lane_ops = LANE_OPS[backend](is_active)
        state = ENV.step(lane_ops, state, action, MarioParams(levels, 2)).state
        sprites = state.sprites
        outputs = {
            "inputs": ENV.observe(lane_ops, state, None) > 0,
            "sprites": count_bits(sprites.present),
            "overflows": sprites.overflow_count,
        }
        names = *FLOAT_FIELDS, *EXACT_FIELDS, *RENAMED_FIELDS, "outcome"
        return state, outputs | {name: getattr(state.player, name) for name in names}

    def init_state(level, mode):
        return ENV.init_state(level, MarioParams(levels, mode))

    states = jax.vmap(init_state, out_axes=-1)(jnp.arange(len(levels)), traces["start_mode"])

    def replay_episode(*arguments):
        return jax.lax.scan(replay_frame, *arguments)[1]

    if backend == "gpu-kernel":
        thread_inputs = jax.tree.map(lambda x: np.moveaxis(x, -1, 0), (states, (buttons, is_recorded)))
        thread_outputs = make_kernel_runner(replay_episode)(*thread_inputs)
        trajectory = jax.tree.map(lambda x: np.moveaxis(x, 0, -1), thread_outputs)
    else:
        replay = compile_as_single_kernel(replay_episode) if backend == "cpu-kernel" else replay_episode
        trajectory = jit(replay)(states, (buttons, is_recorded))
    return {
        name: np.moveaxis(np.asarray(values), -1, 0)[is_recorded.T] for name, values in trajectory.items()
    }


@pytest.mark.parametrize("backend", LANE_OPS)
def test_replay_matches_java_traces(java_traces, backend, monkeypatch):
    monkeypatch.setattr(kernel, "MAX_LOCAL_BYTES", 2**20)  # A thread stores its whole trajectory.
    actual, frame_count = replay_traces(java_traces, backend), len(java_traces["x"])

    for name in FLOAT_FIELDS:
        np.testing.assert_allclose(actual[name], java_traces[name], rtol=0, atol=1e-4, err_msg=name)
    for name in *EXACT_FIELDS, *RENAMED_FIELDS:
        np.testing.assert_array_equal(actual[name], java_traces[RENAMED_FIELDS.get(name, name)], err_msg=name)
    np.testing.assert_array_equal(np.minimum(actual["outcome"], Outcome.FELL), java_traces["status"])
    np.testing.assert_array_equal(actual["sprites"], np.diff(java_traces["sprite_start"]))
    grids = [java_traces[name].reshape(frame_count, -1) for name in ("obs_terrain", "obs_enemy")]
    flags = java_traces["on_ground"], java_traces["may_jump"], np.ones(frame_count, bool)
    np.testing.assert_array_equal(actual["inputs"], np.column_stack([*grids, *flags]))
    assert not actual["overflows"].any()
