"""Each op at the sizes where kernels break: long contexts, large steps and real models' shapes."""

import dataclasses

import numpy as np
import pytest

from conformance_tests.kit.cases.long_attention import LongContext
from conformance_tests.kit.cases.ops import angles, attend, far_block_script, noise, rope_options
from conformance_tests.kit.cases.sampling import crowd, high_ids, many_wide_rows
from conformance_tests.kit.cases.sizes import (
    HIDDEN_SIZES,
    MLP_WIDTHS,
    SHAPES,
    WINDOWS,
    large_cache_blocks,
)
from conformance_tests.kit.models.recipes import LARGEST_VOCAB_SIZE, VOCAB_SIZE
from conformance_tests.kit.references import sampling_checks
from conformance_tests.kit.scripts.script import Seq, ints
from fd_backends.contract import CacheShape
from fd_backends.kernels.limits import nearest

pytestmark = pytest.mark.size


def product(shadow, judge, inputs, outputs, row_counts, op="linear", biased=False):
    """Every dtype holds the weight exactly, so a product has only the errors of its sum."""
    values = np.random.default_rng([outputs, inputs]).integers(-96, 128, (outputs, inputs), np.int8)
    stored = (values / np.float32(1024)).astype("bfloat16")
    weight = shadow.weight("linear", stored, noise(outputs) if biased else None)
    for rows in row_counts:
        judge.scenario = f"{op} of [{rows:,}, {inputs:,}] by a weight of [{outputs:,}, {inputs:,}]"
        getattr(shadow, op)(shadow.activations(noise(rows, inputs)), weight)


def test_real_widths(shadow, judge):
    """The ops of a layer are right at the hidden sizes and MLP widths of published models."""
    attention_widths = {
        (shape.heads + share * shape.kv_heads) * shape.head_dim
        for shape in SHAPES.values()
        for share in (0, 2)
    }
    for width in sorted({*HIDDEN_SIZES, *MLP_WIDTHS, *attention_widths}):
        product(shadow, judge, width, 64, (1, 5, 33))
        product(shadow, judge, 32, width, (1, 17), biased=width in attention_widths)
    for width in MLP_WIDTHS:
        product(shadow, judge, 16, 2 * width, (2,))
        judge.scenario = f"[3, 2 x {width:,}]"
        shadow.gated_silu(shadow.activations(2 * noise(3, 2 * width)))
    for width in HIDDEN_SIZES:
        product(shadow, judge, width, 128, (1, 5), "logits")
        judge.scenario = f"rows of {width:,} values"
        ids, norm = shadow.upload([ints([4, 0, 2])])[0], shadow.weight("norm", 1 + noise(width) / 4)
        x = shadow.embed(ids, shadow.weight("embedding", noise(5, width, dtype="bfloat16")))
        shadow.add_rms_norm(x, shadow.take_rows(x, *shadow.upload([ints([1, 2, 0])])), norm, 1e-6)
        shadow.add_rms_norm(x, None, norm, 1e-6)


def test_large_matrix(shadow, judge):
    """`linear` is right with a weight of over 2^24 values, and with many rows at real widths."""
    product(shadow, judge, 4096, 4160, (1, 9))
    product(shadow, judge, 1024, 1088, (300,), biased=True)
    for inputs, outputs in ((4096, 96), (96, 4096), (18_944, 64)):
        product(shadow, judge, inputs, outputs, (70, 130, 520))
    judge.scenario = "520 rows of 4,096"
    x = shadow.activations(noise(520, 4096))
    shadow.gated_silu(
        shadow.add_rms_norm(x, x, shadow.weight("norm", 1 + noise(4096) / 4), 1e-6)[0]
    )


@pytest.mark.parametrize("model", SHAPES)
def test_real_heads(shadow, judge, model):
    """`rope` and `attention` are right with the heads of a published model."""
    shape = SHAPES[model]
    heads = shape.heads, shape.kv_heads, shape.head_dim
    count = int(shape.head_dim * shape.rotary_share) // 2
    rope = rope_options(
        shadow,
        *heads,
        normed=shape.recipe == "qwen3",
        interleaved=shape.recipe.startswith(("glm", "ernie")),
    )
    judge.scenario = f"{shape.heads} query and {shape.kv_heads} key heads of {shape.head_dim}"
    qkv = noise(3, (shape.heads + 2 * shape.kv_heads) * shape.head_dim)
    shadow.rope(shadow.activations(qkv), angles(shadow, [1, 700, 40_000], count), rope)
    a, b = Seq("A", 69 if shape.kv_heads < 32 else 21), Seq("B", 7)
    script = [[a[:-4], b[:5]], [b[5], a[-4:-1]], [a[a.length - 1], b[6]]]
    rotation = (rope, count) if shadow.fuses("rope_attention") else None
    attend(shadow, judge, script, *heads, rotation=rotation)


def test_long_context(subject, shadow):
    """Past 16,384 positions, attention still finds chosen keys, wherever they lie."""
    length = subject.sizes.context
    context = LongContext(shadow, length, group=4, kv_heads=2, dim=128)
    for size in (4096, length):
        context.check(size)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(64, 8, 128), (4, 2, 256), (6, 2, 80)])
