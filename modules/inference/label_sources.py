"""What `evaluate` can score: a model, or a folder of predictions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from rangeseg.common.errors import UserError, refuse
from rangeseg.common.streams import in_threads
from rangeseg.config.data import Split
from rangeseg.config.load import Config, combined, load_config, restore_config
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.cloud import Cloud
from rangeseg.dataset.identity import copies_among
from rangeseg.dataset.layouts import layout_of
from rangeseg.dataset.provenance import RECORD
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.dataset.truth import labelled_scans
from rangeseg.modules.checkpoint.saved_model import find_checkpoint, open_model
from rangeseg.modules.inference.loading import Running
from rangeseg.modules.inference.other_classes import LeftOut, match_classes
from rangeseg.modules.inference.prediction_folder import LABEL_FILES, Record

# Scoring files needs only the points' places, so nothing else is asked of the scans.
ONLY_XYZ = {
    "dataset.sensor.intensity_field": "none",
    "dataset.sensor.rows": "angle",
    "dataset.sensor.features": ["range"],
    "dataset.sensor.img_means": [0],
    "dataset.sensor.img_stds": [1],
}


@dataclass(frozen=True)
class Query:
    """The arguments of `evaluate`. docs/python.md describes them."""

    source: Path
    scans: Path | None = None
    data: str | Path | None = None
    root: Path | None = None
    split: str | None = None
    running: Running = field(default_factory=Running)


@dataclass(frozen=True)
class Facts:
    """What a score is a score of. The last three are unknown for another program's predictions."""

    source: str
    data: str
    split: str
    scans: int
    seen_data: bool
    width: int | None = None
    precision: str | None = None
    post_processing: str | None = None


@dataclass(frozen=True)
class LabelSource:
    """The scans to score, and where their labels come from."""

    config: Config
    refs: list[ScanRef]
    # For some of `refs`: each one's cloud with its true classes, and the predicted ones (N,).
    label: Callable[[Sequence[ScanRef]], Iterator[tuple[Cloud, Tensor]]]
    facts: Facts
    left_out: LeftOut = field(default_factory=LeftOut)


def open_source(query: Query, warn: Callable[[str], None]) -> LabelSource:
    if query.source.is_dir() and not find_checkpoint(query.source):
        return _of_folder(query)
    return _of_model(query, warn)


def _with_data(config: Config, query: Query) -> Config:
    """`config` with the scans of -d, if given, and the other arguments applied."""
    if query.data:
        data = load_config(None, query.data).data
        root = data.root or config.data.root
        same_ids = data.learning_map.keys() >= config.data.content.keys()
        content = data.content or (config.data.content if same_ids else {})
        config = replace(config, data=data).with_data(root=root, content=content)
    if query.scans:
        if query.root or query.split:
            raise UserError("give either a folder of scans, or --root and --split.")
        if not query.scans.is_dir():
            raise UserError(f"{query.scans} is not a folder of labelled scans.")
        # The folder `labels` may lie beside the scans' folder, so the root is above both.
        folder = query.scans.resolve()
        split = Split(valid=[folder.name])
        config = config.with_data(layout="folder", split=split, label_root=None, name=folder.name)
        config = config.with_data(root=str(folder.parent))
    return config.changed(query.running.overrides, query.root)


def _of_model(query: Query, warn: Callable[[str], None]) -> LabelSource:
    model = open_model(query.source, or_exported=True)
    own = model.configured()
    config = of_network = _with_data(own, query)
    match = None
    if query.data and ClassMap(config.data).names != ClassMap(own.data).names:
        match = match_classes(own.data, config.data, query.data)
        config, of_network = replace(config, data=match.data), replace(config, data=own.data)
    split = query.split or "valid"
    refs = labelled_scans(Reader(config), split)
    loaded = query.running.load(model, of_network, warn)

    def label(wanted: Sequence[ScanRef]) -> Iterator[tuple[Cloud, Tensor]]:
        for done in loaded.label_all(wanted, Reader(config), labelled=True):
            classes = done.labels.classes.cpu()
            yield done.cloud, match.table[classes] if match else classes

    seen = bool(copies_among(refs, model.trained_on, Reader(config)))
    facts = Facts(str(query.source), config.data.name, split, len(refs), seen, **loaded.settings())
    return LabelSource(config, refs, label, facts, match.left_out if match else LeftOut())


def _of_folder(query: Query) -> LabelSource:
    folder = query.source
    if query.scans:
        raise UserError(f"{folder} holds no checkpoint. For predictions, pass -d and --root.")
    record = Record.read(folder)
    if record and record.file_format != LABEL_FILES:
        raise UserError(
            f"{folder} holds clouds for an editor. Score the model, or predict without --format."
        )
    if record:
        config = _with_data(restore_config(record.config, str(folder)), query)
    elif query.data:
        config = load_config(
            None, query.data, combined(ONLY_XYZ, query.running.overrides), query.root
        )
    else:
        raise UserError(f"{folder} holds no checkpoint. To score it as predictions, pass -d DATA.")
    split = query.split or (record.split if record else None) or "valid"
    refs = labelled_scans(Reader(config), split)
    _check_complete(folder, refs, record)
    layout, classes = layout_of(config.data, split), ClassMap(config.data)

    def label(wanted: Sequence[ScanRef]) -> Iterator[tuple[Cloud, Tensor]]:
        for ref, cloud in zip(wanted, in_threads(Reader(config).cloud, wanted), strict=True):
            predicted = layout.decode(folder / ref.prediction, len(cloud.valid), classes)
            yield cloud, torch.from_numpy(predicted).long()

    facts = Facts(str(folder), config.data.name, split, len(refs), seen_data=False)
    if record:
        seen = not set(record.seen).isdisjoint(ref.prediction for ref in refs)
        known = {key: record.settings[key] for key in ("width", "precision", "post_processing")}
        facts = replace(facts, seen_data=seen, **known)
    return LabelSource(config, refs, label, facts)


def _check_complete(folder: Path, refs: list[ScanRef], record: Record | None) -> None:
    paths = {ref.prediction: folder / ref.prediction for ref in refs}
    missing = [f"{path} is missing." for path in paths.values() if not path.is_file()]
    refuse(missing, "Predict the whole split.", most=3)
    if record:
        foreign = [path for name, path in paths.items() if name not in record.sources]
        problems = [f"{path} is not by the model of {RECORD}." for path in foreign]
        refuse(problems, "Predict the whole split again, with --overwrite.", most=3)
