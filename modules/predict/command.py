"""The `predict` command, and the zip file that it packs for a benchmark's server."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from rangeseg.common import files, outputs
from rangeseg.common.device import LESS_IN_LABELLING, advising_on_memory
from rangeseg.common.errors import UserError, refuse
from rangeseg.common.text import counted, printable, say, warn
from rangeseg.config.data import Data
from rangeseg.dataset.formats.writing import check_format
from rangeseg.dataset.layouts import LAYOUTS, find_scans, layout_of, loose_scans
from rangeseg.dataset.layouts.base import MethodDescription
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.predict.gallery import Gallery
from rangeseg.modules.predict.job import PredictJob, Wanted
from rangeseg.modules.predict.load_labeller import LabellerOptions, open_model


def predict(
    model: Path,
    inputs: Sequence[Path],
    output: Path,
    *,
    root: Path | None,
    split: str | None,
    options: LabellerOptions,
    submission: Path | None,
    method: MethodDescription,
    wanted: Wanted,
    html: Path | None,
    topic: str | None,
    every: int,
    overwrite: bool,
) -> None:
    """Label `inputs`, or else a split of the model's data set, into the folder `output`."""
    if inputs and (split or root):
        raise UserError("give either files and folders, or --root and --split.")
    if submission and wanted.clouds:
        raise UserError("--zip packs label files. Leave out --format.")
    check_format(wanted.format)
    _check_outputs(output, submission, html, overwrite)
    saved = open_model(model)
    method = method._replace(external_data=saved.pretrained)
    config = saved.configured(options.overrides, root)
    if inputs:
        refs, layout = loose_scans(inputs, topic), LAYOUTS["folder"]
    else:
        split = split or "valid"
        config = config.with_data(topic=topic or config.data.topic)
        refs, layout = find_scans(config.data, split), layout_of(config.data, split)
    refs = refs[::every]
    if submission and (problem := incomplete(config.data, refs)):
        warn(problem)
    if submission and not (split and layout.submission_extras(split, method)):
        warn(f"these scans are no benchmark's split, so {submission} is only an archive of labels")
    Reader(config).preflight(refs)

    with advising_on_memory(LESS_IN_LABELLING):
        labeller = options.load(saved, config, warn)
        if html or wanted.confidence or wanted.clouds:
            labeller.require_confidence()
        with files.locked(output):
            gallery = Gallery(labeller) if html else None
            job = PredictJob(labeller, output, layout, wanted, gallery)
            done = job.run(refs, split, overwrite)
            if submission and not (job.failures or job.kept):
                write_submission(submission, output, refs, layout.submission_extras(split, method))
        readable = [ref for ref in refs if ref not in job.failures]
        if html and gallery and readable:
            outputs.deliver(html, gallery.page(readable))
    earlier = len(readable) - done - len(job.kept)
    if readable:
        on_earlier = f"; {earlier:,} were done already" if earlier else ""
        say(f"labelled {counted(done, 'scan')} into {output} ({labeller}){on_earlier}")
    for path in job.kept:
        warn(f"{path} has been changed since it was predicted, so it is kept as it is")
    refuse([job.failures[ref] for ref in refs if ref in job.failures], most=10)
    if submission and job.kept:
        raise UserError(f"{submission} is not written. Move the changed files away first.")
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


def incomplete(data: Data, refs: Sequence[ScanRef]) -> str | None:
    """Return a warning if `refs` are not the benchmark's whole test split, and else None."""
    wanted = layout_of(data, "test").test_scans
    if wanted and len(refs) != wanted and data.split.test:
        return (
            f"the submission has {len(refs):,} scans, and the {data.layout} test split {wanted:,}"
        )
    return None


def write_submission(
    path: Path, folder: Path, refs: Sequence[ScanRef], extras: Mapping[str, str]
) -> None:
    """Zip the predictions of `refs`, together with the text files `extras` by their paths."""
    names = [PurePosixPath(ref.prediction) for ref in refs]
    with (
        outputs.delivering(path) as temporary,
        zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        # SemanticKITTI's validator looks for the folders' own entries.
        for parent in sorted({parent for name in names for parent in name.parents[:-1]}):
            archive.writestr(printable(f"{parent}/"), b"")
        for name in names:
            archive.write(folder / name, printable(str(name)))
        for extra, text in extras.items():
            archive.writestr(extra, text)
