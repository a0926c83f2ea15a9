"""An Atari environment with the standard preprocessing (Mnih et al., 2015).

Its observations equal those of Gymnasium's `AtariPreprocessing` under `FrameStackObservation`, with the frame
axis last. It is faster: it reads only the screens that it uses, and caches the emulator's state for each seed
instead of reloading the ROM.
"""

import functools
from typing import Any, ClassVar

import ale_py
import cv2
import gymnasium
import numpy as np
from jaxtyping import UInt8

from popjax.envs.gymnasium.factories import MAX_ATARI_FRAME_COUNT
from popjax_envs.validation import validate_int

IMAGE_SHAPE = 84, 84
STACK_SHAPE = *IMAGE_SHAPE, 4
SEED_CACHE_SIZE = 256

Observation = UInt8[np.ndarray, "..."]


class Atari(gymnasium.Env):
    """An Atari game with unclipped rewards, whose episode spans all lives.

    Args:
        obs_type: "grayscale" for four stacked frames of 84 x 84, "rgb" for the raw screen, or "ram".
        frameskip: The number of frames for which each action is repeated.
        noop_max: An episode starts with 1 to `noop_max` no-op frames, or with none if this is 0.
        render_mode: "rgb_array" or None.
        **kwargs: Keywords of ale-py's environment, such as `repeat_action_probability`.

    Attributes:
        emulated_frames: The number of frames in the current episode, without the initial no-ops.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 15}  # type: ignore[misc]

    def __init__(
        self, obs_type: str, frameskip: int, noop_max: int = 30, render_mode: str | None = None, **kwargs: Any
    ) -> None:
        if kwargs.get("continuous"):
            raise ValueError("continuous Atari actions need an environment object, from gymnasium.make")
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self._env = ale_py.env.AtariEnv(obs_type=obs_type, frameskip=1, **kwargs)  # type: ignore[arg-type]
        self.ale, self.render_mode, self._obs_type = self._env.ale, render_mode, obs_type
        self._frameskip = validate_int("frameskip", frameskip, 1, 1000)
        self._noop_max = validate_int("noop_max", noop_max, 0, 10_000)
        self.metadata = self.metadata | {"render_fps": 60 / frameskip}  # type: ignore[misc]
        max_frame_count = kwargs.get("max_num_frames_per_episode") or MAX_ATARI_FRAME_COUNT
        self.max_episode_steps = max_frame_count // frameskip

        self.action_space, self.observation_space = self._env.action_space, self._env.observation_space
        if obs_type == "grayscale":
            self.observation_space = gymnasium.spaces.Box(0, 255, STACK_SHAPE, np.uint8)
        self._actions = self._env._action_set
        self._screens = np.zeros((2, *self.ale.getScreenDims()), np.uint8)
        # Each pixel has a byte for each frame, with the oldest in the least significant byte.
        self._frame_stack = np.zeros(IMAGE_SHAPE, "<u4")
        self._load_rom_cached = functools.lru_cache(SEED_CACHE_SIZE)(self._load_rom)
        self.emulated_frames = 0

    def _load_rom(self, seed: int) -> tuple[ale_py.ALEState, int]:
        """Returns the initial emulator state and the number of no-ops for `seed`."""
        self._env.reset(seed=seed)
        noop_count = int(self._env.np_random.integers(1, self._noop_max + 1)) if self._noop_max else 0
        return self.ale.cloneState(include_rng=True), noop_count

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        seed = int(self.np_random.integers(2**31)) if seed is None else seed
        # A saved state lacks the screen, so the cache needs a no-op to redraw it.
        state, noop_count = (self._load_rom_cached if self._noop_max else self._load_rom)(seed)
        if noop_count:
            self.ale.reset_game()  # A saved state also lacks the last action, which sticky actions repeat.
            self.ale.restoreState(state)
        for _ in range(noop_count):
            self.ale.act(ale_py.Action.NOOP)
        self.emulated_frames = 0
        self.ale.getScreenGrayscale(self._screens[0])
        self._screens[1] = 0
        self._frame_stack = self._downsample_screens().astype("<u4") * 0x01010101
        return self._get_observation(), {}

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        ale, reward, is_stacked = self.ale, 0, self._obs_type == "grayscale"
        for remaining_count in reversed(range(self._frameskip)):
            reward += ale.act(self._actions[action])
            self.emulated_frames += 1
            if ale.game_over():
                break
            if is_stacked and remaining_count < 2:
                ale.getScreenGrayscale(self._screens[remaining_count])
        if is_stacked:
            self._frame_stack = self._frame_stack >> 8 | self._downsample_screens().astype("<u4") << 24
        terminated = ale.game_over(with_truncation=False)
        return self._get_observation(), float(reward), terminated, ale.game_truncated(), {}

    def _downsample_screens(self) -> Observation:
        """Takes the maximum of the last two screens, because some sprites appear only in alternate frames."""
        return cv2.resize(np.maximum(*self._screens), IMAGE_SHAPE, interpolation=cv2.INTER_AREA)

    def _get_observation(self) -> Observation:
        if self._obs_type == "grayscale":
            return self._frame_stack.view(np.uint8).reshape(STACK_SHAPE)
        return self.ale.getScreenRGB() if self._obs_type == "rgb" else self.ale.getRAM()

    def render(self) -> Any:
        """Returns the screen at twice its width, because the console's pixels are twice as wide as high."""
        return self.ale.getScreenRGB().repeat(2, axis=1)
