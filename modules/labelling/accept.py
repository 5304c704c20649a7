"""`accept`: marking predictions that somebody has checked and found right."""

from collections.abc import Sequence
from pathlib import Path

from rangeseg.common import files
from rangeseg.common.errors import UserError
from rangeseg.common.outputs import digest
from rangeseg.common.text import counted, say
from rangeseg.dataset.formats import ACCEPTED, is_accepted
from rangeseg.dataset.layouts.bag import is_bag


def accept(paths: Sequence[Path]) -> None:
    """Mark label files as checked, by adding each one's digest to a list in its folder."""
    for path in paths:
        if path.exists() and is_bag(path):
            raise UserError(f"{path} is a bag. Extract it, and accept the frames that you check.")
        if not path.is_file():
            raise UserError(f"{path} is no file. Name each label file that you have checked.")
        files.check_folder(path.parent)
    for path in paths:
        if not is_accepted(path):
            with path.with_name(ACCEPTED).open("a", encoding="utf-8", errors="replace") as listing:
                listing.write(f"{digest(path)}  {path.name}\n")
    say(f"accepted {counted(len(paths), 'file')} as true labels; see {ACCEPTED} beside each")
