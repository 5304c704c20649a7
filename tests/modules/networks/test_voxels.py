"""The octree and its convolutions, against dictionaries and torch's dense convolution."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F

from rangeseg import train
from rangeseg.config.load import load_config
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.image.cloud import calibrate, stacked, to_cloud
from rangeseg.dataset.image.features import FEATURES
from rangeseg.dataset.image.projection import project
from rangeseg.dataset.simulate.streets import street_scan
from rangeseg.modules.configure import configure
from rangeseg.modules.networks import build_network, deployed, voxel_layers
from rangeseg.modules.networks.columns import ColumnGroups, GroupsOfPixels
from rangeseg.modules.networks.layers import ACTIVATIONS
from rangeseg.modules.networks.octree import OFF_THE_BORDERS, octree
from rangeseg.modules.networks.voxel_layers import Across, VoxelStages, weights_of
from tests.helpers import TINY

# Rooms for the octree, as shares of the pixels.
AMPLE, TIGHT = (1,) * 6, (1, 1, 0.1, 0.1, 0.2, 0.2)


@pytest.fixture
def points():
    """Two images of 400 pixels, round the origin, and a fifth of them empty."""
    generator = torch.Generator().manual_seed(0)
    xyz = torch.randn(3, 2, 400, generator=generator) * torch.tensor([9, 6, 2])[:, None, None]
    return xyz, (torch.rand(2, 400, generator=generator) > 0.2).float()


def rows_and_cells(levels, xyz, occupied, level):
    """Each occupied pixel's row in that level, and its image and voxel by the plain formula."""
    rows = levels[0].parents
    for coarser in levels[1 : level + 1]:
        rows = coarser.parents[rows]
    cells = ((xyz + OFF_THE_BORDERS) / 2**level).floor().long()
    images = torch.arange(2)[None, :, None].expand(1, 2, 400)
    kept = occupied.flatten() > 0
    assert not rows[~kept].any()
    return rows[kept], torch.cat([images, cells]).flatten(1).T[kept]


@pytest.mark.parametrize("room", [None, AMPLE])
@pytest.mark.parametrize("level", [0, 1, 2, 3])
@pytest.mark.parametrize("far_apart", [False, True])
def test_each_voxel_has_one_row_and_knows_its_neighbours(points, level, room, far_apart):
    xyz, occupied = points
    if far_apart:  # clusters at whole multiples of any table's size, out to the tables' ends
        generator = torch.Generator().manual_seed(1)
        offsets = torch.tensor([-4032, -2048, -512, -64, 0, 64, 512, 2048, 4032])
        xyz = xyz + offsets[torch.randint(9, (3, 2, 40), generator=generator)].repeat(1, 1, 10)
    levels, _ = octree(xyz, occupied, room, across_finest=level == 0)
    rows, cells = rows_and_cells(levels, xyz, occupied, level)
    row_of = dict(zip(map(tuple, cells.tolist()), rows.tolist(), strict=True))
    assert sorted(row_of.values()) == list(range(1, len(row_of) + 1)) == rows.unique().tolist()
    for (image, x, y, z), row in row_of.items():
        steps = product((-1, 0, 1), repeat=3)
        wanted = [row_of.get((image, x + i, y + j, z + k), 0) for i, j, k in steps]
        assert levels[level].neighbours[row].tolist() == wanted
    assert not levels[level].neighbours[0].any()


@pytest.mark.parametrize("room", [None, AMPLE])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_point_beyond_the_tables_has_no_voxel_and_is_no_neighbour(axis, room):
    xyz = torch.zeros(3, 1, 8)
    xyz[axis, 0] = torch.tensor([-4078, 4086, -4090, 4090, -8192, 8192, 1e9, -1e15])
    levels, _ = octree(xyz, torch.ones(1, 8), room)
    assert levels[0].parents.tolist() == [1, 2, 0, 0, 0, 0, 0, 0]
    assert levels[-1].neighbours.count_nonzero() == 2  # each of the two has only itself


