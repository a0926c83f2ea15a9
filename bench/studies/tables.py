"""Statistics over runs, and tables that present them."""

import json
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

SIGNIFICANCE_LEVEL = 0.05


class Table(NamedTuple):
    """A summary of a study's rows."""

    title: str
    cells: pd.DataFrame
    """Unformatted values. In Markdown, a column "X ±" is merged into the column "X"."""
    note: str = ""

    def to_dict(self) -> dict[str, Any]:
        """Returns the JSON form."""
        rows = json.loads(self.cells.to_json(orient="records"))
        return {"title": self.title, "rows": rows, "note": self.note}

    def to_markdown(self) -> str:
        """Returns a Markdown section."""
        columns = {name: self._format_column(name) for name in self.cells if not name.endswith(" ±")}
        table = pd.DataFrame(columns).to_markdown(index=False, disable_numparse=True)
        return "\n\n".join(filter(None, [f"### {self.title}", table, self.note]))

    def _format_column(self, name: str) -> list[str]:
        margins = self.cells.get(f"{name} ±", [None] * len(self.cells))
        return [
            " ± ".join(_format_value(value) for value in pair if pd.notna(value))
            for pair in zip(self.cells[name], margins, strict=True)
        ]


def _format_value(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def compute_mean_and_std(column: str, values: pd.Series) -> dict[str, float]:
    """Returns the mean and the sample standard deviation, as the cells of `column`."""
    return {column: values.mean(), f"{column} ±": values.std()}


def run_t_test(first: pd.Series, second: pd.Series) -> dict[str, Any]:
    """Returns the result of Student's two-sided unpaired t-test, as cells."""
    if min(len(first), len(second)) < 2:
        return {"t": np.nan, "p": np.nan, "significant": None}
    t, p = stats.ttest_ind(first, second)
    return {"t": t, "p": p, "significant": "yes" if p < SIGNIFICANCE_LEVEL else "no"}
