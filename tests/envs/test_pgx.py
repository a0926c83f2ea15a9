"""The Pgx adapter, against the library itself."""

import flax.linen as nn
import jax
import numpy as np
import pgx
import pytest
from pgx.minatar.breakout import MinAtarBreakout

from popjax.envs.pgx.adapter import ONE_PLAYER_IDS
from popjax.envs.resolution import describe_env, resolve_env
from popjax.policies import MLP, Conv
from popjax.policies.factory import make_env_actor
from tests.envs import library_loops


@pytest.mark.parametrize("env_id", ["2048", pytest.param("minatar-breakout", marks=pytest.mark.slow)])
def test_episode_equals_plain_loop_and_is_legal(tmp_path, env_id):
    policy, task = library_loops.make_random_policy(f"pgx:{env_id}", tmp_path)
    env, keys, rewards = pgx.make(env_id), library_loops.iterate_keys(task), []
    state, step = jax.jit(env.init)(next(keys)), jax.jit(env.step)
    while not state.terminated:
        action = policy.act(state)
        assert np.asarray(state.legal_action_mask)[action]
        state = step(state, action, next(keys))
        rewards.append(state.rewards.item())
    assert library_loops.score_first_episode(policy, task) == (sum(rewards), len(rewards))


def test_act_needs_the_mask_only_if_an_action_can_be_illegal(tmp_path):
    policy, _ = library_loops.make_random_policy("pgx:minatar-breakout", tmp_path)
    assert policy.act(np.zeros((10, 10, 4), bool)) in range(3)
    policy, _ = library_loops.make_random_policy("pgx:2048", tmp_path)
    with pytest.raises(ValueError, match="legal_action_mask"):
        policy.act(np.zeros((4, 4, 31), bool))


def test_networks_receive_the_board_without_the_mask():
    class Board(nn.Module):
        @nn.compact
        def __call__(self, board):
            return nn.Dense(4)(board.reshape(16, 31).sum(axis=0))

    env = resolve_env(pgx.make("2048")).env
    shapes = [next(iter(make_env_actor(x, env).weight_shapes.values())) for x in (MLP(), Conv(), Board())]
    assert shapes == [(496, 10), (3, 3, 31, 32), (31, 4)]


@pytest.mark.parametrize("env", ["pgx:tic_tac_toe", "pgx:Go_9x9", pgx.make("tic_tac_toe")])
def test_game_for_two_players_is_refused(env):
    with pytest.raises(ValueError, match=r"one player.*pgx:2048"):
        describe_env(env)


def test_renderer_draws_both_initial_tiles(tmp_path):
    image = library_loops.draw_first_state(library_loops.make_random_policy("pgx:2048", tmp_path)[1])
    corners = image[10::96, 10::96]
    assert (corners[..., 0] != corners[..., 2]).sum() == 2


@pytest.mark.slow
def test_object_is_described_by_its_id_and_options():
    settings = describe_env(MinAtarBreakout(sticky_action_prob=0.0))
    assert (settings["env"], settings["env_options"]) == ("pgx:minatar-breakout", {"sticky_action_prob": 0.0})


@pytest.mark.slow
def test_one_player_ids_are_those_with_one_player():
    assert [env_id for env_id in pgx.available_envs() if pgx.make(env_id).num_players == 1] == ONE_PLAYER_IDS
