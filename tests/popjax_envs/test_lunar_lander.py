"""Compares LunarLander with Gymnasium's Box2D implementation, and checks physical invariants."""

import io
import itertools

import gymnasium
import jax
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from PIL import Image

import popjax
import popjax_envs
from bench import lander_parity
from bench.lander_parity import (
    PARAMS,
    compute_mean_return,
    init_states,
    observe_states,
    run_in_box2d,
    run_in_jax,
    step_states,
)
from popjax.envs.resolution import describe_env
from popjax_envs import LunarLander, pixel_art as px
from popjax_envs.lunar_lander.body import INERTIA, MASS
from popjax_envs.lunar_lander.drawing import draw_lunar_lander
from popjax_envs.lunar_lander.dynamics import Outcome
from popjax_envs.lunar_lander.engines import IDLE, LEFT, MAIN, RIGHT, sample_thrust_noise
from popjax_envs.lunar_lander.terrain import VERTEX_X

pytestmark = pytest.mark.optimized

EPISODE_COUNT = 256
"""Every batch has this size, so that the dynamics compile once."""
EPISODES = lander_parity.sample_episodes(EPISODE_COUNT)
FREE_FLIGHT_STEP_COUNT = 40
"""No lander touches the terrain within this many steps."""
SEEDS = st.integers(0, 2**32 - 1)
limit_examples = settings(max_examples=4)


def make_constant_policy(action):
    return lambda *_: action


def repeat_action(action):
    return np.full(EPISODE_COUNT, action, np.int32)


def sample_actions(seed, step_count):
    return np.random.default_rng(seed).integers(4, size=(step_count, EPISODE_COUNT), dtype=np.int32)


def sample_extreme_episodes(seed):
    """Returns random episode seeds, of which the first two are the minimum and the maximum."""
    episodes = np.random.default_rng(seed).integers(2**32, size=EPISODES.shape, dtype=np.uint32)
    episodes[0], episodes[1] = 0, 2**32 - 1
    return episodes


def iterate_states(state, actions, params=PARAMS):
    """Yields the state after each action, and the mask of the episodes that were active before it."""
    for action in actions:
        is_active = np.asarray(state.outcome) == Outcome.FLYING
        state = jax.device_get(step_states(state, action, params).state)
        yield state, is_active


@pytest.fixture(scope="module")
def heuristic_trajectories():
    policy = lander_parity.make_heuristic_policy()
    return run_in_jax(policy, EPISODES), run_in_box2d(policy, EPISODES)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return popjax.train("Lunar_Lander", out=tmp_path_factory.mktemp("lander"), progress=False)


def test_spaces_and_step_limit_match_gymnasium():
    env, reference_env = LunarLander(), gymnasium.make(lander_parity.BOX2D_ENV_ID)
    np.testing.assert_allclose(env.observation_space().low, reference_env.observation_space.low)
    np.testing.assert_allclose(env.observation_space().high, reference_env.observation_space.high)
    assert env.action_space().n == env.num_actions == reference_env.action_space.n
    assert env.default_params.max_steps_in_episode == reference_env.spec.max_episode_steps


def test_terrain_and_mass_match_box2d():
    env, heights = lander_parity.make_box2d(), np.asarray(init_states(EPISODES, PARAMS).heights)
    for episode, actual_heights in zip(EPISODES[:8], heights, strict=False):
        env.np_random = lander_parity.ScriptedRng(episode)
        env.reset()
        expected_vertices = [polygon[0] for polygon in env.sky_polys] + [env.sky_polys[-1][1]]
        np.testing.assert_allclose(np.c_[VERTEX_X + 10, actual_heights], expected_vertices, atol=1e-5)
    assert sum(body.mass for body in env.drawlist) == pytest.approx(MASS, abs=1e-3)


