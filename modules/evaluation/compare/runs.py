"""The settings that tell runs apart, and a run's result. Of `compare`, only this needs torch."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rangeseg.common.errors import UserError
from rangeseg.common.files import natural
from rangeseg.common.outputs import digest
from rangeseg.common.text import warn
from rangeseg.config.load import Config, restore_config
from rangeseg.config.schema import Affects
from rangeseg.modules.checkpoint import Checkpoint, RunFacts
from rangeseg.modules.checkpoint.run_folder import RunFolder
from rangeseg.modules.checkpoint.saved_model import SavedModel
from rangeseg.modules.evaluation.compare.results import Result, without_seed


def _as_in_json(keys: dict[str, Any]) -> dict[str, Any]:
    """Return the keys but for the seed, with their values as a JSON file would hold them."""
    return json.loads(json.dumps({key: keys[key] for key in keys if key != "train.seed"}))


def digest_of_scans(keys: Iterable[str]) -> str:
    """Return a short digest of the scans that have these `scan_key`s, in any order."""
    return digest(repr(sorted(keys)).encode())[:8]


def settings_of(config: Config, facts: RunFacts) -> dict[str, Any]:
    """Return a run's keys with their values, and digests of its code and its data."""
    settings = _as_in_json(config.flat(Affects.COURSE))
    settings["-p"] = facts.pretrained[:8] if facts.pretrained else None
    for flag in sorted({record.flag for record in facts.user_code}):
        names = [str(record) for record in facts.user_code if record.flag == flag]
        settings[flag] = ", ".join(sorted(names) if flag == "--loss" else names)
    settings["changed on resume"] = "; ".join(facts.changes) or None
    settings["scans"] = facts.fingerprint[:8]
    for split in ("train", "valid", "assisted"):
        settings[f"{split} labels"] = facts.label_digests.get(split, "")[:8] or None
    return settings


def run_behind(model: SavedModel, scored_with: Config) -> dict[str, Any] | None:
    """Describe a checkpoint's run for the JSON of `evaluate`. Other models have none."""
    if model.from_cenet or not model.weights:
        return None
    facts = Checkpoint.read(model.path).facts
    config = restore_config(facts.config, str(model.path))
    settings = settings_of(config, facts)
    differences = model.configured().differences(scored_with, Affects.COURSE)
    changes = {key: value for key, _, value in differences}
    settings |= {f"--set {key}": value for key, value in _as_in_json(changes).items()}
    settings["aliases"] = {c.name: list(c.aliases) for c in scored_with.data.classes if c.aliases}
    # The best epochs of some seeds are not to be averaged with the last epochs of others.
    is_in_run = RunFolder(model.path.parent).resumable
    settings["checkpoint"] = model.path.name if is_in_run else None
    return {"seed": config.arch.train.seed, "parameters": facts.parameters, "settings": settings}


def run_folders(place: Path) -> list[Path]:
    """Return the run folder `place`, or those in it."""
    if not place.is_dir():
        raise UserError(f"{place} does not exist. Name run folders, or files of evaluate --json.")
    if RunFolder(place).resumable:
        return [place]
    inside = [child for child in sorted(place.iterdir(), key=natural) if child.is_dir()]
    if folders := [child for child in inside if RunFolder(child).resumable]:
        return folders
    raise UserError(f"{place} holds no run: there is no last.pt in it or in its folders.")


def read_run(folder: Path) -> Result | None:
    """Return a run's result as far as its last checkpoint has come, if it has been validated."""
    _, checkpoint = RunFolder(folder).newest_whole()
    facts, state = checkpoint.facts, checkpoint.state
    assert state
    config = restore_config(facts.config, str(folder))
    train = config.arch.train
    validations = [row for row in state.history if row["valid_iou"] is not None]
    if not validations:
        warn(f"{folder} is left out, since it has not been validated yet")
        return None
    last, alike = validations[-1], validations
    if train.validation_scans:  # a score on fewer scans is no rival to the last one
        alike = [row for row in validations if row["valid_scans"] == last["valid_scans"]]
    scans = digest_of_scans(facts.validated_on) if facts.validated_on else None
    return Result(
        folder,
        without_seed(folder.resolve().name),
        train.seed,
        facts.parameters,
        settings_of(config, facts) | {"scored scans": scans},
        scores={
            "miou": last["valid_iou"],
            "best_miou": max(row["valid_iou"] for row in alike),
            "miou_present": last["valid_iou_present"],
            "accuracy": last["valid_acc"],
        },
        by_class=last["valid_class_iou"],
        seen_data=last["valid_seen_data"],
        by_epoch={row["epoch"]: row["valid_iou"] for row in validations},
        seconds=sum(row["train_seconds"] for row in state.history),
        epoch=state.epoch,
        finished=state.finished(train),
    )
