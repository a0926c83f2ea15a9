"""Brax and MuJoCo Playground, against plain loops over the libraries' own environments."""

import re
import sys

import brax.envs
import brax.kinematics
import jax
import numpy as np
import pytest
from brax.envs.wrappers import training
from mujoco_playground import registry, wrapper

import popjax
from popjax.envs.brax.feet import find_foot_contacts
from popjax.envs.playground.adapter import MENAGERIE_PATH
from popjax.envs.registry import ENVS
from popjax.envs.resolution import describe_env, find_adapter, resolve_env
from popjax.policies import Linear
from popjax.rollout.sampling import sample_evaluation_episodes

pytestmark = pytest.mark.filterwarnings("ignore:Brax System, piplines")

TINY_RUN = {"population": 4, "episodes": 1, "validation_episodes": 2, "test_episodes": 2, "progress": False}


class DoubledReward(brax.envs.Wrapper):
    def step(self, state, action):
        state = self.env.step(state, action)
        return state.replace(reward=2 * state.reward)


def resolve(name, **options):
    return find_adapter(name).resolve(name, None, options, 2)


def sample_weights(resolved_env, member_count):
    input_size, output_size = resolved_env.env.space_spec[:2]
    return np.random.default_rng(0).standard_normal(
        (member_count, (input_size + 1) * output_size), np.float32
    )


def run_plain_loop(env, weights, key, max_steps):
    """Returns the return and the length of each linear policy's episode."""
    first_state, step = jax.jit(env.reset)(key), jax.jit(env.step)
    first_state = jax.tree.map(np.asarray, first_state)  # Without weak types, the step compiles once.
    results = []
    for row in weights:
        matrix, state, rewards = row.reshape(-1, env.action_size), first_state, []
        while not state.done and len(rewards) < max_steps:
            state = jax.device_get(step(state, np.tanh(state.obs @ matrix[:-1] + matrix[-1])))
            rewards.append(state.reward)
        results.append((sum(rewards), len(rewards)))
    return np.transpose(results)


def assert_matches_plain_loop(resolved_env, library_env, max_steps, member_count=4):
    weights = sample_weights(resolved_env, member_count)
    scores = popjax.evaluate(resolved_env, Linear(), weights)
    key = sample_evaluation_episodes(resolved_env.env, jax.random.key(0), resolved_env.params, 1).start[0]
    expected_returns, expected_steps = run_plain_loop(library_env, weights, key, max_steps)
    np.testing.assert_array_equal(scores.steps[:, 0], expected_steps)
    np.testing.assert_allclose(scores.returns[:, 0], expected_returns, rtol=2e-3, atol=1e-3)
    return expected_steps


def test_brax_scores_match_library_with_changed_gravity():
    env = brax.envs.get_environment("inverted_double_pendulum", backend="spring")
    env.sys = env.sys.replace(gravity=np.float32([0, 0, -3]))
    options = {"backend": "spring", "episode_length": 12, "opt.gravity[2]": -3}
    steps = assert_matches_plain_loop(resolve("brax:inverted_double_pendulum", **options), env, 12, 8)
    assert steps.min() < steps.max()


def test_playground_scores_match_library_with_changed_mass():
    env = registry.load("PendulumSwingup", config_overrides={"impl": "jax"})
    env._mjx_model = env.mjx_model.replace(body_mass=0.1 * env.mjx_model.body_mass)
    options = {"episode_length": 100, "body_mass": np.asarray(env.mjx_model.body_mass).tolist()}
    assert_matches_plain_loop(resolve("playground:PendulumSwingup", **options), env, 100, 8)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hopper", "ant"])
def test_brax_walker_scores_match_library(name):
    assert_matches_plain_loop(resolve(f"brax:{name}", episode_length=15), brax.envs.get_environment(name), 15)


@pytest.mark.slow
def test_playground_default_object_matches_library():
    env = wrapper.wrap_for_brax_training(
        registry.load("CartpoleSwingup"), episode_length=100, action_repeat=2
    )
    expected_env = registry.load("CartpoleSwingup", config_overrides={"impl": "jax"})
    assert_matches_plain_loop(resolve_env(env), training.EpisodeWrapper(expected_env, 100, 2), 50)
    expected = {"env": "playground:CartpoleSwingup", "env_options": {"action_repeat": 2}, "max_steps": 50}
    assert describe_env(env) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["brax:" + name for name in brax.envs._envs]
    + ["playground:" + name for name in registry.dm_control_suite.ALL_ENVS],
)
def test_every_task_traces_with_model_as_argument(name):
    env, params = resolve(name)
    state = jax.eval_shape(env.init_state, np.zeros(2, np.uint32), params)
    assert state.observation.shape == (env.space_spec.input_size,)


def test_wrappers_are_replaced_and_user_wrappers_kept():
    env = training.EvalWrapper(training.wrap(DoubledReward(brax.envs.get_environment("fast")), 9, 2))
    expected_env = training.EpisodeWrapper(DoubledReward(brax.envs.get_environment("fast")), 9, 2)
    resolved_env, weights = resolve_env(env), np.float32([[0, 0, 1]])
    scores = popjax.evaluate(resolved_env, Linear(), weights)
    expected = run_plain_loop(expected_env, weights, jax.random.PRNGKey(0), 100)
    np.testing.assert_allclose([scores.returns[0], scores.steps[0]], expected, rtol=1e-5)
    assert scores.returns[0, 0] > 0


