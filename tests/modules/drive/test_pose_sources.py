"""Poses in the tables and the bags that robots and data sets have."""

from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from benchmarks.bags import MOUNT, START, name_at, write_drive_bag
from benchmarks.drive import picked
from rangeseg import UserError
from rangeseg.dataset.layouts import loose_scans
from rangeseg.dataset.poses.sources import read_recordings
from tests.helpers import read_points
from tests.modules.drive.drives import FRAMES, opened, poses_in, save_poses, worst_step
from tests.modules.drive.test_bag_output import read_back

STAMPS = START + 123_456_789 + np.arange(FRAMES) * 10**8
ODOMETRY = "field.pose.pose.position.{},"
# For each table: its header, the columns that the user states, and those that it has.
TABLES = {
    "nanoseconds": ("", "", "ns x y z qx qy qz qw"),
    "microseconds": ("", "", "us x y z qx qy qz qw"),
    "no times": ("", "", "x y z qx qy qz qw"),
    "w first": ("timestamp,tx,ty,tz,qw,qx,qy,qz", "", "s x y z qw qx qy qz"),
    "EuRoC": (
        "#timestamp, p_RS_R_x [m], p_RS_R_y [m], p_RS_R_z [m], q_RS_w [], q_RS_x [], q_RS_y [], "
        "q_RS_z [], v_RS_R_x [m s^-1]",
        "",
        "ns x y z qw qx qy qz junk",
    ),
    "Newer College": ("#sec,nsec,x,y,z,qx,qy,qz,qw", "", "sec nsec x y z qx qy qz qw"),
    "MulRan": ("", "", "ns matrix"),
    "rostopic": (
        "%time,field.header.seq,field.header.stamp,field.header.frame_id,field.child_frame_id,"
        + "".join(map(ODOMETRY.format, "xyz"))
        + ",".join(f"field.pose.pose.orientation.{axis}" for axis in "xyzw"),
        "",
        "junk junk ns word word x y z qx qy qz qw",
    ),
    "degrees": ("Time (s),X,Y,Z,Roll,Pitch,Yaw", "", "s x y z roll pitch yaw"),
    "stated": ("", ":_,qw,qx,qy,qz,time,x,y,z", "junk qw qx qy qz s x y z"),
}


