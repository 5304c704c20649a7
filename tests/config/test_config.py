import pytest

from rangeseg import UserError
from rangeseg.config.load import load_config
from rangeseg.config.presets import PRESETS
from rangeseg.dataset.classes import ClassMap
from tests.helpers import kitti

CENET = """
train:
  pipeline: "hard"  # “quoted”
  act: "Hardswish"
  loss: "xentropy"
  aux_loss: True
  lamda: 0.5
  scheduler: "consine"
  consine: {min_lr: 1e-4, max_lr: 0.02, first_cycle: 50, cycle: 1, wup_epochs: 1, gamma: 1.0}
  decay: {lr: 0.01, wup_epochs: 1, lr_decay: 0.99}
  save_summary: False
  show_scans: True
post:
  KNN: {use: True, params: {knn: 5, search: 5, sigma: 1.0, cutoff: 1.0}}
dataset:
  labels: "kitti"
  scans: "kitti"
  max_points: 150000
  sensor: {name: "HDL64", type: "spherical", fov_up: 3, fov_down: -25,
    img_prop: {width: 1024, height: 64}}
"""


@pytest.fixture
def load(tmp_path):
    def run(text, encoding="utf-8"):
        (tmp_path / "arch.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "arch.yaml", "semantic-kitti").arch

    return run


def test_cenet_spelling_keeps_cenet_behaviour(load):
    arch = load(CENET)
    assert (arch.network.name, arch.loss.aux_weight) == ("hardnet", 0.5)
    assert (arch.optimizer.name, arch.optimizer.cosine.min_lr) == ("sgd", 1e-4)
    assert (arch.post.method, arch.post.knn.window, arch.dataset.sensor.wraps) == ("knn", 5, False)


def test_files_as_people_save_them(load):
    clean = load(CENET)
    assert load(CENET.replace("\n", "\r\n"), "utf-8-sig") == clean
    assert load(CENET, "utf-16") == clean
    assert (
        load(CENET.replace("lamda", "Lambda").replace("consine", "cosine").replace("True", "yes"))
        == clean
    )
    assert (
        load(
            "---\n" + CENET.replace(": 0.5", ":\t.5\t").replace("Hardswish", "hardswish") + "---\n"
        )
        == clean
    )
    assert load("train:\n  <<: {seed: 1, workers: 2}\n  seed: 010").train.seed == 10
    assert load("train:\npost:\n") == load("train: {}")


def test_names_stay_as_written():
    data = kitti("split.train=[07, 010, 2011_09_26]", "split.valid=8", "labels.10=no").data
    assert (data.split.train, data.split.valid, data.classes[1].name) == (
        ["07", "010", "2011_09_26"],
        ["8"],
        "no",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no 'key: value' lines"),
        ("train:\n  seed: 1\n  seed: 2", "line 3: 'seed' is on line 2 too"),
        ("train:\n\tseed: 1", "line 2: not valid YAML.*tabs"),
        ("train: {lamda: 1, lambda: 2}", "the same key"),
        ("train: {momentum: '0,9'}", "train.momentum: should be a valid number"),
        ("train: {lamda: .nan}", "train.lamda"),
        ("train: !!python/object/apply:os.getcwd []", "not allowed"),
        ("a: &a [*a]", "contains itself"),
        ("a: " + "[" * 5000, "nest"),
        ("#" * 2**21, "larger than 1 MiB"),
        ("post: {KNN: {params: {search: 4}}}", "side must be odd"),
    ],
    ids=range(11),
)
def test_bad_files_are_named(load, text, message):
    with pytest.raises(UserError, match=f"arch.yaml.*{message}"):
        load(text)


