"""`popjax.train` and `popjax.resume`, and the files that they write."""

import json
import logging
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from evosax.algorithms import SNES
from tensorboardX.proto.event_pb2 import Event

import popjax
import popjax_envs
from popjax.policies import MLP
from popjax.storage import checkpoint
from popjax.storage.config_file import read_config
from popjax.strategies import as_strategy
from popjax.training.context import RunContext
from popjax.training.validation import Validator
from tests.runs import assert_same_run
from tests.toy import QuadraticRewardEnv

SETTINGS = {"population": 11, "episodes": 3, "sigma": 0.1, "progress": False}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return popjax.train("cartpole", generations=30, out=tmp_path_factory.mktemp("é run") / "a b", **SETTINGS)


@pytest.fixture
def short_run_directory(tmp_path):
    return popjax.train("cartpole", generations=13, out=tmp_path / "short", **SETTINGS).folder


def test_cartpole_is_solved_with_default_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = popjax.train("cartpole", progress=False)
    assert (run.result.mean, run.result.episodes, run.stopped_by) == (500, 100, "target")
    assert run.folder.resolve().parent == tmp_path / "runs"


def test_run_directory_matches_run_object(run):
    stored_history = pd.read_csv(run.folder / "metrics.csv")
    pd.testing.assert_frame_equal(stored_history, run.history, check_dtype=False, rtol=1e-6)
    assert list(stored_history.generation) == list(range(1, 31))
    assert stored_history.seconds.is_monotonic_increasing
    frame_counts = np.diff(stored_history.frames, prepend=0)
    np.testing.assert_allclose(frame_counts, 11 * 3 * stored_history["mean"], rtol=1e-6)
    assert list(stored_history.dropna().generation) == [8, 16, 24, 30]
    np.testing.assert_array_equal(popjax.load(run.folder).weights, run.policy.weights)
    assert json.loads((run.folder / "result.json").read_text())["mean"] == run.result.mean
    config = tomllib.loads((run.folder / "config.toml").read_text())
    assert {"jax", "evosax", "popjax"} <= set(config["versions"])


def test_policy_is_selected_on_validation_and_scored_on_test_episodes(run):
    def compute_mean_return(episode_count, seed):
        env = popjax_envs.CartPole()
        scores = popjax.evaluate(env, run.policy.network, [run.policy.weights], episode_count, seed)
        return np.mean(scores.returns)

    assert compute_mean_return(2048, seed=1) >= run.history.validation.max() - 1e-3
    assert compute_mean_return(100, seed=0) == pytest.approx(run.result.mean)


