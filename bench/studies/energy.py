"""Reads the processor's RAPL energy counters through Linux's powercap interface."""

from collections.abc import Callable
from pathlib import Path

POWERCAP_DIRECTORY = Path("/sys/class/powercap")


def _read_counters(directory: Path) -> dict[Path, tuple[int, int]]:
    """Returns each package's counter and its range, in microjoules. The other zones overlap the packages."""
    try:
        return {
            zone: (int((zone / "energy_uj").read_text()), int((zone / "max_energy_range_uj").read_text()))
            for zone in directory.glob("intel-rapl:*")
            if (zone / "name").read_text().startswith("package")
        }
    except (OSError, ValueError):  # On most systems, only root may read the counters.
        return {}


def start_energy_meter(directory: Path = POWERCAP_DIRECTORY) -> Callable[[], float | None]:
    """Returns a function that reads the joules of all packages since this call, or None without counters.

    The result allows for one overflow of each counter. An overflow takes many minutes.
    """
    before = _read_counters(directory)

    def read_joules() -> float | None:
        after = _read_counters(directory)
        if after.keys() != before.keys():
            return None
        microjoules = sum((after[zone][0] - start) % modulus for zone, (start, modulus) in before.items())
        return microjoules / 1e6 or None

    return read_joules
