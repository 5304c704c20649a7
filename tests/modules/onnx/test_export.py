import json

import numpy as np
import pytest
import torch

from rangeseg import Segmenter
from rangeseg.common.device import choose_compute
from rangeseg.dataset.image.cloud import rotation
from rangeseg.dataset.image.projection import project
from rangeseg.modules.checkpoint.saved_model import open_checkpoint
from rangeseg.modules.inference.torch_labeller import TorchLabeller
from rangeseg.modules.networks import build_network, set_wrapping
from rangeseg.modules.onnx import forms as traced_modules
from rangeseg.modules.onnx.export import AGREEMENT, Expected, best_agreement
from rangeseg.modules.onnx.exported_model import graph_input
from rangeseg.modules.onnx.graph import Graph
from rangeseg.modules.onnx.runtimes import RUNTIMES, OpenVino
from rangeseg.modules.user_code import UserCode
from tests.helpers import CHECKOUT, SHARED, TINY, TINY_IMAGE, cloud_of, read_points
from tests.modules.onnx.tensorrt import assert_tensorrt_lists

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore:.*unlike the training data")
WHOLE = ["dataset.sensor.img_prop={width: 256, height: 64}"]


def scans(streets):
    """A simulated scan, and the real ones where they exist, with awkward points added."""
    paths = [
        streets.parent / "sequences/01/velodyne/000000.bin",
        *SHARED.glob("data/kitti/*/*/*/*.bin"),
    ]
    awkward = np.float32([(*xyz, 0.3) for xyz in traced_modules.AWKWARD])
    return [
        np.vstack([read_points(path), awkward])
        for path in [*paths, *SHARED.glob("data/single/rellis*.bin")]
    ]


@pytest.mark.parametrize(
    "post",
    ["post.method=knn", "post={method: blend, interleave: 2, mirror: true}"],
)
def test_the_point_form_agrees_with_pytorch(trained_res, streets, cli, tmp_path, post):
    assert "warning" not in cli("export", trained_res, "-o", "m.onnx", "--set", post, *WHOLE)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert_tensorrt_lists(onnx.load(tmp_path / "m.onnx"))
    in_openvino = OpenVino((tmp_path / "m.onnx").read_bytes())
    segmenter, config = (
        Segmenter.load(trained_res, overrides=[post, *WHOLE]),
        open_checkpoint(trained_res).configured([post, *WHOLE]),
    )
    sensor = config.sensor.at_width(256 * config.arch.post.interleave)
    for points in scans(streets):
        labels, pixels, _, found = session.run(None, {"points": points})
        assert (found == segmenter.obstacles(points)).mean() >= 0.999
        wanted = project(cloud_of(points, sensor), sensor).pixel.numpy()
        assert (labels == segmenter(points)).mean() >= 0.999 and (pixels == wanted).mean() >= 0.999
        np.testing.assert_array_equal(pixels[-8:], wanted[-8:])
        assert not labels[-3:].any() and (in_openvino(points)[0] == labels).mean() >= 0.999
    for count in (0, 1):
        assert len(session.run(None, {"points": points[:count]})[0]) == count
        assert len(in_openvino(points[:count])[0]) == count


def test_the_image_form(trained_res, streets, cli, tmp_path):
    assert "warning" not in cli("export", trained_res, "-o", "m.onnx", "--image", "--set", *WHOLE)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "m.data.json",
        "m.onnx",
        "m.sample.npz",
    ]
    model, session = (
        onnx.load(tmp_path / "m.onnx"),
        onnxruntime.InferenceSession(tmp_path / "m.onnx"),
    )
    assert_tensorrt_lists(model)
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert metadata["class_names"][5] == "car" and metadata["sensor"]["fov_down"] == -25
    assert "BatchNormalization" not in {node.op_type for node in model.graph.node}
    assert not any("aux" in tensor.name for tensor in model.graph.initializer)
    sample = np.load(tmp_path / "m.sample.npz")
    np.testing.assert_allclose(
        session.run(None, {"image": sample["image"]})[0], sample["logits"], atol=1e-3
    )
    segmenter, sensor = (
        Segmenter.load(trained_res, overrides=["post.method=none", *WHOLE]),
        open_checkpoint(trained_res).configured(WHOLE).sensor,
    )
    for points in scans(streets):
        image = project(cloud_of(points, sensor), sensor)
        logits = session.run(None, {"image": image.features[None].numpy()})[0]
        classes = image.read(torch.from_numpy(logits[0, 1:].argmax(0) + 1), 0)
        assert (np.take(metadata["class_ids"], classes) == segmenter(points)).mean() >= 0.999


