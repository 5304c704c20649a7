"""Obstacles and the carrier's body, in scenes whose geometry is known."""

import numpy as np
import pytest
import torch

from rangeseg import Segmenter, train
from rangeseg.config.load import load_config
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.image.cloud import rotation
from rangeseg.dataset.sensor.body import find_body
from rangeseg.dataset.simulate.rays import Solid, cast
from rangeseg.dataset.simulate.streets import Street, write_frame
from rangeseg.modules.inference.obstacles import obstacles
from tests.helpers import TINY, cloud_of, kitti_classes, stored

CLASSES, ROAD, THING, BODY = kitti_classes(), 40, 99, 0
FLOOR = Solid("box", (0, 0, -1), (90, 90, 1), ROAD, 0.2)


def scanned(solids, height=1.7, attitude=(0, 0, 0), seed=0):
    return cast(solids, np.array([0, 0, height]), attitude, 1024, np.random.default_rng(seed))


def found_if_all_is_road(scan, **keys):
    """The obstacles under a model that calls every point road."""
    sensor = Sensor(**keys)
    cloud = cloud_of(np.column_stack([scan.xyz, scan.intensity]), sensor)
    road = torch.full((len(scan),), CLASSES.names.index("road"))
    return obstacles(cloud, road.where(cloud.valid, CLASSES.void), CLASSES, sensor).numpy()


@pytest.mark.parametrize("slope", [0, 4, 10, -10])
@pytest.mark.parametrize("half", [(0.2, 0.2, 0.12), (0.85, 0.25, 0.14), (0.6, 0.4, 0.08)])
def test_a_low_thing_stands_out_and_a_slope_does_not(half, slope):
    thing = Solid("box", (6, 2, half[2]), half, THING, 0.2, yaw=30)
    # A sensor that is tilted against the floor sees a slope.
    scan = scanned([FLOOR, thing], attitude=(0, slope, 0))
    heights = (scan.xyz @ rotation(0, slope, 0).T)[:, 2] + 1.7
    found, is_near = found_if_all_is_road(scan), np.linalg.norm(scan.xyz, axis=1) < 20
    assert found[(scan.labels == THING) & (heights > 0.14)].mean() > 0.7
    assert found[(scan.labels == ROAD) & is_near].mean() < 0.005


def test_a_steep_slope_is_free_and_a_box_on_it_is_not():
    scan = scanned(
        [FLOOR, Solid("box", (6, 2, 0.2), (0.25, 0.25, 0.2), THING, 0.2)], attitude=(0, 12, 0)
    )
    found, is_near = found_if_all_is_road(scan), np.linalg.norm(scan.xyz, axis=1) < 20
    assert (
        found[scan.labels == THING].mean() > 0.5
        and found[(scan.labels == ROAD) & is_near].mean() < 0.01
    )


@pytest.mark.parametrize("z", [-30, 40, -900, 1e6, 1e18, 3e38])
def test_one_wild_return_neither_hides_a_low_thing_nor_blocks_the_road(z):
    scan = scanned([FLOOR, Solid("box", (6, 2, 0.08), (0.6, 0.4, 0.08), THING, 0.2)])
    scan.xyz[0] = 7, 2.4, z  # in the thing's shadow, where no other return hides it
    found, is_near = found_if_all_is_road(scan), np.linalg.norm(scan.xyz[:, :2], axis=1) < 20
    assert found[(scan.labels == THING) & (scan.xyz[:, 2] > -1.56)].mean() > 0.7
    assert found[(scan.labels == ROAD) & is_near].mean() < 0.01


def test_kerbs_grass_and_reflections_are_no_obstacles():
    sidewalk = Solid("box", (0, 6, -0.86), (90, 2, 1), 48, 0.2)
    lawn = Solid("box", (0, -45, -0.9), (90, 40, 1), 72, 0.2, depth=0.15)
    scan = scanned([FLOOR, sidewalk, lawn])
    scan.xyz[::300] *= 1.5
    found, is_near = found_if_all_is_road(scan), np.linalg.norm(scan.xyz, axis=1) < 25
    assert all(found[(scan.labels == i) & is_near].mean() < 0.01 for i in (ROAD, 48, 72))


