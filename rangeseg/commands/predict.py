from argparse import Namespace

from rangeseg.dataset.layouts.base import MethodDescription
from rangeseg.modules.predict.command import predict
from rangeseg.modules.predict.job import Wanted
from rangeseg.modules.predict.load_labeller import LabellerOptions


def run(flags: Namespace) -> None:
    predict(
        flags.model,
        flags.inputs,
        flags.output,
        root=flags.root,
        split=flags.split,
        running=LabellerOptions(flags.set, flags.network, flags.device, flags.runtime),
        submission=flags.zip,
        about=MethodDescription(flags.method_name, flags.pdf_url, flags.code_url),
        wanted=Wanted(flags.format, flags.confidence, flags.ply),
        html=flags.html,
        topic=flags.topic,
        every=flags.every,
        overwrite=flags.overwrite,
    )
