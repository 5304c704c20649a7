import pytest

from rangeseg import UserError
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


def test_ids_and_colours_are_read_in_every_form(tmp_path):
    data = loaded(tmp_path, TABLE)
    assert data.class_of_id == {0: 0, 1: 0, 252: 1, 10: 1, 40: 2}
    assert ClassMap(data).ids[:3].tolist() == [0, 252, 40]
    assert ClassMap(data).ignored.tolist() == [True, False, False]
    assert ClassMap(data).colours[1:3].tolist() == [[10, 20, 30], [255, 128, 0]]


def test_the_tables_can_be_set_over_it(tmp_path):
    data = loaded(tmp_path, TABLE, "learning_ignore.2=true", "class_names.1=vehicle")
    assert ClassMap(data).names[1] == "vehicle" and ClassMap(data).ignored[2]


def test_it_replaces_a_presets_classes_whole():
    data = load_config(None, "semantic-kitti", ["classes={flat: [40, 48], car: 10}"]).data
    assert ClassMap(data).names == ["flat", "car"] and not data.content
    assert data.class_of_id == {40: 0, 48: 0, 10: 1}


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("- {name: bus, ids: [10]}", "2 classes have the id 10"),
        ("- {name: Car, ids: [11]}", "2 classes have the name car"),
        ("- {name: bus}", "entry 4: ids"),
        ("- {name: bus, ids: []}", "entry 4: ids is empty"),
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
