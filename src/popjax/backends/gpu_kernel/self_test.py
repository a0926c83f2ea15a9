"""Checks on first use that a device can launch a kernel, as the launch uses an internal target of XLA."""

import concurrent.futures
import functools
import warnings

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Int32

from popjax.backends.gpu_kernel import cuda
from popjax.backends.gpu_kernel.compiler import compile_kernel
from popjax.backends.gpu_kernel.launch import launch_kernel
from popjax.types import Device

JOB_COUNT = 100
"""More than one block, and not a multiple of the block size."""


def _compute_gcd_and_sum(x: Int32[Array, ""], y: Int32[Array, ""]) -> tuple[Array, Array]:
    gcd, _ = lax.while_loop(lambda pair: pair[1] != 0, lambda pair: (pair[1], lax.rem(*pair)), (x, y))
    return gcd, x + y


def _check_launch(device: Device) -> None:
    x = np.arange(1, JOB_COUNT + 1, dtype=np.int32)
    y, rows = 6 * x, np.stack([x - 1, JOB_COUNT - x], axis=1)
    scalar = jax.ShapeDtypeStruct((), np.int32)
    kernel = compile_kernel(_compute_gcd_and_sum, scalar, scalar)
    launch = jax.jit(functools.partial(launch_kernel, kernel, architecture=cuda.get_architecture(device)))
    if not np.array_equal(launch(*jax.device_put((rows, x, y), device)), [np.gcd(x, y[::-1]), x + y[::-1]]):
        raise ArithmeticError("the test kernel's results differ from NumPy's")


@functools.cache
def find_launch_failure(device: Device) -> str | None:
    """Returns why a small kernel with a known result fails on `device`, or None. A failure also warns."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:  # a new thread is outside any trace or mesh
        error = pool.submit(_check_launch, device).exception()
    if error is None:
        return None
    cause = str(error).partition("\n")[0]
    failure = f"the GPU kernel's self-test failed on {device.device_kind}: {cause}"
    warnings.warn(failure, RuntimeWarning, stacklevel=2)
    return failure
