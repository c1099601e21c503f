"""The torch backends in a trainer's process, under the settings that trainers make."""

import contextlib
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from conformance_tests.kit.scripts.script import Seq
from fd_backends.ops import NumpyOps, TorchOps
from fd_backends.ops.torch.settings import lossy_matmul_setting
from fd_backends_gpu.emulation import Interpreter
from fd_backends_gpu.ops import TritonOps
from tests.gpu.test_graphs import Rig

EACH_OPS = pytest.mark.parametrize(
    "make_ops",
    [lambda: TorchOps("cpu", "float32"), lambda: TritonOps(Interpreter(), "float32")],
    ids=["torch", "triton"],
)


@contextlib.contextmanager
def changed(get, set_, value):
    before = get()
    set_(value)
    try:
        yield
        assert get() == value, "the trainer's setting was changed"
    finally:
        set_(before)


def tf32():
    return changed(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "high")


def cublas(name, value):
    settings = torch.backends.cuda.matmul
    return changed(partial(getattr, settings, name), partial(setattr, settings, name), value)


class LossyProducts(TorchDispatchMode):
    """Rounds the inputs of torch's float32 products, as a chip with TF32 would."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.__name__.startswith(("mm.", "addmm.", "bmm.", "_scaled_dot_product")):
            args = [
                arg.half().float() if getattr(arg, "dtype", None) == torch.float32 else arg
                for arg in args
            ]
        return op(*args, **kwargs or {})


def assert_steps_are_exact(models, rig, first=contextlib.nullcontext):
    """Prefills and decodes in the context `first`, and then decodes outside it."""
    reference, seq = Rig(models, NumpyOps()), Seq("A", 5)
    with first():
        actual = [rig.step([seq[:3]]), rig.step([seq[3]])]
    actual.append(rig.step([seq[4]]))
    expected = [reference.step([part]) for part in (seq[:3], seq[3], seq[4])]
    np.testing.assert_allclose(actual, expected, atol=2e-5)


@EACH_OPS
@pytest.mark.parametrize(
    "setting",
    [
        torch.inference_mode,
        lambda: torch.device("meta"),
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: changed(torch.get_default_dtype, torch.set_default_dtype, torch.bfloat16),
    ],
    ids=["inference mode", "default device", "autocast", "default dtype"],
)
def test_a_runner_started_under_a_setting_is_exact_in_and_after_it(models, make_ops, setting):
    with setting():
        rig = Rig(models, make_ops())
        masks = rig.runner.allocate_host(1, 2)
    masks.fill(0)
    assert_steps_are_exact(models, rig, setting)


@EACH_OPS
def test_tf32_does_not_degrade_float32_and_is_reported_once(models, make_ops, caplog):
    rig = Rig(models, make_ops(), enforce_eager=True)
    with tf32(), LossyProducts():
        assert_steps_are_exact(models, rig)
    assert caplog.text.count("float32 matmul precision 'tf32'") == 1


def test_only_settings_that_touch_the_dtype_and_device_are_lossy():
    def lossy():
        return {
            (device, dtype)
            for device in ("cpu", "cuda")
            for dtype in ("float32", "float16", "bfloat16")
            if lossy_matmul_setting(torch.device(device), getattr(torch, dtype))
        }

    assert lossy() == set()
    with cublas("fp32_precision", "tf32"):
        assert lossy() == {("cuda", "float32")}
    with cublas("allow_fp16_accumulation", True):
        assert lossy() == {("cuda", "float16")}
