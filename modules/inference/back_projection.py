"""Back-projection: the methods of `post.method`, which give each point a class from the pixels.

On the CPU and in a graph, the methods skip the points whose answer is known. A GPU does better
with fixed shapes, and works through all points for the same result.

The shapes are given for one scan. For a batch of B scans, (N,) is (B, N) and (H, W) is (B, H, W).
"""

from collections.abc import Callable
from functools import reduce

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rangeseg.common.device import constant
from rangeseg.common.exportable import exporting, has_fixed_shapes, least, look_up
from rangeseg.config.arch import Knn, Post
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.image.features import FAR
from rangeseg.dataset.image.projection import RangeImage

# Points at a time on the CPU: their windows stay in the cache.
CHUNK = 8192
# On a GPU: an ordinary batch is one chunk, and a huge one needs no more memory than this many.
GPU_CHUNK = 2**20
# Distances beyond this are all alike, where there is no cutoff.
NO_CUTOFF = 200.0
BLEND_WINDOW = (5, 5)
# Points nearer to each other than this share of their range count about alike.
BLEND_SOFTENING = 0.04
BEFORE_CENTRE_AFTER = (slice(None, -2), slice(1, -1), slice(2, None))


def _eager_cpu(x: Tensor) -> bool:
    return x.is_cpu and not exporting()


def pad(x: Tensor, window: tuple[int, int], wraps: bool, outside: float) -> Tensor:
    """Add a border of half a `window` to (..., H, W). With `wraps`, the columns are circular."""
    rows, columns = window[0] // 2, window[1] // 2
    if wraps and columns:
        x, columns = torch.cat([x[..., -columns:], x, x[..., :columns]], -1), 0
    return F.pad(x, (columns, columns, rows, rows), value=outside)


def windows(x: Tensor, window: tuple[int, int], wraps: bool, outside: float) -> Tensor:
    """Return the window round each pixel of (H, W), row by row, as (all pixels, window area)."""
    padded = pad(x, window, wraps, outside)
    return padded.unfold(-2, window[0], 1).unfold(-2, window[1], 1).flatten(-2).flatten(0, -2)


def _smallest(gaps: Tensor, labels: Tensor, base: int, count: int) -> tuple[Tensor, Tensor]:
    """Return the `count` least keys, gap * `base` + label, of each row (n, S), and their labels."""
    keys = (gaps * base).add_(labels)
    if _eager_cpu(keys):  # numpy's vectorised sort is several times faster than `topk`
        keys.numpy().sort(1)
        return keys[:, :count], keys[:, :count] & (base - 1)
    # TensorRT has no bitwise operators, and OpenVINO would take a remainder in floats.
    keys, places = keys.topk(count, 1, largest=False)
    return keys, labels.gather(1, places)


def _by_point(
    answer: Callable[[Tensor, Tensor, Tensor], Tensor],
    image: RangeImage,
    by_pixel: Tensor,
    unsure: Callable[[], Tensor],
) -> Tensor:
    """Return the points' classes (N,): `answer` if they are `unsure`, and else `by_pixel` (N,).

    `answer(pixel, distance, xyz)` takes some points of any scans, with their pixels counted through
    the whole batch. A GPU asks it about all points.
    """
    if has_fixed_shapes():
        pixel = image.pixel.clamp(max=image.occupied.numel() - 1)
        return answer(pixel, image.distance, image.points).where(image.placed, by_pixel)
    if exporting():  # a graph takes any number of points, so has no loop
        index = unsure().bool().nonzero().flatten()  # a runtime is slow to search floats
        # One more point, since an empty tensor would crash the TopK of onnxruntime 1.23.
        values = (image.pixel, image.distance, *(image.points[axis] for axis in range(3)))
        pixel, distance, *axes = (F.pad(look_up(row, index), (0, 1)) for row in values)
        return by_pixel.scatter(0, index, answer(pixel, distance, torch.stack(axes))[:-1])
    pixel, distance = image.pixel_in_batch().flatten(), image.distance.flatten()
    xyz = image.points.flatten(1)
    if not _eager_cpu(by_pixel):
        chunks = (values.split(GPU_CHUNK, -1) for values in (pixel, distance, xyz))
        return torch.where(
            image.placed, torch.cat(list(map(answer, *chunks))).view_as(by_pixel), by_pixel
        )
    for index in unsure().flatten().nonzero()[:, 0].split(CHUNK):
        by_pixel.view(-1)[index] = answer(pixel[index], distance[index], xyz[:, index])
    return by_pixel


