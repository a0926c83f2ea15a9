"""Parsing, validation and defaults of settings."""

import re

import pytest
from hypothesis import given, strategies as st

from popjax.config.resolution import resolve_settings
from popjax.config.settings import merge_settings, normalize_keys
from popjax.envs.mario.task import TRAINING_SEEDS, VALIDATION_SEEDS
from popjax.envs.resolution import make_task
from popjax.storage.config_file import read_config, write_config
from popjax.training.context import resolve_arguments
from popjax.training.stopping import get_next_validation
from popjax_envs.mario.sensors import GRID_SIZES
from popjax_envs.mario.state import MAX_DIFFICULTY, MAX_FRAMES, MAX_LEVELS


def make_settings(env="mario", **overrides):
    return resolve_settings(normalize_keys({"env": env, **overrides}))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"env": "maroi"}, "did you mean 'mario'"),
        ({"strategy": "cma-ez"}, "did you mean 'cma-es'"),
        ({"sensors": "x"}, "choose from small, medium, large"),
        ({"populaton": 5}, "did you mean 'population'"),
        ({"population": 1}, "population = 1"),
        ({"population": 2.5}, "population = 2.5"),
        ({"episodes": True}, "episodes = True"),
        ({"sigma": "nan"}, "sigma = 'nan'"),
        ({"sigma": 0}, "sigma = 0"),
        ({"generations": 0}, "generations = 0"),
        ({"seed": 2**32}, "seed = "),
        ({"hidden": "10,0"}, "hidden = 0"),
        ({"hidden": "64x64"}, "with commas"),
        ({"generations": "1.25e1"}, "generations = 12.5"),
        ({"env": "pole.toml"}, "--config FILE"),
        ({"level_seeds": "9..1"}, "is empty"),
        ({"level_seeds": "1..9999999999999999999999"}, "at most"),
        ({"level_seeds": []}, "level_seeds"),
        ({"difficulty": MAX_DIFFICULTY + 1}, "difficulty = "),
        ({"max_steps": MAX_FRAMES + 1}, f"max_steps = {MAX_FRAMES + 1}"),
        ({"evaluations": 5}, "less than one generation"),
        ({"env": "cartpole", "sensors": "small"}, "sensors is a setting of mario"),
    ],
)
def test_invalid_setting_raises_one_line_error(overrides, message):
    with pytest.raises(ValueError, match=re.escape(message)) as error:
        resolve_arguments(None, None, {"env": "mario"} | overrides)
    assert "\n" not in str(error.value)


def test_python_literals_are_parsed():
    parsed = make_settings(evaluations="2.5e6", hidden="(32, 16)", train_difficulties="[1,2]")
    assert parsed == make_settings(evaluations=2_500_000, hidden=(32, 16), train_difficulties=(1, 2))


def test_mario_evaluation_sets_share_one_shape():
    task = make_task(make_settings(validation_episodes=5))
    evaluation_sets = task.get_validation_set(), task.get_test_set(1), task.get_test_set(37)
    assert [evaluation_set.episode_count for evaluation_set in evaluation_sets] == [5, 1, 37]
    assert len({len(evaluation_set.resolved_env.params.levels) for evaluation_set in evaluation_sets}) == 1


def test_limits_match_mario_environment():
    assert all(
        make_settings(sensors=name, difficulty=MAX_DIFFICULTY, max_steps=MAX_FRAMES) for name in GRID_SIZES
    )


def test_budget_replaces_preset_stop_rules_but_target_does_not():
    assert (make_settings(generations=5).seconds, make_settings("cartpole", seconds=5).target) == (None, None)
    assert make_settings(target=2000).generations == make_settings().generations


def test_defaults_depend_on_other_settings():
    assert make_settings(difficulty=2).train_difficulties == (2,)
    assert make_settings(curriculum=True).train_difficulties == tuple(range(MAX_DIFFICULTY + 1))
    assert make_settings(level_seeds="-2, 5..7").level_seeds == (-2, 5, 6, 7)
    assert make_settings("cartpole", max_steps=3000).target == 3000


@given(
    st.fixed_dictionaries(
        {},
        optional={
            "sigma": st.floats(1e-9, 10),
            "hidden": st.lists(st.integers(1, 99), max_size=3),
            "difficulty": st.integers(0, MAX_DIFFICULTY),
            "curriculum": st.booleans(),
            "target": st.floats(0, 5000),
            "seconds": st.floats(1, 1e6),
            "level_seeds": st.lists(st.integers(-(2**31), 2**31 - 1), min_size=1, max_size=4),
        },
    )
)
def test_config_file_round_trips(tmp_path_factory, overrides):
    path = tmp_path_factory.mktemp("config") / "config.toml"
    write_config(path, make_settings(**overrides))
    assert resolve_settings(read_config(path)) == make_settings(**overrides)


@given(st.integers(0, 10**6), st.integers(1, 100))
def test_validation_schedule_is_independent_of_call_boundaries(generation, interval):
    settings = make_settings(validate_every=interval)
    next_validation = get_next_validation(settings, generation)
    assert generation < next_validation <= generation + max(interval, generation / 8)
    assert get_next_validation(settings, next_validation - 1) == next_validation


def test_training_validation_and_test_seeds_are_disjoint():
    assert MAX_LEVELS < VALIDATION_SEEDS[0] < VALIDATION_SEEDS[-1] < TRAINING_SEEDS[0]


def test_training_levels_are_resampled_at_fixed_interval():
    task = make_task(make_settings())
    initial, before_refresh, after_refresh = (
        task.get_training_env(generation).params.levels.collision for generation in (0, 255, 256)
    )
    assert (initial == before_refresh).all()
    assert initial.shape == after_refresh.shape
    assert (initial != after_refresh).any(axis=1).all()


def test_new_setting_replaces_stored_env_option_of_same_name():
    stored = {"env": "mario", "env_options": {"start_mode": 0, "max_steps_in_episode": 9}}
    merged = merge_settings(stored, {"start_mode": 1})
    assert (merged["start_mode"], merged["env_options"]) == (1, {"max_steps_in_episode": 9})


@pytest.mark.parametrize(
    ("overrides", "expected"), [({}, 0), ({"hidden": 32}, None), ({"policy": "gru"}, None)]
)
def test_inferred_init_scale_applies_only_to_inferred_policy(overrides, expected):
    inferred = {"policy": "linear", "strategy": "ars", "with": {"ars": {"init_scale": 0}}}
    assert resolve_settings({"env": "gymnasium:Ant-v5", **overrides}, inferred).init_scale == expected


@pytest.mark.parametrize(("encoding", "expected"), [(1, None), (2, 16)])
def test_config_with_encoding_1_gets_no_newer_defaults(encoding, expected):
    overrides = {"env": "gymnax:Breakout-MinAtar", "strategy": "deep-ga", "encoding": encoding}
    assert resolve_settings(overrides).mutations == expected