@pytest.mark.parametrize(
    ("policy", "gravity"),
    [
        *((make_constant_policy(action), -10.0) for action in (IDLE, LEFT, MAIN, RIGHT)),
        (lander_parity.make_random_policy(EPISODE_COUNT), -10.0),
        (lander_parity.make_random_policy(EPISODE_COUNT), -4.0),
    ],
    ids=["idle", "left", "main", "right", "random", "low gravity"],
)
def test_free_flight_matches_box2d_at_each_step(policy, gravity):
    actual = run_in_jax(policy, EPISODES, FREE_FLIGHT_STEP_COUNT, PARAMS.replace(gravity=gravity))
    expected = run_in_box2d(policy, EPISODES[:32], FREE_FLIGHT_STEP_COUNT, gravity=gravity)
    for trajectory, reference in zip(actual, expected, strict=False):
        error = trajectory.observations - reference.observations
        assert (abs(error) <= [0.002, 0.002, 0.01, 0.005, 0.02, 0.025, 0, 0]).all()
        assert np.median(abs(trajectory.rewards - reference.rewards)) < 0.1
        # The error of single steps. The median excludes the impulse when Box2D's legs reach their limits.
        assert np.median(abs(np.diff(error, axis=0)), axis=0).max() < 5e-4


def test_rewards_follow_same_formula_as_box2d(heuristic_trajectories):
    for trajectory in itertools.chain(*heuristic_trajectories):
        x, y, x_velocity, y_velocity, angle, _, right, left = np.float64(trajectory.observations).T
        distance, speed = np.hypot(x, y), np.hypot(x_velocity, y_velocity)
        potential = 10 * (right + left) - 100 * (distance + speed + abs(angle))
        expected = np.diff(potential) - np.array([0, 0.03, 0.3, 0.03])[trajectory.actions]
        np.testing.assert_allclose(trajectory.rewards[:-1], expected[:-1], atol=1e-3)
        if trajectory.terminated:
            assert abs(trajectory.terminal_reward) == 100
        else:
            assert len(trajectory.rewards) == 1000


def test_heuristic_policy_statistics_match_box2d(heuristic_trajectories):
    actual, expected = heuristic_trajectories
    assert compute_mean_return(actual) == pytest.approx(compute_mean_return(expected), rel=0.1)
    assert (
        np.mean([a.terminal_reward == b.terminal_reward for a, b in zip(actual, expected, strict=True)])
        > 0.85
    )
    landed = [
        (a, b) for a, b in zip(actual, expected, strict=True) if a.terminal_reward == b.terminal_reward == 100
    ]
    assert len(landed) > 0.8 * EPISODE_COUNT
    assert abs(np.median([len(a.rewards) - len(b.rewards) for a, b in landed])) <= 3
    assert np.median([abs(a.observations[-1, 1] - b.observations[-1, 1]) for a, b in landed]) < 0.002


@pytest.mark.parametrize(("action", "leaves_world"), [(IDLE, False), (MAIN, True)])
def test_termination_step_matches_box2d(action, leaves_world):
    expected = run_in_box2d(make_constant_policy(action), EPISODES[:32])
    actual = run_in_jax(make_constant_policy(action), EPISODES)[:32]
    assert {trajectory.terminal_reward for trajectory in actual + expected} == {-100}
    length_errors = [len(a.rewards) - len(b.rewards) for a, b in zip(actual, expected, strict=True)]
    assert np.mean(np.abs(length_errors) <= 2) >= 0.75
    outside_fraction = np.mean([abs(trajectory.observations[-1, 0]) >= 1 for trajectory in actual])
    assert (outside_fraction > 0.5) == leaves_world


@pytest.mark.parametrize("action", [-1, 4])
def test_out_of_range_action_is_a_crash(action):
    _, reward, terminated, info = step_states(init_states(EPISODES, PARAMS), repeat_action(action), PARAMS)
    assert (np.asarray(terminated) & (reward == -100) & (info["outcome"] == Outcome.CRASHED)).all()


@limit_examples
@given(SEEDS)
def test_state_stays_finite_and_above_terrain(seed):
    actions = sample_actions(seed, step_count=30).repeat(4, axis=0)
    for state, is_active in iterate_states(init_states(sample_extreme_episodes(seed), PARAMS), actions):
        assert np.isfinite(observe_states(state))[is_active].all()
        is_flying = is_active & (state.outcome == Outcome.FLYING)
        assert (state.hull_separation[is_flying] > 0).all()
        assert all((leg.foot.separation[is_flying] > -0.5).all() for leg in state.legs)


