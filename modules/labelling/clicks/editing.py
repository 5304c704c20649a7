"""The page's side of `label`: its dots and their colours, and its requests as actions."""

from base64 import b64decode
from itertools import pairwise
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, StringConstraints, ValidationError

from rangeseg.common.errors import UserError, reading
from rangeseg.config.data import NO_LABEL
from rangeseg.dataset.geometry import distinct, voxel_keys
from rangeseg.modules.labelling.clicks.checking import Tally, next_question, on_accuracy
from rangeseg.modules.labelling.clicks.journal import Action, Points
from rangeseg.modules.labelling.clicks.session import Session, with_class_actions
from rangeseg.modules.labelling.page.scene import SET_BY_USER, Colours, Dots, Place, Scene
from rangeseg.modules.labelling.page.tiles import intensity_of

MAX_NAME = 100
# The page is told of so many doubtful places, which are cubes of this many metres.
DOUBTFUL_PLACES, PLACE_METRES = 20, 4


class Request(BaseModel):
    """What the page sends for one action."""

    do: Literal["click", "paint", "answer", "class", "undo", "redo"]
    id: int | None = None  # a class without one is new
    dot: int = -1  # of a click
    dots: str = ""  # of a brush or a lasso: a bit for each dot, in base 64
    question: int = -1  # the number of the one that is answered
    name: Annotated[str, StringConstraints(strip_whitespace=True, max_length=MAX_NAME)] = ""