def test_any_other_return_is_an_obstacle_and_no_empty_slot_is():
    points = np.array([[0.5, 0, 0, 0], [5, 0, -1.7, 0], [5, 0.1, -1.7, 0], [np.nan] * 4, [0] * 4])
    sensor, road = Sensor(min_range=1), CLASSES.names.index("road")
    predicted = torch.tensor([CLASSES.void, road, CLASSES.names.index("car"), 0, 0])
    found = obstacles(cloud_of(points, sensor), predicted, CLASSES, sensor)
    assert found.tolist() == [True, False, True, False, False]


def robots_scan(seed, *more):
    """A street from 1 m above it, with the robot's deck and its mast in view."""
    deck = Solid("box", (-0.6, 0, 0.4), (0.5, 0.3, 0.4), BODY, 0.2)
    mast = Solid("box", (-0.3, 0.2, 0.9), (0.03, 0.03, 0.3), BODY, 0.2)
    street = Street(np.random.default_rng(seed), hard=False, least_lane=6)
    return scanned([*street.solids, deck, mast, *more], height=1, seed=seed)


@pytest.mark.slow
def test_the_body_is_masked_by_its_shape_and_a_person_beside_it_is_not(streets, tmp_path):
    for seed in range(7):
        write_frame(tmp_path / f"sequences/{seed // 6:02d}", seed, robots_scan(seed))
    settings = [*TINY, "train.epoch_steps=30", "dataset.sensor.min_range=1"]
    run = train("small", streets, root=tmp_path, logs=tmp_path, overrides=settings).folder
    log = (run / "log.txt").read_text()
    assert "carrier's body" in log and "ground classes: ground\n" in log
    assert stored(run)["config"]["data"]["classes"][1]["ground"]

    scan = robots_scan(9, Solid("cylinder", (0.3, -0.55, 0.85), (0.15, 0.15, 0.85), THING, 0.2))
    found = Segmenter.load(run).obstacles(np.column_stack([scan.xyz, scan.intensity]))
    assert (scan.labels == BODY).sum() > 500 and not found[scan.labels == BODY].any()
    assert (scan.labels == THING).sum() > 500 and found[scan.labels == THING].all()


def test_neither_a_standstill_nor_a_wall_beside_the_drive_makes_a_body():
    crate = Solid("box", (1.5, 0, 0.4), (0.3, 0.3, 0.4), THING, 0.2)
    assert not find_body([robots_scan(0, crate).xyz.T] * 8)
    wall = Solid("box", (0, -1.5, 0.5), (50, 0.1, 0.5), THING, 0.2)
    boxes = find_body([robots_scan(seed, wall).xyz.T for seed in range(12)])
    assert boxes and min(box[1] for box in boxes) > -0.6


@pytest.mark.parametrize(
    ("entry", "is_ground", "size"),
    [
        ({"name": "Driveable_Surface"}, True, None),
        ({"name": "road sign"}, False, None),
        ({"name": "not drivable"}, False, None),
        ({"name": "grass", "ground": False}, False, None),
        ({"name": "deck", "ground": True}, True, None),
        ({"name": "Pedestrians"}, False, (0.85, 0.85)),
        ({"name": "carpet"}, False, None),
        ({"name": "car", "size": [0, 0]}, False, None),
        ({"name": "pallet", "size": [0.8, 1.2]}, False, (1.2, 0.8)),
    ],
)
def test_a_class_says_what_it_is_or_else_its_name_does(entry, is_ground, size):
    entries = [entry | {"ids": [1]}, {"name": "rest", "ids": [2]}]
    classes = ClassMap(load_config(None, "semantic-kitti", {"classes": entries}).data)
    assert (classes.is_ground[0], classes.sizes.get(0)) == (is_ground, size)
