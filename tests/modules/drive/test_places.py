"""`init` and `suggest` with poses, on a drive that comes back to where it began."""

import csv
from pathlib import Path

import numpy as np
import pytest

from benchmarks.drive import picked
from rangeseg import train
from rangeseg.config.load import load_config
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.simulate.drive import drive_scans, write_drive
from tests.helpers import TINY, read_points
from tests.modules.drive.drives import poses_in, save_poses

# The frames of the way out, in the order in which they are driven. It stands for a while at first.
ROUTE = [0, 0, 0, 0, *range(1, 14), *range(12, -1, -2)]
STEP = 3


@pytest.fixture(scope="module")
def loop(tmp_path_factory):
    scans = list(drive_scans(5, max(ROUTE) + 1, step=STEP, columns=192))
    rng = np.random.default_rng(0)

    def seen_again(scan, pose):
        noise = rng.normal(0, 0.01, scan.xyz.shape).astype("f4")
        return type(scan)(scan.xyz + noise, scan.intensity, None, scan.labels), pose

    return write_drive(tmp_path_factory.mktemp("loop"), (seen_again(*scans[i]) for i in ROUTE))


def metres_of(split):
    data = load_config(None, "own/data.yaml").data
    return np.array([STEP * ROUTE[int(ref.scan.stem)] for ref in find_scans(data, split)])


def least_gap():
    return np.abs(metres_of("train")[:, None] - metres_of("valid")).min()


def test_init_keeps_the_way_back_out_of_the_validation_place(cli, loop):
    cli("init", loop, "-o", "own")
    assert least_gap() == 0
    assert "split by place" in cli(
        "init", loop, "-o", "own", "--poses", loop / "poses.txt", "--overwrite"
    )
    assert least_gap() > 0.2 * STEP * max(ROUTE) - 1
    assert len(metres_of("valid")) == 5 and len(metres_of("train")) >= 14


def test_an_update_leaves_out_a_later_visit_to_the_validation_place(cli, loop):
    picked(loop, [0, 7, 10, 13, 16], Path("some"))
    poses = ["--poses", loop / "poses.txt"]
    cli(
        "init",
        "some",
        "-o",
        "own",
        "--set",
        "split={train: [velodyne/000007.bin .. velodyne/000016.bin], valid: [velodyne/000000.bin]}",
    )
    picked(loop, [19, 23], Path("some"))
    text = cli("init", "some", "-o", "own", "--update", *poses)
    assert "new in train: velodyne/000019.bin" in text
    assert "neighbours of validation scans: velodyne/000023.bin" in text


def test_sequences_that_meet_stay_on_one_side(cli, loop):
    for name, frames in (("00", range(4, 7)), ("01", range(14, 17)), ("02", range(21, 24))):
        folder = picked(loop, frames, Path("set/sequences", name))
        save_poses(folder / "poses.txt", poses_in(loop)[frames])
    cli("init", "set", "-o", "own", "--poses", "poses.txt")
    split = load_config(None, "own/data.yaml").data.split
    assert (split.train, split.valid) == (["00", "02"], ["01"])


def statuses(folder):
    with open(f"{folder}/ranking.csv", newline="") as file:
        return {int(Path(row["scan"]).name): row["status"] for row in csv.DictReader(file)}


def test_suggest_covers_the_drive_and_keeps_away_from_the_validation_place(cli, loop, streets):
    cli("suggest", loop, "--count", 3, "-o", "first", "--poses", loop / "poses.txt")
    chosen = sorted(
        STEP * ROUTE[i] for i, status in statuses("first").items() if status == "chosen"
    )
    assert np.abs(STEP * np.c_[ROUTE] - chosen).min(1).max() <= 3 * STEP

    picked(loop, [16], Path("set/sequences/00"))
    picked(loop, [5], Path("set/sequences/01"))
    settings = [*TINY, "train.epoch_steps=1"]
    model = train("small", streets, root="set", logs="logs", overrides=settings).folder
    cli(
        "suggest", loop, "--count", 9, "-o", "next", "--model", model, "--poses", loop / "poses.txt"
    )
    found = statuses("next")
    near = [i for i, own in enumerate(ROUTE) if abs(own - ROUTE[5]) <= 2]
    assert {found[i] for i in near} == {"near validation", "labelled already"} and 23 in near
    assert "chosen" in found.values()


def test_poses_are_remembered_and_an_unknown_distance_is_looked_up_in_the_clouds(cli, loop):
    """The way back is another map, or lies beyond a cut, and shows the validation place again."""
    poses = poses_in(loop)
    save_poses(
        picked(loop, [4, 7, 10, 13, 16], Path("set/a")) / "poses.txt", poses[[4, 7, 10, 13, 16]]
    )
    split = "split={train: [a/velodyne/000013.bin], valid: [a/velodyne/000004.bin], gap: 10}"
    cli("init", "set", "-o", "own", "--poses", "poses.txt", "--set", split)
    leaps = np.tile(np.eye(4), (2, 1, 1))
    leaps[:, 0, 3] = 5000, 6000
    save_poses(picked(loop, [18, 22], Path("set/b")) / "poses.txt", leaps)
    picked(loop, [23], Path("set/c"))  # with no pose at all
    text = cli("init", "set", "-o", "own", "--update")
    assert "b/velodyne/000018.bin" in text.partition("left out")[0]
    assert "b/velodyne/000022.bin, c/velodyne/000023.bin" in text.partition("neighbours")[2]


def test_poses_in_centimetres_are_refused(cli, loop):
    save_poses(Path("poses.txt"), poses_in(loop)[4:17] * [1, 1, 1, 100])
    picked(loop, range(4, 17), Path("set"))
    assert "does not fit" in cli("init", "set", "-o", "own", "--poses", "poses.txt", code=2)


def test_clouds_in_the_odometrys_frame_are_refused(cli, trained, loop):
    for frame in (4, 10, 16):
        points, pose = read_points(loop / f"velodyne/{frame:06d}.bin"), poses_in(loop)[frame]
        points[:, :3] = points[:, :3] @ pose[:3, :3].T + pose[:3, 3] - poses_in(loop)[4, :3, 3]
        points.tofile(f"{frame}.bin")
    assert "moves away from the origin" in cli("predict", trained, ".", "-o", "out", code=2)
