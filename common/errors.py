"""Failures that end a command with a message instead of a traceback."""

import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType


class UserError(Exception):
    """Bad input. The message names the file or key, the cause, and what to do."""

    exit_code = 2
    quiet = False  # another rank prints the same message


class RunError(UserError):
    """A fault during the work: a full disk, no memory, divergence, a lost rank."""

    exit_code = 1


def refuse(problems: Sequence[str], advice: str = "", most: int = 30) -> None:
    """Raise all `problems` as one error, if there are any."""
    if not problems:
        return
    if len(problems) == 1:
        raise UserError(f"{problems[0]} {advice}".strip())
    lines = [f"{len(problems)} problems:", *(f"  {p}" for p in problems[:most])]
    if len(problems) > most:
        lines.append(f"  ... and {len(problems) - most} more.")
    raise UserError("\n".join([*lines, advice]).strip())


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence that proposes the nearest of `known` to `word`, or lists them all."""
    names = {name.lower(): name for name in known}
    if nearest := get_close_matches(word.lower(), names, n=1):
        return f"Did you mean '{names[nearest[0]]}'?"
    return f"Choose from: {', '.join(names.values())}."


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Turn any error that a file's reader raises into a `UserError` that names `source`."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise UserError(f"{source} is missing.") from error
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise UserError(f"{source} cannot be read: {error.strerror}.") from error
        raise UserError(f"{source} is truncated or damaged ({first_line(error)}).") from error


def describe(error: BaseException) -> str:
    """Return one line on any error. For an unforeseen one, it names the type and the place."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        place = f"{error.filename}: " if error.filename else ""
        return f"{place}{error.strerror}."
    text = f"{type(error).__name__}: {first_line(error)}"
    frames = traceback.extract_tb(error.__traceback__)
    # A fault that surfaces inside a library is mended in the code that called the library.
    outside = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    if outside:
        text += f" (in {outside[-1].filename}, line {outside[-1].lineno})"
    return f"{text}. --debug prints the traceback."


def add_note(error: BaseException, note: str) -> None:
    """Attach a note to an error, as Python 3.11 can. The command line prints it below."""
    vars(error).setdefault("__notes__", []).append(note)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or refuse with the name of the extra that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(
            f"this needs the package {module} ({first_line(error)}). "
            f"In rangeseg's folder, run: pip install '.[{extra}]'"
        ) from error
