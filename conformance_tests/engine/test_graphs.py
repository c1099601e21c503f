"""Graphs, with each kind of weight and cache."""

from conformance_tests.kit.models.kinds import each_kind
from conformance_tests.kit.scripts.lifecycle import check_new_engine


@each_kind
def test_graphs(subject, kind):
    """With each kind of weight and cache, graphs give transformers' logprobs and experts."""
    subject.require_graphs()
    check_new_engine(subject, kind.model(subject))
    subject.require_replays()
