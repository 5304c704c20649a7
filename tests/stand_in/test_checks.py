"""The stand-in device itself: each of its checks must notice what it is there for."""

import sys

import numpy as np
import pytest
import torch

from tests.stand_in.cuda_types import refused_types

stand_in = sys.modules.get("stand_in_device")
pytestmark = pytest.mark.skipif(not stand_in, reason="the stand-in GPU counts the work")


def test_live_bytes_are_counted_once_for_each_storage():
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    values = torch.ones(1000).cuda()
    half = (values + values)[:500]  # a view keeps its whole storage
    del values
    assert torch.cuda.memory_allocated() - before == 4000 and half.sum() == 1000
    assert 8000 <= torch.cuda.max_memory_allocated() - before < 8100


def test_rows_that_take_a_block_of_threads_are_counted():
    table, rows = torch.zeros(9, 8, device="cuda"), torch.arange(7, device="cuda")
    with stand_in.recording() as launches:
        table.index_select(0, rows)
        table[rows]
        table.gather(0, rows[:, None].expand(-1, 8))
        table[rows[:, None], rows]
        table.view(12, 6).index_select(0, rows)  # 24 bytes are not aligned
    assert [launch.rows for launch in launches] == [7, 7, 7, 0, 0]


@pytest.mark.parametrize("add", [torch.index_add, torch.scatter_add])
def test_long_sums_in_16_bits_are_refused(add):
    ones, slots = torch.ones(20, device="cuda"), torch.arange(20, device="cuda")
    assert add(ones.half(), 0, slots // 2, ones.half())[0] == 3
    assert add(ones, 0, slots // 10, ones)[0] == 11
    with pytest.raises(RuntimeError, match="adds 10 values of 16 bits into one slot"):
        add(ones.half(), 0, slots // 10, ones.half())


def test_a_scatter_writes_in_any_order():
    values = torch.arange(1000, device="cuda")
    winners = values.new_zeros(100).scatter(0, values // 10, values).cpu()
    assert (winners // 10).tolist() == list(range(100)) and len((winners % 10).unique()) > 5


def test_a_number_divides_through_its_reciprocal():
    values = np.arange(1, 100, dtype=np.float32)
    quotients = (torch.from_numpy(values).cuda() / 41).cpu().numpy()
    assert np.array_equal(quotients, values * np.reciprocal(np.float32(41)))
    assert not np.array_equal(quotients, values / np.float32(41))


@pytest.mark.slow
def test_a_type_that_only_the_cpu_has_a_kernel_for_is_named():
    values = torch.ones(4, 4, device="cuda")
    with stand_in.recording() as launches:
        values.long().mv(values[0].long())
        values.mv(values[0])
    assert refused_types(launches) == {("addmv_", "Long")}
