"""`archive.safetensors`: the elites of a quality-diversity run, and `archive.csv`: their table."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import safetensors.numpy
from jaxtyping import Float32, Int32

from popjax.storage import files
from popjax_envs.validation import validate_int

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
ARCHIVE_FILE, TABLE_FILE = "archive.safetensors", "archive.csv"
NO_ARCHIVE_REASON = (
    "only a finished run of map-elites, cma-mae or novelty-es has one, if its descriptor has bounds"
)

Column = Float32[np.ndarray, " elites"]


class Archive(NamedTuple):
    """The elites of a run, scored on test episodes. Each filled cell is a row of the first five arrays.

    Attributes:
        cells: The cell indices, in increasing order. A grid's cells are numbered in row-major order.
        weights: The whole weight vectors, with any normalization statistics.
        fitness: The mean return on the test episodes.
        training_fitness: The fitness with which the elite entered the archive.
        descriptors: The mean descriptors on the test episodes.
        centroids: The center of every Voronoi cell, with `bounds` scaled to the unit cube. A grid has none.
        descriptor_names: A name for each column of `descriptors`.
        grid_shape: The number of cells along each descriptor, or empty for Voronoi cells.
        min_fitness: The fitness that adds nothing to the QD score.
        episode_count: The number of test episodes of each elite.
    """

    cells: Int32[np.ndarray, " elites"]
    weights: Float32[np.ndarray, "elites weights"]
    fitness: Column
    training_fitness: Column
    descriptors: Float32[np.ndarray, "elites descriptors"]
    centroids: Float32[np.ndarray, "centroids descriptors"]
    bounds: Float32[np.ndarray, "descriptors 2"]
    descriptor_names: list[str]
    grid_shape: list[int]
    cell_count: int
    min_fitness: float
    episode_count: int

    @property
    def coverage(self) -> float:
        """The fraction of the cells that are filled."""
        return len(self.cells) / self.cell_count

    @property
    def qd_score(self) -> float:
        """The sum, over the filled cells, of the amount by which the fitness exceeds `min_fitness`."""
        return float(np.maximum(self.fitness.astype(float) - self.min_fitness, 0).sum())

    @property
    def scaled_descriptors(self) -> Float32[np.ndarray, "elites descriptors"]:
        """`descriptors`, with `bounds` scaled to the unit cube and clipped to it."""
        return np.clip((self.descriptors - self.bounds[:, 0]) / np.ptp(self.bounds, axis=1), 0, 1)

    def format_statistics(self) -> str:
        """Returns the coverage and the QD score as text."""
        coverage = f"{100 * self.coverage:.3g}% ({len(self.cells):,} of {self.cell_count:,} cells)"
        score = f"{self.qd_score:,.0f}" if self.qd_score >= 100 else f"{self.qd_score:.3g}"
        return f"coverage {coverage}, QD score {score}" + (
            f" above {self.min_fitness:.4g}" if self.min_fitness else ""
        )

    def find_row(self, cell: int) -> int:
        """Returns the row of `cell`, or raises a ValueError if it is not a filled cell."""
        if not len(rows := np.flatnonzero(self.cells == validate_int("cell", cell, 0, self.cell_count - 1))):
            raise ValueError(f"cell = {cell} is empty; {TABLE_FILE} and run.archive list the filled cells")
        return int(rows[0])

    def get_weights(self, cell: int) -> Float32[np.ndarray, " weights"]:
        """Returns the weights of the elite of `cell`."""
        return self.weights[self.find_row(cell)]

    def to_dataframe(self) -> "pd.DataFrame":
        """Returns a row for each filled cell, indexed by cell."""
        import pandas as pd

        descriptors = dict(zip(self.descriptor_names, self.descriptors.T, strict=True))
        columns = {"fitness": self.fitness, **descriptors, "training_fitness": self.training_fitness}
        return pd.DataFrame(columns, pd.Index(self.cells.astype(int), name="cell"), dtype=float)


def write_archive(run_directory: Path, archive: Archive) -> None:
    """Writes both files, each atomically."""
    fields = archive._asdict()
    arrays = {name: np.ascontiguousarray(x) for name, x in fields.items() if isinstance(x, np.ndarray)}
    metadata = json.dumps({"format": FORMAT} | {name: fields[name] for name in fields if name not in arrays})
    files.write_atomically(run_directory / ARCHIVE_FILE, safetensors.numpy.save(arrays, {"popjax": metadata}))
    table = archive.to_dataframe().to_csv(float_format="%.7g", lineterminator="\n")
    files.write_atomically(run_directory / TABLE_FILE, table.encode())


def delete_archive(run_directory: Path) -> None:
    """Deletes both files, if the run has an archive."""
    if (run_directory / ARCHIVE_FILE).exists():
        (run_directory / TABLE_FILE).unlink(missing_ok=True)
        (run_directory / ARCHIVE_FILE).unlink()


def read_archive(run_directory: files.PathLike) -> Archive:
    """Reads the archive of a run directory.

    Raises:
        FileNotFoundError: If `run_directory` has none.
        ValueError: If the file is damaged or has a later format.
    """
    if not (path := Path(run_directory).expanduser() / ARCHIVE_FILE).is_file():
        raise FileNotFoundError(f"{run_directory} is no run directory with an archive: {NO_ARCHIVE_REASON}")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = json.loads((file.metadata() or {})["popjax"])
            files.check_format(path, metadata.pop("format"), FORMAT)
            return Archive(**{name: file.get_tensor(name) for name in file.keys()}, **metadata)  # noqa: SIM118
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error}); `popjax resume` writes it again") from error
