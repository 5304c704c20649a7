"""Label scans."""

from argparse import Namespace
from pathlib import Path

from rangeseg.commands import SPLITS, Parser


def declare(parser: Parser) -> None:
    parser.shared("model")
    more = "further models to average, and then files, folders or bags"
    parser.flag("inputs", nargs="*", type=Path, metavar="SCANS", help=more)
    parser.output("OUT", "folder for the labels, or NAME.mcap for a bag")
    parser.flag("--split", choices=SPLITS, help="label this split (default without files: valid)")
    parser.shared("--fuse", "--poses")
    parser.labels_format()
    parser.flag("--html", type=Path, metavar="FILE", help="show the drive and the least sure scans")
    parser.switch("--confidence", "also write each point's confidence")
    parser.switch("--probabilities", "also write each point's probability of every class")
    parser.switch("--instances", "also number the objects, as SemanticKITTI's instance ids do")
    parser.flag("--zip", type=Path, metavar="FILE", help="also write the benchmark's submission")
    parser.flag("--method-name", default="rangeseg", metavar="NAME", help="for the leaderboard")
    parser.flag("--pdf-url", default="", metavar="URL", help="the paper, for the leaderboard")
    parser.flag("--code-url", default="", metavar="URL", help="the code, for the leaderboard")
    parser.shared("--root", "--set", "--network", "--device", "--devices", "--runtime")
    parser.shared("--topic", "--every")


def run(flags: Namespace) -> int:
    from rangeseg.common.distributed.launch import on_ranks
    from rangeseg.dataset.layouts.base import MethodDescription
    from rangeseg.modules.predict.command import predict
    from rangeseg.modules.predict.destination import Destination
    from rangeseg.modules.predict.load_labeller import LabellerOptions

    destination = Destination(
        flags.output,
        flags.format,
        [name for name in ("confidence", "probabilities") if getattr(flags, name)],
        flags.html,
        flags.overwrite,
        flags.zip,
        MethodDescription(flags.method_name, flags.pdf_url, flags.code_url),
        flags.instances,
    )
    return on_ranks(
        lambda ranks: predict(
            [flags.model, *flags.inputs],
            destination,
            LabellerOptions(flags.set, flags.network, flags.device, flags.runtime, ranks),
            root=flags.root,
            split=flags.split,
            topic=flags.topic,
            every=flags.every,
            fuse=flags.fuse,
            poses=flags.poses,
        ),
        flags.arguments,
        flags.devices,
    )
