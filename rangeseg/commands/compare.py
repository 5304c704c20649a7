"""Print the mean and spread of runs over their seeds, and what else tells them apart."""

from argparse import Namespace
from pathlib import Path

from rangeseg.commands import Parser


def declare(parser: Parser) -> None:
    parser.flag("runs", nargs="+", type=Path, metavar="RUN", help="run folders, or their folder")
    parser.flag("--json", type=Path, metavar="FILE", help="write all figures")
    parser.flag("--csv", type=Path, metavar="FILE", help="write a line for each group of runs")
    parser.flag("--plot", type=Path, metavar="FILE", help="draw the mIoU and the classes' IoUs")
    parser.shared("--overwrite")


def run(flags: Namespace) -> None:
    from rangeseg.modules.tools.compare import compare

    compare(flags.runs, flags.json, flags.csv, flags.plot, flags.overwrite)
