import contextlib
import json
import os
import shutil
import subprocess
import sys
import warnings
import zipfile
from html.parser import HTMLParser

import numpy as np
import pytest
import torch

from rangeseg import Segmenter, UserError
from rangeseg.common.device import choose_compute
from rangeseg.config.presets import PRESETS
from rangeseg.dataset.formats import read_fields
from rangeseg.dataset.simulate.streets import write_streets
from rangeseg.modules.checkpoint.saved_model import open_checkpoint
from rangeseg.modules.inference.torch_labeller import TorchLabeller
from tests.helpers import CHECKOUT, history, kitti, read_points, reference_weights, stored


@pytest.fixture
def scan(streets):
    return streets.parent / "sequences/01/velodyne/000000.bin"


def labels_in(path):
    return np.fromfile(path, "<u4")


def test_files_score_as_validation_did(trained, cli, tmp_path):
    cli("predict", trained, "-o", "out", "--zip", "out.zip")
    for source, name in (("out", "a.json"), (trained, "b.json")):
        assert "width 64, fp32, smooth" in cli("evaluate", source, "--json", name)
        score = json.loads((tmp_path / name).read_text())
        row = history(trained)[-1]
        assert (score["miou"], score["accuracy"], score["iou"]) == (
            row["valid_iou"],
            row["valid_acc"],
            row["valid_class_iou"],
        )
    assert "exists already" in cli("evaluate", "out", "--json", "a.json", code=2)
    names = zipfile.ZipFile(tmp_path / "out.zip").namelist()
    assert names[:4] == [
        "sequences/",
        "sequences/01/",
        "sequences/01/predictions/",
        "sequences/01/predictions/000000.label",
    ]


def test_scores_by_distance(trained, streets, cli, tmp_path):
    cli("predict", trained, "-o", "out")
    cli("evaluate", "out", "--json", "s.json")
    parts = [
        ("velodyne", streets.parent, read_points),
        ("labels", streets.parent, labels_in),
        ("predictions", tmp_path / "out", labels_in),
    ]
    points, truth, found = (
        np.concatenate([read(p) for p in sorted((root / "sequences/01" / kind).iterdir())])
        for kind, root, read in parts
    )
    band = abs(np.linalg.norm(points[:, :3], axis=1) - 15) < 5
    score = json.loads((tmp_path / "s.json").read_text())["by_distance"]["10-20 m"]
    assert score["accuracy"] == pytest.approx((truth == found)[band].mean())


def test_api_files_confidence_and_ply_agree(trained, scan, cli, tmp_path):
    points = read_points(scan)
    points[[0, 7], :3], points[9, 1] = 0, np.nan
    np.save(tmp_path / "one.npy", points)
    (tmp_path / "empty.bin").touch()
    cli("predict", trained, "one.npy", "empty.bin", "-o", "out", "--confidence")
    segmenter = Segmenter.load(trained)
    labels, confidence = segmenter(points, confidence=True)
    np.testing.assert_array_equal(labels_in(tmp_path / "out/one.label"), labels)
    np.testing.assert_array_equal(np.load(tmp_path / "out/one.confidence.npy"), confidence)
    cli("predict", trained, "one.npy", "-o", "clouds", "--format", "ply")
    fields = read_fields(tmp_path / "clouds/one.ply", kitti().sensor)
    np.testing.assert_array_equal(fields["label"], labels)
    colours = np.column_stack([fields[name] for name in ("red", "green", "blue")])
    assert np.unique(colours[labels == 40], axis=0).tolist() == [[255, 0, 255]]
    assert (
        np.flatnonzero(labels == 0).tolist()
        == np.flatnonzero(confidence == 0).tolist()
        == [0, 7, 9]
    )
    assert segmenter.class_names[10] == "car" and confidence.max() <= 1
    assert len(segmenter(np.zeros((0, 4)))) == (tmp_path / "out/empty.label").stat().st_size == 0
    order = np.random.default_rng(0).permutation(len(points))
    np.testing.assert_array_equal(segmenter(points[order].astype(float)), labels[order])
    with pytest.raises(UserError, match="one row for each point"):
        segmenter(points.T)