def test_custom_object_trains_resumes_and_hides_privileged_state(tmp_path):
    def make_env(wrap=DoubledReward):
        return wrap(brax.envs.create("fast", 5, obs_mode="dict_state", asymmetric_obs=True))

    env = make_env()
    run = popjax.train(env, out=tmp_path, generations=1, **TINY_RUN)
    assert run.settings.env == "custom"
    assert run.policy.actor.input_size == 2
    assert run.policy.act(env.reset(jax.random.PRNGKey(0)).obs).shape == (1,)
    assert len(popjax.resume(tmp_path, env=env, generations=2, progress=False).history) == 2
    with pytest.raises(ValueError, match="env is not the object"):
        popjax.resume(tmp_path, env=make_env(brax.envs.Wrapper), generations=3, progress=False)
    with pytest.raises(ValueError, match="no drawing"):
        popjax.replay(run)


def test_library_object_is_described_by_name():
    env = brax.envs.create("fast", episode_length=30, action_repeat=3, batch_size=8)
    assert describe_env(env) == {"env": "brax:fast", "env_options": {"action_repeat": 3}, "max_steps": 10}
    assert describe_env(DoubledReward(env)) == {"env": "custom"}


def test_duplicated_model_fields_follow_each_other():
    name, options = "brax:inverted_double_pendulum", {"backend": "spring", "episode_length": 12}
    system = resolve(name, **options, **{"gravity[2]": -1, "body_mass[1]": 20}).params
    assert (system.opt.gravity[2], system.link.inertia.mass[0]) == (-1, 20)
    np.testing.assert_allclose(system.body_subtreemass[0], system.body_mass.sum(), rtol=1e-6)


def test_foot_contacts_follow_height():
    env = brax.envs.get_environment("walker2d", backend="spring")
    forward = jax.jit(lambda q: brax.kinematics.forward(env.sys, q, np.zeros(9, np.float32))[0])
    for height, expected in (0.1, False), (-0.1, True):
        state = brax.State(None, None, forward(env.sys.init_q.at[1].add(height)), None, None)
        np.testing.assert_array_equal(find_foot_contacts(env.sys, state), [expected, expected])


def test_renderer_draws_the_pose():
    env, params = resolve("playground:PendulumSwingup", episode_length=100)
    types = jax.eval_shape(env.init_state, np.zeros(2, np.uint32), params).inner
    upright = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), types)
    states = [upright, upright, upright.tree_replace({"data.qpos": np.float32([2])})]
    renderer = find_adapter("playground:NAME").make_renderer(env)
    first, same, turned = renderer.draw_states(env.snapshot.value, iter(states), params)
    assert first.shape == (240, 320, 3)
    assert np.array_equal(first, same)
    assert not np.array_equal(first, turned)


@pytest.mark.slow
def test_randomized_run_by_name_is_swept_resumed_and_replayed(tmp_path):
    settings = TINY_RUN | {"env_options": {"backend": "spring"}, "max_steps": 5, "generations": 1}
    randomize = {"link.inertia.mass[0]": (5, 20)}
    popjax.sweep("brax:inverted_pendulum", seeds=1, out=tmp_path, randomize=randomize, **settings)
    run_directory = next(tmp_path.rglob("policy.*")).parent
    run = popjax.resume(run_directory, generations=2, progress=False)
    assert len(run.history) == 2
    popjax.replay(run_directory, out=tmp_path / "replay.gif")
    assert (tmp_path / "replay.gif").stat().st_size > 1000


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("brax:hopper", {"backend": "box2d"}, "cannot make brax:hopper.*backend should be in"),
        ("brax:fast", {"action_repeat": 0}, "action_repeat"),
        ("playground:PendulumSwingup", {"impl": "warp"}, "impl must be 'jax', not 'warp'"),
        ("playground:CartpoleBalance", {"vision": True}, "vision must be False, not True"),
    ],
)
def test_invalid_options_are_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        resolve(name, **options)


def test_batch_of_models_is_refused():
    env = brax.envs.get_environment("inverted_pendulum")
    with pytest.raises(ValueError, match="use the setting `randomize`"):
        resolve_env(training.wrap(env, randomization_fn=lambda system: (system, None)))


@pytest.mark.skipif(MENAGERIE_PATH.exists(), reason="the robots are already downloaded")
def test_robots_are_not_downloaded_implicitly():
    with pytest.raises(ValueError, match="ensure_menagerie_exists"):
        resolve("playground:Go1Getup")


@pytest.mark.parametrize("entry", [entry for entry in ENVS if entry.extra], ids=lambda entry: entry.extra)
def test_missing_library_gives_install_command(entry, monkeypatch):
    monkeypatch.setitem(sys.modules, entry.object_module, None)  # Python then treats the module as missing.
    with pytest.raises(ValueError, match=re.escape(f'pip install ".[{entry.extra}]"')):
        popjax.train(entry.prefix + "any")
