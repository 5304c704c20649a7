from argparse import Namespace

from rangeseg.modules.tools.accept import accept


def run(flags: Namespace) -> None:
    accept(flags.files)
