"""No label is wrong or lost in silence: pairing, provenance and honest scores."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from rangeseg import UserError, evaluate
from rangeseg.cli import main
from rangeseg.config.load import load_config
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.formats import read_fields
from rangeseg.dataset.formats.writing import as_file, as_points
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.simulate.streets import street_scan
from rangeseg.dataset.truth import labelled_scans
from tests.bags import cloud, write_mcap, xyzi
from tests.editors import save_as_hitachi
from tests.helpers import BOTH, TINY, history, stored

pytestmark = pytest.mark.filterwarnings("ignore:.*unlike the training data")
UPDATE = ["init", "scans", "-o", "own", "--update"]


def street(seed):
    """Points (N, 4) and labels (N,). Every 50th slot has no return."""
    scan = street_scan(100 + seed, columns=96)
    points = np.column_stack([scan.xyz, scan.intensity]).astype("f4")
    points[::50, :3] = 0
    return points, scan.labels.astype("<u4")


def save(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.tobytes())


def save_fields(path, points, **fields):
    columns = dict(zip(("x", "y", "z", "intensity"), points.T, strict=False)) | fields
    save(path, as_file(as_points(columns), Path(path).suffix[1:]))


def add_scan(name, seed, labelled=True):
    points, labels = street(seed)
    path = Path("scans", name)
    save(f"{path}.bin", points)
    if labelled:
        save(path.parent / "labels" / f"{path.name}.label", labels)


def used(split):
    reader = Reader(load_config("own/arch.yaml", "own/data.yaml"))
    return [ref.id for ref in labelled_scans(reader, split)]


def make_project():
    for seed in range(5):
        add_scan(f"round1/{seed:03d}", seed)
    for seed in range(2):
        save(f"next/{seed:03d}.bin", street(10 + seed)[0])
    assert main(["init", "scans", "-o", "own", "-c", "res", "--ignore", "0", "--set", *TINY]) == 0


@pytest.fixture
def project(cli, tmp_path, monkeypatch):
    """Five labelled scans, of which 004 validates, and two new ones. It has its own ledger."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    make_project()


def resave(source, target):
    """As an editor that drops empty slots and fields, reorders and rounds, and does no more."""
    fields = read_fields(Path(source), Sensor())
    xyz = np.column_stack([fields[axis] for axis in "xyz"])
    kept = np.random.default_rng(0).permutation(np.flatnonzero(xyz.any(1)))
    save_as_hitachi(Path(target), xyz[kept].round(3), fields["label"][kept])


# Pairing


@pytest.mark.parametrize("rival", ["labels/004.pcd", "labels/004.npy", "004.label"])
def test_two_sources_must_agree(project, cli, rival):
    points, labels = street(4)

    def save_rival(ids):
        if rival.endswith("pcd"):
            save_fields(f"scans/round1/{rival}", points[:, :3], label=ids)
        elif rival.endswith("npy"):
            np.save(f"scans/round1/{rival}", ids)
        else:
            save(f"scans/round1/{rival}", ids)

    save_rival(labels)
    assert used("valid") == ["round1/004"]
    save_rival(np.where(np.arange(len(labels)) == 7, 81, labels).astype("<u4"))
    for line in (["check", *BOTH], ["train", *BOTH], UPDATE):
        text = cli(*line, code=2)
        assert "differ at 1 points" in text and rival in text and "labels/004.label" in text


@pytest.mark.parametrize("name", ["001_edited.ply", "001 - Cloud.pcd", "007.label", "b/001.pcd"])
def test_an_orphan_is_refused_by_name(project, cli, name):
    save(f"scans/round1/labels/{name}", b"")
    save("scans/round1/labels/notes.txt", b"all done")
    lines = [UPDATE, ["init", "scans", "-o", "other"]]
    for line in lines if "/" in name else [*lines, ["check", *BOTH], ["train", *BOTH]]:
        text = cli(*line, code=2)
        assert f"{name} has no scan" in text and "notes" not in text


def test_a_label_file_serves_one_scan(project, cli):
    os.rename("scans/round1/labels", "scans/labels")
    assert len(used("train")) == 4
    os.rename("next", "scans/round2")
    for line in (UPDATE, ["train", *BOTH]):
        assert "round1/000.bin and of" in cli(*line, code=2)
    for seed in range(2):  # with labels of their own, they claim no others
        add_scan(f"round2/{seed:03d}", 10 + seed)
    cli(*UPDATE)
    assert len(used("train")) == 6


