"""The command-line interface, and the policy files that it writes."""

import json
import os
import subprocess
import sys
from importlib import metadata

import gymnasium
import numpy as np
import pytest
import safetensors.numpy
import scipy.stats

import popjax
import popjax_envs
from popjax.evaluation.result import Result
from popjax.runtime import COLLECTIVE_TIMEOUT_FLAG

pytestmark = pytest.mark.optimized


@pytest.fixture(scope="module")
def run_directory(cli, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cli") / "mes données"
    process = cli("train", "CartPole", "--out", directory)
    assert "Mean 500.0 on 100 test episodes" in process.stdout
    assert "frames/s" in process.stderr
    return directory


def test_cli_import_does_not_load_jax_or_pandas():
    code = "import sys, popjax.cli, popjax_envs.mario; assert not {'jax', 'pandas'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_plot_import_does_not_load_jax():
    code = "import sys, popjax; popjax.plot; assert 'jax' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_import_after_jax_initialization_warns_once(monkeypatch):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES", raising=False)
    code = """
import jax; jax.devices()
import popjax, popjax_envs
popjax.runtime.get_core_count = lambda: 4
for episodes in 1, 2:
    popjax.Trainer(popjax_envs.CartPole(), episodes=episodes, device="cpu")
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert process.stderr.count("uses 1 of 4 cores") == 1


def test_version_matches_package_metadata(cli):
    assert cli("--version").stdout == f"popjax {metadata.version('popjax')}\n"


@pytest.mark.parametrize(
    ("initial_flags", "expected"),
    [
        ("", f"{COLLECTIVE_TIMEOUT_FLAG}=1000000000"),
        ("--xla_cpu_max_isa=AVX2", f"--xla_cpu_max_isa=AVX2 {COLLECTIVE_TIMEOUT_FLAG}=1000000000"),
        (f"{COLLECTIVE_TIMEOUT_FLAG}=5", f"{COLLECTIVE_TIMEOUT_FLAG}=5"),
        ("flags.txt", "flags.txt"),
    ],
)
def test_import_disables_collective_timeout_and_keeps_user_flags(initial_flags, expected):
    command = sys.executable, "-c", "import os, popjax; print(os.environ['XLA_FLAGS'])"
    flags = subprocess.check_output(command, env=os.environ | {"XLA_FLAGS": initial_flags}, text=True)
    assert flags.strip() == expected


def test_xla_flags_take_precedence_over_compiler_options():
    code = "from popjax.backends.compilation import COMPILER_OPTIONS; print(*COMPILER_OPTIONS)"
    variables = os.environ | {"XLA_FLAGS": "--xla_backend_optimization_level=0"}
    names = subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)
    assert names.split() == ["xla_cpu_prefer_vector_width"]


def test_unraisable_exceptions_are_reported():
    code = """
from popjax import cli
class FailingFinalizer:
    def __del__(self):
        raise RuntimeError("finalizer failed")
cli.app = lambda *_, **__: FailingFinalizer() and 0
cli.main()
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "finalizer failed" in process.stderr


def test_list_prints_envs_policies_and_strategies(cli):
    output = cli("list").stdout
    assert all(name in output for name in ("mario", "cartpole", "mlp", "cma-es"))


def test_eval_prints_json(cli, run_directory):
    process = cli(
        "eval", run_directory / "policy.safetensors", "--episodes", "7e+0", "--max-steps", 30, "--json"
    )
    result = json.loads(process.stdout)
    assert (result["mean"], result["episodes"], result["ci95"]) == (30, 7, [30, 30])


def test_confidence_interval_uses_students_t():
    returns = np.random.default_rng(0).normal(size=9)
    expected = scipy.stats.ttest_1samp(returns, 0).confidence_interval()
    assert Result.from_returns("episodes", returns).ci95 == pytest.approx(tuple(expected))
    assert Result.from_returns("episodes", returns[:1]).ci95 is None
    assert Result.from_returns("episodes", np.array([1, np.nan])).failed == 1
    result = Result.from_returns("episodes", np.append(returns, np.nan), excluded_mask=np.arange(10) == 9)
    assert (result.episodes, result.excluded, result.failed) == (10, 1, 0)
    assert result.ci95 == pytest.approx(tuple(expected))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train", "name an environment"),
        ("train cartpol", "did you mean 'cartpole'"),
        ("train cartpole --populaton 3", "--population"),
        ("train cartpole --population many", "population = 'many'"),
        ("train cartpole --hidden 2000,2000", "sep-cma-es"),
        ("train --config missing.toml", "missing.toml"),
        ("train --config truncated.safetensors", "truncated.safetensors is not TOML"),
        ("train cartpole --out gs://bucket/run", "is a URL"),
        ("eval policy.safetensors --episodes 1.000", "'--episodes': '1.000'"),
        ("resume .", "not a run directory"),
        ("eval mario", "no policy at mario; did you mean pretrained:mario?"),
        ("eval policy.safetensors --env mario", "does not fit"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(cli, run_directory, tmp_path, arguments, message):
    policy_bytes = (run_directory / "policy.safetensors").read_bytes()
    (tmp_path / "policy.safetensors").write_bytes(policy_bytes)
    (tmp_path / "truncated.safetensors").write_bytes(policy_bytes[:-9])
    process = cli(*arguments.split(), cwd=tmp_path)
    assert process.returncode != 0
    assert message in process.stderr
    assert len(process.stderr.splitlines()) == 1
    assert not (tmp_path / "runs").exists()


def test_invalid_policy_file_error_names_path_and_cause(run_directory, tmp_path):
    policy_bytes = (run_directory / "policy.safetensors").read_bytes()
    contents_by_message = {
        "cut short": policy_bytes[:-1],
        "not a policy file": b"\x80\x04 a pickle",
        "not a popjax policy": safetensors.numpy.save({"w": np.zeros(3)}),
        "upgrade popjax": policy_bytes.replace(rb"\"format\": 1", rb"\"format\": 2"),
        "damaged": policy_bytes.replace(b"[10], ", b"[11], "),
    }
    for message, content in contents_by_message.items():
        (tmp_path / "p.safetensors").write_bytes(content)
        with pytest.raises(ValueError, match=rf"p\.safetensors.*{message}"):
            popjax.load(tmp_path / "p.safetensors")


def test_loaded_policy_solves_gymnasium_cartpole(run_directory):
    policy, env = popjax.load(run_directory), gymnasium.make("CartPole-v1")
    observation, _ = env.reset(seed=0)
    for _ in range(500):
        observation, _, terminated, truncated, _ = env.step(policy.act(observation))
        assert not terminated
    assert truncated
    assert policy.test(popjax_envs.CartPole(max_steps=9)).mean == 9
    with pytest.raises(ValueError, match="4 values"):
        policy.act([0, 0])
