"""Scenes that move along with the sensor, as scans (N, 4) with their ids (N,)."""

import numpy as np

ROAD, WALL, CABINET, VEHICLE = 40, 50, 99, 10
LORRIES = [((1, side * 3.6, 0), (6, 1.25, 1.7)) for side in (-1, 1)]


def with_boxes(rays, ranges, labels, boxes, label):
    """Put boxes, each a centre and half sizes, in the way of unit rays (N, 3)."""
    rays = np.where(rays == 0, 1e-12, rays)
    for centre, half in boxes:
        ends = np.array([np.subtract(centre, half), np.add(centre, half)])[:, None] / rays
        enter, leave = ends.min(0).max(1), ends.max(0).min(1)
        hit = (enter > 0) & (enter <= leave) & (enter < ranges)
        ranges, labels = np.where(hit, enter, ranges), np.where(hit, label, labels)
    return ranges, labels


def between_lorries(xyz):
    """The points (N, 3) with a lorry on each side of the sensor, which drives along x."""
    ranges = np.linalg.norm(xyz, axis=1)
    rays = xyz / np.maximum(ranges, 1e-9)[:, None]
    return rays * with_boxes(rays, ranges, 0 * ranges, LORRIES, 1)[0][:, None]


def scan_of(scene, along, seed, columns=540):
    rng = np.random.default_rng(seed)
    up, turn = np.meshgrid(
        np.radians(np.linspace(-25, 15, 32)), (np.arange(columns) + rng.random()) / columns * 6.283
    )
    rays = np.stack([np.cos(up) * np.cos(turn), np.cos(up) * np.sin(turn), np.sin(up)], -1)
    rays = rays.reshape(-1, 3)
    height, width, top, spacing = {
        "tunnel": (1.8, 5, 3.2, 25),
        "corridor": (0.6, 1.2, 2, 6),
        "motorway": (1.8, 7, -1, 0),
    }[scene]
    ranges, labels = np.full(len(rays), 80.0), np.zeros(len(rays), int)
    walls = [((0, side * (width + 0.1), top / 2 - 1), (200, 0.1, top / 2 + 1)) for side in (-1, 1)]
    parts = {ROAD: [((0, 0, -height - 1), (200, 200, 1))], WALL: walls}
    if spacing:
        walls.append(((0, 0, top + 1), (200, width, 1)))
        places = np.arange(-100, 150, spacing) - along
        parts[CABINET] = [((x, width - 0.15, 0.9 - height), (0.4, 0.15, 0.6)) for x in places]
    else:
        parts[VEHICLE] = [((8, 3.5, -0.9), (2.2, 0.9, 0.75)), ((-6, -3.5, 0), (6, 1.25, 1.6))]
    for label, boxes in parts.items():
        ranges, labels = with_boxes(rays, ranges, labels, boxes, label)
    xyz = rays * (ranges + rng.normal(0, 0.02, len(rays)))[:, None]
    return np.c_[xyz, rng.random(len(rays))][ranges < 80].astype("f4"), labels[ranges < 80]