def test_labels_below_one_folder_keep_the_scans_folders(project, cli):
    for seed, folder in enumerate("ab", 10):
        points, labels = street(seed)
        save(f"scans/round2/{folder}/000.bin", points)
        save_fields(f"scans/round2/labels/{folder}/000.ply", points, label=labels)
    cli(*UPDATE)
    assert used("train")[-2:] == ["round2/a/000", "round2/b/000"]


def test_two_class_fields_need_a_choice(cli):
    for seed in range(2):
        points, labels = street(seed)
        objects = np.arange(len(labels), dtype="u4") // 500
        save_fields(f"scans/{seed}.ply", points, label=objects, **{"class": labels})
    assert "'label' and 'class'" in cli("init", "scans", "-o", "own", code=2)
    cli("init", "scans", "-o", "own", "--set", "label_field=class")
    assert "class_40" in Path("own/data.yaml").read_text()


def test_corrections_in_a_second_field_are_not_dropped(project, trained, cli):
    cli("predict", trained, "next", "-o", "out", "--format", "ply")
    fields = read_fields(Path("out/000.ply"), Sensor())
    own = {name: fields[name] for name in ("label", "confidence", "proposed")}
    second = np.where(fields["x"] > 5, 50, 0).astype("u4")
    save_fields("next/labels/000.ply", street(10)[0], **own, classification=second)
    os.rename("next", "scans/round2")
    assert "'label' and 'classification'" in cli(*UPDATE, code=2)


def test_a_file_without_labels_counts_as_missing(cli):
    for seed in range(6):
        add_scan(f"{seed}", seed)
    for seed in (4, 5):
        save(f"scans/labels/{seed}.label", np.zeros_like(street(seed)[1]))
    cli("init", "scans", "-o", "own", "--ignore", 0)
    assert (used("train"), used("valid")) == (["0", "1", "2"], ["3"])
    cli("check", *BOTH, "--json", "c.json", "--set", "split.train=[0.bin, 1.bin, 4.bin]")
    assert json.loads(Path("c.json").read_text())["splits"]["train"]["scans"] == 2
    assert "gives no point a label" in cli("train", *BOTH, "--set", "split.valid=5.bin", code=2)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("labels/a.bin", "u1"), ("semantic_mask/a.bin", "<i8"), ("labels/a.npy", "<u4")],
)
def test_other_label_files(cli, name, kind):
    for seed, split in enumerate(("train", "val")):
        points, labels = street(seed)
        save(f"scans/{split}/points/a.bin", points)
        save(f"scans/{split}/{name}", labels.astype(kind))
        if name.endswith("npy"):
            np.save(f"scans/{split}/{name}", labels | 7 << 16)
    cli("init", "scans", "-o", "own")
    config = load_config("own/arch.yaml", "own/data.yaml")
    (ref,) = find_scans(config.data, "valid")
    np.testing.assert_array_equal(Reader(config).scan(ref, labelled=True).labels, street(1)[1])


def test_positions_in_a_list_with_gaps_are_no_new_ids(project, cli):
    points, labels = street(10)
    known = sorted(load_config(None, "own/data.yaml").data.class_of_id)
    save("scans/round2/000.bin", points)
    save_as_hitachi(
        Path("scans/round2/labels/000.pcd"), points[:, :3], np.searchsorted(known, labels)
    )
    assert "an entry for every number" in cli(*UPDATE, code=2)


# Provenance