class Editing(Scene):
    """A session behind the page."""

    def __init__(self, title: str, session: Session) -> None:
        self.title, self.session = title, session
        self.tiled, self.classes = session.tiled, session.classes
        self.first_tile = session.latest_tile
        self.modes = ["class", "doubt", "intensity", "height"]

    def _slots(self, place: Place) -> np.ndarray:
        """Open the place's tile, and return the voxel (N,) of each slot of its frame, or -1."""
        self.session.open(place.tile)
        if place.frame is None:  # each voxel is its own dot
            return np.arange(len(self.session.tile.xyz))
        return self.session.frame_voxels(place.frame)

    def _voxels(self, place: Place) -> np.ndarray:
        """Return the voxel (n,) of each of the place's dots."""
        voxels = self._slots(place)
        return voxels[voxels >= 0]

    def state(self, place: Place) -> dict[str, Any]:
        session = self.session
        session.open(place.tile)
        editing = {
            "canUndo": bool(session.journal.done),
            "canRedo": bool(session.journal.undone),
            "marks": sum(action.do in ("click", "paint") for action in session.journal.done),
            "accuracy": on_accuracy([Tally.of(session)]),
            "doubtful": self._doubtful(),
        }
        return super().state(place) | {"editing": editing}

    def _doubtful(self) -> list[list[float]]:
        """Return a doubtful voxel of each of the places in which most points are in doubt."""
        tile = self.session.tile
        voxels = np.empty(len(tile.points), int)  # one of each segment
        voxels[tile.segment_of] = np.arange(len(tile.segment_of))
        worth = self.session.labels.doubt[voxels] ** 3 * np.sqrt(tile.points)
        _, cube_of = distinct(voxel_keys(tile.xyz[voxels].T / PLACE_METRES))
        cubes = np.bincount(cube_of, worth).argsort()[::-1][:DOUBTFUL_PLACES]
        best = [np.where(cube_of == cube, worth, -1).argmax() for cube in cubes]
        return tile.xyz[voxels[best]].tolist()

    def dots(self, place: Place) -> Dots:
        slots, tile, drive = self._slots(place), self.session.tile, self.tiled.drive
        if place.frame is None:
            return Dots(tile.xyz, tile.intensity, tile.height)
        scan, cloud = drive.reader.scan_and_cloud(drive.refs[place.frame], labelled=False)
        xyz = self.tiled.placed(place.frame, cloud).T[slots[cloud.valid.numpy()] >= 0]
        ground = (tile.xyz[:, 2] - tile.height)[slots[slots >= 0]]
        return Dots(xyz, intensity_of(scan)[slots >= 0], xyz[:, 2] - ground)

    def colours(self, place: Place) -> Colours:
        voxels, labels = self._voxels(place), self.session.labels
        classes = labels.classes
        if place.frame is not None:
            classes = self.session.classes_of(place.frame)[self._slots(place) >= 0]
        return Colours(classes, labels.doubt[voxels], labels.is_set[voxels] * SET_BY_USER)

    def _checked_dot(self, place: Place, dot: int) -> int:
        """Return the voxel of a dot, or refuse its number."""
        if not 0 <= dot < len(voxels := self._voxels(place)):
            raise UserError("there is no such point here.")
        return int(voxels[dot])

    def taken_by(self, place: Place, dot: int, raw_id: int | None) -> np.ndarray:
        session, voxel = self.session, self._checked_dot(place, dot)
        number = None if raw_id is None else session.class_of_id.get(raw_id)
        taken = session.learner.taken_by(voxel, number, session.marks(), session.labels)
        return taken[self._voxels(place)]

    def question(self, place: Place) -> dict[str, Any]:
        self.session.open(place.tile)
        return next_question(self.session)._asdict()

    def act(self, place: Place, request: bytes) -> Place:
        try:
            wanted = Request.model_validate_json(request)
        except ValidationError as error:
            fault = error.errors()[0]
            raise UserError(f"{' '.join(map(str, fault['loc']))}: {fault['msg']}.") from error
        session, journal = self.session, self.session.journal
        if wanted.do in ("undo", "redo"):
            if not (latest := (journal.done if wanted.do == "undo" else journal.undone)[-1:]):
                return place
            # What is taken back in another tile is shown there.
            tile = session.tile_of(latest[0])
            place = place if tile is None or tile == place.tile else self.checked(tile, None)
        session.open(place.tile)
        session.add([self._action(place, wanted)])
        self.classes, self.first_tile = session.classes, place.tile
        return place

    def _action(self, place: Place, wanted: Request) -> Action:
        session, needs_class = self.session, wanted.do in ("click", "paint")
        if (needs_class or wanted.id is not None) and wanted.id not in session.class_of_id:
            raise UserError("there is no such class. Choose one first.")
        match wanted.do:
            case "class":
                return self._class_action(wanted)
            case "answer":
                if (question := next_question(session)).number != wanted.question:
                    raise UserError("that point has been answered already.")
                at = [session.point(question.frame, question.point)]
            case "click":
                self._checked_dot(place, wanted.dot)
                masks = self._masks(place, np.arange(len(self._voxels(place))) == wanted.dot)
                at = [session.point(frame, int(masks[frame].argmax())) for frame in masks][:1]
            case "paint":
                with reading("the request"):
                    bits = np.unpackbits(np.frombuffer(b64decode(wanted.dots), np.uint8))
                    count = len(self._voxels(place))
                    chosen = bits.reshape(-(-count // 8) * 8)[:count].view(bool)
                names, masks = self.tiled.names, self._masks(place, chosen)
                at = [Points.of_mask(names[f], session.key_of(f), masks[f]) for f in masks]
            case _:
                return Action(do=wanted.do)
        if not at:
            raise UserError("there is no point there.")
        return Action(do=wanted.do, id=wanted.id, at=at)

    def _masks(self, place: Place, chosen: np.ndarray) -> dict[int, np.ndarray]:
        """Return a mask (N,) for each frame that has points in the `chosen` dots (n,)."""
        tile = self.session.tile
        if place.frame is None:
            of_slots = np.append(chosen, False)[tile.voxel_of]
            parts = (of_slots[start:end] for start, end in pairwise(tile.starts))
            masks = dict(zip(tile.frames.tolist(), parts, strict=True))
        else:
            masks = {place.frame: self._slots(place) >= 0}
            masks[place.frame][masks[place.frame]] = chosen
        return {frame: mask for frame, mask in masks.items() if mask.any()}

    def _class_action(self, wanted: Request) -> Action:
        """Return the action that adds or renames a class, and refuse a name that is not free."""
        session = self.session
        taken = {
            entry.name.lower()
            for entry in session.config.data.classes
            if wanted.id not in entry.ids
        }
        if not wanted.name or wanted.name.lower() in taken:
            raise UserError("a class needs a name that no other has.")
        free = next(i for i in range(1, NO_LABEL) if i not in session.class_of_id)
        action = Action(do="class", id=free if wanted.id is None else wanted.id, name=wanted.name)
        with_class_actions(session.config, [action])  # which refuses too many classes
        return action
