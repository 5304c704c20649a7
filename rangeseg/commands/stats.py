"""Measure means, stds and class shares."""

from argparse import Namespace

from rangeseg.commands import Parser


def declare(parser: Parser) -> None:
    parser.config_files()
    parser.output("FILE", "the plot (default: a new stats*.png)", required=False)


def run(flags: Namespace) -> None:
    from rangeseg.modules.configure import configure
    from rangeseg.modules.setup.stats import stats

    config = configure(flags.arch, flags.data, flags.set, flags.root)
    stats(config, flags.output, flags.overwrite)
