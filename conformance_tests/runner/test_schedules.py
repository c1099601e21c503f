"""Every row is compared with the reference, teacher-forced."""

import dataclasses

import pytest

from conformance_tests.kit.models.recipes import POISON, VOCAB_SIZE
from conformance_tests.kit.scripts.play_and_shrink import play
from conformance_tests.kit.scripts.script import Seq
from fd_backends import UnsupportedError

MIXED = {"top_k": [1, 0, 4, 2, 3], "temperature": [1, 0.7, 1.3], "normalize": [True] * 6 + [False]}


def test_one_sequence(subject):
    """A prompt's rows, and the decode rows after it, give the reference's scores and tokens."""
    a = Seq("A", 20)
    play(subject, [[a[:3]], *([a[at]] for at in range(3, 20))])


def test_split(subject):
    """Each row has its own score, wherever a prompt is cut into chunks."""
    n = subject.block_span
    tokens, script = Seq("A", 2 * n + 2).tokens, []
    for cut in (2 * n + 1, 1, 2, n - 1, n, n + 1, 2 * n):
        a = Seq(f"A{cut}", 2 * n + 2, tokens)
        script += [[a[:cut].only(scored=True)], [a[cut:]]]
    play(subject, script)


def test_pause(subject):
    """A sequence that sits out a step goes on as if it hadn't, and takes no other's rows."""
    a, b = Seq("A", 30), Seq("B", 24)
    play(subject, [[a[:9], b[:5]], [b[5:14]], [a[9:18]], [b[14]], [b[15:24], a[18:30]]])


def test_reorder(subject):
    """A sequence may stand anywhere in a batch, and elsewhere in the next."""
    a, b, c = Seq("A", 24), Seq("B", 24), Seq("C", 24)
    orders = ((a, b, c), (c, a, b), (b, c, a), (b, a, c))
    cuts = (0, 11, 22, 23, 24)
    play(subject, [[seq[cuts[i] : cuts[i + 1]] for seq in order] for i, order in enumerate(orders)])


def test_mixed_prefill_and_decode(subject):
    """All results come back in the batch's order, however prefill and decode rows interleave."""
    a, b, c, d = Seq("A", 22), Seq("B", 22), Seq("C", 9), Seq("D", 9)
    play(subject, [[c[:6], d[:7]], [a[:10], c[6], b[:20], d[7]], [c[7], a[10:22], d[8], b[20]]])


def test_only_named_rows_are_sampled(subject):
    """Only spans are scored and only `sample_rows` draw: none, one or several to a sequence."""
    a, b, c = Seq("A", 30), Seq("B", 30), Seq("C", 30)
    play(subject, [
        [a[:8].only(), b[:8].only(draws=1)],
        [a[8:16].only()],
        [b[8:12].only(), a[16:24].only(draws=3), c[:9].only(scored=True)],
        [c[9].only(), b[12].only(draws=1), a[24:30].only(scored=True, draws=2)],
    ])  # fmt: skip


def test_span_inside_a_chunk(subject):
    """A span may start after its chunk's first row and end before its last."""
    a, b = Seq("A", 20), Seq("B", 20)
    play(subject, [[a[:10].only(draws=1), b[:17].inset()], [b[17:20].inset(), a[10:20].inset()]])


@pytest.mark.parametrize(
    "asked",
    [{"top_k": 0}, {"top_k": VOCAB_SIZE}, {"temperature": 0.5}, {"normalize": False}, MIXED],
    ids=["top_k=0", "top_k=all", "temperature", "logits", "mixed"],
)
def test_span_query(subject, asked):
    """A span's query is answered as asked. A top_k of 0 still scores the target."""
    a, b = Seq("A", 9), Seq("B", 5)
    if asked.get("top_k") == VOCAB_SIZE:
        asked = {"top_k": subject.capped("max_logprobs", VOCAB_SIZE)}
    play(subject, [[a[:2], b[:4]], [a[2:8]], [b[4], a[8]]], asked=asked)


@pytest.mark.size
def test_long_span_over_a_wide_vocabulary(subject):
    """A span that is scored in several slices keeps each row's target, query and results."""
    a, b = Seq("A", 60), Seq("B", 3)
    play(subject, [[b[:].only(draws=1), a[:]]], subject.wide_model, MIXED)
    a = Seq("A", subject.capped("max_model_len", 1024))
    a.checked = (*range(0, 70, 3), a.length - 1)
    play(subject, [[a[:].only(scored=True)]], subject.wide_model, {"top_k": 0, "entropy": False})


def test_preempt(subject):
    """A sequence that starts again from position 0, in other blocks, gives the same results."""
    a, b = Seq("A", 40, blocks=[4, 5, 6]), Seq("B", 30, blocks=[5, 4])
    again = Seq("A again", 40, a.tokens, blocks=[7, 6, 8])
    play(
        subject,
        [
            [a[:20]],
            [a[20]],
            [b[:25]],
            [again[:14].only(), b[25]],
            [again[14:38]],
            [b[26], again[38]],
        ],
    )


def test_dirty_blocks(subject):
    """What another sequence left in a block, NaN included, has no effect on its next owner."""
    blocks, filling = (
        list(range(subject.num_blocks - 4, subject.num_blocks)),
        4 * subject.block_span,
    )
    old, poison = (
        Seq("old", filling, blocks=blocks),
        Seq("NaN", filling, [POISON] * (filling + 1), blocks=[0, 1, *blocks[2:]]),
    )
    a, b = Seq("A", 22, blocks=blocks[1::-1]), Seq("B", 21, blocks=blocks[2:])
    play(
        subject,
        [
            [old[:]],
            [poison[:].only()],
            [a[:19], b[:3]],
            [a[19], b[3]],
            [b[4:20], a[20]],
            [a[21], b[20]],
        ],
        subject.poisoned_model,
    )


