"""The progress bar, for a terminal, a notebook or a log file."""

import sys

from tqdm import tqdm

from popjax.config.settings import Settings
from popjax.storage.metrics import Row
from popjax.training import stopping


class ProgressBar:
    """Shows the generation, the scores, the frame rate and the remaining time, starting from `last_row`."""

    def __init__(self, settings: Settings, last_row: Row, is_visible: bool) -> None:
        self._settings, self._last_row = settings, last_row
        last_generation = stopping.get_last_generation(settings)
        has_total = last_generation < stopping.MAX_GENERATIONS
        is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._bar = tqdm(
            total=last_generation if has_total else None,
            initial=int(last_row["generation"]),
            postfix="starting",
            bar_format="{bar:12} generation {n}/{total}{postfix}" if has_total else "generation {n}{postfix}",
            mininterval=0.2 if is_interactive else 10,  # A log file keeps every update.
            maxinterval=float("inf"),
            miniters=1,
            disable=not is_visible,
        )

    def update(self, row: Row, call_seconds: float) -> None:
        """Advances to the metrics `row`, which took `call_seconds` to reach from the previous one."""
        generation_count = row["generation"] - self._last_row["generation"]
        frame_rate = (row["frames"] - self._last_row["frames"]) / call_seconds
        eta = stopping.estimate_remaining_seconds(self._settings, row, call_seconds / generation_count)
        status = f"best {row['best']:.0f}, mean {row['mean']:.0f}, {tqdm.format_sizeof(frame_rate)} frames/s"
        self._bar.set_postfix_str(f"{status}, {tqdm.format_interval(eta)} left", refresh=False)
        self._bar.update(int(generation_count))
        self._last_row = row

    def close(self) -> None:
        """Draws the final state and ends the line."""
        self._bar.close()
