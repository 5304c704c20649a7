from argparse import Namespace

from rangeseg.common.errors import UserError
from rangeseg.modules.onnx.export import export
from rangeseg.modules.onnx.int8 import Int8


def run(flags: Namespace) -> None:
    given = {
        "--calibrate": flags.calibrate,
        "--max-loss": flags.max_loss is not None,
        "--runtime": flags.runtime,
        "--topic": flags.topic,
    }
    for flag in filter(given.get, given):
        if not flags.int8:
            raise UserError(f"{flag} is for --int8. Add that, or leave it out.")
    if flags.image and (flags.points or flags.confidence):
        raise UserError("--points and --confidence are for the point form. Leave out --image.")
    max_loss = 1 if flags.max_loss is None else flags.max_loss
    export(
        flags.model,
        flags.output,
        points=not flags.image,
        sample=flags.sample,
        int8=Int8(flags.calibrate, flags.topic, max_loss, flags.runtime) if flags.int8 else None,
        root=flags.root,
        overrides=flags.set,
        network=flags.network,
        overwrite=flags.overwrite,
    )
