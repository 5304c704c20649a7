"""Labelling many scans into a folder. Reading, the network and writing overlap."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rangeseg.common import files
from rangeseg.common.errors import UserError, require
from rangeseg.common.memory import LESS_IN_LABELLING, advising_on_memory
from rangeseg.common.streams import in_threads, progress
from rangeseg.common.text import counted, say, warn
from rangeseg.dataset.identity import KnownScans, short_key
from rangeseg.dataset.layouts import LAYOUTS, find_scans, layout_of, loose_scans
from rangeseg.dataset.layouts.base import About, Layout
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import Scan, ScanRef
from rangeseg.modules.checkpoint.saved_model import open_model
from rangeseg.modules.inference.gallery import Gallery
from rangeseg.modules.inference.labelled_cloud import write_coloured, write_for_editing
from rangeseg.modules.inference.labeller import Labeller
from rangeseg.modules.inference.loading import Running
from rangeseg.modules.inference.prediction_folder import LABEL_FILES, Record
from rangeseg.modules.inference.submission import incomplete, write_submission


@dataclass(frozen=True)
class Wanted:
    """What is to be written of each scan."""

    format: str = LABEL_FILES  # or the suffix of a cloud, which then takes their place
    confidence: bool = False
    ply: bool = False

    @property
    def clouds(self) -> bool:
        return self.format != LABEL_FILES


class Answer(NamedTuple):
    """A scan that has been labelled, and is yet to be written."""

    ref: ScanRef
    scan: Scan
    classes: np.ndarray
    confidence: np.ndarray | None


def predict(
    model: Path,
    inputs: Sequence[Path],
    output: Path,
    *,
    root: Path | None,
    split: str | None,
    running: Running,
    submission: Path | None,
    about: About,
    wanted: Wanted,
    html: Path | None,
    topic: str | None,
    every: int,
    overwrite: bool,
) -> None:
    """The `predict` command: label `inputs`, or else a split of the model's data set."""
    if inputs and (split or root):
        raise UserError("give either files and folders, or --root and --split.")
    if submission and wanted.clouds:
        raise UserError("--zip packs label files. Leave out --format.")
    if wanted.format == "las":
        require("laspy", "formats")
    _check_outputs(output, submission, html, overwrite)
    saved = open_model(model, or_exported=True)
    config = saved.configured(running.overrides, root)
    if inputs:
        refs, layout = loose_scans(inputs, topic), LAYOUTS["folder"]
    else:
        split = split or "valid"
        config = config.with_data(topic=topic or config.data.topic)
        refs, layout = find_scans(config.data, split), layout_of(config.data, split)
    refs = refs[::every]
    if submission and (problem := incomplete(config.data, refs)):
        warn(problem)
    if submission and not (split and layout.submission_extras(split, about)):
        warn(f"these scans are no benchmark's split, so {submission} is only an archive of labels")
    Reader(config).preflight(refs, labelled=False)

    with advising_on_memory(LESS_IN_LABELLING):
        loaded = running.load(saved, config, warn)
        if html or wanted.confidence or wanted.clouds:
            loaded.need_confidence()
        with files.locked(output):
            gallery = Gallery(loaded) if html else None
            done = PredictJob(loaded, output, layout, wanted, gallery).run(refs, split, overwrite)
            if submission:
                write_submission(submission, output, refs, layout.submission_extras(split, about))
        if html and gallery:
            files.write(html, gallery.page(refs))
    earlier = f"; {len(refs) - done:,} were done already" if done < len(refs) else ""
    say(f"labelled {counted(done, 'scan')} into {output} ({loaded}){earlier}")
    for path in filter(None, (submission, html)):
        say(f"wrote {path}")


def _check_outputs(
    output: Path, submission: Path | None, html: Path | None, overwrite: bool
) -> None:
    if output.is_file():
        raise UserError(f"{output} is a file, and -o takes a folder.")
    files.check_folder(output)
    files.check_outputs(submission, html, overwrite=overwrite)
    folder = output.resolve()
    for flag, path in (("--zip", submission), ("--html", html)):
        if path and path.resolve() in (folder, *folder.parents):
            raise UserError(f"{flag} {path} is a folder of the predictions. Give a file's name.")


