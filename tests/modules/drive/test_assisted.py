"""Checked and model-made labels through the whole loop, and frames that are labelled in part."""

import re
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from benchmarks.bags import START, name_at, write_drive_bag
from benchmarks.drive import picked
from rangeseg import evaluate
from rangeseg.config.data import NO_LABEL
from rangeseg.config.load import load_config
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.assisted import for_training
from rangeseg.dataset.bags import Bag
from rangeseg.dataset.formats import read_fields
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.simulate.drive import drive_scans
from rangeseg.dataset.simulate.streets import CAR, ROAD
from rangeseg.modules.training.trainer import Trainer
from tests.helpers import BOTH, TINY, same_weights, signal_at, stored
from tests.modules.drive.drives import FRAMES, labels_in, right_share

GIVEN = ["--poses", "poses.txt"]
SHORT = ["--set", *TINY, "train.epoch_steps=2"]
pytestmark = pytest.mark.filterwarnings("ignore:.*unlike the training data")

# Along the street, in frames of `STEP` metres. The street repeats itself only after 140 m.
STEP, LENGTH = 4, 26


@cache
def street_scans():
    return list(drive_scans(5, LENGTH, step=STEP, columns=256))


@st.composite
def routes(draw):
    """The street's frames in the order of driving, with pauses, turns back and leaps."""
    route = [draw(st.integers(0, 3))]
    for kind in draw(st.permutations(["on", "on", "pause", "back", "leap"])):
        if kind == "leap":
            route.append((route[-1] + draw(st.integers(9, 16))) % LENGTH)
        way = {"pause": 0, "back": -1}.get(kind, 1)
        for _ in range(draw(st.integers(4, 6)) if way else 2):
            route.append(int(np.clip(route[-1] + way, 0, LENGTH - 1)))
    return route


@settings(max_examples=3, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(first=routes(), second=routes(), has_tf=st.tuples(st.booleans(), st.booleans()))
def test_the_loop_keeps_validation_apart_and_scores_no_model_made_label(
    cli, tmp_path_factory, monkeypatch, first, second, has_tf
):
    monkeypatch.chdir(tmp_path_factory.mktemp("loop"))
    rng, frame_at, street = np.random.default_rng(0), {}, street_scans()
    for day, route in enumerate((first, [LENGTH - 1 - frame for frame in second])):
        stamps = START + day * 10**14 + np.arange(len(route)) * 6 * 10**9  # no time is near
        frame_at |= zip(map(name_at, stamps), route, strict=True)
        scans = [np.c_[street[i][0].xyz, street[i][0].intensity] for i in route]
        scans = [points + rng.normal(0, 0.01, points.shape) for points in scans]
        poses = np.linalg.inv(street[route[0]][1]) @ [street[i][1] for i in route]
        topics = ["/tf", "/tf_static"] * has_tf[day]
        write_drive_bag(Path(f"day{day}"), scans, poses, stamps, topics)

    def label(folder):
        for path in Path(folder).glob("*.pcd"):
            street[frame_at[path.stem]][0].labels.astype("<u4").tofile(path.with_suffix(".label"))

    def places(keys):
        names = (re.search(r"\d{10}_\d{9}", key)[0] for key in keys)
        return np.array([street[frame_at[name]][1][:3, 3] for name in names])

    estimate = [] if has_tf[0] else ["--poses", "estimate"]
    cli("suggest", "day0", "--count", 6, "-o", "scans/a", *estimate)
    label("scans/a")
    cli("init", "scans", "-o", "own", "--set", *TINY)
    cli("train", *BOTH, "-n", "first", *SHORT)
    cli("suggest", "day1", "--count", 3, "-o", "scans/b", "--model", "logs/first")
    label("scans/b")
    assert not re.search("neighbours.* b/", cli("init", "scans", "-o", "own", "--update"))
    cli("propagate", "day0", "--labelled", "scans", "--model", "logs/first", "-o", "out")
    cli("predict", "logs/first", "day1", "-o", "out.mcap")
    cli("init", "scans", "-o", "own", "--update", "--assisted", "out", "out.mcap")
    cli("train", *BOTH, "-n", "second", *SHORT)

    run, gap = stored(Path("logs/second")), load_config(None, "own/data.yaml").data.split.gap
    metres = np.linalg.norm(
        places(run["trained_on"])[:, None] - places(run["validated_on"]), axis=2
    )
    assert gap > 5 and metres.min() > gap - 1
    assert any(key.startswith("../out") for key in run["trained_on"])
    assert all(key.startswith("a/") for key in run["validated_on"])
    labelled = [key for key in run["trained_on"] if not key.startswith("../out")]
    assert evaluate("logs/second", split="train")["scans"] == len(labelled)


@pytest.mark.parametrize("output", [["out"], ["out", "--format", "ply"], ["out.mcap"]])
def test_assisted_scans_train_with_their_labels_and_resume(cli, drive, monkeypatch, output):
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("state").absolute()))
    picked(drive, [1, 10], Path("scans"))
    cli("propagate", drive, "--labelled", "scans", *GIVEN, "-o", *output)
    text = cli("init", "scans", "-o", "own", "--assisted", output[0], "--set", "split.gap=5", *TINY)
    reader = Reader(load_config("own/arch.yaml", "own/data.yaml"))
    kept = for_training(reader, find_scans(reader.data, "train"))[0]
    assert f"assisted: {len(kept)} of" in cli("check", *BOTH) and "near validation" in text
    truth = {len(ids): ids for frame, ids in labels_in(drive).items() if frame < 7}
    assert len(kept) == 6  # the frames 0 to 6, less the labelled one
    for ref in kept:
        ids = reader.raw_labels(ref)
        assert (ids == truth[len(ids)]).mean() > 0.85

    line = ["train", *BOTH, "--set", *TINY, "train.epoch_steps=4", "-n"]
    cli(*line, "whole")
    signal_at(monkeypatch, Trainer, "step", 2)
    cli(*line, "parts", code=75)
    cli("train", "--resume", "logs/parts")
    assert same_weights(Path("logs/whole"), Path("logs/parts"))


