"""A harness for Mario tests: build a level, place the player and sprites, step, and inspect the result.

A step takes many seconds to compile, so all scenarios share one compiled step.
"""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

from popjax_envs.gymnax_wrapper import step_single_lane
from popjax_envs.lane_ops import LaneOps
from popjax_envs.mario import Kind, Level, Tile
from popjax_envs.mario.dynamics import BatchedMario
from popjax_envs.mario.player import FIRE, Buttons
from popjax_envs.mario.sprites import SpawnRequest
from popjax_envs.mario.state import MarioParams, pack_levels

ENV = BatchedMario()
FLOOR_Y = 207
"""The y of a body that stands on the ground, whose top is row 13."""

_SPRITE_FLAGS = "present", "winged", "squashed", "knocked_out", "expired", "carried", "on_ground"


def make_flat_level(*patches, spawns=(), exit_col=300):
    """Returns a level of flat ground, overlaid with `patches` of (tile, columns, rows)."""
    tiles = np.zeros((15, 320), int)
    tiles[13:] = Tile.GROUND
    for tile, columns, rows in patches:
        tiles[np.ix_(np.atleast_1d(rows), np.atleast_1d(columns))] = tile
    return Level(tiles, spawns, exit_col)


def make_pit(columns):
    return Tile.EMPTY, columns, [13, 14]


def make_wall(column):
    return Tile.STONE, column, range(13)


def make_action(buttons=""):
    """Returns the action for space-separated button names, such as "right jump"."""
    assert set(buttons.split()) <= set(Buttons._fields)
    return np.array([name in buttons.split() for name in Buttons._fields])


@jax.jit
def _apply_spawn_request(state, request):
    sprites, slot = state.sprites.spawn_one(LaneOps(), state.frame, jnp.bool_(True), request)
    kicked = jnp.where((request.kind == int(Kind.SHELL)) & (request.fields["heading"] != 0), slot, 0)
    return state.replace(sprites=sprites.replace(kicked=sprites.kicked | kicked).finish_frame()), slot


@jax.jit(static_argnums=0)
def _observe(sensors, state):
    return BatchedMario(sensors).observe(LaneOps(), state, None)


def _get_sprite(state, slot):
    fields = {name: values[..., slot] for name, values in state.sprites.table.items()}
    flags = {name: getattr(state.sprites, name) >> slot & 1 == 1 for name in _SPRITE_FLAGS}
    return SimpleNamespace(slot=slot, **fields, **flags)


class Trajectory:
    """Consecutive transitions, stacked along the first axis."""

    def __init__(self, initial_state, transitions):
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *transitions)
        self.states, self.rewards, self.terminated, self.info = stacked
        self.player = self.states.player
        self.dx = np.diff(self.player.x, prepend=initial_state.player.x)
        self.dy = np.diff(self.player.y, prepend=initial_state.player.y)

    def get_sprite(self, slot):
        return _get_sprite(self.states, slot)

    def count_sprites(self, kind):
        return np.bitwise_count(self.states.sprites.kinds[:, kind]).astype(int)


class MarioScenario:
    """An episode after its first frame. The player stands at `x`, or stays at its spawn if `x` is None."""

    def __init__(self, *patches, spawns=(), exit_col=300, mode=FIRE, x=32):
        level = make_flat_level(*patches, spawns=spawns, exit_col=exit_col)
        self.params = MarioParams(pack_levels([level]), np.int32(mode))
        self.state = jax.device_get(ENV.init_state(np.int32(0), self.params))
        self._spawn_count = 0
        self.step()
        if x is not None:
            self.place_on_ground(x)

    @property
    def player(self):
        return self.state.player

    def step(self, buttons="", frame_count=1):
        initial_state, transitions = self.state, []
        for _ in range(frame_count):
            action = jnp.asarray(make_action(buttons))
            transitions.append(jax.device_get(step_single_lane(ENV, self.state, action, self.params)))
            self.state = transitions[-1].state
        return Trajectory(initial_state, transitions)

    def set_player(self, **fields):
        fields = {name: np.asarray(value, getattr(self.player, name).dtype) for name, value in fields.items()}
        self.state = self.state.replace(player=self.player.replace(**fields))

    def place_on_ground(self, x, y=FLOOR_Y):
        self.set_player(x=x, y=y, xa=0, ya=1, jump_timer=0, on_ground=True, was_on_ground=True, may_jump=True)

    def place_in_air(self, x, y, xa=0, ya=0):
        self.set_player(x=x, y=y, xa=xa, ya=ya, on_ground=False, was_on_ground=False, may_jump=False)

    def drop_on(self, x, buttons=""):
        """Steps one frame in which the player falls to 9 pixels above the floor, onto any sprite at `x`."""
        self.place_in_air(x, FLOOR_Y - 14, ya=5)
        return self.step(buttons)

    def skip_to_frame(self, frame):
        """Makes `frame` the next frame to be simulated."""
        self.state = self.state.replace(time=np.int32(frame - 2))

    def spawn_sprite(self, kind, x, y=FLOOR_Y, heading=-1, winged=False):
        """Adds a sprite and returns its slot index. Within a frame, earlier sprites have higher priority."""
        fields = {"x": x, "y": y, "xa": 0, "ya": 0, "heading": heading, "rest_y": y}
        fields = {name: np.float32(value) for name, value in fields.items()}
        fields |= {"timer": np.int32(0), "origin": np.int32(255)}
        self._spawn_count += 1
        request = SpawnRequest(np.int32(kind), np.int32(self._spawn_count), fields, np.bool_(winged))
        self.state, slot = jax.device_get(_apply_spawn_request(self.state, request))
        return int(slot).bit_length() - 1

    def get_sprite(self, slot):
        return _get_sprite(self.state, slot)

    def find_sprites(self, kind):
        slots = int(self.state.sprites.kinds[kind])
        return [self.get_sprite(slot) for slot in range(32) if slots >> slot & 1]

    def observe(self, sensors="medium"):
        return np.asarray(_observe(sensors, self.state))

    def is_solid(self, column, row):
        word = int(self.state.terrain.collision[column])
        return bool((word & word >> 16) >> row + 1 & 1)
