"""Write the clouds of a ROS bag as PCD files, or as files for an editor."""

from argparse import Namespace
from pathlib import Path

from rangeseg.commands import Parser
from rangeseg.common.cpu import tune_allocator


def declare(parser: Parser) -> None:
    parser.flag("bag", type=Path, metavar="BAG", help="a .bag, .mcap or .db3 file, or its folder")
    parser.output("DIR", "where to write")
    parser.shared("--topic", "--every", "--format")


def run(flags: Namespace) -> None:
    from rangeseg.modules.labelling.extract import extract

    tune_allocator(small_bytes=32 << 20)  # so that each cloud takes over the memory of the last
    extract(flags.bag, flags.output, flags.topic, flags.every, flags.format)
