"""The command line: it finds the command, and turns any failure into one message."""

import argparse
import os
import sys
import time
import traceback
from collections.abc import Sequence
from importlib import import_module

from rangeseg import __version__
from rangeseg.commands import Parser
from rangeseg.common.cpu import allow_spin_control, tune_allocator, tune_collector
from rangeseg.common.distributed.signals import unwinding_on_signals
from rangeseg.common.errors import UserError, describe, did_you_mean
from rangeseg.common.outputs import RESERVED
from rangeseg.common.text import report

# The modules of rangeseg.commands, in the order of the help.
COMMANDS = (
    *("train", "predict", "evaluate", "compare", "export", "view", "label", "extract"),
    *("suggest", "propagate", "accept", "init", "check", "stats", "preview", "bench"),
)


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Return the flags of the command that the first argument names."""
    top = Parser(prog="rangeseg", description="LiDAR segmentation through range images.")
    top.add_argument("--version", action="version", version=f"rangeseg {__version__}")
    commands = top.add_subparsers(dest="command", required=True)
    for name in COMMANDS:
        module = import_module(f"rangeseg.commands.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.declare(command)
        command.switch("--debug", "print the traceback of an error")
    if not arguments or arguments[0] not in COMMANDS:
        return top.parse_args(arguments)
    parser = commands.choices[arguments[0]]
    flags, unknown = parser.parse_known_intermixed_args(arguments[1:])
    if unknown:
        raise UserError(
            f"unknown argument {unknown[0]}. {did_you_mean(unknown[0], parser.known_flags)}"
        )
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
        tune_collector()
        allow_spin_control()
        with unwinding_on_signals(), RESERVED:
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
