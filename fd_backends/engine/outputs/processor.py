"""Joining the deltas of a request's samples into its next `RequestOutput`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from fd_backends.engine.outputs.logprobs import UnbuiltLogprobs
from fd_backends.engine.outputs.results import RequestOutput
from fd_backends.engine.request import Request
from fd_backends.engine.scheduling.sequence import Sequence
from fd_backends.tokenizer.token_table import TokenTable


def process_outputs(
    updated: Iterable[Sequence], requests: Mapping[str, Request], table: TokenTable
) -> dict[Request, RequestOutput]:
    """Return the next output of each request whose sequences have grown or finished."""
    due: dict[Request, None] = {}
    for sequence in updated:
        request = requests[sequence.request_id]
        if len(request.sequences) > 1:
            request.updated.add(sequence.index)
        if sequence.is_concluded:
            request.unfinished.discard(sequence.index)
        if sequence.streams or not request.unfinished:
            due[request] = None
    return {request: output for request in due if (output := _next_output(request, table))}


def _next_output(request: Request, table: TokenTable) -> RequestOutput | None:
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
        unbuilt: Any = UnbuiltLogprobs(partial(scores.entries, first.prompt, table))
        output.prompt_logprobs = unbuilt if request.queue else list(unbuilt)
        if scores.query.entropy:
            output.prompt_entropy = [None, *scores.entropy()]
    request.has_output = True
    return output
