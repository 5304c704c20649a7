"""Product and baseline against what CENet and the official evaluator compute."""

import json

import numpy as np
import pytest
import torch

from benchmarks import baseline
from rangeseg.dataset.image.projection import project
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.sensor.statistics import measure
from rangeseg.modules.inference.back_projection import knn
from rangeseg.modules.losses import Criterion
from rangeseg.modules.networks import build_network, deployed
from rangeseg.modules.networks.cpu import winograd
from rangeseg.modules.networks.layers import upsample
from rangeseg.modules.optim.schedule import learning_rate
from rangeseg.modules.scores.confusion_matrix import ConfusionMatrix
from tests.helpers import kitti, kitti_classes, reference_weights

ACTS = {"res": "Hardswish", "fid": "SiLU", "hardnet": "LeakyReLU"}


@pytest.fixture
def shapes(shared):
    return json.loads((shared / "expected/state_dict_shapes.json").read_text())


def real_scan(shared, width, sequence=8):
    settings = (f"split.valid={sequence}", f"dataset.sensor.img_prop.width={width}")
    config = kitti(*settings, root=shared / "data/kitti")
    cloud = Reader(config).cloud(find_scans(config.data, "valid")[0])
    image = project(cloud, config.sensor)
    return cloud, image, image.paint(cloud.classes, 0).long()


@pytest.mark.parametrize(
    ("name", "plain", "with_aux"),
    [
        ("res", 6_774_228, 6_781_968),
        ("hardnet", 3_138_388, 3_146_208),
        ("fid", 6_052_820, 6_060_560),
    ],
)
def test_parameter_counts(name, plain, with_aux):
    for aux, expected in ((False, plain), (True, with_aux)):
        config = kitti(f"network.name={name}", f"network.aux_heads={aux}")
        assert sum(p.numel() for p in build_network(config).parameters()) == expected


@pytest.mark.parametrize("sped_up", [False, True])
@pytest.mark.parametrize("name", ACTS)
def test_network_outputs(shared, shapes, name, sped_up, monkeypatch):
    network = build_network(kitti(f"network.name={name}", f"network.activation={ACTS[name]}"))
    if sped_up:
        monkeypatch.setattr(winograd.WinogradConv, "_pays", lambda *_: True)  # not at this size
        winograd.use_winograd(network)
    assert {k: list(v.shape) for k, v in network.state_dict().items()} == shapes[name]
    network.load_state_dict(reference_weights(shapes[name]))
    expected = np.load(shared / "expected/networks.npz")
    for model in (network.eval(), deployed(network, False)):
        with torch.no_grad():
            heads = model(torch.from_numpy(expected["input"]))
        found = torch.cat([upsample(head, (20, 45)).softmax(1) for head in heads])
        np.testing.assert_allclose(found, expected[name], rtol=0, atol=1e-5)


def test_baseline_network(shared, shapes):
    network, expected = baseline.Res().eval(), np.load(shared / "expected/networks.npz")
    network.load_state_dict(reference_weights(shapes["res"]))
    found = torch.cat(network(torch.from_numpy(expected["input"]))).detach()
    np.testing.assert_allclose(found, expected["res"], rtol=0, atol=1e-5)


def test_losses_and_gradient(shared, values):
    expected, classes = np.load(shared / "expected/loss.npz"), kitti_classes()
    np.testing.assert_allclose(classes.weights(0.001), values["class_weights"], rtol=1e-6)
    logits = torch.tensor(expected["logits"], requires_grad=True)
    targets = torch.tensor(expected["classes"]).long()
    criterion = Criterion(kitti().arch.loss, classes)
    found = criterion([logits], targets)
    assert found.terms.tolist() == pytest.approx(
        [values["loss"][k] for k in ("nll", "lovasz", "boundary")], abs=1e-5
    )
    plain = baseline.loss([logits.softmax(1)], targets, criterion.class_weights)
    for total in (found.total, plain):
        gradient = torch.autograd.grad(total, logits)[0]
        np.testing.assert_allclose(gradient, expected["gradient"], rtol=0, atol=1e-7)


@pytest.mark.parametrize("name", ["consine", "decay"])
def test_schedules(values, name):
    expected = values["schedule_4_steps_per_epoch"][name]
    config = kitti().changed({"optimizer.schedule": name, f"train.{name}": expected["settings"]})
    assert [
        learning_rate(config.arch.optimizer, step, 4, 10) for step in range(40)
    ] == pytest.approx(expected["lr"], rel=1e-9)


@pytest.mark.parametrize("width", [512, 1024, 2048])
def test_projection_and_knn(shared, values, width):
    expected = np.load(shared / "expected/projection.npz")
    cloud, image, labels = real_scan(shared, width)
    view = baseline.project(cloud.points.T.numpy(), width)
    pixels = expected["row"].astype(int) * width + expected[f"column_{width}"]
    for found in (image.pixel.numpy(), view["row"] * width + view["column"]):
        assert (found == pixels).mean() >= 0.9999
    filled = values["projection"][str(width)]["filled_pixels"]
    assert image.occupied.sum().item() == pytest.approx(filled, rel=1e-4)
    if width == 512:
        for features in (image.features.numpy(), view["image"]):
            assert (abs(features - expected["image_512"]).max(0) < 1e-5).mean() >= 0.9999
        assert (labels.numpy() == expected["classes_512"]).mean() >= 0.9999

    plain, voted = baseline.knn(view, labels)
    found = knn(labels, image, kitti().arch.post.knn, kitti_classes())
    for answer in (found, plain):
        assert (answer.numpy() == expected[f"knn_{width}"])[voted].mean() >= 0.999
    assert (found == image.read(labels, 0))[~voted].float().mean() >= 0.999


@pytest.mark.slow
@pytest.mark.parametrize("width", [512, 1024, 2048])
@pytest.mark.parametrize("sequence", [0, 8])
def test_score_of_perfect_pixels(shared, values, sequence, width):
    expected = values["perfect_pixels_miou_present_classes"][f"{sequence:02d}/000000 width {width}"]
    cloud, image, labels = real_scan(shared, width, sequence)
    classes = kitti_classes()
    voted = baseline.knn(baseline.project(cloud.points.T.numpy(), width), labels)[1]
    # The expected figure has CENet's answer, car, for a point without a vote.
    after_knn = torch.where(voted, knn(labels, image, kitti().arch.post.knn, classes), 1)
    for key, points in (("own_pixel", image.read(labels, 0)), ("knn", after_knn)):
        score = ConfusionMatrix.of(points, cloud.classes, classes).miou_present
        assert score == pytest.approx(expected[key], abs=5.1e-5)  # given to four places


def test_pooled_statistics(shared, values):
    config = kitti("split.train=0", root=shared / "data/kitti")
    found = measure(Reader(config), find_scans(config.data, "train"))
    np.testing.assert_allclose(found.mean, values["all_points_of_sequence_00"]["mean"], atol=1e-6)
    np.testing.assert_allclose(found.std, values["all_points_of_sequence_00"]["std"], atol=1e-6)


def test_official_score(shared, values, cli, tmp_path):
    source, root = shared / "expected/predictions", shared / "data/kitti"
    cli("evaluate", source, "-d", "semantic-kitti", "--root", root, "--json", "score.json")
    score = json.loads((tmp_path / "score.json").read_text())
    found = {f"iou_{name}": iou for name, iou in score["iou"].items()}
    found |= {"iou_mean": score["miou"], "accuracy_mean": score["accuracy"]}
    assert found == pytest.approx(values["official_score"], abs=1e-9)
