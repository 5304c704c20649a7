"""What is past a limit is refused before it is read or computed."""

import json
import ntpath
import os
import struct
import tracemalloc

import numpy as np
import pytest
import torch

from rangeseg import UserError
from rangeseg.common import files
from rangeseg.dataset import formats
from rangeseg.dataset.formats.labels import read_labels
from rangeseg.dataset.layouts import nuscenes
from rangeseg.modules.inference.pipeline import PointPipeline
from rangeseg.modules.training import devices
from tests.helpers import TINY, kitti, save_cloud


@pytest.mark.parametrize(
    "suffix", [".bin", ".npy", ".pcd", ".ply", ".las", ".laz", ".label", ".txt"]
)
def test_too_many_points_are_refused_unread(tmp_path, suffix):
    path = tmp_path / f"huge{suffix}"
    if suffix == ".npy":
        np.lib.format.open_memmap(path, "w+", np.float32, (3000, 3000, 4))
    elif suffix in (".bin", ".label", ".txt"):
        with path.open("wb") as file:
            file.truncate(320_000_000)  # sparse
    else:
        content = bytearray(save_cloud(path, np.ones((7, 5))).read_bytes())
        if suffix in (".las", ".laz"):
            struct.pack_into("<Q", content, 247, 2_000_000_000)  # LAS 1.4's point count
        for word in (b"POINTS ", b"WIDTH ", b"vertex "):
            content = content.replace(word + b"7", word + b"2000000000")
        path.write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=r"huge.* points, and a single scan at most 8,000,000"):
            if suffix in (".label", ".txt"):
                read_labels(path)
            else:
                formats.read_fields(path, kitti().sensor)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["train.accumulate=8"], "cannot be split into 8 passes"),
        (["train.batch_size=1000000", "train.last_batch=pad"], "pad would repeat 10 scans"),
        (["dataset.sensor.img_prop={width: 16384, height: 1024}"], "2 scans needs about 6"),
    ],
)
def test_sizes_that_would_crawl_or_not_fit(streets, cli, tmp_path, monkeypatch, settings, cause):
    monkeypatch.setattr(devices, "total_memory", lambda _: 4e9)
    for command in ("train", "bench"):
        assert cause in cli(command, "-c", "res", "-d", streets, "--set", *TINY, *settings, code=2)
    assert not os.listdir(tmp_path)


def test_labelling_without_memory_names_the_keys(trained, cli, monkeypatch):
    monkeypatch.setattr(
        PointPipeline, "run_network", lambda *_: torch.empty(2**60, dtype=torch.uint8)
    )
    assert "Lower post.interleave" in cli("evaluate", trained, code=1)
    assert "Lower post.interleave" in cli("predict", trained, "-o", "out", code=1)


@pytest.mark.parametrize(
    "content",
    [
        "10\r\n0\r\n40\r\n".encode("utf-16"),
        "\ufefflabel\n10\n\n0\n40".encode(),
        b"# by my tool, version 2\n10 # car\n0\n40\n",
        b"10,0,40",
        b'"Class id"\r"10";\r"0";\r"40";\r',
        b"1.000000e+01\n0.000000e+00\n4.000000E+01\n",
    ],
)
def test_text_labels_as_people_save_them(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    assert read_labels(tmp_path / "a.txt").tolist() == [10, 0, 40]


def test_a_word_among_text_labels_is_named(tmp_path):
    (tmp_path / "a.txt").write_text("10\ncar\n40")
    with pytest.raises(UserError, match=r"one number for each point.*car"):
        read_labels(tmp_path / "a.txt")


@pytest.mark.parametrize("indent", [None, 0])
def test_nuscenes_tables_are_read_in_blocks(tmp_path, monkeypatch, indent):
    monkeypatch.setattr(nuscenes, "BLOCK", 50)
    rows = [{"n": i, "text": '},{"' * (i % 7), "in": [{"a": 1}, {}]} for i in range(3000)]
    text = json.dumps(rows, indent=indent)
    (tmp_path / "t.json").write_text(text)
    assert list(nuscenes._table(tmp_path, "t")) == rows
    text = json.dumps([{"token": f"{i:0200}"} for i in range(3000)], indent=indent)
    (tmp_path / "t.json").write_text(text)
    tracemalloc.start()
    try:
        assert sum(1 for _ in nuscenes._table(tmp_path, "t")) == 3000
        assert tracemalloc.get_traced_memory()[1] < len(text) / 2
    finally:
        tracemalloc.stop()
    (tmp_path / "t.json").write_text(text[: text.rindex("},") + 2])
    with pytest.raises(UserError, match="truncated"):
        list(nuscenes._table(tmp_path, "t"))


def test_scans_and_logs_may_be_on_different_drives(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "relpath", ntpath.relpath)
        found = files.relative_path("D:\\scans", "C:\\logs")
    assert found == "D:\\scans"
