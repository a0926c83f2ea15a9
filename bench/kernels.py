"""The resources and the compile time of each built-in GPU kernel, by NVIDIA's assembler, without a GPU."""

import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from cuda import pathfinder

import popjax_envs
from bench.processes import UnavailableError
from bench.rows import Measurement, Row
from bench.timing import Options
from popjax.backends.gpu_kernel.cuda import generate_ptx
from popjax.backends.gpu_kernel.episode import get_episode_kernel
from popjax.envs.resolution import resolve_env
from popjax.policies import GRU, MLP, SRN
from popjax.policies.factory import make_env_actor
from popjax.rollout.spec import RolloutSpec
from popjax.types import EnvLike, PolicyLike

ARCHITECTURES = 80, 90
MARIO_BOUND_SECONDS = 8
ASSEMBLER_TIMEOUT_SECONDS = 120


class KernelResources(NamedTuple):
    """The resource usage of one GPU thread."""

    register_count: int
    spilled_bytes: int
    local_bytes: int

    def __str__(self) -> str:
        return f"{self.register_count} registers, {self.spilled_bytes} B spilled, {self.local_bytes} B local"


def assemble_ptx(ptx: str, architecture: int) -> KernelResources:
    """Returns the resource usage of `ptx` for the compute capability `architecture`, such as 90."""
    if (ptxas := pathfinder.find_nvidia_binary_utility("ptxas")) is None:
        raise UnavailableError("ptxas is missing; popjax's `dev` extra installs it on Linux")
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "kernel.ptx").write_text(ptx)
        command = [ptxas, "--verbose", f"--gpu-name=sm_{architecture}", "kernel.ptx"]
        log = subprocess.check_output(
            command, cwd=directory, stderr=subprocess.STDOUT, text=True, timeout=ASSEMBLER_TIMEOUT_SECONDS
        )
    labels = "registers", "bytes spill stores", "bytes stack frame"
    return KernelResources(*(sum(map(int, re.findall(rf"(\d+) {label}", log))) for label in labels))


def generate_episode_ptx(env: EnvLike, network: PolicyLike) -> str:
    """Returns the PTX of the kernel that runs episodes of `network` in `env`."""
    batched_env, params = resolve_env(env)
    spec = RolloutSpec(batched_env, make_env_actor(network, batched_env))
    return generate_ptx(get_episode_kernel(spec, params))


def measure_built_in(options: Options) -> Iterator[Row]:
    """Compiles each kernel. The default run's is the first for Mario, so it reuses no cached trace."""
    cases: dict[str, tuple[EnvLike, PolicyLike]] = {"CartPole": (popjax_envs.CartPole(), MLP())}
    if not options.tiny:
        cases["LunarLander"] = popjax_envs.LunarLander(), MLP()
        for sensors in "medium", "small", "large", "rich":
            cases[f"Mario {sensors}"] = popjax_envs.Mario(seeds=[1, 2], sensors=sensors), MLP(bias=False)
        for network_class in SRN, GRU:
            mario = popjax_envs.Mario(seeds=[1, 2])
            cases[f"Mario medium, {network_class.__name__}"] = mario, network_class(bias=False)
    for name, (env, network) in cases.items():
        start_time = time.perf_counter()
        ptx = generate_episode_ptx(env, network)
        resources = {ARCHITECTURES[0]: assemble_ptx(ptx, ARCHITECTURES[0])}
        seconds = time.perf_counter() - start_time
        resources |= {architecture: assemble_ptx(ptx, architecture) for architecture in ARCHITECTURES[1:]}
        details: dict[str, Any] = {f"sm_{version}": usage._asdict() for version, usage in resources.items()}
        details["note"] = "; ".join(f"sm_{version}: {usage}" for version, usage in resources.items())
        bound = MARIO_BOUND_SECONDS if name.startswith("Mario") else None
        case = f"{name}, from Python to machine code"
        yield Row(case, "s", Measurement([seconds]), bound=bound, details=details)
