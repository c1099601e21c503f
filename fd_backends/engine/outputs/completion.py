"""`CompletionBuilder`: turning one sample's tokens into the deltas that its caller gets."""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace
from numpy.typing import NDArray

from fd_backends.engine.outputs.detokenizer import Detokenizer
from fd_backends.engine.outputs.logprobs import Entries
from fd_backends.engine.outputs.reply_parser import ReplyParser
from fd_backends.engine.outputs.results import (
    CompletionOutput,
    FinishReason,
    SampleError,
    SamplingMask,
)
from fd_backends.sampling import SamplingParams
from fd_backends.sampling.thinking import Thought
from fd_backends.tokenizer.first_space import FirstSpace
from fd_backends.tokenizer.token_table import TokenTable
from fd_backends.tool_calls.parser import write_call

TokenLogprobs = tuple[Entries, float]
"""A sampled token's logprobs, and the entropy of the distribution that it came from."""


class CompletionBuilder:
    """Collects the text and the logprobs that a sample has gained since its last delta."""

    def __init__(
        self,
        index: int,
        params: SamplingParams,
        table: TokenTable,
        text_markers: frozenset[int],
        first_space: FirstSpace,
    ) -> None:
        self.holds_text = False
        """While this is set, deltas have no text, because it may end in part of a thinking mark."""
        self.parser: ReplyParser | None = None
        """If it is set, it gives the deltas their `answer` and their `tool_calls`."""
        self._pieces = table.pieces
        self._hidden = table.special if params.skip_special_tokens else frozenset()
        if text_markers:
            self._hidden -= text_markers
        self._detokenizer = Detokenizer(
            tuple(params.stop or ()), params.include_stop_str_in_output, table.decode_errors
        )
        self._first_space = first_space
        self._shows_text = params.detokenize
        self._index = index
        self._token_ids: list[int] = []
        self._logprobs: list[Entries] | None = None if params.logprobs is None else []
        self._cumulative_logprob = 0.0
        self._entropy: list[float] | None = [] if params.entropy else None
        self._survivors: list[list[int]] | None = [] if params.return_sampling_mask else None
        self._end: dict[str, Any] | None = None
        """The fields that only its last delta has."""
        self._text: list[str] = []
        self._thinking_parts = 0
        """How many parts of `_text` come before the answer."""
        self._earlier_answers: list[str] | None = [] if params.guided_decoding else None
        """Kept only under a constraint, which the whole answer is checked against at the end."""

    @property
    def has_delta(self) -> bool:
        """Whether there is anything that its caller has not been given."""
        return bool(self._token_ids or self._end)

    def take_delta(self) -> CompletionOutput:
        """Return what is new, and start on the next delta.

        It gets copies. New lists that waited here for a step would look long-lived to Python's
        garbage collector, and bring on its full collections sooner.
        """
        parts = [] if self.holds_text else self._text
        text = "".join(parts)
        delta = CompletionOutput(
            index=self._index, text=text, answer=text, token_ids=self._token_ids.copy()
        )
        self._token_ids.clear()
        if self._logprobs is not None:
            delta.logprobs = self._logprobs.copy()
            delta.cumulative_logprob = self._cumulative_logprob
            self._logprobs.clear()
        if self._entropy is not None:
            delta.entropy = self._entropy.copy()
            self._entropy.clear()
        if self._survivors is not None:
            delta.sampling_mask = SamplingMask(self._survivors.copy())
            self._survivors.clear()
        if self._end:
            delta, self._end = replace(delta, **self._end), None
        if self._thinking_parts and parts:
            delta.answer = "".join(parts[self._thinking_parts :])
            self._thinking_parts = 0
        if self._earlier_answers is not None:
            self._earlier_answers.append(delta.answer)
        if self.parser:
            parsed = self.parser.read(delta)
            delta.answer = parsed.answer
            delta.tool_calls = [write_call(call, stream=False) for call in parsed.calls]
        if not self._shows_text:  # Stop rules and constraints have read it all the same.
            delta.text = delta.answer = ""
        parts.clear()
        return delta

    def add_token(
        self,
        token: int,
        logprobs: TokenLogprobs | None,
        hidden: bool,
        may_stop: bool,
        thought: Thought | None = None,
    ) -> str | None:
        """Add a token, with no text if it is `hidden`. Return the stop string that it completes."""
        self._token_ids.append(token)
        if logprobs:
            entries, entropy = logprobs
            if self._logprobs is not None:
                self._logprobs.append(entries)
                self._cumulative_logprob += entries[token].logprob
            if self._entropy is not None:
                self._entropy.append(entropy)
        piece = b"" if hidden or token in self._hidden else self._pieces[token]
        if self._first_space.is_pending and piece:
            piece = self._first_space.piece(token, is_answer=thought is None)
        if thought:
            return self._add_thought(piece, thought, may_stop)
        text, stop_string = self._detokenizer.push(piece, may_stop)
        self._text.append(text)
        return stop_string

    def add_survivors(self, ids: list[int]) -> None:
        """Add the next token's entry in the sampling mask."""
        assert self._survivors is not None
        self._survivors.append(ids)

    def _add_thought(self, piece: bytes, thought: Thought, may_stop: bool) -> str | None:
        """Count all text so far as thinking. The token that ends it may also start the answer."""
        cut = max(0, len(piece) - thought.answer_bytes)
        text, stop_string = self._detokenizer.push(piece[:cut], may_stop)
        self._text.append(text + self._detokenizer.flush() if thought.is_last else text)
        self._thinking_parts = len(self._text)
        self._first_space.await_answer()
        if piece[cut:] and stop_string is None:
            text, stop_string = self._detokenizer.push(piece[cut:], may_stop)
            self._text.append(text)
        return stop_string

    def flush_text(self, *, is_thinking: bool) -> None:
        """Release the text that was held back, since no more tokens will come."""
        self.holds_text = False
        self._text.append(self._detokenizer.flush())
        if is_thinking:
            self._thinking_parts = len(self._text)

    def whole_answer(self) -> str:
        """All of a guided sample's text after its thinking."""
        return "".join((self._earlier_answers or []) + self._text[self._thinking_parts :])

    def finish(
        self,
        reason: FinishReason,
        stop_reason: int | str | None,
        error: SampleError | None,
        observations: dict[str, Any],
        routed_experts: NDArray[Any] | None,
    ) -> None:
        """Write the sample's end into its last delta."""
        self._end = {
            "finish_reason": reason,
            "stop_reason": stop_reason,
            "error_code": error and error.code,
            "error": error and error.message,
            "observations": observations,
            "routed_experts": routed_experts,
        }
