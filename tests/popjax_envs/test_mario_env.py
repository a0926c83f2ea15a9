"""Mario's gymnax interface. Tests that step use a single level, to share `MarioScenario`'s compiled step."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from popjax_envs import Mario
from popjax_envs.mario import Kind, Outcome, Tile, generate_level
from tests.popjax_envs.mario_scenario import make_action, make_flat_level, make_pit

KEY = jax.random.key(0)
FLAT_LEVEL = make_flat_level()


def run_episode(env, buttons):
    """Holds `buttons` for a whole episode, and returns each step's state, reward and info."""
    params, steps, terminated = env.default_params, [], False
    _, state = env.reset_env(KEY, params)
    while not terminated:
        _, state, reward, terminated, info = env.step_env(KEY, state, make_action(buttons), params)
        assert terminated == env.is_terminated(state, params)
        steps.append((state, reward, info))
    return zip(*steps, strict=True)


@pytest.mark.parametrize(("sensors", "input_size"), [("small", 21), ("medium", 53), ("large", 101)])
def test_observation_space_matches_observation(sensors, input_size):
    env = Mario([FLAT_LEVEL], sensors=sensors)
    observation, _ = jax.eval_shape(env.reset_env, KEY, env.default_params)
    space = env.observation_space(env.default_params)
    assert (space.shape, space.dtype, space.low, space.high) == ((input_size,), jnp.float32, 0, 1)
    assert (observation.shape, observation.dtype) == (space.shape, space.dtype)


def test_action_space_has_all_button_combinations():
    env = Mario([FLAT_LEVEL])
    space = env.action_space(env.default_params)
    actions = jax.vmap(space.sample)(jax.random.split(KEY, 500))
    assert (env.num_actions, actions.shape, actions.dtype) == (5, (500, 5), bool)
    assert len(np.unique(actions, axis=0)) == 32
    assert space.contains(actions[0])


@pytest.mark.parametrize(
    ("level", "buttons", "outcome"),
    [
        (make_flat_level(exit_col=12), "right run", Outcome.WON),
        (make_flat_level(make_pit(range(2))), "left", Outcome.FELL),
        (make_flat_level(spawns=[(Kind.SPIKY, 0, 5, 12)]), "", Outcome.KILLED),
    ],
)
def test_return_equals_player_x(level, buttons, outcome):
    states, rewards, infos = run_episode(Mario([level], start_mode=0), buttons)
    np.testing.assert_allclose(np.cumsum(rewards), [state.player.x for state in states], atol=1e-3)
    assert [state.time for state in states] == list(range(1, len(states) + 1))
    assert infos[-1] == {"outcome": outcome, "overflows": 0}
    assert all(info["outcome"] == Outcome.RUNNING for info in infos[:-1])


def test_step_after_termination_has_zero_reward():
    env = Mario([make_flat_level(exit_col=3)])
    states, _, _ = run_episode(env, "right")
    _, _, reward, terminated, info = env.step_env(KEY, states[-1], make_action("right"), env.default_params)
    assert (reward, terminated, info["outcome"]) == (0, True, Outcome.WON)


def test_max_steps_truncates_without_terminating():
    env = Mario([FLAT_LEVEL], max_steps=3)
    params, truncated = env.default_params, []
    _, state = env.reset_env(KEY, params)
    for _ in range(3):
        _, state, _, terminated, _ = env.step_env(KEY, state, make_action(), params)
        truncated.append(env.is_truncated(state, params))
    assert (truncated, terminated) == ([False, False, True], False)


def test_new_levels_and_params_do_not_retrace():
    def run_first_step(env):
        _, state = env.reset_env(KEY, env.default_params)
        return env.step_env(KEY, state, make_action("right"), env.default_params)[1]

    other_env = Mario(difficulty=10, seeds=[7], start_mode=1, max_steps=50)
    run_first_step(Mario([FLAT_LEVEL]))
    with jax.no_tracing():
        state = run_first_step(other_env)
    assert (state.exit_x, state.player.mode) == (16 * generate_level(7, 10).exit_col, 1)


def test_key_selects_level():
    env = Mario([FLAT_LEVEL] * 3)
    keys = jax.random.split(KEY, 50)
    levels = jax.vmap(env.batched_env.sample_episode, (0, None))(keys, env.default_params)
    assert set(levels.tolist()) == {0, 1, 2}


@pytest.mark.parametrize(
    "level",
    [
        generate_level(1, 10),
        make_flat_level((Tile.STONE, range(5), 0), (Tile.CANNON, range(8, 12), 5)),
        make_flat_level(spawns=[(kind, wings, kind + 1, wings) for kind in range(1, 6) for wings in (0, 1)]),
        make_flat_level(spawns=[(Kind.GOOMBA, 0, column, row) for column in range(20) for row in range(2)]),
    ],
    ids=["generated", "start-in-a-wall", "every-enemy", "overflowing"],
)
def test_reset_equals_full_step_of_first_frame(level):
    env = Mario([level])
    params = env.default_params
    initial_state = env.batched_env.init_state(jnp.int32(0), params)
    observation, state, reward, _, _ = env.step_env(KEY, initial_state, make_action("right jump run"), params)
    chex.assert_trees_all_equal(env.reset_env(KEY, params), (observation, state))
    assert (state.time, reward) == (0, 0)


def test_step_preserves_state_shapes_and_dtypes():
    env = Mario([FLAT_LEVEL])
    observation, state = jax.eval_shape(env.reset, KEY)
    stepped = jax.eval_shape(env.step, KEY, state, make_action())
    assert stepped[:2] == (observation, state)
    assert {"outcome", "overflows", "final_observation"} <= stepped[-1].keys()


def test_step_lowered_for_gpu_has_no_while_loop():
    env = Mario([FLAT_LEVEL])
    _, state = env.reset_env(KEY, env.default_params)
    traced = jax.jit(env.step_env).trace(KEY, state, make_action(), env.default_params)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.gather" in text
    assert "stablehlo.while" not in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sensors": "huge"}, "sensors must be one of small, medium, large, rich, not 'huge'"),
        ({"start_mode": 3}, "start_mode must be from 0 to 2, not 3"),
        ({"start_mode": "fire"}, "start_mode must be an integer"),
        ({"max_steps": 0}, "max_steps must be from 1 to 3000"),
        ({"max_steps": 3001}, "max_steps must be from 1 to 3000"),
        ({"difficulty": -1}, "difficulty must be from 0 to"),
        ({"difficulty": 2.5}, "difficulty must be an integer"),
        ({"seeds": [2**31]}, "seed must be from"),
        ({"seeds": []}, "the number of levels must be from 1"),
        ({"levels": []}, "the number of levels must be from 1"),
        ({"levels": [FLAT_LEVEL], "difficulty": 3}, "either levels, or difficulty and seeds"),
        ({"levels": [FLAT_LEVEL], "seeds": [1]}, "either levels, or difficulty and seeds"),
        (
            {"levels": [make_flat_level(spawns=[(Kind.GOOMBA, 0, column, 0) for column in range(257)])]},
            "level 0 has 257 spawn points; the limit is 256",
        ),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Mario(**arguments)
