"""Grammar masks go to the device straight from the memory that `allocate_host` gave out."""

import gc
import weakref

import numpy as np
import pytest
import torch

from fd_backends.contract import LogitEdits, TokenMasks
from fd_backends.ops import NumpyOps
from fd_backends_gpu.emulation import Interpreter
from fd_backends_gpu.ops import TritonOps


class Packing(Interpreter):
    packed_shapes = ()

    def upload(self, arrays, into=None):
        self.packed_shapes = [array.shape for array in arrays]
        return super().upload(arrays, into)


@pytest.mark.parametrize(
    ("choose", "packed"),
    [
        pytest.param(lambda host: host[:2], False, id="leading rows"),
        pytest.param(lambda host: host[1:3], True, id="later rows"),
        pytest.param(lambda host: host[::2], True, id="every other row"),
        pytest.param(lambda host: host[:2].copy(), True, id="other memory"),
    ],
)
def test_only_the_leading_rows_of_host_memory_skip_packing(choose, packed):
    ops, random = TritonOps(device := Packing(), "float32"), np.random.default_rng(0)
    host = ops.allocate_host(4, 3)
    host[:] = random.integers(-(2**31), 2**31, host.shape)
    edits = LogitEdits(masks=TokenMasks(rows=np.array([0, 2], np.int32), words=choose(host)))
    logits = random.standard_normal((3, 70), np.float32)
    edited = ops.edit_logits(torch.from_numpy(logits), edits)
    np.testing.assert_array_equal(edited, NumpyOps().edit_logits(logits, edits))
    assert ((2, 3) in device.packed_shapes) is packed


def test_host_memory_is_freed_with_its_array():
    ops = TritonOps(Interpreter(), "float32")
    owner = weakref.ref(ops.allocate_host(4, 3).base)
    gc.collect()
    assert owner() is None