def save_table(path, header, columns, poses, stamps):
    turns = Rotation.from_matrix(poses[:, :3, :3])
    values = {"ns": stamps, "us": stamps // 1000, "s": stamps / 1e9, "word": ["odom"] * len(poses)}
    values |= {"sec": stamps // 10**9, "nsec": stamps % 10**9, "junk": 0 * stamps + 7}
    values |= zip(("x", "y", "z"), poses[:, :3, 3].T, strict=True)
    values |= zip(("qx", "qy", "qz", "qw"), turns.as_quat().T, strict=True)
    values |= zip(("roll", "pitch", "yaw"), turns.as_euler("xyz", degrees=True).T, strict=True)
    values["matrix"] = [",".join(map(str, pose[:3].flat)) for pose in poses]
    rows = zip(*(values[name] for name in columns.split()), strict=True)
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return path


@pytest.fixture
def scans(drive):
    return [read_points(path) for path in sorted((drive / "velodyne").iterdir())]


@pytest.fixture
def timed(scans, tmp_path):
    (tmp_path / "timed").mkdir()
    for points, stamp in zip(scans, STAMPS, strict=True):
        points.tofile(tmp_path / f"timed/{name_at(stamp)}.bin")
    return tmp_path / "timed"


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_is_read_by_its_header_its_shape_or_as_stated(drive, timed, tmp_path, kind):
    header, stated, columns = TABLES[kind]
    path = save_table(tmp_path / "poses.csv", header, columns, poses_in(drive), STAMPS)
    kept = slice(None) if kind == "no times" else slice(3, None, 2)  # only times can pair those
    refs = loose_scans(sorted(timed.iterdir())[kept])
    for other in set(timed.iterdir()) - {ref.scan for ref in refs}:
        other.unlink()
    (recording,) = read_recordings([refs], Path(f"{path}{stated}"))
    assert np.allclose(recording.poses, poses_in(drive)[kept], atol=1e-4)


def test_a_source_that_does_not_fit_names_what_it_has(drive, timed, tmp_path):
    path = save_table(
        tmp_path / "a.csv", "", "s x y z qx qy qz qw", poses_in(drive)[1:], STAMPS[1:] + 10**11
    )
    with pytest.raises(
        UserError, match=r"from 1700000100\.22 to .* theirs run from 1700000000\.12"
    ):
        opened(timed, path)
    with pytest.raises(UserError, match=r"has 5 numbers on a line.*State its columns"):
        opened(timed, save_table(path, "", "s x y z yaw", poses_in(drive), STAMPS))


@pytest.mark.slow
@pytest.mark.parametrize("lack", ["late", "NaN", "a frame's number"])
def test_the_steps_that_a_file_lacks_are_estimated(drive, timed, tmp_path, capsys, lack):
    poses, kept = poses_in(drive), [0, 1, 2, 3, *range(5, FRAMES)]
    path = save_table(tmp_path / "a.csv", "", "ns matrix", poses[2:], STAMPS[2:])
    if lack == "NaN":
        save_poses(path, poses * np.where(np.arange(FRAMES) == 4, np.nan, 1)[:, None, None])
    if lack == "a frame's number":
        timed = drive
        save_table(path, "", "ns matrix", poses[kept], np.array(kept))
    found = opened(timed, path)
    assert not found.cuts and np.abs(found.recordings[0].poses - poses).max() < 0.2
    text = capsys.readouterr().err
    assert "are estimated" in text and ("on line 5" in text) == (lack == "NaN")


def test_a_drives_own_poses_serve_any_of_its_numbered_frames(drive, tmp_path):
    path = save_table(
        tmp_path / "a.tum", "", "s x y z qx qy qz qw", poses_in(drive), np.arange(FRAMES) * 10**8
    )
    picked(drive, [0, 1, 2, 4], tmp_path / "set/a")
    picked(drive, [7], tmp_path / "set/b")
    groups = [loose_scans([tmp_path / "set" / name]) for name in "ab"]
    poses = np.concatenate([recording.poses for recording in read_recordings(groups, path)])
    assert np.allclose(poses, poses_in(drive)[[0, 1, 2, 4, 7]], atol=1e-6)


@pytest.mark.parametrize("of_base", [False, True])
@pytest.mark.parametrize("calibrations", [["."], ["timed"], [".", "timed"]])
def test_the_clouds_tell_whether_the_mount_applies(
    drive, timed, tmp_path, capsys, of_base, calibrations
):
    for folder in calibrations:
        (tmp_path / folder / "calib.txt").write_text(f"Tr: {' '.join(map(str, MOUNT[:3].flat))}")
    poses = poses_in(drive) @ np.linalg.inv(MOUNT) if of_base else poses_in(drive)
    found = opened(timed, save_table(tmp_path / "a.tum", "", "s x y z qx qy qz qw", poses, STAMPS))
    assert np.allclose(found.recordings[0].poses, poses_in(drive), atol=1e-4)
    assert ("with the Tr of" if of_base else "of the LiDAR itself") in capsys.readouterr().err


@pytest.mark.parametrize("name", ["drive", "drive.bag"])
@pytest.mark.parametrize(
    ("topics", "flag", "taken"),
    [
        (["/tf", "/odom"], None, "/tf"),
        (["/odom"], None, "/odom"),
        (["/tf", "/odom"], "/odom", "/odom"),
    ],
)
def test_a_bag_gives_its_poses_in_the_clouds_frame(
    drive, scans, timed, tmp_path, capsys, name, topics, flag, taken
):
    bag = write_drive_bag(tmp_path / name, scans, poses_in(drive), STAMPS, [*topics, "/tf_static"])
    for found in (opened(bag, flag and Path(flag)), opened(timed, Path(f"{bag}:{taken}"))):
        assert np.allclose(found.recordings[0].poses, poses_in(drive), atol=1e-6)
    assert capsys.readouterr().err.count(f"poses: {taken} of") == 2


@pytest.mark.parametrize(
    ("faults", "words"),
    [
        ({"topics": ["/tf"]}, ["base_link", "the clouds' frame lidar"]),
        ({"late": 50}, ["from 1700000050.12 to", "from 1700000000.12 to"]),
        ({"topics": ["/odom", "/tf_static"]}, ["no poses that move on /tf", "/odom"]),
    ],
)
def test_a_bags_poses_that_do_not_fit_are_refused_if_named_and_else_estimated(
    cli, drive, scans, tmp_path, faults, words
):
    bag = write_drive_bag(tmp_path / "bag", scans[:4], poses_in(drive)[:4], STAMPS[:4], **faults)
    line = ["propagate", bag, "--labelled", picked(drive, [1], Path("some")), "-o", "out"]
    text = cli(*line, "--poses", "/tf", code=2)
    assert (
        all(word in text for word in words) and text.count("\n") == 1 and not Path("out").exists()
    )
    assert ("poses are not used" in cli(*line)) == ("/odom" not in words)
    assert (
        worst_step(opened(bag, Path("out/poses.tum")).recordings[0].poses, poses_in(drive)[:4])
        < 0.2
    )


@pytest.mark.parametrize("name", ["drive", "drive.bag"])
def test_a_labelled_bag_carries_the_transforms_along(cli, trained, drive, scans, name):
    bag = write_drive_bag(Path(name), scans[:3], poses_in(drive)[:3], STAMPS[:3])
    cli("predict", trained, bag, "-o", "out.mcap")
    messages = {channel.topic: (channel, decoded) for channel, _, decoded in read_back("out.mcap")}
    channel, static = messages["/tf_static"]
    assert static.transforms[0].child_frame_id == "lidar" and "/tf" in messages
    assert "durability: 1" in channel.metadata["offered_qos_profiles"]
    assert np.allclose(opened(Path("out.mcap")).recordings[0].poses, poses_in(drive)[:3], atol=1e-6)
