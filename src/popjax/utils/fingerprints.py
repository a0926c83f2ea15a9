"""Recognizes the objects that a run was trained with, whose code is never stored.

Two objects match if their params are equal and they behave alike in a short trial, up to the rounding of
another processor. Two exact checksums find a change that the trial misses: one of the object's data, and
one of its traced program or of a long trial. Both must differ, because the first also covers irrelevant
attributes and the second also depends on library versions.
"""

import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jaxtyping import PyTree

from popjax.utils.object_graph import ObjectGraph

TRIAL_STEP_COUNT = 16

Fingerprints = Mapping[str, Any]
"""The stored form of the fingerprint of "env", "policy" and "strategy", where the user passed an object."""


class ObjectFingerprint(NamedTuple):
    """The checksum of an object's params, the results of its trial, and its two exact checksums."""

    params_checksum: int
    trial_results: Any = ()
    checksums: tuple[int, ...] = ()

    def to_json(self) -> list[Any]:
        """Returns the stored form."""
        return [self.params_checksum, np.nan_to_num(self.trial_results).tolist(), *self.checksums]


def find_changed_object(expected: Fingerprints, actual: Fingerprints) -> str | None:
    """Returns the name of an object whose fingerprints do not match, or None.

    The exact checksums are compared only if both sides have them. Runs of popjax 0.3.0 have none.
    """
    for name, (params_checksum, trial, *checksums) in actual.items():
        old_params_checksum, old_trial, *old_checksums = expected.get(name, (None, ()))
        is_same_trial = len(trial) == len(old_trial) and np.allclose(trial, old_trial, rtol=1e-3, atol=1e-4)
        all_checksums_differ = checksums and old_checksums and np.not_equal(checksums, old_checksums).all()
        if params_checksum != old_params_checksum or not is_same_trial or all_checksums_differ:
            return name
    return None


def check_fingerprints(expected: Fingerprints, actual: Fingerprints) -> None:
    """Raises ValueError if an object is not the one that the run was trained with."""
    if name := find_changed_object(expected, actual):
        raise ValueError(f"cannot resume: {name} is not the object that the run was trained with")


def compute_data_checksum(value: object) -> int:
    """Returns a checksum of all data that is reachable from `value`."""
    return ObjectGraph(value, hash_all_arrays=True).data_checksum


def compute_program_checksum(jitted_function: Any, *arguments: Any) -> int:
    """Returns a checksum of the operations and the constants of the traced function."""
    closed_jaxpr = jitted_function.trace(*arguments).jaxpr
    constants = list(closed_jaxpr.consts)
    for equation in iterate_equations(closed_jaxpr.jaxpr):
        constants += [variable.val for variable in equation.invars if isinstance(variable, core.Literal)]
        constants += [getattr(param, "consts", ()) for param in equation.params.values()]
    text = re.sub(r" at \S+", "", str(closed_jaxpr))  # Removes memory addresses and file names.
    return zlib.crc32(text.encode(), compute_checksum(constants))


def compute_checksum(tree: PyTree) -> int:
    """Returns a checksum of the values of the leaves of `tree`."""

    def to_bytes(leaf: Any) -> bytes:
        is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes()

    return zlib.crc32(b"".join(map(to_bytes, jax.tree.leaves(tree))))


def iterate_equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Yields the equations of `jaxpr` and of all jaxprs nested in it."""
    for equation in jaxpr.eqns:
        yield equation
        for nested_jaxpr in core.jaxprs_in_params(equation.params):
            yield from iterate_equations(nested_jaxpr)
