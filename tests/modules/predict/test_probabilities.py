"""Each point's probability of every class, and the mean of several models."""

import json
import shutil

import numpy as np
import pytest
import torch
import yaml

from rangeseg import Segmenter, UserError, evaluate, train
from tests.helpers import TINY, read_points
from tests.test_stored import STORED

pytestmark = pytest.mark.filterwarnings("ignore:.*unlike the training data")
FIRST = "sequences/01/predictions/000000"


@pytest.fixture
def points(streets):
    return read_points(streets.parent / "sequences/01/velodyne/000000.bin")


@pytest.fixture(scope="module")
def reordered(trained_res, tmp_path_factory):
    """`trained_res` with its classes in the reverse order, and named in capitals."""
    content = torch.load(trained_res / "best.pt", weights_only=True)
    classes = content["config"]["data"]["classes"]
    classes[:] = [entry | {"name": entry["name"].upper()} for entry in reversed(classes)]
    weights = content["state_dict"]
    weights |= {key: w.flip(0) for key, w in weights.items() if "semantic_output" in key}
    torch.save(content, path := tmp_path_factory.mktemp("reordered") / "model.pt")
    return path


@pytest.mark.parametrize("method", ["none", "knn", "blend", "smooth"])
def test_the_label_is_the_most_probable_class(trained, points, method):
    points[::7, :3] = np.resize([0, np.nan], len(points[::7]))[:, None]
    returns = np.arange(len(points)) % 7 > 0
    segmenter = Segmenter.load(trained, overrides={"post.method": method})
    labels, confidence, probabilities = segmenter(points, confidence=True, probabilities=True)
    assert np.array_equal(labels, segmenter(points)) and len(set(labels)) > 3
    assert probabilities.shape == (len(points), len(segmenter.class_ids))
    assert np.array_equal(segmenter.class_ids[probabilities.argmax(1)][returns], labels[returns])
    np.testing.assert_allclose(probabilities.sum(1), returns, atol=1e-5)
    if method == "none":
        np.testing.assert_allclose(probabilities.max(1), confidence, atol=1e-6)


def test_a_resumed_job_adds_them_and_a_new_one_removes_them(trained, points, cli, tmp_path):
    cli("predict", trained, "-o", "out")
    assert "labelled 7 scans" in cli("predict", trained, "-o", "out", "--probabilities")
    (file := tmp_path / f"out/{FIRST}.probabilities.npy").unlink()
    assert "6 were done" in cli("predict", trained, "-o", "out", "--probabilities")
    wanted = Segmenter.load(trained)(points, probabilities=True)[1]
    assert np.load(file).dtype == np.float32 and np.array_equal(np.load(file), wanted)
    cli("predict", trained, "-o", "out", "--overwrite", "--set", "post.method=none")
    assert not file.exists()


def test_what_gives_no_probabilities_is_refused_before_the_work(trained, cli, tmp_path):
    pytest.importorskip("onnx")
    onnx, scans = STORED / "c332879/model.onnx", STORED / "format1/scans"
    for arguments, words in (
        ([trained, "-o", "out", "--fuse", "--probabilities"], "--fuse counts votes"),
        ([trained, "-o", "out.mcap", "--probabilities"], "is for a folder"),
        ([onnx, scans, "-o", "out", "--probabilities"], "use its checkpoint"),
        ([onnx, onnx, scans, "-o", "out"], "use its checkpoint"),
    ):
        (line,) = cli("predict", *arguments, code=2).splitlines()
        assert words in line and not list(tmp_path.iterdir())


def test_models_are_averaged_by_their_classes_names(trained, trained_res, reordered, points):
    keys = {"post.method": "nearest"}  # `knn` breaks a tie by the order of the classes
    alone = (Segmenter.load(run, overrides=keys) for run in (trained, trained_res))
    each = [segmenter(points, probabilities=True)[1] for segmenter in alone]
    assert (each[0].argmax(1) != each[1].argmax(1)).mean() > 0.02
    both = Segmenter.load([trained, reordered], overrides=keys)
    labels, confidence, mean = both(points, confidence=True, probabilities=True)
    np.testing.assert_allclose(mean, np.mean(each, 0), atol=1e-5)
    assert np.array_equal(labels, both.class_ids[mean.argmax(1)])
    assert np.array_equal(confidence, mean.max(1))


def test_a_model_has_no_say_on_what_it_does_not_see(trained, trained_res, points, tmp_path):
    content = torch.load(trained_res / "best.pt", weights_only=True)
    content["config"]["arch"]["dataset"]["sensor"] |= {"max_range": 10.0}
    content["width"] = 32
    torch.save(content, tmp_path / "near.pt")
    far = np.linalg.norm(points[:, :3], axis=1) > 10.01
    wanted = Segmenter.load(trained)(points, probabilities=True)[1]
    mean = Segmenter.load([tmp_path / "near.pt", trained])(points, probabilities=True)[1]
    np.testing.assert_allclose(mean[far], wanted[far], atol=1e-5)
    assert far.any() and abs(mean - wanted)[~far].max() > 0.1


def test_the_commands_take_several_models(trained, trained_res, streets, points, cli, tmp_path):
    cli("predict", trained, trained_res / "best.pt", "-o", "out")
    labels = np.fromfile(tmp_path / f"out/{FIRST}.label", "<u4")
    assert np.array_equal(labels, Segmenter.load([trained, trained_res])(points))
    cli("evaluate", trained, trained_res, "--json", "s.json")
    scores = json.loads((tmp_path / "s.json").read_text())
    assert scores == evaluate([trained, trained_res]) and scores["iou"] == evaluate("out")["iou"]
    assert scores["iou"] != evaluate(trained)["iou"]

    assert "differ in weights" in cli("predict", trained, "-o", "out", code=2)
    only_the_second = ["--set", "post.method=smooth"]
    text = cli("predict", trained, trained_res, "-o", "out", *only_the_second, code=2)
    assert "post-processing" in text

    scans = shutil.copytree(streets.parent / "sequences/01/velodyne", tmp_path / "scans")
    shutil.copy(trained / "best.pt", scans)
    assert "7 scans into a (CPU" in cli("predict", trained, scans, "-o", "a")
    assert "7 scans into b (2 models" in cli("predict", trained, trained_res, scans, "-o", "b")


def test_every_model_counts_for_seen_data_and_classes(trained, own_streets, cli):
    content = yaml.safe_load(own_streets.read_text())
    content["split"] = {"train": [1], "valid": [0]}
    own_streets.write_text(yaml.safe_dump(content))
    swapped = train("res", own_streets, name="swapped", overrides=TINY).folder
    assert evaluate([trained, swapped])["seen_data"] and not evaluate(trained)["seen_data"]
    cli("predict", trained, swapped, "-o", "out")
    assert evaluate("out")["seen_data"]

    other = train("res", own_streets, name="other", overrides=[*TINY, "labels.10=auto"]).folder
    with pytest.raises(UserError, match="only one of them has these classes: auto, car"):
        Segmenter.load([trained, other])
