"""`view`: a drive's predictions, obstacles and errors on the page, without editing."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from rangeseg.common.errors import UserError
from rangeseg.common.text import report, warn
from rangeseg.config.data import NO_LABEL
from rangeseg.config.load import Config, restore_config
from rangeseg.dataset.assisted import scans_of_output
from rangeseg.dataset.classes import ClassMap, on_unknown_ids
from rangeseg.dataset.geometry import distinct, heights_above_ground, voxel_keys
from rangeseg.dataset.layouts import loose_scans
from rangeseg.dataset.layouts.bag import BagScan
from rangeseg.dataset.poses.trajectory import POSE_FILE
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.record import Record
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.checkpoint.saved_model import STARTER
from rangeseg.modules.inference.adaptation import adapted
from rangeseg.modules.inference.planning import obstacles_of
from rangeseg.modules.inference.predictor import Failures, LabelledScan, Predictor
from rangeseg.modules.labelling.page.scene import (
    OBSTACLE,
    SCORED,
    WRONG,
    Colours,
    Dots,
    Place,
    Scene,
)
from rangeseg.modules.labelling.page.server import Server, listening
from rangeseg.modules.labelling.page.tiles import TiledDrive, intensity_of
from rangeseg.modules.labelling.propagate.labelled import Sources, labels_in
from rangeseg.modules.predict.load_labeller import LabellerOptions, open_model
from rangeseg.modules.scores.class_matching import match_classes
from rangeseg.modules.setup.init.discover import are_kittis, read_classes

# In metres. A whole tile shows one point of each cube of this side.
THINNING = 0.12
# From a frame's number and its predicted classes (N,) to the flags (N,) `SCORED` and `WRONG`.
Judge = Callable[[int, np.ndarray], np.ndarray]


class Viewing(Scene):
    """The labels of a `predictor`, each as it is for its own frame."""

    def __init__(
        self, title: str, tiled: TiledDrive, predictor: Predictor, judge: Judge | None
    ) -> None:
        self.title, self.tiled, self.predictor, self.judge = title, tiled, predictor, judge
        self.classes = ClassMap(predictor.config.data)
        self.modes = ["class", "obstacle", *["errors"] * bool(judge), "intensity", "height"]
        self.modes += ["doubt"] * bool(predictor.weights)
        self._of_tile, self._of_frame = lru_cache(1)(self._shown), lru_cache(1)(self._shown)

    def _of_result(self, result: LabelledScan) -> list[np.ndarray]:
        """Return the arrays of `Dots` and of `Colours` for one frame's valid points."""
        drive, valid = self.tiled.drive, result.cloud.valid.numpy()
        frame, sure = drive.index_of[result.ref], result.confidence
        flags = OBSTACLE * obstacles_of(result, self.classes, drive.reader.sensor)
        flags |= self.judge(frame, result.classes) if self.judge else 0
        doubt = np.zeros(len(valid)) if sure is None else (1 - sure).clip(0, 1)
        height = heights_above_ground(drive.levelling.points(result.cloud))
        dots = self.tiled.placed(frame, result.cloud).T, intensity_of(result.scan)[valid], height
        return [*dots, result.classes[valid], doubt[valid], flags[valid]]

    def _shown(self, place: Place) -> list[np.ndarray]:
        frames = self.tiled.key_frames(place.tile) if place.frame is None else [place.frame]
        results = self.predictor.label([self.tiled.drive.refs[frame] for frame in frames], None)
        arrays = list(map(np.concatenate, zip(*map(self._of_result, results), strict=True)))
        if len(frames) == 1:
            return arrays
        cubes, cube_of = distinct(voxel_keys(arrays[0].T / THINNING))
        # A random point of each, or the last frame would cover the others.
        kept, order = np.empty(len(cubes), int), np.random.default_rng(0).permutation(len(cube_of))
        kept[cube_of[order]] = order
        return [values[kept] for values in arrays]

    def _arrays(self, place: Place) -> list[np.ndarray]:
        return (self._of_tile if place.frame is None else self._of_frame)(place)

    def dots(self, place: Place) -> Dots:
        return Dots(*self._arrays(place)[:3])

    def colours(self, place: Place) -> Colours:
        return Colours(*self._arrays(place)[3:])