@limit_examples
@given(SEEDS)
def test_contacts_do_not_add_energy(seed):
    def compute_energy(state):
        linear, angular = state.velocity.linear, state.velocity.angular
        kinetic_energy = (MASS * linear.dot(linear) + INERTIA * angular**2) / 2
        return kinetic_energy + MASS * 10 * state.pose.position.y

    initial_state = jax.device_get(init_states(sample_extreme_episodes(seed), PARAMS))
    for state, is_active in iterate_states(initial_state, [repeat_action(IDLE)] * 120):
        assert (compute_energy(state) <= compute_energy(initial_state))[is_active].all()


@limit_examples
@given(SEEDS)
def test_free_flight_is_mirror_symmetric(seed):
    params, episodes = PARAMS.replace(dispersion=0.0), sample_extreme_episodes(seed)
    mirrored = episodes.copy()
    mirrored[:, 12] = ~episodes[:, 12]
    actions = sample_actions(seed, FREE_FLIGHT_STEP_COUNT)
    *_, (state, _) = iterate_states(init_states(episodes, params), actions, params)
    *_, (mirrored_state, _) = iterate_states(init_states(mirrored, params), -actions % 4, params)
    signs = np.array([-1, 1, -1, 1, -1, -1, 1, 1])
    np.testing.assert_allclose(observe_states(state), signs * observe_states(mirrored_state), atol=1e-4)


@given(SEEDS)
def test_thrust_noise_is_uniform_and_uncorrelated(seed):
    noise = sample_thrust_noise(np.uint32([seed]), np.arange(10_000, dtype=np.int32))
    samples = np.array([noise.x[1:], noise.y[1:], noise.x[:-1], noise.y[:-1]])
    expected_quantiles = np.broadcast_to(np.linspace(-1, 1, 9999), samples.shape)
    np.testing.assert_allclose(np.sort(samples), expected_quantiles, atol=0.05)
    np.testing.assert_allclose(np.corrcoef(samples), np.eye(4), atol=0.05)


def test_env_check_passes():
    assert popjax_envs.check(LunarLander()) is None


@pytest.mark.parametrize("max_steps", [0, 2**24 + 1, 2.5, True])
def test_invalid_max_steps_is_rejected(max_steps):
    with pytest.raises(ValueError, match="max_steps must be"):
        LunarLander(max_steps)


def test_env_with_modified_params_is_described_as_custom():
    env = LunarLander(300)
    assert describe_env(env) == {"env": "lunar-lander", "max_steps": 300}
    assert describe_env((env, env.default_params.replace(gravity=-5.0))) == {"env": "custom"}


def test_default_run_solves_box2d_env(run):
    box2d_result = run.policy.test(f"gymnasium:{lander_parity.BOX2D_ENV_ID}")
    assert box2d_result.episodes == 100
    assert box2d_result.mean >= 250
    assert box2d_result.mean == pytest.approx(run.result.mean, rel=0.1)


def test_replay_has_a_frame_for_every_step(run):
    replay = run.replay()
    assert replay.score == pytest.approx(run.result.max, abs=0.01)
    assert replay.caption.endswith("steps, landed")
    assert Image.open(io.BytesIO(replay.gif)).n_frames == replay.steps + 1
    with pytest.raises(ValueError, match="overlay is drawn for mario"):
        run.replay(overlay=True)


def test_image_shows_flames_and_explosion():
    def contains_color(image, color):
        return (np.asarray(image) == color).all(axis=-1).any()

    history = iterate_states(init_states(EPISODES, PARAMS), [repeat_action(IDLE)] * 120)
    states = [jax.tree.map(lambda values: values[0], state) for state, is_active in history if is_active[0]]
    images = [draw_lunar_lander(states[20], action) for action in (IDLE, LEFT, MAIN, RIGHT)]
    assert [contains_color(image, px.ORANGE) for image in images] == [False, False, True, False]
    assert [contains_color(image, px.CYAN) for image in images] == [False, True, False, True]
    assert contains_color(draw_lunar_lander(states[-1]), px.ORANGE)
    nan_state = states[0].replace(pose=states[0].pose.replace(angle=np.nan))
    assert not contains_color(draw_lunar_lander(nan_state), px.BLUE)
