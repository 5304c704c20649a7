"""Write arch.yaml and data.yaml for a folder of scans or a bag, with or without labels."""

from argparse import Namespace
from pathlib import Path

from rangeseg.commands import Parser
from rangeseg.common.errors import UserError


def declare(parser: Parser) -> None:
    parser.flag(
        "root", type=Path, metavar="ROOT", help="the scans' folder, a bag, or a folder of `label`"
    )
    parser.output("DIR", "where to write")
    parser.flag("-c", "--arch", help="preset or file to start from, such as large (default: small)")
    parser.switch("--update", "add new scans and ids to DIR/data.yaml, and keep all else")
    assisted = "also train on what label, propagate or predict has written, and never score it"
    parser.flag(
        "--assisted",
        nargs="+",
        action="extend",
        default=[],
        type=Path,
        metavar="OUT",
        help=assisted,
    )
    parser.shared("--classes", "--ignore", "--poses", "--topic", "--set")


def run(flags: Namespace) -> None:
    from rangeseg.modules.setup.init import init
    from rangeseg.modules.setup.init.update import update

    root, output = flags.root, flags.output
    if not flags.update:
        init(
            root,
            output,
            flags.arch,
            flags.ignore,
            flags.set,
            flags.topic,
            flags.poses,
            flags.classes,
            flags.assisted,
            flags.overwrite,
        )
        return
    for name in ("arch", "set", "overwrite", "topic", "classes"):
        if getattr(flags, name):
            flag = "-c" if name == "arch" else f"--{name}"
            raise UserError(f"--update keeps what the files say. Leave out {flag}, and edit them.")
    update(root, output, flags.ignore, flags.poses, flags.assisted)
