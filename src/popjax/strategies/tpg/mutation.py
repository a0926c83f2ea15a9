"""Random programs, and the mutation operators for one program."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from popjax.policies.program_graph.graph import GraphLayout
from popjax.policies.program_graph.programs import OPERATION_COUNT, REGISTER_COUNT, Instruction, Programs
from popjax.strategies.tpg.base import TPGSettings
from popjax.strategies.tpg.primitives import HashKey, Index
from popjax.utils.loops import get_row, run_for_loop, set_row


def sample_program(key: HashKey, layout: GraphLayout) -> Programs:
    """Returns a random program, whose length is uniform from 1 to `layout.max_instructions`."""
    length_key, code_key = key.split(2)
    code = _sample_instruction(code_key.fold_in(np.arange(layout.max_instructions)), layout).pack()
    return Programs(code, 1 + length_key.sample_int(layout.max_instructions))


def sample_other_index(key: HashKey, index: Index, bound: Index | int) -> Index:
    """Returns a random index below `bound` that differs from `index`, unless `bound` is 1."""
    return (index + 1 + key.sample_int(bound - 1)) % jnp.maximum(bound, 1)


def mutate_program(key: HashKey, settings: TPGSettings, program: Programs) -> Programs:
    """Applies each operator with its probability. The length stays from 1 to the array's capacity."""
    delete_key, insert_key, swap_key, resample_key = key.split(4)
    program = _delete_instruction(delete_key, settings, program)
    program = _insert_instruction(insert_key, settings, program)
    program = _swap_instructions(swap_key, settings, program)
    return _resample_field(resample_key, settings, program)


def _sample_instruction(key: HashKey, layout: GraphLayout) -> Instruction:
    """The source is a register or an input with equal probability, regardless of the number of inputs."""
    operation_key, destination_key, source_type_key, source_key = key.split(4)
    operation = operation_key.sample_int(OPERATION_COUNT)
    destination = destination_key.sample_int(REGISTER_COUNT)
    is_register, register = source_type_key.sample_bernoulli(0.5), source_key.sample_int(REGISTER_COUNT)
    source = jnp.where(is_register, register, REGISTER_COUNT + source_key.sample_int(layout.input_size))
    return Instruction(operation, destination, source)


def _delete_instruction(key: HashKey, settings: TPGSettings, program: Programs) -> Programs:
    (code, length), (apply_key, index_key) = program, key.split(2)
    is_applied = apply_key.sample_bernoulli(settings.delete_instruction) & (length > 1)
    index = index_key.sample_int(length)

    def shift_left(offset: Index, code: Array) -> Array:
        return set_row(code, get_row(code, index + offset + 1), index + offset)

    code = run_for_loop(jnp.where(is_applied, length - 1 - index, 0), shift_left, code)
    return Programs(code, length - is_applied)


def _insert_instruction(key: HashKey, settings: TPGSettings, program: Programs) -> Programs:
    (code, length), (apply_key, index_key, instruction_key) = program, key.split(3)
    is_applied = apply_key.sample_bernoulli(settings.add_instruction) & (length < len(code))
    index = index_key.sample_int(length + 1)

    def shift_right(offset: Index, code: Array) -> Array:
        return set_row(code, get_row(code, length - offset - 1), length - offset)

    code = run_for_loop(jnp.where(is_applied, length - index, 0), shift_right, code)
    new_word = _sample_instruction(instruction_key, settings.layout).pack()
    word = jnp.where(is_applied, new_word, get_row(code, index))
    return Programs(set_row(code, word, index), length + is_applied)


def _swap_instructions(key: HashKey, settings: TPGSettings, program: Programs) -> Programs:
    (code, length), (apply_key, first_key, second_key) = program, key.split(3)
    first, is_applied = first_key.sample_int(length), apply_key.sample_bernoulli(settings.swap_instructions)
    second = jnp.where(is_applied, sample_other_index(second_key, first, length), first)
    half_swapped = set_row(code, get_row(code, second), first)
    return Programs(set_row(half_swapped, get_row(code, first), second), length)


def _resample_field(key: HashKey, settings: TPGSettings, program: Programs) -> Programs:
    """Resamples the operation, the destination or the source of one instruction."""
    (code, length), (apply_key, index_key, field_key, instruction_key) = program, key.split(4)
    index, is_applied = index_key.sample_int(length), apply_key.sample_bernoulli(settings.mutate_instruction)
    field_index = jnp.where(is_applied, field_key.sample_int(3), -1)
    new, old = _sample_instruction(instruction_key, settings.layout), Instruction.unpack(get_row(code, index))
    mutated = Instruction(*(jnp.where(field_index == field, new[field], old[field]) for field in range(3)))
    return Programs(set_row(code, mutated.pack(), index), length)
