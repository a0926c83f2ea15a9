"""The user-defined objects that stored runs were trained with. Changing one invalidates those runs."""

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct
from gymnax.environments import environment, spaces

from popjax.strategies import Strategy


@struct.dataclass
class SwitchState(environment.EnvState):
    switches: jax.Array


class BooleanSwitches(environment.Environment):
    """Observes four random booleans. The reward grows with the index of the selected one, if it is set."""

    @property
    def default_params(self):
        return environment.EnvParams(max_steps_in_episode=6)

    def reset_env(self, key, params):
        state = SwitchState(time=0, switches=jax.random.bernoulli(key, 0.7, (4,)))
        return self.get_obs(state), state

    def step_env(self, key, state, action, params):
        next_state = self.reset_env(key, params)[1].replace(time=state.time + 1)
        return self.get_obs(next_state), next_state, self.compute_reward(state, action), False, {}

    def get_obs(self, state, params=None, key=None):
        return state.switches

    def compute_reward(self, state, action):
        return state.switches[action] * (1.0 + action)

    def action_space(self, params):
        return spaces.Discrete(4)

    def observation_space(self, params):
        return spaces.Box(0, 1, (4,), jnp.bool_)


class DictSwitches(BooleanSwitches):
    """Has a `Dict` observation with a `Discrete` entry, and one boolean action for each switch."""

    def get_obs(self, state, params=None, key=None):
        return {"switches": state.switches, "count": state.switches.sum()}

    def compute_reward(self, state, action):
        return jnp.sum(state.switches == action, dtype=jnp.float32)

    def action_space(self, params):
        return spaces.Box(0, 1, (4,), jnp.bool_)

    def observation_space(self, params):
        return spaces.Dict({"switches": super().observation_space(params), "count": spaces.Discrete(5)})


class RandomObservations(gymnasium.Env):
    """Samples its observation space. The reward is a fixed function of the observation and the action."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_observation(), {}

    def sample_observation(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        observation = self.observation_space.sample()
        self.target = float(gymnasium.spaces.flatten(self.observation_space, observation)[1])
        return observation

    def step(self, action):
        assert action in self.action_space
        values = np.ravel(action)
        reward = float(np.cos(values @ np.arange(1, len(values) + 1) + self.target))
        self.step_count += 1
        return self.sample_observation(), reward, self.step_count == 5, False, {}


class BoardNetwork(nn.Module):
    @nn.compact
    def __call__(self, board):
        return nn.Dense(3)(nn.Conv(1, (2, 2))(board - 0.5).ravel())


class LearnedCarryNetwork(nnx.Module):
    def __init__(self):
        self.initial_carry = nnx.Param(jnp.full(1, 0.25))
        self.kernel = nnx.Param(jnp.full(3, 0.1))

    def initialize_carry(self, input_shape, rngs=None):
        return self.initial_carry[...]

    def __call__(self, carry, observation):
        carry = 0.9 * carry + 0.1 * jnp.tanh(observation @ self.kernel[...])
        return carry, carry


class BestMemberStrategy(Strategy):
    def init(self, key, mean):
        return {"mean": mean}

    def ask(self, key, state):
        noise = jax.random.normal(key, (self.population, len(state["mean"])))
        return state["mean"] + self.sigma * noise, state

    def tell(self, key, members, fitness, state):
        return {"mean": members[jnp.nanargmax(fitness)]}

    def centre(self, state):
        return state["mean"]
