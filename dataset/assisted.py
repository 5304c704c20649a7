"""`split.assisted`: scans with model-made labels, which are trained on and never scored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path, PurePosixPath

import numpy as np

from rangeseg.common.errors import UserError
from rangeseg.common.outputs import digest
from rangeseg.common.streams import in_threads, progress, spread
from rangeseg.common.text import counted, warn
from rangeseg.config.data import Data
from rangeseg.config.load import restore_config
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.formats.labels import read_labels
from rangeseg.dataset.identity import content_key, copies_among, point_keys, scan_key
from rangeseg.dataset.layouts import find_scans, loose_scans
from rangeseg.dataset.layouts.bag import bag_scans, is_bag
from rangeseg.dataset.poses.odometry import has_kiss_icp
from rangeseg.dataset.poses.places import near_validation, remembered_sources, with_poses
from rangeseg.dataset.poses.trajectory import POSE_FILE
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.record import CLICKS, LABEL_FILES, Record, as_clicked
from rangeseg.dataset.scan import Fields, Scan, ScanRef, whole_numbers

# So many of a folder's scans are read, to see that they still are those that were labelled.
VERIFIED_SCANS = 3
ON_LOST_SCANS = "Run the command that wrote it again, on the scans' present place."
ON_UNFINISHED = "Run the same `rangeseg label` again, and finish on its page."


@dataclass(frozen=True)
class AssistedScan(ScanRef):
    """A scan with all its model-made labels, which are in the file `label` or in its own field."""

    scan: ScanRef
    label: Path | None
    output: Path  # the folder or bag that has the labels
    is_propagated: bool = False  # it keeps whatever labels a person has given it

    def read_fields(self, sensor: Sensor) -> Fields:
        return self.scan.read_fields(sensor)

    def read_labels(self) -> np.ndarray:
        assert self.label
        return read_labels(self.label)

    def labels_of(self, scan: Scan, sensor: Sensor, label_field: str | None) -> np.ndarray:
        if self.label or "label" not in scan.fields:
            return super().labels_of(scan, sensor, None if self.label else "label")
        return whole_numbers(scan.fields["label"], self.source)

    def is_edited(self) -> bool:
        return not self.label

    def size(self) -> int:
        return self.scan.size()

    def excerpt(self, length: int) -> bytes:
        return self.scan.excerpt(length)

    def modified(self, *, labels: bool = False) -> float:
        return max(self.scan.modified(), self.label.stat().st_mtime if self.label else 0)

    def confirm_format(self, sensor: Sensor) -> None:
        self.scan.confirm_format(sensor)

    @property
    def source(self) -> str:
        return self.scan.source

    @property
    def label_source(self) -> str:
        return str(self.label or self.source)


def assisted_scans(data: Data) -> list[AssistedScan]:
    """Return the scans of `split.assisted`. Of two outputs for one scan, the later one counts."""
    scans = {}
    for entry in data.split.assisted:
        for ref in scans_of_output(Path(data.root or ".", entry).resolve()):
            scans[ref.scan.origin()] = replace(ref, id=f"{entry}/{ref.id}")
    return list(scans.values())


def scans_to_train(data: Data) -> Sequence[ScanRef]:
    """Return the scans of `split.train`, or the assisted ones if those are all that there is."""
    return find_scans(data, "train") or assisted_scans(data)


def scans_of_output(output: Path) -> list[AssistedScan]:
    """Return the labelled scans of a folder or bag of `predict`, `propagate` or `label`."""
    return _of_bag(output) if output.exists() and is_bag(output) else _of_folder(output)


def _of_bag(bag: Path) -> list[AssistedScan]:
    return [AssistedScan(r.id, r.prediction, r, None, bag) for r in bag_scans(bag, None, bag.name)]


def _of_folder(folder: Path) -> list[AssistedScan]:
    if not (record := Record.read(folder)):
        if (folder / CLICKS).exists():
            raise UserError(f"{folder} has clicks, but no labels yet. {ON_UNFINISHED}")
        raise UserError(
            f"split.assisted: {folder} is no output of `label`, `propagate` or `predict`."
        )
    paths = {name: record.path(folder, name) for name in record.sources}
    paths = {name: path for name, path in paths.items() if path.is_file()}
    scans: list[tuple[ScanRef, Path | None]]
    if record.file_format != LABEL_FILES:
        refs = {ref.origin(): ref for ref in loose_scans([*paths.values()] or [folder])}
        scans = [(refs[path.resolve()], None) for path in paths.values()]
    else:
        given = list(_inputs(folder, record))
        if "clicks" in record.settings:  # each of its jobs was on the one drive
            given = as_clicked(list({ref.id: ref for ref in given}.values()))
        inputs = {ref.prediction: ref for ref in given}
        scans = [(ref, paths[name]) for name, ref in inputs.items() if name in paths]
        reader = Reader(restore_config(record.config, str(folder)))
        for ref, _ in spread(scans, VERIFIED_SCANS):
            if content_key(ref, reader.scan(ref)) != record.sources[ref.prediction]:
                raise UserError(f"{ref.source} is not the scan of {folder}. {ON_LOST_SCANS}")
    if not scans or any(Path(ref.prediction).suffix != ".label" for ref, _ in scans):
        raise UserError(f"split.assisted: no scans are found for {folder}. {ON_LOST_SCANS}")
    is_propagated = not {"labelled", "clicks"}.isdisjoint(record.settings)
    return [AssistedScan(r.id, r.prediction, r, path, folder, is_propagated) for r, path in scans]


def _inputs(folder: Path, record: Record) -> Iterator[ScanRef]:
    """Yield the scans that the jobs on a folder were given, as far as they are still there."""
    if record.split:
        yield from find_scans(restore_config(record.config, str(folder)).data, record.split)
    for job in record.inputs:
        for places in (job["places"], [folder / path for path in job["relative"]]):
            if places and all(Path(place).exists() for place in places):
                yield from loose_scans(list(map(Path, places)), job["topic"])
                break


def for_training(reader: Reader, train: Sequence[ScanRef]) -> tuple[list[ScanRef], str, str]:
    """Return the assisted scans to train on, a digest of their labels, and a line for the user.

    Left out are those near a validation scan, and a model's guesses for the scans in `train`.
    """
    every, data = assisted_scans(reader.data), reader.data
    for folder in {ref.output for ref in every if (ref.output / CLICKS).is_file()}:
        record = Record.read(folder)
        if record and record.settings.get("clicks") != (folder / CLICKS).stat().st_size:
            warn(f"the labels in {folder} lack the latest clicks. {ON_UNFINISHED[:-1]}")
    guesses = [ref for ref in every if not ref.is_propagated]
    keys = [*map(scan_key, train), *point_keys(reader, train)] if guesses else []
    copies, near = set(copies_among(guesses, keys, reader)), set[ScanRef]()
    for output in dict.fromkeys(ref.output for ref in every) if data.split.valid else ():
        of_scan = {ref.scan: ref for ref in every if ref.output == output}
        below = dict.fromkeys(PurePosixPath(ref.id).parent for ref in of_scan)
        known = [
            output / folder / POSE_FILE for folder in (*below, PurePosixPath())
        ] + remembered_sources(data)
        locator, recordings = with_poses([*of_scan], reader, None, known, estimate=has_kiss_icp())
        in_order = (of_scan[ref] for recording in recordings for ref in recording.refs)
        near.update(compress(in_order, near_validation(locator, recordings, data)))
    kept: list[ScanRef] = [ref for ref in every if ref not in near and ref not in copies]

    def labels(ref: ScanRef) -> str:
        classes = reader.classes.to_classes(reader.raw_labels(ref), ref.label_source)
        return digest(classes.tobytes())

    digests = "".join(progress(in_threads(labels, kept), len(kept), "reading assisted labels"))
    line = f"assisted: {len(kept):,} of {counted(len(every), 'scan')} train"
    return kept, digest(digests.encode()), f"{line}; {len(near):,} are near validation scans"
