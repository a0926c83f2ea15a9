"""Mario through the GPU kernel. The recorded traces are in `tests/popjax_envs/test_mario_traces.py`."""

import jax
import numpy as np
import pandas as pd
import pytest

import popjax
import popjax_envs
from bench.kernels import ARCHITECTURES, assemble_ptx, generate_episode_ptx
from popjax.envs.mario.task import BENCHMARK_AGENT, make_runner_weights
from popjax.training.generations import run_generations
from tests.backends.kernels import DEVICES, count_kernel_calls

pytestmark = pytest.mark.optimized


@pytest.mark.parametrize("device", DEVICES)
def test_runner_matches_published_scores(device):
    envs = (popjax_envs.Mario(difficulty=difficulty) for difficulty in (0, 3, 5, 10))
    options = {"backend": "gpu-kernel", "device": device}
    means = [
        popjax.evaluate(env, BENCHMARK_AGENT, [make_runner_weights(53)], **options).returns.mean()
        for env in envs
    ]
    np.testing.assert_allclose(means, [4282.25, 2065.21, 1769.87, 1395.34], atol=0.01)


@pytest.mark.parametrize("device", DEVICES)
def test_rich_sensor_scores_match_cpu_kernel(device):
    policy = popjax.load("pretrained:mario")
    actual, expected = policy.test(backend="gpu-kernel", device=device), policy.test(device="cpu")
    assert actual.details["win_rate"] == pytest.approx(expected.details["win_rate"], abs=0.005)
    assert actual.mean == pytest.approx(expected.mean, rel=0.002)


@pytest.mark.parametrize("device", DEVICES)
def test_first_generation_matches_cpu_kernel(device, cli, tmp_path):
    for name, flags in {"kernel": ["gpu-kernel", "--device", device], "cpu": ["cpu-kernel"]}.items():
        process = cli("train", "mario", "--generations", 2, "--out", tmp_path / name, "--backend", *flags)
        assert "on 1000 test levels" in process.stdout, process.stderr
        assert f"Back end {flags[0]}" in process.stderr
    actual, expected = (
        pd.read_csv(tmp_path / name / "metrics.csv").drop(columns="seconds") for name in ("kernel", "cpu")
    )
    pd.testing.assert_frame_equal(actual[:1], expected[:1], rtol=1e-6 if device == "cpu" else 1e-3)


def test_training_lowers_for_cuda_to_one_kernel_call_and_no_callback():
    env = popjax_envs.Mario(seeds=[1, 2])
    trainer = popjax.Trainer(env, BENCHMARK_AGENT, backend="gpu-kernel", device="cpu")
    traced = popjax.jit(run_generations).trace(
        trainer, jax.eval_shape(trainer.init, jax.random.key(0)), 8, False
    )
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert count_kernel_calls(text) == 1
    assert "callback" not in text
    assert "popjax_kernel_" not in text


@pytest.mark.parametrize(
    "sensors",
    ["medium", "rich", *(pytest.param(name, marks=pytest.mark.slow) for name in ("small", "large"))],
)
def test_ptxas_compiles_mario_without_spills(sensors):
    ptx = generate_episode_ptx(popjax_envs.Mario(seeds=[1, 2], sensors=sensors), BENCHMARK_AGENT)
    assert [assemble_ptx(ptx, architecture).spilled_bytes for architecture in ARCHITECTURES] == [0, 0]
