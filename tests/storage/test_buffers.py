import numpy as np
import pytest

from jax_pretrain_data._src.storage import buffers


@pytest.mark.parametrize("size", [70_000, 3 << 20])
def test_a_buffer_is_reused_only_after_its_last_view_has_died(size):
    first = buffers.empty((size,), np.uint8)
    address, view = first.ctypes.data, first[10:].reshape(-1, 2).T
    del first
    second = buffers.empty((size,), np.uint8)
    assert second.ctypes.data != address and address % 64 == 0
    del view
    assert buffers.empty((size // 4,), np.int32).ctypes.data == address


def test_the_pool_is_bounded(limits):
    limits(idle_buffer_bytes=1 << 20)
    held = [buffers.empty((100_000,), np.uint8) for _ in range(50)]
    del held
    assert 0 < sum(len(memory) for sized in buffers._idle.values() for memory in sized) <= 1 << 20
