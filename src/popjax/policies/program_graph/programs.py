"""Register machine programs, which compute a bid from an observation. Each instruction is one integer."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32, Int32, UInt32

from popjax.types import IntScalar, Observations
from popjax.utils.loops import get_element, get_row, run_for_loop, set_row

OPERATION_COUNT, REGISTER_COUNT = 6, 8
MAX_INPUTS = 2**18 - REGISTER_COUNT
"""Up to this input size, an instruction has 24 bits, which a float32 holds exactly."""
FLOAT32_MAX = np.finfo(np.float32).max


class Operation:
    """The opcodes."""

    ADD, SUBTRACT, MULTIPLY, DIVIDE, COSINE, NEGATE_IF_LESS = range(OPERATION_COUNT)


def _apply_operation(operation: Array, x: Float32[Array, "..."], y: Float32[Array, "..."]) -> Array:
    """Returns the new value of the destination `x`, given the source `y`. It saturates at `FLOAT32_MAX`."""

    def apply_arithmetic() -> Array:
        # Every operation is computed, because a processor cannot predict a branch on the opcode.
        added = x + jnp.where(operation == Operation.ADD, y, -y)
        scaled = jnp.where(operation == Operation.MULTIPLY, x * y, x / jnp.where(y == 0, 1, y))
        result = jnp.where(operation <= Operation.SUBTRACT, added, scaled)
        result = jnp.where(operation == Operation.NEGATE_IF_LESS, jnp.where(x < y, -x, x), result)
        # `clamp` takes several times as long as these selects, because of its handling of NaN.
        result = jnp.where(result > FLOAT32_MAX, FLOAT32_MAX, result)
        return jnp.where(result < -FLOAT32_MAX, -FLOAT32_MAX, result)

    return lax.cond(operation == Operation.COSINE, lambda: jnp.cos(y), apply_arithmetic)


class Instruction(NamedTuple):
    """An unpacked instruction. Its fields are Python integers, or NumPy or JAX arrays of integers."""

    operation: Any
    destination: Any
    """A register index."""
    source: Any
    """A register index, or `REGISTER_COUNT` plus an input index."""

    @classmethod
    def unpack(cls, word: Any) -> "Instruction":
        """Splits `word` into its bit fields."""
        return cls(word & 7, word >> 3 & 7, word >> 6)

    def pack(self) -> Any:
        """Returns the word that `unpack` splits."""
        return self.operation | self.destination << 3 | self.source << 6


class Programs(NamedTuple):
    """One program, or a pool of programs."""

    code: Int32[Array, "*programs instructions"]
    """The packed instructions. Those from a program's `length` on are padding."""
    length: Int32[Array, "*programs"]


class _MachineState(NamedTuple):
    line: UInt32[Array, ""]
    registers: Float32[Array, "registers *lanes"]


def compute_bid(programs: Programs, index: IntScalar, observation: Observations) -> Float32[Array, "*lanes"]:
    """Runs the program at `index`, with all registers initially 0, and returns register 0."""
    # Unsigned indices avoid half of XLA's bounds checks.
    row, length = index.astype(jnp.uint32), get_row(programs.length, index).astype(jnp.uint32)

    def execute_line(state: _MachineState) -> _MachineState:
        line, registers = state
        word = get_element(programs.code, row, line).astype(jnp.uint32)
        operation, destination, source = Instruction.unpack(word)
        register_value = get_row(registers, source & REGISTER_COUNT - 1)
        input_value = get_row(observation, source - REGISTER_COUNT)
        x = get_row(registers, destination)
        y = jnp.where(source < REGISTER_COUNT, register_value, input_value)
        return _MachineState(line + 1, set_row(registers, _apply_operation(operation, x, y), destination))

    registers = jnp.zeros((REGISTER_COUNT, *observation.shape[1:]), jnp.float32)
    initial_state = _MachineState(jnp.uint32(0), registers)
    return lax.while_loop(lambda state: state.line < length, execute_line, initial_state).registers[0]


def remove_introns(program: Programs) -> Programs:
    """Returns one program without the instructions that cannot affect its bid."""
    return _remove_dead_code(_remove_no_ops(program))


def _get_bit_mask(operand: IntScalar) -> IntScalar:
    """Returns the bit of `operand` in a set of registers, or 0 if it is an input."""
    return jnp.where(operand < REGISTER_COUNT, 1 << operand, 0)


def _remove_no_ops(program: Programs) -> Programs:
    """Removes the instructions that change nothing because a register is still 0."""

    def visit_line(line: IntScalar, carry: tuple[Programs, Array]) -> tuple[Programs, Array]:
        output, written_mask = carry
        word = get_row(program.code, line)
        operation, destination, source = Instruction.unpack(word)
        is_x_zero = written_mask & _get_bit_mask(destination) == 0
        is_y_zero = (source < REGISTER_COUNT) & (written_mask & _get_bit_mask(source) == 0)
        is_no_op = jnp.where(
            operation <= Operation.SUBTRACT,
            is_y_zero,
            (operation != Operation.COSINE) & is_x_zero | (operation == Operation.DIVIDE) & is_y_zero,
        )
        output = Programs(set_row(output.code, word, output.length), output.length + ~is_no_op)
        return output, written_mask | jnp.where(is_no_op, 0, _get_bit_mask(destination))

    empty = program._replace(length=jnp.int32(0))
    output, _ = run_for_loop(program.length, visit_line, (empty, jnp.int32(0)))
    return output


def _remove_dead_code(program: Programs) -> Programs:
    """Removes the instructions that do not reach register 0, by a backward liveness analysis."""
    capacity = len(program.code)

    def visit_line(offset: IntScalar, carry: tuple[Programs, Array]) -> tuple[Programs, Array]:
        output, live_out = carry
        word = get_row(program.code, program.length - 1 - offset)
        operation, destination, source = Instruction.unpack(word)
        is_live = live_out & _get_bit_mask(destination) != 0
        # The cosine is the only operation that does not read its destination.
        live_in = jnp.where(operation == Operation.COSINE, live_out & ~_get_bit_mask(destination), live_out)
        live_in |= _get_bit_mask(source)
        output = Programs(set_row(output.code, word, capacity - 1 - output.length), output.length + is_live)
        return output, jnp.where(is_live, live_in, live_out)

    empty = Programs(jnp.zeros(2 * capacity, jnp.int32), jnp.int32(0))
    (code, length), _ = run_for_loop(program.length, visit_line, (empty, jnp.int32(1)))
    return Programs(lax.dynamic_slice(code, (capacity - length,), (capacity,)), length)
