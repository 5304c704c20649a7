"""The benchmarks must still work on the rare day that they are run, above all the GPU's."""

import importlib
import re
import subprocess
import sys

import pytest

from benchmarks.gpu import Report
from benchmarks.gpu_sides import covered
from tests.helpers import CHECKOUT


def test_every_benchmark_of_the_manual_can_be_imported():
    manual = (CHECKOUT / "docs/benchmarks.md").read_text()
    names = set(re.findall(r"python -m (benchmarks\.\w+)", manual))
    assert len(names) > 10
    for name in names:
        assert importlib.import_module(name).__doc__


def report_of(folder, *flags):
    line = [sys.executable, "-m", "benchmarks.gpu", "--device", "cpu", "-o", folder, *flags]
    status = subprocess.run(line, cwd=CHECKOUT).returncode
    (report,) = folder.iterdir()
    assert status == 0, report.read_text()
    return report.read_text()


@pytest.mark.slow
def test_the_gpu_benchmark_runs_small_on_a_cpu(tmp_path):
    parts = ["large", "res-compiled", "baseline-compiled"]
    report = report_of(tmp_path, "--parts", "tests", *parts)
    for part in parts:
        assert re.search(rf"^{part}( +\d+\.\d){{3}}$", report, re.M)
    assert "GPU tests: " in report and "convolution" in report and "goal" not in report


@pytest.mark.slow
def test_the_gpu_benchmark_scores_large_on_real_scans(shared, tmp_path):
    report = report_of(tmp_path, "--parts", "nuscenes", "--data", shared / "data")
    assert re.search(r"mIoU-10 0\.\d+ after 2 steps", report)


def test_the_report_holds_what_was_measured_against_the_goals():
    timings = {
        "large": {"training": 478.3, "validation": 814.2, "busy": 0.5},
        "res": {"training": 300},
        "baseline": {"training": 100, "labelling": 20},
    }
    text = str(Report("", False, timings))
    assert "10.0 s and 5.0 s to validate" in text and "busy 50%" in text
    assert "training is 3.00 times" in text and "labelling is" not in text


def test_overlapping_kernels_count_once():
    assert covered([(5, 6), (0, 3), (1, 2), (2.5, 4)]) == 5
