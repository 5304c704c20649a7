"""KITTI's pose files, which lie apart from the calibration that they need."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from rangeseg.dataset.layouts import loose_scans
from rangeseg.dataset.poses.files import PoseFile
from tests.modules.drive.drives import save_poses

TO_CAMERA = np.array([[0, -1, 0, 0.1], [0, 0, -1, -0.2], [1, 0, 0, -0.3], [0, 0, 0, 1]])


@pytest.mark.parametrize(
    ("of_camera", "also_beside_the_poses"), [(False, False), (True, False), (True, True)]
)
def test_a_calibration_beside_the_scans_turns_only_a_cameras_poses_and_only_once(
    tmp_path, of_camera, also_beside_the_poses
):
    scans, calibration = tmp_path / "08/velodyne", f"Tr: {' '.join(map(str, TO_CAMERA[:3].flat))}"
    scans.mkdir(parents=True)
    (tmp_path / "08/calib.txt").write_text(calibration)
    if also_beside_the_poses:
        (tmp_path / "calib.txt").write_text(calibration)
    poses = np.tile(np.eye(4), (4, 1, 1))
    for frame, pose in enumerate(poses):
        np.ones((10, 4), np.float32).tofile(scans / f"{frame:06d}.bin")
        pose[:3, :3] = Rotation.from_euler("z", 0.1 * frame).as_matrix()
        pose[:3, 3] = frame, 0.05 * frame**2, 0
    stated = TO_CAMERA @ poses @ np.linalg.inv(TO_CAMERA) if of_camera else poses
    file = PoseFile.read(save_poses(tmp_path / "08.txt", stated))
    assert np.allclose(file.of_scans(loose_scans([scans])), poses, atol=1e-6)