def test_assisted_labels_of_other_scans_are_refused(cli, trained, own_drive):
    cli("init", picked(own_drive, [1, 10], Path("scans")), "-o", "own")
    line = ["init", "scans", "-o", "own", "--update", "--assisted"]
    assert "is no output of" in cli(*line, "scans", code=2)
    cli("predict", trained, own_drive / "velodyne", "-o", "out")
    shutil.copy(own_drive / "velodyne/000005.bin", own_drive / "velodyne/000000.bin")
    assert "is not the scan of" in cli(*line, "out", code=2)
    assert not load_config(None, "own/data.yaml").data.split.assisted


def save_strokes(drive, frames, stroke_id):
    """Label the frames 0 and 11 whole, and some others at their first 50 points."""
    picked(drive, [0, FRAMES - 1, *frames], Path("some"))
    for frame in frames:
        ids = labels_in(drive)[frame]
        np.where(np.arange(len(ids)) < 50, stroke_id, 0).astype("<u4").tofile(
            f"some/labels/{frame:06d}.label"
        )


def test_a_partly_labelled_frame_is_filled_in_and_keeps_its_labels(cli, drive):
    save_strokes(drive, range(1, FRAMES - 1), 252)
    line = ["propagate", drive, "--labelled", "some", "-d", "semantic-kitti", *GIVEN, "-o"]
    assert "warning" not in cli(*line, "out")
    given = labels_in(Path("out"))
    assert given.keys() == set(range(1, FRAMES - 1))
    assert all((ids[:50] == 252).all() for ids in given.values())
    assert right_share(given, labels_in(drive)) > 0.88

    picked(drive, [3], Path("some"))
    cli(*line, "out", "--overwrite")
    assert not list(Path("out").rglob("000003.*")) and 4 in labels_in(Path("out"))


def test_only_the_checked_points_of_a_labelled_bag_are_scored(cli, trained, drive, monkeypatch):
    save_strokes(drive, [5], CAR)
    cli("propagate", drive, "--labelled", "some", "-d", "semantic-kitti", *GIVEN, "-o", "out.mcap")
    clouds = [frame.points().ravel() for frame, _ in Bag(Path("out.mcap")).frames()]
    assert [points["checked"].sum() for points in clouds[4:7]] == [0, 50, 0]
    assert np.array_equal(clouds[0]["label"], labels_in(drive)[0])

    monkeypatch.setenv("XDG_STATE_HOME", str(Path("another").absolute()))
    assert "9 unchanged predictions" in cli("init", "out.mcap", "-o", "own")
    assert "is a bag" in cli("accept", "out.mcap", code=2)
    checked = 50 + len(clouds[0]) + len(clouds[-1])
    for folder, form in (("plain", []), ("las", ["--format", "las"])):
        cli("extract", "out.mcap", "-o", folder, *form)
        scores = evaluate(trained, folder, overrides=["label_field=label", "skip_unlabelled=true"])
        assert (scores["scans"], sum(scores["points"].values())) == (3, checked)
    partial = sorted(Path("las").iterdir())[5]
    cli("accept", partial)
    scores = evaluate(trained, "las", overrides=["skip_unlabelled=true"])
    assert sum(scores["points"].values()) > checked + len(clouds[5]) / 2


def test_the_estimate_says_what_partly_labelled_frames_cannot_show(cli, drive):
    picked(drive, [2, 6], Path("some"))
    for frame in (2, 6):
        ids = labels_in(drive)[frame]
        np.where(np.isin(ids, (CAR, ROAD)), ids, NO_LABEL).astype("<u4").tofile(
            f"some/labels/{frame:06d}.label"
        )
    text = cli("propagate", drive, "--labelled", "some", *GIVEN, "-o", "out", "--format", "ply")
    assert "warning: no frame is labelled whole" in text
    fields = read_fields(next(Path("out").rglob("000004.ply")), Sensor())
    assert set(fields["label"]) == {-1, CAR, ROAD}
