"""Labelling by clicks without a browser: the learner, the journal, the tiles and the score."""

import json
import shutil
from base64 import b64encode
from pathlib import Path

import numpy as np
import pytest
import yaml
from scipy.stats import binomtest

from rangeseg import UserError, evaluate
from rangeseg.dataset.simulate.drive import drive_scans, write_drive
from rangeseg.modules.labelling.clicks import merging, open_session, segments, write_labels
from rangeseg.modules.labelling.clicks.checking import Tally, accuracy, next_question
from rangeseg.modules.labelling.clicks.editing import Editing
from rangeseg.modules.labelling.clicks.journal import Action, Journal, Points
from rangeseg.modules.labelling.clicks.replay import read_rows
from rangeseg.modules.labelling.page import tiles
from rangeseg.modules.labelling.page.scene import Place
from rangeseg.modules.predict.load_labeller import LabellerOptions
from tests.helpers import history, stored

ROAD, SIDEWALK, CAR, BUILDING = 40, 48, 10, 50
WHOLE = Place(0)
slow = pytest.mark.slow


def labels_in(folder):
    return [np.fromfile(path, "<u4") & 0xFFFF for path in sorted(Path(folder).glob("labels/*"))]


def opened(drive, folder, *classes, model=None):
    folder.mkdir(exist_ok=True)
    session = open_session(drive, folder, model, classes, None, None, LabellerOptions())
    session.begin()
    session.open(0)
    return session


def ids_of(session):
    frames = range(len(session.tiled.names))
    return [session.classes.ids[session.classes_of(frame)] for frame in frames]


def clicks_on(truth, wanted, count, frames=None):
    """Random points of each wanted id, as (frame, point, id)."""
    rng, clicks = np.random.default_rng(0), []
    for raw_id in np.repeat(wanted, count).tolist():
        frame = int(rng.choice([f for f in frames or range(len(truth)) if raw_id in truth[f]]))
        clicks.append((frame, int(rng.choice(np.flatnonzero(truth[frame] == raw_id))), raw_id))
    return clicks


def click(session, clicks):
    session.add([Action(do="click", id=i, at=[session.point(f, p)]) for f, p, i in clicks])


def as_csv(path, clicks):
    Path(path).write_text("scan,point,id\n" + "".join(f"{f:06d},{p},{i}\n" for f, p, i in clicks))
    return path


def act(scene, place=WHOLE, **request):
    return scene.act(place, json.dumps(request).encode())


def iou(labels, truth, raw_id):
    one, other = np.concatenate(labels) == raw_id, np.concatenate(truth) == raw_id
    return (one & other).sum() / (one | other).sum()


def own_names(truth):
    """Classes with the street's ids, none of which is named like one of the model's."""
    return [f"kind{raw_id}={raw_id}" for raw_id in np.unique(np.concatenate(truth))]


@slow
def test_a_few_clicks_label_the_drive_in_any_number_of_turns(cli, street):
    truth = labels_in(street)
    clicks, classes = clicks_on(truth, np.unique(np.concatenate(truth)), 8), own_names(truth)
    cli("label", street, "-o", "whole", "--classes", *classes, "--replay", as_csv("a.csv", []))
    assert (np.concatenate(labels_in("whole")) == 65535).all()
    cli("label", street, "-o", "whole", "--replay", as_csv("a.csv", clicks))
    labels = labels_in("whole")
    assert np.mean(np.concatenate(labels) == np.concatenate(truth)) > 0.93
    assert all(labels[frame][point] == raw_id for frame, point, raw_id in clicks)
    assert iou(labels, truth, CAR) > 0.85

    for part in (clicks[:10], clicks[:20], clicks[20:]):
        cli(
            "label", street, "-o", "parts", "--classes", *classes, "--replay", as_csv("a.csv", part)
        )
    assert len(Journal(Path("parts/clicks.jsonl")).done) == len(clicks)
    assert all(map(np.array_equal, labels, labels_in("parts")))


@slow
def test_the_models_classes_are_matched_by_name_and_never_by_id(street, tmp_path):
    labels = ids_of(opened(street, tmp_path, f"Asphalt={CAR}", f"car={ROAD}", f"shed={BUILDING}"))
    swapped = [np.select([ids == CAR, ids == ROAD], [ROAD, CAR], 0) for ids in labels]
    assert (
        iou(swapped, labels_in(street), CAR) > 0.5 and iou(swapped, labels_in(street), ROAD) > 0.7
    )
    assert BUILDING not in np.concatenate(labels)


