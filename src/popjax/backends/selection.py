"""Selects the back end and the device of a rollout."""

from dataclasses import replace

from popjax.backends.base import Backend, Rollout, find_actor_devices
from popjax.backends.cpu_kernel.backend import is_light_workload, is_matmul_faster
from popjax.backends.registry import AUTO, BACKENDS, CPU_KERNEL, GPU_KERNEL, HOST, XLA, validate_backend
from popjax.rollout.host_env import HostEnv
from popjax.rollout.spec import MAX_JOB_COUNT, RolloutSpec
from popjax.types import EnvParams
from popjax_envs.validation import validate_int

MIN_GPU_KERNEL_JOB_COUNT = 1024
"""An estimate: with fewer episodes of a light environment, a GPU's latency outweighs its parallelism."""
MIN_GPU_XLA_JOB_COUNT = 2**17
"""With fewer episodes of a light environment, launch overhead makes `xla` on a GPU slower than a CPU."""


def plan_rollout(
    spec: RolloutSpec,
    params: EnvParams,
    member_count: int,
    episode_count: int,
    device: str | None,
    backend: str | None,
) -> Rollout:
    """Returns the rollout of the requested back end and device, or else of the fastest that supports `spec`.

    Args:
        spec: What to compute.
        params: The environment's parameters. Only their shapes and dtypes matter.
        member_count: The size of the population.
        episode_count: The number of episodes for each member.
        device: "cpu" or "gpu". None selects the faster.
        backend: The name of a registered back end. None and "auto" select the fastest.

    Raises:
        ValueError: If the requested back end or device cannot run `spec`.
    """
    backend = validate_backend(backend)
    job_count = validate_int("members times episodes", member_count * episode_count, 1, MAX_JOB_COUNT)
    has_gpu = find_actor_devices(spec.actor, device)[0].platform == "gpu"
    check_support(backend, spec, params, device)
    if backend != AUTO or not has_gpu or isinstance(spec.env, HostEnv):
        return make_rollout(spec, member_count, episode_count, device, backend)

    if device is None and job_count < MIN_GPU_KERNEL_JOB_COUNT and is_light_workload(spec):
        rollout = make_rollout(spec, member_count, episode_count, "cpu", AUTO)
        return _set_reason(rollout, f"{job_count} episodes of a light environment are too few for a GPU")
    if (obstacle := _load_backend(GPU_KERNEL).find_obstacle(spec, params, device)) is None:
        rollout = make_rollout(spec, member_count, episode_count, device, GPU_KERNEL)
        return _set_reason(rollout, "a GPU is present and supports this work")
    rollout = make_rollout(spec, member_count, episode_count, device, AUTO)
    fallback = rollout.execution_plan.backend_choice
    return _set_reason(rollout, obstacle if fallback.device == "gpu" else f"{obstacle}; {fallback.reason}")


def check_support(backend: str, spec: RolloutSpec, params: EnvParams, device: str | None) -> None:
    """Raises a ValueError if `backend` names a back end that cannot run `spec` on `device`."""
    if backend == AUTO:
        return
    if isinstance(spec.env, HostEnv) and backend != HOST:
        raise ValueError(f"backend = {backend!r} cannot run {spec.env.name}, which is not written in JAX")
    if obstacle := _load_backend(backend).find_obstacle(spec, params, device):
        raise ValueError(f"backend = {backend!r} cannot run this: {obstacle}")


def make_rollout(
    spec: RolloutSpec, member_count: int, episode_count: int, device: str | None, backend: str
) -> Rollout:
    """Like `plan_rollout`, but checks nothing, and never selects the GPU kernel for "auto"."""
    if isinstance(spec.env, HostEnv):
        return _load_backend(HOST).make_rollout(spec, member_count, episode_count, device)

    reasons = [] if backend == AUTO else ["requested"]
    is_on_cpu = find_actor_devices(spec.actor, device)[0].platform == "cpu"
    is_small = member_count * episode_count < MIN_GPU_XLA_JOB_COUNT and is_light_workload(spec)
    if backend in (AUTO, XLA) and device is None and not is_on_cpu and (is_small or spec.env.has_rare_events):
        device, is_on_cpu = "cpu", True
        reasons.append("the CPU is faster than xla on a GPU for this work")

    if backend == AUTO and is_on_cpu:
        if obstacle := _load_backend(CPU_KERNEL).find_obstacle(spec, None, device):
            reasons.append(obstacle)
        elif is_matmul_faster(spec, member_count, episode_count):
            reasons.append("matrix products are faster for a network of this size")
        else:
            backend = CPU_KERNEL
    selected = _load_backend(XLA if backend == AUTO else backend)
    rollout = selected.make_rollout(spec, member_count, episode_count, device)
    return _set_reason(rollout, "; ".join(reasons) or "the fastest for this work on this device")


def _load_backend(name: str) -> Backend:
    """Imports a back end on first use, because the GPU kernel loads LLVM and the others do not need it."""
    return BACKENDS.get_entry(name).load()()


def _set_reason(rollout: Rollout, reason: str) -> Rollout:
    return replace(rollout, execution_plan=replace(rollout.execution_plan, reason=reason))
