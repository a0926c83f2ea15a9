"""The selection of a back end and a device, with a fake GPU."""

import dataclasses
import subprocess
import sys
import warnings
from dataclasses import dataclass
from types import SimpleNamespace

import gymnax
import jax
import pytest

import popjax
import popjax_envs
from popjax.backends import base
from popjax.backends.gpu_kernel import self_test
from popjax.backends.registry import BACKENDS
from popjax.backends.xla.backend import XlaBackend
from popjax.policies import MLP, Conv, TangledGraph
from popjax.registry import Entry
from popjax.strategies import TPG, OpenES
from tests.toy import QuadraticRewardEnv

CARTPOLE, MARIO = popjax_envs.CartPole(), popjax_envs.Mario(seeds=[1, 2])
BREAKOUT = gymnax.make("Breakout-MinAtar")[0]
SMALL_CONV = Conv((4,), channels=(2,))


@dataclass(frozen=True)
class FakeGPU:
    platform: str = "gpu"

    def memory_stats(self):
        return {"bytes_limit": 10**11, "bytes_in_use": 0}


class PrintingToy(QuadraticRewardEnv):
    def step_env(self, key, state, action, params):
        jax.debug.print("{}", action)
        return super().step_env(key, state, action, params)


def get_local_devices(backend):
    return jax.devices("cpu") if backend == "cpu" else [FakeGPU()]


class PluginBackend(XlaBackend):
    def find_obstacle(self, spec, params, device):
        return "it has no stall timeout" if spec.stall_timeout_steps else None

    def make_rollout(self, *arguments):
        rollout = super().make_rollout(*arguments)
        plan = dataclasses.replace(rollout.execution_plan, backend="plugin")
        return dataclasses.replace(rollout, execution_plan=plan)


@pytest.fixture
def fake_gpu(monkeypatch):
    monkeypatch.setattr(base, "jax", SimpleNamespace(**vars(jax) | {"local_devices": get_local_devices}))
    monkeypatch.setattr(self_test, "find_launch_failure", lambda device: None)


def select_backend(env, policy=None, member_count=8192, **options):
    return popjax.Trainer(env, policy, OpenES(member_count), **options).backend


@pytest.mark.usefixtures("fake_gpu")
@pytest.mark.parametrize(
    ("arguments", "options", "name", "device", "reason"),
    [
        ((CARTPOLE,), {}, "gpu-kernel", "gpu", "a GPU is present"),
        ((MARIO, MLP(bias=False), 128), {}, "gpu-kernel", "gpu", "a GPU is present"),
        ((CARTPOLE, None, 8), {}, "cpu-kernel", "cpu", "too few for a GPU"),
        ((CARTPOLE, None, 8), {"device": "gpu"}, "gpu-kernel", "gpu", "a GPU is present"),
        ((CARTPOLE,), {"device": "cpu"}, "cpu-kernel", "cpu", "fastest"),
        ((CARTPOLE,), {"backend": "cpu-kernel"}, "cpu-kernel", "cpu", "requested"),
        ((CARTPOLE, None, 16384), {"backend": "XLA"}, "xla", "gpu", "requested"),
        ((CARTPOLE, MLP((200, 200))), {}, "xla", "gpu", "41,602 weights"),
        ((BREAKOUT, SMALL_CONV), {}, "xla", "gpu", "primitive conv_general_dilated"),
        ((PrintingToy(), None, 16384), {}, "xla", "gpu", "side effects"),
        ((MARIO, MLP((1000,))), {}, "cpu-kernel", "cpu", "CPU is faster than xla"),
        ((MARIO,), {"backend": "xla"}, "xla", "cpu", "CPU is faster than xla"),
    ],
)
def test_selected_backend_device_and_reason(arguments, options, name, device, reason):
    choice = select_backend(*arguments, **options)
    assert (choice.name, choice.device) == (name, device)
    assert reason in choice.reason


@pytest.mark.usefixtures("fake_gpu")
def test_program_graphs_and_small_actor_critics_stay_on_the_cpu():
    assert popjax.Trainer(CARTPOLE, TangledGraph(), TPG()).backend[:2] == ("cpu-kernel", "cpu")
    assert popjax.ActorCritic(CARTPOLE).backend[:2] == ("cpu-kernel", "cpu")


@pytest.mark.usefixtures("fake_gpu")
def test_failed_self_test_falls_back_unless_the_kernel_is_requested(monkeypatch):
    monkeypatch.setattr(self_test, "find_launch_failure", lambda device: "the self-test failed")
    assert select_backend(CARTPOLE, None, 16384) == ("xla", "gpu", "the self-test failed")
    with pytest.raises(ValueError, match="self-test failed"):
        select_backend(CARTPOLE, backend="gpu-kernel")


@pytest.mark.parametrize(
    "launch", [lambda kernel, rows, x, y, **_: x, lambda *_, **__: 1 / 0], ids=["wrong", "raises"]
)
def test_self_test_warns_of_a_broken_launch(launch, monkeypatch):
    monkeypatch.setattr(self_test, "launch_kernel", launch)
    with pytest.warns(RuntimeWarning, match="self-test failed"):
        assert self_test.find_launch_failure.__wrapped__(jax.devices()[0])


def test_self_test_passes_inside_a_trace():
    failures = []
    with warnings.catch_warnings(action="error"):
        jax.eval_shape(lambda: failures.append(self_test.find_launch_failure.__wrapped__(jax.devices()[0])))
    assert failures == [None]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((CARTPOLE,), {"backend": "cuda-kernel"}, "unknown backend"),
        ((CARTPOLE,), {"backend": "cpu-kernel", "device": "gpu"}, "device"),
        ((BREAKOUT,), {"backend": "cpu-kernel"}, "do not fit the CPU kernel"),
        ((BREAKOUT, SMALL_CONV), {"backend": "gpu-kernel", "device": "cpu"}, "conv_general_dilated"),
        ((popjax.Simulator("CartPole-v1"),), {"backend": "gpu-kernel"}, "not written in JAX"),
        ((CARTPOLE,), {"backend": "host"}, "is written in JAX"),
    ],
)
def test_unsupported_backend_raises(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        select_backend(*arguments, **options)


def test_registered_backend_can_be_requested(monkeypatch):
    monkeypatch.setitem(BACKENDS._entries, "plugin", Entry("plugin", f"{__name__}:PluginBackend", ""))
    assert select_backend(CARTPOLE, backend="Plugin", device="cpu") == ("plugin", "cpu", "requested")
    with pytest.raises(ValueError, match="'plugin' cannot run this: it has no stall timeout"):
        select_backend(CARTPOLE, backend="plugin", patience=5)


@pytest.mark.slow
def test_registry_imports_no_jax_and_cpu_selection_imports_no_llvm():
    script = """
import sys, popjax.backends.registry
assert "jax" not in sys.modules
import popjax, popjax_envs
popjax.Trainer(popjax_envs.CartPole(), device="cpu")
assert "llvmlite" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_actor_critic_rejects_gpu_kernel():
    with pytest.raises(ValueError, match="cannot run a2c"):
        popjax.ActorCritic(CARTPOLE, backend="gpu-kernel", device="cpu")


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="there is a GPU")
def test_gpu_kernel_without_a_gpu_names_the_host_option():
    with pytest.raises(ValueError, match="device = 'cpu'"):
        select_backend(CARTPOLE, backend="gpu-kernel")
