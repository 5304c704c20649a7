"""Writing a session's labels, and the checked scans on which a model is validated."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from rangeseg.common.text import counted, say
from rangeseg.dataset.record import CHECKED_SCANS, as_clicked
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.inference.predictor import Failures, LabelledScan, Predictor, read_ahead
from rangeseg.modules.labelling.clicks.checking import Tally, held_out, on_accuracy
from rangeseg.modules.labelling.clicks.learner import NO_CLASS
from rangeseg.modules.labelling.clicks.session import Session
from rangeseg.modules.predict.destination import Destination
from rangeseg.modules.predict.job import Job


def write_labels(session: Session, place: Path, topic: str | None) -> None:
    """Write the labels of the drive at `place` beside the journal, and say how right they are.

    They are predictions like any other: a file that the user has changed stays, and none can pass
    for the truth.
    """
    tiled, drive, folder = session.tiled, session.tiled.drive, session.journal.path.parent
    frame_of, tallies = {ref.id: frame for frame, ref in enumerate(drive.refs)}, {}

    def label(refs: Sequence[ScanRef], failures: Failures) -> Iterator[LabelledScan]:
        scans = read_ahead(
            lambda r: (r, *drive.reader.scan_and_cloud(r, labelled=False)), refs, failures
        )
        for ref, scan, cloud in scans:
            classes = session.classes_of(frame_of[ref.id])
            if session.number not in tallies:
                tallies[session.number] = Tally.of(session)
            classes[classes == NO_CLASS] = session.classes.void
            yield LabelledScan(ref, scan, cloud, classes)

    marks = sum(action.do in ("click", "paint") for action in session.journal.done)
    predictor = Predictor(
        label,
        session.config,
        source=str(session.journal.path),
        name=f"from {counted(marks, 'click')} and {session.labeller.model.path.name}",
        settings=session.labeller.settings()
        | {"clicks": session.journal.size, "drive": drive.digest},
        weights=session.labeller.model.digest,
    )
    job = Job(Destination(folder, overwrite=True), predictor, as_clicked(drive.refs), drive)
    job.run([place], topic)
    _write_checked(session, predictor, folder / CHECKED_SCANS)
    if sentence := on_accuracy(list(tallies.values())):
        checked = sum(bool(tally.scored) for tally in tallies.values())
        say(sentence + f" in {checked} of {len(tiled.tiles)} tiles" * (len(tiled.tiles) > 1))
    job.finish()


def _write_checked(session: Session, predictor: Predictor, folder: Path) -> None:
    """Write each held-out scan that has answers as a cloud, in which only those are `checked`."""
    tiled, frames = session.tiled, held_out(session)
    answers: dict[str, dict[int, int]] = {}
    for answer in (answer for of_tile in session.answers().values() for answer in of_tile):
        frame = session.frame_of[answer.at[0].scan]
        if (
            frame in frames
            and answer.id is not None
            and answer.id not in session.classes.ignored_ids
        ):
            answers.setdefault(tiled.drive.refs[frame].id, {})[answer.at[0].indices[0]] = answer.id

    def label(refs: Sequence[ScanRef], failures: Failures) -> Iterator[LabelledScan]:
        for result in predictor.label(refs, failures):
            checked = np.full(len(result.classes), -1)
            checked[[*answers[result.ref.id]]] = [*answers[result.ref.id].values()]
            yield result._replace(checked=checked)

    if answers or folder.exists():
        pairs = zip(tiled.drive.refs, tiled.names, strict=True)
        refs = [replace(ref, prediction=f"{name}.label") for ref, name in pairs]
        points = counted(sum(map(len, answers.values())), "checked point")
        with_answers = replace(predictor, label=label, name=f"to validate on {points}")
        # The job removes its earlier clouds of the others, whose answers have been undone.
        others = {ref for ref in refs if ref.id not in answers}
        destination = Destination(folder, "pcd", overwrite=True)
        Job(destination, with_answers, refs, tiled.drive, others).run([], None)
