from argparse import Namespace

from rangeseg.dataset.layouts.base import About
from rangeseg.modules.inference.loading import Running
from rangeseg.modules.inference.predict import predict
from rangeseg.modules.inference.predict_job import Wanted


def run(flags: Namespace) -> None:
    predict(
        flags.model,
        flags.inputs,
        flags.output,
        root=flags.root,
        split=flags.split,
        running=Running(flags.set, flags.network, flags.device, flags.runtime),
        submission=flags.zip,
        about=About(flags.method_name, flags.pdf_url, flags.code_url),
        wanted=Wanted(flags.format, flags.confidence, flags.ply),
        html=flags.html,
        topic=flags.topic,
        every=flags.every,
        overwrite=flags.overwrite,
    )
