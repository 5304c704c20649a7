"""Label files: one id for each point, raw, as an array or as text."""

import re
from pathlib import Path

import numpy as np

from rangeseg.common.errors import UserError, reading
from rangeseg.common.text import decoded
from rangeseg.config.data import NO_LABEL
from rangeseg.dataset.formats import npy
from rangeseg.dataset.scan import check_counts, check_point_limit, whole_numbers

LABEL_SUFFIXES = (".label", ".npy", ".txt")
MAX_LABEL_CHARACTERS = 32  # numpy's savetxt writes 25 for each number
WIDE_INTEGERS = {4: "uint32", 8: "int64"}


def _raw_type(path: Path, label_type: str) -> str:
    """Return the type of a label file's values. A .bin holds bytes unless `label_type` is set."""
    by_suffix = {".txt": "text", ".bin": "uint8" if label_type == "uint32" else label_type}
    return by_suffix.get(path.suffix.lower(), label_type)


def count_labels(path: Path, label_type: str = "uint32") -> int | None:
    """Return the number of labels from the file's size or header, or None for text."""
    with reading(path):
        kind, size = _raw_type(path, label_type), path.stat().st_size
        if path.suffix.lower() == ".npy":
            return check_point_limit(npy.load(path, mapped=True).size, path)
    if kind == "text":
        check_point_limit(size // MAX_LABEL_CHARACTERS, f"{path}, by size,")
        return None
    return check_point_limit(size // np.dtype(kind).itemsize, path)


def read_labels(path: Path, label_type: str = "uint32") -> np.ndarray:
    """Read a label file, and return its ids (N,) without any instance ids."""
    count_labels(path, label_type)
    kind = _raw_type(path, label_type)
    with reading(path):
        if path.suffix.lower() == ".npy":
            return whole_numbers(npy.load(path), path)
        content = path.read_bytes()
    if kind == "text":
        return whole_numbers(_numbers_in(content, path), path)
    if path.suffix.lower() == ".label" and kind != "uint8" and _is_text(content):
        raise wrong_type(path, kind, "text")
    if len(content) % (size := np.dtype(kind).itemsize):
        raise UserError(
            f"{path} has {len(content):,} bytes, which is no whole number of {kind} labels of "
            f"{size} bytes: it is truncated, or label_type is wrong."
        )
    floats = _holds_floats(content, size) if size >= 4 else None
    if floats is not None and floats != kind.startswith("float"):
        raise wrong_type(path, kind, f"float{8 * size}" if floats else WIDE_INTEGERS[size])
    if kind == "uint32":
        return np.frombuffer(content, "<u2")[::2]  # where -1 is NO_LABEL by itself
    return whole_numbers(np.frombuffer(content, f"<{np.dtype(kind).char}"), path)


def read_instances(path: Path, points: int) -> np.ndarray | None:
    """Return a .label file's whole values (N,), if their upper 16 bits number some objects."""
    with reading(path):
        if path.suffix.lower() != ".label" or path.stat().st_size != 4 * points:
            return None
        values = np.fromfile(path, "<u4")
    return values if ((values >> 16 > 0) & (values != 2**32 - 1)).any() else None


def type_that_fits(path: Path, points: int) -> str | None:
    """Guess the `label_type` under which a raw file has one id for each of `points` points."""
    if path.suffix.lower() not in (".label", ".bin") or not points:
        return None
    content = path.read_bytes()
    # Bytes may look like digits and line ends, but text has more than one for each point.
    if len(content) > points and _is_text(content):
        return "text"
    size, rest = divmod(len(content), points)
    if rest or size not in (1, 2, 4, 8):
        return None
    if size >= 4 and _holds_floats(content, size):
        return f"float{8 * size}"
    if size <= 2:
        return f"uint{8 * size}"
    return f"int{8 * size}" if path.suffix.lower() == ".bin" else WIDE_INTEGERS[size]


def check_label_count(path: Path, label_type: str, labels: int, points: int) -> None:
    """Refuse a file without one label for each point, and name a `label_type` that would fit."""
    if labels != points and (fitting := type_that_fits(path, points)) and fitting != label_type:
        raise wrong_type(path, label_type, fitting)
    check_counts(path, labels, points)


def wrong_type(path: Path, stated: str, fitting: str) -> UserError:
    return UserError(
        f"{path} holds {fitting} labels, and is read as {_raw_type(path, stated)}. "
        f"Set label_type={fitting}"
    )


def _is_text(content: bytes) -> bool:
    """Tell whether a label file's bytes are numbers written as text, and not raw ids."""
    tail = content[-400:]
    numbers = re.findall(rb"[-+.eE\d]+|nan", tail, re.I)
    only_numbers = re.fullmatch(rb"[-+.eE\d\s,;nNaA]+", tail) is not None
    return only_numbers and len(numbers) > max(2, len(tail) // 30)


def _holds_floats(content: bytes, size: int) -> bool | None:
    """Tell whether raw labels of `size` bytes are floats. Return None if all values are 0."""
    floats = np.frombuffer(content, f"<f{size}")
    sample = slice(None, None, max(1, len(floats) // 512) | 1)
    if not np.frombuffer(content, f"<u{size}")[sample].any():
        sample = slice(None)
    values = floats[sample]
    values = values[np.frombuffer(content, f"<u{size}")[sample] != 0]
    values = values[~np.isnan(values)]  # either NaN, or the integer -1
    if not len(values):
        return None
    whole = (values == np.floor(values)) & (np.abs(values) >= 1) & (np.abs(values) <= NO_LABEL)
    return bool(whole.all())


def _numbers_in(content: bytes, path: Path) -> np.ndarray:
    """Parse the numbers (n,) of a text file, which may have a title on top and # comments."""
    text = re.sub(r"#[^\r\n]*", "", decoded(content)).strip()
    text = re.sub(r"^(?!nan\b)[^\r\n]*[^\W\deE][^\r\n]*", "", text, flags=re.I)  # a title
    try:
        return np.array(re.sub(r'[,;"]', " ", text).split(), float)
    except ValueError as error:
        raise UserError(f"{path} should hold one number for each point ({error}).") from error