def test_all_problems_come_together_with_their_source(tmp_path):
    (tmp_path / "a.yaml").write_text("train: {batchsize: 2, act: gelu}")
    with pytest.raises(UserError) as caught:
        load_config(
            tmp_path / "a.yaml",
            "semantic-kitti",
            ["max_epochs=1", "train.seed=-1", "learning_map.10=30"],
        )
    for part in (
        "5 problems",
        "a.yaml: train.batchsize",
        "'batch_size'",
        "a.yaml: train.act",
        "'train.max_epochs'",
        "--set: train.seed",
        "[30]",
    ):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("data", "classes"),
    [("semantic-kitti", 20), ("semantic-poss", 14), ("rellis-3d", 15), ("nuscenes", 17)],
)
def test_presets_combine_and_survive_storing(data, classes):
    for arch in (PRESETS / "arch").glob("*.yaml"):
        config = load_config(arch.stem, data)
        assert ClassMap(config.data).count == classes
        assert config.changed([]) == config


def test_counts_as_content_are_normalised():
    assert (
        ClassMap(load_config(None, "rellis-3d", ["content={3: 300, 4: 100}"]).data).shares[1]
        == 0.75
    )


def test_a_heading_with_only_comments_changes_nothing(tmp_path):
    preset = (PRESETS / "arch/res.yaml").read_text()
    (tmp_path / "a.yaml").write_text(preset.replace("wrap: true", "# wrap: true\n    columns:"))
    (tmp_path / "b.yaml").write_text("dataset: {sensor: {img_prop: {}}}")
    wanted = load_config(None, "nuscenes").sensor
    assert (wanted.img_prop.height, wanted.fov_up) == (32, 10)
    for name in ("a.yaml", "b.yaml"):
        assert load_config(tmp_path / name, "nuscenes").sensor == wanted


def test_tables_merge_and_can_be_cleared():
    assert kitti("train.widths={1: 64}", "train.widths.3=128").arch.train.widths == {1: 64, 3: 128}
    for nothing in ("{}", "", "null"):
        assert kitti("train.widths={1: 64}", f"train.widths={nothing}").arch.train.widths == {}
    assert kitti("split.test=").data.split.test == []


@pytest.mark.parametrize("text", ["run #2", "a: b", "[x]", "*", "100%", "it's", "C:\\new", "null"])
def test_set_takes_text_as_typed(text):
    data = kitti(
        f"name={text}", f"labels.10={text}", f"root=/x/{text}", f"split.valid=x{text}"
    ).data
    assert (data.name, data.classes[1].name, data.split.valid) == (text, text, [f"x{text}"])
    assert data.root.endswith(text)


def test_set_still_reads_quotes_and_null():
    data = kitti("name='a b'", "label_field=x", "label_field=null").data
    assert (data.name, data.label_field) == ("a b", None)


def test_messages_name_the_cause(load, tmp_path):
    with pytest.raises(UserError, match=r"line 2.*backslash"):
        load('dataset:\n  labels: "C:\\Users\\me"')
    with pytest.raises(UserError, match=r"line 3.*UTF-8"):
        load("train:\n  seed: 1\n  # Straße 1\n", "cp1252")
    with pytest.raises(UserError, match="null and ~ need quotes"):
        kitti("labels={10: null}")
    with pytest.raises(UserError, match=r"^[^\n]*5,000 classes, and the limit is 1,024[^\n]*$"):
        load_config(None, "nuscenes", {"learning_map_inv": {i: i for i in range(5000)}})
    assert kitti("root=~nouser/x").data.root.endswith("~nouser/x")


def test_an_ignored_class_needs_no_id_of_its_own(tmp_path):
    (tmp_path / "data.yaml").write_text(
        "split: {}\nlabels: {0: other, 40: road}\nlearning_map: {0: 0, 40: 1}\n"
        "learning_map_inv: {0: 0, 1: 40, 2: 0}\nlearning_ignore: {0: true, 2: true}"
    )
    assert len(load_config(None, tmp_path / "data.yaml").data.classes) == 3


def test_a_file_is_laid_over_the_preset_that_it_names(tmp_path):
    (tmp_path / "arch.yaml").write_text("Preset: Large\ntrain: {channels: 8}")
    wanted = load_config("large", "nuscenes", ["network.channels=8"])
    assert load_config(tmp_path / "arch.yaml", "nuscenes") == wanted
    (tmp_path / "arch.yaml").write_text("preset: smal")
    with pytest.raises(UserError, match="Did you mean 'small'"):
        load_config(tmp_path / "arch.yaml", "nuscenes")
