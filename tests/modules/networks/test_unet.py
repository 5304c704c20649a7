"""`unet`, and the presets `small` and `large` from the scans to the exported file."""

import numpy as np
import pytest
import torch
import yaml
from torch.utils.flop_counter import FlopCounterMode

from rangeseg import Segmenter, UserError, train
from rangeseg.config.load import load_config
from rangeseg.dataset.layouts import loose_scans
from rangeseg.dataset.reader import Reader
from rangeseg.modules.checkpoint.saved_model import open_checkpoint
from rangeseg.modules.configure import configure
from rangeseg.modules.losses.targets import scattered_pixels
from rangeseg.modules.networks import build_network, deployed, set_wrapping
from rangeseg.modules.networks.columns import ColumnGroups
from rangeseg.modules.setup.image_costs import count_rays
from rangeseg.modules.training.trainer import Trainer
from tests.helpers import read_points, same_weights, signal_at, stored

QUICK = [
    "train={max_epochs: 2, epoch_steps: 30, workers: 0, precision: fp32}",
    *("network={channels: 4, column_stride: 3}", "loss.pixels=200", "logging.draw_training=true"),
    "dataset.sensor.img_prop={width: 128, height: 32}",
]


def network_of(preset, *settings):
    config = load_config(preset, "semantic-kitti", settings)
    return build_network(config), config.sensor


def operations(preset):
    """To label one of SemanticKITTI's scans at the preset's own image size."""
    network, sensor = network_of(preset, "network.aux_heads=false")
    image = torch.zeros(1, sensor.channels, 64, sensor.img_prop.width, device="meta")
    with FlopCounterMode(display=False) as counter:
        network.to("meta").eval()(image)
    return counter.get_total_flops()


def test_the_sizes_of_the_presets():
    small, large = (
        sum(p.numel() for p in network_of(preset)[0].parameters()) for preset in ("small", "large")
    )
    assert 330_000 < small < 500_000 and 2e6 < large < 5e6
    assert operations("small") < operations("large") < operations("res")


