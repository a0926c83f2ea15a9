"""Walks a jaxpr and applies the lowering rule of each primitive."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from llvmlite import ir

from popjax.backends.gpu_kernel.compiler.core import Tensor, UnsupportedError, get_type
from popjax.backends.gpu_kernel.compiler.loops import LoopBuilder
from popjax.backends.gpu_kernel.compiler.memory import MAX_REGISTER_ARRAY_SIZE, Memory

MAX_DUPLICATED_COST = 3
"""A lazy tensor with several consumers is recomputed by each if it costs at most this, and else stored."""
MAX_SHARED_SIZE = 2048
"""A larger one is recomputed all the same, as a thread has little memory."""
MAX_FUSED_COST = 64
"""Bounds the recursion depth of `Tensor.read`."""

Rule = Callable[["Emitter", core.JaxprEqn, list[Tensor]], Tensor | Sequence[Tensor]]
"""Emits an equation. Its operands stay live until it returns, unless it removes them from the list."""
RULES: dict[str, Rule] = {}


def register_rule(*primitive_names: str) -> Callable[[Rule], Rule]:
    """Returns a decorator that makes a function the lowering rule of these primitives."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(primitive_names, rule))
        return rule

    return register


class Emitter:
    """Builds the body of one LLVM function."""

    def __init__(self, function: ir.Function, constants_pointer: ir.Value, max_unroll_factor: int) -> None:
        self.loops = LoopBuilder(function, max_unroll_factor)
        self.builder = self.loops.builder
        self.memory = Memory(self.loops, constants_pointer)

    def emit_jaxpr(self, jaxpr: Any, arguments: list[Tensor]) -> list[Tensor]:
        """Emits an open or a closed jaxpr inline.

        `arguments` is emptied, so that the jaxpr can update in place those that are not live elsewhere.
        """
        constants, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        equations, use_counts = _eliminate_dead_code(jaxpr)
        scope: dict[core.Var, Tensor] = {}

        def bind_variables(variables: Sequence[core.Var], tensors: list[Tensor]) -> None:
            with self.memory.keep_live(tensors):
                for variable, tensor in zip(variables, tensors, strict=True):
                    if use_counts[variable]:
                        scope[variable] = self._choose_storage(tensor, use_counts[variable])
            tensors.clear()

        def consume_variable(variable: core.Var | core.Literal) -> Tensor:
            if isinstance(variable, core.Literal):
                return self.memory.make_constant(variable.val, variable.aval)
            use_counts[variable] -= 1
            return scope[variable] if use_counts[variable] else scope.pop(variable)

        with self.memory.keep_live(scope.values()):
            bind_variables(jaxpr.invars, arguments)
            for variable, value in zip(jaxpr.constvars, constants, strict=True):
                if use_counts[variable]:
                    scope[variable] = self.memory.make_constant(value, variable.aval)
            for equation in equations:
                if (name := equation.primitive.name) not in RULES:
                    raise UnsupportedError(f"the GPU kernel does not support the primitive {name}")
                operands = [consume_variable(variable) for variable in equation.invars]
                with self.memory.keep_live(operands):
                    results = RULES[name](self, equation, operands)
                bind_variables(equation.outvars, [results] if isinstance(results, Tensor) else list(results))
            return [consume_variable(variable) for variable in jaxpr.outvars]

    def emit_decomposition(
        self, function: Callable[..., Any], equation: core.JaxprEqn, operands: list[Tensor]
    ) -> list[Tensor]:
        """Emits `function`, which computes `equation` with simpler primitives."""
        types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in map(get_type, equation.invars)]
        return self.emit_jaxpr(jax.make_jaxpr(function)(*types), operands)

    def _choose_storage(self, tensor: Tensor, use_count: int) -> Tensor:
        is_kernel_operand = tensor.pointer is not None and not tensor.buffers
        if tensor.size <= MAX_REGISTER_ARRAY_SIZE and not is_kernel_operand:
            return self.memory.load_registers(tensor)
        is_worth_storing = (
            use_count > 1 and tensor.cost > MAX_DUPLICATED_COST and tensor.size <= MAX_SHARED_SIZE
        )
        if is_worth_storing or tensor.cost > MAX_FUSED_COST:
            return self.memory.clone(tensor)
        return tensor


def _eliminate_dead_code(jaxpr: core.Jaxpr) -> tuple[list[core.JaxprEqn], collections.Counter[core.Var]]:
    """Returns the equations that the outputs depend on, and how often each variable is used."""
    use_counts = collections.Counter(v for v in jaxpr.outvars if not isinstance(v, core.Literal))
    equations = []
    for equation in reversed(jaxpr.eqns):
        if any(use_counts[variable] for variable in equation.outvars):
            equations.append(equation)
            use_counts.update(v for v in equation.invars if not isinstance(v, core.Literal))
    return equations[::-1], use_counts
