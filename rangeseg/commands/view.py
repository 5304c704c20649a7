"""Look at a drive's predictions, obstacles and errors, on a page in your browser."""

from argparse import Namespace
from pathlib import Path

from rangeseg.commands import Parser
from rangeseg.common.errors import require


def declare(parser: Parser) -> None:
    drive = "a bag, a folder of scans, or what predict, propagate or label has written"
    parser.flag("drive", type=Path, metavar="DRIVE", help=drive)
    parser.flag("--model", type=Path, help="labels the scans (default: starter)")
    truth = "scans with their true labels (default: DRIVE, if it has a folder labels)"
    parser.flag("--truth", type=Path, metavar="DIR", help=truth)
    parser.shared("--classes", "--poses", "--port", "--no-browser")
    parser.shared("--set", "--network", "--device", "--runtime", "--topic")


def run(flags: Namespace) -> None:
    require("aiohttp", "label")
    from rangeseg.modules.labelling.page.view import view
    from rangeseg.modules.predict.load_labeller import LabellerOptions

    view(
        flags.drive,
        model=flags.model,
        truth=flags.truth,
        classes=flags.classes,
        poses=flags.poses,
        topic=flags.topic,
        options=LabellerOptions(flags.set, flags.network, flags.device, flags.runtime),
        port=flags.port,
        browser=not flags.no_browser,
    )
