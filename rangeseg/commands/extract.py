from argparse import Namespace

from rangeseg.common.cpu import tune_allocator
from rangeseg.modules.tools.extract import extract


def run(flags: Namespace) -> None:
    tune_allocator(small_bytes=32 << 20)  # so that each cloud takes over the memory of the last
    extract(flags.bag, flags.output, flags.topic, flags.every, flags.format, flags.overwrite)
