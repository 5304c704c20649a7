from argparse import Namespace

from rangeseg.modules.predict.load_labeller import LabellerOptions
from rangeseg.modules.tools.suggest import suggest


def run(flags: Namespace) -> None:
    suggest(
        flags.inputs,
        flags.output,
        flags.count,
        model=flags.model,
        file_format=flags.format,
        topic=flags.topic,
        every=flags.every,
        running=LabellerOptions(flags.set, flags.network, flags.device, flags.runtime),
        overwrite=flags.overwrite,
    )
