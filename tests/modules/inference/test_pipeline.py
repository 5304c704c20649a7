"""Further views and interleaved images."""

import numpy as np
import pytest
import torch

from rangeseg.common.device import choose_compute
from rangeseg.config.load import load_config
from rangeseg.dataset.image.cloud import stacked
from rangeseg.dataset.image.projection import project
from rangeseg.modules.inference import back_projection
from rangeseg.modules.inference.pipeline import PointPipeline
from rangeseg.modules.networks import build_network
from rangeseg.modules.networks.columns import ColumnGroups
from tests.dataset.image.test_projection import SENSORS, SMALL, scene
from tests.helpers import cloud_of, kitti

EXTRAS = ("confidence", "probabilities")


class Radial(torch.nn.Module):
    """Looks at one pixel alone, and only at what turning and mirroring keep."""

    def forward(self, image):
        sensor = SENSORS[True]
        x, y = (image[:, i] * sensor.img_stds[i] + sensor.img_means[i] for i in (1, 2))
        return [-(torch.hypot(x, y)[:, None] - torch.arange(20)[:, None, None]).square()]


def test_views_and_interleaved_images_land_on_their_own_pixels():
    points = scene(0)[0]

    def label(*settings):
        config = kitti(SMALL, "post.method=none", *settings)
        return PointPipeline(Radial(), config, choose_compute("fp32", "cpu"))(
            cloud_of(points, config.sensor)
        )

    wide = label("dataset.sensor.img_prop.width=32")
    for settings in ([], ["post.mirror=true", "post.rotations=3"]):
        found, occupied = label("post.interleave=2", *settings), wide.image.occupied
        torch.testing.assert_close(
            found.probabilities[occupied], wide.probabilities[occupied], atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(("left", "right", "rotations"), [(180, -180, 4), (100, -20, 1)])
def test_each_view_is_the_image_of_the_moved_cloud(left, right, rotations):
    config = kitti(
        SMALL,
        f"post={{method: none, mirror: true, rotations: {rotations}}}",
        f"dataset.sensor={{fov_left: {left}, fov_right: {right}}}",
        "dataset.sensor.features=[range, x, y, z, intensity, elevation]",
    ).with_statistics([5, 1, 2, -1, 0, 0], [3, 4, 5, 1, 1, 0.3])
    shown = []
    network = torch.nn.Identity()
    network.register_forward_hook(
        lambda _, inputs, __: shown.append(inputs[0][0]) or [torch.zeros(1, 20, 6, 16)]
    )
    points = scene(0)[0]
    PointPipeline(network, config, choose_compute("fp32", "cpu"))(cloud_of(points, config.sensor))

    views = [(mirrored, turn) for mirrored in (False, True) for turn in range(rotations)]
    for (mirrored, turn), found in zip(views, shown, strict=True):
        plane = points[:, 0] + 1j * points[:, 1]
        if mirrored:  # about the middle of the view
            plane = plane.conj() * np.exp(1j * np.radians(left + right))
        plane = plane * np.exp(-2j * np.pi * turn / rotations)
        moved = np.column_stack([plane.real, plane.imag, points[:, 2:]])
        wanted = project(cloud_of(moved, config.sensor), config.sensor).features
        assert wanted.any(0).sum() > 10
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("views", [[], ["post.mirror=true"], ["post={mirror: true, rotations: 3}"]])
@pytest.mark.parametrize("width", [16, 19])
def test_the_way_by_groups_gives_the_answers_of_the_way_by_pixels(width, views, monkeypatch):
    size = f"dataset.sensor={{rows: angle, img_prop: {{width: {width}, height: 6}}}}"
    config = load_config("small", "semantic-kitti", [size, "network.column_stride=4", *views])
    config = config.with_statistics([1] * 14, [1] * 14)
    torch.manual_seed(0)
    network = build_network(config)
    network.semantic_output.weight.data *= 100  # or its bias alone would choose the class
    pipeline = PointPipeline(network, config, choose_compute("fp32", "cpu"))
    cloud = cloud_of(scene(0)[0], config.sensor)
    plain = pipeline(cloud)
    monkeypatch.delattr(ColumnGroups, "widened")  # the quick way must do without it
    quick = pipeline.label(plain.image, EXTRAS)
    assert len(plain.classes.unique()) > 2 and torch.equal(quick["classes"], plain.classes)
    placed, by_pixel = plain.image.placed, plain.probabilities.flatten(0, 1)
    wanted = by_pixel[plain.image.pixel[placed], plain.classes[placed]]
    torch.testing.assert_close(quick["confidence"][placed], wanted)
    shown = plain.image.winner[plain.image.occupied]  # the points that no other hides
    wanted = plain.probabilities[plain.image.occupied].sort().values
    torch.testing.assert_close(quick["probabilities"][shown].sort().values, wanted)


@pytest.mark.parametrize("fixed_shapes", [False, True])
@pytest.mark.parametrize(
    "post",
    [
        *(f"{{method: {method}}}" for method in ("none", "knn", "nearest", "blend", "smooth")),
        "{method: smooth, interleave: 2, mirror: true, rotations: 2}",
    ],
)
def test_a_scan_in_a_batch_gets_the_answers_that_it_gets_alone(post, fixed_shapes, monkeypatch):
    size = "dataset.sensor={rows: angle, img_prop: {width: 19, height: 6}, up: [0.1, 0, 1]}"
    config = load_config(
        "small", "semantic-kitti", [size, "network.column_stride=4", f"post={post}"]
    )
    config = config.with_statistics([1] * 14, [1] * 14)
    torch.manual_seed(0)
    network = build_network(config)
    network.semantic_output.weight.data *= 100  # or its bias alone would choose the class
    pipeline = PointPipeline(network, config, choose_compute("fp32", "cpu"))
    scans = [scene(0)[0], scene(1)[0][:40], scene(2)[0][:0], scene(3)[0]]
    clouds = [cloud_of(points, config.sensor) for points in scans]
    alone = [pipeline.label(project(cloud, pipeline.sensor), EXTRAS) for cloud in clouds]
    assert len(alone[0]["classes"].unique()) > 2

    monkeypatch.setattr(back_projection, "_eager_cpu", lambda _: not fixed_shapes)
    batch = pipeline.label(project(stacked(clouds, 0), pipeline.sensor), EXTRAS)
    for row, wanted in enumerate(alone):
        count, placed = len(wanted["classes"]), wanted["confidence"] > 0
        assert not batch["confidence"][row, count:].any()
        torch.testing.assert_close({name: batch[name][row, :count] for name in batch}, wanted)
        assert torch.equal(wanted["probabilities"].argmax(1)[placed], wanted["classes"][placed])
