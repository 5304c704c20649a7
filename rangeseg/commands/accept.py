"""Let predictions that you have checked and found right serve as true labels."""

from argparse import Namespace
from pathlib import Path

from rangeseg.commands import Parser


def declare(parser: Parser) -> None:
    parser.flag("files", nargs="+", type=Path, metavar="FILE", help="label files or clouds")


def run(flags: Namespace) -> None:
    from rangeseg.modules.labelling.accept import accept

    accept(flags.files)
