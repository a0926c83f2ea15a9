"""Scores single policies on a task's validation or test episodes."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from popjax.backends import base, distributed, selection
from popjax.envs.task import EvaluationSet, Task
from popjax.evaluation.evaluate import score_weights, score_weights_jitted
from popjax.evaluation.fitness import PolicyFitness
from popjax.evaluation.result import Result, format_score
from popjax.learners.memory import check_free_memory
from popjax.policies.actor import Actor
from popjax.rollout import failures
from popjax.rollout.spec import RolloutSpec, Scores
from popjax.types import HostWeights

MAX_PRINTED_SUMMARY_SIZE = 8


class Evaluator(NamedTuple):
    """An evaluation set and where to run it. With `is_distributed`, a cluster's processes share the work."""

    evaluation_set: EvaluationSet
    device: str | None = None
    backend: str | None = None
    is_distributed: bool = False
    summaries: Any = None

    def _plan_rollout(self, actor: Actor) -> base.Rollout:
        env, params = self.evaluation_set.resolved_env
        spec = RolloutSpec.for_env(env, params, actor, summaries=self.summaries)
        episode_count = self.evaluation_set.padded_count
        return selection.plan_rollout(spec, params, 1, episode_count, self.device, self.backend)

    def _make_arguments(self, actor: Actor, weights: HostWeights) -> tuple[Any, ...]:
        (_, params), episode_count, padded_count, seed, _ = self.evaluation_set
        rollout = self._plan_rollout(actor)
        rollout = distributed.distribute_rollout(rollout) if self.is_distributed else rollout
        arrays = params, np.asarray(weights)[None], np.uint32(seed), np.int32(episode_count)
        return rollout, padded_count, *rollout.execution_plan.replicate(arrays)

    def check_memory(self, setting: str, actor: Actor) -> None:
        """Raises MemoryError if the episodes, whose number is the value of `setting`, do not fit."""
        rollout, subject = self._plan_rollout(actor), f"{setting} = {self.evaluation_set.episode_count:,}"
        required_bytes = rollout.estimate_bytes(self.evaluation_set.padded_count)
        check_free_memory(rollout.execution_plan, required_bytes, subject)

    def precompile(self, actor: Actor) -> None:
        """Compiles the program of `evaluate_policy`."""
        rollout, *arguments = self._make_arguments(actor, np.zeros(actor.weight_count, np.float32))
        if not rollout.is_eager:
            score_weights_jitted.lower(rollout, *arguments).compile()

    def evaluate_policy(self, actor: Actor, weights: HostWeights) -> Scores:
        """Returns NumPy arrays with an element for each episode."""
        rollout, *arguments = self._make_arguments(actor, weights)
        scores = (score_weights if rollout.is_eager else score_weights_jitted)(rollout, *arguments)
        return jax.tree.map(
            lambda values: np.asarray(values)[..., 0, : self.evaluation_set.episode_count], scores
        )

    def compute_result(
        self, task: Task, actor: Actor, weights: HostWeights, fitness: PolicyFitness | None = None
    ) -> Result:
        """Returns a policy's result on nominal params, and on randomized ones if `task` has them."""
        if not task.randomize:
            return self._summarize_scores(task, actor, weights, fitness)
        evaluators = self, self._replace(evaluation_set=task.randomize_set(self.evaluation_set))
        nominal, randomized = (each._summarize_scores(task, actor, weights, fitness) for each in evaluators)
        randomized = dataclasses.replace(randomized, params="randomized")
        return dataclasses.replace(nominal, params="nominal", randomized=randomized)

    def _summarize_scores(
        self, task: Task, actor: Actor, weights: HostWeights, fitness: PolicyFitness | None
    ) -> Result:
        """Summarizes a policy's scores, without the episodes that fail for any policy."""
        scores = self.evaluate_policy(actor, weights)
        excluded_mask = failures.find_environment_failures(
            scores, lambda: failures.run_reference_policies(task.env, self.evaluate_policy)
        )
        details = task.compute_details(scores, self.evaluate_policy)
        result = Result.from_returns(self.evaluation_set.title, np.asarray(scores.returns), excluded_mask)
        notes = task.format_details(details)
        if (means := _average_summaries(scores)) and result.mean is not None:
            details["summaries"] = {name: np.ma.masked_invalid(x).tolist() for name, x in means.items()}
            notes.append(f"mean summaries: {', '.join(map(_format_summary, means, means.values()))}")
        if fitness and np.isfinite(value := fitness.compute_value(scores, excluded_mask, weights)):
            result = dataclasses.replace(result, fitness=value)
            notes.append(f"fitness ({fitness.name}) {format_score(value)}")
        return dataclasses.replace(result, details=details, notes=notes)


def _average_summaries(scores: Scores) -> dict[str, np.ndarray]:
    """Returns each summary's mean over the episodes with a finite return."""
    is_finite = np.isfinite(scores.returns)
    summaries = scores.summaries if is_finite.any() else {}
    return {name: np.asarray(values, float)[is_finite].mean(axis=0) for name, values in summaries.items()}


def _format_summary(name: str, mean: np.ndarray) -> str:
    text = " ".join(map(format_score, mean.ravel()[:MAX_PRINTED_SUMMARY_SIZE]))
    text += " ..." if mean.size > MAX_PRINTED_SUMMARY_SIZE else ""
    return f"{name} [{text}]" if mean.ndim else f"{name} {text}"
