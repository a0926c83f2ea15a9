"""Calls, branches and loops. Values that cross a basic block are stored, and LLVM promotes the small ones."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from jax import Array, lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from popjax.backends.gpu_kernel.compiler.core import Tensor, get_physical_dtype, get_type
from popjax.backends.gpu_kernel.compiler.emitter import Emitter, register_rule
from popjax.utils.fingerprints import iterate_equations

MAX_UNROLLED_EQUATIONS = 1024
"""A scan is unrolled up to this size, which keeps the inputs of a small dense layer in registers."""

_CALLEE_PARAMETERS = {
    **dict.fromkeys(["jit", "checkpoint", "remat2"], "jaxpr"),
    **dict.fromkeys(["closed_call", "custom_jvp_call", "custom_vjp_call"], "call_jaxpr"),
    "custom_vmap_call": "call",
}


@register_rule(*_CALLEE_PARAMETERS)
def _lower_call(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> list[Tensor]:
    return emitter.emit_jaxpr(equation.params[_CALLEE_PARAMETERS[equation.primitive.name]], operands)


@register_rule("platform_index")
def _lower_platform_index(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> Tensor:
    """The IR is the same on every target, so it takes the branch for CUDA, or else the default one."""
    platforms = equation.params["platforms"]
    index = next((i for i, names in enumerate(platforms) if names is None or "cuda" in names), 0)
    return emitter.memory.make_constant(index, equation.outvars[0].aval)


def _acquire_all(emitter: Emitter, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns distinct writable arrays that hold `tensors`."""
    with emitter.memory.keep_live(tensors):
        return [emitter.memory.acquire(tensor) for tensor in tensors]


@register_rule("cond")
def _lower_cond(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> list[Tensor]:
    builder, branches = emitter.builder, equation.params["branches"]
    selector, arguments = operands[0].read(()), operands[1:]
    operands.clear()  # only one branch runs, so each may update the arguments in place
    blocks = [builder.append_basic_block() for _ in branches]
    switch, after = builder.switch(selector, blocks[-1]), builder.append_basic_block()
    outputs: list[Tensor] = []
    for branch_index, (branch, block) in enumerate(zip(branches, blocks, strict=True)):
        switch.add_case(selector.type(branch_index), block)
        builder.position_at_end(block)
        results = emitter.emit_jaxpr(branch, list(arguments))
        if branch_index == 0:
            outputs = _acquire_all(emitter, results)
        else:
            emitter.memory.assign(outputs, results)
        builder.branch(after)
    builder.position_at_end(after)
    return outputs


def _prepare_loop(emitter: Emitter, operands: list[Tensor], carry_slice: slice) -> list[Tensor]:
    """Moves the carry from `operands` into writable arrays, and evaluates the remaining operands once."""
    initial = operands[carry_slice]
    with emitter.memory.keep_live(initial):
        del operands[carry_slice]
        operands[:] = [emitter.memory.materialize(operand) for operand in operands]
    return _acquire_all(emitter, initial)


def _run_batched_while(params: Mapping[str, Any], *operands: Array) -> list[Array]:
    """A loop under `vmap` runs until no element's condition holds, and freezes the finished elements."""
    body_start = params["cond_nconsts"]
    carry_start = body_start + params["body_nconsts"]

    def get_active_mask(carry: list[Array]) -> Array:
        return jaxpr_as_fun(params["cond_jaxpr"])(*operands[:body_start], *carry)[0]

    def update_active(carry: list[Array]) -> list[Array]:
        mask = get_active_mask(carry)
        updated = jaxpr_as_fun(params["body_jaxpr"])(*operands[body_start:carry_start], *carry)
        masks = (lax.broadcast_in_dim(mask, old.shape, range(mask.ndim)) for old in carry)
        return list(map(lax.select, masks, updated, carry))

    initial = list(operands[carry_start:])
    return lax.while_loop(lambda carry: get_active_mask(carry).any(), update_active, initial)


@register_rule("while")
def _lower_while(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> list[Tensor]:
    builder, params, condition_count = emitter.builder, equation.params, equation.params["cond_nconsts"]
    if params["cond_jaxpr"].out_avals[0].shape:
        return emitter.emit_decomposition(functools.partial(_run_batched_while, params), equation, operands)
    carry = _prepare_loop(emitter, operands, slice(condition_count + params["body_nconsts"], None))
    header, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(header)
    builder.position_at_end(header)
    with emitter.memory.keep_live(carry):
        (predicate,) = emitter.emit_jaxpr(params["cond_jaxpr"], operands[:condition_count] + carry)
    builder.cbranch(predicate.read(()), body, after)
    builder.position_at_end(body)
    emitter.memory.assign(carry, emitter.emit_jaxpr(params["body_jaxpr"], operands[condition_count:] + carry))
    builder.branch(header)
    builder.position_at_end(after)
    return carry


@register_rule("scan")
def _lower_scan(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> list[Tensor]:
    memory, body, length = emitter.memory, equation.params["jaxpr"], equation.params["length"]
    # The scanned inputs and outputs have one more axis than the body's.
    input_ranks = zip(equation.invars, body.in_avals, strict=True)
    sequence_count = sum(get_type(outer).ndim > inner.ndim for outer, inner in input_ranks)
    output_ranks = zip(equation.outvars, body.out_avals, strict=True)
    carry_count = sum(get_type(outer).ndim == inner.ndim for outer, inner in output_ranks)
    constant_count = len(operands) - carry_count - sequence_count

    output_types = [get_type(variable) for variable in equation.outvars[carry_count:]]
    outputs = [memory.allocate(aval.shape, get_physical_dtype(aval.dtype)) for aval in output_types]
    carry = _prepare_loop(emitter, operands, slice(constant_count, constant_count + carry_count))
    may_unroll = length * sum(1 for _ in iterate_equations(body.jaxpr)) <= MAX_UNROLLED_EQUATIONS
    for (step,) in emitter.loops.iterate((length,), may_unroll):
        row = length - 1 - step if equation.params["reverse"] else step
        inputs = [
            memory.reshape(memory.slice(x, [row, *[0] * len(x.shape[1:])], (1, *x.shape[1:])), x.shape[1:])
            for x in operands[constant_count:]
        ]
        results = emitter.emit_jaxpr(body, operands[:constant_count] + carry + inputs)
        for output, result in zip(outputs, results[carry_count:], strict=True):
            memory.copy(memory.reshape(result, (1, *result.shape)), output, [row, *[0] * len(result.shape)])
        memory.assign(carry, results[:carry_count])
    return carry + outputs
