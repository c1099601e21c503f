"""Backends with static shapes, on both sides of each size at which another bucket is chosen."""

import itertools

import pytest

from conformance_tests.kit.models.recurrent import with_state
from conformance_tests.kit.scripts.play_and_shrink import play
from conformance_tests.kit.scripts.script import Seq, blocks_needed
from conformance_tests.kit.shape_watch import ShapeWatch

MAX_SIZE = 1024  # Larger buckets are left to the checks of size.


def edges(sizes, most):
    """Each bucket's largest size and then its smallest, whose padding lies where rows just were."""
    pairs = itertools.pairwise((0, *sizes))
    return [min(size, most) for below, full in pairs if below < most for size in (full, below + 1)]


def bucket_script(subject, buckets, longest):
    """A and Z hold the ends of the cache and the first states, where padding might write."""
    a, z = Seq("A", 6, blocks=[0]), Seq("Z", subject.block_size + 2)
    script = [[a[:3], z[: subject.block_size].only()]]
    text = Seq("T", min(longest, MAX_SIZE))
    for rows in edges(buckets.tokens, subject.capped("max_num_batched_tokens", text.length)):
        script.append([Seq(f"{rows} rows", rows, text.tokens)[:]])
    script.append([z[subject.block_size], a[3]])
    crowd = [Seq(f"S{number}", 2, Seq(f"T{number % 5}", 2).tokens) for number in range(70)]
    sizes = edges(buckets.logits, subject.max_sequences(len(crowd)))
    script += [[seq[0].only() for seq in crowd[: max(sizes)]]]
    script += [[seq[1].only(draws=1) for seq in crowd[:size]] for size in sizes]
    done = 0
    for end in sorted({*edges(buckets.context, text.length)}):
        script += [[text[done : end - 1].only()], [text[end - 1]]]
        done = end
    return [*script, [a[4:6], z[z.length - 1]]], z


@pytest.mark.parametrize("kind", ["dense", "experts", "recurrent"])
def test_buckets(subject, kind):
    """Each bucket is right both full and padded, and no step has a shape that warm-up did not."""
    watch = ShapeWatch(subject)
    subject = with_state(watch.subject) if kind == "recurrent" else watch.subject
    model = subject.model
    if kind == "experts":
        model = subject.model_of(subject.aimed(subject.sparse_family("qwen3-moe")))
    longest = subject.capped("max_model_len", model.config["max_position_embeddings"])
    script, z = bucket_script(subject, watch.buckets, longest - 1)
    num_blocks = blocks_needed(script, subject.block_size)
    z.blocks = [num_blocks - 1]
    play(subject, script, model, num_blocks=num_blocks)
    watch.check()
