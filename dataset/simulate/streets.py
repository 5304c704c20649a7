"""Random streets along the x axis, labelled with SemanticKITTI's ids."""

from pathlib import Path
from typing import Any

import numpy as np

from rangeseg.common import files
from rangeseg.common.streams import progress
from rangeseg.config import yaml_io
from rangeseg.config.load import load_config
from rangeseg.config.migrate import FORMAT
from rangeseg.dataset.scan import Scan
from rangeseg.dataset.simulate.rays import Solid, Vector, cast

CAR, TRUCK, PERSON, CYCLIST, ROAD, SIDEWALK, BUILDING = 10, 18, 30, 31, 40, 48, 50
FENCE, PLANT, TRUNK, TERRAIN, POLE, SIGN = 51, 70, 71, 72, 80, 81
# The easy streets have six classes, and lack the objects that resemble others.
EASY = {
    ROAD: "ground",
    BUILDING: "building",
    PLANT: "tree",
    POLE: "pole",
    CAR: "car",
    PERSON: "person",
}
MERGED = {SIDEWALK: ROAD, TERRAIN: ROAD, TRUNK: PLANT}
HARD = (
    CAR,
    TRUCK,
    PERSON,
    CYCLIST,
    ROAD,
    SIDEWALK,
    BUILDING,
    FENCE,
    PLANT,
    TRUNK,
    TERRAIN,
    POLE,
    SIGN,
)
INTENSITY = {ROAD: 0.2, CAR: 0.15, TRUCK: 0.2, PLANT: 0.42, TERRAIN: 0.38, POLE: 0.5, SIGN: 0.7}


class Street:
    """A random street as a list of solids."""

    def __init__(self, rng: np.random.Generator, hard: bool, least_lane: float = 3.5) -> None:
        self.rng, self.hard = rng, hard
        self.solids: list[Solid] = []
        self.lane = rng.uniform(least_lane, 6.5)
        self.add("box", (0, 0, -1), (100, self.lane, 1), ROAD)
        for side in (-1, 1):
            self.roadside(side)
        self.traffic()

    def add(self, shape: str, centre: Vector, half: Vector, label: int, **more: float) -> None:
        intensity = INTENSITY.get(label, 0.3) + self.rng.normal(0, 0.09 if self.hard else 0.03)
        label = label if self.hard else MERGED.get(label, label)
        self.solids.append(Solid(shape, centre, half, label, intensity, **more))

    def places(self, least: int, most: int, extent: float = 35) -> np.ndarray:
        return self.rng.uniform(-extent, extent, self.rng.integers(least, most + 1))

    def roadside(self, side: int) -> None:
        uniform = self.rng.uniform
        walk, garden, kerb = uniform(1.5, 3.5), uniform(2, 8), uniform(0.04, 0.15)
        edge = self.lane + walk
        self.add("box", (0, side * (edge - walk / 2), kerb - 1), (100, walk / 2, 1), SIDEWALK)
        self.add("box", (0, side * (edge + 40), kerb - 1), (100, 40, 1), TERRAIN, depth=0.1)
        x = -70.0
        while x < 70:
            half = (uniform(4, 11), uniform(4, 7), uniform(2, 7))
            centre = (x + half[0], side * (edge + garden + half[1] + uniform(0, 3)), half[2])
            self.add("box", centre, half, BUILDING, yaw=uniform(-6, 6), gaps=0.02)
            x += 2 * half[0] + uniform(0, 9)
        for x in self.places(2, 5):
            y, height, crown = (
                side * (edge + uniform(-0.5, garden - 1)),
                uniform(1.3, 2.4),
                uniform(1, 2.4),
            )
            radius = uniform(0.1 if self.hard else 0.18, 0.32)
            self.add("cylinder", (x, y, height / 2), (radius, radius, height / 2 + 0.3), TRUNK)
            centre = (x, y, height + crown * 0.8)
            self.add("ellipsoid", centre, (crown, crown, crown), PLANT, gaps=0.2, depth=0.7)
        for x in self.places(2, 4, 25):
            y, radius = side * (self.lane + uniform(0.2, walk)), uniform(0.07, 0.14)
            signed = self.hard and uniform() < 0.5
            height = uniform(1.7, 2.3) if signed else uniform(4, 7)
            self.add("cylinder", (x, y, height / 2), (radius, radius, height / 2), POLE)
            if signed:
                self.add("box", (x, y, height), (0.16, 0.38, 0.35), SIGN, yaw=uniform(-30, 30))
        for x in self.places(1, 4, 20):
            self.figure(x, side * (self.lane + uniform(0.3, walk)), kerb, PERSON)
        if self.hard:
            self.boundaries(side * edge)

    def boundaries(self, y: float) -> None:
        uniform = self.rng.uniform
        for x in self.places(1, 3):
            half = (uniform(2, 7), 0.06, uniform(0.5, 1.1))
            self.add("box", (x, y, half[2]), half, FENCE, gaps=uniform(0, 0.4))
        for x in self.places(1, 4):
            half = (uniform(0.5, 4), uniform(0.4, 0.9), uniform(0.4, 1))
            shape = "box" if uniform() < 0.5 else "ellipsoid"
            self.add(shape, (x, y + np.sign(y), half[2]), half, PLANT, gaps=0.1, depth=0.25)

    def figure(self, x: float, y: float, floor: float, label: int) -> None:
        size, yaw = self.rng.uniform(0.85, 1.1), self.rng.uniform(0, 180)
        for height, half in (
            (0.45, (0.15, 0.2, 0.5)),
            (1.15, (0.19, 0.29, 0.42)),
            (1.64, (0.11,) * 3),
        ):
            scaled = (half[0] * size, half[1] * size, half[2] * size)
            self.add("ellipsoid", (x, y, floor + height * size), scaled, label, yaw=yaw)

    def traffic(self) -> None:
        uniform = self.rng.uniform
        for x in np.arange(-39.0, 40, 6.5):
            for y in (1.1 - self.lane, self.lane - 1.1):
                draw, yaw = uniform(), uniform(-6, 6)
                if draw < 0.3:
                    length, width, body = uniform(1.8, 2.4), uniform(0.8, 0.95), uniform(0.3, 0.42)
                    self.add("box", (x, y, 0.22 + body), (length, width, body), CAR, yaw=yaw)
                    cabin = (length * uniform(0.6, 0.8), width, uniform(0.55, 0.8))
                    self.add(
                        "ellipsoid", (x - 0.2, y, 2 * body + 0.1), cabin, CAR, yaw=yaw, gaps=0.15
                    )
                elif self.hard and draw < 0.35:
                    half = (uniform(2.2, 3.1), uniform(0.95, 1.1), uniform(0.85, 1.4))
                    self.add("box", (x, y, 0.4 + half[2]), half, TRUCK, yaw=yaw)
                elif self.hard and draw < 0.41:
                    self.figure(x, y, 0.15, CYCLIST)
                    self.add("box", (x, y, 0.45), (0.85, 0.05, 0.42), CYCLIST, yaw=yaw, gaps=0.5)


