"""Pose files as users have them, and poses held against the clouds."""

import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from benchmarks.drive import picked
from rangeseg import UserError
from rangeseg.dataset.image.cloud import rotation
from rangeseg.dataset.layouts import loose_scans
from rangeseg.dataset.poses import odometry
from rangeseg.dataset.poses.sources import from_table
from rangeseg.dataset.simulate.drive import drive_scans, write_drive
from tests.helpers import read_points
from tests.modules.drive.drives import FRAMES, opened, poses_in, save_poses, worst_step


def tum_rows(times, poses):
    return np.c_[times, poses[:, :3, 3], Rotation.from_matrix(poses[:, :3, :3]).as_quat()]


FORMS = {
    "commas": lambda text: text.replace(" ", ", ").encode(),
    "decimal commas": lambda text: text.replace(" ", ";").replace(".", ",").encode(),
    "a title and empty rows": lambda text: (
        "my poses\n\n" + text.replace("\n", "\r\n\r\n")
    ).encode(),
    "a header": lambda text: ("# time x y z qx qy qz qw\n" + text).encode("utf-8-sig"),
    "UTF-16 with tabs": lambda text: text.replace(" ", "\t").encode("utf-16"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_pose_file_may_be_saved_in_any_usual_way(drive, tmp_path, form):
    poses, path = poses_in(drive), tmp_path / "poses.csv"
    for rows in (
        poses[:, :3].reshape(-1, 12),
        poses.reshape(-1, 16),
        tum_rows(range(FRAMES), poses),
    ):
        np.savetxt(path, rows, "%.9f")
        path.write_bytes(FORMS[form](path.read_text()))
        assert np.allclose(from_table(loose_scans([drive]), path).poses, poses, atol=1e-6)


def test_a_cameras_poses_go_through_the_calibration_beside_them(drive, tmp_path):
    to_camera = np.array([[0, -1, 0, 0.1], [0, 0, -1, -0.2], [1, 0, 0, -0.3], [0, 0, 0, 1]])
    path = save_poses(
        tmp_path / "poses.txt", to_camera @ poses_in(drive) @ np.linalg.inv(to_camera)
    )
    with pytest.raises(UserError, match=r"does not fit these scans.*calib\.txt"):
        opened(drive, path)
    numbers = " ".join(map(str, to_camera[:3].ravel()))
    (tmp_path / "calib.txt").write_text(f"P0: {'1 ' * 12}\r\ntr: {numbers}\r\n")
    assert worst_step(opened(drive, path).recordings[0].poses, poses_in(drive)) < 1e-5


def test_poses_of_another_rate_are_interpolated_at_the_scans_times(tmp_path):
    for name in ("1700000001.5", "1700000001.25", "1700000002.0"):
        (tmp_path / f"{name}.bin").touch()
    seconds = np.arange(0, 3, 0.4)
    poses = np.tile(np.eye(4), (len(seconds), 1, 1))
    poses[:, 0, 3], poses[:, :3, :3] = 2 * seconds, [rotation(0, 0, 10 * s) for s in seconds]
    np.savetxt(tmp_path / "odom.tum", tum_rows(1_700_000_000 + seconds, poses), "%.9f")
    refs = loose_scans([tmp_path])
    for ref, pose in zip(refs, from_table(refs, tmp_path / "odom.tum").poses, strict=True):
        own = float(ref.id) - 1_700_000_000
        assert np.isclose(pose[0, 3], 2 * own) and np.allclose(
            pose[:3, :3], rotation(0, 0, 10 * own), atol=1e-6
        )


def scaled(poses):
    poses[4, :3, :3] *= 1.1
    return poses


FAULTS = {
    "has 11 poses for 12 scans": lambda poses: poses[1:],
    "has 13 poses for 12 scans": lambda poses: poses[[*range(FRAMES), -1]],
    "line 5: that is no rigid motion": scaled,
    "line 1: that is no rigid motion": lambda poses: poses @ np.diag([1, -1, 1, 1]),
    "the clouds disagree": lambda poses: poses * [1, 1, 1, 100],  # in centimetres
    "does not fit these scans: the clouds disagree": lambda poses: poses[::-1],
    "does not fit these scans": lambda poses: poses[[0] * FRAMES],
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_wrong_pose_file_gets_one_line_and_nothing_is_written(cli, trained, drive, message):
    path = save_poses(Path("poses.txt"), FAULTS[message](poses_in(drive)))
    text = cli("predict", trained, drive, "-o", "out", "--fuse", "--poses", path, code=2)
    assert text.startswith("error: poses.txt") and message in text and text.count("\n") == 1
    assert not Path("out").exists()


@pytest.mark.slow
def test_a_step_that_the_clouds_contradict_is_recovered_or_else_cut(
    drive, tmp_path, monkeypatch, capsys
):
    wrong = poses_in(drive)
    wrong[7:, 0, 3] += 1
    path = save_poses(tmp_path / "poses.txt", wrong)
    mended = opened(drive, path)
    assert (
        not mended.cuts
        and worst_step(mended.levelling.in_files(mended.poses), poses_in(drive)) < 0.2
    )
    assert "the steps to 00/000007 are estimated" in capsys.readouterr().err

    monkeypatch.setattr(odometry, "has_kiss_icp", lambda: False)
    assert opened(drive, path).segment.tolist() == [0] * 7 + [1] * 5
    assert "cut before 00/000007" in capsys.readouterr().err


@pytest.mark.slow
def test_estimated_poses_survive_a_gap_are_cut_at_another_place_and_are_saved(
    own_drive, tmp_path, no_saved_poses, monkeypatch
):
    kept = [0, 1, 2, 8, 9]
    for frame in set(range(FRAMES)) - set(kept):
        (own_drive / f"velodyne/{frame:06d}.bin").unlink()
    other = write_drive(tmp_path / "other", drive_scans(4, 2, columns=256))
    for frame in (0, 1):
        shutil.copy(other / f"velodyne/00000{frame}.bin", own_drive / f"velodyne/00002{frame}.bin")
    found = opened(own_drive)
    assert found.cuts == [5]
    assert worst_step(found.levelling.in_files(found.poses)[:5], poses_in(own_drive)[kept]) < 0.25

    monkeypatch.setitem(sys.modules, "kiss_icp.kiss_icp", None)
    assert np.array_equal(opened(own_drive).poses, found.poses)
    (own_drive / "velodyne/000021.bin").unlink()
    with pytest.raises(UserError, match=r"pip install '\.\[poses\]'"):
        opened(own_drive)


@pytest.mark.slow
def test_saved_poses_count_as_missing_if_damaged_or_made_with_other_settings(
    drive, tmp_path, no_saved_poses, capsys
):
    scans = picked(drive, range(3), tmp_path / "scans")
    assert opened(scans, None, ["dataset.sensor.max_range=3"]).cuts == [1, 2]
    (of_other_settings,) = (tmp_path / "cache").rglob("*.npz")
    poses = opened(scans).poses
    assert worst_step(poses, poses_in(drive)[:3]) < 0.25
    (saved,) = set((tmp_path / "cache").rglob("*.npz")) - {of_other_settings}
    saved.write_bytes(saved.read_bytes()[:200])
    capsys.readouterr()
    assert np.array_equal(opened(scans).poses, poses)
    assert "estimated the poses" in capsys.readouterr().err


@pytest.mark.slow
def test_a_tilted_sensor_in_a_small_scene_and_in_centimetres_is_located(own_drive):
    turn, poses = rotation(170, 20, 0), poses_in(own_drive)
    for path in (own_drive / "velodyne").iterdir():
        points = read_points(path)
        points[:, :3] = 40 * points[:, :3] @ turn.T
        points.tofile(path)
    poses[:, :3, :3], poses[:, :3, 3] = poses[:, :3, :3] @ turn.T, 0.4 * poses[:, :3, 3]
    given = save_poses(own_drive / "poses.txt", poses)
    for source in (given, None):
        found = opened(own_drive, source, ["dataset.sensor.xyz_scale=0.01"])
        assert not found.cuts and found.levelling.enlargement > 1.5
        assert worst_step(found.levelling.in_files(found.poses), poses) < 0.1


def test_on_open_ground_given_poses_hold_unless_the_ground_contradicts_them(tmp_path):
    ranges, angles = np.meshgrid(1.7 / np.tan(np.radians(range(3, 25))), np.arange(0, 6.28, 0.02))
    ground = np.stack(
        [ranges * np.cos(angles), ranges * np.sin(angles), ranges * 0 - 1.7, ranges * 0], -1
    )
    poses = np.tile(np.eye(4), (4, 1, 1))
    poses[:, 0, 3], poses[3, 2, 3] = range(4), 1
    for frame in range(4):
        ground.astype("<f4").tofile(tmp_path / f"{frame}.bin")
    assert opened(tmp_path, save_poses(tmp_path / "poses.txt", poses)).cuts == [3]


def test_a_header_may_give_the_columns_another_order(drive, tmp_path):
    rows = tum_rows(range(FRAMES), poses_in(drive))[:, [7, 4, 5, 6, 1, 2, 3, 0]]
    np.savetxt(tmp_path / "poses.csv", rows, delimiter=",", header="QW,QX,QY,QZ,X,Y,Z,Stamp")
    poses = from_table(loose_scans([drive]), tmp_path / "poses.csv").poses
    assert np.allclose(poses, poses_in(drive), atol=1e-6)


def real_frames(shared, scene, frames, folder):
    """Unpack some frames of nuscenes-199 into `folder`, with their poses."""
    unpack = runpy.run_path(shared / "data/nuscenes-199/unpack.py")
    with np.load(shared / f"data/nuscenes-199/{scene}.npz") as packed:
        for frame in frames:
            unpack["points_of"](packed[f"velodyne/{frame:06d}.bin"]).tofile(folder / f"{frame}.bin")
        packed["poses.txt"].tofile(folder / "poses.txt")
    return save_poses(folder / "poses.txt", poses_in(folder)[frames])


@pytest.mark.slow
def test_the_real_drive_that_begins_at_speed_is_not_lost(shared, tmp_path):
    """By itself, kiss-icp takes the first steps of this drive for a standstill."""
    real_frames(shared, "06", range(5), tmp_path)
    found = opened(tmp_path)
    assert not found.cuts
    assert worst_step(found.levelling.in_files(found.poses), poses_in(tmp_path)) < 0.4


@pytest.mark.slow
def test_right_poses_hold_where_all_landmarks_are_far_and_sparse(shared, tmp_path, capsys):
    assert not opened(tmp_path, real_frames(shared, "04", range(12, 19), tmp_path)).cuts
    assert "warning" not in capsys.readouterr().err
