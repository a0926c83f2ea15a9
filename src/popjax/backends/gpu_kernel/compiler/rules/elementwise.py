"""Elementwise primitives. Their results are lazy, so that a chain of them becomes one loop."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from llvmlite import ir

from popjax.backends.gpu_kernel.compiler import core, scalars
from popjax.backends.gpu_kernel.compiler.core import Index, Tensor, UnsupportedError
from popjax.backends.gpu_kernel.compiler.emitter import Emitter, register_rule

MATH_FUNCTION_COST = 20


def map_elements(
    function: Callable[..., ir.Value], operands: Sequence[Tensor], dtype: np.dtype, cost: int = 1
) -> Tensor:
    """Applies `function` to each element. An operand may be a scalar, or have axes of length 1."""

    def read_operand(operand: Tensor, index: Index) -> ir.Value:
        return operand.read(tuple(0 if n == 1 else i for i, n in zip(index, operand.shape, strict=False)))

    def read(index: Index) -> ir.Value:
        return function(*(read_operand(operand, index) for operand in operands))

    return core.make_lazy(operands, np.broadcast_shapes(*(x.shape for x in operands)), dtype, read, cost)


def convert_tensor(emitter: Emitter, tensor: Tensor, dtype: np.dtype) -> Tensor:
    """Returns a lazy conversion of `tensor` to `dtype`."""
    if tensor.dtype == dtype:
        return tensor
    return map_elements(lambda x: scalars.convert(emitter.builder, x, tensor.dtype, dtype), [tensor], dtype)


def get_result_dtype(equation: JaxprEqn) -> np.dtype:
    """Returns the physical dtype of the first result of `equation`."""
    return core.get_physical_dtype(core.get_type(equation.outvars[0]).dtype)


@register_rule(*scalars.OPERATIONS)
def _lower_scalar_operation(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> Tensor:
    name, result_dtype = equation.primitive.name, get_result_dtype(equation)
    # The operands of `pow` and `mul` may have other dtypes than the result.
    dtype = operands[0].dtype if result_dtype.kind == "b" else result_dtype
    operation = functools.partial(scalars.OPERATIONS[name], emitter.builder, dtype)
    cost = MATH_FUNCTION_COST if name in scalars.MATH_FUNCTIONS else 1
    return map_elements(operation, [convert_tensor(emitter, x, dtype) for x in operands], result_dtype, cost)


@register_rule("convert_element_type")
def _lower_convert(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> Tensor:
    return convert_tensor(emitter, operands[0], get_result_dtype(equation))


@register_rule("bitcast_convert_type")
def _lower_bitcast(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> Tensor:
    source, target = operands[0].dtype, get_result_dtype(equation)
    if source.itemsize != target.itemsize:
        raise UnsupportedError(f"the GPU kernel does not support a bitcast from {source} to {target}")
    return map_elements(lambda x: emitter.builder.bitcast(x, core.get_llvm_type(target)), operands, target)


@register_rule("round")
def _lower_round(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> Tensor:
    is_to_even = equation.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    name, dtype = "roundeven" if is_to_even else "round", operands[0].dtype
    return map_elements(lambda x: scalars.call_intrinsic(name, emitter.builder, dtype, x), operands, dtype)


@register_rule("select_n")
def _lower_select(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> Tensor:
    builder, selector_dtype = emitter.builder, operands[0].dtype

    def select_case(selector: ir.Value, result: ir.Value, *cases: ir.Value) -> ir.Value:
        for number, case in enumerate(cases, 1):
            is_selected = selector
            if selector_dtype.kind != "b":
                is_selected = scalars.compare(">=", builder, selector_dtype, selector, selector.type(number))
            result = builder.select(is_selected, case, result)
        return result

    return map_elements(select_case, operands, operands[1].dtype)