def test_config_reproduces_run_despite_case_bom_and_crlf(run, tmp_path):
    text = (run.folder / "config.toml").read_text()
    text = text.replace("population", "Population").replace("cartpole", "CartPole")
    (tmp_path / "saved.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    repeated = popjax.train(config=tmp_path / "saved.toml", out=tmp_path / "b", progress=False)
    assert_same_run(repeated.folder, run.folder)


def test_builtin_objects_are_equivalent_to_names(run, tmp_path):
    repeated = popjax.train(popjax_envs.CartPole(), policy=MLP(), generations=30, out=tmp_path, **SETTINGS)
    assert repeated.settings == run.settings
    assert_same_run(repeated.folder, run.folder)


def test_resumed_run_equals_uninterrupted_run(run, short_run_directory):
    popjax.resume(short_run_directory, generations=30, progress=False)
    assert_same_run(short_run_directory, run.folder)
    popjax.resume(short_run_directory, progress=False)
    assert_same_run(short_run_directory, run.folder)


@pytest.mark.parametrize("name", ["hidden=[10]", "a**b?", "back\\slash", "gs:/bucket", "logs:", "caf\udce9"])
def test_run_resumes_from_directory_with_special_characters(run, tmp_path, name):
    short_run = popjax.train("cartpole", generations=13, out=tmp_path / name / "run", **SETTINGS)
    batches = []
    popjax.resume(short_run, generations=30, progress=False, callback=batches.append)
    assert batches[0].generation[0] == 14
    assert_same_run(short_run.folder, run.folder)
    assert [path.name for path in tmp_path.iterdir()] == [Path(name).parts[0]]


X64_SCRIPT = """
import sys
import numpy as np, popjax
from popjax.policies import MLP
from tests.toy import QuadraticRewardEnv
run = popjax.resume(popjax.train("cartpole", generations=2, out=sys.argv[1]), generations=20)
assert run.result.mean > 400
env = QuadraticRewardEnv(3, noise_std=1.0)
returns = np.asarray(popjax.evaluate(env, MLP(()), np.zeros((2, 2)), 4).returns)
assert (returns[0] == returns[1]).all() and len(set(returns[0])) == 4
"""


def test_train_and_resume_with_x64_and_rbg_prng(tmp_path):
    environ = os.environ | {"JAX_ENABLE_X64": "1", "JAX_DEFAULT_PRNG_IMPL": "rbg"}
    command = sys.executable, "-c", X64_SCRIPT, tmp_path
    assert subprocess.run(command, cwd=Path(__file__).parents[2], env=environ).returncode == 0


def test_evosax_instance_accepts_per_weight_step_size():
    snes = SNES(8, np.zeros(72, np.float32))
    strategy = as_strategy(snes, snes.default_params.replace(std_init=np.linspace(0.1, 0.3, 72)))
    context = RunContext.from_arguments("cartpole", None, {"strategy": strategy})
    assert context.settings.sigma == pytest.approx(0.2)


def truncate_content(content):
    return content[: len(content) // 2]


def flip_bits(content):
    """Flips several bits, because Orbax never reads some parts of its files."""
    flipped = bytearray(content)
    for index in range(5000, len(flipped), 1000):
        flipped[index] ^= 1
    return flipped


def erase_content(content):
    return b""


@pytest.mark.parametrize(
    ("corrupt", "generations", "first_rerun_generation"),
    [
        (truncate_content, [20], 14),
        (flip_bits, [20], 14),
        (erase_content, [20], 14),
        (truncate_content, [20, 13], 1),
    ],
)
def test_damaged_checkpoint_falls_back_with_warning(
    run, short_run_directory, corrupt, generations, first_rerun_generation, caplog
):
    popjax.resume(short_run_directory, generations=20, progress=False)
    for generation in generations:
        for path in filter(Path.is_file, (short_run_directory / "checkpoints" / str(generation)).rglob("*")):
            path.write_bytes(corrupt(path.read_bytes()))
    if first_rerun_generation == 1:  # Only an unfinished run restarts without a checkpoint.
        (short_run_directory / "result.json").unlink()
    batches = []
    with caplog.at_level(logging.WARNING, "popjax"):
        popjax.resume(short_run_directory, generations=30, progress=False, callback=batches.append)
    assert "20 is damaged" in caplog.text
    assert batches[0].generation[0] == first_rerun_generation
    assert_same_run(short_run_directory, run.folder)


def test_resume_rejects_incompatible_settings_without_writing(short_run_directory):
    config = short_run_directory / "config.toml"
    original_text = config.read_text()
    with pytest.raises(ValueError, match=r"sigma = 0\.5"):
        popjax.resume(short_run_directory, sigma=0.5)
    with pytest.raises(ValueError, match="already at generation 13"):
        popjax.resume(short_run_directory, generations=5)
    assert config.read_text() == original_text
    config.write_text(original_text.replace("population = 11", "population = 12"))
    with pytest.raises(ValueError, match="population = 12: the run was trained with 11"):
        popjax.resume(short_run_directory)


def test_checkpoint_of_later_format_raises(short_run_directory, monkeypatch):
    monkeypatch.setattr(checkpoint, "FORMAT", 0)
    with pytest.raises(ValueError, match="upgrade popjax"):
        popjax.resume(short_run_directory)


def test_existing_or_new_run_directory_is_rejected(run, tmp_path):
    with pytest.raises(FileExistsError, match="already holds a run"):
        popjax.train("cartpole", out=run.folder)

    def resume_concurrently(_):
        with pytest.raises(BlockingIOError, match="another run"):
            popjax.resume(tmp_path)

    new_run = popjax.train("cartpole", generations=1, out=tmp_path, callback=resume_concurrently, **SETTINGS)
    assert len(new_run.history) == 1


@pytest.mark.parametrize("in_notebook", [False, True])
def test_interrupt_saves_checkpoint(run, tmp_path, monkeypatch, in_notebook):
    def interrupt(rows):
        if rows.generation.iloc[-1] == 16:
            raise KeyboardInterrupt

    if in_notebook:
        monkeypatch.setitem(sys.modules, "ipykernel", None)
        interrupted = popjax.train("cartpole", generations=30, out=tmp_path, callback=interrupt, **SETTINGS)
        assert (interrupted.stopped_by, len(interrupted.history)) == ("interrupt", 16)
    else:
        monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
        with pytest.raises(KeyboardInterrupt):
            popjax.train("cartpole", generations=30, out=tmp_path, callback=interrupt, **SETTINGS)
    assert (tmp_path / "checkpoints" / "16").is_dir()
    assert_same_run(popjax.resume(tmp_path, progress=False).folder, run.folder)


def test_each_stop_rule_ends_run(tmp_path):
    def train_until(name, **rule):
        run = popjax.train("cartpole", out=tmp_path / name, **SETTINGS, **rule)
        assert run.stopped_by == name
        return run.history

    assert train_until("evaluations", evaluations=60).evaluations.iloc[-1] == 55
    assert len(train_until("seconds", seconds=1e-3)) == 1
    validation = train_until("target", target=100).validation.dropna()
    assert validation.iloc[:-1].lt(100).all()
    assert validation.iloc[-1] >= 100
    wins = train_until("goal", stop_at_goal=True, target=1000).wins
    assert list(wins > 0) == [False] * (len(wins) - 1) + [True]


def test_start_policy_is_copied_and_bounds_score_from_below(run, tmp_path):
    source = shutil.copy(run.folder / "policy.safetensors", tmp_path / "source.safetensors")
    started = popjax.train(
        "cartpole", start=str(source), generations=2, out=tmp_path / "a", **SETTINGS | {"sigma": 50}
    )
    assert started.result.mean >= run.result.mean
    source.unlink()
    repeated = popjax.train(config=started.folder / "config.toml", out=tmp_path / "b", progress=False)
    assert_same_run(repeated.folder, started.folder)
    with pytest.raises(ValueError, match="start has hidden"):
        popjax.train("cartpole", start=run, hidden=4, out=tmp_path / "c")
    assert not (tmp_path / "c").exists()


def test_env_object_trains_and_resumes(tmp_path):
    popjax.train(QuadraticRewardEnv(), generations=10, out=tmp_path, **SETTINGS)
    with pytest.raises(ValueError, match="pass it as `env`"):
        popjax.resume(tmp_path, generations=40)
    assert (
        popjax.resume(tmp_path, env=QuadraticRewardEnv(), generations=40, progress=False).result.mean > -1e-3
    )


def test_failure_of_every_member_raises(tmp_path):
    with pytest.raises(FloatingPointError, match="every member failed in generation 1"):
        popjax.train(QuadraticRewardEnv(nan_threshold=-5.0), out=tmp_path, **SETTINGS)


def test_tensorboard_log_contains_every_generation(tmp_path):
    history = popjax.train("cartpole", generations=5, tensorboard=True, out=tmp_path, **SETTINGS).history
    (path,) = (tmp_path / "tensorboard").iterdir()
    records, best_scores = path.read_bytes(), {}
    while records:  # A TFRecord is a length, its checksum, an event and its checksum.
        end = 12 + int.from_bytes(records[:8], "little")
        event, records = Event.FromString(records[12:end]), records[end + 4 :]
        for value in event.summary.value:
            if value.tag == "best":
                best_scores[event.step] = value.simple_value
    assert best_scores == pytest.approx(dict(zip(history.generation, history.best, strict=True)))


@pytest.mark.slow
def test_mario_curriculum_advances_after_each_win(tmp_path):
    settings = {"level_seeds": 3, "curriculum": True, "episodes": 1, "population": 100, "progress": False}
    run = popjax.train("mario", generations=40, out=tmp_path / "reference", **settings)
    history = run.history
    assert history.difficulty.iloc[-1] > 0
    assert list(history.difficulty) == list((history.wins > 0).cumsum().shift(fill_value=0).clip(upper=20))
    assert "1 of their seeds were trained on" in run.result.title
    details = run.result.details
    assert details["runner"] == pytest.approx(1769.87, abs=0.01)
    assert details["win_rate"] + sum(details["deaths"].values()) == pytest.approx(1)


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "open-es", "policy": "gru", "sample": True, "normalize": True, "optimizer": "SGD"},
        {"strategy": "evosax:simple-ga", "policy": "linear"},
    ],
    ids=lambda options: options["strategy"],
)
def test_other_strategies_and_policies_resume_exactly(options, tmp_path):
    settings = {"population": 16, "episodes": 2, "validate_every": 3, "progress": False} | options
    reference = popjax.train("cartpole", generations=10, out=tmp_path / "reference", **settings)
    config_path = reference.folder / "config.toml"
    popjax.train(config=config_path, generations=4, out=tmp_path / "resumed", progress=False)
    resumed = popjax.resume(tmp_path / "resumed", generations=10, progress=False)
    assert resumed.history.drop(columns="seconds").equals(reference.history.drop(columns="seconds"))
    np.testing.assert_array_equal(popjax.load(resumed.folder).weights, reference.policy.weights)
    assert reference.replay(best=100).score == reference.result.max


def test_finished_run_without_checkpoints_is_not_overwritten(tmp_path):
    popjax.train("cartpole", generations=3, out=tmp_path, progress=False)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(FileNotFoundError, match="would overwrite its results"):
        popjax.resume(tmp_path, generations=1)

    with (tmp_path / "config.toml").open("a") as config:
        config.write("init_scale = 0.5\n")
    assert read_config(tmp_path / "config.toml")["init_scale"] == 0.5


def test_error_during_validation_saves_checkpoint(tmp_path, monkeypatch):
    settings = {"population": 13, "validate_every": 2, "generations": 5, "progress": False}
    popjax.train("cartpole", out=tmp_path / "reference", **settings)
    with monkeypatch.context() as patch:
        patch.setattr(Validator, "validate_state", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            popjax.train("cartpole", out=tmp_path / "failed", **settings)
    assert (tmp_path / "failed" / "checkpoints" / "2").exists()
    popjax.resume(tmp_path / "failed", progress=False)
    assert_same_run(tmp_path / "reference", tmp_path / "failed")
