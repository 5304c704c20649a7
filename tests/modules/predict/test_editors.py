"""Predictions go out to an editor, and come back as labels."""

import re
import subprocess

import numpy as np
import pytest

from rangeseg import Segmenter
from rangeseg.cli import main
from rangeseg.config.data import NO_LABEL
from rangeseg.config.load import load_config
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.simulate.streets import street_scan
from tests.bags import cloud, name_of, write_mcap
from tests.editors import cloudcompare, needs, read_pcd, save_as_hitachi, xyz_of
from tests.helpers import BOTH, TINY, history, read_points, save_cloud

pytestmark = pytest.mark.filterwarnings("ignore:.*unlike the training data")


def street(seed):
    """(N, 5) with the labels last."""
    scan = street_scan(seed, columns=128)
    return np.column_stack([scan.xyz, scan.intensity, scan.labels]).astype("f4")


def training_scans(folder):
    config = load_config(folder / "own/arch.yaml", folder / "own/data.yaml")
    refs = find_scans(config.data, "train")
    return {ref.id: Reader(config).scan(ref, labelled=True) for ref in refs}


@pytest.fixture(params=["label files", "a label field"])
def project(request, cli, tmp_path):
    """Prediction scans with their config, and a scan that has no labels yet."""
    for seed, name in enumerate(("train/a", "train/b", "val/c")):
        if request.param == "a label field":
            save_cloud(tmp_path / f"scans/{name}.pcd", street(seed))
        else:
            save_cloud(tmp_path / f"scans/{name}.bin", street(seed))
            street(seed)[:, 4].astype("<u4").tofile(tmp_path / f"scans/{name}.label")
    cli("init", "scans", "-o", "own", "-c", "res", "--ignore", 0, "--set", *TINY)
    save_cloud(tmp_path / "new/d.bin", street(3))
    return tmp_path


def through_cloudcompare(source, target):
    # Its command line can change labels only by arithmetic. The fields are intensity and label.
    cloudcompare(source, target, "-SF_OP", "1", "mult", "0", "-SF_OP", "1", "add", "40")
    return lambda predicted: np.full_like(predicted, 40)


def through_pcl(source, target):
    subprocess.run(["pcl_convert_pcd_ascii_binary", source, target, "2"], check=True)
    assert main(["accept", str(target)]) == 0  # this program corrects nothing
    return lambda predicted: predicted


def through_laspy(source, target):
    import laspy

    points = laspy.read(source)
    points.label[:100] = 80
    points.write(target)
    return lambda predicted: np.r_[np.full(100, 80), predicted[100:]]


@pytest.mark.parametrize(
    ("suffix", "editor"),
    [
        pytest.param("ply", through_cloudcompare, marks=needs("CloudCompare")),
        pytest.param("pcd", through_pcl, marks=needs("pcl_convert_pcd_ascii_binary")),
        ("las", through_laspy),
    ],
)
def test_a_file_from_a_real_program_trains_with_the_same_config(
    project, trained, cli, suffix, editor
):
    cli("predict", trained, "new", "-o", "out", "--format", suffix)
    corrected = editor(project / f"out/d.{suffix}", project / f"scans/train/d.{suffix}")

    points, scan = street(3)[:, :4], training_scans(project)["train/d"]
    np.testing.assert_array_equal(scan.labels, corrected(Segmenter.load(trained)(points)))
    np.testing.assert_allclose(scan.xyz, points[:, :3], atol=1e-4)
    np.testing.assert_array_equal(scan.intensity, points[:, 3])
    assert "3 to train, 1 to validate" in cli("train", *BOTH, "-n", "again")
    assert np.isfinite(history(project / "logs/again")[0]["train_loss"])


def test_every_field_and_the_order_are_kept(trained, cli, tmp_path):
    import laspy

    kind = [(axis, "f4") for axis in "xyz"] + [("intensity", "f4"), ("t", "f8"), ("label", "u1")]
    points = np.zeros((20, 100), kind)
    for name, column in zip(("x", "y", "z", "intensity"), street(0)[:2000].T, strict=False):
        points[name] = column.reshape(20, 100)
    points["t"], points["label"] = 1.7e9 + np.arange(2000).reshape(20, 100) / 1e5, 7
    points["x"][3, 4] = np.nan
    bag = write_mcap(tmp_path / "a.mcap", [cloud(points, 0)])
    labels, confidence = Segmenter.load(trained)(points, confidence=True)

    cli("predict", trained, bag, "-o", "pcd", "--format", "PCD")
    cli("predict", trained, bag, "-o", "las", "--format", "las")
    found, height = read_pcd(tmp_path / f"pcd/{name_of(0)}.pcd")
    assert height == 20 and found.dtype.names[5:] == (
        "input_label",
        "label",
        "confidence",
        "proposed",
        "obstacle",
    )
    np.testing.assert_array_equal(xyz_of(found), xyz_of(points.ravel()))
    for fields in (found, laspy.read(tmp_path / f"las/{name_of(0)}.las")):
        np.testing.assert_array_equal(fields["t"], points["t"].ravel())
        np.testing.assert_array_equal(fields["input_label"], 7)
        np.testing.assert_array_equal(fields["label"], labels)
        np.testing.assert_array_equal(fields["confidence"], confidence)


