import numpy as np
import pytest
import torch

from rangeseg import UserError
from rangeseg.dataset.formats import read_fields
from rangeseg.dataset.image.projection import project
from rangeseg.dataset.layouts import loose_scans
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.simulate.streets import street_scan
from tests.helpers import kitti, read_points, save_cloud

pytest.importorskip("laspy")
NAMES = [
    "a.bin",
    "a.npy",
    "a.pcd",
    "ascii.pcd",
    "packed.pcd",
    "a.ply",
    "ascii.ply",
    "a.las",
    "a.LAZ",
]


@pytest.fixture(scope="module")
def points():
    scan = street_scan(0, columns=64)
    return np.column_stack(
        [scan.xyz.astype(float).round(3), (scan.intensity * 255).round(), scan.labels]
    )


def read(path, *settings, labelled=False):
    return Reader(kitti(*settings)).cloud(loose_scans([path])[0], labelled=labelled)


@pytest.mark.parametrize("name", NAMES)
def test_every_format_gives_the_same_image_and_refuses_a_cut_file(points, tmp_path, name):
    path, sensor = save_cloud(tmp_path / name, points), kitti().sensor
    wanted = project(read(save_cloud(tmp_path / "plain.bin", points)), sensor).features
    assert wanted.any() and torch.equal(project(read(path), sensor).features, wanted)
    if path.suffix not in (".bin", ".npy"):
        assert read(path, "label_field=label", labelled=True).classes.unique().tolist()[-1] == 18
    whole = path.read_bytes()
    for size in (
        len(whole) // 2 | 1,
        31,
        whole.rfind(b"\n", 0, -1) + 1 if "ascii" in name else len(whole) - 301,
    ):
        path.write_bytes(whole[:size])
        with pytest.raises(UserError, match=f"{name}.*truncated"):
            read(path)


@pytest.mark.parametrize("name", NAMES)
def test_empty_and_one_point_clouds(points, tmp_path, name):
    for count in (0, 1):
        assert len(read(save_cloud(tmp_path / name, points[:count])).valid) == count


def test_five_floats_are_not_read_as_four(points, tmp_path):
    points[: len(points) // 4 * 4].astype("<f4").tofile(tmp_path / "five.bin")
    with pytest.raises(UserError, match=r"five\.bin holds 5 floats a point, not 4.*columns"):
        read(tmp_path / "five.bin")
    assert read(tmp_path / "five.bin", "dataset.sensor.columns=[x,y,z,intensity,ring]").valid.all()


def test_real_files_of_four_and_five_floats(shared, tmp_path):
    (tmp_path / "five.bin").write_bytes(
        (shared / "data/single/nuscenes-lidar-top.pcd.bin").read_bytes()
    )
    with pytest.raises(UserError, match="5 floats"):
        read(tmp_path / "five.bin")
    as_bin, as_ply = (read(shared / f"data/single/rellis-000104.{kind}") for kind in ("bin", "ply"))
    at_origin = ~read_points(shared / "data/single/rellis-000104.bin")[:, :3].any(1)
    assert torch.equal(as_bin.points[:3], as_ply.points[:3])
    assert at_origin.any() and np.array_equal(~as_bin.valid, at_origin)
    assert read_fields(shared / "data/single/rellis-000104.ply", kitti().sensor)["ring"].max() == 63


def test_map_coordinates_are_refused_unless_the_mount_undoes_them(points, tmp_path):
    path = save_cloud(tmp_path / "map.las", points + np.array([500_000, 5_400_000, 300, 0, 0]))
    with pytest.raises(UserError, match=r"map\.las.*map coordinates"):
        read(path)
    cloud = read(path, "dataset.sensor.mount.translation=[-500000,-5400000,-300]")
    np.testing.assert_allclose(cloud.points[:3].T, points[:, :3], atol=1e-4)


def test_a_missing_intensity_names_the_key_and_pickles_stay_closed(points, tmp_path):
    np.save(tmp_path / "xyz.npy", points[:, :3])
    with pytest.raises(UserError, match="intensity_field"):
        read(tmp_path / "xyz.npy")
    sensor = kitti("dataset.sensor.intensity_field=none").sensor
    assert (
        not project(read(tmp_path / "xyz.npy", "dataset.sensor.intensity_field=none"), sensor)
        .features[4]
        .any()
    )
    np.save(tmp_path / "objects.npy", np.array([{}]))
    with pytest.raises(UserError, match=r"objects\.npy"):
        read(tmp_path / "objects.npy")
