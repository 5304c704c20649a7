"""The file of all that the user has done, one action on each line. All labels follow from it.

An action names scans and their points, and no voxel or segment, so it outlasts any change to those.
"""

import json
import os
import secrets
import zlib
from base64 import b64decode, b64encode
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel

from rangeseg.common import files
from rangeseg.common.errors import reading
from rangeseg.config.migrate import FORMAT, readable_format
from rangeseg.config.schema import Tree
from rangeseg.dataset.scan import MAX_POINTS


class Points(BaseModel):
    """Some points of one scan."""

    scan: str  # its name
    key: str  # its size and a digest, by which another scan of that name is noticed
    # One index, or else a bit for each point, compressed by zlib and written in base 64.
    points: int | str

    @classmethod
    def of_mask(cls, scan: str, key: str, mask: np.ndarray) -> "Points":
        packed = b64encode(zlib.compress(np.packbits(mask).tobytes(), 1))
        return cls(scan=scan, key=key, points=packed.decode())

    @property
    def indices(self) -> np.ndarray:
        if isinstance(self.points, int):
            return np.array([self.points])
        bits = zlib.decompressobj().decompress(b64decode(self.points), MAX_POINTS // 8)
        return np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8)).view(bool))


class Action(BaseModel):
    """One line of the journal. An `answer` is to a random question, and labels nothing."""

    do: Literal["click", "paint", "answer", "class", "undo", "redo"]
    id: int | None = None  # of the class; an answer has none if the user cannot tell
    at: list[Points] = []
    name: str | None = None  # that a class gets; the class is new if none has its id


class Journal:
    """The actions that are `done`, and those that are `undone` and can be redone."""

    def __init__(self, path: Path) -> None:
        """Read the file, if there is one. It is only made by `begin`."""
        self.path, self.seed, self.size = path, secrets.randbits(32), 0
        self.done: list[Action] = []
        self.undone: list[Action] = []
        self.classes: list[Tree] = []  # as they were given, before any action
        if not path.exists():
            return
        with reading(path):
            # Half a line is an action that a kill has cut short, and that the page never showed.
            *lines, _ = path.read_bytes().split(b"\n")
        self.size = sum(len(line) + 1 for line in lines)
        for number, line in enumerate(lines, 1):
            with reading(f"{path}, line {number},"):
                entry = json.loads(line) if line.strip() else None
                if entry and "format" in entry:
                    readable_format(entry["format"], path)
                    self.seed, self.classes = int(entry["seed"]), entry["classes"]
                elif entry:
                    self._apply(Action.model_validate(entry))

    def begin(self, classes: list[Tree]) -> None:
        """Note the classes that the actions from now on have, unless they are those before."""
        if classes != self.classes:
            self._append([json.dumps({"format": FORMAT, "seed": self.seed, "classes": classes})])
            self.classes = classes

    def add(self, actions: Sequence[Action]) -> None:
        """Put the actions on the disk, and only then count them as done."""
        self._append([action.model_dump_json(exclude_defaults=True) for action in actions])
        for action in actions:
            self._apply(action)

    def _append(self, lines: list[str]) -> None:
        with files.writing(self.path), self.path.open("ab") as file:
            file.truncate(self.size)
            written = file.write("".join(f"{line}\n" for line in lines).encode())
            file.flush()
            os.fsync(file.fileno())
        self.size += written

    def _apply(self, action: Action) -> None:
        if action.do == "undo":
            self.undone.append(self.done.pop())
        elif action.do == "redo":
            self.done.append(self.undone.pop())
        else:
            self.done.append(action)
            self.undone.clear()
