"""A sensor's faults in training, by what each must leave as it was."""

import numpy as np
import pytest
import torch

from rangeseg.dataset.sampling import faults
from rangeseg.dataset.sampling.faults import with_faults
from rangeseg.dataset.simulate.streets import street_scan
from tests.helpers import cloud_of, kitti, kitti_classes

SENSOR, CLASSES = kitti().sensor, kitti_classes()


@pytest.fixture(scope="module")
def cloud():
    scan = street_scan(0, columns=256)
    cloud = cloud_of(np.column_stack([scan.xyz, scan.intensity]), SENSOR)
    return type(cloud)(
        cloud.points, cloud.valid, classes=torch.from_numpy(CLASSES.to_classes(scan.labels, ""))
    )


def spoilt(cloud, chance, seed):
    return with_faults(cloud, chance, SENSOR, CLASSES, np.random.default_rng(seed))


@pytest.mark.parametrize("seed", range(8))
def test_points_keep_their_rays_and_false_ones_lose_their_class(cloud, seed):
    before = cloud.points.clone(), cloud.valid.clone(), cloud.classes.clone()
    after = spoilt(cloud, 1, seed)
    assert all(map(torch.equal, before, (cloud.points, cloud.valid, cloud.classes)))
    old, new = (each.points[:3].numpy() for each in (cloud, after))
    old_range, new_range = np.linalg.norm(old, axis=0), np.linalg.norm(new, axis=0)
    np.testing.assert_allclose(new / new_range, old / old_range, atol=1e-5)

    is_false = (after.classes != cloud.classes).numpy()
    assert 0 < is_false.mean() < 0.08 and (after.classes[is_false] == CLASSES.void).all()
    assert 0 < np.abs(new_range - old_range)[~is_false].max() < 6 * faults.MAX_NOISE
    assert (new_range > old_range + 1).any() and (new_range < old_range - 1).any()
    assert 0.05 < after.valid.float().mean() < 1


def test_the_chance_is_that_of_each_of_seven_faults(cloud):
    assert spoilt(cloud, 0, 0) is cloud
    clean = np.mean([spoilt(cloud, 0.1, seed) is cloud for seed in range(300)])
    assert clean == pytest.approx(0.9**7, abs=0.08)
