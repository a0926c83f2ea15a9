"""Rollouts from low-rank factors, against rollouts of the same members' materialized weights."""

import dataclasses
from pathlib import Path

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import popjax
import popjax_envs
from popjax.backends.cpu_kernel.executors import SplitKernelExecutor
from popjax.backends.lanes.low_rank import LowRankRollout
from popjax.backends.selection import make_rollout
from popjax.backends.xla.executors import MatmulExecutor, ScanExecutor
from popjax.policies import GRU, MLP, Normalized, Sampled
from popjax.rollout.population_reader import PopulationReader
from popjax.rollout.sampling import sample_evaluation_episodes
from popjax.strategies import OpenES
from popjax.utils.fingerprints import iterate_equations
from tests.runs import assert_same_run

CARTPOLE, KEY = popjax_envs.CartPole(max_steps=60), jax.random.key(0)
NETWORK = MLP((64, 64))
RUN_SETTINGS = {"strategy": "open-es", "rank": 1, "hidden": (64, 64), "population": 32, "episodes": 1}
RUN_SETTINGS |= {"init_scale": 0.1, "normalize": True, "validate_every": 2, "progress": False}


def compute_scores(trainer, rollout, indices=None):
    """Returns the first generation's scores on two episodes, for the members at `indices` or for all."""
    strategy = trainer.strategy
    reader = PopulationReader(strategy.member, gather_factors=strategy.gather_factors)
    mean = 0.3 * np.random.default_rng(0).standard_normal(trainer.actor.weight_count, np.float32)

    @popjax.jit
    def run_rollout(params):
        members, _ = strategy.ask(KEY, strategy.init(KEY, mean))
        episodes = sample_evaluation_episodes(rollout.spec.env, KEY, params, 2)
        if indices is None:
            return rollout(params, members, episodes, reader)
        return rollout(params, (members, jnp.asarray(indices)), episodes, reader.make_shard_reader())

    return jax.device_get(run_rollout(trainer.params))


def replace_executor(rollout, executor):
    return dataclasses.replace(
        rollout, execution_plan=dataclasses.replace(rollout.execution_plan, executor=executor)
    )


def test_generation_matches_materialized_members():
    """The lanes are refilled, and the second generation has normalization statistics."""
    strategy = OpenES(70, sigma=0.05, rank=2)
    trainer = popjax.Trainer(CARTPOLE, Normalized(NETWORK), strategy, episodes=1, init_scale=0.1)
    assert isinstance(trainer.rollout, LowRankRollout)
    reference = popjax.Trainer(CARTPOLE, Normalized(NETWORK), strategy, episodes=1, backend="cpu-kernel")
    assert not isinstance(reference.rollout, LowRankRollout)

    step = popjax.jit(trainer.step)
    state, _ = step(trainer.init(KEY))
    (actual_state, actual), (expected_state, expected) = step(state), popjax.jit(reference.step)(state)
    assert len(np.unique(expected.fitness)) > 10
    np.testing.assert_array_equal(actual.fitness, expected.fitness)
    np.testing.assert_allclose(
        actual_state.strategy_state.mean, expected_state.strategy_state.mean, atol=1e-6
    )


def test_rollout_forms_no_matrix_for_each_member():
    trainer = popjax.Trainer(CARTPOLE, NETWORK, OpenES(70, rank=1), episodes=1)
    jaxpr = jax.make_jaxpr(trainer.step)(jax.eval_shape(trainer.init, KEY)).jaxpr
    shapes = {var.aval.shape for equation in iterate_equations(jaxpr) for var in equation.outvars}
    assert {shape for shape in shapes if shape[-2:] == (64, 64)} == {(64, 64)}
    assert {shape for shape in shapes if trainer.actor.weight_count in shape} == {
        (trainer.actor.weight_count,)
    }


@pytest.mark.parametrize(
    ("network", "rank", "episode_count", "is_factored"),
    [
        (MLP(), 1, 1, False),
        (NETWORK, None, 1, False),
        (NETWORK, 4, 1, True),
        (NETWORK, 64, 1, False),
        (NETWORK, 1, 8, False),
        (MLP((128, 128)), 1, 8, True),
    ],
)
def test_factors_are_used_only_where_they_are_faster(network, rank, episode_count, is_factored):
    trainer = popjax.Trainer(CARTPOLE, network, OpenES(rank=rank), episodes=episode_count)
    assert isinstance(trainer.rollout, LowRankRollout) == is_factored


def test_memory_estimate_counts_factors_instead_of_weights():
    trainer = popjax.Trainer(CARTPOLE, MLP((1024, 1024)), OpenES(100_000, rank=1), episodes=1)
    assert trainer.rollout.estimate_bytes(1) < 2e8


@pytest.mark.slow
@pytest.mark.parametrize("executor", [MatmulExecutor(5), ScanExecutor(16), SplitKernelExecutor(8)], ids=repr)
def test_executors_match_materialized_members(executor):
    arguments = CARTPOLE, Sampled(GRU((32, 32))), OpenES(14, rank=2)
    trainer, reference = (
        popjax.Trainer(*arguments, backend="xla"),
        popjax.Trainer(*arguments, backend="cpu-kernel"),
    )
    actual = compute_scores(trainer, replace_executor(trainer.rollout, executor))
    np.testing.assert_array_equal(actual.steps, compute_scores(reference, reference.rollout).steps)


@pytest.mark.slow
def test_returns_are_independent_of_devices_and_shards():
    """Pendulum's returns expose any difference in rounding."""
    trainer = popjax.Trainer(gymnax.make("Pendulum-v1"), NETWORK, OpenES(600, rank=1), episodes=2)
    expected, spec = compute_scores(trainer, trainer.rollout).returns, trainer.rollout.spec
    for indices in [7], range(0, 600, 7):
        rollout = make_rollout(spec, max(2, len(indices)), 2, "cpu", "xla")
        actual = compute_scores(
            trainer, rollout.adapt_to_shard(len(indices), trainer.execution_plan), indices
        )
        np.testing.assert_array_equal(actual.returns, expected[list(indices)])


@pytest.mark.slow
def test_mario_kernel_matches_materialized_members():
    trainer = popjax.Trainer(
        popjax_envs.Mario(seeds=[1, 2]), NETWORK, OpenES(8, rank=1), episodes=2, patience=50
    )
    assert isinstance(trainer.rollout.execution_plan.executor, SplitKernelExecutor)
    spec = dataclasses.replace(trainer.rollout.spec, low_rank_layout=None)
    expected = compute_scores(trainer, make_rollout(spec, 8, 2, "cpu", "auto"))
    np.testing.assert_array_equal(compute_scores(trainer, trainer.rollout).returns, expected.returns)


@pytest.mark.slow
def test_run_learns_and_resumes_exactly(tmp_path):
    run = popjax.train("cartpole", out=tmp_path / "whole", generations=8, target=1000, **RUN_SETTINGS)
    assert run.history["validation"].max() > 200
    popjax.train("cartpole", out=tmp_path / "resumed", generations=4, target=1000, **RUN_SETTINGS)
    popjax.resume(tmp_path / "resumed", generations=8, progress=False)
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


@pytest.mark.slow
def test_sweep_matches_single_run(tmp_path):
    settings = RUN_SETTINGS | {"generations": 4, "target": 1000}
    del settings["rank"]
    swept = popjax.sweep("cartpole", {"rank": [1, "full"]}, seeds=1, out=tmp_path / "sweep", **settings)
    popjax.train("cartpole", rank=1, out=tmp_path / "single", **settings)
    assert_same_run(Path(swept.table["folder"][0]), tmp_path / "single")
