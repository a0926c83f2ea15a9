"""A whole generation on Gymnasium's simulators, against a plain loop over the same members and seeds."""

import functools
import tempfile
import timeit
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import gymnasium
import jax
import numpy as np
from gymnasium import wrappers
from jaxtyping import Array, Float32, UInt8
from numpy.lib.stride_tricks import sliding_window_view

import popjax
from bench.rows import Measurement, Row
from bench.timing import Options, Timing, TimingProxy, compare_rates, time_interleaved
from popjax.backends.host import worker, worker_pool
from popjax.backends.host.messages import EpisodeResult, RolloutRequest
from popjax.policies import MLP, Conv
from popjax.policies.networks import DQN_WINDOWS
from popjax.strategies import CMAES, DeepGA, Strategy
from popjax.types import NamedArrays, PolicyLike

TARGET, MAX_OVERHEAD_PERCENT = 1.7, 20
PUBLISHED_FRAME_COUNT = 500e6
FROSTBITE = "ALE/Frostbite-v5"

PolicyFunction = Callable[[NamedArrays, Any], Any]
"""Maps a member's weights and an observation to an action."""


class _Generation:
    """One generation of popjax (ask, rollout and tell) as a `TimedFunction`."""

    def __init__(
        self, env_id: str, max_steps: int, network: PolicyLike, strategy: Strategy, episode_count: int
    ) -> None:
        trainer = popjax.Trainer(popjax.Simulator(env_id), network, strategy, episodes=episode_count)
        self._trainer = trainer.with_params(trainer.params._replace(max_steps_in_episode=max_steps))
        self._state = trainer.init(jax.random.key(0))
        population, _, episodes = trainer._ask(self._state)
        weights = np.stack([strategy.member(population, i) for i in jax.numpy.arange(strategy.population)])
        self.members = [trainer.actor.unpack_weights(row) for row in weights]
        self.max_steps, self.seeds = max_steps, episodes.start.tolist()

    def __call__(self) -> float:
        _, self.metrics = jax.block_until_ready(self._trainer.step(self._state))
        return float(self.metrics.steps.sum())


class _PlainLoop:
    """Runs the episodes of `generation` in sequence, with the faster of a NumPy and a jitted policy."""

    def __init__(self, env: gymnasium.Env, generation: _Generation, *policies: PolicyFunction) -> None:
        numpy_policy, jax_policy = policies
        self._env, self._seeds, self._max_steps = env, generation.seeds, generation.max_steps
        variants: dict[str, tuple[PolicyFunction, Sequence[NamedArrays]]] = {
            "NumPy": (numpy_policy, generation.members),
            "jitted": (jax.jit(jax_policy), jax.device_put(generation.members)),
        }
        observation = env.reset(seed=0)[0]

        def time_variant(name: str) -> float:
            policy, members = variants[name]
            return min(timeit.repeat(lambda: int(policy(members[0], observation)), number=50, repeat=3))

        self.variant = min(variants, key=time_variant)
        self._policy, self._members = variants[self.variant]

    def __call__(self) -> float:
        self.returns, step_count = np.zeros((len(self._members), len(self._seeds))), 0
        for member_index, episode_index in np.ndindex(self.returns.shape):
            arrays, episode_return = self._members[member_index], 0.0
            observation = self._env.reset(seed=self._seeds[episode_index])[0]
            for _ in range(self._max_steps):
                action = int(self._policy(arrays, observation))
                observation, reward, terminated, truncated, _ = self._env.step(action)
                episode_return, step_count = episode_return + float(reward), step_count + 1
                if terminated or truncated:
                    break
            self.returns[member_index, episode_index] = episode_return
        return step_count


def _apply_dense(arrays: NamedArrays, name: str, x: Any) -> Any:
    return x @ arrays[f"{name}.kernel"] + arrays[f"{name}.bias"]


def _apply_mlp(xp: ModuleType, arrays: NamedArrays, observation: Float32[np.ndarray, "8"]) -> Any:
    return _apply_dense(arrays, "layer_1", xp.tanh(_apply_dense(arrays, "layer_0", observation))).argmax()


def _convolve_numpy(x: np.ndarray, kernel: np.ndarray, stride: int) -> np.ndarray:
    windows = sliding_window_view(x, kernel.shape[:3])[::stride, ::stride, 0]
    return np.tensordot(windows, kernel, 3)


def _convolve_jax(x: Array, kernel: Array, stride: int) -> Array:
    layout = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x[None], kernel, (stride,) * 2, "VALID", dimension_numbers=layout)[0]


