"""Fixtures and configuration for the whole suite."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

import popjax  # noqa: F401  (imported before JAX initializes, to create a CPU device for each core)

# Compilation dominates the suite's run time, so xdist workers and subprocesses share one cache.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
# As in the command line: with the default threshold, collections take much of the time of tracing.
gc.set_threshold(100_000)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="run every test as if marked `optimized`")


def pytest_configure(config):
    config.addinivalue_line("markers", "optimized: compiles with the options that users get, as `slow` does")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Runs the files with `optimized` tests, which take longest, first, so that the workers end together."""
    optimized_paths = {item.path for item in items if item.get_closest_marker("optimized")}
    items.sort(key=lambda item: item.path not in optimized_paths)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Disables XLA's optimizations for a test of logic. As a hook, this precedes fixtures of every scope."""
    from tests.compilation import set_optimization  # JAX reads the variables above when it is imported.

    is_marked = any(marker.name in ("optimized", "slow") for marker in item.iter_markers())
    set_optimization(is_marked or item.config.getoption("optimized"))


def load_reference_arrays(name):
    """Returns arrays recorded from the Java game. They are not in the repository, so they may be missing."""
    directory = Path(os.environ.get("POPJAX_REFERENCE_DATA", Path(__file__).parents[2] / "shared"))
    path = directory / "mario" / name
    if not path.exists():
        fail_or_skip = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        fail_or_skip(f"no recording of the Java game at {path}; set POPJAX_REFERENCE_DATA")
    return dict(np.load(path))


@pytest.fixture(scope="session")
def java_levels():
    return load_reference_arrays("levels.npz")


@pytest.fixture(scope="session")
def java_traces():
    return load_reference_arrays("traces.npz")


@pytest.fixture(scope="session")
def cli():
    """Returns a function that runs the `popjax` command in a subprocess."""

    def run_command(*arguments, **options):
        command = [sys.executable, "-m", "popjax", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, **options)

    return run_command
