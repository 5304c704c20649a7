"""What the tests of drives share."""

import numpy as np

from rangeseg.dataset.layouts import loose_scans
from rangeseg.dataset.poses.locating import open_drive
from rangeseg.dataset.reader import Reader
from rangeseg.modules.setup.init.discover import plain_config

FRAMES, STEP = 12, 1.5


def poses_in(folder):
    rows = np.loadtxt(folder / "poses.txt").reshape(-1, 3, 4)
    return np.concatenate([rows, np.tile([[[0, 0, 0, 1.0]]], (len(rows), 1, 1))], 1)


def save_poses(path, poses):
    np.savetxt(path, np.asarray(poses)[:, :3].reshape(-1, 12))
    return path


def steps_of(poses):
    return np.linalg.inv(poses[:-1]) @ poses[1:]


def worst_step(found, true):
    return np.linalg.norm((np.linalg.inv(steps_of(found)) @ steps_of(true))[:, :3, 3], axis=1).max()


def opened(folder, poses=None, settings=()):
    refs = loose_scans([folder])
    return open_drive(refs, Reader(plain_config(refs, settings)), poses)


def labels_in(folder):
    """The ids of each label file below `folder`, by its frame's number."""
    return {int(path.stem): np.fromfile(path, "<u4") for path in sorted(folder.rglob("*.label"))}


def right_share(given, truth):
    return np.concatenate([ids == truth[frame] for frame, ids in given.items()]).mean()
