"""Whole models at the sizes where chips break. A backend without `Ops` is checked only here."""

import dataclasses
import itertools

import pytest

from conformance_tests.kit.cases.ops import far_block_script
from conformance_tests.kit.cases.sampling import crowd, high_ids, many_wide_rows
from conformance_tests.kit.cases.sizes import (
    HIDDEN_SIZES,
    LONG_HEADS,
    ODD_HEAD_DIMS,
    SHAPES,
    THOROUGH,
    WINDOWS,
    landmarks,
    large_cache_blocks,
)
from conformance_tests.kit.models import crafted
from conformance_tests.kit.models.recipes import LARGEST_VOCAB_SIZE, RECIPES
from conformance_tests.kit.references import sampling_checks
from conformance_tests.kit.scripts.driver import Driver
from conformance_tests.kit.scripts.play_and_shrink import play, play_briefly
from conformance_tests.kit.scripts.recorded_run import check_same_rows
from conformance_tests.kit.scripts.script import Seq, ints
from fd_backends.contract import LogitEdits

pytestmark = pytest.mark.size


def with_shape(subject, model, hidden):
    """One layer with a published model's heads and MLP, in the family that is most like it."""
    shape = SHAPES[model]
    recipe = RECIPES[shape.recipe]
    if recipe.architecture not in subject.architectures:
        recipe = subject.recipe
    rotary = {"partial_rotary_factor": shape.rotary_share}
    recipe = recipe.with_heads(shape.heads, shape.kv_heads, shape.head_dim, hidden).one_layer(
        f"{model}-{hidden}",
        intermediate_size=shape.intermediate,
        **rotary if "partial_rotary_factor" in recipe.config else {},
    )
    return recipe.with_window(None)


@pytest.mark.parametrize("model", SHAPES)
def test_real_heads(subject, model):
    """A layer with the heads and the MLP width of a published model is right."""
    a, b = Seq("A", 21), Seq("B", 7)
    script = [[a[:17], b[:5]], [b[5], a[17:20]], [a[20], b[6]]]
    play_briefly(subject, with_shape(subject, model, 32), script)


@pytest.mark.parametrize("dim", ODD_HEAD_DIMS)
def test_head_size(subject, dim):
    """A head size that is no power of two is neither cut short nor scaled as if it were padded."""
    play_briefly(subject, subject.recipe.with_heads(6, 2, dim).one_layer("odd"))


def test_stated_head_sizes(subject):
    """Each head size that the backend's limits name is right."""
    if not (dims := subject.backend.capabilities.limits.head_dims):
        pytest.skip("no limit on head sizes is stated")
    for dim in dims:
        play_briefly(subject, subject.recipe.with_heads(4, 2, dim).one_layer("stated"))


def test_real_widths(subject):
    """A model is right at each hidden size of published models, and at their experts' widths."""
    experts = sorted({shape.expert for shape in SHAPES.values() if shape.expert})
    widths = [(hidden, 104) for hidden in HIDDEN_SIZES] + [(64, expert) for expert in experts]
    heads = subject.recipe.heads
    for hidden, inner in widths:
        recipe = subject.recipe.one_layer(
            f"{hidden}-{inner}",
            hidden_size=hidden + -hidden % heads[0],
            head_dim=heads[2],
            intermediate_size=inner,
        )
        a = Seq("A", 35)
        play_briefly(subject, recipe, [[a[:34]], [a[34]]])


def test_large_matrix(subject):
    """A layer is right with a weight of over 2^24 values, on few rows and on hundreds."""
    heads, _, dim = subject.recipe.heads
    sizes = {"hidden_size": 4096 + -4096 % heads, "intermediate_size": 2112, "head_dim": dim}
    a = Seq("A", 200)
    play_briefly(
        subject, subject.recipe.one_layer("large", **sizes), [[a[:134]], [a[134:199]], [a[199]]]
    )


def test_many_layers(subject):
    """Each of 96 layers has its own weights and its own cache."""
    a = Seq("A", 36)
    play_briefly(subject, crafted.deep_model(subject.recipe, 96), [[a[:34]], [a[34]], [a[35]]])