@dataclass
class PredictJob:
    """One job of labelling scans into a folder, which the caller has locked."""

    loaded: Labeller
    folder: Path
    layout: Layout
    wanted: Wanted = field(default_factory=Wanted)
    gallery: Gallery | None = None

    def outputs(self, ref: ScanRef) -> dict[str, Path]:
        """The files that this job writes for a scan, by kind."""
        wanted = {"labels": not self.wanted.clouds, "cloud": True, **vars(self.wanted)}
        return {kind: path for kind, path in self._possible_outputs(ref).items() if wanted[kind]}

    def _possible_outputs(self, ref: ScanRef) -> dict[str, Path]:
        labels = self.folder / ref.prediction
        paths = {
            "labels": labels,
            "confidence": labels.with_suffix(".confidence.npy"),
            "ply": labels.with_suffix(".labelled.ply"),
        }
        # A cloud that is not asked for may be a scan or somebody's corrections, and is left alone.
        if self.wanted.clouds:
            paths["cloud"] = labels.with_suffix(f".{self.wanted.format}")
        return paths

    def run(self, refs: Sequence[ScanRef], split: str | None, overwrite: bool) -> int:
        """Returns how many scans were labelled; the others were done already."""
        reader = Reader(self.loaded.config)
        self._refuse_to_replace_scans(refs)
        todo = self._claim(refs, split, overwrite)

        def answers() -> Iterator[Answer]:
            for ref, scan, _, result in self.loaded.label_all(todo, reader):
                if self.gallery:
                    self.gallery.note(ref, result)
                asked = self.wanted.confidence or self.wanted.clouds
                confidence = result.confidence().cpu().numpy() if asked else None
                yield Answer(ref, scan, result.classes.cpu().numpy(), confidence)

        return sum(1 for _ in progress(in_threads(self._write, answers()), len(todo), "labelling"))

    def _refuse_to_replace_scans(self, refs: Sequence[ScanRef]) -> None:
        if not self.wanted.clouds:
            return
        scans = {ref.origin() for ref in refs}
        for path in (self.outputs(ref)["cloud"] for ref in refs):
            if path.resolve() in scans:
                raise UserError(f"{path} is one of the scans to label. Choose another -o.")

    def _claim(self, refs: Sequence[ScanRef], split: str | None, overwrite: bool) -> list[ScanRef]:
        """Record this job in the folder, and give the scans that it has yet to label."""
        loaded, model = self.loaded, self.loaded.model
        # An organised cloud always has the same size, so only its time shows that it is another.
        sources = {r.prediction: f"{short_key(r)}:{int(r.modified())}" for r in refs}
        trained = KnownScans(model.trained_on)
        seen = [ref.prediction for ref in refs if ref in trained]
        settings = loaded.settings() | {"format": self.wanted.format}
        record = Record(model.digest, loaded.config.plain(), settings, split, sources, seen)

        before = Record.read(self.folder)
        if before and not any(before.path(self.folder, name).exists() for name in before.sources):
            before = None  # that job failed before its first scan
        ours = {}  # the sources of those files in the folder that this job may keep
        differences = before.differences(record) if before else []
        if before and not differences:
            ours = {} if overwrite else before.sources
            record.sources = before.sources | sources
            record.seen = sorted({*before.seen} - {*sources} | {*seen})
        elif before and not overwrite:
            raise UserError(
                f"{self.folder} holds predictions of another model or other settings (they differ "
                f"in {', '.join(differences)}). Choose another -o, or pass --overwrite."
            )
        # Of every kind: a confidence file that stayed would pass for the new labels' own.
        others = [
            path
            for ref in refs
            if ours.get(ref.prediction) != sources[ref.prediction]
            for path in self._possible_outputs(ref).values()
        ]
        files.check_outputs(*others, overwrite=overwrite)
        for path in others:
            path.unlink(missing_ok=True)  # or a later continuation would take it for finished
        record.write(self.folder)
        return [ref for ref in refs if not all(p.exists() for p in self.outputs(ref).values())]

    def _write(self, answer: Answer) -> None:
        ref, scan, labels, confidence = answer
        paths, classes = self.outputs(ref), self.loaded.classes
        if "confidence" in paths:
            buffer = io.BytesIO()
            np.save(buffer, np.asarray(confidence))
            files.write(paths["confidence"], buffer.getvalue())
        if "ply" in paths:
            write_coloured(paths["ply"], scan, classes.colours[labels], classes.ids[labels])
        if "labels" in paths:
            files.write(paths["labels"], self.layout.encode(labels, classes))
        elif not paths["cloud"].exists():  # one that this job has kept may have been corrected
            sensor = self.loaded.config.sensor
            ids = classes.ids[labels]
            write_for_editing(paths["cloud"], scan, ids, np.asarray(confidence), sensor)
