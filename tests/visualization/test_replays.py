"""Replays: they show the same episodes that `eval` scores."""

import io
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from gymnax.environments.classic_control import CartPole
from PIL import Image, ImageSequence

import popjax
from popjax.backends.recording import Recorder
from popjax.config.resolution import resolve_settings
from popjax.envs import rendering
from popjax.envs.mario.task import make_runner_weights
from popjax.evaluation.evaluator import Evaluator
from popjax.storage import checkpoint
from popjax.storage.config_file import write_config
from popjax.storage.run_state import BestCandidate, RunState, to_checkpoint
from popjax.training.context import RunContext
from popjax.training.user_objects import UserObjects
from popjax.visualization import replays
from popjax.visualization.animation import encode_gif, quantize_pixel_art
from popjax_envs.mario import generate_level
from popjax_envs.mario.drawing import PlayerSprite, draw_population
from popjax_envs.mario.level import CELL_SIZE, COLUMN_COUNT, ROW_COUNT, Kind, Level, Tile
from popjax_envs.mario.scene import SceneBuilder, get_sensor_grids
from popjax_envs.mario.state import MarioParams, make_initial_state, pack_levels
from popjax_envs.mario.terrain import Terrain, pack_terrain


@pytest.fixture(scope="module")
def cartpole_run(tmp_path_factory):
    return popjax.train("cartpole", generations=3, out=tmp_path_factory.mktemp("cartpole"), progress=False)


@pytest.fixture(scope="module")
def mario_directory(tmp_path_factory):
    """Returns a run directory whose mean weights are the Runner's, created without compiling a learner."""
    directory = tmp_path_factory.mktemp("mario")
    settings = resolve_settings({"env": "mario", "population": 40})
    context = RunContext(settings, UserObjects())
    weights = make_runner_weights(context.actor.input_size)
    history = {"generation": np.ones(1)}
    run_state = RunState(context.init_state(weights), BestCandidate(weights, 0.0), (history,))
    write_config(directory / "config.toml", settings)
    checkpoint.save_checkpoint(
        directory / "checkpoints", 1, to_checkpoint(run_state, settings, context.fingerprints)
    )
    context.make_policy(weights).save(directory / "policy.safetensors")
    return directory


def replace_weights(policy, weights, **settings):
    return popjax.Policy(resolve_settings(policy.settings | settings), policy.network, policy.actor, weights)


def make_linear_policy(policy, gains):
    """Returns a CartPole policy whose action is the sign of `gains @ observation`."""
    hidden_layer, output_layer = np.zeros((5, 10)), np.zeros((11, 2))
    hidden_layer[:4, 0], output_layer[0, 1] = gains, 1
    return replace_weights(policy, np.concatenate([hidden_layer.ravel(), output_layer.ravel()]))


def compute_test_scores(policy):
    return Evaluator(policy.make_task().get_test_set()).evaluate_policy(policy.actor, policy.weights)


def make_recorder(policy, episode_number, weights=None):
    episode = policy.make_task().get_replay_episode(episode_number)
    weights = policy.weights[None] if weights is None else weights
    return Recorder(episode.resolved_env, policy.actor, weights, episode.seeds)


def open_gif(replay):
    return Image.open(io.BytesIO(replay.gif))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_cartpole_replay_score_equals_test_score(cartpole_run):
    policy = make_linear_policy(cartpole_run.policy, [0, 0, 1, 0.01])
    returns = compute_test_scores(policy).returns
    assert len(set(returns)) > 10
    assert [popjax.replay(policy, level=n).score for n in (1, 2, 100)] == list(returns[[0, 1, 99]])
    best, worst = popjax.replay(policy, best=30), popjax.replay(policy, worst=30)
    assert (best.score, best.episode) == (returns[:30].max(), returns[:30].argmax() + 1)
    assert (worst.score, worst.episode) == (returns[:30].min(), returns[:30].argmin() + 1)


@pytest.mark.slow
def test_mario_recording_score_equals_test_score(mario_directory):
    runner = popjax.load(mario_directory)
    noise = np.random.default_rng(0).normal(0, 0.03, runner.weights.size)
    policy = replace_weights(runner, runner.weights + noise)
    scores = compute_test_scores(policy)
    for index in range(40):
        actual = make_recorder(policy, index + 1).record_final_step().episode_state.score
        assert (actual.returns[0], actual.steps[0]) == (scores.returns[index], scores.steps[index])
    worst = popjax.replay(policy, worst=10)
    assert (worst.score, worst.episode) == (scores.returns[:10].min(), scores.returns[:10].argmin() + 1)


