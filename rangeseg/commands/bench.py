"""Time a model's labelling stage by stage, or with -c and -d, training and its memory."""

from argparse import Namespace
from pathlib import Path

from rangeseg.commands import COUNT, SHARED_FLAGS, Parser
from rangeseg.common.errors import UserError


def declare(parser: Parser) -> None:
    parser.flag("model", nargs="?", **SHARED_FLAGS["model"])
    parser.flag("inputs", nargs="*", type=Path, metavar="SCANS", help="default: the model's own")
    parser.config_files(required=False)
    parser.shared("--network", "--loss", "--device", "--runtime", "--topic")
    parser.flag("--steps", type=COUNT, help="timed steps (default: 5) or scans (default: 100)")


def run(flags: Namespace) -> None:
    from rangeseg.modules.predict.load_labeller import LabellerOptions
    from rangeseg.modules.tools.bench import bench_labelling, bench_training
    from rangeseg.modules.training.request import Request

    if flags.model:
        if flags.arch or flags.data or flags.loss:
            raise UserError("a model carries its configuration. Leave out -c, -d and --loss.")
        options = LabellerOptions(flags.set, flags.network, flags.device, flags.runtime)
        count = flags.steps or 100
        bench_labelling(flags.model, flags.inputs, flags.root, flags.topic, options, count)
        return
    if not (flags.arch and flags.data) or flags.runtime or flags.topic:
        raise UserError("give -c and -d to time training, or a model to time its labelling.")
    own = {"network": flags.network, "loss": flags.loss, "device": flags.device}
    request = Request(flags.arch, flags.data, flags.root, overrides=flags.set, **own)
    bench_training(request, flags.steps or 5)
