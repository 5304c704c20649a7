import csv
import shutil

import numpy as np
import pytest

from benchmarks.suggest import renamed_scans
from rangeseg.dataset.image.cloud import rotation
from rangeseg.dataset.simulate.rays import cast
from rangeseg.dataset.simulate.streets import PERSON, Street
from rangeseg.modules.labelling.suggest.choice import Candidate, Status, ranked
from tests.bags import cloud, name_of, write_mcap, xyzi
from tests.editors import read_pcd, xyz_of
from tests.helpers import read_points

pytestmark = pytest.mark.filterwarnings("ignore:.*unlike the training data")


def ranking(folder):
    with (folder / "ranking.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def chosen(folder):
    return [row["scan"] for row in ranking(folder) if row["status"] == "chosen"]


def frame(street, x=0.0, seed=0, walker=False):
    """(N, 4) of a simulated street, with new noise for each seed."""
    scene = Street(np.random.default_rng(street), hard=True)
    if walker:
        scene.figure(3 + seed, 1, 0, PERSON)
    scan = cast(scene.solids, np.array([x, 0, 1.73]), (0, 0, 0), 256, np.random.default_rng(seed))
    return np.column_stack([scan.xyz, scan.intensity]).astype("<f4")


def test_seven_real_places_among_seventy_frames(shared, cli, tmp_path):
    places = renamed_scans(shared / "data", tmp_path, seed=5)
    cli("suggest", tmp_path / "renamed-5", "--count", 7, "-o", "out")
    assert len({places[name].parts[-3] for name in chosen(tmp_path / "out")}) == 7
    rows = ranking(tmp_path / "out")
    assert [row["rank"] for row in rows] == [str(rank) for rank in range(1, 71)]
    assert len(list((tmp_path / "out").iterdir())) == 8
    for row in rows[:7]:
        assert (tmp_path / "out" / row["file"]).read_bytes() == places[row["scan"]].read_bytes()


def test_frames_of_a_car_that_moves_are_no_copies(shared):
    paths = sorted(shared.glob("data/kitti/sequences/00/velodyne/*"))
    first, second, _ = (Candidate.of(path, read_points(path)[:, :3]) for path in paths)
    assert not first.is_near_copy(second)


def test_two_real_frames_of_a_sensor_that_stands_are_copies(shared, cli, tmp_path):
    text = cli("suggest", shared / "data/bags/ouster.mcap", "--count", 2, "-o", "out")
    assert "near-copy: 1" in text and len(chosen(tmp_path / "out")) == 1


def test_a_robot_that_stood_still(cli, tmp_path):
    standing = [frame(0, seed=seed, walker=seed % 2) for seed in range(8)]
    moving = [frame(0, x, seed=x) for x in (10, 20)]
    scans = [*standing, *moving, moving[0][:50]]
    bag = write_mcap(tmp_path / "a.mcap", [cloud(xyzi(p), i) for i, p in enumerate(scans)])
    text = cli("suggest", bag, "--count", 6, "-o", "out")
    assert "fewer than 6" in text and "near-copy: 7" in text and "few points: 1" in text
    names = chosen(tmp_path / "out")
    assert len(names) == 3 and {name_of(8), name_of(9)} < set(names)
    novelty = {row["status"]: row["novelty"] for row in ranking(tmp_path / "out")}
    assert float(novelty["near-copy"]) < float(novelty["chosen"])
    points, _ = read_pcd(tmp_path / f"out/{name_of(9)}.pcd")
    np.testing.assert_array_equal(xyz_of(points), moving[1][:, :3])


def test_turning_on_the_spot_is_less_new_than_another_place():
    here = frame(0)[:, :3]
    views = [Candidate.of(0, here @ rotation(0, 0, 90)), Candidate.of(1, frame(0, 15)[:, :3])]
    order = ranked(views, [Candidate.of("here", here, Status.LABELLED)], 1)
    assert order[0].ref == 1 and order[1].novelty < order[0].novelty / 10


def test_uncertainty_decides_between_frames_that_are_about_as_new():
    known, *others = (frame(street)[:, :3] for street in range(4))
    for unsure in range(3):
        views = [Candidate.of(number, xyz) for number, xyz in enumerate(others)]
        for view in views:
            view.uncertainty = 0.9 if view.ref == unsure else 0.05
        first, second, _ = ranked(views, [Candidate.of("known", known, Status.LABELLED)], 1)
        assert (first.ref, first.status, second.status) == (unsure, Status.CHOSEN, Status.NEXT)


def test_a_place_that_is_far_away_is_new_although_it_looks_familiar():
    known = Candidate.of("known", frame(0)[:, :3], Status.LABELLED)
    alike, unlike = Candidate.of("alike", frame(0, 3)[:, :3]), Candidate.of(1, frame(1)[:, :3])
    assert ranked([alike, unlike], [known], 1)[0] is unlike
    unlike.status = alike.status = Status.NEXT
    known.place, unlike.place, alike.place = np.outer([0, 1, 100], [1, 0, 0, 0])
    assert ranked([alike, unlike], [known], 1)[0] is alike


def test_frames_that_are_all_empty_are_not_chosen():
    (empty,) = ranked([Candidate.of(0, np.zeros((5, 3)))], [], 1)
    assert empty.status is Status.FEW_POINTS


def test_a_model_passes_over_its_own_scans(trained, streets, cli, tmp_path):
    own = sorted(streets.parent.glob("sequences/00/velodyne/*"))
    (tmp_path / "pool").mkdir()
    shutil.copy(own[0], tmp_path / "pool/copy.bin")
    np.save(tmp_path / "pool/converted.npy", read_points(own[1])[::-1])
    for street in range(3):
        frame(street).tofile(tmp_path / f"pool/={street}.bin")
    cli("suggest", "pool", "--count", 5, "-o", "out", "--model", trained)
    rows = {row["scan"]: row for row in ranking(tmp_path / "out")}
    assert rows["copy"]["status"] == rows["converted"]["status"] == "labelled already"
    assert sorted(chosen(tmp_path / "out")) == ["'=0", "'=1", "'=2"]  # no formulas

    cli("predict", trained, "out", "-o", "labels", "--confidence")
    confidence = np.load(tmp_path / "labels/=1.confidence.npy")
    assert float(rows["'=1"]["uncertainty"]) == pytest.approx(1 - confidence.mean(), abs=1e-3)


def test_scans_of_one_name_keep_their_folders_and_nothing_is_replaced(cli, tmp_path):
    for street, drive in enumerate(("north", "south")):
        (tmp_path / "pool" / drive).mkdir(parents=True)
        frame(street).tofile(tmp_path / "pool" / drive / "0.bin")
    line = ["suggest", "pool", "--count", 2, "-o", "out"]
    cli(*line)
    assert sorted(row["file"] for row in ranking(tmp_path / "out")) == [
        "north/0.bin",
        "south/0.bin",
    ]
    assert "--overwrite" in cli(*line, code=2)
    (tmp_path / "out/ranking.csv").unlink()
    (tmp_path / "out/north/0.bin").write_bytes(b"somebody's")
    assert "0.bin" in cli(*line, "--overwrite", code=2)