@pytest.mark.parametrize(
    "way", ["label file", "saved again", "as a scan", "with its record", "cloud elsewhere"]
)
def test_an_unchanged_prediction_is_no_truth_until_it_is_accepted(project, trained, cli, way):
    as_labels = way in ("label file", "with its record")
    cli(
        "predict", trained, "next/000.bin", "-o", "out", "--format", "label" if as_labels else "ply"
    )
    file = Path("scans/new/labels/a.label" if as_labels else "scans/new/labels/a.ply")
    if way == "as a scan":
        file = Path("scans/new/a.ply")
    else:
        save("scans/new/a.bin", street(10)[0])
    save(file, Path("out/000").with_suffix(file.suffix).read_bytes())
    if way == "saved again":
        resave(file, file.with_suffix(".pcd"))
        file.unlink()
        file = file.with_suffix(".pcd")
    if way == "with its record":
        shutil.copy("out/rangeseg.json", file.parent)
    if way in ("with its record", "cloud elsewhere"):
        shutil.rmtree("state")  # as on another machine
    shutil.rmtree("out")

    assert str(file) in cli(*UPDATE) and len(used("train")) == 4
    assert "unchanged prediction" in cli("evaluate", trained, "scans/new", code=2)
    assert "unchanged prediction" in cli("train", *BOTH, "--set", "split.train=new", code=2)
    cli("accept", file)
    cli(*UPDATE)
    assert used("train")[-1] == "new/a"


@pytest.mark.parametrize("kind", ["pcd", "ply", "las"])
def test_a_suggested_file_has_labels_only_once_it_is_edited(cli, kind):
    save("drive/0.bin", street(0)[0])
    cli("suggest", "drive", "--count", 1, "-o", "scans", "--format", kind)
    assert "no scan has labels" in cli("init", "scans", "-o", "own")
    fields = read_fields(Path(f"scans/0.{kind}"), Sensor())
    save_fields(f"scans/0.{kind}", street(0)[0], label=street(0)[1], proposed=fields["proposed"])
    assert "class_40" in cli(*UPDATE)


def test_an_untouched_suggestion_beside_true_labels_changes_nothing(project, cli):
    cli("suggest", "scans/round1/004.bin", "--count", 1, "-o", "out", "--format", "ply")
    shutil.copy("out/004.ply", "scans/round1/labels")
    assert used("valid") == ["round1/004"]


def test_a_correction_that_keeps_the_counts_is_one(project, trained, cli):
    cli("predict", trained, "next", "-o", "out")
    save("scans/new/a.bin", street(10)[0])
    save("scans/new/a.label", np.fromfile("out/000.label", "<u4")[::-1])
    cli(*UPDATE)
    assert used("train")[-1] == "new/a"


@pytest.mark.parametrize(
    "output", [["scans"], ["scans/round1/labels"], ["scans/round1/labels", "--format", "pcd"]]
)
def test_predict_never_hides_or_deletes_true_labels(project, trained, cli, output):
    before = {path: path.read_bytes() for path in Path("scans").rglob("*.label")}
    scans = "scans" if output == ["scans"] else "scans/round1"
    assert "has the labels" in cli("predict", trained, scans, "--overwrite", "-o", *output, code=2)
    assert {path: path.read_bytes() for path in Path("scans").rglob("*.label")} == before


def test_overwrite_spares_all_that_rangeseg_has_not_written(project, trained, cli):
    line = ["predict", trained, "next", "-o", "out", "--overwrite"]
    cli(*line)
    save("out/000.label", b"corrected")
    assert (
        "labelled 1 scan " in (text := cli(*line, "--set", "post.method=none")) and "kept" in text
    )
    assert Path("out/000.label").read_bytes() == b"corrected"
    save("other/001.label", b"true")
    assert "never replaced" in cli("predict", trained, "next", "-o", "other", "--overwrite", code=2)

    save("s.json", b"a report of any kind")
    cli("evaluate", trained, "--json", "s.json", "--overwrite", "--set", "post.method=none")
    assert "miou" in Path("s.json").read_text() and not Path("s.json.bak").exists()
    edited = Path("own/data.yaml").read_text().replace("class_10", "car")
    Path("own/data.yaml").write_text(edited)
    cli("init", "scans", "-o", "own", "--overwrite")
    assert Path("own/data.yaml.bak").read_text() == edited


def test_no_report_or_model_takes_the_place_of_data(trained, cli):
    checkpoint, (points, labels) = (trained / "best.pt").read_bytes(), street(0)
    data = {"best.pt": checkpoint, "SENet": checkpoint, "a.csv": b"x,y,z\n1,2,3\n"}
    for name, content in (data | {"a.BIN": points.tobytes(), "a.label": labels.tobytes()}).items():
        save(name, content)
        for line in (["evaluate", trained, "--json"], ["compare", trained, "--csv"]):
            assert "never replaced" in cli(*line, name, "--overwrite", code=2)
        assert Path(name).read_bytes() == content
    for _ in range(2):
        cli("compare", trained, "--csv", "table.csv", "--overwrite")


