"""Selects among candidate weights by their scores on the validation episodes."""

import functools
import logging
from collections.abc import Sequence

import numpy as np

from popjax.rollout import failures
from popjax.rollout.spec import Scores
from popjax.storage.run_state import BestCandidate
from popjax.training.context import RunContext
from popjax.types import HostWeights, LearnerState

logger = logging.getLogger("popjax")


class Validator:
    """Validates the candidates of one run.

    Attributes:
        excluded_episode_count: The most episodes that a validation has omitted because every policy fails.
    """

    def __init__(self, context: RunContext) -> None:
        self._context, self.excluded_episode_count = context, 0

    def validate_state(self, state: LearnerState) -> BestCandidate:
        """Returns the best of the learner's candidates."""
        return self.validate_weights(self._context.get_candidates(state))

    def validate_weights(self, candidates: Sequence[HostWeights]) -> BestCandidate:
        """Returns the candidate with the highest fitness. One that fails by its own fault scores -inf."""
        evaluator = self._context.prepare_validation().result()
        all_scores = [evaluator.evaluate_policy(self._context.actor, weights) for weights in candidates]
        scored = [
            self._score_candidate(*pair, all_scores) for pair in zip(candidates, all_scores, strict=True)
        ]
        return max(scored, key=lambda candidate: candidate.sort_key)

    def _score_candidate(
        self, weights: HostWeights, scores: Scores, all_scores: list[Scores]
    ) -> BestCandidate:
        is_excluded = failures.find_environment_failures(scores, lambda: all_scores + self._reference_scores)
        if (excluded_count := int(is_excluded.sum())) > self.excluded_episode_count:
            self.excluded_episode_count = excluded_count
            message = "%d of %d validation episodes are left out: their return is not finite for any policy."
            logger.warning(message, excluded_count, len(is_excluded))
        returns = scores.returns[~is_excluded]
        score = float(returns.mean(dtype=float)) if np.isfinite(returns).all() else -np.inf
        policy_fitness = self._context.policy_fitness
        fitness = policy_fitness.compute_value(scores, is_excluded, weights) if policy_fitness else None
        return BestCandidate(np.array(weights), score, fitness)

    @functools.cached_property
    def _reference_scores(self) -> list[Scores]:
        evaluator = self._context.prepare_validation().result()
        return failures.run_reference_policies(self._context.task.env, evaluator.evaluate_policy)
