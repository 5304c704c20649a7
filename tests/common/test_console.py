"""Messages, odd names, output paths, and a console that misbehaves."""

import json
import os
import subprocess
import sys
import warnings
import zipfile

import pytest

from rangeseg.common.text import table
from rangeseg.dataset.classes import ClassMap
from rangeseg.modules.drawing.views import drawn_names
from rangeseg.modules.scores import scoring
from tests.helpers import CHECKOUT, TINY, command, history, kitti


def test_an_unforeseen_error_is_one_line_and_debug_shows_the_rest(cli, trained, monkeypatch):
    monkeypatch.setattr(scoring, "norm", lambda _: 1 / 0)
    (line,) = cli("evaluate", trained, code=1).splitlines()
    assert "ZeroDivisionError: division by zero (in" in line and "test_console.py, line" in line
    assert "Traceback" in cli("evaluate", trained, "--debug", code=1)


def test_debug_shows_the_cause_of_a_refusal(cli, tmp_path):
    (tmp_path / "a.yaml").write_text("train: [")
    text = cli("check", "-c", "a.yaml", "-d", "nuscenes", "--debug", code=2)
    assert "ParserError" in text and "error: a.yaml, line" in text


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["| true", ">&- 2>&-", ">/dev/null"])
def test_trouble_with_stdout_ends_no_run(streets, tmp_path, trouble):
    line = command("-c", "res", "-d", streets, "-l", tmp_path, "-n", "run", "--set", *TINY)
    done = subprocess.run(
        ["bash", "-c", f'set -o pipefail; "$@" {trouble}', "-", *line, "class_names.1=道路"],
        env=os.environ | {"PYTHONIOENCODING": "latin-1"},
        stderr=subprocess.PIPE,
    )
    assert done.returncode == 0 and b"Error" not in done.stderr, done.stderr
    log = (tmp_path / "run/log.txt").read_text("utf-8")
    assert len(history(tmp_path / "run")) == 1 and "道路" in log and "finished" in log


def test_a_closed_pipe_keeps_no_file_from_being_written(trained, tmp_path):
    line = [sys.executable, "-um", "rangeseg", "evaluate", trained, "--json", tmp_path / "s.json"]
    subprocess.run(["bash", "-c", '"$@" | true', "-", *line], cwd=CHECKOUT, check=True)
    assert json.loads((tmp_path / "s.json").read_text())["scans"] == 7


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_name_that_is_not_utf8(cli, own_streets, tmp_path):
    odd = os.fsdecode(b"stra\xdfe")
    for path in list(own_streets.parent.glob("sequences/*/*/00000[0-5].*")):
        path.rename(path.with_stem(odd + path.stem))
    start = ["train", "-c", "res", "-d", own_streets, "--set", *TINY, "-n"]
    assert "not UTF-8" in cli(*start, odd, code=2)
    cli(*start, "run")
    cli("train", "--resume", "logs/run", "--set", "train.max_epochs=2")
    cli("evaluate", "logs/run", "--html", "r.html", "--json", "r.json")
    cli("predict", "logs/run", "-o", "out", "--zip", "z.zip")
    cli("init", own_streets.parent, "-o", "new")
    assert "stra" in (tmp_path / "r.html").read_text("utf-8")
    assert sum("stra" in name for name in zipfile.ZipFile(tmp_path / "z.zip").namelist()) == 6


def test_output_paths_are_checked_before_anything_is_read(cli, tmp_path):
    (tmp_path / "f").write_text("mine")
    both = ["-c", "res", "-d", "nuscenes"]
    for arguments in (
        ["evaluate", "none", "--json", "f/x.json"],
        ["evaluate", "none", "--html", "f/deeper/x.html"],
        ["export", "none", "-o", "f/m.onnx"],
        ["predict", "none", "-o", "out", "--zip", "f/z.zip"],
        ["predict", "none", "-o", "f/out"],
        ["init", "none", "-o", "f"],
        ["stats", *both, "-o", "f/s.png"],
        ["preview", *both, "-o", "f"],
        ["train", *both, "-l", "f"],
    ):
        assert "f is not a folder" in cli(*arguments, code=2)
    assert "two outputs" in cli("evaluate", "none", "--json", "same", "--html", "./same", code=2)
    assert "Give a file's name" in cli("predict", "none", "-o", "out/a", "--zip", "out", code=2)
    assert os.listdir(tmp_path) == ["f"]


def test_a_plot_has_the_format_of_its_name(cli, streets, tmp_path):
    cli("stats", "-c", "res", "-d", streets, "-o", "s.pdf")
    assert (tmp_path / "s.pdf").read_bytes().startswith(b"%PDF")
    assert "formats are png" in cli("stats", "-c", "res", "-d", streets, "-o", "s.doc", code=2)


def test_tables_align_wide_names_and_keep_a_name_on_one_line():
    lines = table(("class", "IoU"), [("道路", 1), ("two\nlines", 22)]).splitlines()
    assert lines == ["class      IoU", "道路         1", "two lines   22"]


def test_pictures_show_the_id_of_a_name_that_the_font_lacks(cli, streets):
    names = drawn_names(ClassMap(kitti("labels.10=車", "labels.11=Велосипед é").data))
    assert names[1:3] == ["id 10", "Велосипед é"]
    settings = [*TINY, "class_names.1=道", "train.max_epochs=2"]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        assert cli("train", "-c", "res", "-d", streets, "--set", *settings).count("font") == 1
