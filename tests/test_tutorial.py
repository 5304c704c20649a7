"""The manual's two ways from a bag to a model, with their commands as written."""

import json
import shlex

import numpy as np
import pytest
import yaml

from rangeseg import Segmenter
from rangeseg.dataset.bags import Bag
from rangeseg.dataset.image.cloud import rotation
from rangeseg.dataset.simulate.drive import drive_scans
from tests.bags import cloud, write_mcap, xyzi
from tests.editors import cloudcompare, needs
from tests.helpers import history, stored
from tests.page import serving
from tests.test_manual import blocks, text_of

FRAMES = 24


def simulated_frames(_request):
    for scan, _ in drive_scans(0, FRAMES, step=5, columns=160):
        points = np.c_[scan.xyz, scan.intensity]
        points[::9, :3] = 0
        yield xyzi(points)


def ouster_frames(request):
    """The two real clouds, with their fields and empty slots, turned and scaled into no drive."""
    bag = Bag(request.getfixturevalue("shared") / "data/bags/ouster.mcap")
    real = [frame.points()[:, ::8] for frame, _ in bag.frames()]
    for index in range(FRAMES):
        points = real[index % 2].copy()
        xyz = np.stack([points[axis] for axis in "xyz"], -1) @ rotation(0, 0, 15 * index)
        for axis, values in zip("xyz", np.moveaxis(xyz, -1, 0), strict=True):
            points[axis] = values * 1.06 ** (7 * index % FRAMES)
        yield points


def shorten_training(arch):
    keys = yaml.safe_load(arch.read_text())
    keys["train"] |= {"max_epochs": 1, "epoch_steps": 40}
    arch.write_text(yaml.safe_dump(keys))


def test_the_way_by_clicks(cli, tmp_path):
    frames = list(simulated_frames(None))
    write_mcap(tmp_path / "drive.mcap", [cloud(points, 5 * i) for i, points in enumerate(frames)])
    scripts = blocks(text_of("labelling.md").partition("\n## Predictions")[0])
    lines = [shlex.split(line) for _, script in scripts for line in script.splitlines()]
    readme = [
        shlex.split(line, True) for line in blocks(text_of("../README.md"))[2][1].splitlines()
    ]
    assert lines == readme and {line[0] for line in lines} == {"rangeseg"}
    view, label, init, train, export = (line[1:] for line in lines)

    with serving(*view) as server:
        assert len(server.dots()) > 50_000
        server.ask("finish", do="finish")
        server.ended()
    with serving(*label) as server:
        # This user wants all that is high above the ground in a class of its own.
        high = json.loads(server.ask("act", do="class", name="high"))["classes"][-1]["id"]
        heights, rng = server.dots()[:, 4], np.random.default_rng(0)
        for dot in rng.choice(np.flatnonzero(heights > 1.6), 20).tolist():
            server.ask("act", do="click", dot=dot, id=high)
        for number in range(60):
            z = json.loads(server.ask("question"))["xyz"][2]
            raw_id = 40 if z < -1.5 else high
            server.ask("act", do="answer", question=number, id=raw_id)
        server.ask("finish", do="finish")
        assert "by 60 random points" in server.ended()
    assert "valid: checked/scans" in cli(*init)
    shorten_training(tmp_path / "mine/arch.yaml")
    cli(*train)
    cli(*export)

    assert 8 < len(stored(tmp_path / "logs/first")["trained_on"]) < 0.8 * FRAMES
    assert history(tmp_path / "logs/first")[-1]["valid_acc"] > 0.5
    points = np.column_stack([frames[-1][name] for name in ("x", "y", "z", "intensity")])
    labels = Segmenter.load("model.onnx")(points)
    assert np.mean(labels[points[:, 2] > 0.1] == high) > 0.7
    assert np.mean(labels[points[:, 2] < -1.6] == 40) > 0.7


def label_in_cloudcompare(source, target, ground, others, top=-0.1):
    """Cut out all below `top`, set its label, and merge it back, as users do. None keeps labels."""
    header = source.read_bytes().partition(b"end_header")[0].decode().split()
    field = str([word for word in header if word.startswith("scalar_")].index("scalar_label"))
    parts = [target.parents[2] / f"{name}.ply" for name in ("ground", "others")]
    for part, crop, value in zip(parts, ([], ["-OUTSIDE"]), (ground, others), strict=True):
        steps = [] if value is None else ["-SF_OP", field, "mult", 0, "-SF_OP", field, "add", value]
        cloudcompare(source, part, "-CROP", f"-999:-999:-99:999:999:{top}", *crop, *steps)
    target.parent.mkdir(exist_ok=True)
    cloudcompare(parts[1], target, "-O", parts[0], "-MERGE_CLOUDS")
    for part in parts:
        part.unlink()


@needs("CloudCompare")
@pytest.mark.parametrize("frames", [simulated_frames, ouster_frames])
def test_the_way_through_an_editor(cli, tmp_path, request, frames):
    messages = [cloud(points, 100 * index) for index, points in enumerate(frames(request))]
    write_mcap(tmp_path / "drive.mcap", messages)

    tutorial = text_of("editors.md").partition("\n## Which frames")[0]
    scripts = [content for _, content in blocks(tutorial)]
    assert "".join(scripts).count("\n") <= 10
    steps = iter(scripts)

    def run_next_step():
        for program, *arguments in map(shlex.split, next(steps).splitlines()):
            assert program == "rangeseg"
            cli(*arguments)

    def label(source, target, *ids):
        paths = list(tmp_path.glob(f"{source}/*.ply"))
        for path in paths:
            label_in_cloudcompare(path, tmp_path / target / path.name, *ids)
        return {path.stem for path in paths}

    run_next_step()
    first = label("scans/round1", "scans/round1/labels", 1, 2)
    run_next_step()
    shorten_training(tmp_path / "mine/arch.yaml")
    run_next_step()
    run_next_step()
    # A little higher, or a good model would leave nothing to correct.
    second = label("proposals", "scans/round2/labels", 1, None, 0.05)
    untouched = next(tmp_path.glob("proposals/*.ply"))
    cloudcompare(untouched, tmp_path / "scans/round2/labels" / untouched.name)
    run_next_step()

    assert next(steps, None) is None and len(first) == 10 and len(second) >= 6
    before, after = (stored(tmp_path / f"logs/round{number}") for number in (1, 2))
    checked = [key for key in after["trained_on"] if "labelled.mcap" not in key]
    assert len(after["trained_on"]) > len(checked) == len(before["trained_on"]) + len(second) - 1
    assert len(before["trained_on"]) >= 5 and not first & second
    assert after["validated_on"] == before["validated_on"]
    assert untouched.stem not in str(checked)
    scores = history(tmp_path / "logs/round2")[-1]
    assert scores["valid_class_iou"].keys() == {"ground", "obstacle"} and scores["valid_acc"] > 0.8
    assert all((tmp_path / name).stat().st_size for name in ("proposals.html", "report.html"))

    labelled = [frame.points().ravel() for frame, _ in Bag(tmp_path / "labelled.mcap").frames()]
    points = np.concatenate(labelled)
    points = points[points["confidence"] > 0]
    assert len(labelled) == FRAMES and len(points) > 1000 * FRAMES
    assert np.mean((points["label"] == 1) == (points["z"] < -0.1)) > 0.9
    assert "labelled: " in (tmp_path / "drive.html").read_text()
    assert "on 2 scans" in cli("evaluate", "model.onnx")