def test_long_context_with_other_heads(shadow, heads, kv_heads, dim):
    """Attention is right past 4,096 positions with many heads, and with large or odd ones."""
    LongContext(shadow, 4200, heads // kv_heads, kv_heads, dim).check(4200)


def test_long_contexts_in_a_large_batch(shadow):
    """Attention is right when hundreds of long sequences decode at once."""
    context = LongContext(shadow, 2100, group=2, kv_heads=1, dim=64)
    for sequences in (65, 290):
        context.check(2100, sequences=sequences)


def test_very_long_context(subject, shadow):
    """Attention is right past 65,536 positions, which 16 bits cannot count."""
    length = subject.sizes.sparse_context
    LongContext(shadow, length, group=2, kv_heads=1, dim=64).check(length)


def test_long_context_in_a_window(shadow):
    """A window of a real size holds its first key, and not the one before."""
    context = LongContext(shadow, 2 * max(WINDOWS) + 77, group=2, kv_heads=2, dim=64)
    for window in WINDOWS:
        context.check(max(2 * window, 4096) + 77, window)


def test_large_step(subject, shadow, judge):
    """Every row of a step of over 8,192 is right, in each op of a layer."""
    rows, width = subject.sizes.step_rows, 64
    judge.scenario = f"{rows:,} rows of {width}"
    order = np.random.default_rng(0).permutation(rows).astype(np.int32)
    ids, places, sources = shadow.upload(
        [order, np.arange(1, rows, 2, np.int32), order[1::2].copy()]
    )
    x = shadow.embed(ids, shadow.weight("embedding", noise(rows, width, dtype="bfloat16")))
    norm = shadow.weight("norm", 1 + noise(width) / 4)
    shadow.add_rms_norm(x, shadow.take_rows(x, ids), norm, 1e-5)
    shadow.gated_silu(x)
    shadow.carry_tokens(ids, places, ids, sources)
    rope = rope_options(shadow, 2, 1, 16, normed=True)
    shadow.rope(x, angles(shadow, range(rows), 8), rope)
    shadow.rope(x, angles(shadow, range(rows), 8), dataclasses.replace(rope, norm=None))
    product(shadow, judge, width, 72, (rows,), biased=True)
    product(shadow, judge, width, 72, (subject.sizes.sequences,), "logits")


def test_large_step_in_attention(subject, shadow, judge):
    """Attention is right on every row of over 8,192, be they one prompt's or many sequences'."""
    rows, count = subject.sizes.step_rows, subject.sizes.sequences
    long = Seq("long", rows // 2)
    seqs = [Seq(f"S{number}", 131 + number) for number in range(rows // 2 // 131)]
    attend(
        shadow,
        judge,
        [[long[:-1], *(seq[:-1] for seq in seqs)], [seq[seq.length - 1] for seq in (long, *seqs)]],
        nearest(1, shadow.aim.group_sizes),
        1,
    )
    seqs = [Seq(f"S{number}", 2, [0, 0, 0]) for number in range(count)]
    attend(
        shadow,
        judge,
        [[seq[at] for seq in seqs] for at in (0, 1)],
        kv_heads=1,
        num_blocks=2 * count,
    )


def test_large_cache(subject, shadow, judge):
    """Blocks all over a cache of more than 2^17 slots each keep their own keys and values."""
    size, dim = subject.block_size, nearest(16, shadow.aim.head_dims)
    shape = CacheShape(block_size=size, num_kv_heads=1, head_dim=dim)
    block_bytes, free = shadow.cache_block_bytes(shape), shadow.free_memory().num_bytes
    blocks = large_cache_blocks(subject.sizes, size, block_bytes, free)
    attend(shadow, judge, far_block_script(size, blocks), kv_heads=1, dim=dim, num_blocks=blocks)


def test_largest_vocabulary(shadow, judge):
    """`embed`, `logits` and the sampling ops reach each of 262,144 ids."""
    size = LARGEST_VOCAB_SIZE
    judge.scenario = f"a tied embedding of [{size:,}, 16]"
    table = shadow.weight("tied_embedding", noise(size, 16, dtype="bfloat16"))
    [ids] = shadow.upload([ints([size - 1, 2**17, 2**16 + 1])])
    shadow.logits(shadow.embed(ids, table), table)
    sampling_checks.check_ops(shadow, list(high_ids(size)))
    sampling_checks.check_ops(shadow, many_wide_rows(size))


def test_many_sampled_rows(subject, shadow):
    """Each of over 1,024 sampled rows gets its own edits, settings and scores."""
    sampling_checks.check_ops(shadow, crowd(VOCAB_SIZE, subject.sizes.sequences))


@pytest.mark.thorough
@pytest.mark.parametrize("model", SHAPES)
def test_real_layer(shadow, judge, model):
    """`linear` is right on each whole weight of a published model's layer."""
    shape = SHAPES[model]
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    for inputs, outputs in (
        (shape.hidden, queries + 2 * keys),
        (queries, shape.hidden),
        (shape.hidden, 2 * shape.intermediate),
        (shape.intermediate, shape.hidden),
    ):
        product(shadow, judge, inputs, outputs, (1, 16, 261))
