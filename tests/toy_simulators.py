"""Small Gymnasium environments. Importing this module registers them, as a user's own package would."""

import ctypes
import random
import threading
import time
import types
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class EchoEnv(gymnasium.Env):
    """The reward is 1 for the action (observed color, 5). The spaces are nested, and have offsets."""

    observation_space = spaces.Dict(
        color=spaces.Discrete(3, start=1),
        distractors=spaces.Tuple((spaces.MultiBinary(2), spaces.Box(-1, 1, (2,), np.float64))),
    )
    action_space = spaces.MultiDiscrete([3, 2], start=[1, 4])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.sample_observation(), {}

    def sample_observation(self):
        self.color = int(self.np_random.integers(1, 4))
        return {"distractors": (np.int8([0, 1]), self.np_random.uniform(-1, 1, 2)), "color": self.color}

    def step(self, action):
        assert action in self.action_space
        reward = float(action[0] == self.color and action[1] == 5)
        return self.sample_observation(), reward, False, False, {}


class FaultyEnv(EchoEnv):
    """While `fault_path` exists, `step` fails in the way that its text names: raise, crash or hang."""

    def __init__(self, fault_path):
        self.fault_path = Path(fault_path)

    def step(self, action):
        fault = self.fault_path.read_text() if self.fault_path.exists() else None
        if fault == "raise":
            raise RuntimeError("injected fault")
        if fault == "crash":
            ctypes.string_at(0)
        if fault == "hang":
            time.sleep(600)
        return super().step(action)


class GlobalRngEnv(EchoEnv):
    """Draws from the global generators, and returns a tuple in place of an array."""

    observation_space = spaces.MultiDiscrete([3, 2])

    def sample_observation(self):
        self.color = np.random.randint(1, 4)  # noqa: NPY002
        return self.color - 1, random.randrange(2)


REWARD_SCALE = 1


class ConfigurableRewardEnv(gymnasium.Env, gymnasium.utils.EzPickle):
    """Has one step, whose reward multiplies a global, a class attribute and two nested attributes."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)
    class_factor = 1

    def __init__(self):
        gymnasium.utils.EzPickle.__init__(self)
        self.config = {"factors": np.ones(1), "env": self}
        self.agents = [types.SimpleNamespace(lock=threading.Lock(), factor=1)]
        self.native_handle = ctypes.pointer(ctypes.c_int())  # Cannot be pickled.

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        assert self.config["env"] is self
        assert self.native_handle
        factor = REWARD_SCALE * self.class_factor * self.agents[0].factor
        return 0, factor * self.config["factors"], True, False, {}


gymnasium.register("Echo-v0", EchoEnv, max_episode_steps=12)
gymnasium.register("Faulty-v0", FaultyEnv, max_episode_steps=12)
