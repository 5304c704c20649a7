"""`suggest`: the frames that are most worth labelling next."""

import csv
import io
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path, PurePath, PurePosixPath

import numpy as np

from rangeseg.common import files, outputs
from rangeseg.common.device import LESS_IN_LABELLING, advising_on_memory
from rangeseg.common.errors import UserError
from rangeseg.common.streams import cores, in_threads, progress, spread
from rangeseg.common.text import as_cell, counted, say, warn
from rangeseg.config.data import SPLITS
from rangeseg.config.load import Config
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.formats.writing import check_format
from rangeseg.dataset.identity import KnownScans
from rangeseg.dataset.layouts import find_scans, loose_scans
from rangeseg.dataset.layouts.pairing import Pairing, stem_of
from rangeseg.dataset.layouts.splitting import moment_of, name_of, near_in_time
from rangeseg.dataset.poses.locating import has_saved_poses, open_drive
from rangeseg.dataset.poses.places import Places
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.dataset.truth import Truth
from rangeseg.modules.inference.labeller import Labeller
from rangeseg.modules.inference.predictor import LabelledScan
from rangeseg.modules.labelling.suggest.choice import (
    Candidate,
    Signature,
    Status,
    Taken,
    mark_validation_places,
    near_copies,
    ranked,
)
from rangeseg.modules.predict.editor_clouds import for_editing
from rangeseg.modules.predict.load_labeller import LabellerOptions, open_model
from rangeseg.modules.setup.init.discover import plain_config

RANKING = "ranking.csv"
MAX_CANDIDATES = 40_000
# Of each split of a model's own data, so many are read again.
MAX_LABELLED = 2000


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
    known = _Labelled()
    if saved is None:
        candidates = _seen(refs, reader, failures)
    else:
        with advising_on_memory(LESS_IN_LABELLING):
            labeller = options.load(saved, config, warn)
            known = _Labelled.of(saved.configured())
            candidates = _judged(refs, reader, labeller, failures)
    if not candidates:
        raise UserError(failures[refs[0]])
    names = [_real_name(refs[c.index]) for c in candidates]
    _mark_neighbours(candidates, names, known)
    taken = [Taken(signature) for signature in (*known.train_signatures, *known.valid_signatures)]
    if drive:
        places = Places.of_drive(drive).of([refs[c.index] for c in candidates])
        taken = _with_places(candidates, names, places, known)
    ranking = ranked(candidates, taken, count)
    nothing = Signature.of(np.zeros((0, 3)))
    for index, ref in enumerate(refs):
        if ref in failures:
            warn(f"passed over: {failures[ref]}")
            ranking.append(Candidate(index, nothing, status=Status.UNREADABLE))

    def as_files(ref: ScanRef) -> dict[str, bytes]:
        if not file_format:
            return ref.as_files()
        name = f"{stem_of(PurePosixPath(ref.prediction).name)}.{file_format}"
        return {name: for_editing(ref, reader.scan(ref), reader.sensor, file_format)}

    chosen = [refs[c.index] for c in ranking if c.status is Status.CHOSEN]
    with files.locked(output, tidy=True):
        copies = _copy(chosen, as_files, output, overwrite)
        _remove_earlier_choice(output, copies)
        outputs.deliver(output / RANKING, _as_csv(ranking, refs, copies))
        if drive:
            drive.write_estimates(output)
    how = ", by their places" if drive else ""
    say(f"copied {len(chosen):,} of {counted(len(refs), 'scan')} into {output}{how}; see {RANKING}")
    if len(chosen) < count:
        others = Counter(c.status.value for c in ranking if c.status is not Status.CHOSEN)
        reasons = "; ".join(f"{status}: {number:,}" for status, number in others.items())
        warn(f"fewer than {count} are worth labelling ({reasons or 'there are no more'})")


def _real_name(ref: ScanRef) -> PurePath:
    """Return the scan's `name_of` behind any link, since the model may know it by another path."""
    return ref.origin() if isinstance(ref, FileScan) else name_of(ref)


@dataclass
class _Labelled:
    """The names and the signatures of a model's own training and validation scans."""

    train: list[PurePath] = field(default_factory=list)
    valid: list[PurePath] = field(default_factory=list)
    train_signatures: list[Signature] = field(default_factory=list)
    valid_signatures: list[Signature] = field(default_factory=list)

    @classmethod
    def of(cls, config: Config) -> "_Labelled":
        reader = Reader(config)

        def signatures(refs: list[ScanRef]) -> list[Signature]:
            sample = spread(refs, MAX_LABELLED)
            found = in_threads(lambda ref: Signature.of(reader.scan(ref).xyz), sample, cores())
            return list(progress(found, len(sample), "reading the model's scans"))

        try:
            train, valid = (
                Truth.of(reader, find_scans(config.data, split)).true() for split in SPLITS[:2]
            )
            return cls(
                [*map(_real_name, train)],
                [*map(_real_name, valid)],
                signatures(train),
                signatures(valid),
            )
        except UserError as error:
            warn(f"the model's scans cannot be read, so only copies are passed over: {error}")
            return cls()


def _mark_neighbours(candidates: list[Candidate], names: list[PurePath], known: _Labelled) -> None:
    """Pass over the frames that were taken at the place or the time of a validation scan."""
    if not (known.train_signatures and known.valid_signatures):
        return
    copies = mark_validation_places(candidates, known.train_signatures, known.valid_signatures)
    # A validation scan's own frame tells its time in this recording, whatever its file is called.
    valid = [*known.valid, *compress(names, copies)]
    for candidate in compress(candidates, near_in_time(names, valid, [*known.train, *names])):
        if candidate.status is Status.NEXT:
            candidate.status = Status.NEAR_VALID


