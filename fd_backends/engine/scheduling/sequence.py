"""`Sequence`: one sample of a request, with its tokens and its status."""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any, Literal

from fd_backends.engine.cache.allocation import Allocation
from fd_backends.engine.outputs.completion import CompletionBuilder, TokenLogprobs
from fd_backends.engine.outputs.logprobs import PromptScores
from fd_backends.engine.outputs.results import FinishReason, SampleError
from fd_backends.engine.outputs.routed_experts import SequenceRoutes
from fd_backends.sampling import SampledToken, SamplingParams
from fd_backends.sampling.hook_calls import HookError
from fd_backends.sampling.settings import Settings
from fd_backends.sampling.state import SamplingState
from fd_backends.sampling.thinking import Phase
from fd_backends.tokenizer.first_space import FirstSpace
from fd_backends.tokenizer.token_table import TokenTable

Status = Literal["new", "compiling", "held", "waiting", "running", "finished"]
"""Where a sequence is on its way. Only the scheduler changes it.

- `new`: its request has been prepared, and not added.
- `compiling`: it waits for its grammar.
- `held`: it waits for the engine to be resumed or woken.
- `waiting`: it is in the scheduler's queue, for the first time or after a preemption.
- `running`: it has a place in the batch, and blocks of the cache.
- `finished`: it has ended.
"""


