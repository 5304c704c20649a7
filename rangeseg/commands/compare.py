"""Print the mean and spread of scores over their seeds, and what else tells them apart."""

from argparse import Namespace
from pathlib import Path

from rangeseg.commands import Parser


def declare(parser: Parser) -> None:
    what = "run folders, their folder, or files of evaluate --json"
    parser.flag("runs", nargs="+", type=Path, metavar="RUN", help=what)
    parser.flag("--json", type=Path, metavar="FILE", help="write all figures")
    parser.flag("--csv", type=Path, metavar="FILE", help="write a line for each group of runs")
    parser.flag("--latex", type=Path, metavar="FILE", help="write a table of the IoUs for a paper")
    parser.flag("--plot", type=Path, metavar="FILE", help="draw the mIoU and the classes' IoUs")
    parser.shared("--overwrite")


def run(flags: Namespace) -> None:
    from rangeseg.modules.evaluation.compare import compare

    compare(flags.runs, flags.json, flags.csv, flags.latex, flags.plot, flags.overwrite)
