"""`compare`, against the runs' own metrics.jsonl."""

import csv
import json
import re
import shutil

import cv2
import numpy as np
import pytest

from rangeseg import train
from rangeseg.modules.training.trainer import Trainer
from tests.helpers import TINY, history, signal_at
from tests.test_stored import STORED

BASE = [*TINY, "train.max_epochs=2", "logging.draw_validation=false", "labels.10==1+1"]


@pytest.fixture(scope="module")
def logs(streets, tmp_path_factory):
    """Three seeds of one recipe, and two of another, whose name would be a formula."""
    folder = tmp_path_factory.mktemp("compared")
    wide = ["network.channels=6", "loss.terms={dice: 1}"]
    for name, seeds, settings in (("base", (0, 1, 2), []), ("=wide", (3, 4), wide)):
        for seed in seeds:
            own = [f"train.seed={seed}", f"logging.report_steps={seed + 1}"]
            train(
                "res",
                streets,
                logs=folder,
                name=f"{name}-seed{seed}",
                overrides=[*BASE, *settings, *own],
            )
    return folder


def groups_of(cli, tmp_path, *runs):
    text = cli("compare", *runs, "--json", "c.json", "--overwrite")
    return json.loads((tmp_path / "c.json").read_text())["groups"], text


def test_mean_and_spread_beside_what_differs(logs, cli, tmp_path):
    (wide, base), text = groups_of(cli, tmp_path, logs)
    assert (base["name"], base["seeds"], wide["seeds"]) == ("base", [0, 1, 2], [3, 4])
    assert wide["differences"] == {"network.channels": 6, "loss.terms": {"dice": 1}}
    assert re.search(r"^network.channels +6 +4$", text, re.M) and "warning" not in text
    assert text.splitlines()[2].startswith("base") and "+-" in text.splitlines()[2]

    runs = [logs / f"base-seed{seed}" for seed in range(3)]
    histories = [history(run) for run in runs]
    seconds = [
        sum(json.loads(line)["train_seconds"] for line in (run / "metrics.jsonl").open())
        for run in runs
    ]
    varied = max(base["iou"], key=lambda name: base["iou"][name]["std"])
    for found, values in (
        (base["miou"], [rows[-1]["valid_iou"] for rows in histories]),
        (base["best_miou"], [max(row["valid_iou"] for row in rows) for rows in histories]),
        (base["iou"][varied], [rows[-1]["valid_class_iou"][varied] for rows in histories]),
        (base["train_seconds"], seconds),
    ):
        assert found["values"] == values and len(set(values)) > 1
        assert [found["mean"], found["std"]] == pytest.approx(
            [np.mean(values), np.std(values, ddof=1)]
        )
    assert f"{base['miou']['mean']:.4f} +- {base['miou']['std']:.4f}" in text
    assert f"{base['parameters']:,} parameters" in (runs[0] / "log.txt").read_text()


def test_the_files_keep_text_as_text_and_are_not_replaced_unasked(logs, cli, tmp_path):
    (wide, _), _ = groups_of(cli, tmp_path, logs)
    cli("compare", logs, "--csv", "c.csv", "--plot", "c.png")
    with (tmp_path / "c.csv").open(newline="") as file:
        first, second = csv.DictReader(file)
    assert (first["name"], second["name"], first["network.channels"]) == ("'=wide", "base", "6")
    assert float(first["iou_=1+1_mean"]) == wide["iou"]["=1+1"]["mean"]
    assert cv2.imread(str(tmp_path / "c.png")).std() > 10
    assert "exists already" in cli("compare", logs, "--csv", "c.csv", code=2)
    assert "formats are" in cli("compare", logs, "--plot", "c.xls", code=2)


def test_only_like_runs_are_averaged(logs, streets, cli, tmp_path, monkeypatch):
    def run(name, *settings, **options):
        return train("res", streets, name=name, overrides=[*BASE, *settings], **options).folder

    first = logs / "base-seed0"
    copy = shutil.copytree(first, tmp_path / "copy")
    tuned = run("tuned", "train.seed=5", pretrained=first)
    leaked = run("leaked", "split.valid=[0]", "allow_overlap=true")
    with monkeypatch.context() as patch:
        signal_at(patch, Trainer, "step", 7)
        stopped = run("stopped", "train.seed=6")
    signal_at(monkeypatch, Trainer, "step", 1)
    begun = run("begun", "train.seed=7")

    groups, text = groups_of(cli, tmp_path, first, first, copy, tuned, stopped, begun, leaked)
    assert [group["seeds"] for group in groups] == [[0], [5], [6], [0]]
    assert groups[0]["miou"]["std"] is None and groups[1]["differences"]["-p"]
    for part in (
        "copy is left out, since it repeats",
        "begun is left out",
        "stopped, UNFINISHED after epoch 1",
        "leaked, SEEN DATA",
        "not scored on the same scans",
    ):
        assert part in text
    assert "validated yet" in cli("compare", begun, code=2)
    assert "holds no run" in cli("compare", streets.parent, code=2)


def test_a_run_of_format_1(cli, tmp_path):
    old = shutil.copytree(STORED / "format1", tmp_path / "old") / "run"
    (before,), _ = groups_of(cli, tmp_path, old)
    cli("train", "--resume", old)
    assert f"{before['parameters']:,} parameters" in (old / "log.txt").read_text()
    assert before["miou"]["mean"] == history(old)[-1]["valid_iou"]
