"""A user's own network, loss or augmentation. Only a flag or an argument names it, never a file."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rangeseg.common.errors import UserError, describe
from rangeseg.common.files import expand
from rangeseg.common.outputs import digest
from rangeseg.common.user_modules import forget_others, import_place, package_root, sources_below
from rangeseg.modules.checkpoint import CodeRecord

# `path/file.py:Name`, `package.module:Name`, or from Python the function or class itself.
Given = str | Callable[..., Any]


@dataclass(frozen=True)
class UserCode:
    """A function or class of the user's, and where it came from."""

    flag: str  # --network, --loss or --augment
    target: Callable[..., Any]
    name: str
    argument: str | None  # as typed; None if Python passed the object
    file: Path | None
    source: bytes | None  # the file's content
    # The content of the further modules that have been loaded from the user's folders, by name.
    modules: dict[str, bytes] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.flag} {self.argument or self.name}"

    def note_modules(self) -> None:
        """Add the modules that are loaded by now. Some code imports its parts only when it runs."""
        folders = [Path.cwd()] if self.argument else []
        folders += [package_root(self.file)] if self.file and self.file.is_file() else []
        sources = sources_below(folders).items()
        self.modules.update({name: code for name, (file, code) in sources if file != self.file})

    def record(self, step: int) -> CodeRecord:
        """Return the entry with which a run lists this code, having used it from `step` on."""
        self.note_modules()
        sha256 = None if self.source is None else digest(self.source)
        modules = {name: digest(source) for name, source in sorted(self.modules.items())}
        copy = _copy_of(self.file.stem, self.source or b"") if self.file else None
        return CodeRecord(self.flag, self.name, self.argument, sha256, copy, step, modules)

    def copies(self) -> dict[str, bytes]:
        """Return the content of each of its files, by the path of its copy in a run's folder."""
        main = {self.file.stem: self.source or b""} if self.file else {}
        return {_copy_of(name, source): source for name, source in (self.modules | main).items()}

    def edits_since(self, record: CodeRecord) -> list[str]:
        """Return the names of the modules that differ from those in an earlier `record`."""
        now = self.record(0)
        edited = [n for n, sha256 in now.modules.items() if record.modules.get(n, sha256) != sha256]
        is_same = (now.name, now.sha256) == (record.name, record.sha256)
        return edited if is_same else [self.file.name if self.file else self.name, *edited]

    @classmethod
    def load(cls, flag: str, given: Given) -> "UserCode":
        if isinstance(given, str):
            code = cls._imported(flag, given)
        elif callable(given):
            defined = given if hasattr(given, "__name__") else type(given)
            code = cls(flag, given, defined.__name__, None, *_source_of(defined))
        else:
            raise UserError(f"{flag}: expected FILE.py:NAME or a function, and got {given!r}.")
        code.note_modules()
        return code

    @classmethod
    def _imported(cls, flag: str, argument: str) -> "UserCode":
        place, _, name = argument.rpartition(":")
        if not place:
            raise UserError(f"{flag} {argument}: write FILE.py:NAME or MODULE:NAME.")
        if place.endswith(".py") and not expand(place).is_file():
            raise UserError(f"{flag} {argument}: there is no file {place}.")
        try:
            module = import_place(_place_of(argument))
        except Exception as error:
            raise UserError(f"{flag} {argument}: {describe(error)}") from error
        if not callable(getattr(module, name, None)):
            raise UserError(f"{flag} {argument}: {place} has no function or class '{name}'.")
        return cls(flag, getattr(module, name), name, argument, *_source_of(module))


def _copy_of(module: str, source: bytes) -> str:
    # The digest keeps an edited file from replacing its earlier copy.
    return f"user_code/{module}-{digest(source)[:8]}.py"


def _place_of(argument: str) -> str:
    place = argument.rpartition(":")[0]
    return str(expand(place).resolve()) if place.endswith(".py") else place


def _source_of(defined: Any) -> tuple[Path | None, bytes | None]:
    """Return the file that defines an object and its content, or two Nones if it has no file."""
    with suppress(TypeError, OSError):
        if (name := inspect.getsourcefile(defined)) and Path(name).is_file():
            return Path(name), Path(name).read_bytes()
    return None, None


def load_user_code(by_flag: Mapping[str, Given | Sequence[Given] | None]) -> list[UserCode]:
    """Import all code of a run. Each flag has nothing, one function or class, or a list of them."""
    wanted: list[tuple[str, Any]] = []
    for flag, given in by_flag.items():
        entries = given if isinstance(given, list | tuple) else [given]
        wanted += [(flag, entry) for entry in entries if entry is not None]
    # Or the modules of this process's earlier experiments would count as this run's.
    forget_others([_place_of(given) for _, given in wanted if isinstance(given, str)])
    return [UserCode.load(flag, given) for flag, given in wanted]


def augmentations_in(code: Sequence[UserCode]) -> dict[str, Callable[..., Any]]:
    """Return the user's augmentations in their order, by the names that messages give them."""
    functions = {str(part): part.target for part in given_by("--augment", code)}
    if len(functions) < len(given_by("--augment", code)):
        raise UserError("--augment names one function twice, or two of one name. Rename one.")
    return functions


def given_by(flag: str, code: Sequence[UserCode]) -> list[UserCode]:
    """Return the part of the user's code that came with that flag."""
    return [part for part in code if part.flag == flag]
