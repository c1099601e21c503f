"""`Reply`: one sample's output as it grows, and the rules that end it."""

from __future__ import annotations

from fd_backends.engine.outputs.detokenizer import Detokenizer
from fd_backends.engine.outputs.logprobs import Entries
from fd_backends.engine.outputs.results import CompletionOutput, FinishReason
from fd_backends.sampling import SampledToken, SamplingParams
from fd_backends.sampling.hook_calls import HookError
from fd_backends.sampling.state import SamplingState
from fd_backends.sampling.thinking import Phase
from fd_backends.tokenizer.token_table import TokenTable


class Reply:
    def __init__(
        self, sampler: SamplingState, params: SamplingParams, max_tokens: int, table: TokenTable
    ) -> None:
        self.finished = False
        self._sampler = sampler
        self._params = params
        self._max_tokens = max_tokens
        self._table = table
        self._stop_ids = sampler.settings.stop_ids
        self._observed = bool(sampler.settings.observers)
        self._detokenizer = Detokenizer(tuple(params.stop or ()), params.include_stop_str_in_output)
        self._guided_text: list[str] = []
        self._hidden = table.special if params.skip_special_tokens else frozenset()
        self._news = CompletionOutput(
            index=sampler.index,
            logprobs=None if params.logprobs is None else [],
            cumulative_logprob=None if params.logprobs is None else 0.0,
            entropy=[] if params.entropy else None,
        )
        self._text: list[str] = []
        self._thinking_parts = 0
        """The parts of `_text` that come before the answer."""

    @property
    def has_news(self) -> bool:
        return bool(self._news.token_ids or self._news.finish_reason)

    def take_news(self) -> CompletionOutput:
        news, parts = self._news, self._text
        news.text = news.answer = "".join(parts)
        if self._thinking_parts:
            news.answer = "".join(parts[self._thinking_parts :])
            self._thinking_parts = 0
        if self._sampler.guide:
            self._guided_text.append(news.answer)
        parts.clear()
        self._news = CompletionOutput(
            index=news.index,
            logprobs=None if news.logprobs is None else [],
            cumulative_logprob=news.cumulative_logprob,
            entropy=None if news.entropy is None else [],
        )
        return news

    def add_token(self, token: int, answer: tuple[Entries, float] | None) -> None:
        """`answer` has the token's logprobs and entropy. This runs for every token of a step."""
        sampler, params, news = self._sampler, self._params, self._news
        thinking = sampler.accept(token)
        news.token_ids.append(token)
        if answer:
            entries, entropy = answer
            if news.logprobs is not None:
                news.logprobs.append(entries)
                news.cumulative_logprob = (news.cumulative_logprob or 0.0) + entries[token].logprob
            if news.entropy is not None:
                news.entropy.append(entropy)
            if self._observed:
                try:
                    self._observe(token, entries, entropy)
                except HookError as error:
                    return self.finish("error", error=str(error))

        is_stop, count = token in self._stop_ids, len(sampler.output)
        hidden = token in self._hidden or (
            is_stop and (sampler.guide is not None or not params.include_stop_str_in_output)
        )
        text, stop_string = self._detokenizer.push(
            b"" if hidden else self._table.pieces[token], count >= params.min_tokens and not is_stop
        )
        self._text.append(text)
        if thinking:
            if sampler.phase is Phase.ANSWERING:
                self._text.append(self._detokenizer.flush())
            self._thinking_parts = len(self._text)

        if is_stop:
            self.finish(
                "stop", stop_reason=token if token in (params.stop_token_ids or ()) else None
            )
        elif stop_string is not None:
            self.finish("stop", stop_reason=stop_string)
        elif count >= self._max_tokens:
            self.finish("length")
        return None

    def _observe(self, token: int, entries: Entries, entropy: float) -> None:
        query, own = self._sampler.settings.query, entries[token]
        assert query is not None
        ranked = sorted(entries.items(), key=lambda entry: entry[1].rank)[: query.top_k]
        top = tuple((id_, entry.logprob) for id_, entry in ranked)
        self._sampler.observe(
            SampledToken(
                token_id=token, logprob=own.logprob, rank=own.rank, entropy=entropy, top=top
            )
        )

    def finish(
        self,
        reason: FinishReason,
        *,
        stop_reason: int | str | None = None,
        error: str | None = None,
    ) -> None:
        self.finished = True
        self._text.append(self._detokenizer.flush())
        if self._sampler.phase is Phase.THINKING:
            self._thinking_parts = len(self._text)
        if reason == "stop" and (guide := self._sampler.guide):
            answer = "".join(self._guided_text + self._text[self._thinking_parts :])
            error = guide.violation(answer, cut=isinstance(stop_reason, str))
        try:
            self._news.observations = self._sampler.observations()
        except HookError as failure:
            error = error or str(failure)
        self._news.finish_reason = "error" if error else reason
        self._news.stop_reason, self._news.error = stop_reason, error
