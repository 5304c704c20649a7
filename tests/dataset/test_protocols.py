"""List files, a share of the frames, and training labels in a folder of their own."""

import shutil

import numpy as np
import pytest

from rangeseg import UserError, train
from rangeseg.config.load import load_config
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.reader import Reader
from tests.bags import cloud, name_of, write_mcap, xyzi
from tests.helpers import TINY, history, read_points, stored

FOLDER = ["layout=folder", "split={train: sequences/00, valid: sequences/01}"]


def ids(data_file, *settings, split="train"):
    return [ref.id for ref in find_scans(load_config(None, data_file, settings).data, split)]


@pytest.mark.parametrize(
    "content",
    [
        b"00/000007\n01/000002\n",
        b"sequences/00/velodyne/000007.bin\nsequences/01/velodyne/000002.bin",
        b"/mnt/other/00/velodyne/000007.bin\n/mnt/other/01/velodyne/000002.bin",
        b"C:\\My Data\\sequences\\00\\Velodyne\\000007.BIN\r\n\r\n01\\velodyne\\000002\r\n",
        b'sequence;frame\n"00";"000007"\n;\n01;000002  # a comment\n',
        b"sequence,frame,state\n0,7,checked\n1,2,checked\n",
        "Ten percent\n00 000007\n01\t000002\n".encode("utf-16"),
    ],
)
def test_a_list_names_scans_as_people_write_them(own_streets, content):
    own_streets.with_name("few.txt").write_bytes(content)
    assert ids(own_streets, "split.train=few.txt") == ["00/000007", "01/000002"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("00/000001\n00/000099", "line 2: '00/000099' names no scan"),
        ("sequences/05/velodyne/000008.bin", "line 1.*names no scan"),
        ("000002", "names 2 scans.*such as 00/000000"),
        ("00/000001\n00/000001", "2 times"),
        ("# nothing", "has no scans"),
    ],
)
def test_a_line_that_names_no_single_scan_is_refused(own_streets, content, message):
    own_streets.with_name("few.txt").write_text(content)
    with pytest.raises(UserError, match=message):
        ids(own_streets, "split.train=few.txt")


def test_a_list_lies_beside_its_data_file_and_joins_other_entries(streets, tmp_path):
    (tmp_path / "few.lst").write_text("00/000003")
    (tmp_path / "data.yaml").write_text(
        f"preset: semantic-kitti\nroot: {streets.parent}\nsplit: {{valid: [1, few.lst]}}"
    )
    assert ids(tmp_path / "data.yaml", split="valid") == [*ids(streets, split="valid"), "00/000003"]


def test_lists_in_plain_folders_and_bags(own_streets):
    root = own_streets.parent
    (root / "few.csv").write_text("sequences/00/velodyne/000009.bin\n000008")
    found = ids(own_streets, *FOLDER, "split.train=few.csv")
    assert found == [f"sequences/00/velodyne/00000{frame}" for frame in (9, 8)]

    points = read_points(root / "sequences/00/velodyne/000000.bin")
    np.savetxt(root / "scan.txt", points)  # which is no list
    assert ids(own_streets, *FOLDER, "split.train=scan.txt") == ["scan"]

    write_mcap(root / "a.mcap", [cloud(xyzi(points), index) for index in range(3)])
    (root / "few.txt").write_text(name_of(1))
    assert ids(own_streets, "layout=bag", "split.train=few.txt") == [f"a.mcap/{name_of(1)}"]


@pytest.mark.parametrize(
    ("share", "frames"), [("0.2", [0, 5]), ("50%", [0, 2, 4, 6, 8]), ("1 %", [0])]
)
def test_a_share_is_evenly_spaced_and_only_of_training(streets, share, frames):
    setting = f"split.train_share={share}"
    assert ids(streets, setting) == [f"00/00000{frame}" for frame in frames]
    assert len(ids(streets, setting, split="valid")) == 7


def scribble(root, target):
    """Keep every tenth label of both sequences, in the folders that `target` gives."""
    for label in root.glob("sequences/*/labels/*.label"):
        values = np.fromfile(label, "<u4")
        values[np.arange(len(values)) % 10 > 0] = 0
        path = root / target.format(label.parts[-3]) / label.name
        path.parent.mkdir(parents=True, exist_ok=True)
        values.tofile(path)


@pytest.mark.parametrize("layout", [[], FOLDER])
@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("sequences/{}/scribbles", ["train_label_folder=scribbles"]),
        ("../weak/sequences/{}/labels", ["train_label_root=weak"]),
        (
            "../weak/sequences/{}/scribbles",
            ["train_label_root=weak", "train_label_folder=scribbles"],
        ),
    ],
)
def test_only_training_reads_the_labels_of_its_own_folder(
    own_streets, tmp_path, monkeypatch, layout, target, settings
):
    monkeypatch.chdir(tmp_path)
    scribble(own_streets.parent, target)
    config = load_config("res", own_streets, [*layout, *settings])
    for split, is_sparse in (("train", True), ("valid", False)):
        labels = Reader(config).raw_labels(find_scans(config.data, split)[1])
        assert labels[::10].any() and labels[1::10].any() != is_sparse


@pytest.mark.slow
def test_a_run_on_a_share_of_scribbles_needs_no_full_labels(own_streets, tmp_path):
    root = own_streets.parent
    scribble(root, "sequences/{}/scribbles")
    shutil.rmtree(root / "sequences/00/labels")
    settings = [*TINY, "train_label_folder=scribbles", "split.train_share=0.4"]
    run = train("res", own_streets, logs=tmp_path, overrides=settings).folder
    assert len(stored(run)["trained_on"]) == 4 and history(run)[0]["valid_scans"] == 7
    (root / "sequences/00/scribbles/000002.label").unlink()
    with pytest.raises(UserError, match=r"scribbles/000002\.label is missing"):
        train("res", own_streets, logs=tmp_path, name="b", overrides=settings)
