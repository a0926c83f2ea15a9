"""The result type of every benchmark: a measurement of popjax, with an optional baseline and target."""

import dataclasses
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

HIGHER_IS_BETTER_UNITS = {"steps/s", "frames/s", "evaluations/s", "% equal", "score"}


@dataclass(frozen=True)
class Measurement:
    """Repeated samples of one quantity."""

    samples: Sequence[float]
    compile_seconds: float | None = None
    """Excluded from the samples. None if nothing compiles, or if the samples include compilation."""

    @property
    def median(self) -> float:
        """The median of the samples."""
        return statistics.median(self.samples)

    def scale(self, factor: float) -> "Measurement":
        """Returns the samples multiplied by `factor`, without a compile time."""
        return Measurement([sample * factor for sample in self.samples])

    def to_dict(self) -> dict[str, Any]:
        """Returns the JSON form."""
        sample_range = [min(self.samples), max(self.samples)]
        return {"median": self.median, "spread": sample_range, **dataclasses.asdict(self)}


@dataclass(frozen=True)
class Row:
    """One line of a report."""

    case: str
    unit: str
    measurement: Measurement
    baseline_name: str | None = None
    baseline: Measurement | None = None
    target: float | None = None
    """The minimum acceptable `ratio`."""
    bound: float | None = None
    """The worst acceptable median of `measurement`, in `unit`."""
    details: dict[str, Any] = field(default_factory=dict)
    """Further values for the JSON. The value of "note" is also printed below the table."""

    @property
    def ratio(self) -> float | None:
        """The ratio to the baseline, which is above 1 if popjax is better."""
        return None if self.baseline is None else self._compute_ratio(self.baseline.median)

    @property
    def meets_targets(self) -> bool | None:
        """Whether `target` and `bound` are met, or None if neither is set."""
        checks = [] if self.bound is None else [self._compute_ratio(self.bound) >= 1]
        if self.target is not None and self.ratio is not None:
            checks.append(self.ratio >= self.target)
        return all(checks) if checks else None

    def _compute_ratio(self, reference: float) -> float:
        median = self.measurement.median
        return median / reference if self.unit in HIGHER_IS_BETTER_UNITS else reference / median

    def to_dict(self) -> dict[str, Any]:
        """Returns the JSON form, which `--json` prints and `bench.report` reads."""
        return {
            "case": self.case,
            "unit": self.unit,
            "ours": self.measurement.to_dict(),
            "peer": self.baseline_name,
            "theirs": self.baseline and self.baseline.to_dict(),
            "target": self.target,
            "bound": self.bound,
            "facts": self.details,
            "ratio": self.ratio,
            "met": self.meets_targets,
        }
