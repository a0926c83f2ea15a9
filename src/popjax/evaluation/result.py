"""The statistics of a policy's returns."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import stdtrit

EpisodeMask = Bool[np.ndarray, " episodes"]


def compute_confidence_margin(std: Any, count: Any) -> Any:
    """Returns half the width of Student's 95% confidence interval of a mean of `count` samples."""
    return stdtrit(count - 1, 0.975) * std / count**0.5


def format_score(score: Any) -> str:
    """Returns a score as a report prints it."""
    return f"{score:.1f}" if abs(score) >= 10 else f"{score:.3g}"


@dataclasses.dataclass(frozen=True)
class Result:
    """A policy's score on a set of episodes. The statistics are None if the policy failed in any of them.

    Attributes:
        title: Names the episodes.
        ci95: Student's 95% confidence interval of the mean. Like `std`, it needs two episodes.
        failed: The number of episodes whose return is not finite through the policy's fault.
        excluded: The number of `episodes` that are omitted from the statistics because every policy fails.
        details: The environment's own measures, such as Mario's win rate.
        notes: `details` as lines of text.
        params: "nominal" or "randomized" if the task randomizes its params, or else None.
        randomized: The result on the same episodes with randomized params, beside one on nominal params.
        fitness: The value of a run's `fitness` on these episodes, unless that is the mean or is not finite.
    """

    title: str
    episodes: int
    mean: float | None = None
    ci95: tuple[float, float] | None = None
    std: float | None = None
    min: float | None = None
    median: float | None = None
    max: float | None = None
    failed: int = 0
    excluded: int = 0
    details: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    notes: Sequence[str] = dataclasses.field(default=(), repr=False)
    params: str | None = None
    randomized: "Result | None" = None
    fitness: float | None = None

    @classmethod
    def from_returns(
        cls, title: str, returns: Float[np.ndarray, " episodes"], excluded_mask: EpisodeMask | None = None
    ) -> "Result":
        """Computes the statistics of the returns outside `excluded_mask`."""
        values = (returns if excluded_mask is None else returns[~excluded_mask]).astype(float)
        failed_count = int((~np.isfinite(values)).sum())
        result = cls(title, len(returns), failed=failed_count, excluded=len(returns) - len(values))
        if failed_count:
            return result
        mean = float(values.mean())
        low, median, high = np.quantile(values, [0, 0.5, 1]).tolist()
        if len(values) > 1:
            std = float(values.std(ddof=1))
            margin = float(compute_confidence_margin(std, len(values)))
            result = dataclasses.replace(result, std=std, ci95=(mean - margin, mean + margin))
        return dataclasses.replace(result, mean=mean, min=low, median=median, max=high)

    def to_dict(self) -> dict[str, Any]:
        """Returns the statistics and the details, as `result.json` stores them."""
        randomized = self.randomized and self.randomized.to_dict()
        optional = {"params": self.params, "fitness": self.fitness, "randomized": randomized}
        omitted = "details", "notes", *optional
        statistics = {name: value for name, value in vars(self).items() if name not in omitted}
        return {**statistics, **self.details} | {name: x for name, x in optional.items() if x is not None}

    def __str__(self) -> str:
        return self._format() + (f"\n{self.randomized}" if self.randomized else "")

    def _format(self) -> str:
        subject = f"{self.episodes} {self.title}" + (f" with {self.params} params" if self.params else "")
        if self.mean is None:
            return f"No score: the policy failed in {self.failed} of {subject}"
        lines = [f"Mean {format_score(self.mean)} on {subject}"]
        if self.excluded:
            lines.append(f"{self.excluded} of them left out: the return is not finite for any policy")
        if self.ci95:
            lines.append("95% confidence interval {} to {}".format(*map(format_score, self.ci95)))
            statistics = map(format_score, (self.std, self.min, self.median, self.max))
            lines.append("standard deviation {}; min {}, median {}, max {}".format(*statistics))
        return "\n  ".join([*lines, *self.notes])
