"""A step's tokens and scores, in the arrays that vLLM reads."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from vllm.v1.outputs import LogprobsLists, LogprobsTensors, SamplingMaskLists

from fd_backends.contract import Scores, StepResult
from fd_backends.engine.outputs.logprobs import HostScores
from fd_backends.sampling.survivors import survivors
from fd_backends_vllm.requests import Request
from fd_backends_vllm.scheduler import WorkerOutput
from fd_backends_vllm.steps import Chunk, Step


def worker_output(step: Step, result: StepResult) -> WorkerOutput:
    """The output of a step that has run."""
    chunks = step.chunks
    names = [chunk.request.name for chunk in chunks]
    unstarted = step.failures.keys() - names
    output = WorkerOutput(
        req_ids=[*names, *unstarted],
        sampled_token_ids=[chunk.tokens for chunk in chunks] + [[] for _ in unstarted],
        failures=step.failures,
    )
    first_rows = [chunk.first_sampled for chunk in chunks] + [0] * len(unstarted)
    drawing = [chunk for chunk in chunks if chunk.tokens]
    if drawing and (scores := result.processed_scores or result.raw_scores):
        output.logprobs = LogprobsLists(*_logprobs(drawing, result, scores), first_rows)
        if drawing[0].request.sampling.settings.max_survivors:
            output.sampling_masks = SamplingMaskLists(*_sampling_masks(drawing, scores), first_rows)
    for chunk in drawing:
        if chunk.request.prompt_scores:
            output.prompt_logprobs_dict[chunk.request.name] = _take_prompt_logprobs(chunk.request)
    return output


def _columns(tokens: Any, scores: HostScores, width: int) -> tuple[Any, Any, Any]:
    """Each row's own token comes first, and then the top ones."""
    ids = np.column_stack([tokens, scores.top_ids[:, :width]])
    logprobs = np.column_stack([scores.logprobs, scores.top_logprobs[:, :width]])
    return ids, logprobs, scores.ranks.copy()


def _logprobs(chunks: list[Chunk], result: StepResult, scores: HostScores) -> tuple[Any, Any, Any]:
    counts = [chunk.request.params.num_logprobs or 0 for chunk in chunks]
    width = scores.top_ids.shape[1] if -1 in counts else max(counts)
    ids, logprobs, ranks = _columns(result.token_ids, scores, width)
    for chunk in chunks:
        if chosen := chunk.request.params.logprob_token_ids:
            for row in range(chunk.first_sampled, chunk.first_sampled + len(chunk.tokens)):
                by_id = np.empty_like(scores.top_logprobs[row])
                by_id[scores.top_ids[row]] = scores.top_logprobs[row]
                ids[row, 1 : len(chosen) + 1] = chosen
                logprobs[row, 1 : len(chosen) + 1] = by_id[chosen]
    return ids, logprobs, ranks


def _sampling_masks(chunks: list[Chunk], scores: HostScores) -> tuple[Any, Any]:
    """All sampled rows' surviving ids in one array, and where each row's start."""
    ids: list[int] = []
    counts = np.zeros(len(scores.logprobs) + 1, np.int64)
    for chunk in chunks:
        for row in range(chunk.first_sampled, chunk.first_sampled + len(chunk.tokens)):
            ids += (kept := survivors(scores, row, chunk.request.sampling))
            counts[row + 1] = len(kept)
    return np.array(ids, np.int32), counts.cumsum()


def _take_prompt_logprobs(request: Request) -> Any:
    """vLLM wants them whole, with the first sampled token."""
    pieces, request.prompt_scores = request.prompt_scores, []
    scores = Scores(*map(np.concatenate, zip(*pieces, strict=True)))
    tokens = np.array(request.prompt[request.first_scored :], np.int32)
    columns = _columns(tokens, scores, scores.top_ids.shape[1])
    return LogprobsTensors(*map(torch.from_numpy, columns))
