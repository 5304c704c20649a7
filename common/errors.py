"""Failures that end a command with a message instead of a traceback."""

from collections.abc import Iterable, Sequence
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


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, or all of them."""
    names = {name.lower(): name for name in known}
    if nearest := get_close_matches(word.lower(), names, n=1):
        return f"Did you mean '{names[nearest[0]]}'?"
    return f"Choose from: {', '.join(names.values())}."


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency."""
    try:
        return import_module(module)
    except ImportError:
        raise UserError(
            f"this needs the package {module}. In rangeseg's folder, run: pip install '.[{extra}]'"
        ) from None
