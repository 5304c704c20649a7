"""Score a model or a folder of predictions as the benchmark does."""

from argparse import Namespace
from pathlib import Path

from rangeseg.commands import SPLITS, Parser


def declare(parser: Parser) -> None:
    parser.flag("source", type=Path, metavar="MODEL_OR_PREDICTIONS", help="what to score")
    parser.flag("scans", nargs="?", type=Path, metavar="SCANS", help="a folder of labelled scans")
    parser.flag("-d", "--data", help="data file or preset (default: the model's own)")
    parser.flag("--split", choices=SPLITS, help="default: valid, or the split that was predicted")
    parser.flag("--json", type=Path, metavar="FILE", help="write the scores")
    parser.flag("--html", type=Path, metavar="FILE", help="write a report with the worst scans")
    parser.shared("--fuse", "--poses")
    parser.shared("--root", "--set", "--network", "--device", "--runtime", "--overwrite")


def run(flags: Namespace) -> None:
    from rangeseg.modules.predict.load_labeller import LabellerOptions
    from rangeseg.modules.tools.evaluate import Query, print_scores

    options = LabellerOptions(flags.set, flags.network, flags.device, flags.runtime)
    query = Query(
        flags.source,
        flags.scans,
        flags.data,
        flags.root,
        flags.split,
        options,
        flags.fuse,
        flags.poses,
    )
    print_scores(query, flags.json, flags.html, flags.overwrite)
