"""A check's docstring is the rule that it holds a backend to. `shadow` compares every call."""

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np
import pytest

from conformance_tests.kit.cases.ops import angles, attend, noise, rope_options, run_table_cases
from conformance_tests.kit.scripts.script import Seq, ints
from conformance_tests.kit.tolerances import TOLERANCES
from fd_backends.contract import Activation, CacheShape, Feature, HeadNorm, RopeOptions
from fd_backends.kernels.implementations import lacks
from fd_backends.kernels.limits import nearest

FORMATS = ("float32", "bfloat16", "float16")


def test_transfers(shadow, judge):
    """`upload` and `download` keep every bit, and each makes a copy."""
    arrays = [noise(3, 37), noise(5), ints([[0, -1, 2**31 - 1], [2**24 + 1, 7, 9]]), ints([])]
    expected = [array.copy() for array in arrays]
    judge.scenario = "upload four arrays and overwrite them; download twice, overwriting the first"
    tensors = shadow.upload(arrays)
    shadow.download(tensors)()  # A copy to the device need not block.
    for array in arrays:
        array.fill(2)
    for _ in range(2):
        for actual, wanted in zip(shadow.download(tensors)(), expected, strict=True):
            judge.equal("the downloaded type", actual.dtype, wanted.dtype)
            judge.same_bits("the download", actual, wanted)
            if actual.flags.writeable:
                actual.fill(1)


def test_take_rows(shadow, judge):
    """`take_rows` gives the named rows in the given order, repeats included."""
    for rows in ([0], [6, 0, 3, 3], list(range(7)) * 40):
        judge.scenario = f"{len(rows)} rows of 7, from {rows[:4]}"
        shadow.take_rows(shadow.activations(noise(7, 37)), *shadow.upload([ints(rows)]))


def test_carry_tokens(shadow, judge):
    """`carry_tokens` puts drawn tokens into a copy of the ids, and a failed draw as 0."""
    judge.scenario = "ids [5, 6, 7, 8]; rows [0, 2, 3] take draws [2, 0, 1] of [70000, -1, -2]"
    shadow.carry_tokens(
        *shadow.upload(
            [ints([5, 6, 7, 8]), ints([0, 2, 3]), ints([70000, -1, -2]), ints([2, 0, 1])]
        )
    )


