"""The survey recovers simulated sensors of any make, and sizes the real ones."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rangeseg.common.streams import spread
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.image.cloud import rotation, to_cloud
from rangeseg.dataset.image.projection import project
from rangeseg.dataset.layouts import loose_scans
from rangeseg.dataset.scan import Scan
from rangeseg.dataset.sensor.beams import beam_tables
from rangeseg.dataset.sensor.ground import fit_ground
from rangeseg.dataset.sensor.rays import first_returns
from rangeseg.dataset.sensor.survey import survey
from tests.sensors import HEIGHT, Spinner, moved, points_of, rosette

BLIND = Sensor(intensity_field="none")


def surveyed(scans):
    keys = survey({str(i): scan for i, scan in enumerate(scans)}, BLIND).keys
    return Sensor(intensity_field="none", **keys)


def as_scan(points, **fields):
    return Scan(points[:, :3], ring=fields.get("ring"), fields=fields)


def occupied(scan, sensor):
    return project(to_cloud(scan, sensor, "scan"), sensor).occupied.sum().item()


def drawn_sensor(seed):
    """A sensor, and the pose of the frame that its files are in."""
    rng = np.random.default_rng(seed)
    count = int(rng.choice([8, 16, 24, 32, 40, 64]))
    gaps = rng.choice(
        [np.ones(count), rng.uniform(1, 3, count), 1 + np.linspace(-2, 2, count) ** 2]
    )
    top, bottom = rng.uniform(2, 15), rng.uniform(-32, -15)
    sensor = Spinner(
        beams=np.interp(gaps.cumsum(), [gaps[0], gaps.sum()], [bottom, top]),
        columns=int(rng.integers(400, 1100)),
        left=rng.uniform(-180, 180),
        span=rng.choice([360, 360, 270, 120]),
        attitude=(*rng.choice([0, 1]) * rng.uniform(-8, 8, 2), 0),
        lost=rng.choice([0, 0.3, 0.7]),
        dual=rng.choice([0, 0.2, 1]),
    )
    angles = rng.choice([0, 1]) * np.array([*rng.uniform(-25, 25, 2), 0])
    return sensor, angles


def check_recovery(seed):
    truth, angles = drawn_sensor(seed)
    records = [truth.scan(seed + i) for i in range(3)]
    sensor = surveyed([as_scan(moved(points_of(scan), angles)) for scan in records])

    seen = np.unique(np.concatenate([scan.ring for scan in records]))
    assert len(seen) - 1 <= sensor.img_prop.height <= len(truth.beams)
    assert sensor.img_prop.width == pytest.approx(truth.columns * sensor.span / 360, rel=0.08)
    assert sensor.span <= min(360, truth.span + 6)
    axis = rotation(*sensor.mount.rotation) @ rotation(*angles) @ [0, 0, 1]
    assert axis[2] > np.cos(np.radians(0.2))
    # On a scan that the survey has not seen, and whose rays are counted without their doubles.
    scan = as_scan(moved(points_of(truth.scan(seed + 3)), angles))
    truth.dual = 0
    assert occupied(scan, sensor) > 0.9 * len(truth.scan(seed + 3))


@pytest.mark.slow
@settings(max_examples=12)
@given(st.integers(0, 10_000))
def test_any_rotating_sensor_is_recovered(seed):
    check_recovery(seed)


def test_uneven_beams_get_a_table_of_their_angles():
    beams = np.r_[-24, -15, -9, np.arange(-4, 1.7, 1 / 3), 3, 7]
    sensor = surveyed([as_scan(points_of(Spinner(beams).scan(0)))])
    assert sensor.rows == "beams" and sensor.beams == pytest.approx(beams[::-1], abs=0.01)
    scan = Spinner(beams).scan(1)
    rows = to_cloud(as_scan(points_of(scan)), sensor, "scan").rows
    np.testing.assert_array_equal(rows, len(beams) - 1 - scan.ring)


@pytest.mark.parametrize("silent", [0, 3, 15])
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_ring_that_was_silent_gets_its_row(silent, interleaved):
    scan = Spinner().scan(0)
    numbers = np.arange(16).reshape(8, 2).T.ravel() if interleaved else np.arange(16)
    kept = scan[scan.ring != silent]
    sensor = surveyed([as_scan(points_of(kept), ring=numbers[kept.ring])])
    assert sensor.rings == numbers[::-1].tolist()


def test_a_few_unknown_rings_are_placed_by_their_elevation():
    scan = Spinner().scan(0)
    sensor = surveyed([as_scan(points_of(scan), ring=scan.ring)])
    odd = as_scan(points_of(scan), ring=np.where(scan.ring == 4, 77, scan.ring))
    np.testing.assert_array_equal(to_cloud(odd, sensor, "scan").rows, 15 - scan.ring)


@pytest.mark.parametrize("with_ring", [False, True])
def test_files_in_a_vehicles_frame(with_ring):
    scans = [Spinner(columns=900).scan(seed) for seed in range(2)]
    fields = [{"ring": scan.ring} if with_ring else {} for scan in scans]
    files = [moved(points_of(scan), shift=(0.9, 0, HEIGHT)) for scan in scans]
    sensor = surveyed([as_scan(points, **own) for points, own in zip(files, fields, strict=True)])
    assert sensor.mount.translation == pytest.approx((-0.9, 0, -HEIGHT), abs=0.05)
    assert sensor.img_prop.height == 16


def test_fillers_are_no_returns():
    points = points_of(Spinner().scan(0))
    sky = points[:900, :3] * [1, 1, -1]
    sky *= 120 / np.linalg.norm(sky, axis=1, keepdims=True)
    scan = Scan(np.vstack([points[:, :3], np.full((2000, 3), 10), sky]).astype("f4"))
    sensor = surveyed([scan])
    assert (sensor.fillers, sensor.filler_range, sensor.img_prop.height) == (
        [(10, 10, 10)],
        120,
        16,
    )
    assert to_cloud(scan, sensor, "scan").returned.sum() == len(points)


@pytest.mark.slow
def test_a_solid_state_sensors_laser_number_is_no_row():
    scans = [rosette(seed) for seed in range(3)]
    sensor = surveyed([as_scan(points_of(scan), ring=scan.ring) for scan in scans])
    assert sensor == surveyed([as_scan(points_of(scan)) for scan in scans])
    assert sensor.rows == "angle" and sensor.span < 75 and not any(sensor.mount.rotation)
    size = sensor.img_prop
    aspect = (sensor.span / size.width) / ((sensor.fov_up - sensor.fov_down) / size.height)
    assert 0.75 < aspect < 1.33
    assert occupied(as_scan(points_of(scans[0])), sensor) > 0.3 * size.height * size.width


@given(st.integers(0, 100), st.floats(-30, 30), st.floats(-30, 30), st.booleans())
@settings(max_examples=10)
def test_the_ground_plane(seed, roll, pitch, hanging):
    angles = (roll + 180 * hanging, pitch, 0)
    ground = fit_ground(moved(points_of(Spinner().scan(seed)), angles)[:, :3].T)
    assert ground.up @ rotation(*angles)[:, 2] > np.cos(np.radians(1))
    assert ground.depth == pytest.approx(HEIGHT, abs=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "beams", "seen"),
    [
        ("sensors/vlp16.pcd", 16, 16),
        ("sensors/xt32.pcd", 32, 32),
        ("sensors/pandar40p.pcd", 40, 38),
        ("sensors/at128.pcd", 128, 80),
        ("sensors/vls128.pcd", 128, 127),
        ("single/128-beams.pcd", 128, 128),
        ("single/nuscenes-lidar-top.pcd.bin", 32, 32),
        ("single/rellis-000104.bin", 64, 64),
        ("single/rellis-000104.ply", 64, 64),
        ("kitti/sequences/08", 64, 64),
        ("nuscenes-thin/val", 32, 32),
    ],
)
def test_real_sensors_get_one_row_for_each_beam(shared, name, beams, seen):
    """`beams` are the producer's. In a frame from a small room, some of them have no return."""
    refs = spread(loose_scans([shared / "data" / name]), 2)
    sensor = surveyed([ref.read(BLIND) for ref in refs])
    assert seen <= sensor.img_prop.height <= beams and sensor.img_prop.width <= 4096
    scan = refs[0].read(sensor)
    cloud = to_cloud(scan, sensor, name)
    rays = first_returns(cloud.points[:3, cloud.valid].numpy())
    assert occupied(scan, sensor) >= 0.9 * len(rays)


