"""Two jobs never write one output, and a signal leaves no part of one behind."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

from rangeseg.common import files
from rangeseg.dataset.bags.writer import BagWriter
from tests.helpers import read_points
from tests.modules.drive.test_bag_output import read_back


@pytest.fixture
def scans(streets):
    return streets.parent / "sequences/01/velodyne"


def test_a_second_job_on_one_file_is_refused(cli, trained, scans):
    for line in (["predict", trained, scans, "-o"], ["evaluate", trained, "--json"]):
        with files.locked(Path("new/out.mcap"), is_file=True):
            assert "another job is writing" in cli(*line, "new/out.mcap", code=2)
        assert not os.listdir()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_nothing_behind(cli, trained, scans, monkeypatch, number):
    monkeypatch.setattr(BagWriter, "add", lambda *_: signal.raise_signal(number))
    before = signal.signal(number, signal.SIG_DFL)  # the tests may run under nohup
    with pytest.raises(SystemExit) as stop:
        cli("predict", trained, scans, "-o", "new/out.mcap")
    assert signal.signal(number, before) == signal.SIG_DFL
    assert stop.value.code == 128 + number and not os.listdir()


def test_shared_files_have_temporary_names_of_their_own(tmp_path):
    with (
        files.atomic(tmp_path / "a", shared=True) as one,
        files.atomic(tmp_path / "a", shared=True) as two,
    ):
        one.write_text("one"), two.write_text("two")
    assert os.listdir(tmp_path) == ["a"] and (tmp_path / "a").read_text() == "one"


def test_a_bag_gets_only_field_types_that_every_ros_knows(cli, trained, scans):
    points = read_points(scans / "000000.bin")
    wide = {"ring": np.arange(len(points)) - 5, "t": np.full(len(points), 2**40)}
    np.savez("a.npz", **dict(zip(("x", "y", "z", "intensity"), points.T, strict=True)), **wide)
    cli("predict", trained, "a.npz", "-o", "out.mcap")
    types = {field.name: field.datatype for field in read_back("out.mcap")[0][2].fields}
    assert (types["ring"], types["t"]) == (5, 8)
