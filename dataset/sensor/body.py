"""The body of the vehicle or robot that carries a sensor, from scans of several places."""

from collections.abc import Sequence

import numpy as np
import scipy

from rangeseg.config.sensor import MAX_BODY_BOXES
from rangeseg.dataset.sensor.ground import fit_ground
from rangeseg.dataset.sensor.rays import directions

# In metres. The body lies within this of the sensor, and at most so far above it.
REACH, ABOVE = 3.2, 0.6
VOXEL, MARGINS = 0.1, np.array([0.15, 0.15, 0.05])
# A box is cut in two if both together keep less than this share of its volume.
WORTH_A_CUT = 0.8
MIN_PLACES = 5
# A part of the body is where this share of the scans has a return. It reaches as far as the second
# share does, since a driver that undoes the vehicle's motion smears it.
ALWAYS, OFTEN = 0.8, 0.25
# Two scans are of different places if the range differs by a tenth in this share of the directions.
OTHER_PLACE = 0.25


def _of_different_places(scans: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Leave out the scans (3, n) that show what an earlier one does, as during a stop."""
    kept: list[np.ndarray] = []
    views: list[np.ndarray] = []
    for xyz in scans:
        azimuth, elevation, distance = directions(xyz[:, :: xyz.shape[1] // 20_000 | 1])
        view, cells = np.zeros((91, 91)), (azimuth / 4 + 45, elevation / 2 + 45)
        np.maximum.at(view, tuple(np.array(cells, int)), distance)
        # The near ground looks the same everywhere.
        is_far = view > np.median(view[view > 0] if view.any() else 0)
        changes = [np.abs(view - other)[is_far] > view[is_far] / 10 for other in views]
        if is_far.any() and all(changed.mean() > OTHER_PLACE for changed in changes):
            kept.append(xyz)
            views.append(view)
    return kept


def find_body(scans: Sequence[np.ndarray]) -> list[list[float]]:
    """Return boxes round whatever stays beside the sensor in scans (3, n), and is not the ground.

    A box is its least x, y and z, and then its greatest. Too few places give none.
    """
    scans = _of_different_places(scans)
    if len(scans) < MIN_PLACES or not (ground := fit_ground(np.hstack(scans))):
        return []
    side, lowest = round(2 * REACH / VOXEL), min(0.25, ground.depth / 2) - ground.depth
    counts, nears = np.zeros((side,) * 3), []
    for xyz in scans:
        near = xyz[:, np.abs(xyz).max(0) < REACH - VOXEL / 2]
        nears.append(near[:, (lowest < ground.up @ near) & (ground.up @ near < ABOVE)])
        grid = np.zeros(counts.shape, bool)
        grid[_voxels(nears[-1])] = True
        counts += scipy.ndimage.maximum_filter(grid, 3)
    numbers, _ = scipy.ndimage.label(counts >= max(2, OFTEN * len(scans)), np.ones((3, 3, 3)))
    points = np.unique(np.hstack(nears).round(2), axis=1)
    part_of = numbers[_voxels(points)]
    parts = [points[:, part_of == n] for n in np.unique(numbers[counts >= ALWAYS * len(scans)])]
    # A wall beside a straight drive stays too, but goes on beyond the reach.
    parts = [part for part in parts if part.size and np.abs(part).max() < REACH - 2 * VOXEL]
    if len(parts) > MAX_BODY_BOXES:
        return []
    tight = (piece for part in parts for piece in _tight_pieces(part, MAX_BODY_BOXES // len(parts)))
    return [np.r_[p.min(1) - MARGINS, p.max(1) + MARGINS].round(2).tolist() for p in tight]


def _voxels(xyz: np.ndarray) -> tuple[np.ndarray, ...]:
    return tuple(((xyz + REACH) / VOXEL).astype(int))


def _tight_pieces(xyz: np.ndarray, most: int) -> list[np.ndarray]:
    """Cut points (3, n) into at `most` so many pieces, wherever that shrinks their boxes much."""

    def volumes(points: np.ndarray) -> np.ndarray:
        """Return the volume (n,) of the box round the first point, the first two, and so on."""
        extents = np.maximum.accumulate(points, 1) - np.minimum.accumulate(points, 1)
        return (extents.T + 2 * MARGINS).prod(1)

    best, pieces = WORTH_A_CUT * volumes(xyz)[-1], [xyz]
    for axis in range(3 if min(most, xyz.shape[1]) > 1 else 0):
        points = xyz[:, xyz[axis].argsort()]
        totals = volumes(points)[:-1] + volumes(points[:, ::-1])[-2::-1]
        if totals.min() < best:
            best, pieces = totals.min(), np.hsplit(points, [totals.argmin() + 1])
    if len(pieces) == 1:
        return pieces
    return [piece for half in pieces for piece in _tight_pieces(half, most // 2)]


def on_body(boxes: Sequence[Sequence[float]]) -> str:
    """Return a sentence for the user on the body that has been found."""
    x, y, _ = np.ptp(np.reshape(boxes, (-1, 3)), axis=0)
    return f"the carrier's body is masked, and spans {x:.1f} x {y:.1f} m"
