from argparse import Namespace

from rangeseg.common.errors import UserError
from rangeseg.modules.tools.init import init
from rangeseg.modules.tools.init.update import update


def run(flags: Namespace) -> None:
    if not flags.update:
        init(
            flags.root,
            flags.output,
            flags.arch,
            flags.ignore,
            flags.set,
            topic=flags.topic,
            overwrite=flags.overwrite,
        )
        return
    others = {"-c": flags.arch, "--set": flags.set, "--overwrite": flags.overwrite}
    for flag, given in {**others, "--topic": flags.topic}.items():
        if given:
            raise UserError(f"--update keeps what the files say. Leave out {flag}, and edit them.")
    update(flags.root, flags.output, flags.ignore, one_table=flags.class_table)