def test_a_convolution_equals_the_dense_one_in_value_and_gradient(points, monkeypatch):
    monkeypatch.setattr(voxel_layers, "CPU_BYTES", 1)  # in several parts
    levels, layer = octree(*points)[0], Across(5)
    rows, cells = rows_and_cells(levels, *points, 1)
    image, x, y, z = (cells - cells.amin(0)).T
    count = int(rows.max())
    own = torch.randn(count, 5, requires_grad=True)
    assert count > 256

    padded = F.pad(own, (0, 0, 1, len(levels[1].neighbours) - count - 1))
    found = layer(padded, levels[1], weights_of([layer], padded.dtype)[layer])[1 : count + 1]
    place = [
        axis[rows.argsort()][rows.sort()[0].diff(prepend=rows[:1] * 0) > 0]
        for axis in (image, x, y, z)
    ]
    dense = torch.zeros(*(int(axis.max()) + 1 for axis in place), 5).index_put(place, own)
    convolved = F.conv3d(dense.movedim(4, 1), layer.weight.view(5, 5, 3, 3, 3), padding=1)
    wanted = own + F.layer_norm(convolved.movedim(1, 4)[tuple(place)], (5,))

    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    weights = torch.randn_like(found)
    grads = [torch.autograd.grad(y, (own, layer.weight), weights) for y in (found, wanted)]
    torch.testing.assert_close(*grads, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("room", [None, AMPLE, TIGHT])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_gradients_are_autograds_also_where_the_room_runs_out(
    points, room, activation, monkeypatch
):
    torch.manual_seed(0)
    levels, _ = octree(*points, room, across_finest=True)
    stages = VoxelStages(4, (6, 6, 8, 8), (1, 1, 1, 1), (0, 1, 1), ACTIVATIONS[activation])
    pixels, weights = torch.randn(800, 4, requires_grad=True), torch.randn(800, 6)
    inputs = (pixels, *stages.parameters())
    result = stages(pixels, levels)
    found = torch.autograd.grad(result, inputs, weights)

    plain = {
        "_OfNeighbours": lambda x, kernel, rows: x[rows].flatten(1) @ kernel,
        "_OfChildren": lambda x, rows, _: x[rows.view(-1, 8)].flatten(1),
        "_OfParents": lambda x, level, _: x[level.parents] * (level.parents > 0)[:, None],
    }
    for name, function in plain.items():
        monkeypatch.setattr(getattr(voxel_layers, name), "apply", function)
    wanted = torch.autograd.grad(stages(pixels, levels), inputs, weights)
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-3)

    without_voxel = (levels[0].parents == 0) & (points[1].flatten() > 0)
    assert bool(without_voxel.any()) == (room == TIGHT)
    assert not result[levels[0].parents == 0].any()
    if not without_voxel.any():
        exact, _ = octree(*points, across_finest=True)
        torch.testing.assert_close(result, stages(pixels, exact))


def test_a_network_with_voxels_gets_levelled_coordinates_after_any_features():
    own = ["dataset.sensor={features: [range, z], img_means: [9, -1], img_stds: [8, 2]}"]
    own += ["dataset.sensor={rows: angle, up: [0, 1, 1]}"]
    sensor = load_config("small", "semantic-kitti", own).changed([]).whole_sensor
    image = project(calibrate(torch.tensor([[4.0], [-1], [-1], [0]]), sensor), sensor)
    found = image.features[:, image.occupied].flatten().tolist()
    assert found == pytest.approx([(18**0.5 - 9) / 8, 0, 4, 0, -(2**0.5)], abs=1e-6)
    assert not image.features[:, ~image.occupied].any()
    for without in ("network.voxel_size=0", "network.name=res"):
        assert configure("small", "semantic-kitti", [*own, without]).sensor.channels == 2


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize(("width", "wrap"), [(1024, True), (1531, False)])
def test_groups_of_pixels_equal_those_of_the_whole_image(batch, width, wrap, monkeypatch):
    monkeypatch.setitem(FEATURES, "own", lambda pixels: pixels.intensity.roll(1, -1))
    names = [*FEATURES]
    keys = {"features": names, "img_means": [0.5] * len(names), "img_stds": [2] * len(names)}
    keys |= {"img_prop": {"width": width, "height": 32}, "wrap": wrap, "up": (0.1, 0, 1)}
    sensor = Sensor(**keys, coordinates=True)
    clouds = [to_cloud(street_scan(seed), sensor, "") for seed in range(2)]
    image = project(stacked(clouds, 0) if batch else clouds[0], sensor)

    averaged = (0, names.index("roughness"))
    found = GroupsOfPixels(image, 3, averaged)
    wanted = ColumnGroups(image.features if batch else image.features[None], 3)
    assert wanted.nearest().flatten(2).any(2).all()
    torch.testing.assert_close(found.nearest(), wanted.nearest(), atol=1e-5, rtol=0)
    torch.testing.assert_close(found.mean(), wanted.mean()[:, averaged])
    assert torch.equal(found.sources(), wanted.sources())


def test_prediction_keeps_the_voxels_for_which_training_has_no_room():
    config = load_config("small", "semantic-kitti").with_statistics([0] * 14, [1] * 14)
    images = project(to_cloud(street_scan(0), config.sensor, ""), config.sensor).features[None]
    network = build_network(config).eval().requires_grad_(False)
    wanted = network(images)[0]
    network.make_room([images * (torch.arange(images.shape[3]) < 100)] * 2)  # sparse batches
    assert (network(images)[0] - wanted).abs().max() > 0.01
    torch.testing.assert_close(deployed(network, False)(images)[0], wanted, atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_trains_with_voxels_and_the_boundary_term(streets, tmp_path, activation):
    settings = [f"network.activation={activation}", "loss.pixels=0", "loss.terms.boundary=1"]
    settings += ["train.max_epochs=2", "train.epoch_steps=8", "train.validate_epochs=2"]
    first, last = train("small", streets, logs=tmp_path, overrides=[*TINY, *settings]).history
    assert first["skipped_steps"] == last["skipped_steps"] == 0
    assert last["train_loss"] < first["train_loss"]


@pytest.mark.slow
def test_the_log_counts_the_points_that_are_too_far_for_tiny_voxels(streets, tmp_path):
    def log_of(voxel_size):
        settings = [*TINY, "train.epoch_steps=2", f"network.voxel_size={voxel_size}"]
        run = train("small", streets, logs=tmp_path, name=str(voxel_size), overrides=settings)
        return (run.folder / "log.txt").read_text()

    assert "step 2: no room for " in log_of(0.002) and "no room" not in log_of(0.05)
