"""`evaluate`, as a command and as a function: score a model or a folder of predictions."""

import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rangeseg.common import files, outputs
from rangeseg.common.device import LESS_IN_LABELLING, advising_on_memory
from rangeseg.common.errors import UserError, refuse
from rangeseg.common.text import say, warn
from rangeseg.config.data import SPLITS, Split
from rangeseg.config.load import Config, Overrides, load_config, restore_config
from rangeseg.config.schema import choose
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.formats.labels import read_instances
from rangeseg.dataset.identity import copies_among, scan_key
from rangeseg.dataset.layouts import find_scans, layout_of
from rangeseg.dataset.poses.locating import open_drive
from rangeseg.dataset.provenance import RECORD
from rangeseg.dataset.reader import ONLY_XYZ, Reader
from rangeseg.dataset.record import LABEL_FILES, Record
from rangeseg.dataset.scan import ScanRef
from rangeseg.dataset.truth import labelled_scans
from rangeseg.modules.checkpoint.saved_model import SavedModel, find_checkpoint
from rangeseg.modules.drive.fusion import fusing
from rangeseg.modules.evaluation.compare.runs import digest_of_scans, run_behind
from rangeseg.modules.inference.adaptation import adapted
from rangeseg.modules.inference.predictor import Failures, LabelledScan, Predictor, read_ahead
from rangeseg.modules.predict.load_labeller import LabellerOptions, as_paths, open_model
from rangeseg.modules.scores.class_matching import LeftOut, match_classes
from rangeseg.modules.scores.report import render
from rangeseg.modules.scores.scoring import Evaluation, Facts, score
from rangeseg.modules.user_code import Given


@dataclass(frozen=True)
class Query:
    """The arguments of `evaluate`. docs/python.md describes them."""

    sources: Sequence[Path]  # models to average, or one folder of predictions
    scans: Path | None = None
    data: str | Path | None = None
    root: Path | None = None
    split: str | None = None
    options: LabellerOptions = field(default_factory=LabellerOptions)
    fuse: bool = False
    poses: Path | None = None


def _evaluated(query: Query, warn: Callable[[str], None]) -> Evaluation:
    """Score the models or the folder of predictions that the query names."""
    if query.poses and not query.fuse:
        raise UserError("--poses serves --fuse. Add that, or leave it out.")
    folder, *others = query.sources
    if not others and folder.is_dir() and not find_checkpoint(folder):
        if query.fuse:
            raise UserError(f"--fuse needs a model, and {folder} holds no checkpoint.")
        return _of_folder(folder, query)
    return _of_model(query, warn)


def _with_data(config: Config, query: Query) -> Config:
    """Return `config` with the data file, the scans and the overrides that the query gives."""
    if query.data:
        data = load_config(None, query.data).data
        root = data.root or config.data.root
        same_ids = data.class_of_id.keys() >= config.data.content.keys()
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
    return config.changed(query.options.overrides, query.root)


def _of_model(query: Query, warn: Callable[[str], None]) -> Evaluation:
    """Score the mean of the query's models, with their classes matched to those of the data."""
    models, ranks = list(map(open_model, query.sources)), query.options.ranks
    split, stated = query.split or "valid", load_config(None, query.data) if query.data else None
    if models[0].is_for_any_sensor and not (stated or query.scans):
        raise UserError(f"{query.sources[0]} has no scans of its own. Name some, or pass -d DATA.")

    def for_these_scans() -> list[SavedModel]:
        scans = find_scans(_with_data(models[0].configured(), query).data, split)
        sensor, overrides = stated.sensor if stated else None, query.options.overrides
        return [adapted(model, scans, overrides, warn, sensor) for model in models]

    models = ranks.on_main(for_these_scans)
    trained = models[0].configured()
    config = of_network = _with_data(trained, query)
    match = None
    if query.data and ClassMap(config.data).names != ClassMap(trained.data).names:
        match = match_classes(trained.data, config.data, query.data)
        config, of_network = replace(config, data=match.data), replace(config, data=trained.data)
    reader = Reader(config)
    refs = ranks.on_main(lambda: labelled_scans(reader, split))
    labeller = query.options.load_together(models, of_network, warn)
    predictor = labeller.predictor(["confidence"] if query.fuse else [], reader, with_truth=True)
    if query.fuse:
        # The frames without labels have a vote too.
        frames, with_labels = find_scans(config.data, split), {ref.id for ref in refs}
        drive = ranks.on_main(lambda: open_drive(frames, reader, query.poses))
        predictor = fusing(labeller, drive)
        refs = [ref for ref in drive.refs if ref.id in with_labels]

    def label(scans: Sequence[ScanRef], failures: Failures) -> Iterator[LabelledScan]:
        for result in predictor.label(scans, failures):
            cloud = reader.cloud(result.ref) if query.fuse else result.cloud  # with its truth
            classes = match.table[result.classes] if match else result.classes
            yield result._replace(cloud=cloud, classes=classes)

    matched = replace(predictor, label=label, config=config)
    seen = ranks.on_main(lambda: bool(copies_among(refs, predictor.trained_on, reader)))
    facts = _facts(query, matched, split, refs, seen)
    if len(models) == 1:
        facts = replace(facts, run=run_behind(models[0], config))
    return score(matched, refs, facts, match.left_out if match else LeftOut(), ranks)


