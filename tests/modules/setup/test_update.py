"""`init --update` adds what is new, and keeps what the user has written."""

import numpy as np
import pytest

from rangeseg.config import cenet, yaml_io
from rangeseg.config.load import load_config
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.simulate.streets import street_scan
from tests.helpers import BOTH, TINY, save_cloud

INIT = ["init", "scans", "-o", "own", "-c", "res", "--set", *TINY]
UPDATE = ["init", "scans", "-o", "own", "--update"]
FORMS = pytest.mark.parametrize("form", [False, True], ids=["six tables", "one table"])


def add_scan(folder, name, new_id=None, labelled=True):
    scan = street_scan(list(name.encode()), columns=128)
    save_cloud(folder / f"scans/{name}.bin", np.column_stack([scan.xyz, scan.intensity]))
    labels = scan.labels.astype("<u4")
    if new_id is not None:
        labels[:200] = new_id
    if labelled:
        labels.tofile(folder / f"scans/{name}.label")


def data_of(folder):
    return load_config(None, folder / "own/data.yaml").data


def names_in(folder, split):
    return [ref.id for ref in find_scans(data_of(folder), split)]


def init(cli, folder, one_table):
    """Returns what `init` has printed. The six tables are as a user or 0.1.0 would write them."""
    text = cli(*INIT)
    if not one_table:
        file, data = folder / "own/data.yaml", data_of(folder)
        tables = cenet.tables_of(data.classes)
        file.write_text(file.read_text().partition("\nclasses:")[0] + "\n" + yaml_io.dump(tables))
    return text


@FORMS
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_new_ids_and_scans_join_the_users_edits(cli, tmp_path, form, line_end):
    for number in range(5):
        add_scan(tmp_path, f"first/{number}")
    init(cli, tmp_path, form)
    file = tmp_path / "own/data.yaml"
    edited = file.read_text().replace("class_10", "Straßenbahn") + "# my own note\n"
    file.write_bytes(edited.replace("\n", line_end).encode())
    before, valid, arch = data_of(tmp_path), names_in(tmp_path, "valid"), file.with_stem("arch")
    arch_text = arch.read_text()

    add_scan(tmp_path, "second/0", new_id=5)
    add_scan(tmp_path, "first/9", new_id=99)
    assert "new id 5" in cli(*UPDATE, "--ignore", 99)
    classes = ClassMap(data_of(tmp_path))
    assert classes.names == [*ClassMap(before).names, "class_5", "ignored"]
    assert classes.names[0] == "Straßenbahn" and classes.ignored.tolist()[-2:] == [False, True]
    assert names_in(tmp_path, "valid") == valid and arch.read_text() == arch_text
    assert names_in(tmp_path, "train")[-2:] == ["first/9", "second/0"]
    content = file.read_bytes()
    assert b"# my own note" in content and content.count(b"\n") == content.count(line_end.encode())
    assert (b"learning_map" in content) != bool(form)

    assert "no change" in cli(*UPDATE) and file.read_bytes() == content
    assert "6 to train" in cli("train", *BOTH, "-n", "run")
    stored = (tmp_path / "logs/run/data.yaml").read_text()
    assert "learning_map_inv:" not in stored and "\nclasses:" in stored


def test_the_gap_before_the_validation_frames_stays(cli, tmp_path):
    for number in range(21):
        add_scan(tmp_path, f"{number:02d}")
    cli(*INIT)
    assert len(names_in(tmp_path, "train") + names_in(tmp_path, "valid")) == 20
    assert "no change" in cli(*UPDATE)


@FORMS
def test_the_first_labels_after_a_start_without_any(cli, tmp_path, form):
    for number in range(4):
        add_scan(tmp_path, str(number), labelled=False)
    assert "--update" in init(cli, tmp_path, form)
    assert "nothing to add" in cli(*UPDATE, code=2)
    for number in range(3):
        add_scan(tmp_path, str(number))
    cli(*UPDATE)
    assert "class_40" in ClassMap(data_of(tmp_path)).names
    assert "2 to train, 1 to validate" in cli("train", *BOTH)


def test_a_removed_scan_stays_out_and_a_validation_folder_gains_no_scan(cli, tmp_path):
    for name in ("a/100", "a/300", "b/500"):
        add_scan(tmp_path, name)
    cli(*INIT)
    file = tmp_path / "own/data.yaml"
    file.write_text(file.read_text().replace("train: [a]", "train: [a/100.bin]"))
    add_scan(tmp_path, "b/900")
    assert "as you have removed them: a/300.bin" in cli(*UPDATE)
    assert names_in(tmp_path, "train") == ["a/100", "b/900"]
    assert names_in(tmp_path, "valid") == ["b/500"]


def test_a_new_sequence(own_streets, cli, tmp_path):
    own_streets.parent.rename(tmp_path / "scans")
    cli(*INIT)
    new = tmp_path / "scans/sequences/07"
    for kind, name in (("velodyne", "000003.bin"), ("labels", "000003.label")):
        (new / kind).mkdir(parents=True)
        (new.with_name("00") / kind / name).rename(new / kind / name)
    assert "new in train: 07" in cli(*UPDATE)
    assert names_in(tmp_path, "train")[-1] == "07/000003"


def test_mistakes_leave_the_file_alone(cli, tmp_path):
    for number in range(2):
        add_scan(tmp_path, str(number))
    assert "Leave out --update" in cli(*UPDATE, code=2)
    cli(*INIT)
    content = (tmp_path / "own/data.yaml").read_bytes()
    assert "--update" in cli(*INIT, code=2)
    assert "Leave out -c" in cli(*UPDATE, "-c", "small", code=2)
    assert "Ignore its class instead" in cli(*UPDATE, "--ignore", 40, code=2)
    assert "is for the scans in" in cli("init", "own", "-o", "own", "--update", code=2)
    assert (tmp_path / "own/data.yaml").read_bytes() == content
