"""`jax.random` with Threefry keys. A key is one uint64, whose low half is the first word of its data."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from jax.extend.random import threefry_prng_impl
from llvmlite import ir

from popjax.backends.gpu_kernel.compiler import core, scalars
from popjax.backends.gpu_kernel.compiler.core import I32, I64, UINT32, UINT64, Index, Tensor
from popjax.backends.gpu_kernel.compiler.emitter import Emitter, register_rule
from popjax.backends.gpu_kernel.compiler.rules.elementwise import get_result_dtype, map_elements
from popjax.backends.gpu_kernel.compiler.rules.shapes import get_result_shape

# Threefry-2x32 with 20 rounds (Salmon et al., 2011).
ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
KEY_PARITY = 0x1BD11BDA
THREEFRY_FUNCTION = "threefry2x32"
THREEFRY_COST = 70


def _pack_words(builder: ir.IRBuilder, low: ir.Value, high: ir.Value) -> ir.Value:
    return builder.or_(builder.zext(low, I64), builder.shl(builder.zext(high, I64), I64(32)))


def _get_word(builder: ir.IRBuilder, pair: ir.Value, position: ir.Value) -> ir.Value:
    is_high = builder.icmp_signed("!=", position, I32(0))
    return builder.trunc(builder.select(is_high, builder.lshr(pair, I64(32)), pair), I32)


@register_rule("random_wrap")
def _lower_wrap(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> Tensor:
    def read(index: Index) -> ir.Value:
        return _pack_words(emitter.builder, data.read((*index, 0)), data.read((*index, 1)))

    (data,) = operands
    return core.make_lazy(operands, get_result_shape(equation), get_result_dtype(equation), read, cost=1)


@register_rule("random_unwrap")
def _lower_unwrap(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> Tensor:
    def read(index: Index) -> ir.Value:
        return _get_word(emitter.builder, keys.read(index[:-1]), core.to_value(index[-1]))

    keys = emitter.memory.materialize(operands[0])
    return core.make_lazy([keys], get_result_shape(equation), UINT32, read, cost=1)


def _define_threefry(module: ir.Module) -> ir.Function:
    """Returns the hash as a function. Inlined, a few dozen copies take LLVM's GPU back end minutes."""
    if THREEFRY_FUNCTION in module.globals:
        return module.globals[THREEFRY_FUNCTION]
    function = ir.Function(module, ir.FunctionType(I64, [I32] * 4), THREEFRY_FUNCTION)
    function.attributes.add("noinline")
    builder, (key_0, key_1, x, y) = ir.IRBuilder(function.append_basic_block()), function.args
    schedule = key_0, key_1, builder.xor(builder.xor(key_0, key_1), I32(KEY_PARITY))
    x, y = builder.add(x, key_0), builder.add(y, key_1)
    for injection in range(1, 6):
        for rotation in ROTATIONS[(injection - 1) % 2]:
            x = builder.add(x, y)
            y = builder.xor(x, scalars.call_intrinsic("fshl", builder, UINT32, y, y, I32(rotation)))
        x = builder.add(x, schedule[injection % 3])
        y = builder.add(builder.add(y, schedule[(injection + 1) % 3]), I32(injection))
    builder.ret(_pack_words(builder, x, y))
    return function


@register_rule("threefry2x32")
def _lower_threefry(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> list[Tensor]:
    builder, function = emitter.builder, _define_threefry(emitter.builder.module)
    hashes = map_elements(lambda *words: builder.call(function, words), operands, UINT64, THREEFRY_COST)
    pairs = emitter.memory.materialize(hashes)
    return [map_elements(partial(_get_word, builder, position=I32(i)), [pairs], UINT32) for i in (0, 1)]


@register_rule("iota_2x32_shape")
def _lower_counters(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> list[Tensor]:
    """Returns the high and the low word of each element's offset. In a thread, the high one is always 0."""
    shape = get_result_shape(equation)
    low_words = Tensor(shape, UINT32, lambda index: core.to_value(core.ravel_index(index, shape)))
    return [Tensor(shape, UINT32, lambda _: I32(0)), low_words]


@register_rule("random_seed", "random_split", "random_fold_in", "random_bits")
def _lower_key_operation(emitter: Emitter, equation: JaxprEqn, operands: list[Tensor]) -> list[Tensor]:
    """Applies JAX's own implementation to the data of each key."""
    name, params = equation.primitive.name, equation.params
    get_result_dtype(equation)  # Raises `UnsupportedError` for the key of another generator.

    def apply_to_scalars(first: jax.Array, *others: jax.Array) -> jax.Array:
        data = first if name == "random_seed" else jax.random.key_data(first)
        if name == "random_bits":
            return threefry_prng_impl.random_bits(data, params["bit_width"], params["shape"])
        if name == "random_seed":
            data = threefry_prng_impl.seed(data)
        elif name == "random_split":
            data = threefry_prng_impl.split(data, params["shape"])
        else:
            data = threefry_prng_impl.fold_in(data, *others)
        return jax.random.wrap_key_data(data, impl="threefry2x32")

    def apply_to_arrays(*arrays: jax.Array) -> jax.Array:
        shape = np.broadcast_shapes(*(array.shape for array in arrays))
        function: Callable[..., jax.Array] = apply_to_scalars
        for _ in shape:
            function = jax.vmap(function)
        return function(*(jax.numpy.broadcast_to(array, shape) for array in arrays))

    return emitter.emit_decomposition(apply_to_arrays, equation, operands)
