"""`popjax.sweep`: its tables, resumption, and the batching of runs on the GPU kernel."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy import stats

import popjax
import popjax_envs
from popjax.api.sweeps.cases import assign_directories, plan_case
from popjax.backends import selection
from popjax.policies import Conv
from popjax.storage.config_file import read_config
from popjax.strategies import CMAES, OpenES
from popjax.training import context
from tests.runs import assert_same_run, list_checkpoints
from tests.toy import QuadraticRewardEnv

SETTINGS = {"generations": 4, "population": 16, "episodes": 2, "validate_every": 2, "progress": False}
VARY = {"sigma": [0.1, 1.0]}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return popjax.sweep("cartpole", VARY, seeds=3, out=tmp_path_factory.mktemp("sweep"), **SETTINGS)


def test_table_row_equals_separate_train_call(sweep, tmp_path):
    expected_rows = [[sigma, seed] for sigma in (0.1, 1) for seed in range(3)]
    assert sweep.table[["sigma", "seed"]].values.tolist() == expected_rows
    run = popjax.train("cartpole", sigma=1.0, seed=2, out=tmp_path, **SETTINGS)
    assert sweep.table.score.iloc[-1] == run.result.mean
    history = sweep.history.query("sigma == 1 and seed == 2")
    np.testing.assert_array_equal(history["mean"], run.history["mean"])


def test_new_seeds_and_float_settings_do_not_recompile(sweep, tmp_path, caplog):
    cases = [{"sigma": 0.7, "init_scale": 0.1}]
    with jax.log_compiles():
        other_sweep = popjax.sweep("cartpole", cases, seeds=[8, 9], out=tmp_path, **SETTINGS)
    assert len(other_sweep.table) == 2
    assert "Compiling" not in caplog.text


def test_summary_and_band_equal_students_t_interval(sweep):
    scores = sweep.table.query("sigma == 1").score
    expected = stats.ttest_1samp(scores, 0).confidence_interval()
    np.testing.assert_allclose(sweep.summary.loc[1, ["low", "high"]].astype(float), expected)

    band = sweep.plot().axes[0].collections[1].get_paths()[0].vertices
    expected = stats.ttest_1samp(sweep.history.query("sigma == 1 and generation == 4")["mean"], 0)
    final_bounds = band[band[:, 0] == 4, 1]
    np.testing.assert_allclose([final_bounds.min(), final_bounds.max()], expected.confidence_interval())


def test_repeated_sweep_resumes_only_unfinished_runs(sweep):
    (sweep.table.folder[4] / "result.json").unlink()
    finished_metrics = sweep.table.folder[0] / "metrics.csv"
    mtime = finished_metrics.stat().st_mtime_ns
    resumed = popjax.sweep("cartpole", VARY, seeds=3, out=sweep.folder, **SETTINGS)
    pd.testing.assert_frame_equal(resumed.table, sweep.table)
    assert finished_metrics.stat().st_mtime_ns == mtime
    with pytest.raises(ValueError, match="cannot resume with episodes = 3"):
        popjax.sweep("cartpole", VARY, seeds=3, out=sweep.folder, **SETTINGS | {"episodes": 3})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vary": {"sigma": [0.1, -1]}}, "sigma = -1"),
        ({"vary": {"sigma": 0.1}}, "list of values for sigma"),
        ({"vary": {"sigm": [1]}}, "did you mean 'sigma'"),
        ({"vary": {"seed": [1, 2]}}, "as `seeds`"),
        ({"vary": {"population": [16, 15]}, "strategy": "open-es"}, "population"),
        ({"seeds": [1, 1]}, "must all differ"),
        ({"seeds": range(10**12)}, "cases times seeds"),
    ],
)
def test_invalid_case_is_rejected_before_first_run(arguments, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        popjax.sweep("cartpole", out=tmp_path / "s", **arguments)
    assert not list(tmp_path.iterdir())


def test_vmap_over_strategy_hyperparameter():
    def compute_initial_fitness(sigma):
        trainer = popjax.Trainer(popjax_envs.CartPole(), strategy=CMAES(16, sigma), episodes=2)
        return trainer.step(trainer.init(jax.random.key(0)))[1].fitness

    sigmas = jnp.array([1e-20, 3.0])
    small_sigma_fitness, large_sigma_fitness = popjax.jit(jax.vmap(compute_initial_fitness))(sigmas)
    assert len(np.unique(small_sigma_fitness)) == 1 < len(np.unique(large_sigma_fitness))


def test_changed_user_object_is_rejected_on_resume(tmp_path):
    def make_objects(noise_std=0.0, activation=nn.tanh, learning_rate=0.1):
        strategy = OpenES(8, optimizer=optax.sgd(learning_rate))
        return {
            "env": QuadraticRewardEnv(noise_std=noise_std),
            "policy": nn.Sequential([nn.Dense(1), activation]),
            "strategy": strategy,
        }

    options = {"seeds": 1, "generations": 1, "out": tmp_path, "progress": False}
    expected = popjax.sweep(**make_objects(), **options).table
    pd.testing.assert_frame_equal(popjax.sweep(**make_objects(), **options).table, expected)
    changes = {
        "env": {"noise_std": 1.0},
        "policy": {"activation": nn.relu},
        "strategy": {"learning_rate": 9.0},
    }
    for name, change in changes.items():
        with pytest.raises(ValueError, match=f"{name} is not the object"):
            popjax.sweep(**make_objects(**change), **options)


def test_directory_name_of_network_object_keeps_its_stored_order(tmp_path):
    keywords = {"env": "gymnax:Breakout-MinAtar", "policy": Conv(hidden=(4,), channels=(2,))}
    (directory,) = assign_directories(tmp_path, [plan_case(keywords, ["policy"], None)])
    assert directory.name == "policy=conv_hidden_4_bias_true_channels_2_encoding_2-1"


def test_compile_seconds_are_reported_separately(sweep):
    first_row = sweep.table.iloc[0]
    stored_seconds = pd.read_csv(first_row.folder / "metrics.csv").seconds.iloc[-1]
    assert first_row.compile_seconds > 0
    assert first_row.seconds + first_row.compile_seconds == pytest.approx(stored_seconds)


def test_each_start_policy_has_separate_runs(sweep, tmp_path):
    starts = [popjax.load(directory) for directory in sweep.table.folder[[0, 5]]]
    options = SETTINGS | {"seeds": 1, "out": tmp_path / "varied"}
    table = popjax.sweep("cartpole", {"start": starts}, **options).table
    reordered = popjax.sweep("cartpole", {"start": starts[::-1]}, **options).table
    assert table.start.nunique() == 2
    pd.testing.assert_frame_equal(reordered[::-1].reset_index(drop=True), table)

    options["out"] = tmp_path / "fixed"
    popjax.sweep("cartpole", start=starts[0], **options)
    for other_start in starts[1], None:
        with pytest.raises(ValueError, match="cannot resume with this start"):
            popjax.sweep("cartpole", start=other_start, **options)


def test_sweep_with_encoding_1_can_add_seeds(tmp_path):
    popjax.sweep("cartpole", seeds=1, out=tmp_path, encoding=1, **SETTINGS)
    table = popjax.sweep("cartpole", seeds=2, out=tmp_path, **SETTINGS).table
    assert [read_config(directory / "config.toml")["encoding"] for directory in table.folder] == [1, 1]


KERNEL_SETTINGS = SETTINGS | {"backend": "gpu-kernel", "device": "cpu"}


@pytest.fixture
def batch_sizes(monkeypatch):
    """Records the number of runs in each batched call."""
    sizes, run_batch = [], context._run_generations_batched

    def record_size(runs):
        sizes.append(len(runs))
        return run_batch(runs)

    monkeypatch.setattr(context, "_run_generations_batched", record_size)
    return sizes


def test_batched_runs_equal_single_runs(tmp_path, batch_sizes):
    cases = [{"sigma": 0.1, "generations": 3}, {"sigma": 1.0}]
    table = popjax.sweep("cartpole", cases, seeds=2, out=tmp_path / "sweep", **KERNEL_SETTINGS).table
    assert set(batch_sizes) == {4}
    for index in 0, 3:
        settings = KERNEL_SETTINGS | cases[index // 2] | {"seed": index % 2}
        single_run = popjax.train("cartpole", out=tmp_path / str(index), **settings)
        assert_same_run(table.folder[index], single_run.folder)


def test_interrupted_batch_saves_every_run_and_resumes(tmp_path, monkeypatch):
    expected = popjax.sweep("cartpole", seeds=4, out=tmp_path / "reference", **KERNEL_SETTINGS).table
    call_counter, run_batch = itertools.count(), context._run_generations_batched

    def interrupt_third_call(runs):
        if next(call_counter) == 2:
            raise KeyboardInterrupt
        return run_batch(runs)

    monkeypatch.setattr(context, "_run_generations_batched", interrupt_third_call)
    with pytest.raises(KeyboardInterrupt):
        popjax.sweep("cartpole", seeds=4, out=tmp_path / "interrupted", **KERNEL_SETTINGS)
    assert [list_checkpoints(directory) for directory in (tmp_path / "interrupted").glob("*/seed-*")] == [
        {"1"}
    ] * 4
    actual = popjax.sweep("cartpole", seeds=4, out=tmp_path / "interrupted", **KERNEL_SETTINGS).table
    for directories in zip(actual.folder, expected.folder, strict=True):
        assert_same_run(*directories)


def test_runs_with_time_budget_are_not_batched(tmp_path, batch_sizes):
    table = popjax.sweep("cartpole", seeds=2, seconds=100, out=tmp_path, **KERNEL_SETTINGS).table
    assert (len(table), batch_sizes) == (2, [])


def test_stored_run_of_another_backend_is_not_batched_with_new_ones(tmp_path, monkeypatch, batch_sizes):
    popjax.sweep("cartpole", seeds=1, out=tmp_path, backend="cpu-kernel", **SETTINGS)
    # As on a GPU, "auto" selects the kernel.
    monkeypatch.setattr(selection, "validate_backend", lambda name: name or "gpu-kernel")
    table = popjax.sweep(
        "cartpole", seeds=5, out=tmp_path, device="cpu", **SETTINGS | {"generations": 6}
    ).table
    assert (table.generations.tolist(), set(batch_sizes)) == ([6] * 5, {4})
