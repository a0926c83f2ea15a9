"""The archive and the quality-diversity strategies, on functions instead of episodes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial import KDTree

from popjax.strategies import CMAMAE, MapElites, NoveltyES
from popjax.strategies.quality_diversity.archive import ArchiveState, CellLayout
from popjax.strategies.quality_diversity.novelty_es import compute_novelty

BOUNDS = (-1.0, 1.0), (0.0, 3.0)
KEY = jax.random.key(0)


def test_archive_keeps_first_best_member_of_each_cell():
    rng, layout = np.random.default_rng(0), CellLayout.from_options(BOUNDS, (4, 3), None)
    archive, expected = ArchiveState.make_empty(layout, weight_count=1, normalization_size=1), {}

    @jax.jit
    def insert(archive, descriptors, fitness, members, generation):
        return archive.insert(layout.find_cells(descriptors, None), fitness, members, generation)

    for generation in range(10):
        descriptors, members = rng.normal((0, 1), 0.7, (6, 2)), rng.random((6, 1), np.float32)
        fitness = rng.choice([-2, 0, 1, 3, np.nan, np.inf], 6)
        archive = insert(archive, descriptors, fitness, members, np.float32([generation]))
        for (x, y), value, (weight,) in zip(descriptors, fitness, members, strict=True):
            cell = 3 * np.digitize(x, [-0.5, 0, 0.5]) + np.digitize(y, [1, 2])
            if np.isfinite(value) and value > expected.get(cell, [-np.inf])[0]:
                expected[cell] = [value, weight, generation]
    rows = np.column_stack([archive.fitness, archive.weights, archive.normalization])
    assert {cell: rows[cell].tolist() for cell in np.flatnonzero(archive.is_filled)} == expected
    counts = np.bincount(jax.jit(lambda: archive.sample_cells(KEY, (4000,)))(), minlength=12)
    np.testing.assert_allclose(counts, archive.is_filled * 4000 / len(expected), rtol=0.25)


def test_voronoi_cells_are_nearest_centroids_of_similar_size():
    layout = CellLayout.from_options(BOUNDS, None, 16)
    points, centroids = np.random.default_rng(1).random((4000, 2)), layout.make_centroids()
    cells = jax.jit(layout.find_cells)(points * (2, 3) + (-1, 0), centroids)
    np.testing.assert_array_equal(cells, KDTree(centroids).query(points)[1])
    np.testing.assert_allclose(np.bincount(cells), 250, rtol=0.5)


def test_novelty_is_mean_distance_to_nearest_stored_behaviors():
    points, behaviors = np.random.default_rng(2).random((2, 8, 3))
    for stored_count in 2, 6:
        stored = np.where(np.arange(8)[:, None] < stored_count, behaviors, np.inf)
        expected = KDTree(behaviors[:stored_count]).query(points, min(3, stored_count))[0].mean(axis=1)
        np.testing.assert_allclose(
            jax.jit(compute_novelty, static_argnums=2)(points, stored, 3), expected, 1e-5
        )


def run_generations(strategy, generation_count):
    """The descriptor is the first two weights. A fifth of the members fail."""
    strategy = strategy.bind_descriptor(BOUNDS)

    def run_generation(generation, state):
        ask_key, tell_key = jax.random.split(jax.random.fold_in(KEY, generation))
        members, state = strategy.ask(ask_key, state)
        fitness = jnp.where(
            np.arange(len(members)) % 5, 10 - jnp.square(members[:, 2:] - 1).sum(axis=1), jnp.nan
        )
        return strategy.tell(tell_key, members, fitness, state._replace(descriptors=members[:, :2]))

    return jax.jit(
        lambda: jax.lax.fori_loop(0, generation_count, run_generation, strategy.init(KEY, jnp.zeros(4)))
    )()


@pytest.mark.parametrize(
    "strategy", [MapElites(32, grid=4), CMAMAE(32, grid=4, emitters=2, threshold_rate=0.1)]
)
def test_fills_every_cell_with_near_optimal_elite(strategy):
    archive = run_generations(strategy, 200).archive
    assert (archive.fitness > 9.8).all()
    cells = strategy.bind_descriptor(BOUNDS).layout.find_cells(archive.weights[:, :2], None)
    np.testing.assert_array_equal(cells, np.arange(16))


def test_cma_mae_threshold_follows_batch_update_rule():
    strategy = CMAMAE(threshold_rate=0.5)
    thresholds = strategy._raise_thresholds(np.ones(3), np.array([0, 0, 0, 1]), np.array([2, 6, -1, np.nan]))
    np.testing.assert_allclose(thresholds, [0.25 * 1 + 0.75 * 5, 1, 1])


@pytest.mark.parametrize(
    ("strategy", "bounds", "message"),
    [
        (MapElites(), (None,), "needs bounds"),
        (NoveltyES(), (None, (0, 1)), "needs bounds"),
        (MapElites(grid=(2, 3, 4)), BOUNDS, "1 number, or 2"),
        (MapElites(grid=10**5), BOUNDS, "the limit is"),
        (MapElites(grid=4, centroids=4), BOUNDS, "give only one"),
        (CMAMAE(30, emitters=4), BOUNDS, "multiple of emitters = 4"),
        (NoveltyES(7), BOUNDS, "must be even"),
        (NoveltyES(novelty_weight=2), BOUNDS, "novelty_weight"),
    ],
)
def test_rejects_invalid_options(strategy, bounds, message):
    with pytest.raises(ValueError, match=message):
        strategy.bind_descriptor(bounds).check(4)
