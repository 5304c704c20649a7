"""Pick the frames that are most worth labelling, and copy them."""

from argparse import Namespace
from pathlib import Path

from rangeseg.commands import COUNT, Parser


def declare(parser: Parser) -> None:
    parser.flag("inputs", nargs="+", type=Path, metavar="SCANS", help="files, folders or bags")
    parser.flag("--count", type=COUNT, required=True, metavar="N", help="how many to pick")
    parser.output("DIR", "where to copy")
    parser.flag("--model", type=Path, help="prefer what this model is unsure of, and has not seen")
    parser.shared("--poses")
    parser.shared("--set", "--network", "--device", "--runtime", "--topic", "--every", "--format")


def run(flags: Namespace) -> None:
    from rangeseg.modules.labelling.suggest import suggest
    from rangeseg.modules.predict.load_labeller import LabellerOptions

    suggest(
        flags.inputs,
        flags.output,
        flags.count,
        model=flags.model,
        file_format=flags.format,
        topic=flags.topic,
        every=flags.every,
        poses=flags.poses,
        options=LabellerOptions(flags.set, flags.network, flags.device, flags.runtime),
        overwrite=flags.overwrite,
    )