def test_a_labelled_bag_replaces_only_a_labelled_bag(trained, cli):
    save("a.bin", street(0)[0])
    write_mcap(Path("recorded.mcap"), [cloud(xyzi(street(1)[0]), 0)])
    line = ["predict", trained, "a.bin", "--overwrite", "-o"]
    assert "never replaced" in cli(*line, "recorded.mcap", code=2)
    for _ in range(2):
        cli(*line, "labelled.mcap")


def test_done_already_means_the_same_content_topic_and_settings(project, trained, cli):
    points = street(0)[0]
    write_mcap(Path("a.mcap"), [cloud(xyzi(points), 0, topic) for topic in ("/left", "/right")])
    cli("predict", trained, "a.mcap", "--topic", "/left", "-o", "bag")
    assert "another scan" in cli(
        "predict", trained, "a.mcap", "--topic", "/right", "-o", "bag", code=2
    )

    line = ["predict", trained, "next", "-o", "out"]
    cli(*line)
    os.utime("next/000.bin", (1, 1))
    assert "2 were done already" in cli(*line)
    assert "network.column_stride" in cli(*line, "--set", "network.column_stride=3", code=2)
    points = street(10)[0]
    points[1] += 1
    save("next/000.bin", points)
    os.utime("next/000.bin", (1, 1))
    assert "another scan" in cli(*line, code=2)


def test_suggest_can_be_repeated_and_keeps_the_frames_that_have_labels(project, cli):
    cli("suggest", "scans", "--count", 3, "-o", "out")
    os.remove("out/ranking.csv")
    cli("suggest", "scans", "--count", 3, "-o", "out")
    labelled, edited, _ = sorted(Path("out").glob("*.bin"))
    save(Path("out/labels") / f"{labelled.stem}.label", b"work")
    save(edited, b"work")
    save("more/x.bin", street(20)[0])
    cli("suggest", "more", "--count", 1, "-o", "out", "--overwrite")
    assert sorted(Path("out").glob("*.bin")) == [labelled, edited, Path("out/x.bin")]


def test_one_bad_scan_ends_no_job(project, trained, cli):
    save("next/0005.bin", street(12)[0] * 1000)
    text = cli("predict", trained, "next", "-o", "out", code=2)
    assert "labelled 2 scans" in text and "0005.bin" in text and Path("out/001.label").exists()
    cli("suggest", "next", "--count", 2, "-o", "chosen", "--model", trained)
    assert "0005,unreadable" in Path("chosen/ranking.csv").read_text()


STEPS = st.sampled_from(
    [
        *("suggest", "predict", "predict", "predict beside", "update", "init"),
        *("correct", "correct in place", "copy", "copy", "resave", "rename", "touch"),
    ]
)


