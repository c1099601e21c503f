"""What the worker keeps of each of vLLM's requests. The runner knows none of it."""

from __future__ import annotations

import dataclasses
from array import array
from typing import Any, Final

import numpy as np

from fd_backends.contract import InvalidRequestError, Scores, ScoreSpan
from fd_backends.engine.lifecycle.startup import Started
from fd_backends.engine.outputs.logprobs import HostScores
from fd_backends.engine.speculation.config import read_speculative_config
from fd_backends.engine.speculation.ngram import NgramIndex
from fd_backends.sampling import SamplingParams
from fd_backends.sampling.plan import make_query
from fd_backends.sampling.settings import RowQuery
from fd_backends.sampling.state import SamplingState

_SAME_FIELDS: Final = (
    "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty",
    "frequency_penalty", "logit_bias", "bad_words", "allowed_token_ids", "prompt_logprobs",
)  # fmt: skip


@dataclasses.dataclass(frozen=True, slots=True)
class Failure:
    """Why one request got no token from a step."""

    message: str
    is_bad_request: bool = False
    may_recompute: bool = False
    """Whether it gets another try, without drafts or other requests' blocks."""


def translate_params(given: Any) -> SamplingParams:
    """The core's parameters for what a worker does with vLLM's. Raises `InvalidRequestError`.

    vLLM itself handles `n`, stop rules, text and grammars.
    """
    if given.prompt_logprob_token_ids is not None:
        raise InvalidRequestError(
            "prompt_logprob_token_ids", "is not supported with FD_BACKEND; use prompt_logprobs"
        )
    if given.extra_args:
        raise InvalidRequestError(
            "extra_args", f"has {min(given.extra_args)!r}, which nothing reads with FD_BACKEND"
        )
    budget = given.thinking_token_budget
    return SamplingParams(
        **{name: getattr(given, name) for name in _SAME_FIELDS},
        max_tokens=None,
        min_tokens=0 if given.structured_outputs else given.min_tokens,
        ignore_eos=True,
        seed=None if given.seed is None else given.seed % 2**64,
        # Chosen tokens are picked out of the whole vocabulary.
        logprobs=-1 if given.logprob_token_ids else given.logprobs,
        logits_processors=[] if budget is None else [("thinking_budget", {"max_tokens": budget})],
    )


class Request:
    """One sample's tokens, blocks and sampling state. It lasts through preemption."""

    def __init__(
        self,
        name: str,
        prompt: list[int],
        given: Any,
        started: Started,
        *,
        with_sampling_mask: bool,
    ) -> None:
        """`given` is vLLM's `SamplingParams`. Raises `InvalidRequestError` and `HookError`."""
        self.name, self.prompt, self.params = name, tuple(prompt), given
        self.output: list[int] = []
        self.tables: list[array[int]] = []
        """Its blocks in each cache group."""
        self.has_had_nan = False

        options, vocab_limit = started.options, started.inputs.tokenizer.table.size
        builder = started.inputs.settings
        stops = {*given.stop_token_ids, given.eos_token_id} - {None}
        params = dataclasses.replace(
            translate_params(given),
            stop_token_ids=[token for token in stops if token < vocab_limit],
            logprobs_mode=options.logprobs_mode,
            return_sampling_mask=with_sampling_mask,
        )
        # vLLM bounds the logprobs by its own `max_logprobs`, so only one position is counted.
        settings = builder.build(self.prompt, params, max_tokens=1)
        self.sampling = SamplingState(settings, self.prompt, self.output, index=0)

        self.prompt_scores: list[HostScores] = []
        """Those of its prompt so far, in order, until they are handed over."""
        self.first_scored = self._next_scored = (given.prompt_logprob_start or 0) + 1
        """The position of the first token that has a score."""
        self._prompt_query = None
        if params.prompt_logprobs is not None:
            top_k = builder.top_k("prompt_logprobs", params.prompt_logprobs, len(prompt))
            self._prompt_query = RowQuery.in_mode(options.logprobs_mode, 1.0, top_k, entropy=False)

        self._ngrams, self._longest_ngram = None, 0
        if options.speculative_config and not settings.processors:
            asked = read_speculative_config(options.speculative_config)
            sizes = range(asked.min_ngram_size, asked.max_ngram_size + 1)
            self._ngrams = NgramIndex(self.prompt, [self.output], sizes)
            self._longest_ngram = asked.max_ngram_size

    @property
    def length(self) -> int:
        """How many tokens it has, the prompt's included."""
        return len(self.prompt) + len(self.output)

    def tokens(self, start: int, end: int) -> list[int]:
        """Its tokens at these positions."""
        size = len(self.prompt)
        return [*self.prompt[start:end], *self.output[max(0, start - size) : max(0, end - size)]]

    def append(self, token: int) -> None:
        """Take a sampled token."""
        self.output.append(token)
        self.sampling.advance(token)

    def span(self, start: int, end: int, first_row: int) -> ScoreSpan | None:
        """The rows of a chunk whose next prompt tokens still need their scores."""
        if not self._prompt_query or not (targets := self.prompt[self._next_scored : end + 1]):
            return None
        assert self._next_scored > start, "vLLM skips no row that has to be scored"
        return ScoreSpan(
            first_row=first_row + self._next_scored - 1 - start,
            targets=np.array(targets, np.int32),
            query=make_query([self._prompt_query] * len(targets)),
        )

    def add_prompt_scores(self, scores: HostScores) -> None:
        """Keep the answer to its last `span`."""
        self.prompt_scores.append(Scores(*(part.copy() for part in scores)))
        self._next_scored += len(scores.logprobs)

    def propose(self, count: int) -> list[int]:
        """Guess up to so many tokens: those that followed its last n-gram where that last stood."""
        if self._ngrams is None or self.has_had_nan:
            return []
        self._ngrams.update(0)
        recent = self._ngrams.tokens(0, self.length - self._longest_ngram, self.length)
        if (found := self._ngrams.find(recent)) is None:
            return []
        count = min(count, self.params.max_tokens - len(self.output) - 1)
        return self.tokens(found[1], found[1] + count)
