"""Runs with `fitness`, `alive_bonus`, `env_options` and `randomize`."""

import json

import jax
import numpy as np
import pytest

import popjax
from popjax.config.resolution import resolve_settings
from popjax.config.settings import merge_settings
from tests.runs import assert_same_run

SETTINGS = {"strategy": "open-es", "policy": "linear", "population": 16, "episodes": 2, "sigma": 0.5}
SETTINGS |= {"max_steps": 50, "validate_every": 2, "backend": "xla", "progress": False}


def minimize_return(scores, weights):
    return -scores.returns.mean(axis=1)


def draw_length(key, params):
    return params.replace(length=jax.random.uniform(key, minval=1, maxval=4))


FUNCTIONS = {"fitness": minimize_return, "randomize": draw_length}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("objectives") / "run"
    return popjax.train(
        "cartpole", out=out, generations=6, env_options="force_mag=20", **FUNCTIONS, **SETTINGS
    )


def test_function_selects_and_the_scores_stay_the_returns(run):
    history, result = run.history, json.loads((run.folder / "result.json").read_text())
    np.testing.assert_allclose(history["best_fitness"], -history["worst"])
    np.testing.assert_allclose(history["validation_fitness"], -history["validation"], rtol=1e-6)
    assert result["mean"] < 8  # A random policy lasts about 15 steps.
    assert result["validation"] == history["validation"].min()
    assert result["fitness"] == pytest.approx(-result["mean"])
    assert "fitness (minimize_return) -" in str(run)


def test_report_has_nominal_and_randomized_scores(run):
    result = json.loads((run.folder / "result.json").read_text())
    labels = result["params"], result["randomized"]["params"], result["validation_params"]
    assert labels == ("nominal", "randomized", "randomized")
    assert result["mean"] < result["randomized"]["mean"]  # A longer pole falls more slowly.
    assert "with nominal params" in str(run)
    assert "with randomized params" in str(run)

    policy = popjax.load(run.folder)
    assert policy.test(backend="xla").mean == result["mean"]
    assert policy.test(backend="xla", env_options="length=4").mean > result["mean"]
    assert policy.test(backend="xla", randomize=draw_length).randomized.mean == result["randomized"]["mean"]


def test_resume_needs_the_same_functions_and_repeats_the_run(run, tmp_path):
    keywords = {"generations": 3, "env_options": {"force_mag": 20}, **FUNCTIONS, **SETTINGS}
    directory = popjax.train("cartpole", out=tmp_path / "run", **keywords).folder
    others = {
        "fitness": lambda scores, _: scores.returns[:, 0],
        "randomize": lambda _, p: p.replace(length=1.0),
    }
    for name, other in others.items():
        with pytest.raises(ValueError, match=f"needs the {name} function"):
            popjax.resume(directory, **FUNCTIONS | {name: None})
        with pytest.raises(ValueError, match=f"{name} is not the object"):
            popjax.resume(directory, **FUNCTIONS | {name: other})
    popjax.resume(directory, generations=6, progress=False, **FUNCTIONS)
    assert_same_run(directory, run.folder)


@pytest.mark.slow
@pytest.mark.parametrize("env", ["cartpole", "gymnasium:CartPole-v1"])
def test_function_reads_summaries(env, tmp_path):
    def move_right(scores, weights):
        return scores.summaries["last"][..., 0].mean(axis=1)

    keywords = {"fitness": move_right, "summaries": {"last": lambda step: step.observation[:2]}}
    run = popjax.train(env, out=tmp_path, generations=6, **SETTINGS | keywords | {"backend": "auto"})
    assert run.result.fitness == pytest.approx(run.result.details["summaries"]["last"][0], rel=1e-4)
    assert run.result.fitness > 0.05
    assert "mean summaries: last [" in str(run)
    with pytest.raises(ValueError, match="summaries is not the object"):
        popjax.resume(run, generations=8, summaries={"last": lambda step: step.observation[2:]})


def test_a2c_drops_a_default_objective_and_rejects_a_given_one():
    overrides = {"env": "cartpole", "strategy": "a2c"}
    assert resolve_settings(overrides, {"alive_bonus": 1}).alive_bonus is None
    assert "fitness" not in merge_settings({"strategy": "ars", "fitness": "min"}, overrides)
    with pytest.raises(ValueError, match="fitness = min shapes the selection of members; a2c has none"):
        resolve_settings(overrides | {"fitness": "min"})


@pytest.mark.slow
def test_sweep_over_objectives_and_ranges_continues(tmp_path):
    cases = [
        {"fitness": "min"},
        {"fitness": minimize_return},
        {"randomize": {"length": (1, 2)}, "alive_bonus": 1},
    ]
    for generation_count in 2, 3:
        sweep = popjax.sweep(
            "cartpole", cases, seeds=1, out=tmp_path, generations=generation_count, **SETTINGS
        )
    assert len(list(tmp_path.iterdir())) == 3
    assert sweep.table["fitness"].tolist()[:2] == ["min", "minimize_return"]
    assert sweep.table["test_fitness"].notna().tolist() == [True, True, False]
    assert sweep.table["randomized_score"].notna().tolist() == [False, False, True]
    assert sweep.history["best_fitness"].tolist()[-3:] == [0, 0, 0]  # CartPole's whole reward is the bonus.


@pytest.mark.slow
def test_a2c_resumes_on_randomized_params(tmp_path):
    settings = {"strategy": "a2c", "randomize": "length=0.25..1", "updates": 2, "progress": False}
    expected = popjax.train("cartpole", out=tmp_path / "expected", generations=3, **settings)
    actual = popjax.train("cartpole", out=tmp_path / "actual", generations=2, **settings)
    popjax.resume(actual.folder, generations=3, progress=False)
    assert_same_run(actual.folder, expected.folder)
