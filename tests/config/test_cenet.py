"""Files in the spelling of CENet and of version 0.1.0."""

import pytest
import yaml

from rangeseg import UserError
from rangeseg.config import cenet, yaml_io
from rangeseg.config.load import load_config
from rangeseg.dataset.classes import ClassMap

# Every key of 0.1.0's manual that has moved, with a value that is not its default.
MOVED = {
    "train.pipeline": ("network.name", "fid"),
    "train.act": ("network.activation", "SiLU"),
    "train.channels": ("network.channels", 9),
    "train.blocks": ("network.blocks", [1, 2, 3, 4]),
    "train.column_stride": ("network.column_stride", 3),
    "train.head_channels": ("network.head_channels", 5),
    "train.aux_loss": ("network.aux_heads", False),
    "train.losses": ("loss.terms", {"dice": 2}),
    "train.lamda": ("loss.aux_weight", 0.3),
    "train.loss_pixels": ("loss.pixels", 99),
    "train.epsilon_w": ("loss.weight_epsilon", 0.7),
    "train.optimizer": ("optimizer.name", "muon"),
    "train.momentum": ("optimizer.momentum", 0.1),
    "train.w_decay": ("optimizer.weight_decay", 0.2),
    "train.decay_norms": ("optimizer.decay_norms", False),
    "train.clip_norm": ("optimizer.clip_norm", 4),
    "train.ema": ("optimizer.ema", 0.6),
    "train.scheduler": ("optimizer.schedule", "decay"),
    "train.consine.min_lr": ("optimizer.cosine.min_lr", 0.002),
    "train.consine.wup_epochs": ("optimizer.cosine.warmup_epochs", 6),
    "train.decay.lr": ("optimizer.decay.lr", 0.5),
    "train.decay.wup_epochs": ("optimizer.decay.warmup_epochs", 8),
    "train.one_cycle.max_lr": ("optimizer.one_cycle.max_lr", 0.4),
    "train.report_epoch": ("train.validate_epochs", 11),
    "train.report_batch": ("logging.report_steps", 12),
    "train.save_minutes": ("logging.save_minutes", 13),
    "train.save_epochs": ("logging.save_epochs", 14),
    "train.save_summary": ("logging.histograms", True),
    "train.save_scans": ("logging.draw_validation", False),
    "train.show_scans": ("logging.draw_training", True),
    "train.save_batch": ("logging.draw_steps", 16),
    "post.KNN.params.knn": ("post.knn.neighbours", 2),
    "post.KNN.params.search": ("post.knn.window", 3),
    "post.KNN.params.sigma": ("post.knn.sigma", 17),
    "post.KNN.params.cutoff": ("post.knn.cutoff", 18),
}
TABLES = """
split: {}
labels: {0: other, 10: car, 252: moving-car, 40: road}
color_map: {10: [30, 20, 10]}
learning_map: {0: 0, 252: 1, 10: 1, 40: 2}
learning_map_inv: {0: 0, 1: 10, 2: 40}
learning_ignore: {0: true}
class_names: {2: ground}
"""


@pytest.mark.parametrize("route", ["file", "--set", "arch_defaults"])
def test_every_former_key_sets_its_successor(tmp_path, route):
    tree = {}
    for key, (_, value) in MOVED.items():
        *sections, name = key.split(".")
        inner = tree
        for section in sections:
            inner = inner.setdefault(section, {})
        inner[name] = value
    arch, data = tmp_path / "arch.yaml", tmp_path / "data.yaml"
    arch.write_text(yaml.dump(tree))
    data.write_text(TABLES + (yaml.dump({route: tree}) if route == "arch_defaults" else ""))
    # A command takes CENet's spelling, and only a stored file that of 0.1.0 too.
    moved = {k: v for k, v in MOVED.items() if route != "--set" or cenet.our_key(k) != k}
    assert len(moved) > 20
    settings = [f"{key}={value}" for key, (_, value) in moved.items()] if route == "--set" else []
    config = load_config(arch if route == "file" else None, data, settings)
    changed = {key: new for key, _, new in load_config(None, "nuscenes").differences(config)}
    assert {key: changed[key] for key, _ in moved.values()} == dict(moved.values())


@pytest.mark.parametrize(
    ("preset", "settings", "method"),
    [
        ("res", ["post.KNN.use=false"], "none"),
        ("res", ["post.KNN.use=no", "post.KNN.use=yes"], "knn"),
        ("res", ["post={method: knn, KNN: {use: false}}"], "knn"),
        ("small", ["post.KNN.use=false"], "smooth"),
        ("small", ["post.method=Auto"], "knn"),
        ("small", ["post.KNN.use=false", "post.method=auto"], "none"),
    ],
)
def test_the_knn_switch_chooses_only_between_knn_and_none(preset, settings, method):
    assert load_config(preset, "nuscenes", settings).arch.post.method == method


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.consine.wup_epochs=-1", "--set: train.consine.wup_epochs: should be"),
        ("train.loss=focal", "train.loss: should be 'xentropy'"),
        ("post.KNN.use=maybe", "post.KNN.use: should be a valid boolean"),
        ("train={lamda: 1, Lambda: 2}", "the same key as loss.aux_weight"),
        ("learning_map.10=30", r"learning_map_inv lacks these classes of learning_map: \[30\]"),
    ],
)
def test_a_message_names_the_key_as_it_was_typed(setting, message):
    with pytest.raises(UserError, match=message):
        load_config("res", "semantic-kitti", [setting])


def test_one_term_changes():
    terms = load_config("small", "nuscenes", ["Loss.Terms.dice=2"]).arch.loss.terms
    assert terms == {"cross_entropy": 1, "lovasz": 1.5, "dice": 2}


def test_the_six_tables_become_classes(tmp_path):
    (tmp_path / "data.yaml").write_text(TABLES)
    assert load_config(None, tmp_path / "data.yaml").plain()["data"]["classes"] == [
        {"name": "other", "ids": [0], "ignore": True},
        {"name": "car", "ids": [10, 252], "color": [10, 20, 30], "ignore": False},
        {"name": "ground", "ids": [40], "ignore": False},
    ]


def test_classes_that_share_a_name_or_lack_an_id_stay_apart(tmp_path):
    (tmp_path / "data.yaml").write_text(TABLES)
    settings = ["class_names.2=car", "learning_map_inv.3=0", "learning_ignore.3=true"]
    config = load_config(None, tmp_path / "data.yaml", settings)
    for again in (config, config.changed([]), config.changed(["labels.0=other (0)"])):
        classes = ClassMap(again.data)
        assert classes.names[1:3] == ["car (10)", "car (40)"] and classes.count == 4
        assert again.data.class_of_id == {0: 0, 10: 1, 252: 1, 40: 2}


@pytest.mark.parametrize("preset", ["semantic-kitti", "semantic-poss", "rellis-3d", "nuscenes"])
def test_a_preset_written_as_six_tables_means_the_same(tmp_path, preset):
    classes = [c.model_copy(update={"aliases": []}) for c in load_config(None, preset).data.classes]
    (tmp_path / "data.yaml").write_text(yaml_io.dump({"split": {}, **cenet.tables_of(classes)}))
    assert load_config(None, tmp_path / "data.yaml").data.classes == classes
