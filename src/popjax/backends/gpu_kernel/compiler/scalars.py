"""Operations on scalars with XLA's semantics, which define the edge cases that LLVM leaves undefined."""

from collections.abc import Callable
from functools import partial

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value

from popjax.backends.gpu_kernel.compiler.core import I1, get_llvm_type

MATH_PREFIX = "__nv_"
"""Math functions have the names of NVIDIA's libdevice. The host resolves them to the C library's."""
MATH_FUNCTIONS = {
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "pow", "cbrt", "erf", "erfc", "lgamma", "nextafter"),
}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

ScalarOperation = Callable[..., Value]
"""Takes the builder, the dtype of the operands, and the operands."""


def call_function(builder: IRBuilder, name: str, result_type: ir.Type, *arguments: Value) -> Value:
    """Emits a call to the function `name`, and declares it if necessary."""
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def call_intrinsic(name: str, builder: IRBuilder, _: np.dtype, *operands: Value) -> Value:
    """Emits a call to the LLVM intrinsic `name` for the type of `operands`."""
    llvm_type = operands[0].type
    return call_function(builder, f"llvm.{name}.{llvm_type.intrinsic_name}", llvm_type, *operands)


def call_math(name: str, builder: IRBuilder, dtype: np.dtype, *operands: Value) -> Value:
    """Emits a call to the function `name` of the target's math library."""
    suffix = "f" if dtype == np.float32 else ""
    return call_function(builder, f"{MATH_PREFIX}{name}{suffix}", operands[0].type, *operands)


def compare(operator: str, builder: IRBuilder, dtype: np.dtype, x: Value, y: Value) -> Value:
    """Emits a comparison. If an operand is NaN, only `!=` is true."""
    if dtype.kind == "f":
        return (builder.fcmp_unordered if operator == "!=" else builder.fcmp_ordered)(operator, x, y)
    return (builder.icmp_signed if dtype.kind == "i" else builder.icmp_unsigned)(operator, x, y)


def _compare_total_order(operator: str, builder: IRBuilder, dtype: np.dtype, x: Value, y: Value) -> Value:
    """Orders floats as -NaN < -inf < -0 < 0 < inf < NaN."""
    if dtype.kind != "f":
        return compare(operator, builder, dtype, x, y)
    integer = ir.IntType(8 * dtype.itemsize)

    def get_sort_key(value: Value) -> Value:
        bits = builder.bitcast(value, integer)
        return builder.xor(bits, builder.lshr(builder.ashr(bits, integer(integer.width - 1)), integer(1)))

    return builder.icmp_signed(operator, get_sort_key(x), get_sort_key(y))


def convert(builder: IRBuilder, value: Value, source: np.dtype, target: np.dtype) -> Value:
    """Converts `value` from dtype `source` to `target`. Float to integer saturates, and NaN becomes 0."""
    target_type = get_llvm_type(target)
    if value.type == target_type:
        return value
    if target.kind == "b":
        return compare("!=", builder, source, value, value.type(0))
    if source.kind == "f" and target.kind == "f":
        return (builder.fpext if target.itemsize > source.itemsize else builder.fptrunc)(value, target_type)
    if source.kind == "f":
        sign = "s" if target.kind == "i" else "u"
        name = f"llvm.fpto{sign}i.sat.{target_type}.{value.type.intrinsic_name}"
        return call_function(builder, name, target_type, value)
    if target.kind == "f":
        return (builder.sitofp if source.kind == "i" else builder.uitofp)(value, target_type)
    if target_type.width < value.type.width:
        return builder.trunc(value, target_type)
    return (builder.sext if source.kind == "i" else builder.zext)(value, target_type)


def _apply_arithmetic(name: str, builder: IRBuilder, dtype: np.dtype, x: Value, y: Value) -> Value:
    if dtype.kind == "f":  # XLA also contracts a multiply and an add
        return getattr(builder, f"f{name}")(x, y, flags=["contract"])
    if dtype.kind == "b" and name == "add":
        return builder.or_(x, y)
    return getattr(builder, name)(x, y)


