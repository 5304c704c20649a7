"""The command line: flags, and turning failures into one message."""

import argparse
import os
import re
import sys
import time
import traceback
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from rangeseg import __version__
from rangeseg.common.cpu import allow_spin_control, tune_allocator
from rangeseg.common.errors import UserError, describe, suggest
from rangeseg.common.text import report
from rangeseg.config.presets import preset_names

SPLITS = ("train", "valid", "test")
CLOUDS = ("pcd", "ply", "las")


class Parser(argparse.ArgumentParser):
    """The flags of one command. A mistake in them is a `UserError` like any other."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.known_flags = ["--help"]

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def flag(self, *names: str, help: str, **options: Any) -> None:
        self.add_argument(*names, help=help, **options)
        self.known_flags += [name for name in names if name.startswith("-")]

    def switch(self, name: str, help: str) -> None:
        self.flag(name, action="store_true", help=help)

    def shared(self, *wanted: str, required: bool = True, settings: bool = True) -> None:
        if "configs" in wanted:
            self.flag(
                "-c",
                "-ac",
                "--arch",
                "--arch_cfg",
                required=required,
                help=f"architecture file or preset: {', '.join(preset_names('arch'))}",
            )
            self.flag(
                "-d",
                "--data",
                "--dataset",
                required=required,
                help=f"data file or preset: {', '.join(preset_names('data'))}",
            )
        if "model" in wanted:
            self.flag("model", type=Path, help="checkpoint, run folder or ONNX file")
        if "root" in wanted:
            self.flag("--root", type=Path, metavar="DIR", help="where the scans are")
        if "network" in wanted:
            self.flag("--network", metavar="FILE.py:NAME", help="your own network")
        if "loss" in wanted:
            self.flag(
                "--loss",
                action="append",
                metavar="FILE.py:NAME",
                help="add your own term to the loss; may be repeated",
            )
        if "device" in wanted:
            self.flag("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
        if "runtime" in wanted:
            self.flag(
                "--runtime",
                type=str.lower,
                choices=("openvino", "onnxruntime"),
                help="what runs an ONNX file (default: OpenVINO if it is installed)",
            )
        if "topic" in wanted:
            self.flag("--topic", help="a bag's cloud topic, if it has several")
        if "every" in wanted:
            self.flag(
                "--every", type=_step, default=1, metavar="N", help="take only every Nth scan"
            )
        if "format" in wanted:
            self.flag(
                "--format",
                type=str.lower,
                choices=CLOUDS,
                help="write clouds for an editor, with a field `label` to fill in",
            )
        if "overwrite" in wanted:
            self.switch("--overwrite", "replace rangeseg's own earlier output")
        if not settings:
            return
        self.flag(
            "--set",
            nargs="+",
            action="extend",
            default=[],
            metavar="KEY=VALUE",
            help="override keys of either file",
        )


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 1024:
        raise argparse.ArgumentTypeError(f"expected a number from 1 to 1024, got '{text}'")
    return int(text)


def _step(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 10**6:
        raise argparse.ArgumentTypeError(f"expected a number from 1 to 1000000, got '{text}'")
    return int(text)


def _points(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text):
        raise argparse.ArgumentTypeError(f"expected a number such as 0.5, got '{text}'")
    return float(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**63:
        raise argparse.ArgumentTypeError(f"expected whole numbers as in 0 1 2, got '{text}'")
    return int(text)


def _line(text: str) -> str:
    return " ".join(text.split())


def _train(parser: Parser) -> None:
    """Train a model."""
    parser.shared("configs", "root", "network", "loss", "device", required=False)
    parser.flag(
        "-dc", "--data_cfg", metavar="DATA", help="as in CENet; -d is then the scans' folder"
    )
    parser.flag(
        "-l", "--log", default="logs", metavar="LOGS", help="folder of the runs (default: logs)"
    )
    parser.flag("-n", "--name", help="the run's name (default: date and time)")
    parser.flag("-p", "--pretrained", metavar="WEIGHTS", help="start from these weights")
    parser.flag(
        "--resume", metavar="RUN", help="continue RUN; 'auto' continues LOGS/NAME if it exists"
    )
    parser.flag(
        "--devices",
        type=_count,
        metavar="N",
        help="GPUs to use (default: all that the batch can feed), or CPU ranks",
    )
    parser.flag(
        "--seeds",
        type=_seed,
        nargs="+",
        action="extend",
        metavar="SEED",
        help="one run for each, NAME-seed0 and so on",
    )
    parser.flag(
        "--minutes", type=float, metavar="N", help="choose the run's length so that it takes N"
    )
    parser.switch("--demo", "train on simulated streets; needs no data")


def _predict(parser: Parser) -> None:
    """Label scans."""
    parser.shared("model", "root", "network", "device", "runtime", "topic", "every", "overwrite")
    parser.flag("inputs", nargs="*", type=Path, metavar="SCANS", help="files, folders or bags")
    parser.flag(
        "-o", "--output", type=Path, required=True, metavar="OUT", help="folder for the labels"
    )
    parser.flag("--split", choices=SPLITS, help="label this split (default without files: valid)")
    parser.flag(
        "--format",
        type=str.lower,
        choices=("label", *CLOUDS),
        default="label",
        help="label files (the default), or clouds for an editor with every field and the labels",
    )
    parser.flag("--html", type=Path, metavar="FILE", help="show the scans, least confident first")
    parser.switch("--confidence", "also write each point's confidence")
    parser.switch("--ply", "also write coloured clouds")
    parser.flag("--zip", type=Path, metavar="FILE", help="also write the benchmark's submission")
    parser.flag(
        "--method-name",
        type=_line,
        default="rangeseg",
        metavar="NAME",
        help="for SemanticKITTI's leaderboard",
    )
    parser.flag("--pdf-url", type=_line, default="", metavar="URL", help="likewise")
    parser.flag("--code-url", type=_line, default="", metavar="URL", help="likewise")


def _evaluate(parser: Parser) -> None:
    """Score a model or a folder of predictions as the benchmark does."""
    parser.flag("source", type=Path, metavar="MODEL_OR_PREDICTIONS", help="what to score")
    parser.flag("scans", nargs="?", type=Path, metavar="SCANS", help="a folder of labelled scans")
    parser.shared("root", "network", "device", "runtime", "overwrite")
    parser.flag("-d", "--data", help="data file or preset (default: the model's own)")
    parser.flag("--split", choices=SPLITS, help="default: valid, or the split that was predicted")
    parser.flag("--json", type=Path, metavar="FILE", help="write the scores")
    parser.flag("--html", type=Path, metavar="FILE", help="write a report with the worst scans")


def _compare(parser: Parser) -> None:
    """Print the mean and spread of runs over their seeds, and what else tells them apart."""
    parser.flag("runs", nargs="+", type=Path, metavar="RUN", help="run folders, or their folder")
    parser.flag("--json", type=Path, metavar="FILE", help="write all figures")
    parser.flag("--csv", type=Path, metavar="FILE", help="write a line for each group of runs")
    parser.flag("--plot", type=Path, metavar="FILE", help="draw the mIoU and the classes' IoUs")
    parser.switch("--overwrite", "replace existing output")


def _export(parser: Parser) -> None:
    """Write a model as one ONNX file."""
    parser.flag("model", type=Path, help="checkpoint or run folder")
    parser.shared("root", "network", "runtime", "topic", "overwrite")
    parser.flag("-o", "--output", type=Path, required=True, metavar="FILE", help="the ONNX file")
    parser.switch("--image", "write the network alone, from a range image to its logits")
    parser.switch("--points", "write the way from points to labels and confidences (the default)")
    parser.switch("--confidence", "give each point's confidence (the default)")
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


def _init(parser: Parser) -> None:
    """Write arch.yaml and data.yaml for a folder of scans or a bag, with or without labels."""
    parser.flag("root", type=Path, metavar="ROOT", help="the scans' folder, or a bag")
    parser.flag("-o", "--output", type=Path, required=True, metavar="DIR", help="where to write")
    parser.flag("-c", "--arch", help="preset or file to start from, such as large (default: small)")
    parser.flag(
        "--ignore", type=int, nargs="+", default=[], metavar="ID", help="ids not to learn or score"
    )
    parser.switch("--class-table", "with --update: turn six tables of classes into one")
    parser.switch("--update", "add new scans and ids to DIR/data.yaml, and keep all else")
    parser.shared("topic", "overwrite")


def _extract(parser: Parser) -> None:
    """Write the clouds of a ROS bag as PCD files, or as files for an editor."""
    parser.flag("bag", type=Path, metavar="BAG", help="a .bag, .mcap or .db3 file, or its folder")
    parser.flag("-o", "--output", type=Path, required=True, metavar="DIR", help="where to write")
    parser.shared("topic", "every", "format", "overwrite", settings=False)


def _suggest(parser: Parser) -> None:
    """Pick the frames that are most worth labelling, and copy them."""
    parser.flag("inputs", nargs="+", type=Path, metavar="SCANS", help="files, folders or bags")
    parser.flag("--count", type=_count, required=True, metavar="N", help="how many to pick")
    parser.flag("-o", "--output", type=Path, required=True, metavar="DIR", help="where to copy")
    parser.flag("--model", type=Path, help="prefer what this model is unsure of, and has not seen")
    parser.shared("network", "device", "runtime", "topic", "every", "format", "overwrite")


def _accept(parser: Parser) -> None:
    """Let predictions that you have checked and found right serve as true labels."""
    parser.flag("files", nargs="+", type=Path, metavar="FILE", help="label files or clouds")


def _check(parser: Parser) -> None:
    """Read all the data and list every problem."""
    parser.shared("configs", "root", "overwrite")
    parser.flag("--json", type=Path, metavar="FILE", help="write the figures and the messages")


def _stats(parser: Parser) -> None:
    """Measure means, stds and class shares."""
    parser.shared("configs", "root", "overwrite")
    parser.flag(
        "-o", "--output", type=Path, metavar="FILE", help="the plot (default: a new stats*.png)"
    )


def _preview(parser: Parser) -> None:
    """Draw what the loader feeds the network."""
    parser.shared("configs", "root", "overwrite")
    parser.flag("-o", "--output", type=Path, metavar="DIR", help="default: a new folder preview*")
    parser.flag("--count", type=_count, default=8, help="number of pictures (default: 8)")


def _bench(parser: Parser) -> None:
    """Time a model's labelling stage by stage, or with -c and -d, training and its memory."""
    parser.flag("model", nargs="?", type=Path, help="checkpoint, run folder or ONNX file")
    parser.flag("inputs", nargs="*", type=Path, metavar="SCANS", help="default: the model's own")
    parser.shared(
        "configs", "root", "network", "loss", "device", "runtime", "topic", required=False
    )
    parser.flag("--steps", type=_count, help="timed steps (default: 5) or scans (default: 100)")