@settings(
    max_examples=15,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    steps=st.lists(
        st.tuples(
            STEPS, st.sampled_from(["label", "pcd", "ply"]), st.booleans(), st.integers(0, 5)
        ),
        min_size=8,
        max_size=14,
    )
)
def test_no_sequence_of_commands_loses_work_or_trains_on_a_prediction(
    project, trained, tmp_path_factory, tmp_path, monkeypatch, steps
):
    folder = shutil.copytree(tmp_path, tmp_path_factory.mktemp("loop") / "project")
    monkeypatch.chdir(folder)
    for seed in range(20, 23):
        save(f"drive/{seed}.bin", street(seed)[0])
    # A user's labels are the true ones with the id 81 at some points, which the model lacks.
    work = {path: path.read_bytes() for path in Path("scans").rglob("*.label")}
    first_ids = {f"round1/{seed:03d}" for seed in range(5)}

    def run(*arguments):
        assert main(list(map(str, arguments))) in (0, 2)

    def correct(source, target, number):
        points, labels = street(int(source.stem))
        labels[1 : 3 + number] = 81
        if target.suffix == ".label":
            save(target, labels)
        else:
            save_fields(target, points, label=labels, confidence=points[:, 3])
        work[target] = target.read_bytes()

    start = [("suggest", "", False, 2), ("predict", steps[0][1], False, 0)]
    for step, kind, overwrite, number in [*start, *steps, ("update", "", False, 0)]:
        flags = ["--overwrite"] if overwrite else []
        proposals = sorted(Path("out").glob("2?.*"))
        source = proposals[number % len(proposals)] if proposals else None
        target = source and Path("scans/new/labels", source.name)
        if step == "suggest":
            run("suggest", "drive", "--count", 1 + number % 3, "-o", "scans/new", *flags)
        elif step.startswith("predict"):
            output = "out" if step == "predict" else ["scans/new", "scans/new/labels"][number % 2]
            flags += ["--set", f"post.method={['knn', 'none'][number % 2]}"]
            run("predict", trained, "scans/new", "-o", output, "--format", kind, *flags)
        elif step == "update":
            run(*UPDATE)
        elif step == "init":
            run("init", "scans", "-o", "own", "-c", "res", "--ignore", 0, *flags, "--set", *TINY)
        elif step == "touch":
            for path in Path("scans").rglob("*.bin"):
                os.utime(path, (number, number))
        elif source and step.startswith("correct"):
            correct(source, source if step == "correct in place" else target, number)
        elif source and not any(
            path.stem == source.stem for path in work if "labels" in path.parts
        ):
            if step == "resave" and source.suffix != ".label":
                resave(source, target.with_suffix(".pcd"))
            else:
                save(target, source.read_bytes())
                if source in work:
                    work[target] = work[source]
            if step == "rename":
                source.unlink()
                work.pop(source, None)

        assert {path: path.read_bytes() for path in work} == work
        reader = Reader(load_config("own/arch.yaml", "own/data.yaml"))
        for split in ("train", "valid"):
            try:
                refs = labelled_scans(reader, split)
            except UserError:
                continue  # nothing is trained on
            for ref in refs:
                assert ref.id in first_ids or 81 in reader.raw_labels(ref)


# Honest scores


def test_copies_of_validation_scans_are_not_trained_on(project, cli):
    points, labels = street(4)
    add_scan("more/copy", 4)
    save_fields("scans/more/saved.ply", points[::-1], label=labels[::-1], confidence=points[:, 3])
    assert "copies of validation scans: more/copy.bin, more/saved.ply" in cli(*UPDATE)
    for name in ("copy.bin", "saved.ply"):
        assert "share 1 scans" in cli("train", *BOTH, "--set", f"split.train=more/{name}", code=2)


def test_seen_data_is_found_under_any_name_and_through_pretrained_weights(project, cli):
    cli("train", *BOTH, "-n", "first")
    points, labels = street(0)
    save_fields("held/a.ply", points[::-1], label=labels[::-1], confidence=points[:, 3])
    assert evaluate("logs/first", "held")["seen_data"] and not evaluate("logs/first")["seen_data"]
    swapped = ["--set", "split.train=round1/004.bin", "split.valid=round1/001.bin"]
    cli("train", *BOTH, "-n", "second", "-p", "logs/first", *swapped)
    assert history(Path("logs/second"))[-1]["valid_seen_data"]
    assert evaluate("logs/second")["seen_data"] and evaluate("logs/second", "held")["seen_data"]


def test_compare_parts_runs_whose_labels_differ(project, cli):
    cli("train", *BOTH, "-n", "before")
    save("scans/round1/labels/004.label", street(4)[1][::-1])
    cli("train", *BOTH, "-n", "after", "--set", "train.seed=1")
    assert "not scored on the same" in cli("compare", "logs", "--json", "c.json")
    assert len(json.loads(Path("c.json").read_text())["groups"]) == 2


def test_the_headline_of_own_data_is_of_the_classes_present(project, cli):
    save("scans/round1/labels/004.label", np.where(street(4)[1] == 10, 10, 40).astype("<u4"))
    cli(
        "train",
        *BOTH,
        "-n",
        "run",
        "--set",
        "optimizer.name=adamw",
        "train={max_epochs: 20, validate_epochs: 20}",
    )
    scores = evaluate("logs/run")
    assert scores["miou"] == pytest.approx(
        (scores["iou"]["class_10"] + scores["iou"]["class_40"]) / 2
    )
    assert scores["miou"] > 0 and len(scores["iou"]) > 2