@slow
def test_a_click_takes_what_the_hover_has_shown_and_leaves_what_is_set(street, tmp_path):
    scene, rng = Editing("", opened(street, tmp_path)), np.random.default_rng(0)
    is_painted = np.abs(scene.dots(WHOLE).xyz[:, 0]) < 3
    act(scene, do="paint", id=99, dots=b64encode(np.packbits(is_painted)).decode())
    taken = []
    for dot, raw_id in zip(
        rng.integers(len(is_painted), size=12), [CAR, ROAD, 70] * 4, strict=True
    ):
        shown = scene.taken_by(WHOLE, int(dot), raw_id)
        act(scene, do="click", dot=int(dot), id=raw_id)
        ids, is_painted[dot] = scene.classes.ids[scene.colours(WHOLE).classes], False
        assert np.mean(ids[shown] == raw_id) > 0.99 and (ids[is_painted] == 99).all()
        taken.append(shown.sum())
    assert np.median(taken) > 10


@slow
def test_a_click_on_the_foot_of_a_car_does_not_spread_over_the_road(street, tmp_path):
    session = opened(street, tmp_path)
    tile, car, before = session.tile, session.class_of_id[CAR], session.labels.classes
    feet = {tile.across_the_ground(voxel, 0.4) for voxel in np.flatnonzero(before == car)[::20]}
    feet = sorted(voxel for voxel in feet - {-1} if tile.is_ground[voxel])[:8]
    for voxel in feet:
        act(Editing("", session), do="click", dot=voxel, id=CAR)
    gained = (session.labels.classes == car) & (before != car) & tile.is_ground
    assert len(feet) == 8 and (session.labels.classes[feet] == car).all() and gained.sum() < 30


@slow
def test_two_clicks_in_one_segment_split_it(street, tmp_path):
    session = opened(street, tmp_path)
    tile = session.tile
    inside = np.flatnonzero(
        tile.segment_of == np.bincount(tile.segment_of, tile.is_ground).argmax()
    )
    ends = inside[np.argsort(tile.xyz[inside, 0])[[0, -1]]]
    for voxel, raw_id in zip(ends.tolist(), (ROAD, SIDEWALK), strict=True):
        act(Editing("", session), do="click", dot=voxel, id=raw_id)
    nearer = np.linalg.norm(tile.xyz[inside, None] - tile.xyz[ends], axis=2).argmin(1)
    ids = session.classes.ids[session.labels.classes[inside]]
    assert np.array_equal(ids, np.array([ROAD, SIDEWALK])[nearer]) and min(np.bincount(nearer)) > 2


@slow
def test_what_is_set_outlasts_other_voxels_and_segments(street, tmp_path, monkeypatch):
    session = opened(street, tmp_path)
    scene, frame = Editing("", session), Place(0, 5)
    for place, raw_id, step in ((WHOLE, 99, 7), (frame, 81, 3)):
        chosen = np.arange(len(scene.dots(place).xyz)) % step == 0
        act(scene, place, do="paint", id=raw_id, dots=b64encode(np.packbits(chosen)).decode())
    assert (scene.classes.ids[scene.colours(frame).classes[::3]] == 81).all()
    first, voxels = session.journal.done[0].at[0], len(session.tile.xyz)

    shutil.rmtree(tmp_path / ".cache")
    monkeypatch.setattr(merging, "VOXEL", 0.37)
    monkeypatch.setattr(segments, "MERGING_COST", 3)
    labels = ids_of(again := opened(street, tmp_path))
    assert len(again.tile.xyz) < 0.6 * voxels and (labels[5][::3] == 81).all()
    assert len(first.indices) > 500 and (labels[0][first.indices] == 99).all()


@slow
def test_a_long_drive_has_tiles_that_learn_from_each_other(tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "FEWEST_FRAMES", 5)
    monkeypatch.setattr(tiles, "TILE_METRES", 25)
    drive = write_drive(tmp_path / "drive", drive_scans(1, 24, step=3, columns=256))
    truth = labels_in(drive)
    session = opened(drive, tmp_path / "out", *own_names(truth))
    assert [len(frames) for frames in session.tiled.tiles] == [8, 8, 8]
    assert 2 not in session.tile.frames  # no key frame, and yet it takes a click
    clicks = clicks_on(truth, np.unique(np.concatenate(truth[:8])), 8, range(8))
    click(session, clicks)
    labels = ids_of(session)
    assert all(labels[f][p] == i for f, p, i in clicks) and 2 in [f for f, _, _ in clicks]
    assert np.mean(labels[2] == truth[2]) > 0.9
    assert np.mean(np.concatenate(labels[16:]) == np.concatenate(truth[16:])) > 0.8

    # Undoing goes back to the tile of the action, and a new start gives the same labels.
    assert session.number == 2 and act(Editing("", session), Place(2), do="undo") == Place(0)
    assert all(map(np.array_equal, ids_of(session), ids_of(opened(drive, tmp_path / "out"))))


