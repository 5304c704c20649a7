"""One module for each command, with its flags in `declare` and its one call in `run`.

Each module's docstring is the command's help. It imports its work inside `run`, so that `--help`
and a mistyped flag do not wait for torch. The flags that several commands share are here.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from rangeseg.common.errors import UserError
from rangeseg.config.presets import preset_names

SPLITS = ("train", "valid", "test")
CLOUD_FORMATS = ("pcd", "ply", "las")


def whole_number(least: int, most: int) -> Callable[[str], int]:
    """Return the type of a flag that takes a whole number between these limits."""

    def convert(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            wanted = "spaces between numbers" if "," in text else f"a number from {least} to {most}"
            raise argparse.ArgumentTypeError(f"expected {wanted}, got '{text}'")
        return int(text)

    return convert


COUNT = whole_number(1, 1024)
# By their names, the arguments of `add_argument` for the flags that several commands take.
SHARED_FLAGS: dict[str, dict[str, Any]] = {
    "model": {"type": Path, "help": "checkpoint, run folder or ONNX file"},
    "--root": {"type": Path, "metavar": "DIR", "help": "where the scans are"},
    "--network": {"metavar": "FILE.py:NAME", "help": "your own network"},
    "--loss": {
        "action": "append",
        "metavar": "FILE.py:NAME",
        "help": "add your own term to the loss; may be repeated",
    },
    "--augment": {
        "action": "append",
        "metavar": "FILE.py:NAME",
        "help": "add your own augmentation; may be repeated",
    },
    "--device": {"help": "cpu, cuda or cuda:N (default: a GPU if there is one)"},
    "--devices": {
        "type": COUNT,
        "metavar": "N",
        "help": "share the scans among N GPUs, or CPU ranks (default: 1)",
    },
    "--runtime": {
        "type": str.lower,
        "choices": ("openvino", "onnxruntime"),
        "help": "what runs an ONNX file (default: OpenVINO if it is installed)",
    },
    "--topic": {"help": "a bag's cloud topic, if it has several"},
    "--every": {
        "type": whole_number(1, 10**6),
        "default": 1,
        "metavar": "N",
        "help": "take only every Nth scan",
    },
    "--format": {
        "type": str.lower,
        "choices": CLOUD_FORMATS,
        "help": "write clouds for an editor, with a field `label` to fill in",
    },
    "--fuse": {
        "action": "store_true",
        "help": "combine each point's prediction with those of the frames around it",
    },
    "--poses": {
        "type": Path,
        "metavar": "SOURCE",
        "help": "the scans' poses: FILE, FILE:COLUMNS, a topic, BAG, BAG:TOPIC or estimate",
    },
    "--ignore": {
        "type": int,
        "nargs": "+",
        "default": [],
        "metavar": "ID",
        "help": "ids that are no class, such as one for unlabelled points",
    },
    "--classes": {
        "nargs": "+",
        "default": [],
        "metavar": "NAME=ID",
        "help": "the classes, as in road=1 car=2, or a data file or preset that has them",
    },
    "--port": {
        "type": whole_number(0, 65535),
        "default": 0,
        "help": "the page's port on this machine, as for an SSH tunnel (default: any free one)",
    },
    "--no-browser": {"action": "store_true", "help": "only print the page's address"},
    "--overwrite": {"action": "store_true", "help": "replace earlier output, but never your data"},
    "--set": {
        "nargs": "+",
        "action": "extend",
        "default": [],
        "metavar": "KEY=VALUE",
        "help": "override keys of either file",
    },
}


class _Once(argparse.Action):
    """Stores a flag's value, and refuses a second one, which would silently replace the first."""

    def __call__(self, parser: Any, flags: Any, value: Any, flag: str | None = None) -> None:
        if getattr(flags, self.dest) not in (None, value):
            parser.error(f"{flag} is given twice, and takes one file")
        setattr(flags, self.dest, value)


class Parser(argparse.ArgumentParser):
    """The flags of one command. A mistake in them is a `UserError` like any other."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self.known_flags = ["--help"]

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def flag(self, *names: str, **options: Any) -> None:
        self.add_argument(*names, **options)
        self.known_flags += [name for name in names if name.startswith("-")]

    def switch(self, name: str, help: str) -> None:
        self.flag(name, action="store_true", help=help)

    def shared(self, *names: str) -> None:
        """Add the named flags, as `SHARED_FLAGS` defines them, to the command."""
        for name in names:
            self.flag(name, **SHARED_FLAGS[name])

    def output(self, metavar: str, help: str, *, required: bool = True) -> None:
        """Add -o, and --overwrite with it."""
        self.flag("-o", "--output", type=Path, required=required, metavar=metavar, help=help)
        self.shared("--overwrite")

    def labels_format(self) -> None:
        """Add the --format of a command that writes labels."""
        self.flag(
            "--format",
            type=str.lower,
            choices=("label", *CLOUD_FORMATS),
            default="label",
            help="label files (the default), or clouds with every field, for an editor",
        )

    def config_files(self, *, required: bool = True) -> None:
        """Add -c and -d, and the two flags that override those files."""
        arch, data = (f"file or preset: {', '.join(preset_names(k))}" for k in ("arch", "data"))
        # The spellings -ac, --arch_cfg and --dataset are those of CENet's command.
        once: dict[str, Any] = {"required": required, "action": _Once}
        self.flag("-c", "-ac", "--arch", "--arch_cfg", help=f"architecture {arch}", **once)
        self.flag("-d", "--data", "--dataset", help=f"data {data}", **once)
        self.shared("--root", "--set")