def _apply_dqn(convolve: Callable, arrays: NamedArrays, frames: UInt8[np.ndarray, "4 84 84"]) -> Any:
    # `ravel` makes the array contiguous, which is faster in NumPy.
    x = frames.transpose(1, 2, 0).ravel().reshape(84, 84, 4) / np.float32(255)
    for index, (_, stride) in enumerate(DQN_WINDOWS):
        x = (convolve(x, arrays[f"conv_{index}.kernel"], stride) + arrays[f"conv_{index}.bias"]).clip(0)
    return _apply_dense(arrays, "layer_1", _apply_dense(arrays, "layer_0", x.ravel()).clip(0)).argmax()


def _compare(case: str, generation: _Generation, loop: _PlainLoop, round_count: int) -> tuple[Row, Timing]:
    baseline_name = f"plain loop, {loop.variant}"
    with worker_pool.keep_worker_pool():
        timings = time_interleaved({"popjax": generation, baseline_name: loop}, round_count)
    equal_fraction = np.isclose(generation.metrics.fitness, loop.returns.mean(axis=1), rtol=1e-4).mean()
    row = compare_rates(case, timings, baseline_name, TARGET)
    return replace(row, details=row.details | {"equal": equal_fraction}), timings["popjax"]


def measure_lunar_lander(options: Options) -> Iterator[Row]:
    """Times an MLP in Box2D."""
    member_count, episode_count = (4, 1) if options.tiny else (128, 4)
    generation = _Generation("LunarLander-v3", 1000, MLP(), CMAES(member_count, 0.5), episode_count)
    policies = (functools.partial(_apply_mlp, xp) for xp in (np, jax.numpy))
    loop = _PlainLoop(gymnasium.make("LunarLander-v3"), generation, *policies)
    case = f"LunarLander, {member_count} x {episode_count}"
    yield _compare(case, generation, loop, options.get_round_count(5))[0]


def measure_frostbite(options: Options) -> Iterator[Row]:
    """Times the DQN network on Atari, and the overhead outside the emulator and the network."""
    member_count, max_steps = (4, 10) if options.tiny else (48, 300)
    generation = _Generation(FROSTBITE, max_steps, Conv(), DeepGA(member_count, 0.02), episode_count=1)
    env: gymnasium.Env = wrappers.AtariPreprocessing(gymnasium.make(FROSTBITE, frameskip=1))
    policies = (functools.partial(_apply_dqn, convolve) for convolve in (_convolve_numpy, _convolve_jax))
    loop = _PlainLoop(wrappers.FrameStackObservation(env, 4), generation, *policies)
    case = f"Frostbite, DQN network, {member_count} x {max_steps}"
    core_count = popjax.runtime.get_core_count()
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory, "seconds")
        with mock.patch.object(worker_pool, "_run_worker", functools.partial(_run_timed_worker, log_path)):
            row, timing = _compare(case, generation, loop, options.get_round_count(3))
        # Each worker has appended a line per generation.
        worker_seconds = np.loadtxt(log_path).reshape(-1, core_count, 2).mean(axis=1)[-len(timing.seconds) :]
    yield row

    frame_count = float(generation.metrics.totals["frames"])
    rate = Measurement([frame_count / seconds / core_count for seconds in timing.seconds])
    details = {"core_hours_for_500_million_frames": PUBLISHED_FRAME_COUNT / rate.median / 3600}
    yield Row(f"{case}, each core", "frames/s", rate, details=details)
    emulator_percent, network_percent = 100 * worker_seconds.T / timing.seconds
    details = {"emulator_percent": emulator_percent.mean(), "network_percent": network_percent.mean()}
    overhead = Measurement((100 - emulator_percent - network_percent).tolist())
    case = f"{case}, outside the emulator and the network"
    yield Row(case, "%", overhead, bound=MAX_OVERHEAD_PERCENT, details=details)


# A worker reuses its environments across generations, so their proxies need totals that outlive a call.
_worker_seconds = {"emulator": 0.0, "network": 0.0}


def _run_timed_worker(
    log_path: Path, directory: Path, slot: int, request: RolloutRequest, *args: Any
) -> list[EpisodeResult]:
    """Runs a worker's episodes, and appends its seconds in the emulator and in the network to `log_path`."""

    def make_env(render: bool) -> gymnasium.Env:
        env: Any = request.make_env(render)
        env.unwrapped.ale = TimingProxy(env.unwrapped.ale, _worker_seconds, "emulator")
        return env

    programs = worker.compile_programs(request.programs)
    programs = programs._replace(act=TimingProxy(programs.act, _worker_seconds, "network"))
    _worker_seconds.update(emulator=0, network=0)
    with mock.patch.object(worker, "compile_programs", return_value=programs):
        results = worker_pool._run_worker(directory, slot, request._replace(make_env=make_env), *args)
    with log_path.open("a") as file:
        print(*_worker_seconds.values(), file=file)
    return results
