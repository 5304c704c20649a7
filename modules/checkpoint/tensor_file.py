"""Files of torch's format, rangeseg's and CENet's. Opening one never runs code from it."""

import io
import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rangeseg.common import files
from rangeseg.common.device import is_out_of_memory
from rangeseg.common.errors import UserError


class DamagedCheckpoint(UserError):
    """The file's bytes were read, and are no whole checkpoint."""


def save(content: dict[str, Any], path: Path, backup: Path | None = None) -> None:
    # Through memory, since torch's own writer hides a full disk behind an assertion.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    files.write(path, buffer.getvalue(), durable=True, backup=backup)


class _Inert:
    """A harmless stand-in for any class or function that a foreign file names."""

    def __init__(self, *_args: object, **_kwargs: object) -> None:
        pass

    def __setstate__(self, _state: object) -> None:
        pass


def _plain_dict(*_args: object) -> dict[Any, Any]:
    return {}


def _unpickle(stored: bytes) -> Any:
    # torch does not compare the archive's checksums, so a flipped bit would pass.
    if zipfile.is_zipfile(io.BytesIO(stored)):
        with zipfile.ZipFile(io.BytesIO(stored)) as archive:
            if archive.testzip():
                raise ValueError("wrong checksum")
    try:
        return torch.load(io.BytesIO(stored), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        # CENet's `decay` schedule pickles a live scheduler and optimiser beside the weights.
        stand_ins: list[Any] = [
            (_plain_dict if name == "collections.defaultdict" else _Inert, name)
            for name in torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(stored))
        ]
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(io.BytesIO(stored), map_location="cpu", weights_only=True)


def read_bytes(path: Path) -> bytes:
    """Read a checkpoint's bytes. A fault of the disk is reported as such, and not as damage."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror or error}.") from error


def parse(stored: bytes, path: Path) -> dict[str, Any]:
    """Unpickle a checkpoint safely, and return its dict, with the weights under `state_dict`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            content = _unpickle(stored)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise DamagedCheckpoint(f"{path} is truncated, damaged or not a checkpoint.") from error
    weights = content.get("state_dict", content) if isinstance(content, dict) else None
    if not (
        isinstance(weights, dict)
        and weights
        and all(isinstance(k, str) and isinstance(v, Tensor) for k, v in weights.items())
    ):
        raise UserError(f"{path} is no checkpoint of rangeseg or CENet: it holds no state_dict.")
    return content if "state_dict" in content else {"state_dict": weights}
