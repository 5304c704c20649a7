"""A folder of predictions holds one model's work, and its record says whose."""

import json
import shutil

import numpy as np

from rangeseg.common import files
from rangeseg.config.migrate import FORMAT
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.identity import KnownScans, scan_key, short_key
from rangeseg.modules.predict.folder import PredictionFolder

OTHER = ["--set", "post.method=none"]


def test_evaluate_credits_no_model_with_anothers_files(trained, cli):
    cli("predict", trained, "--split", "train", "-o", "out")
    assert "SEEN DATA" in cli("evaluate", "out")
    cli("predict", trained, "--split", "valid", "-o", "out", "--overwrite", *OTHER)
    assert "is not by the model" in cli("evaluate", "out", "--split", "train", code=2)


def test_other_ignored_classes_are_not_done_already(trained, cli):
    cli("predict", trained, "-o", "out")
    text = cli("predict", trained, "-o", "out", "--set", "learning_ignore.1=true", code=2)
    assert "differ in classes.ignored" in text


def test_no_confidence_outlives_its_labels(trained, cli, tmp_path):
    cli("predict", trained, "-o", "out", "--confidence")
    cli("predict", trained, "-o", "out", "--overwrite", *OTHER)
    assert not list(tmp_path.rglob("*.confidence.npy"))
    assert "labelled 7 scans" in cli("predict", trained, "-o", "out", "--confidence", *OTHER)


def test_a_second_job_cannot_write_meanwhile(trained, cli, monkeypatch):
    monkeypatch.setattr(files, "LOCK_WAIT_SECONDS", 0.1)
    claim, refusals = PredictionFolder.claim, []

    def with_a_rival(*arguments):
        monkeypatch.setattr(PredictionFolder, "claim", claim)
        refusals.append(cli("predict", trained, "-o", "out", *OTHER, code=2))
        return claim(*arguments)

    monkeypatch.setattr(PredictionFolder, "claim", with_a_rival)
    cli("predict", trained, "-o", "out")
    assert "another job is writing" in refusals[0]


def test_a_newer_record_asks_for_an_upgrade(trained, cli, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/rangeseg.json").write_text(json.dumps({"format": FORMAT + 1, "more": 1}))
    assert "Upgrade rangeseg" in cli("predict", trained, "-o", "out", code=2)


def test_scans_of_one_name_and_size_are_told_apart(tmp_path):
    refs = []
    for seed in range(2):
        np.random.default_rng(seed).random((4096, 4), np.float32).tofile(tmp_path / f"{seed}.bin")
        refs.append(FileScan("drive:1/0", "", tmp_path / f"{seed}.bin", None))
    moved = FileScan("drive:1/0", "", shutil.copy(refs[0].scan, tmp_path / "moved.bin"), None)
    known = KnownScans([scan_key(refs[0])])
    assert known.holds(scan_key(moved)) and not known.holds(scan_key(refs[1]))
    assert known.ids == {"drive:1/0"}
    assert KnownScans([f"{short_key(refs[0])}:#"]).holds(scan_key(refs[0]))  # an unknown digest


def test_poses_beside_the_labels_are_no_error(own_streets, cli):
    (own_streets.parent / "sequences/00/labels/poses.txt").write_text("1 0 0 0")
    assert "no errors" in cli("check", "-c", "res", "-d", own_streets)
