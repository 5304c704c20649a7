"""One tile as the learner and the page need it, and the voxel that any frame's point lies in."""

from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

import numpy as np
import scipy

from rangeseg import __version__
from rangeseg.common.array_cache import load_arrays, save_arrays
from rangeseg.common.streams import cores
from rangeseg.dataset.geometry import heights_above_ground
from rangeseg.modules.drive.frame import VOXEL
from rangeseg.modules.inference.labeller import Labeller
from rangeseg.modules.labelling.clicks.features import costs_of, features_of
from rangeseg.modules.labelling.clicks.groups import in_cubes, means
from rangeseg.modules.labelling.clicks.merging import ground_of, merge, sense
from rangeseg.modules.labelling.clicks.segments import cut, with_side
from rangeseg.modules.labelling.page.tiles import TiledDrive

# In metres. A point of another frame takes the label of the nearest voxel that is at most so far.
FURTHEST = 5


@dataclass(frozen=True)
class Tile:
    """The V voxels and S segments of some key frames. It holds nothing that the user has done."""

    xyz: np.ndarray  # (V, 3)
    is_ground: np.ndarray  # (V,)
    height: np.ndarray  # (V,)
    intensity: np.ndarray  # (V,)
    segment_of: np.ndarray  # (V,)
    frames: np.ndarray  # the key frames' numbers in the drive
    starts: np.ndarray  # where each one's slots begin in `voxel_of`, and where the last one's end
    voxel_of: np.ndarray  # for each slot of those, or -1
    points: np.ndarray  # (S,): how many
    votes: np.ndarray  # (S, K): the probabilities of the model's classes
    features: np.ndarray  # (S, F)
    links: np.ndarray  # (2, E)
    costs: np.ndarray  # (E,)

    @classmethod
    def of(cls, tiled: TiledDrive, number: int, labeller: Labeller, cache: Path) -> "Tile":
        """Return the drive's tile of that `number` from the folder `cache`, or else make it."""
        frames, path = tiled.key_frames(number), cache / f"tile-{number}.npz"
        key = repr(
            [__version__, tiled.drive.digest, frames, labeller.model.digest, labeller.config]
        )
        if arrays := load_arrays(path, key):
            return cls(*(arrays[field.name] for field in fields(cls)))
        voxels = merge(tiled, frames, labeller)
        seen, segments = voxels.seen, cut(voxels)
        tile = cls(
            xyz=seen.xyz,
            is_ground=seen.is_ground,
            height=seen.height,
            intensity=seen.intensity,
            segment_of=segments.of_voxel,
            frames=np.array(frames),
            starts=np.cumsum([0, *voxels.slots]),
            voxel_of=voxels.of_slot,
            points=np.bincount(segments.of_voxel, seen.points),
            votes=means(segments.of_voxel, seen.votes, np.sqrt(seen.points)),
            features=features_of(voxels, segments, tiled.path(number)),
            links=segments.links,
            costs=costs_of(voxels, segments),
        )
        if len(frames) > 1:  # a single scan is quick to make again
            save_arrays(path, key, **vars(tile))
        return tile

    @cached_property
    def _tree(self) -> "scipy.spatial.KDTree":
        return scipy.spatial.KDTree(with_side(self.xyz, self.is_ground), balanced_tree=False)

    def voxels_of(self, frame: int, tiled: TiledDrive, labeller: Labeller) -> np.ndarray:
        """Return the voxel (N,) whose label each slot of a frame takes, or -1."""
        if frame in self.frames:
            place = self.frames.searchsorted(frame)
            return self.voxel_of[self.starts[place] : self.starts[place + 1]]
        (result,) = sense(tiled, [frame], labeller)
        valid, xyz = result.cloud.valid.numpy(), tiled.placed(frame, result.cloud).T
        votes = np.asarray(result.probabilities)[valid]
        height = heights_above_ground(tiled.drive.levelling.points(result.cloud))
        is_ground = ground_of(votes, height, labeller.classes)
        # The points of one small cube get the same answer, and are searched for only once.
        cube = in_cubes(xyz / (VOXEL / 2), is_ground)
        places = with_side(means(cube, xyz), means(cube, is_ground))
        distances, nearest = self._tree.query(
            places, distance_upper_bound=FURTHEST, workers=cores()
        )
        of_slot = np.full(len(valid), -1, np.int32)
        of_slot[valid] = np.where(distances < np.inf, nearest, -1)[cube]
        return of_slot

    def across_the_ground(self, voxel: int, within: float) -> int:
        """Return the nearest ground voxel to one that is no ground, the other way round, or -1."""
        across = with_side(self.xyz[[voxel]], ~self.is_ground[[voxel]])[0]
        distance, nearest = self._tree.query(across, distance_upper_bound=within)
        return int(nearest) if distance < np.inf else -1
