"""An environment library with an interface of its own, and its adapter."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from popjax.envs.base import EnvAdapter
from popjax.rollout.spec import ResolvedEnv
from popjax_envs.base import BatchedEnv, SpaceSpec, Transition


@dataclass(frozen=True)
class Corridor:
    """The library's environment: each step to the right earns `reward`."""

    reward: float = 1.0


class CorridorState(NamedTuple):
    time: jax.Array
    position: jax.Array


@dataclass(frozen=True)
class BatchedCorridor(BatchedEnv):
    corridor: Corridor
    space_spec = SpaceSpec(input_size=1, output_size=2, action_kind="choice")

    def sample_episode(self, key, params):
        return jax.random.uniform(key)

    def init_state(self, episode, params):
        return CorridorState(jnp.int32(0), episode)

    def is_terminated(self, state, params):
        return state.position < -100

    def observe(self, lane_ops, state, params):
        return state.position[None]

    def step(self, lane_ops, state, action, params):
        move = action.astype(jnp.float32)
        state = CorridorState(state.time + 1, state.position + move)
        return Transition(state, self.corridor.reward * move, self.is_terminated(state, params), {})


class CorridorAdapter(EnvAdapter):
    def accepts(self, env):
        return isinstance(env, Corridor)

    def list_ids(self):
        return ["Corridor"]

    def make(self, env_id, options):
        return Corridor(**options)

    def wrap(self, env, params, encoding):
        return ResolvedEnv(BatchedCorridor(env), params or {"max_steps_in_episode": 5})
