"""The epoch's plan."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rangeseg.config.arch import Train
from rangeseg.dataset.sampling.epoch_plan import EpochPlan, balanced_chances

small = st.integers(1, 5)


@given(
    st.integers(1, 30),
    st.integers(1, 8),
    small,
    small,
    st.sampled_from(["keep", "pad"]),
    st.booleans(),
)
def test_ranks_share_one_order(scans, batch, ranks, accumulate, last, balanced):
    chances = np.arange(1, scans + 1) / (scans * (scans + 1) / 2) if balanced else None
    plan = EpochPlan(
        scans, Train(batch_size=batch, accumulate=accumulate, last_batch=last), chances
    )
    by_rank = [plan.remaining(3, 0, rank, ranks) for rank in range(ranks)]
    used = []
    for step in zip(*by_rank, strict=True):
        (passes,) = {len(micro_batches) for micro_batches in step}
        assert passes <= accumulate and not any(micro_batch.is_padding for micro_batch in step[0])
        micro_batches = [micro_batch for own in step for micro_batch in own]
        assert sum(micro_batch.weight for micro_batch in micro_batches) == pytest.approx(1)
        assert all(micro_batch.scans for micro_batch in micro_batches)
        used += [
            pair
            for p in micro_batches
            for pair in zip(p.positions[: p.real], p.scans, strict=False)
        ]
    assert sorted(used) == list(enumerate(plan.order(3)))
    assert balanced or sorted(plan.order(3)) == list(range(scans))
    assert plan.remaining(3, 1, 0, ranks) == by_rank[0][1:]


def test_balancing_draws_the_scan_with_the_rare_class():
    counts = np.array([[9, 100, 0]] * 19 + [[9, 100, 5]])
    chances = balanced_chances(counts, np.array([1, 2]))
    assert chances[-1] == pytest.approx(0.5 / 20 + 0.5 * (1 / 20 + 1) / 2)
    assert np.bincount(EpochPlan(20, Train(), chances).order(0))[-1] in (5, 6)
