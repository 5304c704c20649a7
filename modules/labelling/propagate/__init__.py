"""`propagate`: labels for a whole drive, from a few of its frames."""

from collections.abc import Sequence
from pathlib import Path

from rangeseg.common import outputs
from rangeseg.common.device import LESS_IN_LABELLING, advising_on_memory
from rangeseg.common.errors import UserError
from rangeseg.common.text import counted, listed, report, say, warn
from rangeseg.config.load import load_config
from rangeseg.dataset.identity import copies_among
from rangeseg.dataset.layouts import loose_scans
from rangeseg.dataset.poses.locating import open_drive
from rangeseg.dataset.poses.places import near_validation, remembered_sources
from rangeseg.dataset.poses.sources import recordings_of
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.sensor.survey import check_scans
from rangeseg.modules.drive.propagation import Propagation
from rangeseg.modules.drive.quality import worth_labelling
from rangeseg.modules.inference.adaptation import adapted
from rangeseg.modules.inference.labeller import Labeller
from rangeseg.modules.inference.predictor import Predictor
from rangeseg.modules.labelling.propagate.labelled import Sources, labels_in, surveyed, with_classes
from rangeseg.modules.predict.destination import Destination
from rangeseg.modules.predict.job import Job
from rangeseg.modules.predict.load_labeller import LabellerOptions, open_model
from rangeseg.modules.setup.init.discover import are_kittis

PROPOSED_FRAMES = 5


def propagate(
    place: Path,
    labelled: Path,
    destination: Destination,
    *,
    model: Path | None,
    poses: Path | None,
    data: str | None,
    ignore: Sequence[int],
    topic: str | None,
    options: LabellerOptions,
) -> None:
    """Label the drive at `place` from the frames in the folder `labelled`, and from a `model`."""
    destination.check([place])
    if model and data:
        raise UserError("-d names the classes where there is no model. Leave it out.")
    saved = open_model(model) if model else None
    refs = [ref for scans in recordings_of(loose_scans([place], topic)) for ref in scans]
    has_other_ids = bool(saved and saved.is_for_any_sensor)
    saved = saved and adapted(saved, refs, options.overrides, report)
    base_config = saved.configured(options.overrides) if saved else surveyed(refs, options)
    check_scans(refs, Reader(base_config))
    truth = labels_in(labelled, base_config, options)
    if has_other_ids and not are_kittis(truth.ids() - set(ignore)):
        raise UserError(
            f"{model} gives SemanticKITTI's ids, and {labelled} has others. Train a model on "
            "those frames first, or leave --model out."
        )
    config = with_classes(base_config, truth, ignore, data, of_model=bool(saved))
    sources = Sources.find(truth, refs, config, labelled, place)
    reader, data_file = sources.reader, (load_config(None, data) if data else base_config).data
    blank_ids = {*ignore, *reader.classes.ignored_ids & {0}}

    with advising_on_memory(LESS_IN_LABELLING):
        labeller = options.load(saved, base_config, warn) if saved else None
        if labeller:
            labeller.prepare(["confidence"])
        drive = open_drive(refs, reader, poses, known=remembered_sources(data_file))
        true_refs = [drive.refs[number] for number in sorted(sources.scans)]
        learnt = copies_among(true_refs, saved.trained_on, reader) if saved else []
        propagation = Propagation(
            drive,
            reader.classes,
            sources.scans,
            sources.ids_of,
            blank_ids,
            labeller,
            [drive.index_of[ref] for ref in learnt],
        )
        if len(propagation.whole) == len(refs):
            raise UserError(f"every frame of {place} has labels, so there is none to propagate to.")
        predictor = _predictor(propagation, sources, labeller, labelled)
        job = Job(
            destination, predictor, drive.refs, drive, {drive.refs[i] for i in propagation.whole}
        )
        job.run([place], topic)
        job.look_at_the_rest()

        # A frame near a validation scan could not be trained on, however much it would help here.
        is_near = near_validation(drive.locator, drive.recordings, data_file, quickly=True)
        doubt = propagation.quality.doubt * ~is_near
        proposed = worth_labelling(drive.places, drive.segment, doubt, PROPOSED_FRAMES)
        notes = propagation.quality.lines()
        if proposed:
            notes.append(f"label next: {listed([drive.refs[number].id for number in proposed])}")
        say("\n".join(notes))
        job.finish(notes, proposed)


def _predictor(
    propagation: Propagation, sources: Sources, labeller: Labeller | None, folder: Path
) -> Predictor:
    """Wrap the propagation as a `Predictor`, whose settings change with the labelled frames."""
    drive, frames = propagation.drive, counted(len(sources.scans), "labelled frame")
    alone = labeller.predictor(["confidence"]) if labeller else None
    settings = (alone.settings if alone else {"width": None, "precision": None}) | {
        "post_processing": "propagated",
        "drive": outputs.digest(f"{drive.digest}{sources.digest()}".encode())[:16],
        "labelled": [drive.refs[number].prediction for number in sorted(sources.scans)],
    }
    return Predictor(
        name=f"from {frames}" + (f", and the model with {alone.name}" if alone else ""),
        source=f"the {frames} of {folder}" + (f", and by {alone.source}" if alone else ""),
        config=sources.config,
        label=propagation.label,
        settings=settings,
        weights=alone.weights if alone else "",
        trained_on=alone.trained_on if alone else (),
        true_keys=sources.true_keys(),
    )
