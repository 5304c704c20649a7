"""The record in a folder of predictions, which says what has made them."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from typing_extensions import Self

from rangeseg.common import files
from rangeseg.common.errors import reading
from rangeseg.config.load import restore_config
from rangeseg.config.migrate import FORMAT, lift_prediction_record

RECORD = "rangeseg.json"
LABEL_FILES = "label"  # the value of --format that gives no clouds


@dataclass
class Record:
    """Lets `predict` tell its own work from other files, and `evaluate` do without -d."""

    weights: str  # the checkpoint's SHA-256
    config: dict[str, Any]
    settings: dict[str, Any]
    split: str | None
    sources: dict[str, str]  # prediction -> its scan's id, size and time
    seen: list[str]  # the predictions of scans that the model was trained on
    format: int = FORMAT

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if not (folder / RECORD).is_file():
            return None
        with reading(folder / RECORD):
            stored = json.loads((folder / RECORD).read_bytes())
            return cls(**lift_prediction_record(stored, folder / RECORD))

    def write(self, folder: Path) -> None:
        files.write(folder / RECORD, json.dumps(asdict(self), indent=1))

    @property
    def file_format(self) -> str:
        return self.settings["format"]

    def path(self, folder: Path, prediction: str) -> Path:
        """The file that holds that prediction."""
        if self.file_format == LABEL_FILES:
            return folder / prediction
        return (folder / prediction).with_suffix(f".{self.file_format}")

    def differences(self, other: Self) -> list[str]:
        """The names of all that would make the two give other labels."""
        own, theirs = self._labelling(), other._labelling()
        return [name for name in own if own[name] != theirs[name]]

    def _labelling(self) -> dict[str, Any]:
        config = restore_config(self.config, RECORD)
        return {
            "weights": self.weights,
            "precision": self.settings["precision"],
            "--format": self.file_format,
            "post": config.arch.post,
            "dataset": config.arch.dataset,
            "train.act": config.arch.train.act,
            "learning_map_inv": config.data.learning_map_inv,
            "learning_ignore": {c for c, ignored in config.data.learning_ignore.items() if ignored},
        }
