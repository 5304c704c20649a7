"""Label scans."""

from argparse import Namespace
from pathlib import Path

from rangeseg.commands import CLOUD_FORMATS, SPLITS, Parser


def declare(parser: Parser) -> None:
    parser.shared("model")
    parser.flag("inputs", nargs="*", type=Path, metavar="SCANS", help="files, folders or bags")
    parser.output("OUT", "folder for the labels")
    parser.flag("--split", choices=SPLITS, help="label this split (default without files: valid)")
    parser.flag(
        "--format",
        type=str.lower,
        choices=("label", *CLOUD_FORMATS),
        default="label",
        help="label files (the default), or clouds for an editor with every field and the labels",
    )
    parser.flag("--html", type=Path, metavar="FILE", help="show the scans, least confident first")
    parser.switch("--confidence", "also write each point's confidence")
    parser.switch("--ply", "also write the clouds of --format ply")
    parser.flag("--zip", type=Path, metavar="FILE", help="also write the benchmark's submission")
    parser.flag("--method-name", default="rangeseg", metavar="NAME", help="for the leaderboard")
    parser.flag("--pdf-url", default="", metavar="URL", help="the paper, for the leaderboard")
    parser.flag("--code-url", default="", metavar="URL", help="the code, for the leaderboard")
    parser.shared("--root", "--set", "--network", "--device", "--runtime", "--topic", "--every")


def run(flags: Namespace) -> None:
    from rangeseg.dataset.layouts.base import MethodDescription
    from rangeseg.modules.predict.command import predict
    from rangeseg.modules.predict.job import Wanted
    from rangeseg.modules.predict.load_labeller import LabellerOptions

    predict(
        flags.model,
        flags.inputs,
        flags.output,
        root=flags.root,
        split=flags.split,
        options=LabellerOptions(flags.set, flags.network, flags.device, flags.runtime),
        submission=flags.zip,
        method=MethodDescription(flags.method_name, flags.pdf_url, flags.code_url),
        wanted=Wanted(flags.format, flags.confidence, flags.ply),
        html=flags.html,
        topic=flags.topic,
        every=flags.every,
        overwrite=flags.overwrite,
    )
