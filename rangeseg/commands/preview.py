"""Draw what the loader feeds the network."""

from argparse import Namespace

from rangeseg.commands import COUNT, Parser


def declare(parser: Parser) -> None:
    parser.config_files()
    parser.output("DIR", "default: a new folder preview*", required=False)
    parser.flag("--count", type=COUNT, default=8, help="number of pictures (default: 8)")
    parser.shared("--augment")


def run(flags: Namespace) -> None:
    from rangeseg.modules.configure import configure
    from rangeseg.modules.setup.preview import preview
    from rangeseg.modules.user_code import load_user_code

    config = configure(flags.arch, flags.data, flags.set, flags.root)
    preview(
        config,
        flags.output,
        flags.count,
        flags.overwrite,
        load_user_code({"--augment": flags.augment}),
    )
