"""One tile as the learner and the page need it, and the voxel that any frame's point lies in."""

from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

import numpy as np
import scipy

from rangeseg import __version__
from rangeseg.common.array_cache import load_arrays, save_arrays
from rangeseg.common.streams import cores
from rangeseg.modules.inference.labeller import Labeller
from rangeseg.modules.labelling.clicks.features import costs_of, features_of
from rangeseg.modules.labelling.clicks.groups import means
from rangeseg.modules.labelling.clicks.merging import merge
from rangeseg.modules.labelling.clicks.segments import cut
from rangeseg.modules.labelling.page.tiles import TiledDrive

# In metres. A point that no key frame has seen this near may be of something that has moved there.
# It takes the label of what moves within the second distance, or else of anything within the third.
SAME_PLACE, MOVED, FURTHEST = 0.4, 5, 3
ALL = slice(None)


@dataclass(frozen=True)
class Tile:
    """The V voxels and S segments of some key frames. It holds nothing that the user has done."""

    xyz: np.ndarray  # (V, 3)
    is_ground: np.ndarray  # (V,)
    moves: np.ndarray  # (V,)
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
            moves=voxels.motion > 0.5,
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
    def _trees(self) -> list[tuple[np.ndarray, "scipy.spatial.KDTree"]]:
        """All voxels and those that move, each with a tree for searching them."""
        parts = np.arange(len(self.xyz)), np.flatnonzero(self.moves)
        return [(v, scipy.spatial.KDTree(self.xyz[v], balanced_tree=False)) for v in parts]

    def voxels_of(
        self, frame: int, tiled: TiledDrive, slots: np.ndarray | slice = ALL
    ) -> np.ndarray:
        """Return the voxel whose label each of these `slots` of a frame takes, or -1."""
        if frame in self.frames:
            place = self.frames.searchsorted(frame)
            return self.voxel_of[self.starts[place] : self.starts[place + 1]][slots]
        cloud = tiled.drive.reader.cloud(tiled.drive.refs[frame], labelled=False)
        valid = cloud.valid.numpy()
        xyz = tiled.placed(frame, cloud).T[(valid.cumsum() - 1)[slots][valid[slots]]]
        voxels, (every, moving) = np.full(len(xyz), -1), self._trees
        for (among, tree), within in ((every, SAME_PLACE), (moving, MOVED), (every, FURTHEST)):
            left = np.flatnonzero(voxels < 0)
            nearest = tree.query(xyz[left], distance_upper_bound=within, workers=cores())[1]
            voxels[left] = np.append(among, -1)[nearest]
        of_slot = np.full(len(valid[slots]), -1, np.int32)
        of_slot[valid[slots]] = voxels
        return of_slot

    def across_the_ground(self, voxel: int, within: float) -> int | None:
        """Return the nearest ground voxel to one that is no ground, or the other way round."""
        near = np.array(self._trees[0][1].query_ball_point(self.xyz[voxel], within))
        near = near[self.is_ground[near] != self.is_ground[voxel]]
        distances = np.linalg.norm(self.xyz[near] - self.xyz[voxel], axis=1)
        return int(near[distances.argmin()]) if len(near) else None
