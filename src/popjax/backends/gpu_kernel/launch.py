"""The JAX primitive that launches a kernel, on CUDA or on the host. `vmap` adds jobs to the launch."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array, Int32, PyTree

from popjax.backends.gpu_kernel.compiler import Kernel
from popjax.backends.gpu_kernel.cuda import DEFAULT_ARCHITECTURE, launch_on_gpu
from popjax.backends.gpu_kernel.host import launch_on_host

launch_p = Primitive("popjax_kernel")
launch_p.multiple_results = True


def launch_kernel(
    kernel: Kernel,
    rows: Int32[Array, "jobs tables"],
    *tables: PyTree,
    architecture: int = DEFAULT_ARCHITECTURE,
    min_block_count: int = 1,
) -> PyTree:
    """Returns the outputs of `kernel`, with a leading axis of jobs.

    Args:
        kernel: The compiled function.
        rows: For each job, the row that it reads from each table; see `Kernel`. They must be in range.
        tables: One for each argument of the compiled function, with the same dtypes.
        architecture: The CUDA compute capability to generate PTX for.
        min_block_count: See `launch_on_gpu`.
    """
    arrays = [
        jax.random.key_data(array) if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key) else array
        for array in jax.tree.leaves(tables)
    ]
    outputs = launch_p.bind(
        rows, *arrays, kernel=kernel, architecture=architecture, min_block_count=min_block_count
    )
    return jax.tree.unflatten(kernel.output_structure, outputs)


@launch_p.def_abstract_eval
def _infer_output_types(rows: Any, *tables: Any, kernel: Kernel, **_: int) -> list[Any]:
    return [jax.core.ShapedArray((rows.shape[0], *t.shape), t.dtype) for t in kernel.output_types]


@launch_p.def_impl
@functools.partial(jax.jit, static_argnames=("kernel", "architecture", "min_block_count"))
def _launch_eagerly(*operands: Array, **params: Any) -> Sequence[Array]:
    return launch_p.bind(*operands, **params)


def _launch_batch(
    operands: Sequence[Array], batch_axes: Sequence[int | None], *, kernel: Kernel, **params: int
) -> tuple[list[Array], list[int]]:
    """Concatenates the jobs and the batched tables of all batch elements, so that they share one launch."""
    batch_size = next(x.shape[axis] for x, axis in zip(operands, batch_axes, strict=True) if axis is not None)

    def move_batch_axis_first(array: Array, axis: int | None) -> Array:
        if axis is None:
            return jnp.broadcast_to(array, (batch_size, *array.shape))
        return jnp.moveaxis(array, axis, 0)

    rows, arrays = move_batch_axis_first(operands[0], batch_axes[0]), list(operands[1:])
    batched_tables = {
        i for i, axis in zip(kernel.table_indices, batch_axes[1:], strict=True) if axis is not None
    }
    row_counts = [0] * rows.shape[-1]
    for position, table_index in enumerate(kernel.table_indices):
        if table_index in batched_tables:
            array = move_batch_axis_first(arrays[position], batch_axes[1 + position])
            arrays[position], row_counts[table_index] = jax.lax.collapse(array, 0, 2), array.shape[1]
    offsets = jnp.arange(batch_size, dtype=jnp.int32)[:, None, None] * jnp.array(row_counts, jnp.int32)
    rows = jnp.where(rows < 0, rows, rows + offsets)
    outputs = launch_p.bind(jax.lax.collapse(rows, 0, 2), *arrays, kernel=kernel, **params)
    return [x.reshape(*rows.shape[:2], *x.shape[1:]) for x in outputs], [0] * len(outputs)


batching.primitive_batchers[launch_p] = _launch_batch
mlir.register_lowering(launch_p, mlir.lower_fun(launch_on_gpu), platform="cuda")
mlir.register_lowering(launch_p, mlir.lower_fun(launch_on_host), platform="cpu")