@slow
def test_scans_that_have_no_returns_or_no_intensity(cli, street, tmp_path):
    for name, count in (("a/0", None), ("b/0", 0), ("c/0", 3)):
        points = np.fromfile(street / "velodyne/000000.bin", "<f4").reshape(-1, 4)[:count, :3]
        (tmp_path / "scans" / name).parent.mkdir(parents=True)
        np.save(tmp_path / "scans" / name, np.r_[points, np.full((2, 3), np.nan, "f4")])
    Path("a.csv").write_text("scan,point,id\na/0,9,99\nb/0,0,10\nc/0,1,10\n")
    cli("label", "scans", "-o", "out", "--replay", "a.csv")
    full, empty, few = (np.fromfile(f"out/labels/{name}/0.label", "<u4") for name in "abc")
    assert full[9] == 99 and ROAD in full and not full[-2:].any() and few[1] == 10
    assert empty.tolist() == [10, 0]


@slow
def test_an_exported_model_gives_the_first_labels(cli, street, trained, tmp_path):
    cli("export", trained, "-o", "m.onnx")
    cli("predict", "m.onnx", street, "-o", "predicted")
    labels = ids_of(opened(street, tmp_path / "out", model=Path("m.onnx")))
    predicted = [np.fromfile(path, "<u4") for path in sorted(tmp_path.glob("predicted/**/*.label"))]
    assert np.mean(np.concatenate(labels) == np.concatenate(predicted)) > 0.8


def test_a_line_that_a_kill_has_cut_short_is_dropped_and_a_damaged_one_is_named(tmp_path):
    mask = np.arange(1000) % 7 == 0
    journal = Journal(path := tmp_path / "clicks.jsonl")
    journal.begin([{"name": "car", "ids": [1]}])
    journal.add([Action(do="paint", id=1, at=[Points.of_mask("a", "k", mask)])])
    path.write_bytes(path.read_bytes() + b'{"do": "cli')
    Journal(path).add([Action(do="undo")])
    (undone,) = Journal(path).undone
    assert np.array_equal(undone.at[0].indices, np.flatnonzero(mask)) and not Journal(path).done
    whole = path.read_text()
    for old, new, message in (
        ("paint", "pai", "line 2"),
        ('"format": 3', '"format": 9', "Upgrade"),
    ):
        path.write_text(whole.replace(old, new))
        with pytest.raises(UserError, match=message):
            Journal(path)


@pytest.mark.parametrize(
    "text",
    [
        "scan,point,id\n007,5,40\na b,6,10\n",
        'My clicks\r\n\r\nID;Scan;Point;note\r\n40;007;5,0;x\r\n;;;\r\n10;"a b";6;\r\n',
        "\ufeff# scan\tpoint\tid\n007\t5.0\t40\n# later\na b\t6\t10",
        "scan,point,id\n007,5.000e+00,4E1\na b,6,10",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_clicks_are_read_as_people_save_them(tmp_path, text, encoding):
    text = text.lstrip("\ufeff") if encoding == "utf-16" else text
    (path := tmp_path / "a.csv").write_bytes(text.encode(encoding))
    assert [row[1:] for row in read_rows(path)] == [("007", 5, 40), ("a b", 6, 10)]


@slow
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1,40\n", "names the columns"),
        ("scan,point,id\n0,1.5,40\n", "line 2: it needs"),
        ("scan,point,id\n0,-1,40\n", "line 2: it needs"),
        ("scan;point;id\n0;2.000;40\n", "line 2: it needs"),
        ("scan,point,id\n0,1,234,40\n", "line 2: it needs"),
        ("scan,point,id\n0,1,40\n12,1,40\n", "line 3: no scan is named '12'"),
        ("scan,point,id\n3,999999,40\n", "points, which count from 0"),
        ("scan,point,id\n3,1,7\n", "no class has the id 7"),
    ],
)
def test_a_faulty_file_of_clicks_changes_nothing(cli, street, text, message):
    Path("a.csv").write_text(text)
    assert message in cli("label", street, "-o", "out", "--replay", "a.csv", code=2)
    assert not Path("out").exists()