def test_an_interrupted_predict_continues(trained, cli, tmp_path, monkeypatch):
    plain, calls = TorchLabeller.predict, []

    def label(*arguments):
        calls.append(None)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return plain(*arguments)

    monkeypatch.setattr(TorchLabeller, "predict", label)
    cli("predict", trained, "-o", "out", code=130)
    assert len(os.listdir(tmp_path / "out/sequences/01/predictions")) == 3
    assert "000003.label is missing" in cli("evaluate", "out", code=2)
    assert "3 were done already" in cli("predict", trained, "-o", "out")
    assert "other settings" in cli(
        "predict", trained, "-o", "out", "--set", "post.method=none", code=2
    )
    assert "labelled 7" in cli(
        "predict", trained, "-o", "out", "--overwrite", "--set", "post.method=none"
    )
    (tmp_path / "out/sequences/01/predictions/000002.label").write_bytes(bytes(8))
    assert "000002.label has 2 labels" in cli("evaluate", "out", code=2)


def test_a_replaced_scan_is_not_taken_for_done(trained, scan, cli, tmp_path):
    shutil.copy(scan, tmp_path / "a.bin")
    cli("predict", trained, "a.bin", "-o", "out")
    (read_points(scan) * np.float32(1.01)).tofile(tmp_path / "a.bin")
    assert "--overwrite" in cli("predict", trained, "a.bin", "-o", "out", code=2)


def test_predict_leaves_true_labels_alone(trained, scan, cli, tmp_path):
    shutil.copy(scan, tmp_path / "a.bin")
    (tmp_path / "a.label").write_text("truth")
    assert "has the labels" in cli("predict", trained, "a.bin", "-o", ".", code=2)
    assert (tmp_path / "a.label").read_text() == "truth"


def test_class_names_stay_text_in_the_report(trained, cli, tmp_path):
    name = "<script>alert(1)</script> $x^$"
    cli("evaluate", trained, "--html", "r.html", "--set", f"labels.10={name}")
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((tmp_path / "r.html").read_text())
    sources = [dict(attributes)["src"] for tag, attributes in tags if tag == "img"]
    assert name in texts and "script" not in dict(tags)
    assert len(sources) == 36 and all(source.startswith("data:image/png") for source in sources)


def test_another_mounting_warns_once_and_the_keys_mend_it(trained, scan):
    points = read_points(scan)
    moved = points * (1, 1, 1, 255) + (0, 0, 1, 0)
    keys = {
        "dataset.sensor.mount.translation": [0, 0, -1],
        "dataset.sensor.intensity_scale": 1 / 255,
    }
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        np.testing.assert_array_equal(
            Segmenter.load(trained, overrides=keys)(moved), Segmenter.load(trained)(points)
        )
    segmenter = Segmenter.load(trained)
    with pytest.warns(UserWarning, match="mount.translation.*intensity_scale") as caught:
        segmenter(moved), segmenter(moved)
    assert len(caught) == 1


def save_as_cenet(folder, weights, name, act, schedule, **more):
    folder.mkdir()
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1, 0.9)
    scheduler = {"cycle": 0}
    if schedule == "decay":
        scheduler = {"initial_scheduler": torch.optim.lr_scheduler.CyclicLR(optimizer, 0, 0.1)}
    content = {
        "epoch": 3,
        "state_dict": {f"module.{k}": v for k, v in weights.items()},
        "optimizer": optimizer.state_dict(),
    }
    torch.save(
        content | {"scheduler": scheduler, "info": {"iou": torch.tensor(0.5)}, **more},
        folder / "SENet_valid_best",
    )
    (folder / "arch_cfg.yaml").write_text(
        f"train: {{pipeline: {name}, act: {act}, scheduler: {schedule}}}"
    )
    shutil.copy(PRESETS / "data/semantic-kitti.yaml", folder / "data_cfg.yaml")


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["consine", "decay"])
@pytest.mark.parametrize(
    ("name", "act"), [("res", "Hardswish"), ("fid", "SiLU"), ("hardnet", "Hardswish")]
)
def test_cenet_run_folders_give_the_expected_outputs(shared, tmp_path, name, act, schedule):
    shapes = json.loads((shared / "expected/state_dict_shapes.json").read_text())[name]
    save_as_cenet(tmp_path / "run", reference_weights(shapes), name, act, schedule)
    model, expected = open_checkpoint(tmp_path / "run"), np.load(shared / "expected/networks.npz")
    network = TorchLabeller(
        model, model.configured(), choose_compute("fp32", "cpu")
    ).pipeline.network
    found = network(torch.from_numpy(expected["input"]))[0].softmax(1)
    np.testing.assert_allclose(found[0], expected[name][0], rtol=0, atol=1e-5)