def _divide(name: str, builder: IRBuilder, dtype: np.dtype, x: Value, y: Value) -> Value:
    """For integers, x / 0 is -1, x % 0 is x, and the minimum divided by -1 is the minimum."""
    if dtype.kind == "f":
        return builder.fdiv(x, y) if name == "div" else call_math("fmod", builder, dtype, x, y)
    is_undefined = is_zero = builder.icmp_signed("==", y, y.type(0))
    if dtype.kind == "i":
        is_minimum = builder.icmp_signed("==", x, x.type(int(np.iinfo(dtype).min)))
        is_overflow = builder.and_(is_minimum, builder.icmp_signed("==", y, y.type(-1)))
        is_undefined = builder.or_(is_zero, is_overflow)
    instruction = getattr(builder, ("s" if dtype.kind == "i" else "u") + name)
    result = instruction(x, builder.select(is_undefined, y.type(1), y))
    return builder.select(is_zero, x.type(-1) if name == "div" else x, result)


def _select_extreme(name: str, builder: IRBuilder, dtype: np.dtype, x: Value, y: Value) -> Value:
    """NaN propagates."""
    intrinsic = {"f": f"{name}imum", "i": f"s{name}"}.get(dtype.kind, f"u{name}")
    return call_intrinsic(intrinsic, builder, dtype, x, y)


def _clamp(builder: IRBuilder, dtype: np.dtype, low: Value, x: Value, high: Value) -> Value:
    return _select_extreme("min", builder, dtype, _select_extreme("max", builder, dtype, x, low), high)


def _shift_logical(name: str, builder: IRBuilder, _: np.dtype, x: Value, count: Value) -> Value:
    """A count of the bit width or more gives 0."""
    is_in_range = builder.icmp_unsigned("<", count, x.type(x.type.width))
    return builder.select(is_in_range, getattr(builder, name)(x, count), x.type(0))


def _shift_arithmetic(builder: IRBuilder, dtype: np.dtype, x: Value, count: Value) -> Value:
    return builder.ashr(x, call_intrinsic("umin", builder, dtype, count, x.type(x.type.width - 1)))


def _get_absolute(builder: IRBuilder, dtype: np.dtype, x: Value) -> Value:
    if dtype.kind == "f":
        return call_intrinsic("fabs", builder, dtype, x)
    return call_intrinsic("abs", builder, dtype, x, I1(0)) if dtype.kind == "i" else x


def _get_sign(builder: IRBuilder, dtype: np.dtype, x: Value) -> Value:
    if dtype.kind != "f":
        return _clamp(builder, dtype, x.type(-1 if dtype.kind == "i" else 0), x, x.type(1))
    unit = call_intrinsic("copysign", builder, dtype, x.type(1), x)
    return builder.select(builder.fcmp_ordered("!=", x, x.type(0)), unit, x)


OPERATIONS: dict[str, ScalarOperation] = {
    **{name: partial(_apply_arithmetic, name) for name in ("add", "sub", "mul")},
    **{name: partial(_divide, name) for name in ("div", "rem")},
    **{name: partial(_select_extreme, name) for name in ("min", "max")},
    **{name: partial(call_intrinsic, name) for name in ("sqrt", "floor", "ceil")},
    **{name: partial(call_math, name) for name in MATH_FUNCTIONS},
    **{name: partial(compare, operator) for name, operator in COMPARISONS.items()},
    **{f"{name}_to": partial(_compare_total_order, COMPARISONS[name]) for name in ("eq", "lt", "le")},
    "add_any": partial(_apply_arithmetic, "add"),
    "and": lambda builder, _, x, y: builder.and_(x, y),
    "or": lambda builder, _, x, y: builder.or_(x, y),
    "xor": lambda builder, _, x, y: builder.xor(x, y),
    "not": lambda builder, _, x: builder.not_(x),
    "neg": lambda builder, dtype, x: builder.fneg(x) if dtype.kind == "f" else builder.neg(x),
    "abs": _get_absolute,
    "sign": _get_sign,
    "clamp": _clamp,
    "shift_left": partial(_shift_logical, "shl"),
    "shift_right_logical": partial(_shift_logical, "lshr"),
    "shift_right_arithmetic": _shift_arithmetic,
    "population_count": partial(call_intrinsic, "ctpop"),
    "clz": lambda builder, dtype, x: call_intrinsic("ctlz", builder, dtype, x, I1(0)),
}
"""By the name of the JAX primitive."""
