"""The `predict` command, and the zip file that it packs for a benchmark's server."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

from rangeseg.common import files
from rangeseg.common.device import LESS_IN_LABELLING, advising_on_memory
from rangeseg.common.errors import UserError
from rangeseg.common.text import printable, report, say, warn
from rangeseg.config.data import Data
from rangeseg.dataset.layouts import LAYOUTS, find_scans, layout_of, loose_scans
from rangeseg.dataset.poses.locating import has_saved_poses, open_drive
from rangeseg.dataset.poses.odometry import has_kiss_icp
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.dataset.sensor.survey import check_scans
from rangeseg.modules.drive.fusion import fusing
from rangeseg.modules.inference.adaptation import adapted
from rangeseg.modules.predict.destination import Destination
from rangeseg.modules.predict.job import Job
from rangeseg.modules.predict.load_labeller import LabellerOptions, models_and_scans, open_model


def predict(
    places: Sequence[Path],
    destination: Destination,
    options: LabellerOptions,
    *,
    root: Path | None,
    split: str | None,
    topic: str | None,
    every: int,
    fuse: bool,
    poses: Path | None,
) -> None:
    """Label the scans that follow the models in `places`, or else a split of their data set."""
    (models, inputs), submission = models_and_scans(places), destination.submission
    if fuse and "probabilities" in destination.extras:
        raise UserError("--fuse counts votes, and gives no --probabilities. Leave one of them out.")
    if inputs and (split or root):
        raise UserError("give either files and folders, or --root and --split.")
    if poses and not (fuse or destination.html):
        raise UserError("--poses serves --fuse and --html. Add one of them, or leave it out.")
    options.ranks.on_main(lambda: destination.check(inputs))
    saved = list(map(open_model, models))
    config = saved[0].configured(options.overrides, root)
    if inputs:
        everything, layout = loose_scans(inputs, topic), LAYOUTS["folder"]
    else:
        split = split or "valid"
        config = config.with_data(topic=topic or config.data.topic)
        everything, layout = find_scans(config.data, split), layout_of(config.data, split)
    if not (refs := everything[::every]):
        raise UserError(f"split.{split} is empty. Name the scans to label.")
    if destination.instances and layout is LAYOUTS["nuscenes"] and not destination.has_clouds:
        raise UserError("nuScenes' label files have no room for --instances. Add --format pcd.")
    saved = options.ranks.on_main(
        lambda: [adapted(m, refs, options.overrides, report) for m in saved]
    )
    config = replace(saved[0].configured(options.overrides), data=config.data)
    reader = Reader(config)
    method = destination.method._replace(external_data=any(model.pretrained for model in saved))
    text_files = layout.submission_extras(split, method)
    if submission and (problem := incomplete(config.data, refs)):
        warn(problem)
    if submission and not (split and text_files):
        warn(f"these scans are no benchmark's split, so {submission} is only an archive of labels")
    options.ranks.on_main(lambda: check_scans(refs, reader))

    with advising_on_memory(LESS_IN_LABELLING):
        labeller = options.load_together(saved, config, warn)
        predictor = labeller.predictor(["confidence"] if fuse else destination.needs)
        drive = None
        if fuse or poses or _page_shows_drive(destination, everything, reader, every):
            drive = options.ranks.on_main(lambda: open_drive(everything, reader, poses, every))
            refs = drive.refs
            predictor = fusing(labeller, drive) if fuse else predictor
        job = Job(destination, predictor, refs, drive, ranks=options.ranks)
        job.run(inputs, topic, layout, split, partial(_pack, destination, refs, text_files))
        job.finish()
    if submission and job.kept:
        raise UserError(f"{submission} is not written. Move the changed files away first.")


def _page_shows_drive(
    destination: Destination, refs: Sequence[ScanRef], reader: Reader, every: int
) -> bool:
    """Tell whether --html can show the drive without --poses: by saved poses, or for a bag."""
    if not destination.html:
        return False
    may_estimate = destination.is_bag and has_kiss_icp()
    return may_estimate or has_saved_poses(refs, reader, every)


def incomplete(data: Data, refs: Sequence[ScanRef]) -> str | None:
    """Return a warning if `refs` are not the benchmark's whole test split, and else None."""
    wanted = layout_of(data, "test").test_scans
    if wanted and len(refs) != wanted and data.split.test:
        return (
            f"the submission has {len(refs):,} scans, and the {data.layout} test split {wanted:,}"
        )
    return None


def _pack(destination: Destination, refs: Sequence[ScanRef], text_files: Mapping[str, str]) -> None:
    """Write the submission, if one is asked for: the predictions, and `text_files` by path."""
    if not destination.submission:
        return
    names = [PurePosixPath(ref.prediction) for ref in refs]
    with (
        files.atomic(destination.submission) as temporary,
        zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        # SemanticKITTI's validator looks for the folders' own entries.
        for parent in sorted({parent for name in names for parent in name.parents[:-1]}):
            archive.writestr(printable(f"{parent}/"), b"")
        for name in names:
            archive.write(destination.output / name, printable(str(name)))
        for path, text in text_files.items():
            archive.writestr(path, text)
    say(f"wrote {destination.submission}")
