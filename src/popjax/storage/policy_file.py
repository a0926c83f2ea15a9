"""`policy.safetensors`: a policy's arrays, with everything else that is needed to run it."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from popjax.pretrained import PREFIX, list_names, resolve_path
from popjax.storage import files, run_directory
from popjax_envs.codec import Codec

FORMAT = 1


class PolicyRecord(NamedTuple):
    """The content of a policy file.

    Attributes:
        spaces: The input shape, the output size, the action kind and the action bounds of the actor.
    """

    arrays: dict[str, np.ndarray]
    settings: dict[str, Any]
    spaces: tuple[Any, ...]
    codec: Codec | None


def write_policy(path: files.PathLike, record: PolicyRecord) -> None:
    """Writes a policy file atomically. Equal records give equal files."""
    spaces = dict(zip(("shape", "outputs", "action", "bounds"), record.spaces, strict=True))
    codec = {"codec": record.codec.to_json()} if record.codec else {}
    # The metadata is a single entry, because safetensors writes several in a random order.
    metadata = json.dumps({"format": FORMAT, **spaces, "settings": record.settings, **codec})
    files.write_atomically(Path(path), safetensors.numpy.save(record.arrays, {"popjax": metadata}))


def find_policy_file(path: files.PathLike) -> Path:
    """Resolves a path, a run directory or `pretrained:NAME`, or raises FileNotFoundError."""
    path = resolve_path(path, ".safetensors")
    path = path / run_directory.POLICY_FILE if path.is_dir() else path
    if not path.is_file():
        hint = f"; did you mean {PREFIX}{path}?" if str(path) in list_names() else ""
        raise FileNotFoundError(f"there is no policy at {path}{hint}")
    return path


def read_policy(path: Path) -> PolicyRecord:
    """Reads a policy file, or raises ValueError if it is damaged or has a later format."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = json.loads((file.metadata() or {})["popjax"])
            files.check_format(path, metadata["format"], FORMAT)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        action = metadata["action"]
        action_kind = action if isinstance(action, str) else tuple(map(tuple, action))
        bounds = tuple(map(tuple, metadata["bounds"]))
        spaces = tuple(metadata["shape"]), metadata["outputs"], action_kind, bounds
        codec = Codec.from_json(metadata["codec"]) if "codec" in metadata else None
        # Files up to 0.3.0 have `coding` in place of `codec`, and no `encoding`.
        codec = Codec.from_coding(metadata["coding"]) if "coding" in metadata else codec
        return PolicyRecord(arrays, {"encoding": 1} | metadata["settings"], spaces, codec)
    except (safetensors.SafetensorError, json.JSONDecodeError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is cut short, or not a policy file: {error}") from error
    except KeyError as error:
        raise ValueError(f"{path} is not a popjax policy file: it has no {error} entry") from error
