"""Helpers that inspect and compare run directories."""

import time

import pandas as pd

# Runs the CLI with a checkpoint after every compiled call, so that most signals arrive during a write.
FREQUENT_CHECKPOINT_SCRIPT = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # The test runner may ignore SIGINT.
from popjax import cli
from popjax.training import loop
loop.CHECKPOINT_SECONDS, loop.MAX_CHECKPOINT_FRACTION, loop.CALL_SECONDS = 0, 1e9, 0.01
cli.main()
"""


def list_checkpoints(run_directory):
    return {path.name for path in run_directory.glob("checkpoints/*") if path.name.isdecimal()}


def wait_for_new_checkpoint(process, run_directory):
    initial_names, deadline = list_checkpoints(run_directory), time.monotonic() + 120
    while list_checkpoints(run_directory) <= initial_names and process.poll() is None:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def assert_same_run(actual, expected):
    """Asserts that two run directories have identical policy files and metrics, except for `seconds`."""
    assert (actual / "policy.safetensors").read_bytes() == (expected / "policy.safetensors").read_bytes()
    metrics = [pd.read_csv(path / "metrics.csv").drop(columns="seconds") for path in (actual, expected)]
    pd.testing.assert_frame_equal(*metrics, check_exact=True)
