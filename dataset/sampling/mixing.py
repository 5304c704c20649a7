"""One sector from two scans: PolarMix (Xiao et al. 2022) and LaserMix (Kong et al. 2023).

A sector takes some of its pixels from the same columns of another scan of the batch, its partner.
Both look the same way, so that a street runs on where they meet.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rangeseg.common.errors import UserError, did_you_mean
from rangeseg.common.exportable import look_up
from rangeseg.config.arch import Augment
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.image.features import FAR

# Without `paste_classes`, a class is rare below this share of the points.
RARE = 0.02
# An empty pixel is a hole in an object that reaches into this window round it.
HOLE = (1, 7)


class Swap(NamedTuple):
    """What one sector takes from its partner. Where a row meets a column, it keeps its own."""

    rows: np.ndarray  # (H,)
    columns: np.ndarray  # (w,)
    pastes: bool


class Mixing(NamedTuple):
    """The swaps of S sectors as tensors."""

    rows: Tensor  # (S, H, 1)
    columns: Tensor  # (S, 1, w)
    pasted: Tensor | None  # (S, C + 1): the classes that each sector takes where they are in front
    whole: Tensor | None  # (C + 1,): the classes that a sector keeps where they are in front


def pasted_classes(config: Augment, classes: ClassMap, rare: float = RARE) -> np.ndarray:
    """Return a mask (C + 1,) of the classes to paste: `paste_classes`, or else the rare ones."""
    for name in config.paste_classes:
        if name not in classes.names:
            hint = did_you_mean(name, classes.names)
            raise UserError(f"train.augment.paste_classes: '{name}' is no class. {hint}")
    if config.paste_classes:
        return np.append(np.isin(classes.names, config.paste_classes), False)
    return np.append(~classes.ignored & (classes.shares < rare), False)


def draw_swap(height: int, width: int, config: Augment, rng: np.random.Generator) -> Swap:
    """Draw at random which rows and columns of one sector are taken from another scan."""
    rows, columns = np.zeros(height, bool), np.zeros(width, bool)
    if rng.random() < config.polar_swap:
        columns[round(rng.uniform(0.25, 0.75) * width) :] = True
    if rng.random() < config.laser_mix:
        bands, parity = rng.integers(3, 7), rng.integers(2)
        rows = np.arange(height) * bands // height % 2 == parity
    return Swap(rows, columns, rng.random() < config.polar_paste)


def as_mixing(swaps: Sequence[Swap], pasted: np.ndarray | None, whole: np.ndarray) -> Mixing:
    """Stack the rows and columns that each sector takes from another scan into tensors.

    The mask `pasted` has the classes whose pixels are copied too, or is None. The mask `whole` (C +
    1,) has those that no swap may cut through.
    """
    rows, columns, pastes = (torch.from_numpy(np.stack(part)) for part in zip(*swaps, strict=True))
    return Mixing(
        rows=rows[:, :, None],
        columns=columns[:, None],
        pasted=None if pasted is None else pastes[:, None] & torch.from_numpy(pasted),
        whole=torch.from_numpy(whole) if whole.any() else None,
    )


def mix(
    blocks: Iterable[Tensor], classes: Tensor, ranges: Tensor, partners: Tensor, mixing: Mixing
) -> tuple[list[Tensor], Tensor]:
    """Replace some pixels of the first S sectors by their `partners`', as LaserMix does.

    Return their features and classes. Of all V sectors, the `blocks` of features are (V, channels,
    H, w), and `classes` and `ranges` (V, H, w). `partners` is (S,).
    """
    count = len(partners)
    other_classes, other_ranges = (part.index_select(0, partners) for part in (classes, ranges))
    classes, ranges = classes[:count], ranges[:count]
    swapped = mixing.rows ^ mixing.columns
    if mixing.pasted is not None:
        is_pasted = mixing.pasted.gather(1, other_classes.flatten(1).long()).view_as(swapped)
        swapped = swapped | (is_pasted & (other_ranges < ranges))
    if mixing.whole is not None:
        stays = look_up(mixing.whole, classes.long()) & (ranges < other_ranges)
        # An object keeps its holes too, or the partner would show through it in speckles.
        is_near = F.max_pool2d(stays.float(), HOLE, 1, (HOLE[0] // 2, HOLE[1] // 2)) > 0
        swapped = swapped & ~torch.where(ranges < FAR, stays, is_near)
    # With weights of 0 and 1 this is exact, and on a CPU several times faster than `where`.
    kept = (~swapped)[:, None].float()
    mixed = [block.index_select(0, partners).lerp_(block[:count], kept) for block in blocks]
    return mixed, other_classes.where(swapped, classes)