def test_rings_a_mount_and_nearest_go_into_the_graph(trained_res, cli, tmp_path):
    settings = [
        "dataset.sensor.rows=ring",
        f"dataset.sensor.rings={list(range(16))[::-1]}",
        "dataset.sensor.mount.rotation=[0,5,0]",
        "post.method=nearest",
    ]
    cli("export", trained_res, "-o", "m.onnx", "--set", *settings)
    points = np.load(tmp_path / "m.sample.npz")["points"]
    points[::10, 4] = np.resize([-1, np.nan, 16, np.inf], len(points[::10]))  # unknown rings
    wanted = Segmenter.load(trained_res, overrides=settings)(points)
    for runtime in RUNTIMES:
        assert (Segmenter.load("m.onnx", runtime=runtime)(points) == wanted).mean() >= 0.999


def point_form(run, *settings):
    saved = open_checkpoint(run)
    config = saved.configured([*WHOLE, "train.precision=fp32", *settings])
    labeller = TorchLabeller(saved, config, choose_compute("fp32", "cpu"), None, print)
    points = graph_input(traced_modules.simulated_scan(config.sensor), None, config.sensor)
    return traced_modules.PointForm(labeller), points[: -len(traced_modules.AWKWARD)]


@pytest.mark.parametrize(("columns", "passes"), [(2e-5, True), (0.02, False)])
def test_a_runtime_may_round_a_point_on_a_border_otherwise_but_move_none(trained, columns, passes):
    form, points = point_form(trained)
    some = points[::50]
    border = np.round(np.arctan2(some[:, 1], some[:, 0]) / np.pi * 128) * np.pi / 128
    some[:, :2] = np.hypot(*some[:, :2].T)[:, None] * np.c_[np.cos(border), np.sin(border)]

    def runtime(given):
        turned = given.copy()
        turned[:, :3] = given[:, :3] @ rotation(0, 0, columns * 360 / 256)
        return form.outputs_of(turned)

    expected = Expected.of(form, points)
    assert form.agreement(runtime(points), expected.outputs) < AGREEMENT
    assert (best_agreement(form, runtime, expected) >= AGREEMENT) == passes


def test_no_retry_passes_a_graph_that_takes_placeholders_for_returns(trained):
    form, points = point_form(trained, "dataset.sensor.fillers=[[1, 0, 0]]")
    wrong, _ = point_form(trained)
    points[::20, :3] = 1, 0, 0
    assert best_agreement(form, wrong.outputs_of, Expected.of(form, points)) < 0.96


@pytest.mark.parametrize(("settings", "holds"), [([], True), (["post.same_range=0"], False)])
def test_the_last_bit_of_ranges_that_are_measured_in_steps_changes_nothing(
    trained, settings, holds
):
    form, points = point_form(trained, "network.column_stride=4", *settings)
    ranges = np.linalg.norm(points[:, :3].astype(float), axis=1, keepdims=True)
    pixels = form.outputs_of(points)[1]
    alone = np.unique(pixels, return_index=True)[1]
    points[:, :3] *= np.ceil(ranges * 20) / 20 / ranges
    one, other = points[alone], points[alone]
    other[:, :3] *= 1 + np.random.default_rng(0).choice([-2e-7, 2e-7], (len(alone), 1))
    assert (form.agreement(form.outputs_of(one), form.outputs_of(other)) >= AGREEMENT) == holds


def test_a_file_that_disagrees_is_not_kept(trained_res, cli, tmp_path, monkeypatch):
    plain = onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *a: [-plain(*a)[0]])
    assert "not written" in cli("export", trained_res, "-o", "m.onnx", "--image", code=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["hardnet", "fid", "custom"])
