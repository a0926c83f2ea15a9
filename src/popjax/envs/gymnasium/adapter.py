"""The adapter and the renderer of `gymnasium:ID`, and of any `gymnasium.Env`."""

import contextlib
import importlib
import io
import math
import zlib
from typing import Any

import gymnasium
import numpy as np
from PIL import Image

from popjax.backends.host.backend import record_episode
from popjax.backends.host.worker import read_reward
from popjax.envs.base import EnvAdapter, split_params
from popjax.envs.gymnasium import factories
from popjax.envs.gymnasium.simulator import Simulator
from popjax.envs.rendering import RenderedEpisode, Renderer, RenderRequest, get_image_stride
from popjax.envs.task import RunSettings, Task
from popjax.policies.networks import MIN_DQN_IMAGE_SIZE, is_channels_first
from popjax.rollout.spec import ResolvedEnv, RolloutSpec, Scores
from popjax.types import EnvLike, EnvParams, LibraryEnv
from popjax.utils import fingerprints, global_rng
from popjax_envs.codec import LATEST_ENCODING

DEFAULTS = {"episodes": 4, "generations": 100, "validation_episodes": 64}
"""Small budgets, because a step on the host costs about a thousand compiled steps."""
ATARI_BUDGETS = {"generations": 20, "validate_every": 4, "validation_episodes": 8, "test_episodes": 32}
ATARI_DEFAULTS = ATARI_BUDGETS | {"patience": 1000}
"""Without a stall timeout, many games wait forever for a button that a member never presses."""
MAX_TRIAL_STEP_COUNT, MAX_TRIAL_INPUT_COUNT = 1000, 2 * 10**6
MIN_IMAGE_INTERVAL_MS = 20
"""Browsers slow down a GIF whose images are closer than this."""


class GymnasiumAdapter(EnvAdapter):
    """Adapts Gymnasium environments, as `Simulator`s."""

    episode_count_multiple = 1
    can_crash = True

    def accepts(self, env: object) -> bool:
        return isinstance(env, gymnasium.Env | Simulator)

    def list_ids(self) -> list[str]:
        with contextlib.suppress(ImportError):
            importlib.import_module("ale_py")  # Registers the Atari games.
        return list(gymnasium.registry)

    def get_canonical_id(self, env_id: str) -> str:
        return factories.find_env_spec(env_id)[0]

    def make(self, env_id: str, options: dict[str, Any]) -> Simulator:
        return Simulator(env_id, options)

    def wrap(self, env: LibraryEnv, params: EnvParams, encoding: int) -> ResolvedEnv:
        if not isinstance(env, Simulator):
            raise TypeError("give a Gymnasium environment as popjax.Simulator(env)")
        return ResolvedEnv(env.with_encoding(encoding), env.default_params if params is None else params)

    def resolve(self, name: str, env: EnvLike, options: dict[str, Any] | None, encoding: int) -> ResolvedEnv:
        _check_no_options(env, options)
        env = Simulator(env) if isinstance(env, gymnasium.Env) else env
        return super().resolve(name, env, options, encoding)

    def infer_settings(self, name: str, env: EnvLike, options: dict[str, Any] | None) -> dict[str, Any]:
        simulator = self.resolve(name, env, options, LATEST_ENCODING).env
        shape = simulator.space_spec.shape
        sides = shape[1:] if is_channels_first(shape) else shape[-3:][:2]
        is_image = len(shape) in (2, 3, 4) and min(sides) >= MIN_DQN_IMAGE_SIZE
        defaults = super().infer_settings(name, simulator, None) | DEFAULTS
        defaults |= ATARI_DEFAULTS if simulator.is_atari else {}
        defaults["normalize"] = len(shape) < 3 and not is_image  # A stack of vectors is normalized too.
        return defaults | ({"policy": "conv"} if is_image else simulator.mujoco_settings)

    def make_task(self, settings: RunSettings, env: EnvLike, input_shape: tuple[int, ...] | None) -> Task:
        _check_no_options(env, settings.env_options)
        simulator, params = split_params(env)
        if not isinstance(simulator, Simulator):
            source = settings.env.removeprefix(self.entry.prefix) if env is None else simulator
            simulator = Simulator(source, settings.env_options, settings.hang_seconds)
        if (settings.max_steps or 0) > (limit := simulator.max_step_limit or math.inf):
            raise ValueError(f"max_steps = {settings.max_steps}: this object's own TimeLimit is {limit}")
        simulator = simulator.with_encoding(settings.encoding, input_shape)
        return Task(self, self.wrap(simulator, params, settings.encoding), settings)

    def compute_fingerprint(self, env: Any) -> fingerprints.ObjectFingerprint:
        simulator = Simulator(env) if isinstance(env, gymnasium.Env) else split_params(env)[0]
        input_size = max(simulator.space_spec.input_size, 1)
        step_count = min(MAX_TRIAL_STEP_COUNT, MAX_TRIAL_INPUT_COUNT // input_size)
        step_limit = simulator.default_params.max_steps_in_episode + fingerprints.TRIAL_STEP_COUNT
        sums, trial_checksum = np.zeros(2, np.float32), 0
        with global_rng.use_temporary_seed(0), contextlib.closing(simulator.make()) as instance:
            data_checksum = fingerprints.compute_data_checksum(instance)
            instance.reset(seed=0)
            instance.action_space.seed(0)
            for step in range(min(max(fingerprints.TRIAL_STEP_COUNT, step_count), step_limit)):
                observation, reward, terminated, truncated, _ = instance.step(instance.action_space.sample())
                inputs, reward = simulator.codec.encode(observation), read_reward(reward)
                trial_checksum = zlib.crc32(inputs.tobytes() + np.float64(reward).tobytes(), trial_checksum)
                if step < fingerprints.TRIAL_STEP_COUNT:
                    sums += abs(inputs).sum(), reward
                if terminated or truncated:
                    break
        return fingerprints.ObjectFingerprint(0, sums, (data_checksum, trial_checksum))

    def make_renderer(self, env: Any) -> Renderer:
        if not env.can_render:
            raise ValueError(f"env {env.name} has no drawing: it needs the render_mode 'rgb_array'")
        return GymnasiumRenderer()


def _check_no_options(env: EnvLike, options: dict[str, Any] | None) -> None:
    if options and env is not None:
        problem = f"env_options = {options!r:.60} cannot change a Gymnasium object"
        raise ValueError(f"{problem}; give them to its class")


class GymnasiumRenderer(Renderer):
    """Runs an episode twice in a worker process: first for its length, then for its images."""

    def render(self, request: RenderRequest) -> RenderedEpisode:
        env, params = request.episode.resolved_env
        step_ms = 1000 / (env.metadata.get("render_fps") or 30)
        arguments = RolloutSpec(env, request.actor), params, request.weights, request.episode.seeds
        stride = get_image_stride(record_episode(*arguments).step_count)
        stride = max(stride, math.ceil(MIN_IMAGE_INTERVAL_MS / step_ms))
        result = record_episode(*arguments, frame_interval=stride)
        returns = np.array([result.episode_return], np.float32)
        scores: Any = returns, np.array([result.step_count], np.int32), {}
        images = (Image.open(io.BytesIO(png)) for png in result.images)
        return RenderedEpisode(images, len(result.images), round(stride * step_ms), Scores(*scores))
