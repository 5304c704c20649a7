from argparse import Namespace

from rangeseg.modules.tools.suggest import suggest


def run(flags: Namespace) -> None:
    suggest(
        flags.inputs,
        flags.output,
        flags.count,
        model=flags.model,
        topic=flags.topic,
        every=flags.every,
        overrides=flags.set,
        network=flags.network,
        device=flags.device,
        overwrite=flags.overwrite,
    )
