"""Write a model as one ONNX file."""

import re
from argparse import ArgumentTypeError, Namespace
from pathlib import Path

from rangeseg.commands import Parser
from rangeseg.common.errors import UserError


def declare(parser: Parser) -> None:
    parser.flag("model", type=Path, help="checkpoint or run folder")
    parser.output("FILE", "the ONNX file")
    parser.switch("--image", "write the network alone, from a range image to its logits")
    parser.switch("--static", "let no shape depend on the points' values, as TensorRT needs")
    parser.flag("--sample", type=Path, metavar="SCAN", help="check the file on this scan")
    parser.switch("--int8", "quantise the network, and score it before and after")
    parser.flag(
        "--calibrate",
        nargs="+",
        type=Path,
        default=[],
        metavar="SCANS",
        help="for --int8: files, folders or bags (default: the training scans)",
    )
    parser.flag(
        "--max-loss",
        type=_points,
        metavar="POINTS",
        help="for --int8: the mIoU that it may lose, in points (default: 1)",
    )
    parser.shared("--root", "--set", "--network", "--runtime", "--topic")


def _points(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text):
        raise ArgumentTypeError(f"expected a number such as 0.5, got '{text}'")
    return float(text)


def run(flags: Namespace) -> None:
    from rangeseg.modules.onnx.export import export
    from rangeseg.modules.onnx.int8 import Int8Options

    for name in ("calibrate", "max_loss", "runtime", "topic"):
        if getattr(flags, name) not in (None, []) and not flags.int8:
            raise UserError(f"--{name.replace('_', '-')} is for --int8. Add that, or leave it out.")
    max_loss = 1 if flags.max_loss is None else flags.max_loss
    int8 = Int8Options(flags.calibrate, flags.topic, max_loss, flags.runtime)
    export(
        flags.model,
        flags.output,
        points=not flags.image,
        static=flags.static,
        sample=flags.sample,
        int8=int8 if flags.int8 else None,
        root=flags.root,
        overrides=flags.set,
        network=flags.network,
        overwrite=flags.overwrite,
    )
