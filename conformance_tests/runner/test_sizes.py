"""Whole models at the sizes where chips break. A backend without `Ops` is checked only here."""

import dataclasses
import itertools

import pytest

from conformance_tests.kit import crafted_models as crafted
from conformance_tests.kit import sampling_checks
from conformance_tests.kit.driver import Driver
from conformance_tests.kit.op_cases import far_block_script
from conformance_tests.kit.playing import play
from conformance_tests.kit.recipes import LARGEST_VOCAB_SIZE, RECIPES
from conformance_tests.kit.sampling_cases import crowd, high_ids
from conformance_tests.kit.script import Seq, ints
from conformance_tests.kit.sizes import (
    HIDDEN_SIZES,
    ODD_HEAD_DIMS,
    SHAPES,
    WINDOWS,
    landmarks,
    large_cache_blocks,
)
from fd_backends.contract import LogitEdits


def ragged_script():
    a, b = Seq("A", 69), Seq("B", 7)
    return [[a[:65], b[:5]], [b[5], a[65:68]], [a[68], b[6]]]


def play_briefly(subject, recipe, script=None):
    """The reference's weights are let go afterwards, since there are many such models."""
    model = subject.model_of(recipe)
    play(
        subject, script or ragged_script(), model, num_blocks=subject.blocks_for(200), warm_up=False
    )
    model.unload()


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


def test_many_layers(subject):
    """Each of 96 layers has its own weights and its own cache."""
    a = Seq("A", 36)
    play_briefly(subject, crafted.deep_model(subject.recipe, 96), [[a[:34]], [a[34]], [a[35]]])


def needle_recipe(subject, positions, score=17, window=None):
    recipe = subject.family("mistral") if window else subject.recipe
    if recipe.architecture not in subject.architectures:
        pytest.skip("the backend does not run Mistral, whose every layer has a window")
    recipe = subject.aimed(recipe.with_heads(2, 1, 64)).with_window(window)
    return crafted.needle_model(recipe, positions, score)


def test_long_context(subject):
    """Past 16,384 positions, prefill and decode still find chosen keys, wherever they lie."""
    size, probes = subject.block_size, len(crafted.PROBES)
    spare = probes * -(-probes // size) * size
    room = subject.capped("max_cache_slots", 1 << 30) - spare
    length = subject.capped("max_model_len", min(subject.sizes.context, room))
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
    script = [[a[start:end]] for start, end in itertools.pairwise(cuts)]
    # Each follower shares A's blocks, and decodes one of the probes.
    followers = [
        dataclasses.replace(a, name=f"F{n}", length=shared + n + 1, shares=a, shared=shared)
        for n in range(probes)
    ]
    script += [
        [a[length - 3], *(seq[shared:-1].only() for seq in followers[1:])],
        [*(seq[seq.length - 1] for seq in followers), a[length - 2]],
        [a[length - 1]],
    ]
    play(subject, script, subject.model_of(needle_recipe(subject, length)))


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


def test_far_positions(subject):
    """Rows on both sides of the positions 32,768 and 65,536 are right.

    A window hides all earlier positions, so one block stands in for those.
    """
    window, span, size = 11, subject.block_span, subject.block_size
    longest = subject.capped("max_model_len", subject.sizes.sparse_context)
    if not (stops := [2**power for power in range(15, 20) if 2**power + span < longest]):
        pytest.skip(f"it needs 32,768 positions, and the backend states max_model_len={longest}")
    if (recipe := subject.family("mistral")).architecture not in subject.architectures:
        pytest.skip("the backend does not run Mistral, whose every layer has a window")
    recipe = recipe.with_heads(2, 1, recipe.heads[2]).with_window(window)
    model = subject.model_of(recipe.with_plain_rope(500.0, longest).one_layer("far"))
    checked = tuple(at for stop in stops for at in range(stop - 4, stop + 3))
    tokens, script = Seq("A", stops[-1] + 3).tokens, []
    for stop in stops:
        first = (stop - span) // size
        a = Seq(f"A{stop}", stop + 3, tokens, blocks=[0] * first, checked=checked)
        script += [[a[:size].only()], [a[first * size : stop + 1]], [a[stop + 1]], [a[stop + 2]]]
    play(subject, script, model, num_blocks=subject.blocks_for(4 * span * len(stops)))


def test_large_scores(subject):
    """Attention is right when its scores are far above or below what an exponential can take."""
    placed = dict(enumerate(crafted.NEEDLES[:32], 3)) | dict(enumerate(crafted.PROBES, 40))
    a, b = Seq("A", 56, crafted.haystack(56, placed)), Seq("B", 1, [crafted.REPELLED, 100])
    c = Seq("C", 2, [crafted.REPELLED] * 3)
    model = subject.model_of(needle_recipe(subject, 256, score=150))
    play(subject, [[a[:54], c[:]], [a[54], b[0]], [a[55]]], model)


def test_outliers(subject):
    """A few activations may be thousands of times the others, as in real models."""
    play_briefly(subject, crafted.outlier_model(subject.recipe, subject.outlier_peak))


def test_long_sums(subject):
    """A product over 25,600 values is as precise as a sum in float32 makes it."""
    a = Seq("A", 40)
    script = [[a[:34]], *([a[at]] for at in range(34, 40))]
    play_briefly(subject, crafted.long_sum_model(subject.recipe), script)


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
        subject.most_sequences(subject.sizes.sequences),
        subject.model_of(subject.recipe.one_layer("one")),
    )
    texts = [Seq(f"T{number}", 2).tokens for number in range(13)]
    seqs = [Seq(f"S{number}", 2, texts[number % 13]) for number in range(count)]
    script = [[seq[0].only() for seq in seqs], [seq[1].only(draws=1) for seq in seqs]]
    play(subject, script, model, warm_up=False)
    driver = Driver(subject, model, [[seq[:] for seq in seqs]], warm_up=False)
    sampling_checks.check_runner(driver, judge, crowd(driver.info.vocab_size, count))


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

    rows = list(high_ids(size))
    driver = Driver(subject, model, warm_up=False)
    at_once = subject.most_sequences(len(rows))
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