def test_rows_do_not_leak(subject):
    """A row whose values are NaN fails alone: nothing passes between a batch's sequences."""
    a, b, poison = Seq("A", 12), Seq("B", 30), Seq("NaN", 40, [POISON] * 41)
    play(
        subject,
        [[a[:9], poison[:38].only(draws=1), b[:28]], [poison[38].only(draws=1), a[9], b[28]]],
        subject.poisoned_model,
    )


def test_shared_prefix(subject):
    """Sequences may share blocks. Rows with the slot -1 read them, and write nowhere."""
    half, n = subject.block_span, 2 * subject.block_span
    a = Seq("A", n + 8, blocks=[0, subject.num_blocks - 1])  # Where the slot -1 might land.
    b, c, d = (
        Seq(name, n + 8, shares=a, shared=shared)
        for name, shared in (("B", n), ("C", n), ("D", half))
    )
    play(subject, [
        [a[: n + 4]],
        [b[n : n + 6], c[n - 1]],
        [d[5 : n - 2], a[n + 4]],
        [c[n : n + 7], b[n + 6], d[n - 2], a[n + 5]],
    ])  # fmt: skip
    # Other tokens on such rows show a write that would otherwise put back the same values.
    stranger = Seq("E", n, Seq("E", n).tokens, shares=a, shared=n)
    play(subject, [[a[: n + 4]], [stranger[10:].only()], [a[n + 4]]])
    # Alone in its step, such a row looks like one that decodes, or at position 0 like padding.
    play(subject, [[a[: n + 4]], [b[0]], [b[n - 1]], [stranger[3].only()], [a[n + 4]]])


@pytest.mark.size
def test_long_sequence(subject):
    """Prefill and decode agree with the reference past 256, 512 and 1,024 positions."""
    a = Seq("A", 1027)
    stops = (254, 510, 1022)
    script, at = [], 0
    for stop in stops:
        script += [[a[at:stop]], *([a[stop + i]] for i in range(5))]
        at = stop + 5
    play(subject, script)


@pytest.mark.size
def test_large_batch(subject):
    """A step may hold more than 256 sequences."""
    texts = [Seq(f"T{number}", 4).tokens for number in range(7)]
    seqs = [Seq(f"S{number}", 4, texts[number % 7]) for number in range(261)]
    play(
        subject,
        [
            [seq[:2].only() for seq in seqs],
            [seq[2].only(draws=1) for seq in seqs],
            [seq[3] for seq in seqs],
        ],
    )


def test_every_batch_size(subject):
    """After warm-up, decode is right at each batch size, rising and falling."""
    sizes = [*range(1, 18), 33, 17, 9, 5, 3, 2, 1]
    texts = [Seq(f"T{number}", 27).tokens for number in range(5)]
    seqs = [Seq(f"S{number}", 27, texts[number % 5]) for number in range(33)]
    script, done = [[seq[:2].only() for seq in seqs]], dict.fromkeys(seqs, 2)
    for size in sizes:
        script.append([seq[done[seq]].only(draws=1) for seq in seqs[:size]])
        done |= {seq: done[seq] + 1 for seq in seqs[:size]}
    play(subject, script)


@pytest.mark.parametrize("block_size", [5, 64])
def test_block_size(subject, judge, block_size):
    """An undeclared block size is honoured, or refused with `UnsupportedError` on loading."""
    backend, a, b = subject.backend, Seq("A", 140), Seq("B", 12)
    if backend.block_sizes and not (
        backend.takes_other_block_sizes or block_size in backend.block_sizes
    ):
        with judge.refusal("LLM", UnsupportedError, "block_size"):
            subject.llm(block_size=block_size)
        return
    try:
        play(subject, [[a[:70], b[:9]], [b[9], a[70:138]], [a[138], b[10]]], block_size=block_size)
    except UnsupportedError as error:
        judge.require(judge.scenario.startswith("loading"), "the refusal", "on loading", error)
        pytest.skip(f"refused: {error}")


def test_declared_block_sizes(subject):
    """Each of the backend's other block sizes gives the reference's results too."""
    if not (others := [size for size in subject.backend.block_sizes if size != subject.block_size]):
        pytest.skip("no other block size is declared")
    for size in others:
        sized = dataclasses.replace(subject, block_size=size)
        for check in (
            test_split,
            test_mixed_prefill_and_decode,
            test_dirty_blocks,
            test_shared_prefix,
        ):
            check(sized)


def test_attention_kernels_serve_models(subject, judge):
    """A model's steps reach the attention kernel that the backend declares."""
    kernels = [one for one in subject.kernels if one.in_use and one.limits is subject.aim]
    if not kernels or subject.ranks > 1:
        pytest.skip("the counts are in the ranks" if kernels else "no attention kernel is in use")
    a, b = Seq("A", 8), Seq("B", 8)
    play(subject, [[a[:2]], [b[:3]], [a[2:5]], [a[5], b[3]], [a[6]]])
    calls = subject.kernel_calls()
    for one in kernels:
        judge.require(calls[one.name][0], f"the kernel {one.name}", "it to run", "it never ran")
