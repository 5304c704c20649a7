"""`propagate`, on a simulated drive in which a car and a person move."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from benchmarks.drive import picked
from rangeseg.cli import main
from rangeseg.config.data import NO_LABEL
from rangeseg.dataset.formats.writing import as_file, as_points
from rangeseg.dataset.simulate.drive import CAR_SPEED, PERSON_SPEED
from rangeseg.dataset.simulate.streets import BUILDING, CAR, PERSON, ROAD
from tests.helpers import read_points
from tests.modules.drive.drives import FRAMES, labels_in, poses_in, right_share, save_poses

LABELLED = (2, 9)
GIVEN = ["--poses", "poses.txt"]


@pytest.fixture(scope="module")
def carried(drive, tmp_path_factory):
    """The output folder of a run without a model."""
    folder = tmp_path_factory.mktemp("carried")
    line = ["propagate", drive, "--labelled", picked(drive, LABELLED, folder / "some"), *GIVEN]
    assert main([*map(str, line), "-o", str(folder / "out")]) == 0
    return folder / "out"


def in_world(drive, frame):
    pose = poses_in(drive)[frame]
    return read_points(drive / f"velodyne/{frame:06d}.bin")[:, :3] @ pose[:3, :3].T + pose[:3, 3]


@pytest.mark.slow
def test_carried_labels_are_right_and_the_rest_has_none(carried, drive):
    given, truth = labels_in(carried), labels_in(drive)
    assert given.keys() == set(range(FRAMES)) - set(LABELLED)
    ids, true = (np.concatenate([own[frame] for frame in given]) for own in (given, truth))
    confidence = np.concatenate([np.load(path) for path in sorted(carried.rglob("*.npy"))])
    assert 0.9 < (ids != NO_LABEL).mean() < 1 and np.array_equal(ids == NO_LABEL, confidence == 0)
    assert (ids == true)[ids != NO_LABEL].mean() > 0.98
    assert (confidence > 0.9).mean() > 0.4 and (ids == true)[confidence > 0.9].mean() > 0.995


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own_id", "start", "speed", "reach"),
    [(CAR, (14, 2.2), CAR_SPEED, 2.5), (PERSON, (-8, -2.6), PERSON_SPEED, 0.4)],
)
def test_a_label_goes_with_its_object_and_does_not_stay_behind(
    carried, drive, own_id, start, speed, reach
):
    truth, on_object, left_behind = labels_in(drive), [], []
    for frame, ids in labels_in(carried).items():
        xy = in_world(drive, frame)[:, :2]

        def near(number, xy=xy):
            return np.linalg.norm(xy - start - [speed * number, 0], axis=1) < reach

        on_object += [*ids[near(frame) & (truth[frame] == own_id)]]
        vacated = (near(LABELLED[0]) | near(LABELLED[1])) & ~near(frame) & (truth[frame] == ROAD)
        left_behind += [*ids[vacated]]
    assert len(on_object) > 200 and np.mean(np.equal(on_object, own_id)) > 0.85
    assert len(left_behind) > 20 and np.mean(np.equal(left_behind, own_id)) < 0.02


def test_a_stroke_spreads_over_its_object(cli, drive):
    truth = labels_in(drive)

    def on_car(frame):
        offsets = in_world(drive, frame)[:, :2] - [14 + frame * CAR_SPEED, 2.2]
        return (truth[frame] == CAR) & (np.linalg.norm(offsets, axis=1) < 2.5), offsets[:, 0]

    car, along = on_car(9)
    picked(drive, [9], Path("some"))
    np.where(car & (along > 1), CAR, 0).astype("<u4").tofile("some/labels/000009.label")
    text = cli("propagate", drive, "--labelled", "some", "--ignore", 0, "-o", "out", *GIVEN)
    ids, car = labels_in(Path("out"))[10], on_car(10)[0]
    assert (ids[car] == CAR).mean() > 0.85 and (ids[~car] == CAR).sum() < 0.05 * car.sum()
    assert "can be checked once two labelled frames see one place" in text


def test_with_a_model_it_beats_that_and_knows_how_good_it_is(cli, trained, drive):
    picked(drive, LABELLED, Path("some"))
    line = ["propagate", drive, "--labelled", "some", "--model", trained, "-o", "out", *GIVEN]
    text = cli(*line)
    cli("predict", trained, drive, "-o", "alone")
    truth = labels_in(drive)
    assert all(ids.all() for ids in labels_in(Path("out")).values())  # 0 is no label
    accuracy = right_share(labels_in(Path("out")), truth)
    assert accuracy > max(0.97, right_share(labels_in(Path("alone")), truth) + 0.02)
    assert abs(float(re.search(r"estimated accuracy: (\S+)%", text)[1]) / 100 - accuracy) < 0.03
    proposed = re.search("label next: (.*)", text)[1].split(", ")
    assert proposed and not {"00/000002", "00/000009"} & set(proposed)

    split = ["--root", drive.parents[1], "--set", "split={train: [9], valid: [0]}"]
    assert f"accuracy {accuracy:.4f} on 10 scans" in cli("evaluate", "out", *split)
    again = cli(*line)
    assert (
        "10 were done already" in again
        and again.partition("estim")[2] == text.partition("estim")[2]
    )
    picked(drive, [5], Path("some"))
    assert "its labelled frames" in cli(*line, code=2)


def test_an_editors_cloud_counts_under_any_name_and_in_any_order(cli, carried, drive):
    Path("some").mkdir()
    for name, frame in zip("ab", LABELLED, strict=True):
        points = read_points(drive / f"velodyne/{frame:06d}.bin")[::-1]
        fields = dict(zip("xyz", points.T, strict=False)) | {"label": labels_in(drive)[frame][::-1]}
        Path(f"some/{name}.ply").write_bytes(as_file(as_points(fields), "ply"))
    cli("propagate", drive, "--labelled", "some", "-o", "out", *GIVEN)
    assert right_share(labels_in(Path("out")), labels_in(carried)) == 1


def test_its_outputs_are_never_taken_as_truth(cli, carried, drive):
    picked(drive, [4], Path("some"))
    shutil.copy(next(carried.rglob("000004.label")), "some/labels")
    text = cli("propagate", drive, "--labelled", "some", "-o", "out", *GIVEN, code=2)
    assert "1 unchanged prediction cannot serve as true labels" in text and not Path("out").exists()


def test_a_perfect_copy_does_not_discredit_the_labels_that_it_came_from(cli, drive):
    points = read_points(drive / "velodyne/000000.bin")
    Path("still").mkdir()
    for frame in range(3):
        (points + np.float32(1e-5 * frame)).tofile(f"still/{frame}.bin")
    np.full(len(points), ROAD, "<u4").tofile("still/0.label")
    save_poses(Path("poses.txt"), [np.eye(4)] * 3)
    for output in ("out", "again"):
        assert "unchanged prediction" not in cli(
            "propagate", "still", "--labelled", "still", "-o", output, *GIVEN
        )
    assert np.array_equal(labels_in(Path("out"))[1], labels_in(Path("still"))[0])


def test_nothing_is_carried_across_a_cut(cli, own_drive, trained):
    for frame in range(7, FRAMES):
        (own_drive / f"velodyne/{frame:06d}.bin").unlink()
    (own_drive / "velodyne/000004.bin").write_bytes(b"")
    save_poses(own_drive / "poses.txt", poses_in(own_drive)[:7])
    picked(own_drive, [2], Path("some"))
    line = ["propagate", own_drive / "velodyne", "--labelled", "some", "-o", "out", *GIVEN]
    assert "cut before 000004, 000005" in cli(*line, "--html", "page.html")
    shares = {frame: (ids != NO_LABEL).sum() for frame, ids in labels_in(Path("out")).items()}
    assert shares[3] > 5000 and shares[5] == shares[6] == 0
    page = Path("page.html").read_text()
    assert page.count("<svg") == 3 and "labelled: 000002" in page and "cut: 000005" in page


def test_labelled_scans_of_another_drive_are_refused(cli, drive, streets):
    text = cli(
        "propagate", drive, "--labelled", streets.parent / "sequences/01", "-o", "out", code=2
    )
    assert "is a frame of" in text and text.count("\n") == 1 and not Path("out").exists()


def test_a_class_that_the_model_lacks_is_carried_too(cli, trained, drive):
    picked(drive, [2], Path("some"))
    truth = labels_in(drive)
    np.where(truth[2] == BUILDING, 777, truth[2]).astype("<u4").tofile("some/labels/000002.label")
    scans = picked(drive, [1, 2, 3], Path("short"))
    save_poses(scans / "poses.txt", poses_in(drive)[1:4])
    text = cli("propagate", scans, "--labelled", "some", "--model", trained, "-o", "out", *GIVEN)
    assert "no class has the ids 777" in text
    assert (labels_in(Path("out"))[3][truth[3] == BUILDING] == 777).mean() > 0.95
