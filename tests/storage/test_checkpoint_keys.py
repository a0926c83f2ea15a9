"""The table of checkpoint keys yields the keys of released checkpoints, whatever the fields are called."""

import ast
import json
from typing import NamedTuple

import jax
import pytest

from popjax.config.settings import validate_settings
from popjax.learners.evolution import TrainState
from popjax.storage.checkpoint_keys import OPTIONAL_KEYS, iterate_keys
from popjax.storage.config_file import read_config
from popjax.training.context import RunContext
from popjax.training.user_objects import UserObjects
from tests.released.store import DIRECTORY

# Resuming these runs takes too long for CI.
RUN_NAMES = "a2c-mario", "a2c-lunar-lander", "a2c-continuous-action", "tpg", "open-es", "evosax-MA_ES"


@pytest.mark.parametrize("name", RUN_NAMES)
def test_keys_equal_those_of_released_checkpoint(name):
    run_directory = DIRECTORY / "0.3.0" / name
    metadata = json.loads(next(run_directory.rglob("_METADATA")).read_bytes())
    stored_keys = {ast.literal_eval(path)[0] for path in metadata["tree_metadata"]}

    settings = validate_settings(read_config(run_directory / "config.toml"))
    tree = {"state": RunContext(settings, UserObjects()).get_state_shapes()}
    keys = {key for key, leaf in zip(iterate_keys(tree), jax.tree.leaves(tree), strict=True) if leaf.size}
    assert keys - OPTIONAL_KEYS == {key for key in stored_keys if key.startswith("state-")}


def test_user_class_is_stored_under_its_field_names():
    class Graph(NamedTuple):  # A class of popjax has this name too.
        mean: float

    state = TrainState(0, 0, 0, strategy_state=Graph(0.0), best_member=0, normalization_stats=None)
    assert list(iterate_keys(state)) == ["key", "generation", "stage", "search-mean", "leader"]