def test_the_other_networks(streets, cli, tmp_path, name):
    (tmp_path / "exported_net.py").write_text(
        "from torch import nn\n"
        "def Net(i, c): return nn.Sequential(nn.Conv2d(i, c, 3, 1, 1), nn.BatchNorm2d(c))"
    )
    own = ["--network", "exported_net.py:Net"] if name == "custom" else []
    settings = {"fid": TINY, "hardnet": [*TINY_IMAGE, "network.channels=4"]}.get(name, TINY_IMAGE)
    cli(
        "train",
        "-c",
        "res",
        "-d",
        streets,
        "-n",
        "x",
        *own,
        "--set",
        *settings,
        f"network.name={name}",
    )
    cli("export", "logs/x", "-o", "m.onnx", "--image", *own)

    assert_tensorrt_lists(onnx.load(tmp_path / "m.onnx"))
    model = open_checkpoint("logs/x")
    network = build_network(
        model.config, UserCode.load("--network", own[1]) if own else None
    ).eval()
    network.load_state_dict(model.weights)
    set_wrapping(network, True)
    image = torch.randn(1, 5, 16, 64)
    logits = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"image": image.numpy()})
    expected = network(image) if own else network(image)[0]
    np.testing.assert_allclose(logits[0], expected.detach(), atol=1e-4, rtol=1e-3)


UNUSUAL = """
import torch
from torch import nn
class Branching(nn.Conv2d):
    def __init__(self, inputs, classes): super().__init__(inputs, classes, 1)
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)
class WritingIntoAView(Branching):
    def forward(self, x):
        x = x + 0
        x[:, :1, :1, :1].mul_(1.01)  # too little for the check of the labels to notice
        return nn.Conv2d.forward(self, x)
class WithDeterminant(Branching):
    def forward(self, x):
        return nn.Conv2d.forward(self, x + torch.linalg.det(x[:, :1, :2, :2])[..., None, None])
"""


def trained_with(name, streets, cli, tmp_path):
    """The arguments that name a run of an `UNUSUAL` network."""
    (tmp_path / "unusual_nets.py").write_text(UNUSUAL)
    own = ["--network", f"unusual_nets.py:{name}"]
    cli("train", "-c", "res", "-d", streets, "-n", "x", *own, "--set", *TINY_IMAGE)
    return ["logs/x", *own]


def test_a_network_that_torch_cannot_export(streets, cli, tmp_path):
    run = trained_with("Branching", streets, cli, tmp_path)
    for form in (["--image"], []):
        (line,) = cli("export", *run, "-o", "m.onnx", *form, code=1).splitlines()
        assert "cannot export this network" in line and "unusual_nets.py, line 7" in line


def test_a_write_into_a_view_is_not_lost(streets, cli, tmp_path):
    run = trained_with("WritingIntoAView", streets, cli, tmp_path)
    cli("export", *run, "-o", "m.onnx", "--image")
    session, weights = onnxruntime.InferenceSession("m.onnx"), open_checkpoint("logs/x").weights
    logits = session.run(None, {"image": np.full((1, 5, 16, 64), 100, np.float32)})[0]
    kernel = next(weight for weight in weights.values() if weight.dim() == 4)
    np.testing.assert_allclose(
        logits[0, :, 0, 0] - logits[0, :, 1, 1], kernel[:, 0, 0, 0], atol=1e-3
    )


def test_an_operator_that_openvino_lacks(streets, cli, tmp_path):
    run = trained_with("WithDeterminant", streets, cli, tmp_path)
    assert "--runtime onnxruntime" in cli(
        "export", *run, "-o", "m.onnx", "--set", "post.method=none"
    )
    for command in ("evaluate", "bench"):
        assert "Try --runtime onnxruntime" in cli(command, "m.onnx", code=2)
    cli("evaluate", "m.onnx", "--runtime", "onnxruntime")


def test_unfolded_rows_on_a_given_sample(trained_res, streets, cli, tmp_path):
    scan = streets.parent / "sequences/01/velodyne/000000.bin"
    settings = [*WHOLE, "dataset.sensor.rows=unfold", "post.method=none"]
    text = cli("export", trained_res, "-o", "m.onnx", "--sample", scan, "--set", *settings)
    points = np.load(tmp_path / "m.sample.npz")["points"]
    assert "intensity, image row" in text and np.array_equal(points[:, :4], read_points(scan))
    labels = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"points": points})[0]
    assert (
        labels == Segmenter.load(trained_res, overrides=settings)(points[:, :4])
    ).mean() >= 0.999


