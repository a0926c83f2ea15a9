"""Scores the elites of a quality-diversity run again, because a lucky episode makes a member look elite.

Each elite moves to the cell of its behavior on the test episodes, and reports its return on them. Where
several meet in one cell, validation episodes decide among them, so that no reported score is selected for.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float32, Int32

from popjax.backends import base, distributed, selection
from popjax.backends.cpu_kernel.backend import is_light_workload
from popjax.envs.task import DEFAULT_TEST_EPISODE_COUNT, EvaluationSet
from popjax.evaluation.evaluate import score_weights, score_weights_jitted
from popjax.evaluation.result import Result
from popjax.learners.evolution import TrainState
from popjax.learners.quality_diversity import QualityDiversity
from popjax.rollout import failures
from popjax.rollout.objective import select_episodes
from popjax.rollout.spec import RolloutSpec, Scores
from popjax.storage.archive_file import Archive, write_archive
from popjax.storage.run_directory import RunDirectory
from popjax.training.context import RunContext
from popjax.types import Fitness, LearnerState, WeightMatrix
from popjax_envs.base import BatchedEnv

MIN_EPISODE_COUNT = 8
TRAINING_EPISODES_PER_TEST_EPISODE = 16
"""On a slow environment, this ratio keeps the scoring a small part of the run."""
MAX_BATCH_JOB_COUNT = 2**20

HostWeightMatrix = Float32[np.ndarray, "elites weights"]


class EliteScores(NamedTuple):
    """Each elite's mean return, its fitness as selection computes it, and its descriptor."""

    returns: Float32[np.ndarray, " elites"]
    fitness: Float32[np.ndarray, " elites"]
    descriptors: Float32[np.ndarray, "elites descriptors"]


def publish_archive(
    context: RunContext, directory: RunDirectory, state: LearnerState, result: Result
) -> tuple[Archive | None, Result]:
    """Scores and writes any archive in `state`. Returns it, and `result` with its figures added."""
    if not isinstance(learner := context.learner, QualityDiversity) or not learner.strategy.layout:
        return None, result
    archive, elite_count = score_archive(context, learner, state)
    directory.write(lambda path: write_archive(path, archive))
    best = float(archive.fitness.max()) if len(archive.cells) else None
    details = {
        "cells": archive.cell_count,
        "filled_cells": len(archive.cells),
        "training_elites": elite_count,
        "coverage": archive.coverage,
        "qd_score": archive.qd_score,
        "min_fitness": archive.min_fitness,
        "max_fitness": best,
        "episodes": archive.episode_count,
    }
    title = (
        f"archive of {elite_count:,} elites, scored again on {archive.episode_count:,} test episodes each:"
    )
    notes = [
        *result.notes,
        title,
        archive.format_statistics() + ("" if best is None else f", best {best:.4g}"),
    ]
    return archive, dataclasses.replace(result, details={**result.details, "archive": details}, notes=notes)


def score_archive(context: RunContext, learner: QualityDiversity, state: TrainState) -> tuple[Archive, int]:
    """Returns the archive to report, and the number of elites in `state`. One that fails is omitted."""
    stored, layout = jax.device_get(state.strategy_state.archive), learner.strategy.layout
    assert layout is not None
    weights = np.hstack([stored.weights[stored.is_filled], stored.normalization[stored.is_filled]])
    episode_count = _choose_episode_count(context, learner, int(state.generation), len(weights))
    test_set = context.task.get_test_set()  # Its levels may already be generated.
    test_set = (
        context.task.get_test_set(episode_count) if episode_count > test_set.episode_count else test_set
    )
    scorer = _EliteScorer(context, learner, len(weights), episode_count)
    test = scorer.score_elites(test_set, weights)
    cells = np.asarray(jax.jit(layout.find_cells)(test.descriptors, stored.centroids))

    rows = np.flatnonzero(np.isfinite(test.returns) & np.isfinite(test.descriptors).all(axis=1))
    rival_rows = rows[np.bincount(cells[rows], minlength=layout.cell_count)[cells[rows]] > 1]
    priorities = np.zeros(len(weights))
    if len(rival_rows):
        validation_set = context.task.randomize_set(context.task.get_validation_set())
        priorities[rival_rows] = scorer.score_elites(validation_set, weights[rival_rows]).fitness
    rows = rows[np.argsort(-priorities[rows], kind="stable")]  # NaN sorts last.
    rows = rows[np.unique(cells[rows], return_index=True)[1]]

    fitness, min_fitness = test.returns[rows], learner.strategy.min_fitness
    if min_fitness is None:
        min_fitness = 0 if (fitness > 0).any() else fitness.min(initial=0)
    archive = Archive(
        cells=cells[rows],
        weights=weights[rows],
        fitness=fitness,
        training_fitness=stored.fitness[stored.is_filled][rows],
        descriptors=test.descriptors[rows],
        centroids=np.zeros((0, len(layout.bounds)), np.float32) if layout.grid_shape else stored.centroids,
        bounds=np.array(layout.bounds, np.float32),
        descriptor_names=learner.descriptor_names,
        grid_shape=list(layout.grid_shape or ()),
        cell_count=layout.cell_count,
        min_fitness=float(min_fitness),
        episode_count=episode_count,
    )
    return archive, len(weights)


