"""One row of a comparison before its seeds are averaged, and reading it from `evaluate --json`."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rangeseg.common.errors import UserError, reading
from rangeseg.common.outputs import digest

SCORES = ("miou", "miou_present", "accuracy", "mean_class_accuracy")


@dataclass(frozen=True)
class Result:
    """The scores of a run's last validation, or of one evaluation, which lacks the last four."""

    path: Path
    name: str
    seed: int | None
    parameters: int | None
    settings: dict[str, Any]  # only results with equal settings are averaged
    scores: dict[str, float]
    by_class: dict[str, float]
    seen_data: bool
    by_epoch: dict[int, float] = field(default_factory=dict)
    seconds: float | None = None
    epoch: int | None = None
    finished: bool = True


def without_seed(name: str) -> str:
    return re.sub(r"-seed\d+\b", "", name) or name


def read_evaluation(path: Path) -> Result:
    """Read a JSON file of `evaluate`. One that describes no run is averaged with no other."""
    with reading(path):
        content = path.read_bytes()
    folder = path.resolve().parent
    name = f"{folder.name}/{path.stem}" if (folder / "last.pt").exists() else path.stem
    try:
        stored = json.loads(content)
        run = stored.get("run") or {"settings": {"file": digest(content)[:8]}}
        settings = {key: stored[key] for key in ("data", "split", "precision", "post_processing")}
        settings["scored scans"] = stored.get("scans_digest")
        settings["scored labels"] = digest(repr(stored["points"]).encode())[:8]
        return Result(
            path,
            without_seed(name),
            run.get("seed"),
            run.get("parameters"),
            run["settings"] | settings,
            scores={key: float(stored[key]) for key in SCORES if stored.get(key) is not None},
            by_class={key: float(iou) for key, iou in stored["iou"].items()},
            seen_data=stored["seen_data"],
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is neither a run folder nor a file of evaluate --json.") from error
