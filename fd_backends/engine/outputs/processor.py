"""`OutputProcessor`: joining the deltas of a request's samples into its next `RequestOutput`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fd_backends.engine.outputs.logprobs import UnbuiltLogprobs
from fd_backends.engine.outputs.results import RequestOutput
from fd_backends.engine.scheduling.sequence import Sequence
from fd_backends.tokenizer.token_table import TokenTable


@dataclass(eq=False, kw_only=True, slots=True)
class RequestState:
    """What the engine keeps of a request, from `prepare` until its last output."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    sequences: list[Sequence]
    warnings: tuple[str, ...] = ()
    weight_version: str | None = None
    """Set when its sequences go to the scheduler."""
    unfinished: set[int] = field(default_factory=set)
    """The indices of the samples whose end the output processor has not seen."""
    updated: set[int] = field(default_factory=set)
    """The indices of the samples that have a delta, if the request has several."""
    has_output: bool = False
    has_front: bool = False
    """Whether its outputs go to a front of the engine loop, which builds its prompt logprobs."""


class OutputProcessor:
    """Keeps the unfinished requests, and makes their outputs after each step."""

    def __init__(self, table: TokenTable) -> None:
        self.requests: dict[str, RequestState] = {}
        self._table = table

    def add(self, request: RequestState) -> None:
        """Start to follow a request."""
        request.unfinished = set(range(len(request.sequences)))
        for sequence in request.sequences[1:]:
            sequence.share_prompt_hashes(request.sequences[0])
        self.requests[request.request_id] = request

    def process(self, updated: Iterable[Sequence]) -> list[RequestOutput]:
        """The outputs of the requests whose sequences have grown or finished."""
        due: dict[RequestState, None] = {}
        for sequence in updated:
            request = self.requests[sequence.request_id]
            if len(request.sequences) > 1:
                request.updated.add(sequence.index)
            if sequence.is_concluded:
                request.unfinished.discard(sequence.index)
            if sequence.streams or not request.unfinished:
                due[request] = None
        outputs = [output for request in due if (output := self._next_output(request))]
        for output in outputs:
            if output.finished:
                self.requests.pop(output.request_id).sequences.clear()
        return outputs

    def _next_output(self, request: RequestState) -> RequestOutput | None:
        """Nothing is reported before the prompt's scores, so that the first output holds them."""
        first = request.sequences[0]
        scores = first.prompt_scores
        if scores and not scores.complete and first.status != "finished":
            return None
        if len(request.sequences) == 1:
            deltas = [first.completion.take_delta()]
        else:
            builders = (request.sequences[index].completion for index in sorted(request.updated))
            deltas = [builder.take_delta() for builder in builders if builder.has_delta]
            request.updated.clear()
        output = RequestOutput(
            request_id=request.request_id,
            prompt=request.prompt,
            prompt_token_ids=request.prompt_token_ids,
            outputs=deltas,
            finished=not request.unfinished,
            num_cached_tokens=first.num_cached_tokens,
            warnings=request.warnings,
            weight_version=request.weight_version,
        )
        for sequence in request.sequences:
            if sequence.num_drafted_tokens:
                output.num_drafted_tokens += sequence.num_drafted_tokens
                output.num_accepted_tokens += sequence.num_accepted_tokens
        if not request.has_output and scores and scores.complete:
            unbuilt: Any = UnbuiltLogprobs(partial(scores.entries, first.prompt, self._table))
            output.prompt_logprobs = unbuilt if request.has_front else list(unbuilt)
            if scores.query.entropy:
                output.prompt_entropy = [None, *scores.entropy()]
        request.has_output = True
        return output
