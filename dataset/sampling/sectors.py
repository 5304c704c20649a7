"""Where the sectors of a batch are cut, and which of them are mixed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rangeseg.config.arch import Arch
from rangeseg.dataset.sampling.epoch_plan import MicroBatch


class SectorPlan(NamedTuple):
    """The V sectors of B scans. The first S are trained on, and any others are only mixed in.

    With K interleaved images, a sector has the columns of all of them, since the features are
    derived from those side by side, as in prediction.
    """

    columns: Tensor  # (B, V / B, w * K)
    order: Tensor | None  # (V,): from the order of `columns` to that of the batch, if they differ
    partners: Tensor | None  # (S,): the sector that each one is mixed with
    shown: Tensor | None  # (S, w): the columns of the one interleaved image that is trained on


def draw_sectors(
    arch: Arch, micro_batch: MicroBatch, mirrored: np.ndarray, rngs: Sequence[np.random.Generator]
) -> SectorPlan:
    """Draw which columns of each scan a batch is cropped to, and the crops that they mix with."""
    images, width = arch.post.interleave, arch.width_at(micro_batch.epoch)
    kept, count = arch.crop_width(width), arch.train.sectors_per_scan
    planned = len(micro_batch.scans)

    # A sector of a full turn may cross the seam.
    places = width if arch.dataset.sensor.full_circle and kept < width else width - kept + 1
    firsts = np.array([rng.integers(places) for rng in rngs])
    starts = (firsts[:, None] + np.arange(count) * places // count) % places
    order = partners = shown = None
    if images > 1:
        chosen = np.concatenate([rng.integers(images, size=count) for rng in rngs[:planned]])
        shown = torch.from_numpy(chosen[:, None] + images * np.arange(kept))
    if arch.train.augment.mixes:
        # Scans that all look the same way teach less. That is no loss if their sectors cover the
        # whole view, or if only one of them is trained on.
        alike = planned == 1 or count * kept >= width - count
        starts, order, partners = _with_partners(starts, alike, rngs[0])
        partners = partners[: planned * count]

    columns = (starts[..., None] * images + np.arange(kept * images)) % (width * images)
    columns[mirrored] = width * images - 1 - columns[mirrored]
    return SectorPlan(torch.from_numpy(columns), order, partners, shown)


def _with_partners(
    starts: np.ndarray, alike: bool, rng: np.random.Generator
) -> tuple[np.ndarray, Tensor | None, Tensor]:
    """Pair each crop with one that begins at the same column of another scan, for mixing.

    `starts` (B, n) has the crops' first columns. If `alike`, all scans take the first one's, and
    mix with each other. If not, each gets n further crops to mix in. Return the new starts (B, n or
    2n), an order that puts the further crops last or else None, and each crop's partner (B * n,).
    """
    scans, count = starts.shape
    # Counting on by the same number from every scan makes each one a partner exactly once.
    other_scans = (np.arange(scans)[:, None] + rng.integers(1, scans, count)) % scans
    partners = torch.from_numpy(other_scans * count + np.arange(count)).flatten()
    if alike:
        return starts[[0] * scans], None, partners
    lent = np.empty_like(starts)
    np.put_along_axis(lent, other_scans, starts, 0)
    kept_first = torch.arange(2 * starts.size).view(scans, 2, count).transpose(0, 1).flatten()
    return np.hstack([starts, lent]), kept_first, partners + starts.size
