"""Runs the same LunarLander episodes in JAX and in Box2D, by injecting popjax's random values into Box2D."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np
from jaxtyping import Float, Float32, Int, UInt32

from bench.processes import UnavailableError
from popjax_envs.lane_ops import LaneOps
from popjax_envs.lunar_lander.dynamics import BatchedLunarLander, LunarLanderParams, to_uniform_samples
from popjax_envs.lunar_lander.engines import sample_thrust_noise

ENV, PARAMS = BatchedLunarLander(), LunarLanderParams()
MAX_STEPS = PARAMS.max_steps_in_episode
BOX2D_ENV_ID = "LunarLander-v3"

Episodes = UInt32[np.ndarray, "episodes 15"]
"""The random bits of each episode: the terrain, the initial impulse, and the engine dispersion's seed."""
PolicyFunction = Callable[[int, int, Float32[np.ndarray, "8"]], int]
"""Maps an episode index, a step index and an observation to an action."""

init_states = jax.jit(jax.vmap(ENV.init_state, (0, None)))
observe_states = jax.jit(jax.vmap(lambda state: ENV.observe(LaneOps(), state, PARAMS)))
step_states = jax.jit(jax.vmap(lambda *args: ENV.step(LaneOps(), *args), (0, 0, None)))
_sample_dispersion = jax.jit(
    lambda seed: sample_thrust_noise(seed, jax.numpy.arange(MAX_STEPS, dtype=np.int32))
)


class Trajectory(NamedTuple):
    """One episode."""

    observations: Float32[np.ndarray, "steps+1 8"]
    actions: Int[np.ndarray, " steps"]
    rewards: Float[np.ndarray, " steps"]
    terminated: bool

    @property
    def terminal_reward(self) -> float:
        """100 for a landing, -100 for a crash or for leaving the screen, and 0 at the time limit."""
        return float(self.rewards[-1]) if self.terminated else 0.0


def sample_episodes(episode_count: int) -> Episodes:
    """Returns the same episodes on every call."""
    return np.random.default_rng(0).integers(2**32, size=(episode_count, 15), dtype=np.uint32)


def make_box2d(**env_options: Any) -> Any:
    """Returns Gymnasium's LunarLander without wrappers, and therefore without a time limit."""
    try:
        return gymnasium.make(BOX2D_ENV_ID, **env_options).unwrapped
    except gymnasium.error.DependencyNotInstalled:
        raise UnavailableError("this benchmark requires Box2D, from popjax's `gym` extra") from None


def make_heuristic_policy() -> PolicyFunction:
    """Returns the heuristic controller that Gymnasium ships."""
    env = make_box2d()
    from gymnasium.envs.box2d.lunar_lander import heuristic

    return lambda episode_index, step_index, observation: heuristic(env, observation)


def make_random_policy(episode_count: int) -> PolicyFunction:
    """Returns a policy with a fixed random action for each episode and step."""
    actions = np.random.default_rng(1).integers(4, size=(episode_count, MAX_STEPS))
    return lambda episode_index, step_index, observation: actions[episode_index, step_index]


class ScriptedRng:
    """Replaces Gymnasium's random generator with the values that popjax derives from `episode`."""

    def __init__(self, episode: UInt32[jax.Array, "15"]) -> None:
        dispersion = _sample_dispersion(episode[-1])
        engine_values = (np.array([dispersion.y, dispersion.x], float).T.ravel() + 1) / 2
        reset_values = 0.5, 0.5  # Gymnasium's reset takes an idle step, which samples but ignores these.
        self._values = itertools.chain(to_uniform_samples(episode[:-1]).tolist(), reset_values, engine_values)

    def uniform(self, low: float, high: float, size: tuple[int] | None = None) -> Any:
        """Returns the next values, scaled to the interval from `low` to `high`."""
        value = next(self._values) if size is None else np.fromiter(self._values, float, *size)
        return low + (high - low) * value


def run_in_box2d(
    policy: PolicyFunction, episodes: Episodes, max_steps: int = MAX_STEPS, **env_options: Any
) -> list[Trajectory]:
    """Runs `episodes` in Gymnasium's implementation."""
    env = make_box2d(**env_options)

    def run_episode(episode_index: int) -> Trajectory:
        env.np_random = ScriptedRng(episodes[episode_index])
        observations, rewards, terminated = [env.reset()[0]], [], False
        actions: list[int] = []
        while not terminated and len(actions) < max_steps:
            actions.append(policy(episode_index, len(actions), observations[-1]))
            observation, reward, terminated, *_ = env.step(actions[-1])
            observations.append(observation)
            rewards.append(reward)
        return Trajectory(np.array(observations), np.array(actions), np.array(rewards), terminated)

    return [run_episode(index) for index in range(len(episodes))]


def run_in_jax(
    policy: PolicyFunction, episodes: Episodes, max_steps: int = MAX_STEPS, params: LunarLanderParams = PARAMS
) -> list[Trajectory]:
    """Runs `episodes` in popjax's implementation."""
    state = init_states(episodes, params)
    lengths, is_active = np.zeros(len(episodes), int), np.ones(len(episodes), bool)
    observations, rewards = [np.asarray(observe_states(state))], []
    actions: list[np.ndarray] = []
    while is_active.any() and len(actions) < max_steps:
        action = np.zeros(len(episodes), np.int32)
        for index in np.flatnonzero(is_active).tolist():
            action[index] = policy(index, len(actions), observations[-1][index])
        state, reward, terminated, _ = step_states(state, action, params)
        observations.append(np.asarray(observe_states(state)))
        actions.append(action)
        rewards.append(np.asarray(reward))
        lengths += is_active
        is_active &= ~np.asarray(terminated)
    padded = zip(*(np.stack(history, axis=1) for history in (observations, actions, rewards)), strict=True)
    return [
        Trajectory(observation[: length + 1], action[:length], reward[:length], terminated=not active)
        for (observation, action, reward), length, active in zip(padded, lengths, is_active, strict=True)
    ]


def compute_mean_return(trajectories: list[Trajectory]) -> float:
    """Returns the mean over `trajectories` of the sum of rewards."""
    return float(np.mean([trajectory.rewards.sum() for trajectory in trajectories]))