def test_cenet_weights_start_a_run_but_are_never_guessed_at(trained, streets, scan, cli, tmp_path):
    save_as_cenet(
        tmp_path / "old",
        stored(trained)["state_dict"],
        "res",
        "Hardswish",
        "decay",
        fork=np.float64(1),
    )
    assert "weights:" in cli(
        "train",
        "-c",
        trained / "arch.yaml",
        "-d",
        streets,
        "-p",
        "old",
        "--set",
        "train.max_epochs=1",
    )
    assert "does not fit" in cli("predict", "old", scan, "-o", "out", code=2)
    (tmp_path / "old/arch_cfg.yaml").write_text("dataset: {scans: poss}")
    assert "SemanticPOSS" in cli("predict", "old", scan, "-o", "out", code=2)
    (tmp_path / "old/arch_cfg.yaml").unlink()
    assert "does not say its activation" in cli("predict", "old", scan, "-o", "out", code=2)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoint_runs_no_code(tmp_path, zipped):
    class Trap:
        def __init__(self, *call):
            self.call = call

        def __reduce__(self):
            return self.call

    marker = tmp_path / "ran"
    for trap in (Trap(os.mkdir, (str(marker),)), Trap(exec, (f"open({str(marker)!r}, 'w')",))):
        torch.save(
            {"state_dict": {"w": torch.ones(1)}, "info": trap},
            tmp_path / "c.pt",
            _use_new_zipfile_serialization=zipped,
        )
        with contextlib.suppress(UserError):
            open_checkpoint(tmp_path / "c.pt")
        assert not marker.exists()


def test_truncated_foreign_and_newer_checkpoints(trained, cli, tmp_path):
    (tmp_path / "cut.pt").write_bytes((trained / "best.pt").read_bytes()[:5000])
    torch.save({"model": [1]}, tmp_path / "foreign.pt")
    torch.save(stored(trained) | {"rangeseg_format": 99}, tmp_path / "new.pt")
    for name, cause in (
        ("cut.pt", "truncated"),
        ("foreign.pt", "no state_dict"),
        ("new.pt", "Upgrade"),
    ):
        (line,) = cli("evaluate", name, code=2).splitlines()
        assert name in line and cause in line


def test_memory_is_flat(trained, tmp_path):
    """Holding on to 450 more of these scans would take over 100 MiB."""

    write_streets(tmp_path, 1, 1, columns=512)
    for name, count in (("few", 50), ("many", 500)):
        for kind, suffix in (("velodyne", "bin"), ("labels", "label")):
            (folder := tmp_path / "sequences" / name / kind).mkdir(parents=True)
            for frame in range(count):
                (folder / f"{frame}.{suffix}").hardlink_to(
                    tmp_path / f"sequences/00/{kind}/000000.{suffix}"
                )
    script = """
import sys, torch
from rangeseg.cli import main
from rangeseg.common.device import peak_memory
run, root = sys.argv[1:]
# The first turn loads the libraries, on top of which the second one's peak then comes.
for name, scans in (("first", "few"), ("few", "few"), ("many", "many")):
    split = ["--root", root, "--set", f"split.valid={scans}", "post.method=none"]
    assert not main(["predict", run, "-o", f"{root}/{name}", *split])
    assert not main(["evaluate", f"{root}/{name}"])
    both = ["-c", f"{run}/arch.yaml", "-d", f"{run}/data.yaml", "-o", f"{root}/{name}.png"]
    assert not main(["stats", *both, *split])
    print("peak", peak_memory(torch.device("cpu")))
"""
    text = subprocess.check_output(
        [sys.executable, "-c", script, trained, tmp_path], cwd=CHECKOUT, text=True
    )
    _, few, many = (int(line[5:]) for line in text.splitlines() if line.startswith("peak"))
    assert many - few < 30 * 2**20