class Sequence:
    """One sample of a request. It owns its tokens, and decides when it has finished.

    Only the scheduler and its `SequenceUpdater` call `append_token` and `finish`.
    `sampling` and `completion` follow the tokens, and own neither them nor the status.
    """

    # With more than 30 attributes, each instance would get a dict of its own, which slows a step.
    __slots__ = (
        "__weakref__",
        "_end", "_is_observed", "_output_hashes", "_params", "_prompt_hashes", "_salt_hash",
        "_stop_ids", "allocation", "call", "completion", "index", "length", "max_computed",
        "max_tokens", "num_accepted_tokens", "num_cached_tokens", "num_computed",
        "num_drafted_tokens", "num_nan_blocks", "num_pending", "output", "pending_row", "prompt",
        "prompt_scores", "request_id", "routes", "sampling", "starts_text", "status", "streams",
        "undrafted_length", "validation",
    )  # fmt: skip

    def __init__(
        self,
        request_id: str,
        index: int,
        prompt: tuple[int, ...],
        params: SamplingParams,
        settings: Settings,
        table: TokenTable,
        *,
        max_tokens: int,
        prompt_scores: PromptScores | None,
        streams: bool,
        starts_text: bool,
        routes: SequenceRoutes | None = None,
        cache_salt: bytes = b"",
    ) -> None:
        self.request_id = request_id
        self.call: Hashable = request_id
        """Names the sequences that came in one call, and have one share of the batch together."""
        self.index = index
        self.prompt = prompt
        self.output: list[int] = []
        self.length = len(prompt)
        """The number of tokens, of the prompt and of the output, that the host knows."""
        self.status: Status = "new"
        self.validation: Future[str | None] | None = None
        """The check of a finished answer against its constraint, while another process makes it."""
        self.max_tokens = max_tokens
        self.streams = streams
        """Whether each token is reported, or only the end."""
        self.prompt_scores = prompt_scores
        self.routes = routes
        """Its tokens' experts, if the request asks for them."""
        self.sampling = SamplingState(settings, prompt, self.output, index)
        self.starts_text = starts_text
        """Whether its reply is a text of its own, and does not continue the prompt."""
        first_space = FirstSpace(
            table,
            starts_text=starts_text,
            is_guided=bool(params.guided_decoding),
            keeps_space=self.sampling.keeps_first_space,
        )
        self.completion = CompletionBuilder(
            index, params, table, settings.text_markers, first_space
        )

        self.allocation = Allocation()
        """Its blocks, which belong to the cache manager."""
        self.max_computed = len(prompt) + max_tokens - 1
        """The most positions that it can need. The last token is never an input."""
        self.num_computed = 0
        """The positions that have been scheduled so far."""
        self.num_cached_tokens = 0
        """The prompt tokens that the prefix cache spared it when it first ran."""
        self.num_nan_blocks = 0
        """How many cached blocks at its start may hold NaN. It is then running without them."""
        self.num_pending = 0
        """The tokens that steps in flight are sampling for it."""
        self.pending_row = 0
        """Where the newest of those stands among its step's sampled rows."""
        self.num_drafted_tokens = self.num_accepted_tokens = 0
        self.undrafted_length = 0
        """At this length it gets no drafts, because a step with drafts gave it no token."""

        self._params = params
        self._stop_ids = settings.stop_ids
        self._is_observed = bool(settings.observers)
        self._salt_hash = hashlib.blake2b(cache_salt, digest_size=20, person=b"salt").digest()
        self._prompt_hashes: list[bytes] = []
        """Those of the blocks that hold only the prompt. A request's samples share the list."""
        self._output_hashes: list[bytes] = []
        self._end: tuple[FinishReason, int | str | None, SampleError | None, dict[str, Any]]

    @property
    def is_concluded(self) -> bool:
        """Whether it has finished, and its output says how."""
        return self.status == "finished" and self.validation is None

    @property
    def num_needed(self) -> int:
        """The positions that must be computed before its next token can be sampled."""
        return min(self.length + self.num_pending, self.max_computed)

    @property
    def lacks_prompt_scores(self) -> bool:
        """Whether prompt logprobs were asked of it, and some are still missing."""
        return self.prompt_scores is not None and not self.prompt_scores.complete

    def is_answered(self, num_routed: int = 0) -> bool:
        """Whether it draws nothing and has all it asks for, given so many positions' experts."""
        routed = max(num_routed, self.routes.length) if self.routes else self.max_computed
        return self.max_tokens == 0 and not self.lacks_prompt_scores and routed >= self.max_computed

    def tokens(self, start: int, end: int) -> list[int]:
        """The tokens at some positions, counted from the start of the prompt."""
        prompt, output = self.prompt, self.output
        if start >= len(prompt):
            return output[start - len(prompt) : end - len(prompt)]
        return [*prompt[start:end], *output[: max(0, end - len(prompt))]]

    def hash_prompt(self, block_size: int) -> None:
        """Make the keys of the prompt's blocks now, so that no step has to."""
        if blocks := len(self.prompt) // block_size:
            self.prefix_hash(blocks - 1, block_size)

    def share_prompt_hashes(self, sibling: Sequence) -> None:
        """Use the hashes of another sample of the request, so that the prompt is hashed once."""
        self._prompt_hashes = sibling._prompt_hashes

    def prefix_hash(self, block: int, block_size: int) -> bytes:
        """The prefix cache's key for the salt and all tokens up to the end of a full block."""
        hashes, first = self._prompt_hashes, 0
        if block >= (prompt_blocks := len(self.prompt) // block_size):
            hashes, first = self._output_hashes, prompt_blocks
        while (done := first + len(hashes)) <= block:
            before = self.prefix_hash(done - 1, block_size) if done else self._salt_hash
            tokens = array("i", self.tokens(done * block_size, (done + 1) * block_size))
            hashes.append(hashlib.blake2b(before + tokens.tobytes(), digest_size=20).digest())
        return hashes[block - first]

    def append_token(self, token: int, logprobs: TokenLogprobs | None) -> None:
        """Take a sampled token, and finish if a stop rule says so. This runs for every token."""
        sampling, params = self.sampling, self._params
        self.output.append(token)
        self.length += 1
        thought = sampling.advance(token)
        if logprobs and self._is_observed:
            try:
                sampling.observe(_as_observed(token, logprobs, sampling.settings))
            except HookError as error:
                self.completion.add_token(token, logprobs, True, False)
                return self.finish("error", error=SampleError("hook_failed", str(error)))

        is_stop, count = token in self._stop_ids, len(self.output)
        hidden = is_stop and (sampling.guide is not None or not params.include_stop_str_in_output)
        may_match_stop_string = count >= params.min_tokens and not is_stop
        stop_string = self.completion.add_token(
            token, logprobs, hidden, may_match_stop_string, thought
        )
        self.completion.holds_text = sampling.thinking.is_unsure

        if is_stop:
            is_the_requests_own = token in (params.stop_token_ids or ())
            self.finish("stop", stop_reason=token if is_the_requests_own else None)
        elif stop_string is not None:
            self.finish("stop", stop_reason=stop_string)
        elif count >= self.max_tokens:
            self.finish("length")
        return None

    def finish(
        self,
        reason: FinishReason,
        *,
        stop_reason: int | str | None = None,
        error: SampleError | None = None,
    ) -> None:
        """End the sample. A guided one that has stopped is reported only after `validation`."""
        self.status = "finished"
        sampling, observations = self.sampling, {}
        self.completion.flush_text(is_thinking=sampling.phase is Phase.THINKING)
        try:
            observations = sampling.observations()
        except HookError as failure:
            error = error or SampleError("hook_failed", str(failure))
        self._end = reason, stop_reason, error, observations
        if reason == "stop" and sampling.guide and not error:
            answer, cut = self.completion.whole_answer(), isinstance(stop_reason, str)
            self.validation = sampling.guide.check(answer, cut=cut)
        if self.validation is None or self.validation.done():
            self.conclude()

    def conclude(self, instead: tuple[FinishReason, SampleError | None] | None = None) -> None:
        """Write the sample's end into its output, once its validation is done.

        With `instead`, the validation is given up, and the sample ends for that reason.
        """
        reason, stop_reason, error, observations = self._end
        validation, self.validation = self.validation, None
        if validation and instead:
            validation.cancel()
            (reason, error), stop_reason = instead, None
        elif validation and (violation := validation.result()):
            error = SampleError("constraint_not_met", violation)
        routed = self.routes.take(self.length - 1) if self.routes else None
        self.completion.finish(
            "error" if error else reason, stop_reason, error, observations, routed
        )


def _as_observed(token: int, logprobs: TokenLogprobs, settings: Settings) -> SampledToken:
    (entries, entropy), query = logprobs, settings.query
    assert query is not None
    ranked = sorted(entries.items(), key=lambda entry: entry[1].rank)[: query.top_k]
    return SampledToken(
        token_id=token,
        logprob=entries[token].logprob,
        rank=entries[token].rank,
        entropy=entropy,
        top=tuple((id_, entry.logprob) for id_, entry in ranked),
    )