def test_beams_a_unit_and_a_filler_go_into_the_graph(trained_res, streets, cli, tmp_path):
    beams = (2 - 26 * np.linspace(0, 1, 16) ** 2).round(2).tolist()
    keys = {"rows": "beams", "beams": beams, "xyz_scale": 0.01, "fillers": [[900, 0, 0]]}
    settings = [f"dataset.sensor={json.dumps(keys)}", "post.method=none"]
    cli("export", trained_res, "-o", "m.onnx", "--set", *settings)
    points = np.vstack([scans(streets)[0] * [100, 100, 100, 1], [900, 0, 0, 0]]).astype("f4")
    labels, pixels, *_ = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(
        None, {"points": points}
    )
    assert (labels == Segmenter.load(trained_res, overrides=settings)(points)).mean() >= 0.999
    x, y, z = points[:-9, :3].T
    nearest = abs(np.degrees(np.arctan2(z, np.hypot(x, y)))[:, None] - beams).argmin(1)
    assert (pixels[:-9] // 64 == nearest).mean() >= 0.999 and pixels[-1] == 16 * 64


def test_both_forms_of_small(small, exported, cli, tmp_path, monkeypatch):
    monkeypatch.delattr(torch.export.ExportedProgram, "run_decompositions")  # the slow way's step
    cli("export", small, "-o", "mirrored.onnx", "--set", "post.mirror=true")
    assert "TensorRT 10" in cli("export", small, "-o", "m.onnx", "--image")
    assert_tensorrt_lists(onnx.load(exported))
    for path in (exported, tmp_path / "m.onnx"):
        for node in onnx.load(path).graph.node:
            if node.op_type == "ScatterElements" and "reduction" not in str(node.attribute):
                # Only the back-projection writes without one, at the distinct places of a NonZero.
                assert path == exported and node.output[0] not in before_network(path)


def before_network(path):
    graph = Graph(onnx.load(path))
    return graph.upstream(node.output[0] for node in graph.convolutions)


def test_a_static_export_has_no_shape_that_follows_the_data(small, exported, streets, cli):
    assert "32-bit floats" in cli("export", small, "-o", "static.onnx", "--static")
    model = onnx.load("static.onnx")
    assert_tensorrt_lists(model)
    assert not {"NonZero", "Compress", "Unique"} & {node.op_type for node in model.graph.node}
    graph = Graph(model)
    assert all(None not in graph.shape(node.output[0]) for node in graph.convolutions)
    static, usual = map(onnxruntime.InferenceSession, ("static.onnx", exported))
    points = np.load("static.sample.npz")["points"]
    for count in (len(points), 5000, 0):
        pairs = zip(
            *(s.run(None, {"points": points[:count]}) for s in (static, usual)), strict=True
        )
        for given, wanted in pairs:
            np.testing.assert_allclose(given, wanted, atol=1e-4)


def test_a_file_that_only_openvino_gets_wrong_is_kept_with_a_warning(trained_res, cli, monkeypatch):
    plain = OpenVino.__call__
    monkeypatch.setattr(OpenVino, "__call__", lambda *arguments: [-plain(*arguments)[0]])
    assert "--runtime onnxruntime" in cli("export", trained_res, "-o", "wrong.onnx", "--image")


def test_the_default_file_names_no_place_and_suits_old_runtimes(small, exported, streets, cli):
    content, model = exported.read_bytes(), onnx.load(exported)
    for private in (streets.parent.name, small.name, "00/00000", "sequences", str(CHECKOUT)):
        assert private.encode() not in content
    assert model.ir_version == 8 and model.graph.output[2].name == "confidence"
    assert "SEEN DATA" in cli("evaluate", exported, "-d", streets, "--split", "train")


def test_a_failed_export_leaves_neither_file(trained_res, cli, tmp_path, monkeypatch):
    def full_disk(*_arguments, **_arrays):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez_compressed", full_disk)
    assert "No space" in cli("export", trained_res, "-o", "m.onnx", "--image", code=1)
    assert not list(tmp_path.iterdir())
