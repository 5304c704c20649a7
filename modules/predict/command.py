"""The `predict` command."""

from collections.abc import Sequence
from pathlib import Path

from rangeseg.common import files, outputs
from rangeseg.common.errors import UserError, refuse
from rangeseg.common.memory import LESS_IN_LABELLING, advising_on_memory
from rangeseg.common.text import counted, say, warn
from rangeseg.dataset.formats.writing import check_format
from rangeseg.dataset.layouts import LAYOUTS, find_scans, layout_of, loose_scans
from rangeseg.dataset.layouts.base import MethodDescription
from rangeseg.dataset.reader import Reader
from rangeseg.modules.predict.gallery import Gallery
from rangeseg.modules.predict.job import PredictJob, Wanted
from rangeseg.modules.predict.load_labeller import LabellerOptions, open_model
from rangeseg.modules.predict.submission import incomplete, write_submission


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
    """The `predict` command: label `inputs`, or else a split of the model's data set."""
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
        loaded = options.load(saved, config, warn)
        if html or wanted.confidence or wanted.clouds:
            loaded.need_confidence()
        with files.locked(output):
            gallery = Gallery(loaded) if html else None
            job = PredictJob(loaded, output, layout, wanted, gallery)
            done = job.run(refs, split, overwrite)
            if submission and not (job.failures or job.kept):
                write_submission(submission, output, refs, layout.submission_extras(split, method))
        readable = [ref for ref in refs if ref not in job.failures]
        if html and gallery and readable:
            outputs.deliver(html, gallery.page(readable))
    earlier = len(readable) - done - len(job.kept)
    if readable:
        on_earlier = f"; {earlier:,} were done already" if earlier else ""
        say(f"labelled {counted(done, 'scan')} into {output} ({loaded}){on_earlier}")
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
