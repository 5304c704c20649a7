"""Files of arrays that only save work. One that is missing, damaged or stale is made again."""

from pathlib import Path
from typing import Any

import numpy as np

from rangeseg.common import files
from rangeseg.common.errors import UserError, reading


def save_arrays(path: Path, key: str, **arrays: Any) -> None:
    """Write the `arrays` by their names. `key` stands for all that they were computed from."""
    with files.atomic(path, shared=True) as temporary, temporary.open("wb") as file:
        np.savez(file, key=key, **arrays)


def load_arrays(path: Path, key: str) -> dict[str, np.ndarray] | None:
    """Return the arrays that were saved with this `key`, or else None."""
    try:
        with reading(path), path.open("rb") as file, np.load(file) as arrays:
            return dict(arrays) if arrays["key"] == key else None
    except UserError:
        return None
