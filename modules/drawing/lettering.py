"""Text in pictures and plots, which all use the DejaVu Sans that comes with matplotlib."""

from functools import cache
from pathlib import Path

import matplotlib
from matplotlib.ft2font import FT2Font
from PIL import ImageFont

from rangeseg.common.text import warn
from rangeseg.dataset.classes import ClassMap

FONT_FILE = str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))


@cache
def font() -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(FONT_FILE, 13)


@cache
def _alphabet() -> frozenset[str]:
    return frozenset(map(chr, FT2Font(FONT_FILE).get_charmap()))


def drawable(text: str) -> str:
    """Return `text` on one line, with ? for each character that the font lacks."""
    return "".join(c if c in _alphabet() else "?" for c in " ".join(text.split()))


@cache
def _warn_once(names: tuple[str, ...]) -> None:
    warn(f"the pictures' font cannot draw {', '.join(names)}; they show the id instead")


def drawn_names(classes: ClassMap) -> list[str]:
    """Return each class's name for a picture, or its id where the font cannot draw the name."""
    names, lacking = [], []
    for name, raw_id in zip(classes.names, classes.ids, strict=False):
        line = " ".join(name.split())
        if drawable(line) != line:
            lacking.append(line)
            line = f"id {raw_id}"
        names.append(line)
    if lacking:
        _warn_once(tuple(lacking))
    return names