def _contested(labels: Tensor, image: RangeImage, window: tuple[int, int]) -> Tensor:
    """Return 1 for each point (N,) in whose window the occupied pixels disagree, and else 0.

    They do where the window's highest class is above its lowest. A window's maximum is the maximum
    over its columns of the maxima over its rows, and the minimum is the negated classes' maximum.
    """
    signed = torch.stack([labels, -labels]).float()
    signed = signed - (~image.occupied).float() * FAR  # an empty pixel is never a maximum
    padded = pad(signed, window, image.wraps, -FAR)
    height, width = labels.shape[-2:]
    over_rows = reduce(torch.maximum, (padded[..., i : i + height, :] for i in range(window[0])))
    both = reduce(torch.maximum, (over_rows[..., i : i + width] for i in range(window[1])))
    return image.read((both[0] + both[1]).clamp(0, 1), 0)


def knn(labels: Tensor, image: RangeImage, params: Knn, classes: ClassMap) -> Tensor:
    """Give each point a class (N,) by RangeNet++'s vote among the pixels (Milioto et al. 2019).

    Ties, in distance and in votes, go to the lower class. With no vote a point keeps its pixel's.
    """
    window = (params.window, params.window)
    none = classes.count  # the class of an empty pixel
    squares = (np.arange(params.window) - params.window // 2) ** 2
    gauss = np.exp(-(squares[:, None] + squares).ravel() / (2 * params.sigma**2))
    # One integer holds the distance, in `steps` up to the cutoff, in its high bits and the class in
    # its low ones. So one sort finds both, and every runtime breaks ties alike.
    base = 1 << none.bit_length()
    steps = min(2**30 // base, 2**23)
    scale = (1 - gauss / gauss.sum()) * steps / (params.cutoff if params.cutoff > 0 else NO_CUTOFF)
    scale[len(scale) // 2] = 0  # the centre has the point's own range
    factors = constant(scale, image.distance)
    near_ranges = windows(image.range, window, image.wraps, 0)
    near_labels = windows(
        torch.where(image.occupied, labels, none).int(), window, image.wraps, none
    )

    may_win = constant([*(~classes.ignored).tolist(), 0], near_labels)

    def vote(pixel: Tensor, distance: Tensor, _xyz: Tensor) -> Tensor:
        gaps = near_ranges.index_select(0, pixel).sub_(distance[:, None]).abs_().mul_(factors)
        gaps = gaps.clamp_(max=steps + 1).int()
        nearest, voters = _smallest(
            gaps, near_labels.index_select(0, pixel), base, params.neighbours
        )
        within = (nearest < (steps + 1) * base) | (params.cutoff <= 0)
        votes = nearest.new_zeros(pixel.shape[0], none + 1).scatter_add_(
            1, voters.long(), within.int()
        )
        most, winner = (votes * may_win).max(1)
        return torch.where(most > 0, winner, look_up(labels, pixel))

    by_pixel = image.read(labels, classes.void)
    return _by_point(vote, image, by_pixel, lambda: _contested(labels, image, window))


def nearest(
    labels: Tensor, image: RangeImage, search: int, classes: ClassMap, same_range: float = 0
) -> Tensor:
    """Give each point the class of the window's pixel closest in range (Zhao et al. 2021).

    Of those that are equally close, to that share of its range, the middle or the first one counts.
    """
    window = (search, search)
    ranges, near_labels = (
        pad(image.range, window, image.wraps, FAR),
        pad(labels, window, image.wraps, 0),
    )
    # The steps from a pixel to its window's, in the padded image and with the middle first.
    (height, width), steps = labels.shape[-2:], np.arange(search**2)
    steps = steps // search * ranges.shape[-1] + steps % search
    offsets = constant([steps[search**2 // 2], *np.delete(steps, search**2 // 2)], labels)

    def closest(pixel: Tensor, distance: Tensor, _xyz: Tensor) -> Tensor:
        # A graph divides floats much faster. The half allows for CUDA's rounded reciprocal.
        row = pixel // width if labels.dim() == 3 else ((pixel.float() + 0.5) / width).long()
        corner = pixel + row * (search - 1)
        if labels.dim() == 3:  # each earlier image has its own border above and below
            corner = corner + row // height * ((search - 1) * ranges.shape[-1])
        gaps = (look_up(ranges, corner + offsets[:, None]) - distance).abs()
        _, place = least(gaps, 0, distance * same_range if same_range else None)
        return look_up(near_labels, corner + look_up(offsets, place))

    by_pixel = image.read(labels, classes.void)
    return _by_point(closest, image, by_pixel, lambda: _contested(labels, image, window))


def blend(probabilities: Tensor, labels: Tensor, image: RangeImage, classes: ClassMap) -> Tensor:
    """Give each point the best class of its window's probabilities, weighted by 3-D closeness."""
    count = probabilities.shape[-1]
    places = torch.arange(labels.numel(), device=labels.device).view_as(labels)
    # The place after the last pixel is empty, and stands for all that is outside the image.
    near = windows(places, BLEND_WINDOW, image.wraps, labels.numel())
    xyz = F.pad((image.xyz + (~image.occupied).float() * FAR).flatten(1), (0, 1), value=FAR)
    table = F.pad(probabilities.reshape(-1, count), (0, 0, 0, 1))

    def mix(pixel: Tensor, distance: Tensor, point_xyz: Tensor) -> Tensor:
        index = near.index_select(0, pixel)
        squares = sum((xyz[i][index] - point_xyz[i, :, None]).square() for i in range(3))
        weights = 1 / (squares + (BLEND_SOFTENING * distance[:, None]).square() + 1e-6) ** 2
        if not exporting():  # sums without gathering (n, 25, C) first
            return F.embedding_bag(index, table, mode="sum", per_sample_weights=weights).argmax(1)
        return weights[:, None].bmm(table[index])[:, 0].argmax(1)  # torch 2.6 cannot export `@`

    by_pixel = image.read(labels, classes.void)
    return _by_point(mix, image, by_pixel, lambda: _contested(labels, image, BLEND_WINDOW))


def smooth(logits: Tensor, image: RangeImage, classes: ClassMap, same_range: float) -> Tensor:
    """Smooth the logits (C, H, W) among pixels of similar range, and give each point a class.

    That is about as good as `blend`, and its cost does not grow with the number of points.
    """
    log_range = pad(image.range.log(), (3, 3), image.wraps, FAR)
    padded = pad(-logits, (3, 3), image.wraps, 0)  # negated, so that the best class is the least
    rows = [(..., part, slice(None)) for part in BEFORE_CENTRE_AFTER]
    columns = [(..., part) for part in BEFORE_CENTRE_AFTER]
    for before, centre, after in (rows, columns):
        first, second = (
            _closeness(log_range[side] - log_range[centre]) for side in (before, after)
        )
        total = padded[centre] + padded[before] * first + padded[after] * second
        padded, log_range = total * (1 / (1 + first + second)), log_range[centre]
    return nearest(least(padded, 0)[1], image, 3, classes, same_range)


def _closeness(gap: Tensor) -> Tensor:
    """Return a neighbour's weight: 1 at the same log range, and near 0 beyond `BLEND_SOFTENING`."""
    softened = BLEND_SOFTENING**2 / (gap * gap + BLEND_SOFTENING**2)
    return softened * softened


def to_points(
    probabilities: Tensor, image: RangeImage, post: Post, classes: ClassMap, stride: int = 1
) -> Tensor:
    """Back-project probabilities (H, W, C) to classes (N,). A point in no pixel gets `void`.

    `smooth` reads only the nearest pixel of each `stride` columns.
    """
    if post.method == "smooth":
        narrow, columns = image.narrowed(stride)
        columns = columns[..., None].expand(*columns.shape, probabilities.shape[-1])
        chosen = probabilities.gather(-2, columns)
        # This floor is 69 below the best logit. Those of a trained network span about 25.
        return smooth(
            chosen.clamp(min=1e-30).log().movedim(-1, 0), narrow, classes, post.same_range
        )
    labels = probabilities.max(-1).indices
    match post.method:
        case "knn":
            return knn(labels, image, post.knn, classes)
        case "nearest":
            return nearest(labels, image, post.knn.window, classes, post.same_range)
        case "blend":
            return blend(probabilities, labels, image, classes)
    return image.read(labels, classes.void)