@slow
def test_nothing_of_the_users_is_replaced_and_no_label_passes_for_the_truth(cli, street, tmp_path):
    replay = ["--replay", as_csv("a.csv", [(0, 5, 99)])]
    copy = shutil.copytree(street, tmp_path / "copy")
    assert "is not of `label`" in cli("label", street, "-o", copy, *replay, code=2)
    assert "a part of the drive" in cli("label", copy, "-o", copy / "out", *replay, code=2)
    cli("label", street, "-o", "out", *replay)
    assert "Add it to --classes" in cli(
        "label", street, "-o", "out", "--classes", "a=1", *replay, code=2
    )
    shutil.copy(copy / "velodyne/000001.bin", copy / "velodyne/000000.bin")
    assert "not among these" in cli("label", copy, "-o", "out", *replay, code=2)

    shutil.copytree(street, "scans/sequences/00", ignore=shutil.ignore_patterns("labels"))
    shutil.copytree("out/labels", "scans/sequences/00/labels")
    assert "12 unchanged predictions" in cli("init", "scans", "-o", "mine")

    corrected = shutil.copy(street / "labels/000004.label", "out/labels")
    text = cli("label", street, "-o", "out", "--replay", as_csv("a.csv", [(4, 5, 99)]))
    assert "kept as it is" in text
    assert Path(corrected).read_bytes() == (street / "labels/000004.label").read_bytes()


@pytest.mark.parametrize(("scored", "right"), [(200, 187), (7, 7), (30, 0)])
def test_the_interval_is_wilsons(scored, right):
    expected = binomtest(right, scored).proportion_ci(method="wilson")
    assert accuracy([Tally(40, scored, right), Tally(9, 0, 0)]) == pytest.approx(
        (right / scored, *expected), abs=1e-4
    )


def test_the_interval_holds_where_tiles_have_unequal_shares_of_the_answers():
    rng, true = np.random.default_rng(0), 0.75 * 0.7 + 0.25 * 0.95
    draws = zip(rng.binomial(30, 0.7, 500), rng.binomial(170, 0.95, 500), strict=True)
    scores = np.array([accuracy([Tally(90, 30, a), Tally(30, 170, b)]) for a, b in draws])
    assert scores[:, 0].mean() == pytest.approx(true, abs=0.01)
    assert np.mean((scores[:, 1] < true) & (true < scores[:, 2])) > 0.92


@slow
def test_only_the_answers_at_the_held_out_place_are_scored(cli, street, tmp_path):
    truth, session = labels_in(street), opened(street, tmp_path / "out")
    scene, session.journal.seed = Editing("", session), 0
    click(session, clicks_on(truth, [ROAD, BUILDING, CAR], 4))
    write_labels(session, street, None)
    assert "nothing can be scored" in cli("init", "out", "-o", "mine")
    labels, asked = ids_of(session), []
    for number in range(150):
        _, frame, point, _ = next_question(session)
        asked.append((frame, point, int(truth[frame][point])))
        act(scene, do="answer", question=number, id=asked[-1][2])
    assert all(map(np.array_equal, labels, ids_of(session)))
    assert Tally.of(session) == (12, 150, sum(labels[f][p] == i for f, p, i in asked))
    assert len({frame for frame, _, _ in asked}) == 12
    files = ["-c", "mine/arch.yaml", "-d", "mine/data.yaml"]
    assert "lack the latest clicks" in cli("check", *files)

    act(scene, do="class", name="bench")
    write_labels(session, street, None)
    text = cli("init", "out", "-o", "mine", "--update")
    assert "new classes: bench" in text and "new in valid: checked" in text
    cli("init", "out", "-o", "anew")
    for folder in ("mine", "anew"):
        split = yaml.safe_load(Path(folder, "data.yaml").read_text())["split"]
        assert (split["train"], split["valid"], split["assisted"]) == ([], ["checked/scans"], ["."])
    for command in ("check", "stats", "preview"):
        assert "latest clicks" not in cli(command, *files)
    other = opened(street, tmp_path / "other")
    act(Editing("", other), do="class", name="dog")
    write_labels(other, street, None)
    text = cli("init", "out", "-o", "mine", "--update", "--assisted", "other", code=2)
    assert "the id 2 is dog in other, and bench in" in text
    cli("train", *files, "-n", "a", "--set", "train.max_epochs=2", "train.epoch_steps=5")
    trained_on = {int(key.split(":")[0][-6:]) for key in stored(Path("logs/a"))["trained_on"]}
    assert 0 in trained_on and max(trained_on) <= 7 and history(Path("logs/a"))[-1]["valid_acc"]
    points = np.sum(evaluate("logs/a")["confusion"]["counts"], 1)[1:].sum()
    assert points == len({answer for answer in asked if answer[0] >= 10}) > 10
    assert "never scored" in cli("evaluate", "logs/a", "--split", "train", code=2)
    assert "the labels are the same" in cli(
        "export", "logs/a", "-o", "m.onnx", "--int8", "--max-loss", 9
    )

    session.add([Action(do="undo")] * 151)
    write_labels(session, street, None)
    assert not list(tmp_path.glob("out/checked/**/*.pcd"))
