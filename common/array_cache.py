"""Files of arrays that only save work. One that is missing, damaged or stale is made again."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from rangeseg.common import files
from rangeseg.common.errors import UserError, reading


def save_arrays(path: Path, key: str, **arrays: Any) -> None:
    """Write the `arrays` by their names. `key` stands for all that they were computed from."""
    content = io.BytesIO()
    np.savez(content, key=key, **arrays)
    files.write(path, content.getvalue())


def load_arrays(path: Path, key: str) -> dict[str, np.ndarray] | None:
    """Return the arrays that were saved with this `key`, or else None."""
    try:
        with reading(path), path.open("rb") as file, np.load(file) as arrays:
            return dict(arrays) if arrays["key"] == key else None
    except UserError:
        return None