def stamp(seconds):
    return f"{1_700_000_000 + int(seconds)}_{round(seconds % 1 * 10)}00000000"


def test_neighbours_in_time_stay_in_one_split(cli):
    times = [0, 20, 40, 60, 80, 100, 120, 120.3, 120.8, 121]
    for seed, seconds in enumerate(times):
        add_scan(f"round1/{stamp(seconds)}", seed)
    cli("init", "scans", "-o", "own", "-c", "res", "--set", *TINY)
    valid = [f"round1/{stamp(seconds)}" for seconds in times[6:]]
    assert used("valid") == valid and len(used("train")) == 6
    cli("train", *BOTH, "-n", "run")

    for seed, seconds in enumerate([50, 118, 120.5, 124], 20):
        add_scan(f"round{1 + seed % 2}/{stamp(seconds)}", seed)
        save(f"drive/{stamp(seconds)}.bin", street(seed + 10)[0])
    cli("suggest", "drive", "--count", 4, "-o", "out", "--model", "logs/run")
    assert [path.stem for path in Path("out").glob("*.bin")] == [stamp(50)]
    assert "neighbours of validation scans" in cli(*UPDATE)
    assert used("valid") == valid and len(used("train")) == 7


def test_suggest_knows_a_validation_place_without_any_times(project, cli):
    cli("train", *BOTH, "-n", "run")
    save("next/near.bin", street(4)[0] * np.float32([1.04, 1.04, 1.04, 1]))
    cli("suggest", "next", "--count", 3, "-o", "out", "--model", "logs/run")
    assert "near,near validation" in Path("out/ranking.csv").read_text()
    assert sorted(path.stem for path in Path("out").glob("*.bin")) == ["000", "001"]


def test_suggest_finds_a_validation_scans_neighbours_by_their_numbers(project, cli):
    cli("train", *BOTH, "-n", "run")
    for number, seed in ((0, 10), (500, 4), (510, 11), (999, 12)):
        save(f"drive/frame{number}.bin", street(seed)[0])
    cli("suggest", "drive", "--count", 4, "-o", "out", "--model", "logs/run")
    assert sorted(path.stem for path in Path("out").glob("*.bin")) == ["frame0", "frame999"]


def test_update_keeps_the_validation_set_when_its_folder_gains_labels(cli):
    for seed, name in enumerate(["a/0", "a/1", "b/0", "b/900"]):
        add_scan(name, seed, labelled=name != "b/900")
    cli("init", "scans", "-o", "own")
    add_scan("b/900", 3)
    assert "valid keeps" in cli(*UPDATE)
    assert (used("train"), used("valid")) == (["a/0", "a/1", "b/900"], ["b/0"])


def test_update_keeps_a_removal_and_the_files_mode(project, cli):
    file = Path("own/data.yaml")
    file.write_text(file.read_text().replace("[round1/000.bin", "[round1/001.bin"))
    file.chmod(0o660)
    add_scan("round2/000", 10)
    for _ in range(2):
        assert "removed them: round1/000.bin" in cli(*UPDATE)
    assert used("train") == ["round1/001", "round1/002", "round1/003", "round2/000"]
    assert file.stat().st_mode & 0o777 == 0o660


# Checked labels, and frames that are labelled in part


@pytest.mark.parametrize("where", ["beside the scan", "elsewhere, and older"])
def test_true_labels_that_a_model_gets_right_stay_true(project, trained, cli, where):
    cli("predict", trained, "next/000.bin", "-o", "first")
    shutil.rmtree("state")
    save("scans/new/a.bin", street(10)[0])
    save("scans/new/labels/a.label", Path("first/000.label").read_bytes())
    if where != "beside the scan":
        os.utime("scans/new/labels/a.label", (10**9, 10**9))
    for _ in range(2):
        scan = "scans/new" if where == "beside the scan" else "next/000.bin"
        cli("predict", trained, scan, "-o", "out", "--overwrite")
        assert "prediction" not in cli(*UPDATE) and used("train")[-1] == "new/a"


