"""What the page shows and asks. It draws *dots*: a tile's merged voxels, or one frame's points."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from rangeseg.common.errors import UserError
from rangeseg.dataset.classes import ClassMap
from rangeseg.modules.labelling.page.tiles import TiledDrive

# The bits of a dot's flags.
SET_BY_USER, OBSTACLE, SCORED, WRONG = 1, 2, 4, 8


class Place(NamedTuple):
    """A tile, and one of its frames or None for all of them."""

    tile: int
    frame: int | None = None


class Dots(NamedTuple):
    """Where n dots are, and what does not change about them."""

    xyz: np.ndarray  # (n, 3)
    intensity: np.ndarray  # (n,)
    height: np.ndarray  # (n,), above the ground

    def packed(self) -> bytes:
        """Return five floats for each dot."""
        return np.column_stack(self).astype("<f4").tobytes()


class Colours(NamedTuple):
    """What n dots are coloured by."""

    classes: np.ndarray  # (n,). One beyond the table of classes, or -1, means that it has none.
    doubt: np.ndarray  # (n,), from 0 to 1
    flags: np.ndarray  # (n,)

    def packed(self) -> bytes:
        """Return four bytes for each dot: two for its class, its doubt in 255ths, and its flags."""
        packed = np.empty(len(self.classes), "<u2, u1, u1")
        packed["f0"], packed["f1"], packed["f2"] = self.classes, self.doubt * 255, self.flags
        return packed.tobytes()


class Scene(ABC):
    """A drive behind the page. Only one that can be edited answers the last three methods."""

    title: str
    tiled: TiledDrive
    classes: ClassMap
    modes: list[str]  # what the dots can be coloured by
    first_tile = 0  # at which the page opens

    def checked(self, tile: int, frame: int | None) -> Place:
        """Return the place of these numbers, or refuse them."""
        tiles = self.tiled.tiles
        if not 0 <= tile < len(tiles) or frame not in (None, *tiles[tile]):
            raise UserError("this drive has no such tile or frame.")
        # A scan by itself is shown with all its points, since merging would only thin it.
        return Place(tile, frame if tiles[tile][1:] else tiles[tile].start)

    def state(self, place: Place) -> dict[str, Any]:
        """Return all that the page shows beside the dots."""
        classes, frames = self.classes, self.tiled.tiles[place.tile]
        table = classes.names, classes.ids.tolist(), classes.colours.tolist(), classes.ignored
        return {
            "title": self.title,
            **place._asdict(),
            "tiles": len(self.tiled.tiles),
            "firstFrame": frames.start,
            "names": self.tiled.names[frames.start : frames.stop],
            "path": self.tiled.path(place.tile).round(2).tolist(),
            "modes": self.modes,
            "classes": [
                {"name": name, "id": raw_id, "colour": colour, "ignored": bool(ignored)}
                for name, raw_id, colour, ignored in zip(*table, strict=False)
            ],
        }

    @abstractmethod
    def dots(self, place: Place) -> Dots: ...

    @abstractmethod
    def colours(self, place: Place) -> Colours: ...

    def taken_by(self, place: Place, dot: int, raw_id: int | None) -> np.ndarray:
        """Mask the dots (n,) that a click on one of them would take, with the class of that id."""
        raise UserError("this page cannot edit.")

    def question(self, place: Place) -> dict[str, Any]:
        """Return the next random point whose class the user is asked for."""
        raise UserError("this page cannot edit.")

    def act(self, place: Place, request: bytes) -> Place:
        """Do what the user asks in JSON, and return the place at which that shows."""
        raise UserError("this page cannot edit.")