def _choose_episode_count(
    context: RunContext, learner: QualityDiversity, generation: int, elite_count: int
) -> int:
    """Returns `archive_episodes`, or by default the first 100 test episodes, or fewer if they are slow."""
    if learner.strategy.archive_episodes:
        return learner.strategy.archive_episodes
    count, spec = (
        min(DEFAULT_TEST_EPISODE_COUNT, context.task.get_test_set().episode_count),
        learner.rollout.spec,
    )
    if isinstance(spec.env, BatchedEnv) and is_light_workload(spec):
        return count
    budget = generation * learner.strategy.population * learner.episodes // TRAINING_EPISODES_PER_TEST_EPISODE
    return min(count, max(MIN_EPISODE_COUNT, budget // max(elite_count, 1)))


class _EliteScorer:
    """Scores elites in equal batches, which share a compiled program and are no larger than a generation."""

    def __init__(
        self, context: RunContext, learner: QualityDiversity, elite_count: int, episode_count: int
    ) -> None:
        max_size = min(learner.strategy.population, max(1, MAX_BATCH_JOB_COUNT // episode_count))
        self._batch_size = max(2, base.choose_group_size(max(elite_count, 1), max_size) or elite_count)
        self._context, self._learner, self._episode_count = context, learner, episode_count

    def score_elites(self, evaluation_set: EvaluationSet, weights: HostWeightMatrix) -> EliteScores:
        """Runs the first episodes of `evaluation_set`, without a stall timeout."""
        learner, params, count = self._learner, evaluation_set.resolved_env.params, self._episode_count
        summarizer = learner.rollout.spec.summarizer
        assert summarizer is not None
        spec = RolloutSpec.for_env(*evaluation_set.resolved_env, learner.actor, summarizer.summaries)
        options = learner.backend.device, self._context.settings.backend
        rollout = distributed.distribute_rollout(
            selection.plan_rollout(spec, params, self._batch_size, count, *options)
        )
        score: Any = score_weights if rollout.is_eager else score_weights_jitted
        batch_count = max(1, base.ceil_divide(len(weights), self._batch_size))
        results = []
        for batch in np.resize(weights, (batch_count, self._batch_size, weights.shape[1])):
            arrays = rollout.execution_plan.replicate((params, batch, np.uint32(evaluation_set.seed)))
            scores = score(rollout, count, *arrays, None)
            results.append(jax.device_get(_reduce_scores(learner.with_params(None), scores, batch)))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(weights)], *results)


@jax.jit
def _reduce_scores(learner: QualityDiversity, scores: Scores, weights: WeightMatrix) -> EliteScores:
    returns, _ = failures.compute_fitness(scores.returns, shared_episodes=True)
    fitness = _compute_fitness(learner, scores, weights[:, : learner.actor.trainable_weight_count])
    return EliteScores(returns, fitness, learner.compute_descriptors(scores))  # type: ignore[arg-type]


def _compute_fitness(learner: QualityDiversity, scores: Scores, weights: WeightMatrix) -> Fitness:
    """A user's function gets the shapes of training: members repeat, and episodes come in groups."""
    if learner.objective.function is None:
        return learner.objective.compute_fitness(scores, True, lambda: weights)
    elite_count, episode_count = scores.returns.shape
    members = np.arange(learner.strategy.population) % elite_count
    group_count = base.ceil_divide(episode_count, learner.episodes)
    groups = np.resize(np.arange(episode_count), (group_count, learner.episodes))
    scores = jax.tree.map(lambda values: values[..., members, :], scores)

    def compute_group_fitness(episodes: Int32[Array, " episodes"]) -> Fitness:
        return learner.objective.compute_fitness(
            select_episodes(scores, episodes), True, lambda: weights[members]
        )

    return jax.lax.map(compute_group_fitness, groups).mean(axis=0)[:elite_count]
