"""Label a whole drive from a few of its frames."""

from argparse import Namespace
from pathlib import Path

from rangeseg.commands import Parser


def declare(parser: Parser) -> None:
    parser.flag("drive", type=Path, metavar="DRIVE", help="a folder of consecutive scans, or a bag")
    parser.flag(
        "--labelled", type=Path, required=True, metavar="DIR", help="some of its frames, labelled"
    )
    parser.flag("--model", type=Path, help="labels what the labelled frames do not reach")
    parser.output("OUT", "folder for the labels, or NAME.mcap for a bag")
    parser.labels_format()
    parser.flag("--html", type=Path, metavar="FILE", help="show the drive and the least sure scans")
    parser.flag("-d", "--data", help="without a model: a data file or preset that has the classes")
    parser.shared("--poses", "--ignore", "--set", "--network", "--device", "--runtime", "--topic")


def run(flags: Namespace) -> None:
    from rangeseg.modules.labelling.propagate import propagate
    from rangeseg.modules.predict.destination import Destination
    from rangeseg.modules.predict.load_labeller import LabellerOptions

    # A cloud has the confidence among its fields.
    extras = ["confidence"] if flags.format == "label" else []
    propagate(
        flags.drive,
        flags.labelled,
        Destination(flags.output, flags.format, extras, flags.html, flags.overwrite),
        model=flags.model,
        poses=flags.poses,
        data=flags.data,
        ignore=flags.ignore,
        topic=flags.topic,
        options=LabellerOptions(flags.set, flags.network, flags.device, flags.runtime),
    )