@pytest.mark.parametrize("call", ["policy.test(episodes=2000,", "popjax.replay(policy, best=2000,"])
def test_keyboard_interrupt_stops_long_rollout(cartpole_run, tmp_path, call):
    make_linear_policy(cartpole_run.policy, [0.3, 0.6, 6, 1.2]).save(tmp_path / "policy.safetensors")
    code = f"""
import os, signal, popjax
policy = popjax.load(".")
policy.test()  # Compiles the rollout before the alarm is set.
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.alarm(2)
try:
    {call} max_steps=2**24)
except KeyboardInterrupt:
    os._exit(130)
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, timeout=60).returncode == 130


def test_gif_preserves_colors_exactly():
    level = generate_level(1, 5)
    players = [PlayerSprite(40 + 9 * n, 30 + 4 * n, 1, n % 3, False, True, False, n % 3) for n in range(45)]
    frames = [draw_population(level, players[:count], count) for count in (1, 9, 45)]
    gif = Image.open(io.BytesIO(encode_gif(quantize_pixel_art(iter(frames)), len(frames), 40)))
    for actual, expected in zip(ImageSequence.Iterator(gif), frames, strict=True):
        np.testing.assert_array_equal(actual.convert("RGB"), expected)


def test_recorded_step_holds_observation_and_next_action(cartpole_run):
    times = 0, 1, 5
    for time, step in zip(times, make_recorder(cartpole_run.policy, 1).record_steps(times), strict=True):
        state = step.episode_state.env_state
        assert state.time == time
        np.testing.assert_array_equal(step.observation, [state.x, state.x_dot, state.theta, state.theta_dot])
        assert step.action == cartpole_run.policy.act(step.observation)


def test_overlay_changes_only_the_image(mario_directory):
    options = {"level": -7, "difficulty": 0, "max_steps": 30}
    plain = popjax.replay(mario_directory, overlay=False, **options)
    overlaid = popjax.replay(mario_directory, overlay=True, **options)
    assert (plain.score, plain.steps, plain.episode) == (overlaid.score, 30, -7)
    assert plain.gif != overlaid.gif
    assert open_gif(overlaid).size == (640, 480)


@pytest.mark.parametrize("max_steps", [150, pytest.param(3000, marks=pytest.mark.slow)])
def test_population_recording_equals_individual_recordings(mario_directory, max_steps):
    policy = popjax.load(mario_directory)
    policy = replace_weights(policy, policy.weights, max_steps=max_steps)
    members, _ = replays._load_generation(mario_directory, UserObjects())
    batched_x = make_recorder(policy, 1, members).record_final_step().episode_state.env_state.player.x
    individual_x = [
        make_recorder(policy, 1, row[None]).record_final_step().episode_state.env_state.player.x[0]
        for row in members
    ]
    assert len(set(individual_x)) > 3
    np.testing.assert_array_equal(batched_x, individual_x)


def test_population_replay_does_not_modify_run_directory(mario_directory, tmp_path):
    original_files = read_files(mario_directory)
    replay = popjax.replay(mario_directory, population=True, max_steps=20)
    assert "40 members" in replay.caption
    assert open_gif(replay).n_frames == 21
    assert read_files(mario_directory) == original_files

    copy_directory = tmp_path / "copy"
    shutil.copytree(mario_directory, copy_directory, ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(FileNotFoundError, match="checkpoint"):
        popjax.replay(copy_directory, population=True)
    with pytest.raises(ValueError, match="run directory"):
        popjax.replay(mario_directory / "policy.safetensors", population=True)


def test_idle_mario_replay_is_truncated(mario_directory):
    policy = popjax.load(mario_directory)
    replay = popjax.replay(replace_weights(policy, 0 * policy.weights), level=1, difficulty=0)
    assert replay.steps > 10 * rendering.IDLE_STEP_COUNT
    assert open_gif(replay).n_frames <= rendering.IDLE_STEP_COUNT + 2


@pytest.mark.optimized
def test_long_episode_is_subsampled(cartpole_run, monkeypatch):
    monkeypatch.setattr(rendering, "MAX_IMAGE_COUNT", 50)
    policy = make_linear_policy(cartpole_run.policy, [0.1, 0.3, 3, 1])
    replay = popjax.replay(policy, level=1, max_steps=1_000_000)
    assert replay.score == 1_000_000
    assert open_gif(replay).n_frames <= 50
    assert "times the speed" in replay.caption


def test_non_finite_policy_is_replayed(cartpole_run):
    replay = popjax.replay(replace_weights(cartpole_run.policy, np.nan * cartpole_run.policy.weights))
    assert np.isnan(replay.score)
    assert "not finite" in replay.caption


def test_scene_tracks_tile_changes_and_sprites():
    tiles = np.zeros((ROW_COUNT, COLUMN_COUNT), np.uint8)
    tiles[5, :4] = Tile.BRICK, Tile.BRICK, Tile.COIN_BLOCK, Tile.POWER_UP_BLOCK
    tiles[9, [3, 9]] = tiles[6, 3] = Tile.COIN
    level, expected = Level(tiles, np.zeros((0, 4), int), 300), tiles.copy()
    expected[5, 1:3], expected[9, 3] = (Tile.EMPTY, Tile.STONE), Tile.EMPTY
    state = jax.device_get(make_initial_state(0, MarioParams(pack_levels([level]), 0)))

    def make_player_at_column(column):
        return state.player.replace(x=np.float32(column * CELL_SIZE), y=np.float32(10 * CELL_SIZE - 1))

    make_scene = SceneBuilder(level)
    np.testing.assert_array_equal(make_scene(state.replace(player=make_player_at_column(1))).tiles, tiles)
    kinds = np.where(np.arange(len(Kind)) == Kind.SPIKY, 1 << 31, 0).astype(np.uint32)
    sprites = state.sprites.replace(kinds=kinds, present=kinds.max(), winged=kinds.max())
    terrain = Terrain(*pack_terrain(expected))
    scene = make_scene(state.replace(player=make_player_at_column(6), terrain=terrain, sprites=sprites))
    np.testing.assert_array_equal(scene.tiles, expected)
    (figure,) = scene.sprites
    assert (figure.kind, figure.winged, figure.dying) == (Kind.SPIKY, True, False)


@pytest.mark.parametrize(("input_size", "cell"), [(21, [0, 1, 0]), (53, [0, 0, 1]), (101, [0, 0, 1])])
def test_sensor_grids_invert_observation_layout(input_size, cell):
    assert np.argwhere(get_sensor_grids(np.eye(input_size)[1])).tolist() == [cell]


def test_replay_renders_html_and_saves(cartpole_run, tmp_path):
    replay = cartpole_run.replay(max_steps=10)
    assert '<img src="data:image/gif;base64,R0lGOD' in replay._repr_html_()
    assert replay.save(tmp_path / "é t.GIF").read_bytes() == replay.gif


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"best": 0}, "best must be from 1"),
        ({"worst": 10**9}, "worst must be from 1"),
        ({"level": 0}, "level must be from 1"),
        ({"level": 1.5}, "level must be an integer"),
        ({"level": 1, "best": 3}, "one of level, best and worst"),
        ({"population": True, "best": 3}, "population goes with"),
        ({"population": True}, "population is drawn for mario"),
        ({"overlay": True}, "overlay is drawn for mario"),
        ({"difficulty": 3}, "difficulty is a setting of mario"),
        ({"device": "tpu"}, "device must be"),
        ({"out": "policy.safetensors"}, "must end in .gif"),
        ({"out": "missing/a.gif"}, "no directory"),
        ({"out": "checkpoints"}, "is a directory"),
    ],
)
def test_invalid_argument_is_rejected_before_rollout(cartpole_run, monkeypatch, options, message):
    monkeypatch.chdir(cartpole_run.folder)
    monkeypatch.setattr(rendering, "Recorder", None)
    monkeypatch.setattr(replays, "Evaluator", None)
    with pytest.raises((ValueError, OSError), match=message):
        cartpole_run.replay(**options)


def test_env_without_renderer_is_rejected(cartpole_run):
    with pytest.raises(ValueError, match="has no drawing"):
        cartpole_run.replay(env=CartPole())


def test_replay_command_writes_gif(cli, cartpole_run, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))

    options = "--level", 2, "--max-steps", 5, "--out", "a b.gif"
    succeeded = cli("replay", cartpole_run.folder, *options, cwd=tmp_path)
    assert succeeded.stdout == "Test episode 2: score 5.0 in 5 steps\nWrote a b.gif\n"
    assert Image.open(tmp_path / "a b.gif").n_frames == 6
    failed = cli("replay", "a b.gif", cwd=tmp_path)
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
    assert "not a policy file" in failed.stderr
