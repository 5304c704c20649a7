"""The user's request to `train`: its files, its folder and its flags."""

import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch

from rangeseg.common.errors import UserError
from rangeseg.common.files import expand
from rangeseg.config.load import Config, Overrides
from rangeseg.config.migrate import FORMAT
from rangeseg.modules.checkpoint.run_folder import RunFolder
from rangeseg.modules.configure import configure
from rangeseg.modules.networks import configured_traits
from rangeseg.modules.user_code import Given, UserCode, given_by, load_user_code

Place = str | Path


@dataclass(frozen=True)
class Request:
    """The arguments of `train`. docs/python.md describes them."""

    arch: Place | None = None
    data: Place | None = None
    root: Place | None = None
    logs: Place = "logs"
    name: str | None = None
    overrides: Overrides = ()
    pretrained: Place | None = None
    resume: Place | None = None
    network: Given | None = None
    loss: Given | Sequence[Given] | None = None
    augment: Given | Sequence[Given] | None = None
    device: str | torch.device | None = None
    minutes: float | None = None
    began: float = field(default_factory=time.monotonic)  # `minutes` count from here
    seed: int | None = None  # one of --seeds
    as_long_as: RunFolder | None = None  # another seed's run, whose timing stands for this one's

    @cached_property
    def code(self) -> list[UserCode]:
        """The user's own code, which is imported when this is first read."""
        return load_user_code(
            {"--network": self.network, "--loss": self.loss, "--augment": self.augment}
        )

    @property
    def root_path(self) -> Path | None:
        return expand(self.root) if self.root else None

    @property
    def names_a_run(self) -> bool:
        """Whether `resume` names a run's folder, and is not `auto` or absent."""
        return bool(self.resume) and self.resume != "auto"

    def given_config(self, preset_format: int = FORMAT) -> Config | None:
        """Load the configuration of -c and -d. Return None if a resumed run is to bring its own."""
        if self.arch is None and self.data is None and self.names_a_run:
            return None
        if self.arch is None or self.data is None:
            raise UserError("give both -c ARCH and -d DATA, or --resume RUN, or try --demo.")
        config = configure(
            self.arch,
            self.data,
            self.overrides,
            self.root_path,
            next(iter(given_by("--network", self.code)), None),
            preset_format,
        )
        return config if self.seed is None else config.changed({"train.seed": self.seed})

    def network_keys(self, config: Config) -> tuple[str, ...]:
        """Return the keys of the section `network` that the run's network reads."""
        return configured_traits(config, *given_by("--network", self.code)).keys

    def run_name(self) -> str:
        if self.resume == "auto" and not self.name:
            raise UserError("--resume auto needs -n NAME, to find the same run again.")
        return self.name or time.strftime("%Y-%m-%d-%H%M%S")

    def folder(self) -> RunFolder:
        if not (self.resume and self.names_a_run):
            return RunFolder(expand(self.logs) / self.run_name())
        path = expand(self.resume)
        folder = RunFolder(path.parent if path.name == "last.pt" else path)
        if not folder.resumable:
            raise UserError(
                f"{self.resume} is no run folder with a last.pt. To use its weights, pass -p."
            )
        return folder

    def resume_command(self, folder: Path) -> str:
        command = ["rangeseg", "train", "--resume", str(folder)]
        for part in self.code:
            command += [part.flag, part.argument or f"FILE.py:{part.name}"]
        if self.device is not None:
            command += ["--device", str(self.device)]
        return shlex.join(command)
