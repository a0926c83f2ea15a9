"""Switches XLA between the options that users get and options that compile several times faster."""

import os

import jax
from jax._src import compiler

import popjax.backends.compilation  # noqa: F401  (reads XLA_FLAGS on import, so before they change)

UNOPTIMIZED_OPTIONS = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
if jax.__version_info__ < (0, 11):
    UNOPTIMIZED_OPTIONS["xla_cpu_use_fusion_emitters"] = False

_INITIAL_FLAGS = os.environ["XLA_FLAGS"]
_get_default_options = compiler.get_compile_options


def _get_unoptimized_options(*arguments, env_options_overrides=None, **keywords):
    overrides = (env_options_overrides or {}) | UNOPTIMIZED_OPTIONS
    return _get_default_options(*arguments, env_options_overrides=overrides, **keywords)


def set_optimization(is_enabled):
    """Selects the options of every later compilation, in this process and in new subprocesses."""
    get_options = _get_default_options if is_enabled else _get_unoptimized_options
    if compiler.get_compile_options is get_options:
        return
    jax.devices()  # XLA parses XLA_FLAGS once, when it starts. Later values only affect subprocesses.
    compiler.get_compile_options = get_options
    flags = [] if is_enabled else [f"--{name}={value}".lower() for name, value in UNOPTIMIZED_OPTIONS.items()]
    os.environ["XLA_FLAGS"] = " ".join([_INITIAL_FLAGS, *flags])
    jax.clear_caches()  # The keys of JAX's in-memory caches do not include these options.
