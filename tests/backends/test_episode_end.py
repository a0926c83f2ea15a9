"""Checks the end of an episode in both implementations: `RolloutSpec.step_episode` and the host worker."""

import math
from typing import NamedTuple

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest

import popjax
from popjax.backends.compilation import jit
from popjax.backends.host import worker
from popjax.backends.host.worker_pool import WorkerPool
from popjax.backends.selection import plan_rollout
from popjax.envs.gymnasium.simulator import SimulatorParams
from popjax.policies import MLP
from popjax.policies.factory import make_env_actor
from popjax.rollout.spec import EpisodeSeeds, RolloutSpec
from popjax_envs.base import BatchedEnv, SpaceSpec, Transition

NEVER = 99


class Script(NamedTuple):
    """An episode that ignores its actions. Steps count from 1."""

    rewards: tuple[float, ...] = (1, 1, 1, 1, 1, 1)
    termination_step: int = NEVER
    truncation_step: int = NEVER
    nan_observation_step: int = NEVER
    max_steps_in_episode: int = 6


class Case(NamedTuple):
    script: Script
    expected_step_count: int
    expected_return: float
    stall_timeout_steps: int | None = None


CASES = {
    "step_limit": Case(Script(max_steps_in_episode=4), 4, 4),
    "termination": Case(Script(termination_step=3), 3, 3),
    "termination_on_first_step": Case(Script(termination_step=1), 1, 1),
    "truncation": Case(Script(truncation_step=2), 2, 2),
    "nan_reward": Case(Script((1, math.nan, 1, 1, 1, 1)), 2, math.nan),
    "infinite_reward": Case(Script((1, math.inf, 1, 1, 1, 1)), 6, math.inf),
    "opposite_infinite_rewards": Case(Script((math.inf, 1, -math.inf, 1, 1, 1)), 3, math.nan),
    "nan_actor_output": Case(Script(nan_observation_step=3), 3, math.nan),
    "nan_observation_after_end": Case(Script(termination_step=2, nan_observation_step=3), 2, 2),
    "no_stall_timeout": Case(Script((0, 0, 0, 0, 0, 0)), 6, 0),
    "stall_timeout_of_zero_is_disabled": Case(Script((0, 0, 0, 0, 0, 0)), 6, 0, stall_timeout_steps=0),
    "stall_from_start": Case(Script((0, 0, 0, 0, 0, 0)), 2, 0, stall_timeout_steps=2),
    "new_best_return_restarts_timeout": Case(Script((0, 1, 0, 1, 0, 0)), 6, 2, stall_timeout_steps=2),
    "equal_return_is_stalled": Case(Script((2, -1, 1, 5, 5, 5)), 3, 2, stall_timeout_steps=2),
    "rising_negative_return_is_stalled": Case(Script((-3, 1, 5, 5, 5, 5)), 2, -2, stall_timeout_steps=2),
}


class ScriptedState(NamedTuple):
    time: jnp.ndarray


class ScriptedBatchedEnv(BatchedEnv):
    """Follows the `Script` that is its params."""

    space_spec = SpaceSpec(input_size=1, output_size=2, action_kind="choice")

    def sample_episode(self, key, params):
        return jnp.uint32(0)

    def init_state(self, episode, params):
        return ScriptedState(jnp.int32(0))

    def is_terminated(self, state, params):
        return state.time == params.termination_step

    def is_truncated(self, state, params):
        return super().is_truncated(state, params) | (state.time == params.truncation_step)

    def observe(self, lane_ops, state, params):
        return jnp.where(state.time + 1 == params.nan_observation_step, jnp.nan, jnp.float32(0))[None]

    def step(self, lane_ops, state, action, params):
        next_state = ScriptedState(state.time + 1)
        return Transition(next_state, params.rewards[state.time], self.is_terminated(next_state, params), {})


class ScriptedGymnasiumEnv(gymnasium.Env):
    observation_space, action_space = (
        gymnasium.spaces.Box(-np.inf, np.inf, (1,)),
        gymnasium.spaces.Discrete(2),
    )

    def __init__(self, script):
        self.script = script

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.get_observation(), {}

    def get_observation(self):
        return np.float32([np.nan if self.time + 1 == self.script.nan_observation_step else 0])

    def step(self, action):
        reward = self.script.rewards[self.time]
        self.time += 1
        terminated, truncated = (
            self.time == self.script.termination_step,
            self.time == self.script.truncation_step,
        )
        return self.get_observation(), reward, terminated, truncated, {}


BATCHED_ENV = ScriptedBatchedEnv()
WEIGHTS = np.ones((1, 4), np.float32)
EPISODES = EpisodeSeeds(np.zeros(1, np.uint32), np.zeros(1, np.uint32))
call_jitted = jit(lambda rollout, params: rollout(params, WEIGHTS, EPISODES), static_argnums=0)


def make_rollout(env, params, case, backend):
    spec = RolloutSpec(env, make_env_actor(MLP(()), env), stall_timeout_steps=case.stall_timeout_steps)
    return plan_rollout(spec, params, 1, 1, "cpu", backend)


def assert_expected_scores(scores, case):
    np.testing.assert_array_equal(scores.steps, [[case.expected_step_count]])
    np.testing.assert_array_equal(scores.returns, [[case.expected_return]])


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_jax_episode_end(case):
    params = case.script._replace(rewards=np.float32(case.script.rewards))
    assert_expected_scores(call_jitted(make_rollout(BATCHED_ENV, params, case, "xla"), params), case)


@pytest.fixture(scope="module")
def simulator():
    return popjax.Simulator(ScriptedGymnasiumEnv(Script()))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_host_episode_end(case, simulator, monkeypatch):
    def run_in_this_process(pool, env, request, population):
        request = request._replace(make_env=lambda render: ScriptedGymnasiumEnv(case.script))
        # With more than one lane, the worker does not seed this process's global generators.
        return worker.run_jobs(request, population, iter([0]), 2, lambda job_index: None)

    monkeypatch.setattr(WorkerPool, "run_jobs", run_in_this_process)
    monkeypatch.setattr(worker, "_env_pools", {})
    params = SimulatorParams(case.script.max_steps_in_episode)
    assert_expected_scores(make_rollout(simulator, params, case, "host")(params, WEIGHTS, EPISODES), case)
