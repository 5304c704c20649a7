"""A data file's preset, and the classes' weights, aliases and place in the score."""

import numpy as np
import pytest
import torch

from rangeseg import UserError
from rangeseg.config.load import load_config
from rangeseg.dataset.classes import ClassMap
from rangeseg.modules.scores.class_matching import match_classes
from rangeseg.modules.scores.confusion_matrix import ConfusionMatrix

MOVING = """
labels: {0: unlabeled, 9: static, 251: moving}
learning_map: {0: 0, 9: 1, 10: 1, 251: 2, 252: 2}
learning_map_inv: {0: 0, 1: 9, 2: 251}
learning_ignore: {0: true}
"""


@pytest.fixture
def loaded(tmp_path):
    def load(text, *settings):
        (tmp_path / "data.yaml").write_text(text)
        return load_config("small", tmp_path / "data.yaml", settings)

    return load


def test_a_file_is_laid_over_its_preset(loaded, tmp_path):
    config = loaded("Preset: Semantic-KITTI\nroot: scans\nsplit: {train: [4]}")
    same = load_config("small", "semantic-kitti", ["split.train=4"], tmp_path / "scans")
    assert config == same and config.sensor.rows == "unfold"
    with pytest.raises(UserError, match=r"preset.*Did you mean 'nuscenes'"):
        loaded("preset: nuscene")


def test_a_files_tables_replace_or_amend_its_presets_classes(loaded):
    config = loaded("preset: semantic-kitti" + MOVING)
    assert ClassMap(config.data).names == ["unlabeled", "static", "moving"]
    assert not config.data.content and config.data.split.valid == ["8"]
    classes = loaded("preset: nuscenes\nlearning_map: {40: 11}").data.classes
    assert classes[11].ids == [24, 40] and classes[11].aliases == ["road", "parking"]


def test_a_u_net_gets_a_column_for_each_firing_unless_a_file_says_otherwise(loaded, tmp_path):
    assert loaded("split: {}" + MOVING).sensor.img_prop.width == 2048
    for arch, options in (("res", {}), ("small", {"preset_format": 2})):
        assert load_config(arch, tmp_path / "data.yaml", **options).sensor.img_prop.width == 512


@pytest.mark.parametrize("text", ["preset: semantic-kitti", "split: {}" + MOVING])
def test_set_changes_one_class(loaded, text):
    before = loaded(text).data.classes
    name = before[1].name
    after = loaded(text, "classes.0.ids=[0,1,52,99,7]", f"classes.{name.upper()}.weight=2.5").data
    assert after.class_of_id[7] == 0 and after.classes[2:] == before[2:]
    weights = [ClassMap(data).weights(0.1) for data in (after, loaded(text).data)]
    assert (weights[0][1:] / weights[1][1:]).tolist() == pytest.approx(
        [2.5] + [1] * (len(before) - 2)
    )
    for setting, message in (
        ("classes.bus.weight=2", "no 'bus'"),
        ("classes.1.weight=0", "than 0"),
    ):
        with pytest.raises(UserError, match=message):
            loaded(text, setting)


def test_aliases_match_many_classes_with_one():
    kitti, nuscenes = (load_config(None, name).data for name in ("semantic-kitti", "nuscenes"))
    table = match_classes(kitti, nuscenes, "nuscenes").table.tolist()
    names = [*ClassMap(nuscenes).names, None]
    found = {name: names[index] for name, index in zip(ClassMap(kitti).names, table, strict=False)}
    assert found["trunk"] == found["vegetation"] == "vegetation"
    assert (found["road"], found["fence"], found["bicyclist"]) == (
        "driveable_surface",
        "manmade",
        None,
    )
    assert "person" not in match_classes(nuscenes, kitti, "kitti").left_out.only_in_data
    with pytest.raises(UserError, match="2 classes have the name truck"):
        load_config(None, "nuscenes", ["classes.car.aliases=Truck"])


def test_the_miou_counts_only_the_scored_classes(loaded):
    truth, predicted = torch.tensor([1] * 96 + [2] * 4), torch.tensor([1] * 94 + [2] * 5 + [1])
    for scoring in ("all", "seen", "present"):
        data = loaded(f"split: {{}}\nscoring: {scoring}\nscored_classes: Moving" + MOVING).data
        scores = ConfusionMatrix.of(predicted, truth, ClassMap(data))
        assert scores.miou == scores.miou_present == 3 / 6 and scores.mean_class_accuracy == 3 / 4
        assert np.allclose(scores.iou, [94 / 97, 3 / 6]) and "not in the mIoU" in str(scores)
    with pytest.raises(UserError, match="Did you mean 'moving'"):
        loaded("split: {}\nscored_classes: [movin]" + MOVING)


def test_an_earlier_files_defaults_for_unet_hold_for_the_voxel_network_too(tmp_path):
    defaults = "network_defaults: {unet: {dataset: {sensor: {img_prop: {width: 320}}}}}"
    for version, width in ((2, 320), (3, 512)):
        (tmp_path / "data.yaml").write_text(f"format: {version}\nsplit: {{}}\n{defaults}{MOVING}")
        assert load_config("small", tmp_path / "data.yaml").sensor.img_prop.width == width
