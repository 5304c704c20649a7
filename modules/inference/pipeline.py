"""From a cloud to a class for each point. Validation, prediction and export all run this code.

The shapes are given for one scan. For a batch of B scans, (N,) is (B, N) and (H, W) is (B, H, W).
"""

from collections.abc import Callable, Collection
from functools import cache, partial
from itertools import product
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rangeseg.common.device import DTYPES, Compute, constant, total_memory
from rangeseg.common.exportable import look_up, look_up_by_scan
from rangeseg.config.load import Config
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.image.cloud import Cloud, rotation
from rangeseg.dataset.image.features import Pixels
from rangeseg.dataset.image.projection import RangeImage, merge_columns, project, split_columns
from rangeseg.dataset.sampling.augment import mirror_matrix
from rangeseg.modules.inference.back_projection import nearest, smooth, to_points
from rangeseg.modules.networks import deployed
from rangeseg.modules.networks.columns import ColumnGroups, GroupedNetwork, GroupsOfPixels
from rangeseg.modules.networks.cpu import speed_up
from rangeseg.modules.networks.outputs import CheckedNetwork
from rangeseg.modules.networks.traits import traits_of

# In one batch on a GPU: enough that it has work between the launches.
MAX_BATCH_SCANS = 16
GPU_MEMORY_SHARE = 0.25
# The most activations of `channels` channels, and fp32 tensors of all classes, that exist at once.
ACTIVATIONS, CLASS_TENSORS = 24, 6
BACK_PROJECTION_BYTES = 1024  # for each pixel
# A CPU is fastest on no more pixels than its cache holds.
CPU_PIXELS = 2**16

# The points' "classes" (N,), and if asked for their "confidence" (N,) and "probabilities" (N, C).
# The confidence is the probability of the point's class at its pixel. A no-return gets zeros.
Outputs = dict[str, Tensor]
Extras = Collection[str]  # the names of the outputs that are asked for beside the classes


