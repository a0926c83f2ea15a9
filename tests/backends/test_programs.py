"""Random programs against XLA. They nest loops and branches, alias arrays and update them in place."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from jax import lax

from popjax.backends.gpu_kernel.compiler import UnsupportedError, compile_kernel
from popjax.backends.gpu_kernel.compiler.emitter import RULES
from popjax.backends.gpu_kernel.launch import launch_kernel
from popjax_envs.lane_ops import fusion_barrier
from tests.backends.kernels import assert_matches_xla

VARIABLE_COUNT = 3
STATEMENTS = {
    "alias": lambda a, b: b,
    "arithmetic": lambda a, b: a * 3 + b,
    "expression": lambda a, b: (a * 3 + b ^ a >> 2) - b * b,
    "reverse": lambda a, b: b[::-1],
    "roll": lambda a, b: jnp.roll(b, 1),
    "fill": lambda a, b: jnp.full_like(a, b[1]),
    "store": lambda a, b: a.at[b[0] % len(a)].set(b[2] + 1),
    "scatter": lambda a, b: a.at[b[:4] % len(a)].add(a[:4]),
    # Without the barrier, XLA's CPU compiler overwrites an overlapping window while it reads it.
    "window": lambda a, b: lax.dynamic_update_slice(a, fusion_barrier(b[:-2]), (b[0] % 3,)),
    "gather": lambda a, b: a[b % len(a)],
    "cumsum": lambda a, b: a + b.cumsum(),
}
CONTROL_FLOW = "while", "scan", "cond", "switch", "jit", "capture"


def make_program(rng, depth):
    """A list of (operation, target, source, nested programs)."""
    program = []
    for _ in range(rng.integers(1, 5)):
        operation = rng.choice(
            CONTROL_FLOW if depth and rng.random() < 0.5 else [*STATEMENTS, "swap", "store"]
        )
        nested = [make_program(rng, depth - 1) for _ in range(2)] if operation in CONTROL_FLOW else None
        program.append((str(operation), *map(int, rng.integers(VARIABLE_COUNT, size=2)), nested))
    return program


def run_program(program, variables):
    variables = list(variables)
    for operation, target, source, nested in program:
        a, b = variables[target], variables[source]
        if operation in STATEMENTS:
            variables[target] = STATEMENTS[operation](a, b)
        elif operation == "swap":
            variables[target], variables[source] = b, a
        else:
            variables = run_control_flow(operation, *nested, variables, target, b)
    return variables


def run_control_flow(operation, first, second, variables, target, operand):
    branches = [lambda v: run_program(first, v), lambda v: run_program(second, v), lambda v: v]
    if operation == "while":
        return lax.fori_loop(0, operand[0] % 4, lambda _, v: branches[0](v), variables)
    if operation == "capture":  # the loop reads the initial value of a variable that it also carries
        return lax.fori_loop(0, operand[0] % 4, lambda _, v: branches[0]([operand, *v[1:]]), variables)
    if operation == "scan":

        def run_iteration(carry, x):
            carry = branches[0]([carry[0].at[1].add(x), *carry[1:]])
            return carry, carry[target]

        variables, history = lax.scan(run_iteration, variables, operand[:3], reverse=target == 0)
        return [*variables[:-1], variables[-1] + history[0] - history[2]]
    if operation == "cond":
        return lax.cond(operand[0] % 2 == 0, *branches[:2], variables)
    return (
        lax.switch(operand[1] % 4, branches, variables)
        if operation == "switch"
        else jax.jit(branches[0])(variables)
    )


@settings(max_examples=20)
@given(seed=st.integers(0, 2**32 - 1), length=st.sampled_from([5, 20, 20, 150]))
def test_random_programs_match_xla(seed, length):
    rng = np.random.default_rng(seed)
    program = make_program(rng, depth=2)
    tables = rng.integers(0, 1000, (VARIABLE_COUNT, 16, length), np.int32)
    assert_matches_xla(lambda *variables: run_program(program, variables), *tables)


def test_batched_while_loop_matches_xla():
    def count_halvings(x):
        return lax.while_loop(lambda c: c[0] > 1, lambda c: (c[0] // 2, c[1] + 1), (x, 0))[1]

    assert_matches_xla(jax.vmap(count_halvings), np.arange(60, dtype=np.int32).reshape(3, 20) ** 2)


def test_calls_are_inlined():
    @jax.custom_vjp
    def double(x):
        return 2 * x

    double.defvjp(lambda x: (2 * x, None), lambda _, gradient: (2 * gradient,))

    def call_all(x):
        gradient = jax.grad(lambda x: (double(x) * x).sum())(x)
        return (
            jax.nn.relu(x),
            jax.checkpoint(double)(x),
            jax.custom_batching.sequential_vmap(double)(x),
            gradient,
        )

    assert_matches_xla(call_all, np.arange(-6, 6, dtype=np.float32).reshape(3, 4))


def test_error_in_a_rule_counts_as_unsupported(monkeypatch):
    monkeypatch.setitem(RULES, "sin", lambda *_: 1 / 0)
    with pytest.raises(UnsupportedError, match="failed with ZeroDivisionError"):
        compile_kernel(jnp.sin, jax.ShapeDtypeStruct((), np.float32))


@pytest.mark.parametrize(
    ("limit_name", "resource"),
    [("MAX_POINTER_COUNT", "array operands"), ("MAX_INSTRUCTIONS", "instructions")],
)
def test_exceeded_limit_raises_with_resource_and_limit(limit_name, resource, monkeypatch):
    monkeypatch.setattr(f"popjax.backends.gpu_kernel.compiler.kernel.{limit_name}", 3)
    with pytest.raises(UnsupportedError, match=rf"needs \d+ {resource}, over the limit of 3"):
        compile_kernel(jnp.sin, jax.ShapeDtypeStruct((), np.float32))


def test_loop_updates_its_table_in_place():
    def fill_table(table):
        return lax.fori_loop(
            0, table[0], lambda i, t: lax.cond(i > 2, lambda: t.at[i].set(i), lambda: t), table
        )

    kernel = compile_kernel(fill_table, jax.ShapeDtypeStruct((5000,), np.int32))
    assert kernel.source.count("alloca [5000 x i32]") == 1


def test_vmap_adds_jobs_to_one_launch_and_skipped_jobs_give_zero():
    scalar = jax.ShapeDtypeStruct((), np.int32)
    kernel = compile_kernel(lambda x, y: 10 * x + y, scalar, scalar)
    rows, x, y = (
        np.array([[0, 1], [-1, 0], [1, 0]], np.int32),
        np.arange(6).reshape(3, 2),
        np.arange(4).reshape(2, 2),
    )
    launch = jax.vmap(jax.vmap(lambda x, y: launch_kernel(kernel, rows, x, y), (None, 0)), (0, None))
    expected = [[[10 * a[0] + b[1], 0, 10 * a[1] + b[0]] for b in y] for a in x]
    tables = jnp.asarray(x), jnp.asarray(y)
    np.testing.assert_array_equal(launch(*tables), expected)
    assert jax.jit(launch).lower(*tables).as_text().count("custom_call") == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jnp.convolve(x, x), "primitive conv_general_dilated"),
        (lambda x: x.astype(jnp.bfloat16), "dtype bfloat16"),
        (lambda x: jax.random.uniform(jax.random.key(x[0].astype(int), impl="rbg")), "dtype key<rbg>"),
        (lambda x: jax.debug.print("{}", x) or x, "side effects"),
        (lambda x: jnp.tile(x, 1000).cumsum(), "bytes of memory"),
        (lambda x: jnp.tile(x, 100).sort(), "sorts at most 1024"),
    ],
)
def test_unsupported_function_raises_with_its_cause(function, message):
    with pytest.raises(UnsupportedError, match=message):
        compile_kernel(function, jax.ShapeDtypeStruct((20,), np.float32))