def test_beams_that_meet_only_a_pole_are_told_by_their_exact_elevations():
    """Uneven beams and half a turn. The upper twenty have three returns each."""
    beams = np.r_[-25, -19.5, -15.6, -11.3, np.arange(-8, 0), np.arange(20) / 3]
    turns = [np.arange(-90, 90, 0.2) if beam < 0 else np.array([9, 9.2, 9.4]) for beam in beams]
    up, left = np.radians(np.repeat(beams, list(map(len, turns)))), np.radians(np.hstack(turns))
    rays = np.column_stack([np.cos(up) * np.cos(left), np.cos(up) * np.sin(left), np.sin(up)])
    order = np.random.default_rng(0).permutation(len(up))
    assert beam_tables(np.degrees(up))[-1] == pytest.approx(beams)
    # The three lowest meet only the floor, near the sensor.
    ranges = np.where(up < np.radians(-15), 1.5, np.linspace(3, 4, len(up)))
    sensor = surveyed([as_scan((rays * ranges[:, None])[order].astype("f4"))])
    assert sensor.beams[::-1] == pytest.approx(beams, abs=0.01)


@pytest.mark.parametrize("strays", [1, 12])
def test_stray_points_among_exact_elevations_get_no_rows(strays):
    rng = np.random.default_rng(0)
    up = np.radians(np.append(np.arange(-15, 16, 2).repeat(900), rng.uniform(-15, 15, strays)))
    left = np.radians(np.resize(np.arange(0, 360, 0.4), len(up)))
    rays = np.column_stack([np.cos(up) * np.cos(left), np.cos(up) * np.sin(left), np.sin(up)])
    ranges = rng.uniform(5, 6, (len(up), 1))
    assert surveyed([as_scan((rays * ranges).astype("f4"))]).img_prop.height == 16


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kept", "beams"),
    [
        ("kitti/sequences/08", lambda x, y, z: x < 0, 64),
        ("kitti/sequences/08", lambda x, y, z: y > 0, 64),
        ("single/rellis-000104.bin", lambda x, y, z: x > 0, 64),
        ("sensors/vls128.pcd", lambda x, y, z: (x > 0) & (x * x + y * y + z * z < 25), 128),
    ],
    ids=["rear half", "left half", "front half", "front half within 5 m"],
)
def test_a_cut_cloud_keeps_its_beams(shared, name, kept, beams):
    xyz = loose_scans([shared / "data" / name])[0].read(BLIND).xyz
    scan = as_scan(xyz[kept(*xyz.T)])
    sensor = surveyed([scan])
    assert beams - 3 <= sensor.img_prop.height <= beams and not any(sensor.mount.translation)
    assert occupied(scan, sensor) > 0.85 * len(scan)


@pytest.mark.slow
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize(
    ("name", "shift"),
    [("kitti/sequences/08", (0, 0, 0)), ("single/128-beams.pcd", (2.61, 0, -1.82))],
)
def test_a_cloud_within_5_m_keeps_its_beams_and_its_mount(shared, name, shift, half):
    """KITTI's upper beams then meet just one car. The other file's origin lies on the ground."""
    whole = loose_scans([shared / "data" / name])[0].read(BLIND)
    distance = np.linalg.norm(whole.xyz, axis=1)
    kept = (distance > 0) & (distance < 5) & ((whole.xyz[:, 0] < 0) | (not half))
    fields = {key: values[kept] for key, values in whole.fields.items()}
    scan = Scan(whole.xyz[kept], None, fields.get("ring"), fields=fields)
    sensor = surveyed([scan])
    assert sensor.rows != "angle" and sensor.mount.translation == pytest.approx(shift, abs=0.05)
    assert occupied(scan, sensor) > 0.85 * len(scan)