def _with_places(
    candidates: list[Candidate], names: list[PurePath], places: Places, known: _Labelled
) -> list[Taken]:
    """Give the frames their places, and pass over those near a validation scan's.

    Return the model's scans, each with the place of its own frame if the drive has that.
    """
    points = places.points
    for candidate, place in zip(candidates, points, strict=True):
        candidate.place = place
    signatures = [*known.train_signatures, *known.valid_signatures]
    labelled = [*spread(known.train, MAX_LABELLED), *spread(known.valid, MAX_LABELLED)]
    frames = [
        same_time if copy is None else copy
        for copy, same_time in zip(
            near_copies(signatures, candidates), _same_time(labelled, names), strict=True
        )
    ]
    valid = [frame for frame in frames[len(known.train_signatures) :] if frame is not None]
    for candidate in compress(candidates, places.near(np.array(valid, int))):
        if candidate.status is Status.NEXT:
            candidate.status = Status.NEAR_VALID
    return [
        Taken(signature, None if frame is None else points[frame])
        for signature, frame in zip(signatures, frames, strict=True)
    ]


def _same_time(scans: list[PurePath], frames: list[PurePath]) -> Iterator[int | None]:
    """Yield for each scan the frame that is nearest on the clock, if it lies between two frames."""
    moments = list(map(moment_of, frames))
    seconds = np.array([m.seconds if m.timeline is None else np.nan for m in moments])
    for own in map(moment_of, scans):
        is_within = (seconds <= own.seconds).any() and (seconds >= own.seconds).any()
        on_clock = own.timeline is None and is_within
        yield int(np.nanargmin(np.abs(seconds - own.seconds))) if on_clock else None


def _seen(refs: list[ScanRef], reader: Reader, failures: dict[ScanRef, str]) -> list[Candidate]:
    def look(index: int) -> Candidate | None:
        try:
            return Candidate(index, Signature.of(reader.scan(refs[index]).xyz))
        except UserError as error:
            failures[refs[index]] = str(error)
            return None

    found = in_threads(look, range(len(refs)), cores())
    return list(filter(None, progress(found, len(refs), "reading")))


def _judged(
    refs: list[ScanRef], reader: Reader, labeller: Labeller, failures: dict[ScanRef, str]
) -> list[Candidate]:
    trained, indices = KnownScans(labeller.model.trained_on), {r: i for i, r in enumerate(refs)}

    def judge(done: LabelledScan) -> Candidate:
        copy = trained.has_copy_of(done.ref, lambda: done.scan.xyz)
        confidence = np.asarray(done.confidence)
        signature = Signature.of(done.scan.xyz)
        doubt = 1 - float(confidence[confidence > 0].mean()) if confidence.any() else 0
        return Candidate(
            indices[done.ref], signature, doubt, Status.LABELLED if copy else Status.NEXT
        )

    scans = labeller.predictor(["confidence"], reader).label(refs, failures)
    return list(map(judge, progress(scans, len(refs), "labelling")))


def _copy(
    refs: list[ScanRef],
    as_files: Callable[[ScanRef], dict[str, bytes]],
    output: Path,
    overwrite: bool,
) -> list[str]:
    """Copy the scans into `output`, and return their names there. Namesakes keep their folders."""
    uses = Counter(name.lower() for ref in refs for name in as_files(ref))

    def placed(ref: ScanRef) -> dict[str, bytes]:
        own = as_files(ref)
        shared = any(uses[name.lower()] > 1 for name in own)
        folder = PurePosixPath(ref.id).parent if shared else PurePosixPath()
        return {str(folder / name): content for name, content in own.items()}

    # All are checked before the first is written, and only one is in memory at a time.
    names = []
    for own in map(placed, refs):
        names.append(next(iter(own)))
        for name, content in own.items():
            path = output / name
            replaces = outputs.needs_writing(path, content, overwrite=overwrite) and path.exists()
            if replaces and _has_labels(path, output):
                raise UserError(f"{path} is another scan, which has labels. Choose another -o.")
    files.check_outputs(*(output / name for name in names), overwrite=True)
    for own in map(placed, refs):
        for name, content in own.items():
            outputs.put_scan(output / name, content, overwrite=overwrite)
    return names


def _has_labels(path: Path, output: Path) -> bool:
    root, scan = output.resolve().parent, output.resolve() / path.relative_to(output)
    return any(map(Path.is_file, Pairing(root, root).labels_of(scan)))


def _remove_earlier_choice(output: Path, chosen: list[str]) -> None:
    """Remove the frames of the ranking that is replaced, unless somebody has worked on them."""
    if not outputs.is_own(output / RANKING):
        return
    with (output / RANKING).open(encoding="utf-8", newline="") as file:
        earlier = [row["file"] for row in csv.DictReader(file)]
    for path in (output / name for name in earlier if name and name not in chosen):
        if outputs.is_own(path) and not _has_labels(path, output):
            path.unlink()


def _as_csv(ranking: list[Candidate], refs: list[ScanRef], names: list[str]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["rank", "scan", "status", "file", "novelty", "uncertainty"])
    for rank, candidate in enumerate(ranking):
        figures = (candidate.novelty, candidate.uncertainty)
        writer.writerow(
            [
                rank + 1,
                as_cell(refs[candidate.index].id),
                candidate.status.value,
                as_cell(names[rank]) if rank < len(names) else "",
                *("" if value in (None, math.inf) else f"{value:.4f}" for value in figures),
            ]
        )
    return text.getvalue()
