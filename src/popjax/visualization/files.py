"""The inputs and outputs of visualizations: the protocol of a run, and validation of output paths."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from popjax.storage.archive_file import Archive
from popjax.storage.files import PathLike
from popjax.storage.metrics import Rows

if TYPE_CHECKING:  # These modules import JAX, which plotting does not need.
    from popjax.evaluation.policy import Policy
    from popjax.training.user_objects import UserObjects


@runtime_checkable
class RunLike(Protocol):
    """The attributes of `popjax.Run` that this package reads. `Run` itself is in a higher import layer."""

    @property
    def folder(self) -> Path:
        """The run directory."""

    @property
    def policy(self) -> "Policy":
        """The policy with the best validation score."""

    @property
    def elites(self) -> Archive | None:
        """The archive of a quality-diversity run."""

    @property
    def rows(self) -> Rows:
        """The metrics of each generation."""

    @property
    def user_objects(self) -> "UserObjects":
        """The objects that the user passed to `train`."""


def validate_output_path(out: PathLike, *suffixes: str) -> Path:
    """Returns `out` as an expanded path, so that callers can reject an invalid one before they render.

    No file in a run directory has an image suffix, so a valid path cannot overwrite one.

    Raises:
        ValueError: If `out` ends in none of `suffixes`.
        OSError: If `out` is a directory, or its parent directory is missing or not writable.
    """
    path = Path(out).expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"out = {path} is a directory; pass a file path that ends in {suffixes[0]}")
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"out = {path} must end in {' or '.join(suffixes)}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"out = {path} cannot be written: there is no directory {path.parent}")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise OSError(f"out = {path} cannot be written: {error.strerror}") from error
    return path