@pytest.mark.parametrize("stored", FORMATS)
def test_embed(shadow, judge, stored):
    """`embed` gives the embedding's rows, whether or not it is tied to the head."""
    for role in ("embedding", "tied_embedding"):
        for vocab, width in ((3, 8), (331, 37), (70_001, 16)):
            judge.scenario = f"a {stored} {role} of [{vocab}, {width}]"
            [ids] = shadow.upload([ints([vocab - 1, 0, 1, 1, vocab // 2])])
            shadow.embed(ids, shadow.weight(role, noise(vocab, width, dtype=stored)))


@pytest.mark.parametrize("stored", FORMATS)
def test_linear(shadow, judge, stored):
    """`linear` is `x @ weight.T + bias`, at every size, in the precision of the declared dtype."""
    for outputs, inputs, biased in (
        (1, 8, False),
        (33, 37, True),
        (200, 576, False),
        (72, 1539, True),
    ):
        weight = shadow.weight(
            "linear", noise(outputs, inputs, dtype=stored), 9 * noise(outputs) if biased else None
        )
        for rows in (1, 2, 3, 16, 29, 257):
            judge.scenario = (
                f"[{rows}, {inputs}] by a {stored} weight of [{outputs}, "
                f"{inputs}]{', with a bias' * biased}"
            )
            shadow.linear(shadow.activations(noise(rows, inputs)), weight)


def test_logits(shadow, judge):
    """`logits` multiplies by the head or the tied embedding."""
    for role in ("linear", "tied_embedding"):
        weight = shadow.weight(role, noise(1003, 64, dtype="bfloat16"))
        for rows in (1, 18):
            judge.scenario = f"{rows} rows by a {role} weight of [1003, 64]"
            shadow.logits(shadow.activations(noise(rows, 64)), weight)


def test_add_rms_norm(shadow, judge):
    """`add_rms_norm` returns the normalised sum and the sum, with eps inside a float32 root."""
    for rows, width, size in (
        (1, 8, 1),
        (3, 37, 1),
        (5, 576, 1),
        (2, 4099, 1),
        (260, 64, 1),
        (2, 64, 0.003),
        (2, 64, 900),
    ):
        weight = shadow.weight("norm", 1 + noise(width) / 4)
        x, residual = (shadow.activations(part) for part in size * (0.5 + noise(2, rows, width)))
        for added in (None, residual):
            judge.scenario = (
                f"[{rows}, {width}] of size {size}, eps 1e-5, "
                f"{'without' if added is None else 'with'} a residual"
            )
            shadow.add_rms_norm(x, added, weight, 1e-5)


def test_gated_silu(shadow, judge):
    """`gated_silu` is `silu(gate) * up`, with the gate first, and stays finite for large gates."""
    for rows, width, size in ((1, 4, 1), (3, 37, 2), (260, 104, 2), (2, 1536, 2), (2, 37, 70)):
        judge.scenario = f"[{rows}, 2 x {width}] of size {size}"
        shadow.gated_silu(shadow.activations(size * noise(rows, 2 * width)))


def test_rope_angles(shadow, judge):
    """`rope_angles` gives scaled cosines and then sines, in float32, at long positions too."""
    for positions, count, scale in (
        ([0, 1], 4, 1.0),
        ([9, 257, 3, 2049], 20, 1.2),
        ([8191, 131_071], 64, 1.0),
    ):
        judge.scenario = f"positions {positions}, {count} frequencies, scale {scale}"
        angles(shadow, positions, count, scale)


def rotations(shadow, judge, pairing):
    """Yields the options of each case, and its number of angles."""
    for heads, kv_heads, dim, count, normed in (
        (1, 1, 16, 8, False),
        (9, 3, 64, 32, False),
        (4, 2, 128, 32, False),
        (3, 1, 80, 40, True),
        (4, 4, 128, 64, True),
    ):
        judge.scenario = (
            f"{heads} query and {kv_heads} key heads of {dim}, "
            f"{count} angles{', with head norms' * normed}"
        )
        weights = [shadow.weight("norm", part) for part in 1 + noise(2, dim) / 2]
        norm = HeadNorm(query=weights[0], key=weights[1], eps=0.01) if normed else None
        options = RopeOptions(
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_dim=dim,
            interleaved=pairing == "interleaved",
            norm=norm,
        )
        yield options, count


@pytest.mark.parametrize("pairing", ["halves", "interleaved"])
def test_rope(shadow, judge, pairing):
    """`rope` turns the stated pairs of query and key heads, after their norms, and no value."""
    for options, count in rotations(shadow, judge, pairing):
        width = (options.num_heads + 2 * options.num_kv_heads) * options.head_dim
        qkv = shadow.activations(noise(5, width))
        shadow.rope(qkv, angles(shadow, [3, 4, 0, 700, 31], count), options)


def test_attention_is_causal(shadow, judge):
    """A row attends to its own position and the earlier ones, whatever unused slots hold."""
    a = Seq("A", 40)
    attend(shadow, judge, [[a[:2]], [a[2]], [a[3:35]], [a[35]]], heads=1, kv_heads=1)
    attend(shadow, judge, [[a[:2]], [a[2]], [a[3:35]], [a[35]]])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"),
    [(4, 2, 16), (9, 3, 64), (2, 2, 80), (7, 1, 96), (16, 2, 128), (2, 1, 256)],
)
def test_attention_heads(shadow, judge, heads, kv_heads, dim):
    """Query head h reads key and value head `h // group`, at real head sizes, in ragged batches."""
    a, b, c = Seq("A", 50), Seq("B", 20), Seq("C", 36)
    script = [
        [a[:17], b[:16]],
        [b[16], c[:33], a[17]],
        [c[33], a[18:49], b[17]],
        [a[49], b[18], c[34]],
    ]
    attend(shadow, judge, script, heads, kv_heads, dim)


def test_attention_large_scores(shadow, judge):
    """Scores whose exponential would overflow give finite, right results."""
    a = Seq("A", 21)
    attend(shadow, judge, [[a[:20]], [a[20]]], sharp=True)


def test_attention_window(shadow, judge):
    """With a sliding window of w, a row sees its last w positions."""
    a, b = Seq("A", 302), Seq("B", 30)
    for window in (5, 1, 16, 270):
        attend(
            shadow,
            judge,
            [[b[:9]], [b[9], a[:290]], [a[290], b[10:29]], [a[291:301], b[29]], [a[301]]],
            window=window,
        )
    for dim in (64, 128):  # A backend may keep its kernel for real head sizes.
        attend(shadow, judge, [[b[:20]], [b[20]], [b[21:29]], [b[29]]], dim=dim, window=7)


def attend_over_spans(shadow, judge, **options):
    """Prefill and decode past 256 keys, where kernels split them, without and with a window."""
    a, b = Seq("A", 303), Seq("B", 12)
    script = [[b[:9]], [b[9], a[:290]], [a[290], b[10]], [a[291:301], b[11]], [a[301]]]
    for window in (None, 5):
        attend(shadow, judge, script, window=window, **options)
    attend(shadow, judge, [[b[:9]], [b[9]]], sharp=True, **options)


def test_attention_soft_cap(shadow, judge):
    """A soft cap bounds each score after its scale and before its mask."""
    shadow.require_options("soft_cap")
    for cap in (2.0, 50.0):
        attend_over_spans(shadow, judge, soft_cap=cap)


def test_attention_sinks(shadow, judge):
    """Each head's sink joins its softmax once, neither scaled nor capped, however large it is."""
    shadow.require_options("sinks")
    heads = 2 * nearest(2, shadow.aim.group_sizes)
    logits = np.resize(np.array([5, 1, -3, 100], np.float32), heads) + noise(heads) / 4
    sinks = shadow.weight("parameter", logits)
    attend_over_spans(shadow, judge, heads=heads, sinks=sinks)
    shadow.require_options("sinks", "soft_cap")
    a = Seq("A", 21)
    attend(shadow, judge, [[a[:20]], [a[20]]], heads, sinks=sinks, soft_cap=2.0)


def test_attention_latent(shadow, judge):
    """In latent attention a value is a part of its key too, and the cache holds it once."""
    shadow.require_options("latent_dim")
    attend_over_spans(shadow, judge, heads=3, kv_heads=1, latent_dim=40)
    a, b = Seq("A", 40), Seq("B", 6)
    script = [[a[:37], b[:4]], [b[4], a[37:39]], [a[39], b[5]]]
    for heads in (16, 40):  # DeepSeek's sizes, with fewer and more heads than most tiles have.
        attend(shadow, judge, script, heads, kv_heads=1, dim=64, latent_dim=512)
    sizes = {"block_size": shadow.block_size, "num_kv_heads": 1}
    latent, twice = (
        shadow.cache_block_bytes(shape)
        for shape in (
            CacheShape(**sizes, head_dim=64, latent_dim=512),
            CacheShape(**sizes, head_dim=512),
        )
    )
    judge.require(latent < twice, "a latent block's bytes", f"fewer than {twice:,}", latent)


def test_attention_options_combine(shadow, judge):
    """Latent attention takes a cap, sinks and a window together."""
    shadow.require_options("latent_dim", "sinks", "soft_cap")
    a, sinks = Seq("A", 21), shadow.weight("parameter", noise(4))
    options = {"latent_dim": 32, "sinks": sinks, "soft_cap": 2.0}
    attend(shadow, judge, [[a[:20]], [a[20]]], 4, window=7, **options)


@pytest.mark.size
def test_attention_long(shadow, judge):
    """Attention is right over long contexts, in prefill and in decode."""
    a, b = Seq("A", 1100), Seq("B", 258)
    attend(shadow, judge, [[a[:513], b[:255]], [b[255], a[513:1098]], [a[1098], b[256]], [a[1099]]])


def test_attention_skips_slot_minus_one(subject, shadow, judge):
    """A row with the slot -1 writes nothing, and reads its position's key from the cache."""
    shared = 2 * subject.block_span
    last = 3 + sum(-(-length // subject.block_size) for length in (shared + 1, shared + 2))
    a = Seq("A", shared + 1, blocks=[0, last])  # The cache's two ends, where -1 might land.
    b = Seq("B", shared + 2, shares=a, shared=shared)
    attend(shadow, judge, [[a[:shared]], [b[shared - 1]], [b[shared - 12 :]], [a[shared]]])


@pytest.mark.parametrize("pairing", ["halves", "interleaved"])
def test_rope_attention(subject, shadow, judge, pairing):
    """A fused `rope_attention` gives what `rope` and then `attention` give."""
    if not shadow.fuses("rope_attention"):
        pytest.skip("it is not overridden")
    for rotation in rotations(shadow, judge, pairing):
        n, rope = subject.block_span, rotation[0]
        a = Seq("A", n + 3)
        b = Seq("B", n + 2, shares=a, shared=n)
        script = [[a[: n + 1]], [b[n - 1 : n + 1], a[n + 1]], [a[n + 2], b[n + 1]]]
        heads = rope.num_heads, rope.num_kv_heads, rope.head_dim
        attend(shadow, judge, script, *heads, rotation=rotation)


def test_capped_logits(shadow, judge):
    """`activate` keeps logits in float32, whatever type the backend computes in."""
    judge.scenario = "30 * tanh(x / 30) of float32 logits [3, 331]"
    logits = 20 * noise(3, 331)
    cap = Activation(function="tanh", input_scale=1 / 30, output_scale=30.0)
    capped = shadow.host(shadow.activate(*shadow.upload([logits]), cap))
    judge.close("the result", capped, 30 * np.tanh(logits / 30), TOLERANCES["float32"].op, 30)


def test_deterministic_ops(subject, judge):
    """With `deterministic`, `linear` and `attention` are still right, over long contexts too."""
    subject.require(Feature.DETERMINISTIC)
    subject.ask_for_invariance()
    shadow = subject.shadow()
    test_linear(shadow, judge, "bfloat16")
    test_logits(shadow, judge)
    if not lacks(shadow.ops, "linear_per_head"):
        run_table_cases(shadow, "linear_per_head", 3, 37)
    test_attention_long(shadow, judge)
    a = Seq("A", 603)
    attend(shadow, judge, [[a[:600]], [a[600]], [a[601:603]]], 2, 1, 128, window=70)


def test_outliers(subject, shadow, judge):
    """A few values may be thousands of times the others, as in real models, and harm none."""
    peak, width = subject.outlier_peak, 1024
    x = noise(6, width)
    x[::2, [5, 700, 1023]] = peak, -peak / 4, peak / 16
    judge.scenario = f"[6, {width}], where three values of every other row reach up to {peak:g}"
    tensor = shadow.activations(x)
    for residual in (None, tensor):
        shadow.add_rms_norm(tensor, residual, shadow.weight("norm", 1 + noise(width) / 4), 1e-6)
    for damping in (1, 1 / 1024):  # The weights of an outlier's channel are often small.
        values = noise(64, width) / 8
        values[:, [5, 700, 1023]] *= damping
        shadow.linear(tensor, shadow.weight("linear", values.astype("bfloat16")))
        shadow.logits(tensor, shadow.weight("linear", values.astype("bfloat16")))
    x[:, 5], x[:, 6], x[:, width // 2 + 5], x[:, 700 - width // 2] = 400, -400, peak / 400, 1
    x[:, 1023 - width // 2] = 1
    shadow.gated_silu(shadow.activations(x))
    for normed in (False, True):
        rope = rope_options(shadow, 4, 2, 128, normed=normed)
        shadow.rope(tensor, angles(shadow, [0, 1, 2, 50, 900, 31], 64), rope)

    def with_outliers(heads):
        """Keys have one large channel that the queries hardly use, and values have another."""
        heads[:, :-4, 3] /= 256
        heads[:, -4:-2, 3] *= 256
        heads[::3, -2:, 9] *= peak / 5

    a = Seq("A", 40)
    attend(
        shadow,
        judge,
        [[a[:38]], [a[38]], [a[39]]],
        dim=nearest(64, shadow.aim.head_dims),
        edit=with_outliers,
    )
