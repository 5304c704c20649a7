"""A key that has been set without effect would make a false ablation."""

import pytest
from torch import nn

from rangeseg import UserError
from rangeseg.config import yaml_io
from rangeseg.config.load import load_config
from rangeseg.config.unused_keys import refuse_unused_keys
from rangeseg.modules.configure import configure
from rangeseg.modules.networks import configured_traits
from rangeseg.modules.user_code import UserCode

MINE = UserCode.load("--network", lambda in_channels, classes: nn.Identity())


def start(arch, *settings, network=None):
    config = configure(arch, "semantic-kitti", settings, network=network)
    refuse_unused_keys(config, configured_traits(config, network).keys)
    return config


@pytest.mark.parametrize(
    ("arch", "setting", "network"),
    [
        ("small", "network.channels=64", MINE),
        ("small", "network.name=res", MINE),
        ("res", "train.act=ReLU", MINE),
        ("res", "network.voxel_size=0.3", None),
        ("hardnet", "network.blocks=[1,1,1,1]", None),
        ("small", "network.head_channels=8", None),
        ("res", "dataset.sensor.coordinates=true", None),
        ("res", "optimizer.one_cycle.max_lr=0.1", None),
        ("small", "train.consine.max_lr=0.1", None),
        ("small", "post.knn.window=5", None),
        ("small", "train.augment.shift_scale=2", None),
        ("res", "train.augment={probability: 0, jitter: 0.1}", None),
    ],
)
def test_a_key_without_effect_is_refused(arch, setting, network):
    with pytest.raises(UserError, match=r"--set: \S+ has no effect"):
        start(arch, setting, network=network)


def test_a_presets_keys_and_a_runs_own_file_are_nobodys_choice(tmp_path):
    start("small", "network.name=hardnet")
    start("small", "train.augment={probability: 0, drop: 0}", network=MINE)
    whole = {"format": 3, **load_config("small", "semantic-kitti").plain()["arch"]}
    (tmp_path / "arch.yaml").write_text(yaml_io.dump(whole))
    start(tmp_path / "arch.yaml", network=MINE)

    (tmp_path / "arch.yaml").write_text("preset: small\nnetwork: {channels: 24}")
    with pytest.raises(UserError, match=r"arch\.yaml: network\.channels has no effect"):
        start(tmp_path / "arch.yaml", network=MINE)


@pytest.mark.parametrize(
    ("file", "settings", "name"),
    [
        ("preset: small", [], "voxel_unet"),
        ("preset: small", ["network.voxel_size=0"], "unet"),
        ("preset: small", ["network.name=unet"], "unet"),
        ("format: 3\npreset: small\nnetwork: {name: unet}", [], "unet"),
        ("format: 2\npreset: small\nNetwork: {Name: UNet}", [], "voxel_unet"),
        ("format: 2\npreset: small\nnetwork: {voxel_size: 0.0}", [], "unet"),
        ("format: 2\nnetwork: {name: unet, voxel_size: 0.3}", [], "voxel_unet"),
        ("train: {pipeline: unet}", [], "unet"),
        ("train: {pipeline: unet}", ["network.voxel_size=.3"], "voxel_unet"),
    ],
)
def test_which_u_net_a_file_means(tmp_path, file, settings, name):
    (tmp_path / "arch.yaml").write_text(file)
    config = start(tmp_path / "arch.yaml", *settings)
    assert config.arch.network.name == config.changed([]).arch.network.name == name
    assert config.sensor.coordinates == (name == "voxel_unet") and config.sensor.rows == "unfold"
