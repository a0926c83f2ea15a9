"""`popjax_envs.check` reports each kind of error in an environment, and accepts valid environments."""

import gymnax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces

import popjax_envs
from tests.toy import DelayedCueEnv, QuadraticRewardEnv


def override_method(name, method):
    return type("PatchedRecall", (DelayedCueEnv,), {name: method})()


def transform_step(**transforms):
    """Returns a `Recall` whose `step_env` applies each function to the result of the same name."""

    def step_env(self, *arguments):
        names = "observation", "state", "reward", "terminated", "info"
        results = dict(zip(names, DelayedCueEnv.step_env(self, *arguments), strict=True))
        results |= {name: transform(results[name]) for name, transform in transforms.items()}
        return tuple(results.values())

    return override_method("step_env", step_env)


def reset_time(state):
    return state.replace(time=0)


INVALID_ENVS_BY_MESSAGE = {
    "must return .* not 6 values": override_method(
        "step_env", lambda *args: (*DelayedCueEnv.step_env(*args), {})
    ),
    "step_env cannot be traced": transform_step(reward=lambda reward: 1.0 if reward else 0.0),
    "step_env raises ZeroDivisionError": override_method("step_env", lambda *_: 1 / 0),
    r"state.cue has shape \(\) after reset_env": transform_step(state=lambda s: s.replace(cue=jnp.zeros(1))),
    "state has structure": transform_step(state=lambda state: (state,)),
    "observation has shape": transform_step(observation=lambda _: jnp.zeros(2)),
    "reward must be a scalar": transform_step(reward=lambda _: jnp.zeros(2)),
    "a reward is NaN": transform_step(reward=lambda reward: reward / reward),
    "add 1 to state.time": transform_step(state=reset_time),
    "different episodes": transform_step(observation=lambda x: x + np.random.default_rng().random()),
    "action changes neither": transform_step(reward=lambda _: 1.0),
    "observation_space has shape": override_method("observation_space", lambda *_: spaces.Box(0, 1, (2,))),
    "action space is empty": override_method("action_space", lambda *_: spaces.Discrete(0)),
    "truncated after one step": QuadraticRewardEnv(),
    "not the class": DelayedCueEnv,
    "lacks default_params": object(),
}


@pytest.mark.parametrize("message", INVALID_ENVS_BY_MESSAGE)
def test_error_is_reported(message):
    with pytest.raises(ValueError, match=message):
        popjax_envs.check(INVALID_ENVS_BY_MESSAGE[message])


def test_all_errors_are_reported_together():
    with pytest.raises(ValueError, match=r"(?s)reward is NaN.*state\.time"):
        popjax_envs.check(transform_step(state=reset_time, reward=jnp.log))


def test_valid_environments_pass():
    for env in DelayedCueEnv(), popjax_envs.CartPole(), gymnax.make("Pendulum-v1")[0]:
        assert popjax_envs.check(env) is None
