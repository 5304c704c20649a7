"""`suggest`: the frames that are most worth labelling next."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from pathlib import Path, PurePath, PurePosixPath

import numpy as np
import scipy

from rangeseg.common import files
from rangeseg.common.device import LESS_IN_LABELLING, advising_on_memory
from rangeseg.common.errors import UserError
from rangeseg.common.streams import progress, spread
from rangeseg.common.text import counted, say, warn
from rangeseg.config.load import Config
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.formats.writing import check_format
from rangeseg.dataset.identity import KnownScans
from rangeseg.dataset.layouts import find_scans, loose_scans
from rangeseg.dataset.layouts.pairing import stem_of
from rangeseg.dataset.layouts.splitting import name_of, near_in_time
from rangeseg.dataset.poses.locating import has_saved_poses, open_drive
from rangeseg.dataset.poses.places import Places
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.dataset.truth import Truth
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
    files.check_outputs(output / RANKING, overwrite=overwrite)
    check_format(file_format)
    saved = open_model(model) if model else None
    everything = loose_scans(inputs, topic)
    refs = everything[::every]
    if len(refs) > MAX_CANDIDATES:
        raise UserError(
            f"these are {len(refs):,} scans, and the limit is {MAX_CANDIDATES:,}. Add --every "
            f"{every * math.ceil(len(refs) / MAX_CANDIDATES)}."
        )
    overrides = options.overrides
    config = saved.configured(overrides) if saved else plain_config(refs, overrides)
    reader = Reader(config)
    reader.preflight(refs)
    drive = None
    if poses or has_saved_poses(everything, reader, every):
        drive = open_drive(everything, reader, poses, every)
        refs = drive.refs

    failures: dict[ScanRef, str] = {}
    train: list[Candidate] = []
    valid: list[Candidate] = []
    if saved:
        with advising_on_memory(LESS_IN_LABELLING):
            frames = _with_uncertainty(refs, options.load(saved, config, warn), failures)
        train, valid = _scans_of_model(saved.configured())
    else:
        frames = _described(refs, reader, failures)
    if not frames:
        raise UserError(failures[refs[0]])
    places = Places.of_drive(drive).of([frame.ref for frame in frames]) if drive else None
    for frame, place in zip(frames, places.points if places else (), strict=False):
        frame.place = place
    if train and valid:
        _pass_over_neighbours(frames, train, valid, places)
    ranking = ranked(frames, [*train, *valid], count)
    for ref, cause in failures.items():
        warn(f"passed over: {cause}")
        ranking.append(Candidate.of(ref, np.zeros((0, 3)), Status.UNREADABLE))

    def as_files(ref: ScanRef) -> dict[str, bytes]:
        if not file_format:
            return ref.as_files()
        name = f"{stem_of(PurePosixPath(ref.prediction).name)}.{file_format}"
        return {name: for_editing(ref, reader.scan(ref), reader.sensor, file_format)}

    with files.locked(output, tidy=True):
        write_choice(output, ranking, as_files)
        if drive:
            drive.write_estimates(output)
    statuses = Counter(frame.status for frame in ranking)
    chosen, how = statuses.pop(Status.CHOSEN, 0), ", by their places" if drive else ""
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
    refs: list[ScanRef], labeller: Labeller, failures: Failures
) -> list[Candidate]:
    """Summarise each scan with the model's uncertainty, and mark copies of training scans."""
    trained = KnownScans(labeller.model.trained_on)

    def candidate(result: LabelledScan) -> Candidate:
        frame = Candidate.of(result.ref, result.scan.xyz)
        confidence = np.asarray(result.confidence)
        frame.uncertainty = 1 - float(confidence[confidence > 0].mean()) if confidence.any() else 0
        if trained.has_copy_of(result.ref, lambda: result.scan.xyz):
            frame.pass_over(Status.LABELLED)
        return frame

    results = labeller.predictor(["confidence"]).label(refs, failures)
    return list(map(candidate, progress(results, len(refs), "labelling")))


def _scans_of_model(config: Config) -> tuple[list[Candidate], list[Candidate]]:
    """Return a model's training scans and its validation scans, or none if they have moved."""
    reader = Reader(config)

    def of_split(split: str) -> list[Candidate]:
        refs = Truth.of(reader, find_scans(config.data, split)).true()
        return _described(spread(refs, MAX_LABELLED), reader, None, Status.LABELLED)

    try:
        return of_split("train"), of_split("valid")
    except UserError as error:
        warn(f"the model's scans cannot be read, so only copies are passed over: {error}")
        return [], []


def _pass_over_neighbours(
    frames: list[Candidate], train: list[Candidate], valid: list[Candidate], places: Places | None
) -> None:
    """Rule out frames that repeat a model's labelled scans, or lie near a validation scan.

    A frame is near by its range image, by the time in its name, or by its pose among the `places`.
    """
    vectors = profiles([*frames, *train, *valid])
    distances = scipy.spatial.distance.cdist(vectors[: len(frames)], vectors[len(frames) :])
    to_train, to_valid = np.hsplit(distances, [len(train)])
    is_valid = np.zeros(len(frames), bool)
    for index, frame in enumerate(frames):
        is_valid[index] = frame.is_near_copy(valid[to_valid[index].argmin()])
        if is_valid[index] or frame.is_near_copy(train[to_train[index].argmin()]):
            frame.pass_over(Status.LABELLED)

    # A validation scan's frame tells its time in this recording, whatever its file is called.
    held_out = _names([*valid, *compress(frames, is_valid)])
    is_near = near_in_time(_names(frames), held_out, _names([*train, *frames]))
    if places:
        # If --every has left that frame out, the most similar one of its time has its place.
        most_similar = np.isin(np.arange(len(frames)), to_valid.argmin(0))
        is_near |= places.near(is_valid | (is_near & most_similar))
    is_near |= to_valid.min(1) < SAME_PLACE * to_train.min(1)
    for frame in compress(frames, is_near):
        frame.pass_over(Status.NEAR_VALID)


def _names(scans: list[Candidate]) -> list[PurePath]:
    """Return each scan's `name_of` behind any link, since a model may know it by another path."""
    refs = [scan.ref for scan in scans]
    return [ref.origin() if isinstance(ref, FileScan) else name_of(ref) for ref in refs]
