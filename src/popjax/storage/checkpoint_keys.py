"""The key under which a checkpoint stores each array. `checkpoint_keys.toml` declares them."""

import tomllib
from collections.abc import Iterator
from importlib import resources

import jax
from jaxtyping import PyTree

STORED_KEYS = tomllib.loads(resources.files(__package__).joinpath("checkpoint_keys.toml").read_text("utf-8"))
OPTIONAL_KEYS = {
    "state-workers-progress-rounding_error",
    "state-workers-counts-failed_episodes",
    "state-search-is_corrected",
}
"""Arrays that checkpoints of 0.3.0 lack, and that are then zero."""


def iterate_keys(tree: PyTree, prefix: tuple[str, ...] = (), table_name: str = "") -> Iterator[str]:
    """Yields the stored key of each leaf of `tree`, in the order of `jax.tree.leaves`.

    Args:
        tree: A node of the state.
        prefix: The stored keys on the path to `tree`.
        table_name: "Class.field" of the field that holds `tree`.
    """
    if jax.tree_util.all_leaves([tree]):
        yield "-".join(prefix)
        return
    if type(tree).__module__.partition(".")[0] in ("popjax", "popjax_envs"):
        table_name = type(tree).__name__
    for path, child in jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree):
        name = jax.tree_util.keystr(path, simple=True)
        key = STORED_KEYS[table_name][name] if table_name in STORED_KEYS else name
        yield from iterate_keys(child, (*prefix, key), f"{table_name}.{name}")