def test_a_repeated_prediction_adds_nothing_to_the_ledger(project, trained, cli):
    sizes = set()
    for _ in range(2):
        cli("predict", trained, "next", "-o", "out", "--overwrite")
        sizes.add(Path("state/rangeseg/predictions").stat().st_size)
    assert len(sizes) == 1


@pytest.mark.parametrize("kind", ["ply", "label"])
def test_init_says_how_many_labels_of_a_prediction_were_changed(project, trained, cli, kind):
    os.rename("next", "scans/new")
    cli("predict", trained, "scans/new/000.bin", "-o", "scans/new/labels", "--format", kind)
    path = Path(f"scans/new/labels/000.{kind}")
    if kind == "ply":
        fields = read_fields(path, Sensor())
        ids = np.where(np.isin(np.arange(len(fields["x"])), [1, 2, 3]), 81, fields["label"])
        save_fields(path, street(10)[0], label=ids, proposed=fields["proposed"])
    else:
        ids = np.fromfile(path, "<u4")
        ids[1:4] = 81
        save(path, ids)
    assert "1 corrected prediction, with labels changed: new/000 in 3 of" in cli(*UPDATE)


def test_the_blank_of_a_pcd_file_is_no_class(cli):
    for seed in range(3):
        points, labels = street(seed)
        save(f"scans/{seed}.bin", points)
        save_as_hitachi(
            Path(f"scans/labels/{seed}.pcd"), points[:, :3], labels % 7 * (points[:, 0] > 0)
        )
    assert "ignored ids: 0" in cli("init", "scans", "-o", "own")


def test_a_single_class_is_refused_and_sparse_labels_are_named(cli, trained):
    for seed in range(3):
        points, labels = street(seed)
        save(f"scans/{seed}.bin", points)
        save(f"scans/{seed}.label", (labels == 10).astype("<u4"))
    assert "background must be a class" in cli("init", "scans", "-o", "own", "--ignore", 0, code=2)
    cli("init", "scans", "-o", "own")
    for command in ("check", "train"):
        assert "background must be" in cli(command, *BOTH, "--set", "classes.0.ignore=true", code=2)
    for seed in range(3):
        labels = street(seed)[1]
        labels[np.arange(len(labels)) % 25 != 1] = 2**32 - 1
        save(f"scans/{seed}.label", labels)
    assert "96.0% of the points have no label" in cli("init", "scans", "-o", "sparse")
    assert "95.9%" in cli("check", "-c", "sparse/arch.yaml", "-d", "sparse/data.yaml")
    assert "95.9% of the points have no label" in cli("evaluate", trained, "scans")


@pytest.mark.parametrize("classes", [["road=40", "car=10,252"], ["classes.yaml"]])
def test_classes_are_named_once_before_any_labelling(cli, classes):
    Path("classes.yaml").write_text("classes: {road: 40, car: [10, 252]}")
    for seed in range(3):
        add_scan(f"{seed}", seed, labelled=False)
    cli("init", "scans", "-o", "own", "--classes", *classes)
    for seed in range(3):
        add_scan(f"{seed}", seed)
    cli(*UPDATE)
    entries = load_config(None, "own/data.yaml").data.classes
    assert [(entry.name, entry.ids) for entry in entries[:2]] == [
        ("road", [40]),
        ("car", [10, 252]),
    ]
    assert "class_50" in [entry.name for entry in entries] and used("valid") == ["2"]
    assert "--classes" in cli("init", "scans", "-o", "other", "--classes", "a=1", "b=1", code=2)


def test_with_few_validation_scans_or_none_the_last_weights_are_kept(project, cli):
    line = ["train", *BOTH, "--set", "train.max_epochs=3"]
    assert "on 1 scan. The last weights" in cli(*line, "-n", "few")
    assert "nothing was scored" in cli(*line, "split.valid=[]", "-n", "none")
    assert "nothing was scored" in cli("train", "--resume", "logs/none")
    for run in ("few", "none"):
        assert stored(Path("logs", run), "best.pt")["state"]["epoch"] == 3
    assert {row["valid_iou"] for row in history(Path("logs/none"))} == {None}
    cli("predict", "logs/none", "next", "-o", "out")
    cli("bench", *BOTH, "--steps", 1, "--set", "split.valid=[]")
