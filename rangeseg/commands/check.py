"""Read all the data and list every problem."""

from argparse import Namespace
from pathlib import Path

from rangeseg.commands import Parser


def declare(parser: Parser) -> None:
    parser.config_files()
    parser.flag("--json", type=Path, metavar="FILE", help="write the figures and the messages")
    parser.shared("--overwrite")


def run(flags: Namespace) -> None:
    from rangeseg.modules.configure import configure
    from rangeseg.modules.setup.check import check

    config = configure(flags.arch, flags.data, flags.set, flags.root)
    check(config, flags.json, flags.overwrite)
