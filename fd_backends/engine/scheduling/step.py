"""What passes between the scheduler and the executor: a step's chunks, and then its output."""

from __future__ import annotations

from dataclasses import dataclass, field

from msgspec import Struct

from fd_backends.contract import Ints
from fd_backends.engine.cache.allocation import Allocation
from fd_backends.engine.outputs.completion import TokenLogprobs
from fd_backends.engine.outputs.logprobs import HostScores
from fd_backends.engine.outputs.results import SampleError
from fd_backends.engine.scheduling.sequence import Sequence


class Chunk(Struct, gc=False):
    """The positions `start` to `end` of one sequence, which one step computes."""

    sequence: Sequence
    start: int
    end: int
    samples: bool
    """Whether its last row samples a token."""
    allocation: Allocation
    """Its blocks. If the sequence has another allocation by now, they were given up."""
    source_row: int
    """If its last token is still being sampled, that token's row in the step before."""
    drafts: tuple[int, ...] = ()
    """Guesses of the tokens from `end` on. Each has a sampled row of its own in the step."""


class Verification(Struct, gc=False):
    """Where the rows of a chunk with drafts stand in a step's output."""

    chunk: Chunk
    first_row: int
    first_sampled_row: int
    has_mask: bool
    """False if the first row's grammar mask came too late, so that its token is worthless."""


@dataclass(slots=True)
class StepOutput:
    """All that one step has computed, for `SequenceUpdater.update`."""

    chunks: list[Chunk]
    sampled: list[Sequence | None]
    """By sampled row, whose token it is. None if it is unwanted, or one of `verifications`."""
    verifications: list[Verification] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: dict[int, TokenLogprobs] = field(default_factory=dict)
    """By sampled row, for the rows that asked."""
    survivors: dict[int, list[int]] = field(default_factory=dict)
    """By sampled row, for the rows that asked for their sampling mask."""
    failed_rows: dict[int, SampleError] = field(default_factory=dict)
    prompt_scores: list[tuple[Sequence, int, HostScores | SampleError]] = field(
        default_factory=list
    )
    """Each with the position of the first token that it scores."""
    slots: Ints | None = None
    routed_experts: Ints | None = None
    """For a model with experts, each row's slot in the first group, and the ids of its experts."""
