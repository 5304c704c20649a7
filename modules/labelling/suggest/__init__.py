"""`suggest`: the frames that are most worth labelling next."""

import math
from collections import Counter
from collections.abc import Sequence, Set
from itertools import compress
from pathlib import Path, PurePath, PurePosixPath

import numpy as np
import scipy

from rangeseg.common import files, outputs
from rangeseg.common.device import LESS_IN_LABELLING, advising_on_memory
from rangeseg.common.errors import UserError
from rangeseg.common.streams import progress, spread
from rangeseg.common.text import counted, report, say, warn
from rangeseg.config.data import Data
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.formats.writing import check_format
from rangeseg.dataset.identity import KnownScans, point_keys
from rangeseg.dataset.layouts import find_scans, loose_scans
from rangeseg.dataset.layouts.bag import BagScan
from rangeseg.dataset.layouts.folder import EVERYTHING
from rangeseg.dataset.layouts.pairing import stem_of
from rangeseg.dataset.layouts.times import name_of, near_in_time
from rangeseg.dataset.poses.drive import write_pose_files
from rangeseg.dataset.poses.locating import has_saved_poses
from rangeseg.dataset.poses.odometry import has_kiss_icp
from rangeseg.dataset.poses.places import Places, near_validation, remembered_sources, with_poses
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.dataset.sensor.survey import check_scans
from rangeseg.dataset.truth import Truth
from rangeseg.modules.checkpoint.saved_model import SavedModel
from rangeseg.modules.inference.adaptation import adapted
from rangeseg.modules.inference.labeller import Labeller
from rangeseg.modules.inference.predictor import Failures, LabelledScan, read_ahead
from rangeseg.modules.labelling.suggest.choice import Candidate, Status, profiles, ranked
from rangeseg.modules.labelling.suggest.copies import RANKING, write_choice
from rangeseg.modules.predict.editor_clouds import for_editing
from rangeseg.modules.predict.load_labeller import LabellerOptions, open_model
from rangeseg.modules.setup.init.discover import plain_config

MAX_CANDIDATES = 40_000
# Of the model's training scans, and of its validation scans, so many are read again.
MAX_LABELLED = 2000
# A frame is at a validation scan's place if its distance to that is under this share of its
# distance to the nearest training scan.
SAME_PLACE = 0.6


def suggest(
    inputs: Sequence[Path],
    output: Path,
    count: int,
    *,
    model: Path | None,
    file_format: str | None,
    topic: str | None,
    every: int,
    poses: Path | None,
    options: LabellerOptions,
    overwrite: bool,
) -> None:
    """Copy the `count` scans that are most worth labelling into `output`, with a ranking."""
    outputs.reserve(output / RANKING, overwrite=overwrite)
    check_format(file_format)
    saved = open_model(model) if model else None
    everything = loose_scans(inputs, topic)
    refs = everything[::every]
    if len(refs) > MAX_CANDIDATES:
        raise UserError(
            f"these are {len(refs):,} scans, and the limit is {MAX_CANDIDATES:,}. Add --every "
            f"{every * math.ceil(len(refs) / MAX_CANDIDATES)}."
        )
    overrides, has_scans = options.overrides, bool(saved and not saved.is_for_any_sensor)
    saved = saved and adapted(saved, refs, overrides, report)
    config = saved.configured(overrides) if saved else plain_config(refs, overrides)
    reader = Reader(config)
    check_scans(refs, reader)
    data = saved.configured().data if saved else None
    known = remembered_sources(data) if data else []
    is_drive = bool(known) or isinstance(refs[0], BagScan)
    estimate = (is_drive and has_kiss_icp()) or has_saved_poses(everything, reader, every)
    locator, recordings = with_poses(everything, reader, poses, known, every, estimate=estimate)
    places = Places(locator, recordings)
    refs, has_poses = places.refs, places.known.any()

    failures: dict[ScanRef, str] = {}
    train: list[Candidate] = []
    valid: list[Candidate] = []
    if saved:
        train, valid, labelled = _scans_of_model(saved) if has_scans else ([], [], [])
        with advising_on_memory(LESS_IN_LABELLING):
            labeller = options.load(saved, config, warn)
            frames = _with_uncertainty(refs, labeller, KnownScans(labelled), failures)
    else:
        frames = _described(refs, reader, failures)
    if not frames:
        raise UserError(failures[refs[0]])
    place_of = dict(compress(zip(refs, places.points, strict=True), places.known))
    for frame in frames:
        frame.place = place_of.get(frame.ref, frame.place)
    if data and train:
        is_near = near_validation(locator, recordings, data, quickly=True) if has_poses else ()
        _pass_over_neighbours(frames, train, valid, set(compress(refs, is_near)))
    ranking = ranked(frames, [*train, *valid], count)
    for ref, cause in failures.items():
        warn(f"passed over: {cause}")
        ranking.append(Candidate.of(ref, np.zeros((0, 3)), Status.UNREADABLE))

    def as_files(ref: ScanRef) -> dict[str, bytes]:
        if not file_format:
            return ref.as_files()
        name = f"{stem_of(PurePosixPath(ref.prediction).name)}.{file_format}"
        return {name: for_editing(ref, reader.scan(ref), reader.sensor, file_format)}

    with files.locked(output):
        write_choice(output, ranking, as_files)
        write_pose_files(output, recordings)
    statuses = Counter(frame.status for frame in ranking)
    chosen, how = statuses.pop(Status.CHOSEN, 0), ", by their places" if has_poses else ""
    say(f"copied {chosen:,} of {counted(len(refs), 'scan')} into {output}{how}; see {RANKING}")
    if chosen < count:
        reasons = "; ".join(f"{status.value}: {number:,}" for status, number in statuses.items())
        warn(f"fewer than {count} are worth labelling ({reasons or 'there are no more'})")


