"""The labels of a drive, as they follow from its journal. Only one tile is in memory at a time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from rangeseg.common.errors import UserError
from rangeseg.common.text import report
from rangeseg.config.data import ClassEntry
from rangeseg.config.load import Config
from rangeseg.dataset.classes import ClassMap, matched_classes
from rangeseg.dataset.identity import scan_key
from rangeseg.modules.inference.labeller import Labeller
from rangeseg.modules.labelling.clicks.journal import Action, Journal, Points
from rangeseg.modules.labelling.clicks.learner import NO_CLASS, Examples, Labels, Learner, Marks
from rangeseg.modules.labelling.clicks.tile import Tile
from rangeseg.modules.labelling.page.tiles import TiledDrive

CACHE = ".cache"


def with_class_actions(config: Config, actions: Sequence[Action]) -> Config:
    """Return `config` with the classes that these actions add or rename."""
    entries = list(config.data.classes)
    for action in (action for action in actions if action.do == "class"):
        known = [number for number, entry in enumerate(entries) if action.id in entry.ids]
        if known:
            entries[known[0]] = entries[known[0]].model_copy(update={"name": action.name})
        else:
            entries.append(ClassEntry.model_validate({"name": action.name, "ids": [action.id]}))
    return config.changed({"classes": [entry.plain() for entry in entries]})


class Session:
    """Turns the journal's actions into labels, for the open `tile` of this `number`."""

    number: int
    tile: Tile
    learner: Learner

    def __init__(
        self, tiled: TiledDrive, labeller: Labeller, config: Config, journal: Journal
    ) -> None:
        """`config` has the user's classes, before the journal has added or renamed any."""
        self.tiled, self.labeller, self.journal, self._first_config = (
            tiled,
            labeller,
            journal,
            config,
        )
        self.frame_of = {name: frame for frame, name in enumerate(tiled.names)}
        self.key_of = cache(lambda frame: scan_key(tiled.drive.refs[frame]).split(":", 1)[-1])
        self._read_classes()
        self._verify(journal.path)
        self.number = -1
        # The open tile's voxel (N,) of each slot of one of its frames, or -1.
        self.frame_voxels = lru_cache(32)(lambda frame: self.tile.voxels_of(frame, tiled, labeller))
        self._carried: dict[int, Examples] = {}
        self._labels: Labels | None = None
        self._voxels: dict[int, tuple[Action, np.ndarray]] = {}  # of the open tile's actions

    def _read_classes(self) -> None:
        self.config = with_class_actions(self._first_config, self.journal.done)
        self.classes, self.class_of_id = ClassMap(self.config.data), self.config.data.class_of_id
        # A class that is renamed keeps the model's class that it has been matched with.
        model = self.labeller.config.data
        self.matches = matched_classes(model, self.config.data)
        self.matches |= matched_classes(model, self._first_config.data)

    def _verify(self, path: Path) -> None:
        """Refuse a journal of other scans or classes."""
        every = [*self.journal.done, *self.journal.undone]
        for name, key in {(at.scan, at.key) for action in every for at in action.at}:
            if name not in self.frame_of or key != self.key_of(self.frame_of[name]):
                raise UserError(
                    f"{path} has clicks on a scan {name} that is not among these. Give the drive "
                    "that they were made on, or choose another -o."
                )
        known = {None, *self.class_of_id, *(action.id for action in every if action.do == "class")}
        if unknown := {action.id for action in every} - known:
            raise UserError(f"{path} has clicks with the id {unknown.pop()}. Add it to --classes.")

    def begin(self) -> None:
        """Make the journal, or note in it that other classes are given now."""
        self.journal.begin([entry.plain() for entry in self._first_config.data.classes])

    @property
    def latest_tile(self) -> int:
        """The tile in which the user has left off."""
        return next((n for n in map(self.tile_of, self.journal.done[::-1]) if n is not None), 0)

    def tile_of(self, action: Action) -> int | None:
        return self.tiled.tile_of[self.frame_of[action.at[0].scan]] if action.at else None

    def actions(self, *kinds: str) -> Iterator[Action]:
        """Yield the open tile's actions of these kinds, in the order in which they were done."""
        return (a for a in self.journal.done if a.do in kinds and self.tile_of(a) == self.number)

    def point(self, frame: int, index: int) -> Points:
        return Points(scan=self.tiled.names[frame], key=self.key_of(frame), points=index)

    def open(self, number: int) -> None:
        """Go to the tile of that number, and carry along what all others teach."""
        if number == self.number:
            return
        marked = {self.tile_of(a) for a in self.journal.done if a.do in ("click", "paint")}
        self._carried = {n: examples for n, examples in self._carried.items() if n in marked}
        self._carried.pop(self.number, None)
        unknown = {n for n in marked if n is not None} - self._carried.keys() - {number}
        for other in sorted(unknown, key=lambda n: n != self.number):
            self._load(other)
            self._carried[other] = self.learner.examples(self.marks())
        self._load(number)

    def _load(self, number: int) -> None:
        if number == self.number:
            return
        # The last tile must be gone before the next one is made, which takes the most memory.
        self.number, self._labels, self._voxels = -1, None, {}
        self.frame_voxels.cache_clear()
        for name in ("tile", "learner"):
            vars(self).pop(name, None)
        if self.tiled.tiles[1:] and self.tiled.tiles[number][1:]:
            report(f"opening tile {number + 1} of {len(self.tiled.tiles)}")
        self.tile = Tile.of(self.tiled, number, self.labeller, self.journal.path.parent / CACHE)
        self.learner = Learner(self.tile, self.matches, self.classes)
        self.number = number

    def add(self, actions: Sequence[Action]) -> None:
        """Enter actions into the journal. That changes the labels, and maybe the classes."""
        self.journal.add(actions)
        before, self._labels = (self.classes.count, self.matches), None
        self._read_classes()
        if self.number >= 0 and before != (self.classes.count, self.matches):
            self.learner = Learner(self.tile, self.matches, self.classes)
        if others := set(map(self.tile_of, actions)) - {None, self.number}:
            self._carried = {
                n: of for n, of in self._carried.items() if n not in {*others, self.number}
            }
            self.number = -1  # so that `open` learns from those tiles anew

    def voxels_of(self, action: Action) -> np.ndarray:
        """Return the open tile's voxels that hold the action's points, and -1 for any in none."""
        if id(action) not in self._voxels:
            parts = [self.frame_voxels(self.frame_of[at.scan])[at.indices] for at in action.at]
            # The action is kept too, so that no other gets its `id`.
            self._voxels[id(action)] = action, np.flatnonzero(np.bincount(np.hstack(parts) + 1)) - 1
        return self._voxels[id(action)][1]

    def marks(self) -> Marks:
        """Return the open tile's clicks and strokes, of which the latest counts in each voxel."""
        # The last entry takes the points that are in no voxel.
        latest, clicks = np.full(len(self.tile.xyz) + 1, NO_CLASS), dict[int, int]()
        is_painted = np.zeros(len(latest), bool)
        for action in self.actions("click", "paint"):
            voxels = self.voxels_of(action)
            latest[voxels], is_painted[voxels] = self._class_of(action), action.do == "paint"
            if action.do == "click" and voxels[0] >= 0:
                clicks.pop(int(voxels[0]), None)
                clicks[int(voxels[0])] = self._class_of(action)
        standing = {voxel: number for voxel, number in clicks.items() if latest[voxel] == number}
        return Marks(standing, np.where(is_painted, latest, NO_CLASS)[:-1])

    def _class_of(self, action: Action) -> int:
        assert action.id is not None
        return self.class_of_id[action.id]

    @property
    def labels(self) -> Labels:
        """The labels of the open tile's voxels."""
        if self._labels is None:
            carried = [self._carried[n] for n in sorted(self._carried) if n != self.number]
            self._labels = self.learner.labels(self.marks(), carried)
        return self._labels

    def classes_of(self, frame: int) -> np.ndarray:
        """Return the class (N,) or `NO_CLASS` of each slot of a frame.

        A point that the user has set keeps its class, whatever has become of its voxel.
        """
        self.open(self.tiled.tile_of[frame])
        classes = np.append(self.labels.classes, NO_CLASS)[self.frame_voxels(frame)]
        for action in self.actions("click", "paint"):
            for at in (at for at in action.at if at.scan == self.tiled.names[frame]):
                classes[at.indices] = self._class_of(action)
        return classes

    def answers(self) -> dict[int, list[Action]]:
        """Return the answers to the random questions by their tiles, the first tile first."""
        by_tile = defaultdict(list)
        for action in (action for action in self.journal.done if action.do == "answer"):
            by_tile[self.tiled.tile_of[self.frame_of[action.at[0].scan]]].append(action)
        return dict(by_tile)