@pytest.mark.parametrize(
    ("data", "scan"),
    [("semantic-kitti", "kitti/sequences/*/velodyne/*"), ("nuscenes", "single/nuscenes-*")],
)
def test_the_data_presets_give_nearly_every_ray_of_a_real_scan_a_pixel(shared, data, scan):
    config = load_config("small", data)
    (ref,) = loose_scans([min((shared / "data").glob(scan))])
    counts = count_rays(Reader(config).cloud(ref, labelled=False), config)
    assert counts.share(counts.hidden) < 0.1
    assert load_config("small", data, ["dataset.sensor.rows=ring"]).sensor.rows == "ring"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (
            "dataset.sensor.features=[z, log_range]",
            "unet needs log_range or range as its first feature",
        ),
        ("loss.terms.boundary=1", "Set loss.pixels to 0"),
        ("dataset.sensor.up=[0, 0, -1]", "Turn the sensor over with mount"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(setting, message):
    with pytest.raises(UserError, match=message):
        configure("small", "nuscenes", [setting])


@pytest.mark.slow
def test_a_checkpoint_from_before_the_last_width_keeps_the_stride_of_its_run(streets, tmp_path):
    widths = "train={max_epochs: 1, epoch_steps: 1, widths: {1: 128, 2: 1024}}"
    run = train(
        "small", streets, logs=tmp_path, overrides=[*QUICK, widths, "network.column_stride=0"]
    )
    config = open_checkpoint(run.folder).configured()
    assert config.sensor.img_prop.width == 128
    assert build_network(config).stride == 2  # 0.7 degrees of 1,024 columns


def test_a_pole_keeps_its_group_and_the_wall_behind_it_takes_the_next():
    ranges = torch.tensor([2.0, 2.1, 0, 2.2, -1.0, 2.3, 0, 0, 0, 1.0])
    groups = ColumnGroups(
        torch.stack([ranges, torch.arange(10.0) * (ranges != 0)])[None, :, None], 3
    )
    assert groups.nearest()[0, 1, 0].tolist() == [0, 4, 0, 9]
    assert groups.mean()[0, 1, 0].tolist() == [0.5, 4, 0, 9]
    sources = groups.widened(torch.arange(4.0).view(1, 1, 1, 4)).flatten()
    assert sources[ranges != 0].tolist() == [0, 0, 0, 1, 0, 3]


@pytest.mark.parametrize("voxel", [0, 0.35])
@pytest.mark.parametrize(("height", "width"), [(2, 16), (17, 131), (32, 64)])
def test_every_pixel_is_read_and_answered_at_any_size(height, width, voxel):
    torch.manual_seed(0)
    network, sensor = network_of("small", "network.channels=4", f"network.voxel_size={voxel}")
    image = torch.randn(2, sensor.channels, height, width, requires_grad=True)
    set_wrapping(network, True)
    network(image)[0].square().sum().backward()
    assert image.grad[:, 1:].any(1).float().mean() > 0.95
    with torch.no_grad():
        wanted = network.eval()(image)[0]
        assert wanted.shape == (2, 20, height, width)
        torch.testing.assert_close(deployed(network, True)(image)[0], wanted, atol=1e-4, rtol=0)
        torch.testing.assert_close(network(image[1:])[0], wanted[1:], atol=1e-4, rtol=0)


def test_scattered_pixels_meet_every_column_and_find_their_cell_in_a_smaller_map():
    rows, columns = torch.meshgrid(torch.arange(64), torch.arange(48), indexing="ij")
    places = torch.stack([rows, columns])[None]
    chosen = scattered_pixels(places, (64, 48), 512)
    assert 400 < chosen.shape[-1] <= 512 and len(chosen[0, 0].unique()) == 64
    assert set(chosen[0, 1, 0].bincount().tolist()) <= {9, 10}
    assert torch.equal(scattered_pixels(places[..., ::2, ::2], (64, 48), 512), chosen // 2 * 2)


@pytest.fixture(scope="module")
def small(streets, tmp_path_factory):
    return train("small", streets, logs=tmp_path_factory.mktemp("small"), overrides=QUICK)


def test_small_learns_and_resumes_exactly(small, streets, tmp_path, monkeypatch):
    first, last = small.history
    assert last["train_loss"] < first["train_loss"] and last["valid_acc"] > 0.7
    with monkeypatch.context() as patch:
        signal_at(patch, Trainer, "step", 41)
        stopped = train("small", streets, logs=tmp_path, overrides=QUICK)
    assert not stopped.finished and train(resume=stopped.folder).finished
    assert same_weights(small.folder, stopped.folder)


@pytest.mark.filterwarnings("ignore:.*unlike the training data")
def test_small_exports_with_its_channels(small, streets, cli, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    tilted = "dataset.sensor.up=[0.1, 0, 1]"
    cli("export", small.folder, "-o", "small.onnx", "--set", tilted)
    points = read_points(streets.parent / "sequences/01/velodyne/000000.bin")
    session = onnxruntime.InferenceSession(tmp_path / "small.onnx")
    wanted = Segmenter.load(small.folder, overrides=[tilted], device="cpu")(points)
    assert np.mean(session.run(None, {"points": points})[0] == wanted) > 0.998


def test_fine_tuning_matches_the_first_layer_by_feature(small, streets, tmp_path):
    features = "dataset.sensor.features=[log_range, z, intensity]"
    settings = [*QUICK, features, "train={max_epochs: 1, epoch_steps: 1, freeze: [stem]}"]
    tuned = train("small", streets, logs=tmp_path, pretrained=small.folder, overrides=settings)
    before, after = stored(small.folder, "best.pt"), stored(tuned.folder)
    was, now = (model["state_dict"]["stem.0.conv.weight"] for model in (before, after))
    # The means of the range and the intensity follow the features, and then `occupied`.
    assert torch.equal(now[:, [0, 2, 3, 4, 5]], was[:, [0, 1, 14, 15, 17]])
    assert now.shape[1] == 6 and not now[:, 1].any()


def test_small_takes_the_form_of_a_pretrained_model_without_voxels(streets, tmp_path):
    settings = [*QUICK, "train={max_epochs: 1, epoch_steps: 1}"]
    old = train(
        "small", streets, logs=tmp_path, name="old", overrides=[*settings, "network.voxel_size=0"]
    )
    again = {"logs": tmp_path, "name": "new", "pretrained": old.folder, "resume": "auto"}
    tuned = train("small", streets, overrides=settings, **again)
    assert stored(tuned.folder)["state_dict"].keys() == stored(old.folder)["state_dict"].keys()
    assert "not loaded" not in (tuned.folder / "log.txt").read_text()
    assert train("small", streets, overrides=settings, **again).finished


def test_init_writes_the_keys_of_small_with_what_it_was_told(cli, streets, tmp_path):
    cli("init", streets.parent, "-o", "own", "--set", "train.seed=7")
    assert "preset" not in yaml.safe_load((tmp_path / "own/arch.yaml").read_text())
    config = load_config(tmp_path / "own/arch.yaml", tmp_path / "own/data.yaml")
    assert config.arch.train == load_config("small", "nuscenes", ["train.seed=7"]).arch.train
    other = configure(tmp_path / "own/arch.yaml", "nuscenes", ["network.name=res"])
    assert not other.sensor.unmeasured and other.sensor.channels == len(config.sensor.features)
    assert "classes" in yaml.safe_load((tmp_path / "own/data.yaml").read_text())