def scans_per_batch(config: Config, compute: Compute) -> int:
    """Return how many scans the pipeline should take at once on that device."""
    pixels = CPU_PIXELS
    if compute.on_gpu:
        pixel_bytes = (
            ACTIVATIONS * config.arch.network.channels * DTYPES[compute.precision].itemsize
        )
        pixel_bytes += CLASS_TENSORS * len(config.data.classes) * 4 + BACK_PROJECTION_BYTES
        pixels = int(GPU_MEMORY_SHARE * (total_memory(compute.device) or 0) / pixel_bytes)
    size = config.whole_sensor.img_prop
    return max(1, min(pixels // (size.height * size.width), MAX_BATCH_SCANS))


class PixelResults(NamedTuple):
    """The image and the network's outputs, which validation needs, and the points' classes.

    With K interleaved images, `image` and `probabilities` are K times as wide as the heads.
    """

    classes: Tensor  # (N,)
    image: RangeImage
    features: Tensor  # (channels, H, W * K), or (B, channels, H, W * K)
    probabilities: Tensor  # (H, W * K, C); 0 for ignored classes
    heads: list[Tensor]  # logits, (K, C, h, w) each, or (B * K, C, h, w)


class View(NamedTuple):
    """One image of test-time augmentation: mirrored or not, and then turned by some columns."""

    mirrored: bool
    columns: int

    def of(self, pixels: Pixels) -> Pixels:
        """Return the pixels of the mirrored and turned points."""
        sensor = pixels.sensor
        matrix = rotation(0, 0, -360 * self.columns / sensor.img_prop.width)
        matrix = matrix @ (mirror_matrix(sensor) if self.mirrored else np.eye(3))
        xyz = constant(matrix, pixels.values).mm(pixels.xyz.flatten(1)).view_as(pixels.xyz)
        values = torch.cat([pixels.values[:1], xyz, pixels.values[4:]])

        def placed(x: Tensor) -> Tensor:
            x = x.flip(-1) if self.mirrored else x
            return x.roll(self.columns, -1) if self.columns else x

        return Pixels(placed(values), placed(pixels.occupied), sensor)

    def back(self, x: Tensor, axis: int) -> Tensor:
        """Move this view's results, whose columns run along `axis`, back to their pixels."""
        x = x.roll(-self.columns, axis) if self.columns else x
        return x.flip(axis) if self.mirrored else x


def _softmax(logits: Tensor) -> Tensor:
    """Return the softmax (C, n) of logits (C, ...). A runtime's operator would transpose them."""
    powers = (logits - logits.amax(0)).exp().flatten(1)
    return powers * (1 / powers.sum(0))


def _mean(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else sum(parts[1:], parts[0]) / len(parts)


def _looked_up(probabilities: Tensor, pixel: Tensor, classes: Tensor) -> Tensor:
    """Return each point's probability (N,) of its class in (H, W, C), or 0 if it has no pixel."""
    table, count = probabilities.flatten(-3), probabilities.shape[-1]
    place = (pixel * count + classes).clamp(max=table.shape[-1])
    return look_up_by_scan(F.pad(table, (0, 1)), place)


class PointPipeline(nn.Module):
    """Projection, a frozen copy of the network, test-time augmentation and back-projection."""

    barred: Tensor

    def __init__(self, network: nn.Module, config: Config, compute: Compute) -> None:
        super().__init__()
        self.post, self.compute = config.arch.post, compute
        self.classes = ClassMap(config.data)
        self.sensor = config.whole_sensor
        self.stride = config.arch.whole_stride
        width, turns = self.sensor.img_prop.width, self.post.rotations
        mirrors = (False, True) if self.post.mirror else (False,)
        self.views = [View(m, width * turn // turns) for m, turn in product(mirrors, range(turns))]
        frozen = deployed(network, self.sensor.wraps, DTYPES[compute.precision])
        if isinstance(frozen, GroupedNetwork):
            frozen.tolerance = self.post.same_range
        self.network = speed_up(frozen, config.arch.train, compute.device)
        self.aux_heads = config.arch.trains_aux_heads
        # An ignored class is always a wrong answer, so it is never given.
        self.register_buffer("barred", torch.from_numpy(self.classes.ignored).float() * -1e30)
        self.to(compute.device).eval()

    def forward(self, cloud: Cloud) -> PixelResults:
        """Label one scan or a batch. Each scan's result is what it would be alone."""
        image = project(cloud, self.sensor)
        features = image.features
        probabilities, heads = self._augmented_probabilities(image, features)
        classes = to_points(probabilities, image, self.post, self.classes, self.stride)
        return PixelResults(classes, image, features, probabilities, heads)

    def checked_network(self) -> CheckedNetwork:
        network = self.network
        return CheckedNetwork(network, traits_of(network), self.classes.count, self.aux_heads)

    def label(self, image: RangeImage, extras: Extras = ()) -> Outputs:
        """Return the classes (N,) of a projected cloud's points, and the `extras` of those."""
        return self.run_network(image, self.network_input(image))(extras)

    def network_input(self, pixels: Pixels) -> Tensor | ColumnGroups:
        """Return the network's input: the features (channels, H, W), or their groups of columns.

        Groups serve `smooth`, which needs no logits for each pixel. Those are costly.
        """
        post, network = self.post, self.network
        if (
            post.interleave > 1
            or post.method != "smooth"
            or not isinstance(network, GroupedNetwork)
        ):
            return pixels.features
        if network.averaged and self.stride > 1:
            return GroupsOfPixels(pixels, self.stride, network.averaged, network.tolerance)
        features = pixels.features
        images = features if features.dim() == 4 else features[None]
        images = images.contiguous(memory_format=torch.channels_last)
        return ColumnGroups(images, self.stride, network.averaged, network.tolerance)

    def run_network(
        self, image: RangeImage, first: Tensor | ColumnGroups
    ) -> Callable[[Extras], Outputs]:
        """Run the network on each view's `network_input`. Return a function that back-projects."""
        if isinstance(first, Tensor):
            return partial(self._by_pixels, image, self._augmented_probabilities(image, first)[0])
        others = [self.network_input(view.of(image)) for view in self.views[1:]]
        groups = cast(list[ColumnGroups], [first, *others])
        with self.compute.autocast():
            heads = [cast(GroupedNetwork, self.network).of_groups(each)[0] for each in groups]
        logits = [head.transpose(0, 1) if image.occupied.dim() == 3 else head[0] for head in heads]
        return partial(self._by_groups, image, logits, groups)

    def _by_pixels(self, image: RangeImage, probabilities: Tensor, extras: Extras) -> Outputs:
        """Back-project the pixels' probabilities (H, W, C)."""
        classes = to_points(probabilities, image, self.post, self.classes, self.stride)
        outputs = {"classes": classes}
        if "confidence" in extras:
            outputs["confidence"] = _looked_up(probabilities, image.pixel, classes)
        if "probabilities" in extras:
            outputs["probabilities"] = self._of_points(probabilities, image, classes)
        return outputs

    def _by_groups(
        self, image: RangeImage, logits: list[Tensor], groups: list[ColumnGroups], extras: Extras
    ) -> Outputs:
        """Back-project each view's logits (C, H, w) of a `GroupedNetwork`'s column groups."""
        barred = self.barred.view(-1, *[1] * image.occupied.dim())
        logits = [of_view.float().contiguous() + barred for of_view in logits]
        narrow, columns = image.narrowed(self.stride)

        @cache
        def by_view() -> list[tuple[Tensor, Tensor]]:
            """Return each view's probabilities (C, groups), and its group (H, W) of each pixel."""
            sources = [each.sources().view_as(image.occupied) for each in groups]
            moved_back = (v.back(s, s.dim() - 1) for v, s in zip(self.views, sources, strict=True))
            return list(zip(map(_softmax, logits), moved_back, strict=True))

        scores = logits[0]
        if len(self.views) > 1:  # `smooth` reads only each group's nearest pixel
            mean = _mean([table[:, group.gather(-1, columns)] for table, group in by_view()])
            scores = mean.clamp(min=1e-30).log()
        classes = smooth(scores, narrow, self.classes, self.post.same_range)
        outputs = {"classes": classes}
        if "confidence" in extras:
            starts = classes.clamp(max=len(barred) - 1) * columns.numel()
            by_point = [look_up(table, starts + image.read(group, 0)) for table, group in by_view()]
            outputs["confidence"] = _mean(by_point) * image.placed
        if "probabilities" in extras:
            by_pixel = _mean([table.T[group] for table, group in by_view()])
            outputs["probabilities"] = self._of_points(by_pixel, image, classes)
        return outputs

    def _of_points(self, probabilities: Tensor, image: RangeImage, classes: Tensor) -> Tensor:
        """Give each point (N, C) the probabilities (H, W, C) of the pixel that is nearest in range.

        Where back-projection has overruled that pixel, the two classes swap their probabilities.
        """
        pixels = torch.arange(image.occupied.numel(), device=classes.device).view_as(image.occupied)
        window = 1 if self.post.method == "none" else self.post.knn.window
        sources = nearest(pixels, image, window, self.classes, self.post.same_range)
        table = probabilities.flatten(0, -2)[sources]
        chosen = classes.clamp(max=table.shape[-1] - 1)[..., None]
        highest, favourite = table.max(-1, keepdim=True)
        table.scatter_(-1, favourite, table.gather(-1, chosen))
        # Logits of 16 bits often tie, and the point's class must win then too.
        table.scatter_(-1, chosen, (highest + 1e-7).clamp(max=1))
        return table.mul_(image.placed[..., None])

    def _augmented_probabilities(
        self, image: RangeImage, features: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the probabilities averaged over all views, and the heads of the first."""
        total, heads = self._probabilities(features)
        for view in self.views[1:]:
            of_view = self._probabilities(view.of(image).features)[0]
            total = total + view.back(of_view, total.dim() - 2)
        return total / len(self.views) if len(self.views) > 1 else total, heads

    def _probabilities(self, features: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Run the network on `features`. Return the probabilities (H, W * K, C) and the heads."""
        count = self.post.interleave
        images = split_columns(features, count).movedim(0, -4).flatten(0, -4)
        with self.compute.autocast():
            heads = self.checked_network()(images).heads
        by_image = heads[0].float().unflatten(0, (*features.shape[:-3], count)).movedim(-4, 0)
        logits = merge_columns(by_image).movedim(-3, -1)
        return (logits + self.barred).softmax(-1), heads
