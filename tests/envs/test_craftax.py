"""The Craftax adapter, against the library itself."""

from pathlib import Path

import jax
import pytest
from craftax.craftax_classic import constants
from craftax.craftax_env import make_craftax_env_from_name

from popjax.envs.craftax.adapter import ENV_IDS
from popjax.envs.resolution import describe_env, find_adapter, resolve_env
from popjax.envs.vmapped import get_step_types
from tests.envs import library_loops

CLASSIC_ID = "Craftax-Classic-Symbolic-v1"
CLASSIC = f"craftax:{CLASSIC_ID}"


class Wrapper:
    def __init__(self, env, **attributes):
        self._env = env
        vars(self).update(attributes)

    def __getattr__(self, name):
        return getattr(object.__getattribute__(self, "_env"), name)


def test_episode_equals_plain_loop(tmp_path):
    options = {"max_timesteps": 40}
    policy, task = library_loops.make_random_policy(CLASSIC, tmp_path, env_options=options)
    env, keys, rewards = make_craftax_env_from_name(CLASSIC_ID, False), library_loops.iterate_keys(task), []
    params, is_done = env.default_params.replace(**options), False
    observation, state = env.reset(next(keys), params)
    while not is_done:
        observation, state, reward, is_done, _ = env.step(next(keys), state, policy.act(observation), params)
        rewards.append(reward.item())
    assert sum(rewards) > 0
    assert library_loops.score_first_episode(policy, task) == pytest.approx((sum(rewards), len(rewards)))


@pytest.mark.slow
def test_automatic_reset_and_batching_are_bypassed():
    env = make_craftax_env_from_name(CLASSIC_ID, auto_reset=True)
    assert describe_env(env)["env"] == CLASSIC
    assert resolve_env(Wrapper(Wrapper(env), num_envs=4)).env.space_spec.shape == (1345,)
    with pytest.raises(ValueError, match="runs a batch"):
        resolve_env(Wrapper(Wrapper(env, num_envs=4)))


@pytest.mark.slow
def test_options_set_static_and_dynamic_params():
    env, params = find_adapter(CLASSIC).resolve(CLASSIC, None, {"map_size": [32, 32], "day_length": 50}, 2)
    assert (get_step_types(env, params)[0].inner.map.shape, params.day_length) == ((32, 32), 50)


@pytest.mark.slow
def test_renderer_writes_no_texture_cache(tmp_path):
    was_cached = Path(constants.TEXTURE_CACHE_FILE).exists()
    assert library_loops.draw_first_state(library_loops.make_random_policy(CLASSIC, tmp_path)[1]).std() > 0
    assert Path(constants.TEXTURE_CACHE_FILE).exists() == was_cached


@pytest.mark.slow
@pytest.mark.parametrize("env_id", ENV_IDS)
def test_every_id_steps(env_id):
    env, params = find_adapter(CLASSIC).resolve(f"craftax:{env_id}", None, None, 2)
    state, action = get_step_types(env, params)
    assert jax.eval_shape(env.step_lane, params, state, action).state.observation == state.observation
