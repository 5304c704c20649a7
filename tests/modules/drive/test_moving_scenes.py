"""Where the scene moves along with the sensor, a standstill must not win."""

import numpy as np
import pytest

from rangeseg.dataset.simulate.drive import drive_scans
from tests.modules.drive.drives import opened, save_poses, steps_of
from tests.modules.drive.scenes import between_lorries, scan_of

STEPS = {"tunnel": 1.5, "corridor": 0.3, "motorway": 2.5, "lorries": 2}


def save_scene(scene, folder, step):
    poses = np.tile(np.eye(4), (5, 1, 1))
    poses[:, 0, 3] = step * np.arange(5)
    if scene in ("lorries", "street"):
        drive = list(drive_scans(1, 5, step=step, columns=512))
        poses = np.array([pose for _, pose in drive])
        hide = between_lorries if scene == "lorries" else np.array
        scans = [np.c_[hide(scan.xyz), scan.intensity] for scan, _ in drive]
    else:
        scans = [scan_of(scene, step * frame, frame)[0] for frame in range(5)]
    for frame, points in enumerate(scans):
        points.astype("f4").tofile(folder / f"{frame}.bin")
    return poses


def errors_of(drive, poses):
    """The error in metres of each step that the drive holds to be true."""
    steps = np.linalg.inv(steps_of(drive.levelling.in_files(drive.poses))) @ steps_of(poses)
    return np.linalg.norm(steps[:, :3, 3], axis=1)[np.diff(drive.segment) == 0]


@pytest.mark.slow
@pytest.mark.parametrize("scene", STEPS)
def test_given_poses_stand_and_estimated_ones_are_right_or_cut(scene, tmp_path, capsys):
    poses = save_scene(scene, tmp_path, STEPS[scene])
    given = opened(tmp_path, save_poses(tmp_path / "poses.txt", poses))
    assert not given.cuts and errors_of(given, poses).max() < 0.1 * STEPS[scene]
    estimated = opened(tmp_path)
    assert (errors_of(estimated, poses) < 0.2 * STEPS[scene]).all()
    assert ("is cut" in capsys.readouterr().err) == bool(estimated.cuts)


@pytest.mark.slow
def test_a_true_standstill_in_a_street_holds(tmp_path):
    poses = save_scene("street", tmp_path, 0)
    found = opened(tmp_path)
    assert not found.cuts and errors_of(found, poses).max() < 0.1
