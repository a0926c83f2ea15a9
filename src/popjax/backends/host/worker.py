"""The rollout loop of a worker process, which steps one environment instance in each lane."""

import functools
import io
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import export
from jaxtyping import Float32, PyTree

from popjax.backends.host.messages import EpisodeResult, ExportedPrograms, Leaves, RolloutRequest
from popjax.types import LibraryEnv
from popjax.utils import global_rng
from popjax_envs.codec.specs import ArraySpec

MAX_REMAKE_SECONDS = 0.005
"""An instance that takes more CPU time to make is reused."""

Inputs = Float32[np.ndarray, " inputs"]
Heartbeat = Callable[[int], None]


class CompiledPrograms(NamedTuple):
    """The executables of `ExportedPrograms`, and the types of the arguments of `act`."""

    load_lane: Callable[..., PyTree]
    act: Callable[..., PyTree]
    argument_types: PyTree


@functools.lru_cache(maxsize=4)
def compile_programs(programs: ExportedPrograms) -> CompiledPrograms:
    """Deserializes and compiles `programs`."""
    load_lane, act = (export.deserialize(bytearray(data)) for data in (programs.load_lane, programs.act))
    load_lane_types, act_types = (
        jax.tree.unflatten(f.in_tree, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in f.in_avals])[0]
        for f in (load_lane, act)
    )
    load_lane_executable = jax.jit(load_lane.call, donate_argnums=0).lower(*load_lane_types).compile()
    return CompiledPrograms(load_lane_executable, jax.jit(act.call).lower(*act_types).compile(), act_types)


class EnvPool:
    """The idle instances of one environment.

    An instance that is cheap to make serves one episode, because some carry state through a reset: CarRacing
    keeps its Box2D world. An expensive one is reused, and is trusted to depend on its seed alone.

    Attributes:
        uses_global_rng: Whether an instance has drawn from Python's or NumPy's global generator.
    """

    def __init__(self, make_env: Callable[[], LibraryEnv], has_stateless_reset: bool) -> None:
        self._make_env, self._has_stateless_reset = make_env, has_stateless_reset
        self._idle_envs, self._make_seconds = list[Any](), list[float]()
        self.uses_global_rng = False

    def acquire(self) -> LibraryEnv:
        """Returns an idle instance, or else a new one."""
        if self._idle_envs:
            return self._idle_envs.pop()
        start_time = time.process_time()
        env = self._make_env()
        self._make_seconds = [*self._make_seconds[-2:], time.process_time() - start_time]
        return env

    def release(self, env: LibraryEnv) -> None:
        """Keeps `env` for reuse, or closes it."""
        # The first duration includes imports, so it is no evidence by itself.
        is_expensive = len(self._make_seconds) > 1 and min(self._make_seconds) > MAX_REMAKE_SECONDS
        if is_expensive or self._has_stateless_reset:
            self._idle_envs.append(env)
        else:
            env.close()


_env_pools: dict[tuple[str, bool], EnvPool] = {}


def read_reward(reward: object) -> float:
    """Returns `reward` as a float, and raises a ValueError unless it is one number."""
    array = np.asarray(reward)
    if array.size != 1 or array.dtype == object:
        raise ValueError(
            f"reward must be a scalar, and a step returns {reward!r:.60}; "
            "reduce it to one value, for example with gymnasium.wrappers.TransformReward"
        )
    return float(array.item())


