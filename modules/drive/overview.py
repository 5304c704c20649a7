"""A labelled drive seen from above, with its path, its labelled frames and its cuts."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from rangeseg.common.streams import spread
from rangeseg.dataset.geometry import heights_above_ground, moved
from rangeseg.dataset.image.cloud import Cloud
from rangeseg.dataset.poses.drive import Drive
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.drawing.pages import embedded
from rangeseg.modules.drawing.views import with_gaps_filled

# Nothing is known of how two segments lie to each other, so each of the longest has a picture.
MAX_PANELS = 12
MARGIN = 35
MIN_PIXEL, MAX_SIDE = 0.1, 2400
# What is higher above the ground is left out, since a ceiling or a tree would hide all below it.
MAX_HEIGHT = 2.5
MAX_PATH_POINTS = 2000


class Panel:
    """The picture of one segment. In each pixel, the highest point covers the others."""

    def __init__(self, drive: Drive, numbers: np.ndarray) -> None:
        self.numbers, self.enlargement = numbers, drive.levelling.enlargement
        path, places = drive.poses[numbers, :2, 3], drive.places[numbers, :2]
        # The picture is turned so that the segment runs from left to right, and is never mirrored.
        way = path[-1] - path[0]
        x, y = way / np.hypot(*way) if np.hypot(*way) > 1 else (1, 0)
        self.axes = np.array([[x, y], [y, -x]])
        seen = np.vstack([places, path]) @ self.axes.T
        self.corner, extent = seen.min(0) - MARGIN, np.ptp(seen, axis=0) + 2 * MARGIN
        self.pixel = max(MIN_PIXEL, extent.max() / MAX_SIDE)
        width, height = np.ceil(extent / self.pixel).astype(int)
        self.colours = np.zeros((height, width, 3), np.uint8)
        self.heights = np.full((height, width), -np.inf, np.float16)
        self.path = self.in_pixels(path.T).T

    def in_pixels(self, xy: np.ndarray) -> np.ndarray:
        """Turn world x and y (2, N), in metres, into the picture's columns and rows (2, N)."""
        return (np.einsum("ij,jn->in", self.axes, xy) - self.corner[:, None]) / self.pixel

    def paint(self, xy: np.ndarray, heights: np.ndarray, colours: np.ndarray) -> None:
        columns, rows = np.floor(self.in_pixels(xy)).astype(int)
        height, width = self.heights.shape
        shown = np.flatnonzero((rows >= 0) & (rows < height) & (columns >= 0) & (columns < width))
        shown = shown[np.argsort(heights[shown])]
        shown = shown[heights[shown] > self.heights[rows[shown], columns[shown]]]
        self.heights[rows[shown], columns[shown]] = heights[shown]
        self.colours[rows[shown], columns[shown]] = colours[shown]

    def picture(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the picture, cropped to its points and the path, and the path (n, 2) in it."""
        occupied = self.heights > -np.inf
        used = np.vstack([np.argwhere(occupied)[:, ::-1], self.path])
        first = np.maximum(used.min(0) - 20, 0).astype(int)
        last = (used.max(0) + 20).astype(int)
        crop = slice(first[1], last[1]), slice(first[0], last[0])
        return with_gaps_filled(self.colours[crop], occupied[crop], 2), self.path - first


class Overview:
    """Paints a drive's frames as they come, in memory that does not grow with their number."""

    def __init__(self, drive: Drive) -> None:
        self.drive = drive
        longest = np.argsort(-np.bincount(drive.segment), kind="stable")[:MAX_PANELS]
        self.panels = {
            int(segment): Panel(drive, np.flatnonzero(drive.segment == segment))
            for segment in sorted(longest)
        }

    def paint(self, ref: ScanRef, cloud: Cloud, colours: np.ndarray, has_label: np.ndarray) -> None:
        """Draw a frame's points, with their `colours` (N, 3), into its segment's picture."""
        number = self.drive.index_of[ref]
        if panel := self.panels.get(int(self.drive.segment[number])):
            xyz = self.drive.levelling.points(cloud)
            heights = heights_above_ground(xyz)
            low = heights < MAX_HEIGHT * panel.enlargement**0.5
            xy = moved(self.drive.poses[number], xyz[:, low].astype(float))[:2]
            shown = np.flatnonzero(cloud.valid.numpy())[low]
            # A point without a label covers none that has one.
            panel.paint(xy, np.where(has_label[shown], heights[low], -100), colours[shown])

    def summary(self, labelled: Collection[ScanRef], proposed: Sequence[int]) -> dict[str, Any]:
        """Return the pictures from above, with the path and the marked frames, for the HTML."""
        drive = self.drive
        kinds = dict.fromkeys([*drive.cuts, *(cut - 1 for cut in drive.cuts)], "cut")
        marks = [
            *kinds.items(),
            *((number, "proposed") for number in proposed),
            *((drive.index_of[ref], "labelled") for ref in labelled),
        ]
        return {
            "panels": [self._shown(panel, marks) for panel in self.panels.values()],
            "segments": int(drive.segment[-1]) + 1,
            "cuts": [drive.refs[number].id for number in drive.cuts],
            "kinds": {kind for _, kind in marks},
        }

    def _shown(self, panel: Panel, marks: list[tuple[int, str]]) -> dict[str, Any]:
        picture, path = panel.picture()
        refs, (first, last) = self.drive.refs, panel.numbers[[0, -1]]
        travelled = self.drive.travelled[last] - self.drive.travelled[first]
        return {
            "picture": embedded(picture),
            "height": picture.shape[0],
            "width": picture.shape[1],
            "metres_across": picture.shape[1] * panel.pixel / panel.enlargement,
            "metres_driven": travelled / panel.enlargement,
            "first": refs[first].id,
            "last": refs[last].id,
            "frames": len(path),
            "path": [*spread(path.tolist(), MAX_PATH_POINTS), path[-1].tolist()],
            "marks": [
                (kind, refs[number].id, *path[number - first])
                for number, kind in marks
                if first <= number <= last
            ],
        }