def _described(
    refs: list[ScanRef], reader: Reader, failures: Failures, status: Status = Status.NEXT
) -> list[Candidate]:
    """Read each scan, and summarise it as a coarse range image by which frames are compared.

    The results get this `status`. Scans that cannot be read are entered in `failures`.
    """
    scans = read_ahead(lambda ref: Candidate.of(ref, reader.scan(ref).xyz, status), refs, failures)
    return list(progress(scans, len(refs), "reading"))


def _with_uncertainty(
    refs: list[ScanRef], labeller: Labeller, labelled: KnownScans, failures: Failures
) -> list[Candidate]:
    """Summarise each scan with the model's uncertainty, and mark copies of the `labelled` scans."""

    def candidate(result: LabelledScan) -> Candidate:
        frame = Candidate.of(result.ref, result.scan.xyz)
        confidence = np.asarray(result.confidence)
        frame.uncertainty = 1 - float(confidence[confidence > 0].mean()) if confidence.any() else 0
        if labelled.has_copy_of(result.ref, lambda: result.scan.xyz):
            frame.pass_over(Status.LABELLED)
        return frame

    results = labeller.predictor(["confidence"]).label(refs, failures)
    return list(map(candidate, progress(results, len(refs), "labelling")))


def _scans_of_model(model: SavedModel) -> tuple[list[Candidate], list[Candidate], list[str]]:
    """Return a model's training and validation scans, and keys of all labelled ones beside them.

    If they have moved, only the model's own keys are left, unless those include assisted scans.
    """
    config = model.configured()
    reader, data = Reader(config), config.data

    def of_split(data: Data, split: str) -> list[ScanRef]:
        refs = find_scans(data, split) if split == "train" or data.split.valid else []
        return spread(Truth.of(reader, refs).true(), MAX_LABELLED)

    try:
        train, valid = (
            _described(of_split(data, split), reader, None, Status.LABELLED)
            for split in ("train", "valid")
        )
        if data.layout != "folder":
            return train, valid, []
        # `init` may have left some labelled scans out of both splits.
        everything = config.changed({"split": {"train": [EVERYTHING], "train_share": 1}}).data
        return train, valid, point_keys(reader, of_split(everything, "train"))
    except UserError as error:
        warn(f"the model's scans cannot be read, so only copies are passed over: {error}")
        return [], [], [] if data.split.assisted else model.trained_on


def _pass_over_neighbours(
    frames: list[Candidate], train: list[Candidate], valid: list[Candidate], near: Set[ScanRef]
) -> None:
    """Rule out frames that repeat a model's labelled scans, or lie near a validation scan.

    A frame is so by its range image, by the time in its name, or by its pose, as those in `near`.
    """
    labelled, vectors = [*train, *valid], profiles([*frames, *train, *valid])
    distances = scipy.spatial.distance.cdist(vectors[: len(frames)], vectors[len(frames) :])
    held_out = list(valid)
    for frame, nearest in zip(frames, distances.argmin(1), strict=True):
        if frame.is_near_copy(labelled[nearest]):
            frame.pass_over(Status.LABELLED)
            # It tells a validation scan's time in this recording, whatever its file is called.
            held_out += [frame] * int(nearest >= len(train))
    to_train, to_valid = (
        part.min(1, initial=np.inf) for part in np.hsplit(distances, [len(train)])
    )
    is_near = near_in_time(_names(frames), _names(held_out), _names([*train, *frames]))
    is_near |= (to_valid < SAME_PLACE * to_train) | [frame.ref in near for frame in frames]
    for frame in compress(frames, is_near):
        frame.pass_over(Status.NEAR_VALID)


def _names(scans: list[Candidate]) -> list[PurePath]:
    """Return each scan's `name_of` behind any link, since a model may know it by another path."""
    refs = [scan.ref for scan in scans]
    return [ref.origin() if isinstance(ref, FileScan) else name_of(ref) for ref in refs]
