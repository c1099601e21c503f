"""Models with recurrent state. A row that runs twice, or from the wrong slot, spoils all later."""

from itertools import pairwise

import pytest

from conformance_tests.kit.models.recipes import POISON, RECURRENT_RECIPES
from conformance_tests.kit.models.recurrent import with_state
from conformance_tests.kit.scripts.play_and_shrink import play
from conformance_tests.kit.scripts.script import Seq, prefill_then_decode
from conformance_tests.runner import test_same_bits, test_schedules
from fd_backends import ModelError

SCHEDULES = {
    check.__name__.removeprefix("test_"): check
    for check in (
        test_schedules.test_split,
        test_schedules.test_pause,
        test_schedules.test_reorder,
        test_schedules.test_mixed_prefill_and_decode,
        test_schedules.test_preempt,
        test_schedules.test_rows_do_not_leak,
        test_schedules.test_shared_prefix,
    )
}


@pytest.mark.parametrize("name", RECURRENT_RECIPES)
def test_recurrent_family(subject, judge, name):
    """A declared recurrent architecture gives transformers' logprobs; any other is refused."""
    recipe = subject.family(name)
    if recipe.architecture not in subject.architectures:
        with judge.refusal("LLM", ModelError, recipe.architecture):
            subject.llm(subject.models[recipe])
        return
    play(subject, prefill_then_decode(Seq("A", 90), Seq("B", 15)), subject.model_of(recipe))


def test_state_starts_from_zeros(subject):
    """A sequence that reads the slot -1 starts from zeros, whatever the slot it writes holds."""
    subject = with_state(subject)
    old = [Seq(f"old{number}", 6) for number in range(2)]
    poison = [Seq(f"NaN{number}", 6, [POISON] * 7) for number in range(2)]
    a, b, c, d = (Seq(name, 8) for name in "ABCD")
    play(subject, [
        [seq[:] for seq in old],
        [a[:7]],
        [b[0]],  # Such a prompt looks like a row that decodes.
        [a[7], b[1:8]],
        [seq[:].only() for seq in poison],
        [c[:2], d[0]],
        [d[1], c[2]],
    ], subject.poisoned_model)  # fmt: skip


def test_state_after_a_short_prefill(subject):
    """A chunk of a few rows advances the state by all of them. It is no step with drafts."""
    a, b = Seq("A", 37), Seq("B", 7)
    cuts = [rows * (rows + 1) // 2 for rows in range(9)]
    script = [[a[start:end].only(draws=1)] for start, end in pairwise(cuts)]
    play(with_state(subject), [*script, [a[36], b[:4].only(draws=4)], [b[4:6].only()], [b[6]]])


def test_padding_advances_no_state(subject):
    """Rows that pad a step to a graph's size change no slot: not the first, nor the last."""
    texts = [Seq(f"T{number}", 10).tokens for number in range(3)]
    seqs = [Seq(f"S{number}", 10, texts[number % 3]) for number in range(7)]
    script, done = [[seq[:3].only() for seq in seqs]], dict.fromkeys(seqs, 3)
    for running in (seqs[2:5], seqs[2:], seqs[6:], seqs[:3], seqs):
        script.append([seq[done[seq]].only(draws=1) for seq in running])
        done |= {seq: done[seq] + 1 for seq in running}
    play(with_state(subject), script)


def test_snapshots(subject):
    """The state after any row can go to a slot. Many may read that slot, and it stays as it is."""
    shared = -(-70 // subject.block_size) * subject.block_size
    a = Seq("A", shared + 4)
    later = {
        start: Seq(f"A from {start}", a.length, a.tokens, shares=a, shared=shared)
        for start in (1, 2, 4, 15, 16, 63, 64, 65)
    }
    b, c = (Seq(name, shared + 4, shares=a, shared=shared) for name in "BC")
    play(with_state(subject), [
        [a[:40].only()],
        [a[40 : shared + 2].only()],
        [seq[start : start + 3] for start, seq in later.items()],
        [b[shared - 1 : shared + 2], later[15][18], c[shared - 1]],
        [Seq("D", a.length, shares=a, shared=shared)[shared - 1 :], a[shared + 2 :], c[shared]],
    ])  # fmt: skip


def test_state_of_each_draft(subject):
    """Each drafted row may write its own state, and the next step may go on from any of them."""
    a, b = Seq("A", 24), Seq("B", 14)
    play(with_state(subject), [
        [a[:9], b[:5]],
        [a[9:13].only(draws=4)],
        [a[10:14].only(draws=4), b[5:8].only(draws=3)],
        [b[8].only(draws=1), a[13:17].only(draws=4)],
        [a[13].only(draws=1), b[8:10].only(draws=2)],
        [a[14:19].only(draws=5), b[9:12].only(draws=3)],
        [a[19:], b[11:]],
    ])  # fmt: skip


@pytest.mark.parametrize("check", SCHEDULES)
def test_schedule_with_state(subject, check):
    """The checks of schedules hold for a model with recurrent state too."""
    SCHEDULES[check](with_state(subject))


@pytest.mark.parametrize("check", test_same_bits.FOR_ANY_MODEL)
def test_same_bits_with_state(subject, judge, check):
    """Warm-up, and where they are declared the batch and overlap, change no bit of a state."""
    test_same_bits.FOR_ANY_MODEL[check](with_state(subject), judge)
