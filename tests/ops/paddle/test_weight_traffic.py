"""The bytes of weights that one layer of a decode step moves, and its operators, at real shapes.

`pytest -rP` prints the counts that docs/devices.md gives.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
import pytest

from conformance_tests.kit.scripts.script import Blocks, Seq
from fd_backends.contract import ModelSpec, QuantizedFormat, RunnerOptions, StepBatch
from fd_backends.kernels import kernels_of
from fd_backends.ops.packed_weights import WIDENED_ON_DEVICE
from fd_backends.ops.paddle.emulation.tensors import to_host
from fd_backends.ops.paddle.portable import quantized
from fd_backends.runner import OpsRunner
from tests.levels import CI, FULL_PADDLE
from tests.ops.paddle import hollow
from tests.ops.paddle.pretended_chips import make_ops
from tests.ops.paddle.recorded_graph import VIEWS, recording
from tests.ops.paddle.stand_ins import Chip, widen_missing_kernels
from tests.xpu.test_kernels import LISTED

pytestmark = [CI, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

TWO_LAYERS = {"num_hidden_layers": 2, "vocab_size": 64, "dtype": "bfloat16"}
ERNIE_21B = TWO_LAYERS | {
    "architectures": ["Ernie4_5_MoeForCausalLM"], "model_type": "ernie4_5_moe",
    "hidden_size": 2560, "num_attention_heads": 20, "num_key_value_heads": 4,
    "intermediate_size": 64, "moe_layer_start_index": 1, "moe_intermediate_size": 1536,
    "moe_num_experts": 64, "moe_k": 6, "moe_num_shared_experts": 2,
}  # fmt: skip
LLAMA_8B = TWO_LAYERS | {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 4096,
    "num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 14336,
}  # fmt: skip
AWQ = QuantizedFormat(codes="int4", group_size=128, scale_format="float16", has_zeros=True)


class Counts(NamedTuple):
    ratio: float
    """The bytes of the weights and of their copies, over those that the step needs."""
    bytes_a_weight: float
    """All that the quantized products move, with their partial results."""
    operators: int
    experts: int


@pytest.fixture
def second_layer(monkeypatch, tmp_path):
    """Loads a model in bfloat16, and returns a function that counts a step of so many rows."""

    def load(backend, config, mode=None, restate=lambda source: source, xpu_lacks=()):
        # Of the norms, XPU gets only what its kernel list has.
        lacking = {"fused_rms_norm_quant", "fused_rms_norm_ext", *xpu_lacks} - LISTED.keys()
        monkeypatch.setattr(Chip, "xpu_types", lambda _, name, __: name not in lacking)
        Chip(monkeypatch, ignores_scale=backend == "metax")
        widen_missing_kernels(monkeypatch)
        monkeypatch.setattr(quantized, "WIDENED_ON_HOST", WIDENED_ON_DEVICE)
        options = RunnerOptions(dtype="bfloat16", enforce_eager=True)
        runner = OpsRunner(ops := make_ops(backend, options), options)
        weights, select, used = hollow.with_hollow_weights(ops, restate), ops.select_experts, set()

        def evenly(x, *args):  # The hollow layers before the router leave it no values.
            ids, shares = select(x, *args)
            chosen = np.random.default_rng(0).random((x.shape[0], 64)).argsort()[:, :6]
            to_host(ids)[:] = chosen
            used.update(chosen.ravel())
            return ids, shares

        calls, products = [], []

        def noted(op):
            def call(*args):
                first, result = len(calls), op(*args)
                products.append(hollow.Product(args, result, calls[first:]))
                return result

            return call

        ops.select_experts = evenly
        for name in ("quantized_linear", "apply_quantized_experts"):
            setattr(ops, name, noted(getattr(ops, name)))
        runner.load_model(
            ModelSpec(
                folder=tmp_path,
                config=config,
                load_format="dummy",
                quantization=mode,
                block_size=64,
            )
        )
        kernels_of(ops).self_test_ops(["apply_experts"])
        runner.allocate_cache(1)
        runner.warm_up()
        hollow.skip_arithmetic(monkeypatch)

        def count(rows, part):
            """The bytes are those of the weights whose names start with `part`."""
            nonlocal calls
            layout = Blocks(64, 1).layout([Seq(f"S{n}", 9, blocks=[0])[8] for n in range(rows)])
            ids = np.zeros(rows, np.int32)
            used.clear()
            products.clear()
            with recording() as calls:
                runner.forward(StepBatch(token_ids=ids, layout=layout, sample_rows=ids[:0]))
            norms = [at for at, call in enumerate(calls) if "rms_norm" in call.name]
            layer = calls[norms[2] : norms[4]]
            sources, handles = zip(
                *(pair for name, pair in weights.items() if name.startswith(f"layers.1.{part}")),
                strict=True,
            )
            share = len(used) / 64 if used else 1
            values = share * sum(math.prod(one.shape) for one in sources)
            stored = share * sum(one.num_bytes for one in sources) if mode else 2 * values
            moved = hollow.weight_bytes_moved(layer, [*handles])
            own = [one for one in products if any(a is b for a in one.args for b in handles)]
            in_all = sum(map(hollow.all_bytes_moved, own))
            operators = len([call for call in layer if call.name not in VIEWS])
            print(
                f"{rows} rows: {moved / stored:.2f}x, {in_all / values:.2f} bytes a weight, "
                f"{operators} operators, {len(used)} experts"
            )
            return Counts(moved / stored, in_all / values, operators, len(used))

        return count

    return load


def rare(*values):
    return pytest.param(*values, marks=FULL_PADDLE)


@pytest.mark.parametrize(
    ("backend", "mode", "is_grouped"),
    [
        ("gpu-paddle", None, True),
        ("gpu-paddle", "wint4", True),
        ("metax", "wint8", True),
        ("xpu", "wint8", False),
        rare("gpu-paddle", "wint8", True),
        rare("metax", None, True),
        rare("metax", "wint4", True),
        rare("xpu", None, True),
        rare("xpu", None, False),
    ],
)
def test_the_experts_of_ernie_21b(second_layer, backend, mode, is_grouped):
    count = second_layer(backend, ERNIE_21B, mode, xpu_lacks=() if is_grouped else ["batched_gemm"])
    for rows, limit in ((64, 1.3), (1, 3.2)):
        ratio, _, operators, in_use = count(rows, "experts_")
        assert 1 <= ratio <= limit
        assert 25 < operators <= 40 + (0 if is_grouped else 4 * in_use)


def stored_as(format, *, desc_act=False):
    def restate(source):
        inputs = source.shape[-1]
        places = np.arange(inputs, dtype=np.int32)[::-1].copy() if desc_act else None
        groups = -(-inputs // format.group_size)
        return dataclasses.replace(source, format=format, num_groups=groups, places=places)

    return restate


@pytest.mark.parametrize(
    ("backend", "desc_act"), [("gpu-paddle", True), rare("metax", True), rare("metax", False)]
)
def test_llama_8b_with_zero_points(second_layer, backend, desc_act):
    count = second_layer(backend, LLAMA_8B, "wint4", stored_as(AWQ, desc_act=desc_act))
    for rows in (64, 1):
        ratio, _, operators, _ = count(rows, "")
        assert 1 <= ratio <= 1.3 and 12 < operators <= 30


FP8 = QuantizedFormat(codes="fp8", group_size=128, scale_format="float32")
INT4 = QuantizedFormat(codes="int4", group_size=32)


INT8 = dataclasses.replace(AWQ, codes="int8")
TARGET = 10


def check_bytes_a_weight(count, part, missed):
    """`missed` has the bytes at each number of rows that misses `TARGET`.

    Stock operators cannot meet it there. Reading 4-bit codes through a table moves 4.5 bytes, and
    FP8 7. The product moves 2, and the scales 4 or, on each group's results, 8 * rows / group_size.
    """
    found = {rows: count(rows, part).bytes_a_weight for rows in (1, 8, 32, 64)}
    assert min(found.values()) > 6
    assert {rows: round(one, 1) for rows, one in found.items() if one > TARGET} == missed


@pytest.mark.parametrize(
    ("backend", "format", "missed"),
    [
        ("xpu", AWQ, {64: 11.8}),
        ("gpu-paddle", FP8, {}),
        rare("xpu", FP8, {32: 11.3, 64: 13.5}),
        rare("xpu", INT4, {32: 11.1, 64: 11.2}),
        rare("xpu", INT8, {}),
        rare("gpu-paddle", INT4, {32: 11.1, 64: 11.2}),
    ],
    ids=lambda value: getattr(value, "codes", None),
)
def test_llama_8b_in_a_format_without_a_kernel(second_layer, backend, format, missed):
    check_bytes_a_weight(second_layer(backend, LLAMA_8B, "wint4", stored_as(format)), "", missed)


@FULL_PADDLE
@pytest.mark.parametrize(
    ("backend", "format", "missed"),
    [
        ("xpu", INT4, {}),
        ("xpu", FP8, {}),
        ("gpu-paddle", INT4, {8: 11.6, 32: 11.6, 64: 11.2}),
        ("gpu-paddle", FP8, {1: 11.1, 8: 15.7}),
    ],
    ids=lambda value: getattr(value, "codes", None),
)
def test_experts_in_a_format_without_a_kernel(second_layer, backend, format, missed):
    count = second_layer(backend, ERNIE_21B, "wint4", stored_as(format))
    check_bytes_a_weight(count, "experts_", missed)


def test_a_dense_layer_on_xpu_with_only_the_norm_that_its_kernel_list_has(second_layer):
    ratio, _, operators, _ = second_layer("xpu", LLAMA_8B)(64, "")
    assert ratio == 1 and operators <= 16
