"""Keeps the policy file up to date, without losing a better policy that a resume found there."""

import logging
from typing import NamedTuple

from popjax.storage.run_directory import POLICY_FILE, RunDirectory
from popjax.storage.run_state import BestCandidate
from popjax.training.context import RunContext

logger = logging.getLogger("popjax")


class StoredPolicy(NamedTuple):
    """A policy file that differs from the checkpoint's best candidate.

    Attributes:
        logged_generation: The highest generation that the run has ever logged.
    """

    candidate: BestCandidate
    logged_generation: int
    resume_number: int


class PolicyPublisher:
    """Writes the policy file. `policy` is the better of the last published candidate and `stored`."""

    def __init__(
        self, context: RunContext, directory: RunDirectory, best: BestCandidate, stored: StoredPolicy | None
    ) -> None:
        self._context, self._directory, self._stored = context, directory, stored
        self.policy = context.make_policy(self._select_best(best).weights)

    def _select_best(self, candidate: BestCandidate) -> BestCandidate:
        stored = self._stored
        return stored.candidate if stored and stored.candidate.sort_key > candidate.sort_key else candidate

    def publish(self, candidate: BestCandidate) -> None:
        """Writes `candidate`, unless the stored policy has a higher validation score."""
        self.policy = self._context.make_policy(self._select_best(candidate).weights)
        self._directory.write(lambda path: self.policy.save(path / POLICY_FILE))

    def publish_final(self, candidate: BestCandidate, generation: int) -> BestCandidate:
        """Writes and returns the policy of a run that ends at `generation`.

        A run that has regained all its logged generations must end as an uninterrupted one. A better stored
        policy, such as the last generation of a shorter total, then moves to a backup file.
        """
        if (stored := self._stored) and self._select_best(candidate) is not candidate:
            if generation < stored.logged_generation:
                candidate, outcome = stored.candidate, "It remains the run's policy"
            else:
                backup_name = f"policy.before-resume-{stored.resume_number}.safetensors"
                self._stored, outcome = None, f"It is kept as {backup_name}"
                self._directory.write(lambda path: self.policy.save(path / backup_name))
            if self._directory.is_writable:
                message = "The policy from before the resume validates better than any up to generation"
                logger.warning("%s %d. %s.", message, generation, outcome)
        self.publish(candidate)
        return candidate