class Episode:
    """An episode in progress. It resets `env`, and writes each encoded observation into `inputs`."""

    def __init__(self, request: RolloutRequest, job_index: int, env: LibraryEnv, inputs: Inputs) -> None:
        self.job_index, self.env, self._request, self._inputs = job_index, env, request, inputs
        self._return, self._step_count = 0.0, 0
        self._best_return, self._best_return_step = 0.0, 0
        self._stall_timeout_steps = request.stall_timeout_steps or math.inf
        self._images: list[bytes] = []
        self._encode, self._decode = request.codec.observation.encode, request.codec.action.decode
        # An observation of this shape needs no encoding.
        self._identity_shape = inputs.shape if request.codec.observation == ArraySpec(inputs.shape) else ()
        inputs[:] = self._encode(env.reset(seed=int(request.jobs[job_index, 1]))[0], np)
        self._accumulator = request.make_accumulator(inputs) if request.make_accumulator else None

    def step(self, output: float | list[float]) -> bool:
        """Applies the actor's `output`, and returns whether the episode continues.

        The end conditions are those of `RolloutSpec.step_episode`. Everything is inline, because with a cheap
        environment each function call is a measurable part of a step.
        """
        request, step_count = self._request, self._step_count
        if request.frame_interval and step_count % request.frame_interval == 0:
            self._render_image()
        self._step_count = step_count = step_count + 1
        action = (output,) if isinstance(output, float) else output
        if math.isnan(action[0]):
            self._return = math.nan
            return False
        observation, reward, terminated, truncated, info = self.env.step(self._decode(action, np))
        reward = float(reward) if isinstance(reward, float) else read_reward(reward)
        if self._accumulator:
            self._accumulator.add_step(self._encode(observation, np), action, reward, info)
        self._return = total = self._return + reward
        if total > self._best_return or (request.any_reward_is_progress and reward):
            self._best_return, self._best_return_step = total, step_count
        is_stalled = step_count - self._best_return_step >= self._stall_timeout_steps
        if terminated or truncated or is_stalled or step_count >= request.max_steps or math.isnan(total):
            return False
        if self._identity_shape and getattr(observation, "shape", None) == self._identity_shape:
            self._inputs[:] = observation
        else:
            self._inputs[:] = self._encode(observation, np)
        return True

    def finish(self, accumulators: dict[str, np.ndarray]) -> EpisodeResult:
        """Returns the result, once `step` has returned False."""
        if self._request.frame_interval:
            self._render_image()
        accumulators |= self._accumulator.get_arrays() if self._accumulator else {}
        counts = self._step_count, getattr(self.env, "emulated_frames", self._step_count)
        return EpisodeResult(self.job_index, self._return, *counts, accumulators, self._images)

    def _render_image(self) -> None:
        from PIL import Image

        Image.fromarray(self.env.render()).save(file := io.BytesIO(), "PNG", compress_level=1)
        self._images.append(file.getvalue())


def run_jobs(
    request: RolloutRequest, leaves: Leaves, jobs: Iterator[int], lane_count: int, send_heartbeat: Heartbeat
) -> list[EpisodeResult]:
    """Runs jobs until `jobs` is exhausted. A lane whose episode ends takes the next job.

    Args:
        request: The rollout.
        leaves: The leaves of the population.
        jobs: Yields row indices of `request.jobs`.
        lane_count: The maximum number of episodes to interleave.
        send_heartbeat: Called with the job's index before each call to an instance.

    Returns:
        The results, in the order in which the episodes ended.
    """
    programs, should_render = compile_programs(request.programs), bool(request.frame_interval)
    new_pool = EnvPool(functools.partial(request.make_env, should_render), request.has_stateless_reset)
    env_pool = _env_pools.setdefault((request.cache_key, should_render), new_pool)
    device_population = jax.device_put(leaves, may_alias=True)
    *lane_types, observation_type = programs.argument_types

    def run_lanes(jobs: Iterator[int], lane_count: int) -> Iterator[EpisodeResult]:
        arrays, states = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype)), lane_types)
        observations = np.zeros(observation_type.shape, np.float32)
        active_episodes: dict[int, Episode] = {}
        seed_global_rng = global_rng.seed_generators if lane_count == 1 else lambda _: None

        def start_next_job(lane_index: int) -> None:
            nonlocal arrays, states
            if (job_index := next(jobs, None)) is not None:
                send_heartbeat(job_index)
                member_index, env_seed, action_seed = request.jobs[job_index]
                job = device_population, np.int32(member_index), np.uint32(action_seed)
                arrays, states = programs.load_lane([arrays, states], np.int32(lane_index), *job)
                seed_global_rng(0)  # Every instance is constructed from the same generator state.
                env = env_pool.acquire()
                seed_global_rng(int(env_seed))
                active_episodes[lane_index] = Episode(request, job_index, env, observations[lane_index])

        for lane_index in range(lane_count):
            start_next_job(lane_index)
        while active_episodes:
            actions, states = programs.act(arrays, states, observations)
            outputs = np.asarray(actions).tolist()
            for lane_index, episode in list(active_episodes.items()):
                send_heartbeat(episode.job_index)
                if not episode.step(outputs[lane_index]):
                    accumulators = zip(request.programs.accumulator_names, states, strict=False)
                    yield episode.finish({name: np.array(rows)[lane_index] for name, rows in accumulators})
                    env_pool.release(active_episodes.pop(lane_index).env)
                    start_next_job(lane_index)

    if (lane_count := min(lane_count, observation_type.shape[0])) > 1 and not env_pool.uses_global_rng:
        rng_state = global_rng.get_generator_state()
        results = list(run_lanes(jobs, lane_count))
        if global_rng.get_generator_state() == rng_state:
            return results
        # Episodes that share a global generator depend on each other, so they are repeated one at a time.
        env_pool.uses_global_rng, jobs = True, (result.job_index for result in results)
    return list(run_lanes(jobs, 1))
