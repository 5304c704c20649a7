"""`dataset.sensor.features`: every command follows the list of input channels."""

import json
import warnings

import numpy as np
import pytest
import torch
import yaml

from rangeseg import Segmenter, UserError, evaluate, train
from rangeseg.config.load import load_config
from rangeseg.dataset.image.projection import project
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.simulate.streets import street_scan
from rangeseg.modules.training.trainer import Trainer
from tests.helpers import (
    CHECKOUT,
    TINY,
    TINY_IMAGE,
    batch_of,
    cloud_of,
    history,
    kitti,
    same_weights,
    signal_at,
    stored,
)

SIX = "dataset.sensor.features=[range, x, y, z, intensity, reflectivity]"
FIELDS = ["x", "y", "z", "intensity", "Reflectivity", "stamp", "label"]
LOSS = """
import torch.nn.functional as F

def plain_nll(logits, targets):
    return F.cross_entropy(logits, targets)
"""


def painted_scan(seed):
    """Sectors of the view are painted at random, which only the reflectivity shows."""
    scan, rng = street_scan(seed, columns=64), np.random.default_rng(seed)
    sector = (np.arctan2(scan.xyz[:, 1], scan.xyz[:, 0]) // (np.pi / 4)).astype(int)
    painted = rng.permutation(8)[sector] < 4
    reflectivity = (50 + 100 * painted + rng.normal(0, 5, len(scan))).astype("u1")
    stamp = 1.7e9 + seed + np.linspace(0, 0.1, len(scan))
    return np.rec.fromarrays(
        [*scan.xyz.T, scan.intensity, reflectivity, stamp, painted], names=FIELDS
    )


def as_array(scan, *names):
    return np.column_stack([scan[name] for name in ("x", "y", "z", "intensity", *names)])


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
    """The data file of 8 + 2 such scans."""
    root = tmp_path_factory.mktemp("painted")
    for seed in range(10):
        path = root / ("train" if seed < 8 else "val") / f"{seed}.npy"
        path.parent.mkdir(exist_ok=True)
        np.save(path, painted_scan(seed))
    data = {
        "layout": "folder",
        "root": ".",
        "label_field": "label",
        "split": {"train": ["train"], "valid": ["val"]},
        "labels": {0: "bare", 1: "painted"},
        "learning_map": {0: 0, 1: 1},
        "learning_map_inv": {0: 0, 1: 1},
    }
    (root / "data.yaml").write_text(yaml.safe_dump(data))
    return root / "data.yaml"


def test_a_field_and_a_users_loss_train_resume_predict_and_export(
    painted, cli, tmp_path, monkeypatch
):
    (tmp_path / "own_nll.py").write_text(LOSS)
    own = ["--loss", "own_nll.py:plain_nll"]
    settings = [*TINY, SIX, "train.max_epochs=15", "train.validate_epochs=15", "train.crop=1"]
    settings += ["optimizer={name: adamw, schedule: one_cycle, one_cycle: {max_lr: 0.01}}"]
    settings += ["network.aux_heads=false", "train.augment={drop: 0.1, shift: 0}"]
    flags = [
        "-c",
        "res",
        "-d",
        painted,
        *own,
        "--set",
        *settings,
        "loss.terms={plain_nll: 2}",
    ]
    cli("train", "-n", "whole", *flags)
    assert "mean and std of reflectivity: measured" in (tmp_path / "logs/whole/log.txt").read_text()
    with monkeypatch.context() as patch:
        signal_at(patch, Trainer, "step", 6)
        text = cli("train", "-n", "run", *flags, code=75)
    assert "--resume logs/run --loss own_nll.py:plain_nll" in text
    cli("train", "-n", "run", "--resume", "auto", *flags)
    run, whole = tmp_path / "logs/run", tmp_path / "logs/whole"
    assert same_weights(run, whole) and history(run) == history(whole)
    assert history(run)[-1]["valid_iou"] > 0.9

    scan = painted_scan(9)
    cli("predict", run, painted.parent / "val/9.npy", "-o", "out")
    labels = np.fromfile(tmp_path / "out/9.label", "<u4")
    assert np.mean(labels == scan["label"]) > 0.95
    points, segmenter = as_array(scan, "Reflectivity"), Segmenter.load(run)
    assert np.array_equal(segmenter(scan), labels) and np.array_equal(segmenter(points), labels)
    with pytest.raises(UserError, match="takes 5: x, y, z, intensity, reflectivity"):
        segmenter(points[:, :4])
    with pytest.warns(UserWarning, match="the mean reflectivity is"):
        Segmenter.load(run)(points * [1, 1, 1, 1, 1 / 255])
    mirrored = Segmenter.load(run, overrides={"post.mirror": True})(points)
    assert np.mean(mirrored == scan["label"]) > 0.95

    runtime = pytest.importorskip("onnxruntime")
    cli("export", run, "-o", "points.onnx")
    session = runtime.InferenceSession(tmp_path / "points.onnx")
    assert np.mean(session.run(None, {"points": points.astype("f4")})[0] == labels) > 0.999
    assert json.loads(session.get_modelmeta().custom_metadata_map["columns"])[4] == "reflectivity"
    cli("export", run, "-o", "image.onnx", "--image", "--sample", painted.parent / "val/9.npy")
    assert np.load(tmp_path / "image.sample.npz")["image"].shape == (1, 6, 16, 64)


def test_each_channel_is_its_formula_in_the_listed_order(painted):
    names = "[elevation, reflectivity, z, log_range]"
    config = load_config(None, painted, [f"dataset.sensor.features={names}"])
    config = config.with_statistics([-0.2, 100, -1, 2], [0.1, 50, 2, 0.5])
    image = project(Reader(config).cloud(find_scans(config.data, "train")[0]), config.sensor)
    won = painted_scan(0)[image.winner[image.occupied].numpy()]
    distance = np.sqrt(won.x**2 + won.y**2 + won.z**2)
    wanted = [
        (np.arcsin(won.z / distance) + 0.2) / 0.1,
        (won.Reflectivity - 100.0) / 50,
        (won.z + 1) / 2,
        (np.log(distance) - 2) / 0.5,
    ]
    np.testing.assert_allclose(image.features[:, image.occupied], wanted, atol=1e-4)
    assert not image.features[:, ~image.occupied].any()


def test_a_field_stays_with_its_point_through_every_augmentation(painted):
    changes = (
        "{probability: 1, jitter: 0.05, scale: 0.2, polar_swap: 1, laser_mix: 1, polar_paste: 1}"
    )
    settings = [f"train.augment={changes}", "train.augment.paste_classes=[painted]"]
    config = load_config(
        None, painted, [*TINY, *settings, "dataset.sensor.features=[reflectivity]"]
    )
    for position in range(8):
        images, targets, _ = batch_of(config.with_statistics([100], [50]), (0,), position)
        (reflectivity,), target = images[0], targets[0]
        assert (reflectivity[target == 1] > 0.3).all() and (reflectivity[target == 0] < -0.3).all()
        assert (target == 1).sum() > 50


def test_a_derived_channel_follows_the_augmented_points(painted):
    settings = [
        "dataset.sensor.features=[range, log_range]",
        "train.augment={probability: 1, scale: 0.5}",
    ]
    config = load_config(None, painted, [*TINY, *settings]).with_statistics([0, 0], [1, 1])
    ((metres, logarithm),), (target,), _ = batch_of(config, (0,))
    torch.testing.assert_close(metres[target < 2].log(), logarithm[target < 2])


def test_where_a_derived_channel_is_undefined_it_is_the_mean():
    """The channel is written into the table's source, as the manual has a user do."""
    entry = '    "elevation": elevation,\n'
    source = (CHECKOUT / "dataset/image/features.py").read_text()
    edited = {"__name__": __name__}
    exec(source.replace(entry, f'{entry}    "root_z": lambda p: p.xyz[2].sqrt(),\n'), edited)
    sensor = kitti("dataset.sensor.features=[root_z]").with_statistics([0], [1]).sensor
    image = project(cloud_of([(100, 0, 4, 0), (0, 9, -1, 0)], kitti().sensor), sensor)
    features = edited["Pixels"](image.values, image.occupied, sensor).features
    assert features[features != 0].tolist() == [2]


def test_init_stats_check_and_preview_follow_the_list(painted, cli, tmp_path):
    seven = SIX.replace("]", ", elevation]")
    cli("init", painted.parent, "-o", "own", "-c", "res", "--set", seven)
    both = ["-c", "own/arch.yaml", "-d", "own/data.yaml"]
    sensor = load_config(tmp_path / "own/arch.yaml", tmp_path / "own/data.yaml").sensor
    values = np.concatenate([painted_scan(seed)["Reflectivity"] for seed in range(8)])
    assert not sensor.unmeasured and -0.5 < sensor.means["elevation"] < 0
    assert sensor.means["reflectivity"] == pytest.approx(values.mean())
    assert sensor.stds["reflectivity"] == pytest.approx(values.std())

    text = cli("stats", *both)
    pasted = yaml.safe_load(text[text.index("# For the architecture") :])["dataset"]["sensor"]
    assert pasted == {key: list(getattr(sensor, key)) for key in pasted} and "features" in pasted
    assert "reflectivity has mean" not in cli("check", *both)
    wrong = f"dataset.sensor.img_means={[*sensor.img_means[:5], 999, 0]}"
    assert "reflectivity has mean" in cli("check", *both, "--set", wrong)
    cli("preview", *both, "--count", 1, "--set", "dataset.sensor.features=[z, reflectivity]")

    # A recipe's own list serves as well as --set.
    cli("init", painted.parent, "-o", "again", "-c", "own/arch.yaml")
    assert (tmp_path / "again/arch.yaml").read_text() == (tmp_path / "own/arch.yaml").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("features=[range, reflectivty]", "no field 'reflectivty'.*Did you mean 'reflectivity'"),
        ("features=[range, label]", "shown its answers"),
        ("features=[range, Range]", "each feature once"),
        ("features=[]", "features"),
        ("img_means=[1, 2, 3]", "one value for each of range, x, y, z, intensity"),
    ],
)
def test_a_bad_list_is_refused_before_the_run(painted, tmp_path, setting, message):
    with pytest.raises(UserError, match=message):
        train("res", painted, logs=tmp_path, overrides=[*TINY, f"dataset.sensor.{setting}"])
    assert not list(tmp_path.iterdir())


