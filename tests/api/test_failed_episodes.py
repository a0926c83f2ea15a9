"""An episode that fails for every policy is excluded and counted. A policy that causes one ranks last."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces

import popjax
from popjax.rollout.failures import compute_fitness, find_environment_failures
from popjax.rollout.spec import Scores
from popjax.training.context import RunContext
from popjax.training.validation import Validator

NAN, INF = np.nan, np.inf
SETTINGS = {"policy": "linear", "normalize": False, "population": 16, "episodes": 1}


@struct.dataclass
class FailingEnvState(environment.EnvState):
    sample: jax.Array


class RandomlyFailingEnv(environment.Environment):
    """The best action is -0.5. The reward is NaN if `sample` < 0.2, or `sample` > 0.8 and action > 1.9."""

    @property
    def default_params(self):
        return environment.EnvParams(max_steps_in_episode=1)

    def reset_env(self, key, params):
        return jnp.ones(1), FailingEnvState(0, jax.random.uniform(key))

    def step_env(self, key, state, action, params):
        has_failed = (state.sample < 0.2) | (state.sample > 0.8) & (action[0] > 1.9)
        reward = jnp.where(has_failed, jnp.nan, -((action[0] + 0.5) ** 2))
        final_observation = jnp.where(state.sample < 0.3, jnp.nan, jnp.ones(1))
        return final_observation, state.replace(time=state.time + 1), reward, False, {}

    def action_space(self, params):
        return spaces.Box(-2.0, 2.0, (1,))

    def observation_space(self, params):
        return spaces.Box(0.0, 1.0, (1,))


ENV = RandomlyFailingEnv()


@pytest.mark.parametrize(
    ("returns", "shared_episodes", "expected_fitness", "expected_count"),
    [
        ([[1, NAN, 3], [2, INF, 6]], True, [2, 4], 1),
        ([[1, NAN, 3], [2, NAN, -INF]], True, [2, NAN], 1),
        ([[1, NAN, 3], [2, 4, 6]], True, [NAN, 4], 0),
        ([[NAN, NAN, NAN], [NAN, NAN, NAN]], True, [NAN, NAN], 3),
        ([[1, NAN, 3], [2, NAN, 6]], False, [NAN, NAN], 0),
    ],
)
def test_fitness_excludes_shared_episodes_that_all_members_fail(
    returns, shared_episodes, expected_fitness, expected_count
):
    fitness, excluded_count = compute_fitness(jnp.float32(returns), shared_episodes)
    np.testing.assert_allclose(fitness, expected_fitness, rtol=1e-6)
    assert excluded_count == expected_count


def test_failure_is_attributed_to_policy_only_if_another_passes_that_step():
    scores = Scores(np.array([1, NAN, NAN, NAN]), np.array([9, 5, 5, 5]), {})
    other_scores = Scores(np.array([NAN, NAN, 1, 1]), np.array([2, 5, 4, 5]), {})
    assert find_environment_failures(scores, lambda: [other_scores]).tolist() == [False, True, True, False]


def test_run_reaches_target_despite_failed_episodes(tmp_path, caplog):
    run = popjax.train(ENV, generations=200, target=-1e-4, out=tmp_path, progress=False, **SETTINGS)
    assert run.stopped_by == "target"
    assert np.isfinite(run.history.validation.dropna()).all()
    assert run.history.failed_episodes.sum() == (run.history.failed == 16).sum() > 0
    assert "of 256 validation episodes are left out" in caplog.text
    assert run.result.mean > -1e-4


def test_validation_ranks_failing_policy_last():
    validator = Validator(RunContext.from_arguments(ENV, None, dict(SETTINGS)))
    saturated_weights, zero_weights = np.float32([0, 9]), np.float32([0, 0])
    assert validator.validate_weights([saturated_weights]).score == -INF
    assert validator.validate_weights([saturated_weights, zero_weights]).score == -0.25


def test_a2c_skips_frames_with_a_nan_reward_or_observation(tmp_path):
    options = SETTINGS | {"strategy": "a2c", "generations": 10}
    run = popjax.train(ENV, out=tmp_path, progress=False, **options)
    assert run.history.failed_episodes.sum() / run.history.episodes.sum() == pytest.approx(0.2, abs=0.02)
    assert run.result.mean > -0.01
