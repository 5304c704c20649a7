"""A drive along a simulated street, in which a car and a person move."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from rangeseg.common import files
from rangeseg.dataset.image.cloud import rotation
from rangeseg.dataset.scan import Scan
from rangeseg.dataset.simulate.rays import MAX_RANGE, Solid, cast
from rangeseg.dataset.simulate.streets import CAR, PERSON, Street, write_frame

# In metres. The street repeats itself after this length.
PERIOD = 140
HEIGHT = 1.73
# In metres for each frame, of the oncoming car and of the person who walks along the road.
CAR_SPEED, PERSON_SPEED = -1.2, 0.4


def _shifted(solid: Solid, metres: float) -> Solid:
    return replace(solid, centre=(solid.centre[0] + metres, *solid.centre[1:]))


def drive_scans(
    seed: int, frames: int, *, step: float = 1, hard: bool = False, columns: int = 1024
) -> Iterator[tuple[Scan, np.ndarray]]:
    """Yield each labelled scan with its pose (4, 4). The sensor goes `step` metres a frame.

    A `hard` street has more classes, which are less easy to tell apart.
    """
    rng = np.random.default_rng(seed)
    street = Street(rng, hard, least_lane=6)
    standing = len(street.solids)
    street.add("box", (14, 2.2, 0.85), (2.1, 0.9, 0.65), CAR)
    street.figure(-8, -2.6, 0, PERSON)
    speeds = [0.0] * standing + [CAR_SPEED] + [PERSON_SPEED] * (len(street.solids) - standing - 1)
    for frame in range(frames):
        along = frame * step - 15
        position = np.array([along, 0.4 * np.sin(along / 9) - 0.4, HEIGHT])
        attitude = (rng.normal(0, 0.2), rng.normal(0, 0.2), 8 * np.cos(along / 9))
        solids = []
        for solid, speed in zip(street.solids, speeds, strict=True):
            ahead = (solid.centre[0] + speed * frame - along) % PERIOD
            for copy in (ahead, ahead - PERIOD):
                if abs(copy) < MAX_RANGE + solid.half[0]:
                    solids.append(_shifted(solid, along + copy - solid.centre[0]))
        pose = np.eye(4)
        pose[:3, :3], pose[:3, 3] = rotation(*attitude), position
        yield cast(solids, position, attitude, columns, rng), pose


def write_drive(folder: Path, scans: Iterator[tuple[Scan, np.ndarray]]) -> Path:
    """Write a drive as one of KITTI's sequences, with `velodyne`, `labels` and poses.txt."""
    lines = []
    for frame, (scan, pose) in enumerate(scans):
        write_frame(folder, frame, scan)
        lines.append(" ".join(f"{value:.9g}" for value in pose[:3].ravel()) + "\n")
    files.write(folder / "poses.txt", "".join(lines))
    return folder
