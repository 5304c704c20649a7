"""`label`: a whole drive from a few clicks, on a page in the browser or from a file."""

import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from rangeseg.common import files
from rangeseg.common.errors import UserError
from rangeseg.common.text import report, say, warn
from rangeseg.config.load import Config
from rangeseg.config.schema import Tree
from rangeseg.dataset.layouts import loose_scans
from rangeseg.dataset.provenance import RECORD
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.record import CHECKED_SCANS, CLICKED_LABELS, CLICKS
from rangeseg.modules.checkpoint.saved_model import STARTER
from rangeseg.modules.inference.adaptation import adapted
from rangeseg.modules.labelling.clicks.editing import Editing
from rangeseg.modules.labelling.clicks.journal import Journal
from rangeseg.modules.labelling.clicks.output import write_labels
from rangeseg.modules.labelling.clicks.replay import new_clicks, read_rows
from rangeseg.modules.labelling.clicks.session import Session
from rangeseg.modules.labelling.page.server import Server, listening
from rangeseg.modules.labelling.page.tiles import TiledDrive
from rangeseg.modules.predict.load_labeller import LabellerOptions, open_model
from rangeseg.modules.setup.init.discover import read_classes


def label(
    place: Path,
    folder: Path,
    *,
    model: Path | None,
    classes: Sequence[str],
    poses: Path | None,
    topic: str | None,
    options: LabellerOptions,
    replay: Path | None,
    port: int,
    browser: bool,
) -> None:
    """Take clicks on the drive at `place`, keep them in `folder`, and write its labels there."""
    rows = read_rows(replay) if replay else []
    _check_folder(folder, place)
    with ExitStack() as held:
        held.enter_context(files.locked(folder / CLICKS, is_file=True))
        listener = None if replay else held.enter_context(listening(port))
        session = open_session(place, folder, model, classes, poses, topic, options)
        clicks = new_clicks(rows, replay, session) if replay else []
        session.begin()
        session.add(clicks)
        if listener:
            session.open(session.latest_tile)
            scene = Editing(place.resolve().name, session)
            Server(scene, listener).run(browser=browser)
        write_labels(session, place, topic)
    say(f"Next:\n  rangeseg {shlex.join(['init', str(folder), '-o', 'mine'])}")


def open_session(
    place: Path,
    folder: Path,
    model: Path | None,
    classes: Sequence[str],
    poses: Path | None,
    topic: str | None,
    options: LabellerOptions,
) -> Session:
    """Open the drive, the model and the journal in `folder`. Nothing is written yet."""
    journal, table = Journal(folder / CLICKS), read_classes(classes) if classes else None
    refs = loose_scans([place], topic)
    saved = adapted(open_model(model or STARTER), refs, options.overrides, report)
    config = saved.configured(options.overrides)
    labeller = options.load(saved, config, warn)
    tiled = TiledDrive.open(refs, Reader(config), poses)
    return Session(tiled, labeller, _with_classes(config, table or journal.classes), journal)


def _with_classes(config: Config, table: list[Tree]) -> Config:
    """Return the model's configuration with the user's classes, if there is a `table` of them."""
    config = config.with_data(content={}, scored_classes=[], label_field=None)
    return config.changed({"classes": table}) if table else config


def _check_folder(folder: Path, drive: Path) -> None:
    """Refuse, before the first click, a folder in which other files are in the labels' way."""
    files.check_folder(folder)
    if folder.resolve().is_relative_to(drive.resolve()):
        raise UserError(f"{folder} would be a part of the drive {drive}. Choose another -o.")
    in_the_way = [folder / name for name in (CLICKED_LABELS, CHECKED_SCANS, RECORD)]
    if not (folder / CLICKS).exists() and (path := next(filter(Path.exists, in_the_way), None)):
        raise UserError(f"{path} exists already, and is not of `label`. Choose another -o.")
