"""`--fuse`, with a model whose mistakes are known and with a trained one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from rangeseg import evaluate
from rangeseg.config.load import load_config
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.poses.locating import open_drive
from rangeseg.dataset.reader import Reader
from rangeseg.modules.checkpoint.saved_model import SavedModel
from rangeseg.modules.drive import fusion
from rangeseg.modules.inference.labeller import Labeller
from rangeseg.modules.inference.predictor import LabelledScan
from tests.modules.drive.drives import FRAMES, labels_in


class Erring(Labeller):
    """Gives the true classes, but in each frame takes another fifth of the turn for a building."""

    precision = "fp32"
    predict = time_stages = None

    def label(self, scans, extras=()):
        for ref, scan, cloud in scans:
            self.asked.append(ref)
            truth = Reader(self.config).cloud(ref).truth.long()
            turn = torch.atan2(cloud.points[1], cloud.points[0]) / (2 * np.pi) + 0.5
            wrong = (turn * 5).long() == 2 * int(ref.scan.stem) % 5
            classes = torch.where(wrong, self.classes.names.index("building"), truth).numpy()
            yield LabelledScan(ref, scan, cloud, classes, np.full(len(scan), 0.8, np.float32))


@pytest.fixture(scope="module")
def erring(drive, streets):
    config = load_config(None, streets, root=drive.parents[1])
    model = SavedModel(path=Path("erring"), digest="", weights={}, config=config)
    labeller, refs = Erring(model, config, print), find_scans(config.data, "train")
    labeller.asked = []
    return labeller, open_drive(refs, Reader(config), drive / "poses.txt")


@pytest.mark.slow
def test_other_frames_outvote_a_mistake_and_what_moves_keeps_its_class(erring):
    labeller, drive = erring
    truth = np.concatenate([drive.reader.cloud(ref).truth for ref in drive.refs])
    alone = np.concatenate([s.classes for s in labeller.predictor().label(drive.refs, None)])
    done = list(fusion.fusing(labeller, drive).label(drive.refs, None))
    fused, confidence = (np.concatenate([own[i] for own in done]) for i in (3, 4))
    assert (alone == truth).mean() < 0.87 and (fused == truth).mean() > 0.95
    for name in ("car", "person"):
        own = labeller.classes.names.index(name)
        before, after = (
            ((p == own) & (truth == own)).sum() / ((p == own) | (truth == own)).sum()
            for p in (alone, fused)
        )
        assert after >= before > 0.5
    # Unanimous votes keep the model's own confidence, and are never surer than it.
    assert 0.79 < confidence.max() < 0.81 and confidence[fused != truth].mean() < 0.6


@pytest.mark.slow
def test_a_frame_gets_the_same_labels_from_its_window_as_from_the_whole_drive(erring, monkeypatch):
    labeller, drive = erring
    monkeypatch.setattr(fusion, "WINDOW", 2)
    predictor = fusion.fusing(labeller, drive)
    whole = list(predictor.label(drive.refs, None))
    labeller.asked.clear()
    some = list(predictor.label([drive.refs[1], drive.refs[9]], None))
    assert labeller.asked == [drive.refs[i] for i in (0, 1, 2, 3, 7, 8, 9, 10, 11)]
    for own, number in zip(some, (1, 9), strict=True):
        assert np.array_equal(own.classes, whole[number].classes)
        assert np.array_equal(own.confidence, whole[number].confidence)

    labeller.asked.clear()
    next(predictor.label(drive.refs, None))
    assert len(labeller.asked) < FRAMES // 2 + 1  # it streams


def test_predict_and_evaluate_fuse_alike_and_the_record_tells_the_difference(cli, trained, drive):
    split = ["--root", drive.parents[1], "--set", "split={train: [9], valid: [0]}"]
    fused = ["--fuse", "--poses", "poses.txt"]
    cli("predict", trained, *split, "-o", "out", *fused)
    cli("evaluate", "out", "--json", "of-files.json")
    of_files = json.loads(Path("of-files.json").read_text())
    own = {"root": split[1], "overrides": split[3:]}
    alone, of_model = (
        evaluate(trained, **own),
        evaluate(trained, fuse=True, poses="poses.txt", **own),
    )
    assert of_files["confusion"] == of_model["confusion"] and of_model["miou"] > alone["miou"]
    assert of_files["post_processing"] == of_model["post_processing"] == "smooth, fused"

    first = labels_in(Path("out"))
    next(Path("out").rglob("000005.label")).unlink()
    assert "11 were done already" in cli("predict", trained, *split, "-o", "out", *fused)
    assert np.array_equal(labels_in(Path("out"))[5], first[5])
    assert "differ in --fuse" in cli("predict", trained, *split, "-o", "out", code=2)


def test_scans_that_are_no_drive_get_the_models_own_labels(cli, trained, streets):
    shutil.copytree(streets.parent / "sequences/01/velodyne", "mixed")
    Path("mixed/000003.bin").write_bytes(b"")
    cli("predict", trained, "mixed", "-o", "alone")
    Path("fused").mkdir()
    Path("fused/poses.tum").write_text("the user's")
    assert "cut before 000001, 000002" in cli("predict", trained, "mixed", "-o", "fused", "--fuse")
    assert Path("fused/poses.tum").read_text() == "the user's"
    alone, fused = labels_in(Path("alone")), labels_in(Path("fused"))
    assert len(alone) == 7 and all(np.array_equal(alone[i], fused[i]) for i in alone)
