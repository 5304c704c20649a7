"""An exported point form in the place of its checkpoint."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from rangeseg import Segmenter, UserError, evaluate
from rangeseg.modules.onnx.runtimes import RUNTIMES, Onnxruntime, StagedGraph, cut
from tests.helpers import CHECKOUT, read_points

pytestmark = pytest.mark.filterwarnings("ignore:.*unlike the training data")
EACH_RUNTIME = pytest.mark.parametrize("runtime", RUNTIMES)


@EACH_RUNTIME
def test_it_labels_and_scores_like_the_checkpoint(small, exported, scan, cli, tmp_path, runtime):
    points = np.vstack([read_points(scan), [np.nan, 0, 1, 0], [0, 0, 0, 0], [-np.inf, 1, 1, 0]])
    segmenter = Segmenter.load(exported, runtime=runtime)
    labels, confidence = segmenter(points, confidence=True)
    wanted, wanted_confidence = Segmenter.load(small)(points, confidence=True)
    assert (labels == wanted).mean() > 0.999 and len(set(labels)) > 4 and labels.dtype == np.uint32
    assert (abs(confidence - wanted_confidence) < 0.01).mean() > 0.995
    assert not labels[-3:].any() and not confidence[-3:].any()
    assert len(segmenter(points[:0])) == 0 and segmenter.class_names[10] == "car"
    with ThreadPoolExecutor(3) as pool:
        assert all(np.array_equal(own, labels) for own in pool.map(segmenter, [points] * 6))

    text = cli("predict", exported, "-o", "out", "--runtime", runtime, "--html", "page.html")
    assert f"({runtime}, fp32)" in text
    written = np.fromfile(tmp_path / "out/sequences/01/predictions/000000.label", "<u4")
    np.testing.assert_array_equal(written, labels[:-3])
    scores = evaluate(exported, runtime=runtime)
    assert scores["miou"] == evaluate(tmp_path / "out")["miou"]
    assert scores["miou"] == pytest.approx(evaluate(small)["miou"], abs=0.003)


def test_it_knows_its_training_data(exported, scan):
    assert evaluate(exported, split="train")["seen_data"]
    with pytest.warns(UserWarning, match="intensity_scale"):
        Segmenter.load(exported)(read_points(scan) * [1, 1, 1, 255])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set", "dataset.sensor.intensity_scale=2"], "intensity_scale is fixed in"),
        (["--set", "dataset.sensor.intensity_field=none"], "intensity_field is fixed in"),
        (["--set", "post.mirror=true"], "post.mirror is fixed in"),
        (["--set", "learning_ignore.2=true"], "which classes are ignored is fixed in"),
        (["--device", "cuda"], "runs on the CPU"),
        (["--network", "net.py:Net"], "Leave out --network"),
    ],
)
def test_what_the_file_cannot_change_is_refused(exported, cli, flags, message):
    assert message in cli("predict", exported, "-o", "out", *flags, code=2)
    assert message in cli("evaluate", exported, *flags, code=2)


def test_the_wrong_kind_of_file(small, exported, streets, cli, tmp_path):
    assert "needs the checkpoint" in cli("export", exported, "-o", "again.onnx", code=2)
    assert "needs the checkpoint" in cli(
        "train", "-c", "small", "-d", streets, "-p", exported, code=2
    )
    assert "is a checkpoint" in cli("evaluate", small, "--runtime", "openvino", code=2)
    content = exported.read_bytes()
    for length in (0, 5, len(content) // 2):
        (tmp_path / "cut.onnx").write_bytes(content[:length])
        assert cli("evaluate", "cut.onnx", code=2).count("\n") == 1


def test_it_finds_its_scans_only_through_the_file_beside_it(exported, cli, tmp_path):
    (tmp_path / "no suffix").write_bytes(exported.read_bytes())
    line = ["evaluate", "no suffix", "--runtime", "onnxruntime"]
    cli(*line, code=2)
    note = json.loads(exported.with_suffix(".data.json").read_text())
    (tmp_path / "no suffix.data.json").write_text(json.dumps(note | {"model": "another"}))
    cli(*line, code=2)
    (tmp_path / "no suffix.data.json").write_text(json.dumps(note))
    assert "on 7 scans" in cli(*line)


def test_a_file_of_the_first_release(exported, streets, scan, cli, tmp_path):
    """Those have two outputs, and fewer keys."""
    model = onnx.load(exported)
    keys = (
        "form",
        "sensor",
        "post",
        "class_names",
        "class_ids",
        "class_colors_rgb",
        "ignored_classes",
    )
    stored = {entry.key: entry.value for entry in model.metadata_props if entry.key in keys}
    onnx.helper.set_model_props(model, stored)
    del model.graph.output[2]
    onnx.save(model, tmp_path / "old.onnx")
    segmenter, points = Segmenter.load("old.onnx"), read_points(scan)
    np.testing.assert_array_equal(segmenter(points), Segmenter.load(exported)(points))
    assert evaluate("old.onnx", data=streets)["miou"] == evaluate(exported)["miou"]
    with pytest.raises(UserError, match="gives no confidence"):
        segmenter(points, confidence=True)
    assert "no confidence" in cli(
        "predict", "old.onnx", scan, "-o", "out", "--format", "pcd", code=2
    )

    onnx.helper.set_model_props(model, stored | {"form": json.dumps("image")})
    onnx.save(model, tmp_path / "image.onnx")
    assert "without --image" in cli("evaluate", "image.onnx", code=2)


@EACH_RUNTIME
def test_no_telemetry_starts_and_dropped_models_survive_a_signal(exported, tmp_path, runtime):
    """Either runtime's telemetry would first store an identifier in the home folder."""
    script = """if True:
        import gc, signal, sys, numpy, rangeseg
        def forbid(event, _):
            if event in ("socket.connect", "socket.getaddrinfo", "urllib.Request"):
                print(event)
                raise OSError
        sys.addaudithook(forbid)
        models = [rangeseg.Segmenter.load(sys.argv[1], runtime=sys.argv[2]) for _ in range(2)]
        models[0](numpy.zeros((0, 4)))
        assert sys.argv[2] in sys.modules and "openvino_telemetry" not in sys.modules
        while models:
            models.pop(0)
            gc.collect()
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            print("interrupted")
    """
    environment = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    line = [sys.executable, "-c", script, exported, runtime]
    assert subprocess.check_output(line, cwd=CHECKOUT, env=environment) == b"interrupted\n"
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_the_stages_together_are_the_graph(exported):
    sample = np.load(exported.with_suffix(".sample.npz"))
    labels = StagedGraph(exported.read_bytes(), Onnxruntime.of_stage)(sample["points"])[0]
    assert (labels == sample["labels"]).mean() > 0.999
    parts = cut(onnx.load(exported)).values()
    kinds = [{node.op_type for node in part.graph.node} for part in parts]
    assert ["Conv" in own for own in kinds] == [False, True, False]
    assert "ScatterElements" in kinds[0]


def test_bench_times_each_stage(small, exported, scan, cli):
    for flags in ([small], [exported], [exported, scan, "--runtime", "onnxruntime"]):
        header, *rows, _, _ = cli("bench", *flags, "--steps", 3).splitlines()
        times = {name: (float(a), float(b)) for name, a, b in (row.rsplit(None, 2) for row in rows)}
        assert "99th percentile" in header and all(a <= b for a, b in times.values())
        assert list(times)[1:] == ["projection", "network", "back-projection", "points to labels"]
    assert "give -c and -d" in cli("bench", code=2)
    assert "Leave out -c" in cli("bench", small, "-c", "small", code=2)