def _facts(
    query: Query, predictor: Predictor, split: str, refs: list[ScanRef], seen: bool
) -> Facts:
    """Describe a score of these scans, which the model has or has not `seen` in training."""
    scans_digest = query.options.ranks.on_main(lambda: digest_of_scans(map(scan_key, refs)))
    how = (predictor.settings.get(key) for key in ("width", "precision", "post_processing"))
    source = ", ".join(map(str, query.sources))
    return Facts(source, predictor.config.data.name, split, len(refs), scans_digest, seen, *how)


def _of_folder(folder: Path, query: Query) -> Evaluation:
    """Score a folder of label files, by its record or else by the query's data file."""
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
        config = load_config(None, query.data, query.options.overrides, query.root).changed(
            ONLY_XYZ
        )
    else:
        raise UserError(f"{folder} holds no checkpoint. To score it as predictions, pass -d DATA.")
    split = query.split or (record.split if record else None) or "valid"
    refs = query.options.ranks.on_main(lambda: labelled_scans(Reader(config), split))
    if record and (sources := set(record.settings.get("labelled", ()))):
        refs = [ref for ref in refs if ref.prediction not in sources]
        if not refs:
            raise UserError(
                f"only the frames that {folder} was made from have labels. Pass --root."
            )
    _check_complete(folder, refs, record)
    layout, reader = layout_of(config.data, split), Reader(config)

    def read(ref: ScanRef) -> LabelledScan:
        scan, cloud = reader.scan_and_cloud(ref)
        classes = layout.decode(folder / ref.prediction, len(scan), reader.classes)
        instances = read_instances(folder / ref.prediction, len(scan))
        return LabelledScan(ref, scan, cloud, classes.astype(int), instances=instances)

    settings = record.settings if record else {}
    predictor = Predictor(partial(read_ahead, read), config, str(folder), settings=settings)
    seen = bool(record and set(record.seen) & {ref.prediction for ref in refs})
    facts = _facts(query, predictor, split, refs, seen)
    return score(predictor, refs, facts, LeftOut(), query.options.ranks)


def _check_complete(folder: Path, refs: list[ScanRef], record: Record | None) -> None:
    """Refuse a folder that lacks a scan's prediction, or has one that its record does not list."""
    paths = {ref.prediction: folder / ref.prediction for ref in refs}
    missing = [f"{path} is missing." for path in paths.values() if not path.is_file()]
    refuse(missing, "Predict the whole split.", most=3)
    if record:
        foreign = [path for name, path in paths.items() if name not in record.sources]
        problems = [f"{path} is not by the model of {RECORD}." for path in foreign]
        refuse(problems, "Predict the whole split again, with --overwrite.", most=3)


class Scores(dict[str, Any]):
    """The dict that `evaluate --json` writes. Printed, it gives the command's tables."""

    text = ""

    def __str__(self) -> str:
        return self.text


def evaluate(
    source: str | Path | Sequence[str | Path],
    scans: str | Path | None = None,
    *,
    data: str | Path | None = None,
    root: str | Path | None = None,
    split: str | None = None,
    overrides: Overrides = (),
    network: Given | None = None,
    device: str | torch.device | None = None,
    runtime: str | None = None,
    fuse: bool = False,
    poses: str | Path | None = None,
) -> Scores:
    """Score a model, a list of models to average, or a folder of predictions."""
    query = Query(
        sources=as_paths(source),
        scans=files.expand(scans) if scans else None,
        data=data,
        root=files.expand(root) if root else None,
        split=choose(split, SPLITS, "split") if split else None,
        options=LabellerOptions(overrides, network, device, runtime),
        fuse=fuse,
        poses=files.expand(poses) if poses else None,
    )
    with advising_on_memory(LESS_IN_LABELLING):
        evaluation = _evaluated(query, warnings.warn)
    scores = Scores(evaluation.summary())
    scores.text = str(evaluation)
    return scores


def print_scores(
    query: Query, json_file: Path | None, html_file: Path | None, overwrite: bool
) -> None:
    """Score the query's source, print the tables, and write the JSON and HTML files if asked."""
    query.options.ranks.on_main(lambda: outputs.reserve(json_file, html_file, overwrite=overwrite))
    with advising_on_memory(LESS_IN_LABELLING):
        evaluation = _evaluated(query, warn)
        if not query.options.ranks.is_main:
            return
        say(evaluation)
        if json_file:
            outputs.deliver(json_file, json.dumps(evaluation.summary(), indent=1) + "\n")
        if html_file:
            outputs.deliver(html_file, render(evaluation))
