"""Mario on the lane back ends."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import popjax
import popjax_envs
from popjax.backends.xla.executors import ScanExecutor
from popjax.envs.mario.task import BENCHMARK_AGENT, make_runner_weights
from popjax.rollout.sampling import attach_action_seeds
from popjax.strategies import CMAES
from popjax.training.generations import run_generations
from popjax.utils.fingerprints import iterate_equations
from popjax_envs.mario import Outcome
from popjax_envs.mario.state import MAX_DIFFICULTY

pytestmark = pytest.mark.optimized

RUNNER = make_runner_weights(53)


def make_shooter_weights():
    """Returns a policy that holds right, and presses jump and run when the Runner would jump."""
    weights = RUNNER.copy()
    output_kernel = weights[530:].reshape(10, 5)
    output_kernel[0, 4], output_kernel[1, 4] = 0, 1
    return weights


def evaluate_baselines(difficulty):
    env = popjax_envs.Mario(difficulty=difficulty, seeds=range(1, 1001))
    return jax.device_get(popjax.evaluate(env, BENCHMARK_AGENT, [RUNNER, make_shooter_weights()]))


def test_runner_matches_published_scores():
    means = [evaluate_baselines(difficulty).returns[0].mean() for difficulty in (0, 3, 5, 10)]
    np.testing.assert_allclose(means, [4282.25, 2065.21, 1769.87, 1395.34], atol=0.01)


def test_baselines_match_java_reference_on_every_level(java_levels):
    scores = jax.tree.map(lambda *parts: np.hstack(parts), *map(evaluate_baselines, (0, 3, 5, 10)))
    np.testing.assert_allclose(scores.returns, java_levels["baseline_x"][:2], rtol=0, atol=0.01)
    np.testing.assert_array_equal(scores.steps + 1, java_levels["baseline_frames"][:2])
    np.testing.assert_array_equal(
        scores.info["outcome"] == Outcome.WON, java_levels["baseline_status"][:2] == 1
    )


def test_sprite_table_does_not_overflow_at_max_difficulty():
    assert not evaluate_baselines(MAX_DIFFICULTY).info["overflows"].any()


@pytest.fixture(scope="module")
def population():
    return RUNNER + 0.15 * np.random.default_rng(0).normal(size=(7, 580)).astype(np.float32)


@pytest.mark.slow
def test_scores_match_reference_scan_and_scan_executor(population):
    env = popjax_envs.Mario(difficulty=10, seeds=range(1, 6), max_steps=400)
    params = env.default_params

    def run_episode(weights, level):
        def run_step(carry, _):
            obs, state, is_active = carry
            buttons = jnp.tanh(obs @ weights[:530].reshape(53, 10)) @ weights[530:].reshape(10, 5) > 0
            obs, state, reward, is_done, _ = env.step_env(None, state, buttons, params)
            return (obs, state, is_active & ~is_done), (reward * is_active, is_active)

        state = env.batched_env.init_first_decision_state(level, params)
        return jax.tree.map(jnp.sum, jax.lax.scan(run_step, (env.get_obs(state), state, True), length=400)[1])

    unoptimized = {"compiler_options": {"xla_backend_optimization_level": 0}}  # Optimizing takes a minute.
    returns, steps = jax.jit(jax.vmap(run_episode), **unoptimized)(
        population.repeat(5, axis=0), np.tile(np.arange(5), 7)
    )
    kernel_scores = popjax.evaluate(env, BENCHMARK_AGENT, population)
    np.testing.assert_allclose(np.ravel(kernel_scores.returns), returns, atol=0.01)
    np.testing.assert_array_equal(np.ravel(kernel_scores.steps), steps)

    rollout = use_scan_executor(
        popjax.Trainer(env, BENCHMARK_AGENT, CMAES(population=7)), lane_count=24
    ).rollout
    scores = jax.jit(rollout, **unoptimized)(
        params, population, attach_action_seeds(jax.random.key(0), jnp.arange(5))
    )
    jax.tree.map(np.testing.assert_array_equal, scores, kernel_scores)


def use_scan_executor(trainer, lane_count):
    plan = dataclasses.replace(
        trainer.rollout.execution_plan, devices=(jax.devices()[0],), executor=ScanExecutor(lane_count)
    )
    trainer.rollout = dataclasses.replace(trainer.rollout, execution_plan=plan)
    return trainer


def test_training_lowers_for_cuda_without_callbacks_or_loops_in_step():
    trainer = use_scan_executor(
        popjax.Trainer(popjax_envs.Mario(seeds=[1]), BENCHMARK_AGENT, patience=50), 512
    )
    state = jax.eval_shape(trainer.init, jax.random.key(0))
    traced = popjax.jit(run_generations).trace(trainer, state, 8, False)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()

    assert "callback" not in text
    assert "inlineable" not in text
    assert all("HIGHEST" in line for line in text.splitlines() if "dot_general" in line)
    chunk_size = trainer.rollout.execution_plan.executor.steps_per_chunk
    scans = (equation for equation in iterate_equations(traced.jaxpr) if equation.primitive.name == "scan")
    (chunk_scan,) = (scan for scan in scans if scan.params["length"] == chunk_size)
    step_equations = list(iterate_equations(chunk_scan.params["jaxpr"]))
    assert len(step_equations) > 1000
    assert not {"while", "scan"} & {equation.primitive.name for equation in step_equations}
    # The only branches choose by platform, which lowering resolves.
    assert all(e.params.get("branches_platforms") for e in step_equations if e.primitive.name == "cond")


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
def test_gpu_scores_match_cpu():
    env = popjax_envs.Mario(seeds=range(1, 201))
    cpu, gpu = (
        popjax.evaluate(env, BENCHMARK_AGENT, [RUNNER, make_shooter_weights()], device=d)
        for d in ("cpu", "gpu")
    )
    np.testing.assert_allclose(gpu.returns, cpu.returns, atol=0.01)


@pytest.mark.slow
def test_trainer_step_compiles_with_constant_levels():
    env = popjax_envs.Mario(seeds=[1, 2], max_steps=50)
    trainer = popjax.Trainer(env, BENCHMARK_AGENT, CMAES(4, sigma=1e-6), episodes=2)
    _, metrics = popjax.jit(trainer.step)(trainer.init(jax.random.key(0), RUNNER))
    np.testing.assert_array_equal(metrics.steps, 100)
