"""Score a model or a folder of predictions as the benchmark does."""

from argparse import Namespace
from pathlib import Path

from rangeseg.commands import SPLITS, Parser
from rangeseg.common.errors import UserError


def declare(parser: Parser) -> None:
    parser.flag("source", type=Path, metavar="MODEL_OR_PREDICTIONS", help="what to score")
    more = "further models to average, and then a folder of labelled scans"
    parser.flag("inputs", nargs="*", type=Path, metavar="SCANS", help=more)
    parser.flag("-d", "--data", help="data file or preset (default: the model's own)")
    parser.flag("--split", choices=SPLITS, help="default: valid, or the split that was predicted")
    parser.flag("--json", type=Path, metavar="FILE", help="write the scores")
    parser.flag("--html", type=Path, metavar="FILE", help="write a report with the worst scans")
    parser.shared("--fuse", "--poses", "--devices")
    parser.shared("--root", "--set", "--network", "--device", "--runtime", "--overwrite")


def run(flags: Namespace) -> int:
    from rangeseg.common.distributed.launch import on_ranks
    from rangeseg.common.distributed.ranks import Ranks
    from rangeseg.modules.evaluation.evaluate import Query, print_scores
    from rangeseg.modules.predict.load_labeller import LabellerOptions, models_and_scans

    sources, folders = models_and_scans([flags.source, *flags.inputs])
    if len(folders) > 1:
        raise UserError(f"{folders[0]} is no model, and only one folder of scans may follow them.")
    scans = folders[0] if folders else None

    def evaluate(ranks: Ranks) -> None:
        options = LabellerOptions(flags.set, flags.network, flags.device, flags.runtime, ranks)
        query = Query(
            sources, scans, flags.data, flags.root, flags.split, options, flags.fuse, flags.poses
        )
        print_scores(query, flags.json, flags.html, flags.overwrite)

    return on_ranks(evaluate, flags.arguments, flags.devices)