def needle_recipe(subject, positions, heads=None, window=None, **options):
    """Without `heads`, it has the nearest to the usual ones that the backend's kernel takes."""
    recipe = subject.recipe
    if window:
        families = map(subject.family, ("mistral", "qwen2", "qwen3"))
        if not (runnable := [one for one in families if one.architecture in subject.architectures]):
            pytest.skip("the backend runs no family that has a sliding window")
        recipe = runnable[0]
    recipe = recipe.with_heads(*heads) if heads else subject.aimed(recipe.with_heads(2, 1, 128))
    return crafted.needle_model(recipe.with_window(window), positions, **options)


def find_needles(subject, context, heads=None, num_followers=16):
    """Prefill a long sequence. Followers then share its blocks, and each decodes one probe."""
    size, probes = subject.block_size, len(crafted.PROBES)
    slots_each = -(-probes // size) * size
    slots = subject.capped("max_cache_slots", 1 << 30)
    num_followers = min(num_followers, slots // 2 // slots_each)
    length = subject.capped("max_model_len", min(context, slots - num_followers * slots_each))
    shared = (length - 2 * probes - 3) // size * size
    if shared < 2 * len(crafted.NEEDLES):
        pytest.skip("the backend's stated limits leave no room for a long context")
    placed = dict(zip(landmarks(shared, len(crafted.NEEDLES)), crafted.NEEDLES, strict=True))
    for first in (shared, length - probes - 3):  # The last three rows attend to all keys alike.
        placed |= dict(enumerate(crafted.PROBES, first))
    checked = {*range(shared, shared + probes), *range(length - probes - 3, length)}
    checked |= {at + 1 for at in placed if at < shared}

    rows = min(subject.sizes.step_rows, subject.capped("max_num_batched_tokens", length))
    cuts = [*range(0, length - 3, rows), length - 3]
    checked |= {at for cut in cuts for at in (cut - 1, cut) if at >= 0}
    a = Seq("A", length, crafted.haystack(length, placed), checked=tuple(sorted(checked)))
    followers = [
        dataclasses.replace(
            a, name=f"F{n}", length=shared + n % probes + 1, shares=a, shared=shared
        )
        for n in range(num_followers)
    ]
    script = [
        *([a[start:end]] for start, end in itertools.pairwise(cuts)),
        [a[length - 3], *(seq[shared:-1].only() for seq in followers if seq.length > shared + 1)],
        [*(seq[seq.length - 1].only(draws=1) for seq in followers), a[length - 2]],
        [a[length - 1]],
    ]
    play(subject, script, subject.model_of(needle_recipe(subject, length, heads)), warm_up=False)


def test_long_context(subject):
    """Past 16,384 positions, prefill and decode still find chosen keys, wherever they lie."""
    find_needles(subject, subject.sizes.context)


@pytest.mark.parametrize("heads", LONG_HEADS, ids=lambda heads: "-".join(map(str, heads)))
def test_long_context_with_other_heads(subject, heads):
    """Long contexts are right with other heads too, and when 130 of them decode at once."""
    find_needles(subject, LONG_HEADS[heads], heads, num_followers=130 if heads[2] == 64 else 16)


def test_long_context_in_a_window(subject):
    """A window of 4,096 holds its first key, and not the one before."""
    window = min(max(WINDOWS), subject.capped("max_model_len", 1 << 30) // 2)
    length = window + 70
    probes = range(length - len(crafted.PROBES), length)
    # Probe n looks for needle n, which has just left its window, or is just about to.
    placed = {at - window + n % 2: n for n, at in enumerate(probes) if n % 4 in (0, 1)}
    placed |= dict(zip(probes, crafted.PROBES, strict=True))
    a = Seq(
        "A", length, crafted.haystack(length, placed), checked=tuple(range(length - 40, length))
    )
    script = [[a[: length - 8].only(scored=True)], *([a[at]] for at in probes[-8:])]
    play(subject, script, subject.model_of(needle_recipe(subject, length, window=window)))


def test_very_long_context(subject):
    """Chosen keys are found past 65,536 positions, or at the longest context that is stated.

    Only the blocks with those keys are written. One blank block stands for all the others.
    """
    size, probes = subject.block_size, len(crafted.PROBES)
    stated = subject.backend.capabilities.limits.max_model_len
    length = min(stated, THOROUGH.sparse_context) if stated else subject.sizes.sparse_context
    tail = (length - probes - 32) // size * size
    edges = [2**power + side for power in range(13, 19) for side in (-1, 0)]
    places = sorted({at for at in (size, tail // 3, *edges, tail - 1) if size <= at < tail})
    # Each head of each probe has a needle just before the probes. Some have a far one as well.
    tokens, near = [crafted.BLANK] * (length + 1), length - probes - 32
    for number, at in enumerate(places):
        tokens[at] = crafted.NEEDLES[15 - number]
    tokens[near:length] = [*crafted.NEEDLES[32:], *crafted.PROBES]

    written = sorted({0, *(at // size for at in places), *range(tail // size, -(-length // size))})
    blocks = [0] * -(-length // size)
    for block, index in enumerate(written):
        blocks[index] = block
    a = Seq("A", length, tokens, blocks, checked=tuple(range(length - probes, length)))
    script = [
        [a[index * size : (index + 1) * size].only()] for index in written if index * size < tail
    ]
    script += [[a[tail : length - 4]], *([a[at]] for at in range(length - 4, length))]
    recipe = needle_recipe(
        subject, length, subject.aimed(subject.recipe.with_heads(2, 1, 64)).heads
    )
    play(subject, script, subject.model_of(recipe), num_blocks=len(written) + 1, warm_up=False)


def test_large_scores(subject):
    """Attention is right when its scores are far above or below what an exponential can take."""
    placed = dict(enumerate(crafted.NEEDLES[:32], 3)) | dict(enumerate(crafted.PROBES, 40))
    a, b = Seq("A", 56, crafted.haystack(56, placed)), Seq("B", 1, [crafted.REPELLED, 100])
    c = Seq("C", 2, [crafted.REPELLED] * 3)
    model = subject.model_of(needle_recipe(subject, 256, score=150))
    play(subject, [[a[:54], c[:]], [a[54], b[0]], [a[55]]], model)


def test_large_step(subject):
    """Every row of a step of over 8,192 is right."""
    rows = subject.capped("max_num_batched_tokens", subject.sizes.step_rows)
    rows = min(rows, subject.capped("max_cache_slots", 2 * rows) // 2)
    count = subject.capped("max_num_seqs", -(-rows // 257))
    length = subject.capped("max_model_len", min(-(-rows // count), 2047) + 1) - 1
    texts = [Seq(f"T{number}", length + 1).tokens for number in range(3)]
    seqs = [Seq(f"S{number}", length + 1, texts[number % 3]) for number in range(count)]
    script = [[seq[:length] for seq in seqs], [seq[length] for seq in seqs]]
    play(subject, script, subject.model_of(subject.recipe.one_layer("one")))


def test_many_sequences(subject, judge):
    """A step may hold over 1,024 sequences, and each samples with its own edits and settings."""
    count, model = (
        subject.max_sequences(subject.sizes.sequences),
        subject.model_of(subject.recipe.one_layer("one")),
    )
    texts = [Seq(f"T{number}", 2).tokens for number in range(13)]
    seqs = [Seq(f"S{number}", 2, texts[number % 13]) for number in range(count)]
    script = [[seq[0].only() for seq in seqs], [seq[1].only(draws=1) for seq in seqs]]
    play(subject, script, model, warm_up=False)
    driver = Driver(subject, model, [[seq[:] for seq in seqs]], warm_up=False)
    sampling_checks.check_runner(driver, judge, crowd(driver.info.vocab_size, count))


def test_large_batch_sizes(subject):
    """Decode is right at batch sizes between those of the other checks, where graphs differ."""
    sizes = [subject.max_sequences(size) for size in (513, 200, 100, 48)]
    texts = [Seq(f"T{number}", 5).tokens for number in range(13)]
    seqs = [Seq(f"S{number}", 5, texts[number % 13]) for number in range(sizes[0])]
    script = [[seq[0].only() for seq in seqs]]
    script += [[seq[at].only(draws=1) for seq in seqs[:size]] for at, size in enumerate(sizes, 1)]
    play(subject, script, subject.model_of(subject.recipe.one_layer("one")), warm_up=False)


def test_batch_invariance_in_a_long_context(subject, judge):
    """With `batch_invariant` or `deterministic`, a row's bits hold past 4,096 positions too."""
    subject.require_invariance()
    length = subject.capped("max_model_len", subject.capped("max_cache_slots", 8400) // 2)
    model = subject.model_of(subject.recipe.with_plain_rope(500.0, length).one_layer("one"))
    a = Seq("A", length, checked=tuple(range(length - 3, length)))
    others = [Seq(f"S{number}", 1) for number in range(40)]
    whole = play(subject, [[a[:]]], model).rows(a)
    script = [
        [a[:700].only()],
        [a[700:-2].only()],
        [a[length - 2], *(s[0] for s in others)],
        [a[length - 1]],
    ]
    in_parts = play(subject, script, model).rows(a)
    judge.scenario = f"one step of {length:,} rows, against chunks and decode"
    check_same_rows(judge, in_parts, whole)


def test_large_cache(subject):
    """Blocks all over a cache of more than 2^17 slots each keep their own keys and values."""
    heads, _, dim = subject.recipe.heads
    recipe = subject.aimed(subject.recipe.with_heads(heads // 2, 1, dim)).one_layer("narrow")
    model, size, runner = subject.model_of(recipe), subject.block_size, subject.runner()
    info = runner.load_model(subject.spec(model))
    blocks = large_cache_blocks(
        subject.sizes, size, info.block_bytes, runner.free_memory().num_bytes
    )
    runner.close()
    blocks = subject.capped("max_cache_slots", blocks * size) // size
    play(subject, far_block_script(size, blocks), model, num_blocks=blocks, warm_up=False)


def test_largest_vocabulary(subject, judge):
    """Each of 262,144 ids can be read, scored, edited and drawn."""
    size = subject.capped("max_vocab_size", LARGEST_VOCAB_SIZE)
    heads, kv_heads, dim = subject.recipe.heads
    recipe = subject.recipe.with_heads(heads, kv_heads, dim, 16)
    model = subject.model_of(recipe.one_layer("largest", vocab_size=size, tie_word_embeddings=True))
    a = Seq("A", 5, [size * share // 8 for share in (7, 4, 2, 5)] + [size - 2, size - 1])
    play(subject, [[a[:4]], [a[4]]], model, warm_up=False)

    at_once = subject.max_sequences(len(many := many_wide_rows(size)))
    driver = Driver(subject, model, [[Seq("S", 2)[:]] * at_once], warm_up=False)
    for rows in (list(high_ids(size)), many[:at_once]):
        for first in range(0, len(rows), at_once):
            sampling_checks.check_runner(driver, judge, rows[first : first + at_once])

    judge.scenario = f"reading a whole row of {size:,} logits"
    batch = driver.batch([a[:].only(draws=1)])
    step = driver.runner.forward(batch)
    [row] = driver.runner.read_logits(step, LogitEdits(), ints([0]))
    driver.collect(step, batch, None)
    expected = model.logits(a.tokens)[4]
    judge.close("the logits", row, expected, subject.limit(model))


@pytest.mark.thorough
@pytest.mark.parametrize("model", SHAPES)
def test_real_layer(subject, model):
    """A whole layer of a published model's shape is right."""
    recipe = with_shape(subject, model, SHAPES[model].hidden)
    a, b = Seq("A", 263), Seq("B", 7)
    subject.cleanup.callback(subject.models.discard, recipe)
    play(subject, [[a[:259], b[:5]], [b[5], a[259:262]], [a[262], b[6]]], subject.model_of(recipe))