def test_statistics_are_never_given_to_another_feature():
    def means(features):
        return kitti(f"dataset.sensor.features={features}").sensor.means

    usual = kitti().sensor.means
    assert means("[range, x, y, z, intensity, ambient]") == usual
    assert means("[range, z, x, y, intensity]") == {"range": usual["range"]}
    assert means("[ambient, x, y, z, intensity]") == {}


def test_an_absolute_time_draws_a_warning(painted, cli):
    flags = ["-c", "res", "-d", painted, "--set", *TINY, "dataset.sensor.features=[z, stamp]"]
    for command in ("train", "check"):
        assert "'stamp' is about 1.7e+09 at every point" in cli(command, *flags)


@pytest.mark.slow
def test_a_users_network_gets_the_real_count(painted, tmp_path):
    counts = []

    def network(channels, classes):
        counts.append(channels)
        return torch.nn.Conv2d(channels, classes, 1)

    run = train("res", painted, logs=tmp_path, overrides=[*TINY_IMAGE, SIX], network=network).folder
    assert evaluate(run, network=network)["miou"] == history(run)[-1]["valid_iou"]
    assert counts == [6, 6]


@pytest.mark.slow
def test_fine_tuning_matches_channels_by_name_and_prediction_keeps_them(painted, tmp_path):
    first = train("res", painted, logs=tmp_path, name="five", overrides=TINY).folder
    other = ["dataset.sensor.features=[reflectivity, z, range]", "train.freeze=[conv1]"]
    second = train(
        "res", painted, logs=tmp_path, name="three", overrides=[*TINY, *other], pretrained=first
    ).folder
    old, new = (
        stored(run, "best.pt")["state_dict"]["conv1.conv.weight"] for run in (first, second)
    )
    assert not new[:, 0].any() and torch.equal(new[:, 1:], old[:, [3, 0]])
    assert "also had the features x, y, intensity" in (second / "log.txt").read_text()

    swapped = "{features: [z, reflectivity, range], img_means: [0, 0, 0], img_stds: [1, 1, 1]}"
    with pytest.raises(UserError, match="takes the features reflectivity, z, range"):
        Segmenter.load(second, overrides=[f"dataset.sensor={swapped}"])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Segmenter.load(second)(painted_scan(0))
