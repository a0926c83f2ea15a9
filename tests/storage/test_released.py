"""Runs that earlier releases stored load, score the same and resume. `released/store.py` stores new ones."""

import json
import re
import shutil

import pandas as pd
import pytest

import popjax
from popjax.backends.host.worker_pool import keep_worker_pool
from tests.released.store import DIRECTORY, NEXT_METRICS, make_objects

pytestmark = pytest.mark.optimized

SLOW_NAMES = re.compile(
    "mario|evosax-(?!instance)|sep-cma-es|^tpg|custom-strategy|a2c-(lunar|continuous|boolean)"
    "|gymnax-(conv|dict|learned)|gymnasium-(continuous|multibinary)"
)
"""Runs that CI has no time for. The others cover each learner and each changed encoding."""
RUN_DIRECTORIES = [
    pytest.param(
        path,
        id=path.relative_to(DIRECTORY).as_posix(),
        marks=[pytest.mark.slow] if SLOW_NAMES.search(path.name) else [],
    )
    for path in sorted(config.parent for config in DIRECTORY.rglob("config.toml"))
]
TOLERANCE = 1e-3
"""Covers the rounding of another processor, core count or JAX version in episodes of a few steps."""


@pytest.fixture(scope="module", autouse=True)
def shared_worker_pool():
    """Starts one simulator process for all runs, instead of one per core for each call."""
    with keep_worker_pool(max_workers=1):
        yield


@pytest.mark.parametrize("run_directory", RUN_DIRECTORIES)
def test_released_run_scores_the_same_and_resumes(run_directory, tmp_path):
    objects = make_objects(run_directory.name)
    has_next_metrics = (run_directory / NEXT_METRICS).exists()

    expected_mean = json.loads((run_directory / "result.json").read_bytes())["mean"]
    actual_mean = popjax.load(run_directory, objects.get("policy")).test(objects.get("env")).mean
    # Runs without `NEXT_METRICS` have episodes of 500 steps, which amplify rounding errors.
    assert actual_mean == pytest.approx(expected_mean, rel=TOLERANCE if has_next_metrics else 0.02)

    shutil.copytree(run_directory, tmp_path, dirs_exist_ok=True)
    batches = []
    run = popjax.resume(tmp_path, generations=4, progress=False, callback=batches.append, **objects)
    assert pd.concat(batches).generation.tolist() == [3, 4]
    stored_rows = pd.read_csv(run_directory / "metrics.csv")
    assert_rows_match(run.history[:2], stored_rows, 1e-5)
    if has_next_metrics:
        assert_rows_match(run.history[2:], pd.read_csv(run_directory / NEXT_METRICS), TOLERANCE)


def assert_rows_match(actual, expected, tolerance):
    """Compares the columns of `expected`, as a later release may add others."""
    actual = actual[expected.columns].reset_index(drop=True)
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=tolerance, atol=tolerance)