def view(
    place: Path,
    *,
    model: Path | None,
    truth: Path | None,
    classes: Sequence[str],
    poses: Path | None,
    topic: str | None,
    options: LabellerOptions,
    port: int,
    browser: bool,
) -> None:
    """Show the scans at `place` with a model's labels, or an output with the labels that it has."""
    with listening(port) as listener:
        refs, predictor, has_kittis_ids = _predictions(place, model, topic, options)
        tiled = TiledDrive.open(refs, Reader(predictor.config), poses, [place / POSE_FILE])
        judge = None
        try:
            if truth or (predictor.weights and (place / "labels").is_dir()):
                config = predictor.config
                judge = _judge(truth or place, tiled, config, classes, options, has_kittis_ids)
        except UserError as error:
            if truth or classes:
                raise
            warn(f"the errors cannot be shown: {error}")
        scene = Viewing(place.resolve().name, tiled, predictor, judge)
        scene.dots(Place(0))
        Server(scene, listener).run(browser=browser)


def _predictions(
    place: Path, model: Path | None, topic: str | None, options: LabellerOptions
) -> tuple[list[ScanRef], Predictor, bool]:
    """Return the scans, what labels them, and whether that is a model for any sensor."""
    if record := Record.read(place):
        stored, config = scans_of_output(place), restore_config(record.config, str(place))
        refs = [ref.scan for ref in stored]
    else:
        refs = loose_scans([place], topic)
    about = refs[0].frame.storage.about if isinstance(refs[0], BagScan) else {}
    if model or not record:
        saved = open_model(model or STARTER)
        fitted = adapted(saved, refs, options.overrides, report)
        config = fitted.configured(options.overrides)
        if model or not about:
            predictor = options.load(fitted, config, warn).predictor(["confidence"])
            return refs, predictor, saved.is_for_any_sensor
        stored = scans_of_output(place)
        refs, names = [ref.scan for ref in stored], json.loads(about["class_names"])
        pairs = zip(names, json.loads(about["class_ids"]), strict=True)
        colours = {c.name: {"color": c.color} for c in config.data.classes if c.color}
        table = [{"name": n, "ids": [i], **colours.get(n, {})} for n, i in pairs if i != NO_LABEL]
        config = config.with_data(content={}).changed({"classes": table})
    reader, with_labels = Reader(config), {ref.scan: ref for ref in stored}

    def label(scans: Sequence[ScanRef], _failures: Failures) -> Iterator[LabelledScan]:
        for ref in scans:
            scan, cloud = reader.scan_and_cloud(with_labels[ref])
            yield LabelledScan(ref, scan, cloud, cloud.truth.numpy().astype(int))

    return refs, Predictor(label, config, str(place)), False


def _judge(
    folder: Path,
    tiled: TiledDrive,
    config: Config,
    classes: Sequence[str],
    options: LabellerOptions,
    needs_kittis_ids: bool,
) -> Judge:
    """Find the true labels in `folder`, which have those `classes`, or else the predicted ones."""
    truth, of_truth = labels_in(folder, config, options), config
    if classes:
        of_truth = config.with_data(content={}).changed({"classes": read_classes(classes)})
    unknown = truth.ids() - of_truth.data.class_of_id.keys()
    if unknown or (needs_kittis_ids and not classes and not are_kittis(truth.ids())):
        advice = "Name their classes with --classes."
        raise UserError(on_unknown_ids(folder, unknown or truth.ids(), advice))
    match = match_classes(config.data, of_truth.data, "--classes")
    sources = Sources.find(
        truth, tiled.drive.refs, replace(config, data=match.data), folder, folder
    )
    table = sources.reader.classes

    def judge(frame: int, predicted: np.ndarray) -> np.ndarray:
        if frame not in sources.scans:
            return np.zeros(len(predicted), int)
        true = table.to_classes(sources.ids_of(frame), folder)
        return np.isin(true, table.scored) * (SCORED + WRONG * (match.table[predicted] != true))

    return judge
