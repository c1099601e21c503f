"""What a step launches and moves at a real size, counted from Paddle's operators."""

import numpy as np
import pytest

from conformance_tests.kit.models.recipes import MOE_RECIPES, RECIPES
from conformance_tests.kit.scripts import plans
from conformance_tests.kit.scripts.script import Blocks, Seq
from fd_backends.contract import ModelSpec, RunnerOptions, SamplingPlan, StepBatch
from fd_backends.ops.paddle.emulation import attention
from fd_backends.runner import OpsRunner
from tests.levels import CI, FULL_PADDLE
from tests.ops.paddle.hollow import size
from tests.ops.paddle.pretended_chips import make_ops
from tests.ops.paddle.recorded_graph import VIEWS, recording
from tests.ops.paddle.stand_ins import Chip, widen_missing_kernels

SEQUENCES, CONTEXT, KV_HEADS, DIM = 64, 2048, 8, 128
SLOT_BYTES = 2 * KV_HEADS * DIM * 2
KV_BYTES = SEQUENCES * CONTEXT * SLOT_BYTES


def moved(call):
    """The bytes that an operator reads and writes. One that indexes touches only those rows."""
    name, args = call.name, call.args
    if name in ("index_select", "gather"):
        return 2 * size(call.result) + size(args[1])
    if name in ("scatter_", "index_put_", "__setitem__"):
        return 2 * size(args[2]) + size(args[1])
    if name == "flash_attn_unpadded":
        return 2 * size(args[0]) + int(args[4][-1]) * SLOT_BYTES
    if name == "_run_custom_op":
        return 2 * size(args[1]) + int(args[6].sum()) * SLOT_BYTES
    if name == "block_multihead_attention":
        return 2 * size(args[0]) + int((args[4] + 1).sum()) * SLOT_BYTES
    return 0 if name in VIEWS else size(args) + size(call.result)


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Starts a backend in bfloat16. Attention then skips its arithmetic."""

    def runner_for(backend, recipe, block_size, layers, num_blocks):
        chip = Chip(monkeypatch, ignores_scale=backend == "metax")
        widen_missing_kernels(monkeypatch)
        options = RunnerOptions(dtype="bfloat16")
        runner = OpsRunner(make_ops(backend, options), options)
        for name in ("as_flash", "as_block_attention"):
            monkeypatch.setattr(attention, name, lambda queries, *_: queries)
        if isinstance(recipe, str):
            recipe = RECIPES[recipe].with_heads(32, KV_HEADS, DIM)
        config = recipe.config | {"num_hidden_layers": layers}
        spec = ModelSpec(folder=tmp_path, config=config, load_format="dummy", block_size=block_size)
        runner.load_model(spec)
        runner.allocate_cache(num_blocks)
        return runner, chip

    return runner_for


def step(runner, layout):
    rows = layout.query_starts[1:] - 1
    batch = StepBatch(token_ids=np.zeros_like(layout.positions), layout=layout, sample_rows=rows)
    handle = runner.forward(batch)
    runner.sample(handle, SamplingPlan(draw=plans.draw_settings(len(rows), 300)))
    runner.collect(handle)


def one_layer(calls):
    """The operators from the second layer's first product to the third's, or to the head's."""
    products = [number for number, call in enumerate(calls) if call.name == "matmul"]
    return calls[products[4] : products[8]]


@pytest.mark.parametrize(
    ("backend", "recipe", "block_size", "traffic"),
    [
        ("metax", "qwen3", 64, 1.2),
        ("gpu-paddle", "qwen3", 64, 1.2),
        pytest.param("xpu", "qwen3", 16, 3.5, marks=CI),
        pytest.param("metax", "llama", 16, 3.5, marks=FULL_PADDLE),
        pytest.param("gpu-paddle", "llama", 16, 3.5, marks=FULL_PADDLE),
    ],
)
def test_a_decode_step_of_64_long_sequences(start, backend, recipe, block_size, traffic):
    """Qwen3 has the most operators, with its head norms. Blocks of 16 suit no paged kernel."""
    runner, chip = start(backend, recipe, block_size, 3, CONTEXT // block_size)
    blocks = list(range(CONTEXT // block_size))  # Sharing them saves memory, and changes no count.
    seqs = [Seq(f"S{number}", CONTEXT, blocks=blocks) for number in range(SEQUENCES)]
    layout = Blocks(block_size, len(blocks)).layout([seq[CONTEXT - 1] for seq in seqs])
    if backend == "xpu":
        runner.warm_up()
        with recording() as calls:
            step(runner, layout)
    else:
        step(runner, layout)
        calls = chip.graphs[-1].calls
        assert runner.graph_replays == chip.graphs[-1].replays == 1
    layer = one_layer(calls)
    assert len([call for call in layer if call.name not in VIEWS]) <= 16
    assert 1 < sum(map(moved, layer)) / KV_BYTES <= traffic


@pytest.mark.parametrize("backend", ["metax", "gpu-paddle", "xpu"])
def test_a_layer_makes_one_call_for_all_prefills_and_one_for_all_decoding_rows(start, backend):
    runner, chip = start(backend, "llama", 64, 1, 40)
    a, b, c, d, e = (Seq(name, 90) for name in "ABCDE")
    blocks = Blocks(64, 40)
    chip.launched.clear()
    step(runner, blocks.layout([a[:9], b[:70], c[:3]]))
    step(runner, blocks.layout([a[9:40], b[70], d[:20], c[3], e[0]]))
    decode = {"metax": "flash_attn_kvcache", "gpu-paddle": "block_multihead_attention"}
    assert [name for name, _ in chip.launched if "att" in name] == [
        "flash_attn_unpadded",
        decode.get(backend, "flash_attn_unpadded"),
        "flash_attn_unpadded",
    ]


@pytest.mark.parametrize("backend", ["gpu-paddle", pytest.param("xpu", marks=FULL_PADDLE)])
@pytest.mark.parametrize(
    ("recipe", "layers"),
    [(MOE_RECIPES["deepseek-v3"], 1), (RECIPES["gemma4"], 5)],
    ids=["deepseek-v3", "gemma4"],
)
@CI
def test_latent_and_shared_caches_decode_with_as_many_operators_for_any_batch(
    start, backend, recipe, layers
):
    runner, chip = start(backend, recipe, 64, layers, 8)
    counts = []
    for rows in (8, 8, 32):  # The first step also does what is done only once.
        seqs = [Seq(f"S{number}", 100, blocks=[0, 1]) for number in range(rows)]
        layout = Blocks(64, 2).layout([seq[99] for seq in seqs])
        others = (layout,) * (len(runner._info.cache_groups) - 1)
        ids, last = np.zeros_like(layout.positions), layout.query_starts[:-1]
        batch = StepBatch(token_ids=ids, layout=layout, other_layouts=others, sample_rows=last)
        if backend == "xpu":
            with recording() as calls:
                runner.forward(batch)
        else:
            runner.forward(batch)
            calls = chip.graphs[-1].calls
        counts.append(len(calls))
    assert counts[1] == counts[2] > 20
    assert runner.graph_replays == (0 if backend == "xpu" else 3)
