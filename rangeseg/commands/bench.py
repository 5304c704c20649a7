"""Time a model's labelling stage by stage, or with -c and -d, training and its memory."""

import json
from argparse import Namespace
from pathlib import Path

from rangeseg.commands import COUNT, SHARED_FLAGS, Parser
from rangeseg.common.errors import UserError


def declare(parser: Parser) -> None:
    parser.flag("model", nargs="?", **SHARED_FLAGS["model"])
    parser.flag("inputs", nargs="*", type=Path, metavar="SCANS", help="default: the model's own")
    parser.config_files(required=False)
    parser.shared("--network", "--loss", "--augment", "--device", "--runtime", "--topic")
    parser.flag("--steps", type=COUNT, help="timed steps (default: 5) or scans (default: 100)")
    parser.flag("--json", type=Path, metavar="FILE", help="write the figures")
    parser.shared("--overwrite")


def run(flags: Namespace) -> None:
    from rangeseg.common import outputs
    from rangeseg.modules.evaluation.bench import bench_labelling, bench_training
    from rangeseg.modules.predict.load_labeller import LabellerOptions
    from rangeseg.modules.training.request import Request

    outputs.reserve(flags.json, overwrite=flags.overwrite)
    if flags.model:
        if flags.arch or flags.data or flags.loss or flags.augment:
            raise UserError(
                "a model carries its configuration. Leave out -c, -d, --loss and --augment."
            )
        options = LabellerOptions(flags.set, flags.network, flags.device, flags.runtime)
        count = flags.steps or 100
        figures = bench_labelling(
            flags.model, flags.inputs, flags.root, flags.topic, options, count
        )
    elif flags.arch and flags.data and not (flags.runtime or flags.topic):
        named = {name: getattr(flags, name) for name in ("network", "loss", "augment", "device")}
        request = Request(flags.arch, flags.data, flags.root, overrides=flags.set, **named)
        figures = bench_training(request, flags.steps or 5)
    else:
        raise UserError("give -c and -d to time training, or a model to time its labelling.")
    if flags.json:
        outputs.deliver(flags.json, json.dumps(figures, indent=1) + "\n")
