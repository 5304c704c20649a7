"""The ways from pixels back-projection, against loops written from their definitions."""

import math

import numpy as np
import pytest
import torch

from rangeseg.config.arch import Knn, Post
from rangeseg.modules.inference import back_projection
from tests.dataset.image.test_projection import scene
from tests.helpers import kitti_classes

CLASSES = kitti_classes()


def neighbours(image, point, rows, columns):
    """(row, column, inside the image, offset) for the window round a point."""
    row, column = divmod(int(image.pixel[point]), 16)
    for down in range(-(rows // 2), rows // 2 + 1):
        for right in range(-(columns // 2), columns // 2 + 1):
            r, c = row + down, (column + right) % 16 if image.wraps else column + right
            yield r, c, 0 <= r < 6 and 0 <= c < 16, down**2 + right**2


@pytest.fixture(params=["sparse", "dense"])
def route(request, monkeypatch):
    """The CPU's route, and that of GPUs and exported graphs."""
    monkeypatch.setattr(back_projection, "_eager_cpu", lambda _: request.param == "sparse")


@pytest.mark.parametrize(("seed", "wraps", "cutoff"), [(0, False, 2), (1, True, 1), (2, False, 0)])
def test_knn(route, seed, wraps, cutoff):
    _, image, labels = scene(seed, wraps)
    found = back_projection.knn(labels, image, Knn(neighbours=3, window=3, cutoff=cutoff), CLASSES)
    total = 1 + 4 * math.exp(-0.5) + 4 * math.exp(-1)
    for point in image.placed.nonzero()[:, 0]:
        own, candidates = image.distance[point].item(), []
        for r, c, inside, offset in neighbours(image, point, 3, 3):
            if not inside or image.occupied[r, c]:
                gap = abs((image.range[r, c].item() if inside else 0) - own) * bool(offset)
                candidates.append(
                    (gap * (1 - math.exp(-offset / 2) / total), int(labels[r, c]) if inside else 0)
                )
        votes = [c for gap, c in sorted(candidates)[:3] if c and (not cutoff or gap <= cutoff)]
        assert found[point] == (
            np.bincount(votes).argmax() if votes else image.read(labels, 0)[point]
        )
    assert not found[~image.placed].any()


@pytest.mark.parametrize("wraps", [False, True])
def test_nearest_and_blend(route, wraps):
    _, image, labels = scene(3, wraps)
    torch.manual_seed(0)
    scores = (2 * torch.eye(20)[labels] + torch.rand(6, 16, 20)).softmax(-1)
    nearest = back_projection.nearest(labels, image, 3, CLASSES)
    blended = back_projection.blend(scores, labels, image, CLASSES)
    for point in image.placed.nonzero()[:, 0]:
        near = [(r, c) for r, c, inside, _ in neighbours(image, point, 3, 3) if inside]
        closest = min(near, key=lambda p: abs(image.range[p] - image.distance[point]))
        assert nearest[point] == labels[closest]
        total = 0
        for r, c, inside, _ in neighbours(image, point, *back_projection.BLEND_WINDOW):
            if inside and image.occupied[r, c]:
                square = (image.xyz[:, r, c] - image.points[:, point]).square().sum()
                softening = (back_projection.BLEND_SOFTENING * image.distance[point]) ** 2
                total = total + scores[r, c] / (square + softening) ** 2
        assert blended[point] == total.argmax()


@pytest.mark.parametrize(("seed", "wraps", "stride"), [(0, False, 1), (1, True, 2), (2, True, 3)])
def test_smooth(route, seed, wraps, stride):
    _, image, _ = scene(seed, wraps)
    logits = torch.randn(6, 16, 20, generator=torch.Generator().manual_seed(seed))
    post = Post(method="smooth")
    found = back_projection.to_points(logits.softmax(-1), image, post, CLASSES, stride)

    groups, ranges, maps = -(-16 // stride), {}, {}
    for row, column in image.occupied.nonzero().tolist():
        place, own = (row, column // stride), image.range[row, column].item()
        if own < ranges.get(place, math.inf):
            ranges[place], maps[place] = own, logits[row, column].double()

    def beside(place, steps):
        moved = [(place[0] + down, place[1] + right) for down, right in steps]
        moved = [(row, group % groups if wraps else group) for row, group in moved]
        return [other for other in moved if other in ranges]

    def mean(place, steps):
        others = beside(place, steps)
        weights = [(math.log(ranges[o] / ranges[place]) ** 2 + 0.04**2) ** -2 for o in others]
        return sum(w * maps[o] for w, o in zip(weights, others, strict=True)) / sum(weights)

    for steps in ([(-1, 0), (0, 0), (1, 0)], [(0, -1), (0, 0), (0, 1)]):
        maps = {place: mean(place, steps) for place in maps}
    window = [(0, 0), *((down, right) for down in (-1, 0, 1) for right in (-1, 0, 1))]
    for point in image.placed.nonzero()[:, 0]:
        row, column = divmod(int(image.pixel[point]), 16)
        others = beside((row, column // stride), window)
        closest = min(others, key=lambda other: abs(ranges[other] - image.distance[point].item()))
        assert found[point] == maps[closest].argmax()
    assert (found[~image.placed] == CLASSES.void).all()
