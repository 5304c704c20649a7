"""The transform that puts any sensor's scans upright, and at the size of a street."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from rangeseg.common.errors import UserError
from rangeseg.common.streams import spread
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.geometry import moved
from rangeseg.dataset.image.cloud import Cloud, rotation, to_cloud
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import Scan, ScanRef
from rangeseg.dataset.sensor.ground import fit_ground, levelling

SAMPLE_SCANS, SAMPLE_POINTS = 5, 25_000
# In degrees. A smaller tilt may be the road's own.
MIN_TILT = 5
# In a street, half of the returns are further away than this. In a room they are nearer.
STREET_RANGE = 6
MAX_ENLARGEMENT = 2.5


@dataclass(frozen=True)
class Levelling:
    """The transforms (4, 4) that turn a drive's clouds upright, and enlarge a small scene."""

    of_clouds: np.ndarray  # from the network's frame
    of_files: np.ndarray  # from the frame of the scans' files, in metres
    enlargement: float
    middle: np.ndarray  # (3,): of what the sensor sees, which is ahead of one that looks forward

    @classmethod
    def measure(cls, refs: Sequence[ScanRef], reader: Reader) -> Self:
        """Measure the ground's tilt and the scene's size on a few of the scans."""
        samples = []
        for ref in spread(list(refs), SAMPLE_SCANS):
            with suppress(UserError):  # whoever labels that scan reports it
                cloud = reader.cloud(ref, labelled=False)
                samples.append(cloud.points[:3].numpy()[:, cloud.valid.numpy()])
        samples = [xyz for xyz in samples if xyz.size] or [np.array([[0], [0], [STREET_RANGE]])]

        of_clouds, mount = np.eye(4), np.eye(4)
        grounds = sorted(filter(None, map(fit_ground, samples)), key=lambda ground: ground.tilt)
        if 2 * len(grounds) > len(samples) and grounds[len(grounds) // 2].tilt > MIN_TILT:
            of_clouds[:3, :3] = rotation(*levelling(grounds[len(grounds) // 2].up))
        usual_range = np.median([np.median(np.linalg.norm(xyz, axis=0)) for xyz in samples])
        enlargement = float(np.clip(STREET_RANGE / usual_range, 1, MAX_ENLARGEMENT))
        of_clouds[:3] *= enlargement
        mount[:3, :3] = rotation(*reader.sensor.mount.rotation)
        mount[:3, 3] = reader.sensor.mount.translation
        middle = np.median([np.median(moved(of_clouds, 1.0 * xyz), 1) for xyz in samples], 0)
        return cls(of_clouds, of_clouds @ mount, enlargement, middle)

    def points(self, cloud: Cloud) -> np.ndarray:
        """Return the cloud's valid points (3, n), turned upright and scaled to a street's size."""
        xyz, valid = cloud.points[:3].numpy(), cloud.valid.numpy()
        xyz = xyz if valid.all() else xyz.compress(valid, 1)
        return xyz if np.array_equal(self.of_clouds, np.eye(4)) else moved(self.of_clouds, xyz)

    def sample(self, scan: Scan, sensor: Sensor, source: object) -> np.ndarray:
        """Return a scan's valid points (3, n), upright and scaled, and subsampled if many."""
        only_xyz = sensor.model_copy(update={"rows": "angle", "features": ["range"]})
        xyz = self.points(to_cloud(Scan(scan.xyz), only_xyz, source))
        if xyz.shape[1] <= 1.5 * SAMPLE_POINTS:
            return xyz
        # Far points are kept first, since they are sparse already. Taking every nth point could
        # leave out whole beams.
        noise = np.random.default_rng(0).random(xyz.shape[1], np.float32)
        cost = noise / (np.abs(xyz[0]) + np.abs(xyz[1]) + 1)
        return xyz.compress(cost < np.partition(cost, SAMPLE_POINTS)[SAMPLE_POINTS], 1)

    def places(self, poses: np.ndarray) -> np.ndarray:
        """Return where each scan's `middle` point lies (n, 3), by the levelled poses (n, 4, 4)."""
        return poses[:, :3] @ [*self.middle, 1]

    def levelled(self, poses: np.ndarray) -> np.ndarray:
        """Convert poses (n, 4, 4) from the files' frame to the upright and scaled one."""
        return self.of_files @ poses @ np.linalg.inv(self.of_files)

    def in_files(self, poses: np.ndarray) -> np.ndarray:
        """Convert poses (n, 4, 4) from the upright and scaled frame to that of the files."""
        return np.linalg.inv(self.of_files) @ poses @ self.of_files
