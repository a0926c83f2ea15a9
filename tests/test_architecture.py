"""The structural rules that the import contracts cannot express."""

import concurrent.futures
import inspect
import itertools
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import popjax
from popjax.config.resolution import resolve_settings

SOURCE_DIRECTORY = Path(popjax.__file__).parent
TYPE_TEST = re.compile(
    r"isinstance\([^()]*\b(HostEnv|Simulator|Gymnax\w+|"
    r"Batched(Mario|CartPole|LunarLander)|\w+(Backend|Executor))\b"
    r"|(env|backend)(\.name)? (==|!=|in) \(?\"|env\.startswith\("
    r"|backends.registry import .*\b(GPU_KERNEL|CPU_KERNEL|XLA|HOST)\b"
)


class StackCapturedError(Exception):
    pass


def list_calling_modules():
    """Returns the popjax modules on this thread's stack, outermost first."""
    names = (frame.frame.f_globals.get("__name__", "") for frame in reversed(inspect.stack(context=0)))
    return [name for name in names if name.startswith("popjax.")]


def test_path_from_train_to_trainer_step_enters_each_module_once(tmp_path, monkeypatch):
    thread_state, submit = threading.local(), concurrent.futures.ThreadPoolExecutor.submit

    def get_path():
        return getattr(thread_state, "parent_path", []) + list_calling_modules()

    def submit_with_path(executor, function, *args):
        def run(parent_path):
            thread_state.parent_path = parent_path
            return function(*args)

        return submit(executor, run, get_path())

    def capture_path(*_):
        raise StackCapturedError(get_path())

    monkeypatch.setattr(concurrent.futures.ThreadPoolExecutor, "submit", submit_with_path)
    monkeypatch.setattr(popjax.Trainer, "step", capture_path)
    with pytest.raises(StackCapturedError) as error:
        # No other test has this population, so the step is traced.
        popjax.train("cartpole", population=23, out=tmp_path, progress=False)

    modules = [name for name, _ in itertools.groupby(error.value.args[0])]
    assert modules[0] == "popjax.api.training"
    assert len(modules) == len(set(modules)), modules


def test_core_does_not_test_for_backend_or_library():
    paths = [
        path
        for path in SOURCE_DIRECTORY.rglob("*.py")
        if not {"backends", "envs"} & set(path.relative_to(SOURCE_DIRECTORY).parts)
    ]
    assert len(paths) > 50
    assert [(path.name, match[0]) for path in paths if (match := TYPE_TEST.search(path.read_text()))] == []


def test_registries_and_settings_import_no_jax():
    code = """
import sys
import popjax.backends.registry, popjax.envs.registry, popjax.policies.registry, popjax.strategies.registry
from popjax.config.resolution import resolve_settings
resolve_settings({"env": "mario", "strategy": "tpg"})
assert not {"jax", "flax", "gymnax", "gymnasium"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("policy", ["mlp", "custom"])
def test_policy_replaces_inferred_conv_with_its_own_defaults(policy):
    settings = resolve_settings({"env": "gymnasium:CarRacing-v3", "policy": policy}, {"policy": "conv"})
    assert (settings.hidden, settings.channels) == ((10,), None)
