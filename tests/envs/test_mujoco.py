"""Gymnasium's MuJoCo tasks: their defaults, and their returns against a plain loop."""

import gymnasium
import pytest

import popjax
from popjax.envs.resolution import find_adapter
from popjax.training.context import resolve_arguments


@pytest.mark.parametrize(
    ("env_id", "env_options", "expected"),
    [
        ("Hopper-v5", None, 1),
        ("Hopper-v5", {"healthy_reward": 3}, 3),
        ("Humanoid-v5", None, 5),
        ("HalfCheetah-v5", None, None),
        ("InvertedDoublePendulum-v5", None, None),  # Its bonus is the task.
    ],
)
def test_default_alive_bonus_is_that_of_the_walker(env_id, env_options, expected):
    settings, _, _ = resolve_arguments(f"gymnasium:{env_id}", None, {"env_options": env_options})
    assert (settings.strategy, settings.policy, settings.alive_bonus) == ("ars", "linear", expected)


def test_rescaled_reward_gets_no_alive_bonus():
    env = gymnasium.wrappers.TransformReward(gymnasium.make("Hopper-v5"), lambda reward: reward / 10)
    assert "alive_bonus" not in find_adapter(env=env).infer_settings("custom", env, None)


def test_policy_scores_the_same_in_a_plain_loop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"population": 4, "generations": 2, "max_steps": 20, "validation_episodes": 1, "test_episodes": 1}
    options = {"reset_noise_scale": 0}
    run = popjax.train("gymnasium:HalfCheetah-v5", env_options=options, out="run", progress=False, **sizes)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]  # MuJoCo has not written its log file.

    env, expected = gymnasium.make("HalfCheetah-v5", **options), 0
    observation, _ = env.reset(seed=0)
    for _ in range(20):
        observation, reward, *_ = env.step(run.policy.act(observation))
        expected += reward
    assert run.result.mean == pytest.approx(expected, abs=1e-3)
