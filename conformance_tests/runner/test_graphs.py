"""Graphs, replayed on both sides of each size at which another one is chosen."""

import pytest

from conformance_tests.kit.cases.graphs import (
    ContextSweep,
    batch_size_script,
    growing_context_script,
    sweep_model,
)
from conformance_tests.kit.models.kinds import each_kind
from conformance_tests.kit.scripts.play_and_shrink import play

pytestmark = pytest.mark.size


def test_graphs_by_batch_size(subject):
    """Each graph gives the right tokens, logprobs, experts and keys, both full and padded."""
    subject.require_graphs()
    play(subject, batch_size_script(subject), sweep_model(subject))
    subject.require_replays()


def test_graphs_by_context_length(subject):
    """Tokens, logprobs, experts and keys are right on both sides of a graph's longest context."""
    subject.require_graphs()
    ContextSweep(subject).run()
    subject.require_replays()


@each_kind
def test_graphs(subject, kind):
    """Each kind of weight and cache is right in graphs of up to 40 rows and 1,024 positions."""
    subject.require_graphs()
    model = kind.model(subject)
    play(subject, [*batch_size_script(subject, 40), *growing_context_script(subject, 1024)], model)
    subject.require_replays()