def test_corrections_and_scans_are_never_replaced(trained, cli, tmp_path):
    save_cloud(tmp_path / "new/d.pcd", street(3))
    line = ["predict", trained, "new", "--format", "pcd", "-o"]
    assert "one of the scans" in cli(*line, "new", "--overwrite", code=2)
    cli(*line, "out")
    (tmp_path / "out/d.pcd").write_bytes(b"an hour's work")
    cli(*line, "out")
    cli(*line, "out", "--confidence")
    cli(*line, "out", "--set", "post.method=none", code=2)
    cli("predict", trained, "new", "-o", "out", "--overwrite")
    assert (tmp_path / "out/d.pcd").read_bytes() == b"an hour's work"


def test_a_file_without_the_fields_labels_the_original_scan(project, cli):
    points = street(3)
    points[5, :3] = np.nan
    original = save_cloud(project / "scans/train/d.npy", points)
    # The editor has dropped the slot without a return, and has its own order.
    kept = np.random.default_rng(0).permutation(np.delete(points, 5, 0))
    edited = save_as_hitachi(project / "scans/train/labels/d.pcd", kept[:, :3], kept[:, 4])

    scan = training_scans(project)["train/d"]
    np.testing.assert_array_equal(np.delete(scan.labels, 5), np.delete(points[:, 4], 5))
    np.testing.assert_array_equal(scan.intensity, points[:, 3])
    assert "3 to train" in cli("train", *BOTH, "-n", "run")

    noise = np.random.default_rng(0).normal(0, 0.02, (len(kept), 3))
    save_as_hitachi(edited, kept[:, :3] + noise, kept[:, 4])
    assert "of another scan" in cli("train", *BOTH, code=2)
    save_as_hitachi(edited, kept[9:, :3], kept[9:, 4])
    assert (training_scans(project)["train/d"].labels == NO_LABEL).sum() == 9 + 1
    save_as_hitachi(edited, kept[[0, *range(len(kept))], :3], kept[[0, *range(len(kept))], 4])
    assert "Save each once" in cli("train", *BOTH, code=2)

    original.unlink()
    save_as_hitachi(project / "scans/train/d.pcd", kept[:, :3], kept[:, 4])
    assert "put the original scan here" in cli("train", *BOTH, code=2)


def test_an_editors_file_among_a_sequences_labels(trained, own_streets, cli):
    folder = own_streets.parent / "sequences/01"
    before = cli("evaluate", trained, "-d", own_streets)
    labels = folder / "labels/000002.label"
    xyz = read_points(folder / "velodyne/000002.bin")[:, :3]
    save_as_hitachi(labels.with_suffix(".pcd"), xyz, np.fromfile(labels, "<u4"))
    labels.unlink()
    assert cli("evaluate", trained, "-d", own_streets) == before


def test_the_page_shows_the_least_confident_scan_first(trained, cli, tmp_path):
    names = ["a", "<b>", "c"]
    for seed, name in enumerate(names):
        save_cloud(tmp_path / f"new/{name}.bin", street(seed))
    cli("predict", trained, "new/a.bin", "-o", "out")  # the page has those done earlier too
    cli("predict", trained, "new", "-o", "out", "--html", "page.html")
    page, segmenter = (tmp_path / "page.html").read_text(), Segmenter.load(trained)
    means = [segmenter(street(seed)[:, :4], confidence=True)[1].mean() for seed in range(3)]
    places = [
        page.index(f"<h3>{name}: mean confidence {mean:.3f}")
        for name, mean in zip(["a", "&lt;b&gt;", "c"], means, strict=True)
    ]
    assert list(np.argsort(places)) == list(np.argsort(means))
    assert page.count("data:image/") == 18 and "</span>building<" in page


def test_a_pcd_keeps_its_viewpoint(trained, cli, tmp_path):
    pose = b"VIEWPOINT 12.5 -3 0.4 0.92388 0 0 0.382683"
    content = save_cloud(tmp_path / "a.pcd", street(0)).read_bytes()
    (tmp_path / "a.pcd").write_bytes(re.sub(rb"VIEWPOINT.*", pose, content, count=1))
    cli("predict", trained, "a.pcd", "-o", "out", "--format", "pcd")
    assert pose in (tmp_path / "out/a.pcd").read_bytes()
