"""`compare`, against the runs' own metrics.jsonl."""

import csv
import json
import re
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch

from rangeseg import train
from rangeseg.modules.training.trainer import Trainer
from tests.helpers import CHECKOUT, TINY, history, read_points, signal_at, stored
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


def test_the_best_miou_is_shown_only_where_it_is_not_the_last(logs, cli, tmp_path):
    run = shutil.copytree(logs / "base-seed0", tmp_path / "run")
    content = stored(run)
    for first, is_shown in ((0.0, False), (0.987, True)):
        content["state"]["history"][0]["valid_iou"] = first
        torch.save(content, run / "last.pt")
        text = cli("compare", run)
        assert ("best mIoU" in text) == ("0.9870" in text) == is_shown


def test_evaluations_are_averaged_over_seeds_and_over_nothing_else(
    logs, own_streets, cli, tmp_path
):
    for scan in own_streets.parent.glob("sequences/01/velodyne/*"):
        (read_points(scan) * np.float32([1, 1, 1, 0.5])).tofile(scan)
    ways = {
        "plain": [],
        "tta": ["--set", "post.mirror=true"],
        "dim": ["--root", own_streets.parent],
    }
    for name, flags in ways.items():
        for seed in range(2):
            cli("evaluate", logs / f"base-seed{seed}", "--json", f"{name}-seed{seed}.json", *flags)
    cli("evaluate", logs / "base-seed2/last.pt", "--json", "last.json")
    cli("evaluate", logs / "=wide-seed3", "--json", "wide.json")
    files = sorted(tmp_path.glob("*.json"))
    groups, text = groups_of(cli, tmp_path, *files, logs / "base-seed2")
    seeds = {"dim": [0, 1], "last": [2], "plain": [0, 1], "tta": [0, 1], "wide": [3], "base": [2]}
    assert {group["name"]: group["seeds"] for group in groups} == seeds
    scores = [json.loads((tmp_path / f"tta-seed{seed}.json").read_text()) for seed in range(2)]
    for key in ("miou", "mean_class_accuracy"):
        assert groups[3][key]["values"] == [each[key] for each in scores]
    assert groups[3]["differences"]["--set post.mirror"] and "not scored on the same scans" in text
    assert "warning" not in cli(
        "compare", "plain-seed0.json", "tta-seed0.json", logs / "base-seed0"
    )
    cli("compare", *files, "--csv", "c.csv", "--plot", "c.png")
    assert cv2.imread(str(tmp_path / "c.png")).std() > 10

    for seed, content in enumerate(scores):  # as of a release that named no run
        del content["run"], content["scans_digest"], content["mean_class_accuracy"]
        (tmp_path / f"old-seed{seed}.json").write_text(json.dumps(content))
    assert len(groups_of(cli, tmp_path, "old-seed0.json", "old-seed1.json")[0]) == 2
    text = cli("compare", "old-seed0.json", "plain-seed0.json")
    assert "post_processing" in text and "network" not in text and "warning" not in text
    assert "nor a file of evaluate --json" in cli("compare", "c.json", code=2)

    script = "import sys, rangeseg.cli; sys.exit(rangeseg.cli.main() or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, "compare", *files], cwd=CHECKOUT, check=True)


def test_latex_has_methods_as_rows_and_keeps_names_as_text(logs, cli, tmp_path):
    odd = shutil.copytree(logs / "base-seed0", tmp_path / r"[a]_50%&\input{x}")
    wide = sorted(logs.glob("=wide*"))
    groups, _ = groups_of(cli, tmp_path, odd, *wide)
    cli("compare", odd, *wide, "--latex", "t.tex")
    lines = (tmp_path / "t.tex").read_text().splitlines()
    header, first, second = (line[:-3].split(" & ") for line in lines if line.endswith(r" \\"))
    assert first[0] == r"{[}a]\_50\%\&\textbackslash{}input\{x\}"
    miou, ious = groups[1]["miou"], groups[1]["iou"]
    assert header[2:] == [rf"\rotatebox{{90}}{{{name}}}" for name in ious]
    assert second[1] == rf"{100 * miou['mean']:.1f} $\pm$ {100 * miou['std']:.1f}"
    wanted = [100 * iou["mean"] for iou in ious.values()]
    assert list(map(float, second[2:])) == pytest.approx(wanted, abs=0.051)
    assert len(re.search(r"tabular}{(\w+)}", lines[1])[1]) == len(header) == len(first)