def street_scan(seed: int | list[int], *, hard: bool = False, columns: int = 1024) -> Scan:
    rng = np.random.default_rng(seed)
    street = Street(rng, hard)
    origin = np.array([0, rng.uniform(-1, 1) * (street.lane - 3.3), 1.73])
    tilt, heading = (0.8, 25) if hard else (0.2, 8)
    attitude = (rng.normal(0, tilt), rng.normal(0, tilt), rng.normal(0, heading))
    return cast(street.solids, origin, attitude, columns, rng)


def write_frame(sequence: Path, frame: int, scan: Scan) -> None:
    """Write a scan and its labels into the folder of one of KITTI's sequences."""
    assert scan.intensity is not None and scan.labels is not None
    points = np.column_stack([scan.xyz, scan.intensity]).astype("<f4")
    files.write(sequence / "velodyne" / f"{frame:06d}.bin", points.tobytes())
    files.write(sequence / "labels" / f"{frame:06d}.label", scan.labels.astype("<u4").tobytes())


def write_streets(
    root: Path, train: int, valid: int, *, seed: int = 0, hard: bool = False, columns: int = 1024
) -> Path:
    """Write sequences 00 and 01, a new street for each scan. Returns their data file."""
    frames = [(s, frame) for s, count in enumerate((train, valid)) for frame in range(count)]
    for sequence, frame in progress(frames, len(frames), "simulating"):
        scan = street_scan([seed, sequence, frame], hard=hard, columns=columns)
        write_frame(root / "sequences" / f"{sequence:02d}", frame, scan)
    kitti = {entry.ids[0]: entry for entry in load_config(None, "semantic-kitti").data.classes}
    names = {0: "unlabeled"} | ({i: kitti[i].name for i in HARD} if hard else EASY)
    data: dict[str, Any] = {
        "format": FORMAT,
        "name": "simulated-streets",
        "root": ".",
        "split": {"train": [0], "valid": [1]},
        "classes": [kitti[i].plain() | {"name": name, "ids": [i]} for i, name in names.items()],
    }
    files.write(root / "data.yaml", "# Simulated scans.\n" + yaml_io.dump(data))
    return root / "data.yaml"