COMMANDS = {
    declare.__name__[1:]: declare
    for declare in (
        _train,
        _predict,
        _evaluate,
        _compare,
        _export,
        _extract,
        _suggest,
        _accept,
        _init,
        _check,
        _stats,
        _preview,
        _bench,
    )
}


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    top = Parser(
        prog="rangeseg", description="LiDAR segmentation through range images.", allow_abbrev=False
    )
    top.add_argument("--version", action="version", version=f"rangeseg {__version__}")
    commands = top.add_subparsers(dest="command", required=True)
    for name, declare in COMMANDS.items():
        summary = declare.__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        declare(command)
        command.switch("--debug", "print the traceback of an error")
    if not arguments or arguments[0] not in COMMANDS:
        return top.parse_args(arguments)
    parser = commands.choices[arguments[0]]
    flags, unknown = parser.parse_known_intermixed_args(arguments[1:])
    if unknown:
        raise UserError(f"unknown argument {unknown[0]}. {suggest(unknown[0], parser.known_flags)}")
    flags.command, flags.arguments = arguments[0], list(arguments)
    flags.began = time.monotonic()  # before the command's imports, which take seconds
    return flags


def _exit_code(error: Exception) -> int:
    if isinstance(error, UserError):
        return error.exit_code
    return 2 if isinstance(error, OSError) and error.filename else 1


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    debug = "--debug" in arguments
    if not debug:
        # Torch's native warnings, such as DDP's on every start, tell a user nothing to act on.
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    for name in ("stdout", "stderr"):
        # After `>&-`, the first file that is opened would get the stream's number, and its text.
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    try:
        flags = parse(arguments)
        tune_allocator()
        allow_spin_control()
        return import_module(f"rangeseg.commands.{flags.command}").run(flags) or 0
    except KeyboardInterrupt:
        report(traceback.format_exc() if debug else "interrupted")
        return 130
    except Exception as error:
        if debug:
            report(traceback.format_exc())
        if not getattr(error, "quiet", False):
            report("\n".join([f"error: {describe(error)}", *getattr(error, "__notes__", [])]))
        return _exit_code(error)
