"""Label a drive by clicks, on a page in your browser."""

from argparse import Namespace
from pathlib import Path

from rangeseg.commands import Parser
from rangeseg.common.cpu import share_one_heap
from rangeseg.common.errors import require


def declare(parser: Parser) -> None:
    parser.flag("drive", type=Path, metavar="DRIVE", help="a bag, or a folder of scans")
    keeps = "keeps your clicks, and gets the labels"
    parser.flag("-o", "--output", type=Path, required=True, metavar="DIR", help=keeps)
    parser.flag("--model", type=Path, help="gives the first labels (default: starter)")
    replay = "take the clicks from a CSV file with the columns scan, point and id, without a page"
    parser.flag("--replay", type=Path, metavar="FILE", help=replay)
    parser.shared("--classes", "--poses", "--port", "--no-browser")
    parser.shared("--set", "--network", "--device", "--runtime", "--topic")


def run(flags: Namespace) -> None:
    share_one_heap()  # or the memory would rise from tile to tile
    for package in ("aiohttp", "sklearn"):
        require(package, "label")
    from rangeseg.modules.labelling.clicks import label
    from rangeseg.modules.predict.load_labeller import LabellerOptions

    label(
        flags.drive,
        flags.output,
        model=flags.model,
        classes=flags.classes,
        poses=flags.poses,
        topic=flags.topic,
        options=LabellerOptions(flags.set, flags.network, flags.device, flags.runtime),
        replay=flags.replay,
        port=flags.port,
        browser=not flags.no_browser,
    )
