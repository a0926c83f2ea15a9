"""The memory check: its limit, and its estimate against the measured peak."""

import subprocess
import sys

import pytest

import popjax
import popjax_envs
from popjax.strategies import CMAES, Evosax, MuPlusLambda
from popjax.utils import host_memory


def test_run_exceeding_available_memory_is_rejected(monkeypatch):
    monkeypatch.setattr(host_memory, "get_available_bytes", lambda: 10**9)
    with pytest.raises(MemoryError, match=r"population 500,000 .* 1\.0 GB is free"):
        popjax.Trainer(popjax_envs.CartPole(), strategy=CMAES(500_000), device="cpu")


@pytest.mark.parametrize("strategy", [MuPlusLambda(100_000), Evosax(100_000, name="PGPE")])
def test_estimate_is_linear_in_the_population(strategy):
    assert strategy.bytes_needed(100) == pytest.approx(
        10 * strategy.replace(population=10_000).bytes_needed(100), rel=0.01
    )


MEASURE_PEAK_SCRIPT = """
import re, sys
import popjax, jax, psutil
from popjax.learners import evolution, memory

def report_estimate(strategy, rollout, episode_count, shared_episodes):
    weight_count = rollout.spec.actor.trainable_weight_count
    estimate = memory.estimate_device_bytes(strategy, rollout, episode_count, weight_count, shared_episodes)
    print(estimate * len(rollout.execution_plan.devices), psutil.Process().memory_info().rss)

jax.config.update("jax_enable_compilation_cache", False)  # The estimate includes compilation.
evolution.check_memory = report_estimate
options = {"generations": 3, "max_steps": 2, "episodes": 1, "device": "cpu", "progress": False}
popjax.train("cartpole", strategy=sys.argv[1], population=sys.argv[2], out=sys.argv[3], **options)
# Unlike ru_maxrss, VmHWM does not include the peak of the parent process.
print(1024 * int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "population"), [("open-es", "2e6"), ("cma-es", "5e5")])
def test_estimate_is_within_30_percent_of_the_growth_in_rss(strategy, population, tmp_path):
    command = [sys.executable, "-c", MEASURE_PEAK_SCRIPT, strategy, population, tmp_path]
    output = subprocess.run(command, capture_output=True, text=True, timeout=600, check=True).stdout
    estimate, initial_rss, peak_rss = map(int, output.split())
    assert estimate == pytest.approx(peak_rss - initial_rss, rel=0.3)
