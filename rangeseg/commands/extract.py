from argparse import Namespace

from rangeseg.modules.tools.extract import extract


def run(flags: Namespace) -> None:
    extract(flags.bag, flags.output, flags.topic, flags.every, flags.overwrite)
