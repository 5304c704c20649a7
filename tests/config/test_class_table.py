import pytest

from rangeseg import UserError
from rangeseg.config import class_table, yaml_io
from rangeseg.config.load import load_config
from rangeseg.dataset.classes import ClassMap

TABLE = """
classes:
- {name: unlabeled, ids: [0, 1], ignore: true}
- {name: car, ids: [252, 10], color: [10, 20, 30]}
- {name: road, ids: 40, colour: "#FF8000"}
"""


def loaded(tmp_path, text, *settings):
    (tmp_path / "data.yaml").write_text("split: {}\n" + text)
    return load_config(None, tmp_path / "data.yaml", settings).data


def test_it_gives_the_six_tables(tmp_path):
    data = loaded(tmp_path, TABLE)
    assert data.labels == {0: "unlabeled", 1: "unlabeled", 252: "car", 10: "car", 40: "road"}
    assert data.learning_map == {0: 0, 1: 0, 252: 1, 10: 1, 40: 2}
    assert data.learning_map_inv == {0: 0, 1: 252, 2: 40}
    assert data.learning_ignore == {0: True, 1: False, 2: False}
    assert tuple(data.color_map[10]) == (30, 20, 10)  # as in CENet's files, blue comes first
    assert ClassMap(data).colours[1:3].tolist() == [[10, 20, 30], [255, 128, 0]]


def test_the_tables_can_be_set_over_it(tmp_path):
    data = loaded(tmp_path, TABLE, "learning_ignore.2=true", "class_names.1=vehicle")
    assert ClassMap(data).names[1] == "vehicle" and ClassMap(data).ignored[2]


def test_it_replaces_a_presets_classes_whole():
    data = load_config(None, "semantic-kitti", ["classes={flat: [40, 48], car: 10}"]).data
    assert ClassMap(data).names == ["flat", "car"] and not data.content
    assert data.learning_map == {40: 0, 48: 0, 10: 1}


@pytest.mark.parametrize("preset", ["semantic-kitti", "semantic-poss", "rellis-3d", "nuscenes"])
def test_a_preset_written_as_one_table_means_the_same(tmp_path, preset):
    tables = load_config(None, preset).data
    one = loaded(tmp_path, yaml_io.dump({"classes": class_table.as_entries(tables)}))
    assert one.learning_map == tables.learning_map
    for key in ("names", "ids", "colours", "ignored"):
        assert str(getattr(ClassMap(one), key)) == str(getattr(ClassMap(tables), key))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("- {name: bus, ids: [10]}", "2 classes have the id 10"),
        ("- {name: Car, ids: [11]}", "2 classes have the name car"),
        ("- {name: bus}", "entry 4: ids"),
        ("- {name: bus, ids: [70000]}", "entry 4: ids"),
        ("- {name: bus, ids: [11], ignor: true}", "ignore"),
        ("- name: bus\n  ids: 11\n  color: #ff0000", "needs its quotes"),
        ("- {name: bus, ids: [11], color: red}", "red, green, blue"),
        ("- bus", "should list classes"),
        ("learning_map: {0: 0}", "Keep one form"),
    ],
)
def test_mistakes(tmp_path, more, message):
    with pytest.raises(UserError, match=message):
        loaded(tmp_path, TABLE + more)
