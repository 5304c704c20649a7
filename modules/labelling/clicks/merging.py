"""Merging a tile's key frames into voxels, with all that the frames and the model say of each.

The model tells the ground from what stands on it far better than a height does: the foot of a
barrier and a grassy bank are equally high. So no voxel holds both.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rangeseg.common.streams import in_threads
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.geometry import FreeSpace, connected, heights_above_ground, moved
from rangeseg.modules.drive.frame import GROUND_THICKNESS, OBJECT_BOX, VOXEL
from rangeseg.modules.inference.labeller import Labeller
from rangeseg.modules.inference.predictor import LabelledScan
from rangeseg.modules.labelling.clicks.groups import highest, in_cubes, lowest, means
from rangeseg.modules.labelling.page.tiles import TiledDrive, intensity_of

# In metres. Nothing that is higher above the ground is taken to move.
MAX_MOVING_HEIGHT = 3.5


class Sightings(NamedTuple):
    """What one frame, or several in a row, have seen in m voxels."""

    points: np.ndarray  # (m,): how many
    xyz: np.ndarray  # (m, 3), in the tile's coordinates
    is_ground: np.ndarray  # (m,)
    votes: np.ndarray  # (m, K): the probabilities of the model's classes
    height: np.ndarray  # (m,), above the ground
    log_range: np.ndarray  # (m,)
    intensity: np.ndarray  # (m,)
    # (m, 3): the length, top and bottom of its cluster in that frame, where no motion smears it.
    cluster: np.ndarray


@dataclass(frozen=True)
class Voxels:
    """A tile's V voxels. `seen` has their means over all frames."""

    seen: Sightings
    frames: np.ndarray  # (V,): how many have seen it
    motion: np.ndarray  # (V,): the share of the frames whose rays have passed through it
    # (V, 2): the mean and the deviation of its intensity, on a scale that suits any sensor.
    brightness: np.ndarray
    of_slot: np.ndarray  # the voxel of each of the key frames' slots in turn, or -1
    slots: np.ndarray  # how many each key frame has


def sense(tiled: TiledDrive, frames: Sequence[int], labeller: Labeller) -> Iterator[LabelledScan]:
    """Let the model label these frames. An exported one gives its best class alone."""
    predictor = labeller.predictor(["probabilities" if labeller.model.weights else "confidence"])
    for result in predictor.label([tiled.drive.refs[frame] for frame in frames], None):
        if result.probabilities is None:
            count = labeller.classes.count
            votes = np.eye(count + 1, count, dtype=np.float32)[result.classes]
            result = result._replace(probabilities=votes * (np.c_[result.confidence] > 0))
        yield result


def ground_of(votes: np.ndarray, height: np.ndarray, classes: ClassMap) -> np.ndarray:
    """Mask the ground (n,) by the model's `votes` (n, K), or if it has no say by the `height`."""
    has_a_say = votes.any(1) & classes.is_ground.any()
    return np.where(has_a_say, votes[:, classes.is_ground].sum(1) > 0.5, height < GROUND_THICKNESS)


def _sight(
    result: LabelledScan, tiled: TiledDrive, classes: ClassMap
) -> tuple[Sightings, np.ndarray, FreeSpace]:
    """Return what one frame sees, each slot's row (N,) in that or -1, and its free space."""
    valid, upright = result.cloud.valid.numpy(), tiled.drive.levelling.points(result.cloud)
    xyz = moved(tiled.pose(tiled.drive.index_of[result.ref]), upright).T
    votes, height = np.asarray(result.probabilities)[valid], heights_above_ground(upright)
    is_ground = ground_of(votes, height, classes)

    rows = np.full(len(valid), -1, np.int32)
    rows[valid] = voxel = in_cubes(xyz / VOXEL, is_ground)
    values = xyz, is_ground, votes, height, np.linalg.norm(upright, axis=0)
    xyz, ground, votes, height, distance = (means(voxel, each) for each in values)
    intensity = means(voxel, intensity_of(result.scan)[valid])

    standing, cluster = np.flatnonzero(ground == 0), np.zeros((len(xyz), 3), np.float32)
    (x, y, _), up = xyz[standing].T, height[standing]
    group = connected(xyz[standing].T / OBJECT_BOX)
    length = np.hypot(*(highest(group, axis) - lowest(group, axis) for axis in (x, y)))
    cluster[standing] = np.c_[np.log(length + VOXEL), highest(group, up), lowest(group, up)][group]
    count = np.bincount(voxel)
    seen = Sightings(count, xyz, ground > 0, votes, height, np.log(distance), intensity, cluster)
    return seen, rows, FreeSpace(upright)


def merge(tiled: TiledDrive, frames: list[int], labeller: Labeller) -> Voxels:
    """Let the model label these frames of one tile, and merge them."""
    results = sense(tiled, frames, labeller)
    by_frame = in_threads(lambda result: _sight(result, tiled, labeller.classes), results, 1)
    parts, rows, free_spaces = zip(*by_frame, strict=True)
    # An empty tile gets one voxel that has no points, so that nothing after this need care.
    filler = Sightings(*(np.ones((1, *values.shape[1:]), values.dtype) for values in parts[0]))
    parts = parts if any(len(part.points) for part in parts) else (*parts, filler)
    every = Sightings(*map(np.concatenate, zip(*parts, strict=True)))

    voxel = in_cubes(every.xyz / VOXEL, every.is_ground)
    merged = Sightings(
        np.bincount(voxel, every.points), *(means(voxel, v, every.points) for v in every[1:])
    )
    merged = merged._replace(is_ground=merged.is_ground > 0.5)
    seen_by, passed = np.bincount(voxel), np.zeros(len(merged.points))
    low = np.flatnonzero(~merged.is_ground & (merged.height < MAX_MOVING_HEIGHT))
    places = merged.xyz[low].T.copy()
    for frame, free_space in zip(frames, free_spaces, strict=True):
        passed[low] += free_space.holds(moved(np.linalg.inv(tiled.pose(frame)), places))

    brightness = _brightness(every)
    mean, square = means(voxel, np.c_[brightness, brightness**2], every.points).T
    starts = np.cumsum([0, *(len(part.points) for part in parts)])
    voxel_or_none = np.append(voxel, -1).astype(np.int32)
    of_slot = [voxel_or_none[np.where(r < 0, -1, r + starts[i])] for i, r in enumerate(rows)]
    return Voxels(
        seen=merged,
        frames=seen_by,
        motion=passed / (passed + seen_by + 1),
        brightness=np.c_[mean, np.sqrt((square - mean**2).clip(0))],
        of_slot=np.concatenate(of_slot),
        slots=np.array(list(map(len, rows))),
    )


def _brightness(seen: Sightings) -> np.ndarray:
    """Return the intensities (m,) on a logarithmic scale with a deviation of 1.

    On the ground they depend on the beam and its angle, so there each range has the mean 0.
    """
    lit = seen.intensity[seen.intensity > 0]
    if not len(lit):
        return np.zeros_like(seen.intensity)
    levels = np.log(seen.intensity / np.median(lit) + 0.2)
    levels /= max(levels.std(), 1e-3)
    bands = (seen.log_range.clip(0) * 12).astype(int)
    weights = seen.points * seen.is_ground
    usual = np.bincount(bands, levels * weights) / np.bincount(bands, weights).clip(1)
    return levels - usual[bands] * seen.is_ground
