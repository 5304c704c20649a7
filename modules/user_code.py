"""Importing a user's own network or loss. Only a flag or an argument names it, never a file."""

import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from rangeseg.common.errors import UserError, describe
from rangeseg.common.files import expand
from rangeseg.common.outputs import digest
from rangeseg.modules.checkpoint import CodeRecord

# `path/file.py:Name`, `package.module:Name`, or from Python the function or class itself.
Given = str | Callable[..., Any]
# The files that were imported here, with their content at the time.
_imported: dict[Path, bytes] = {}


@dataclass(frozen=True)
class UserCode:
    """A function or class of the user's, and where it came from."""

    flag: str  # --network or --loss
    target: Callable[..., Any]
    name: str
    argument: str | None  # as typed; None if Python passed the object
    file: Path | None
    source: bytes | None  # the file's content

    @property
    def sha256(self) -> str | None:
        return None if self.source is None else digest(self.source)

    def __str__(self) -> str:
        return f"{self.flag} {self.argument or self.name}"

    def record(self, step: int) -> CodeRecord:
        """Return the entry with which a run lists this code, having used it from `step` on."""
        # The digest keeps an edited file from replacing its earlier copy.
        copy = f"user_code/{self.file.stem}-{(self.sha256 or '')[:8]}.py" if self.file else None
        return CodeRecord(self.flag, self.name, self.argument, self.sha256, copy, step)

    @classmethod
    def load(cls, flag: str, given: Given) -> "UserCode":
        if isinstance(given, str):
            return cls._imported(flag, given)
        if not callable(given):
            raise UserError(f"{flag}: expected FILE.py:NAME or a function, and got {given!r}.")
        defined = given if hasattr(given, "__name__") else type(given)
        return cls(flag, given, defined.__name__, None, *_source_of(defined))

    @classmethod
    def _imported(cls, flag: str, argument: str) -> "UserCode":
        place, _, name = argument.rpartition(":")
        if not place:
            raise UserError(f"{flag} {argument}: write FILE.py:NAME or MODULE:NAME.")
        is_file = place.endswith(".py")
        if is_file and not expand(place).is_file():
            raise UserError(f"{flag} {argument}: there is no file {place}.")
        try:
            module = _import_file(expand(place).resolve()) if is_file else import_module(place)
        except Exception as error:
            raise UserError(f"{flag} {argument}: {describe(error)}") from error
        if not callable(getattr(module, name, None)):
            raise UserError(f"{flag} {argument}: {place} has no function or class '{name}'.")
        return cls(flag, getattr(module, name), name, argument, *_source_of(module))


def _source_of(defined: Any) -> tuple[Path | None, bytes | None]:
    """Return the file that defines an object and its content, or two Nones if it has no file."""
    with suppress(TypeError, OSError):
        if (name := inspect.getsourcefile(defined)) and Path(name).is_file():
            return Path(name), Path(name).read_bytes()
    return None, None


def _import_file(path: Path) -> ModuleType:
    """Import that very file as it is now, even if another module has the same name."""
    for folder in {file.parent for file in _imported} - {path.parent}:
        _forget_namesakes(folder, path.parent)
    sys.path.insert(0, str(path.parent))  # the file may import its neighbours
    # A file called, say, `torch.py` must not take that package's place.
    holder = sys.modules.get(path.stem)
    taken = holder is not None and getattr(holder, "__file__", None) != str(path)
    name = f"rangeseg_user_{path.stem}" if taken else path.stem

    source = path.read_bytes()
    unchanged = _imported.get(path, source) == source
    _imported[path] = source
    if holder and not taken and unchanged:
        return holder
    spec = spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = module_from_spec(spec)
    try:
        # Not through Python's cache, which misses an edit within the same second.
        exec(compile(source, path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _forget_namesakes(earlier: Path, folder: Path) -> None:
    """Unload the modules of the folder `earlier` whose names `folder` has too.

    Python knows a module by its name alone, and two experiments' files are often named alike.
    """
    for name, module in list(sys.modules.items()):
        top = name.partition(".")[0]
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if not file or top in ("rangeseg", "__main__"):
            continue
        from_earlier = Path(file) == earlier / f"{top}.py" or Path(file).is_relative_to(
            earlier / top
        )
        if from_earlier and ((folder / f"{top}.py").is_file() or (folder / top).is_dir()):
            del sys.modules[name]


def load_user_code(network: Given | None, loss: Given | Sequence[Given] | None) -> list[UserCode]:
    """Import the user's network, if there is one, and then the user's loss terms."""
    code = [] if network is None else [UserCode.load("--network", network)]
    if isinstance(loss, list | tuple):
        code += [UserCode.load("--loss", one) for one in loss]
    elif loss is not None:
        code.append(UserCode.load("--loss", cast(Given, loss)))
    return code


def given_by(flag: str, code: Sequence[UserCode]) -> list[UserCode]:
    """Return the part of the user's code that came with that flag, --network or --loss."""
    return [own for own in code if own.flag == flag]
