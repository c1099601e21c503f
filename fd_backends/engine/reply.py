"""`Reply`: one sample's output as it grows, and the rules that end it."""

from __future__ import annotations

from fd_backends.engine.detokenizer import Detokenizer
from fd_backends.engine.outputs import CompletionOutput, FinishReason
from fd_backends.engine.scores import ScoreRow, to_logprobs
from fd_backends.engine.token_table import TokenTable
from fd_backends.sampling import SampledToken, SamplingParams
from fd_backends.sampling.hook_calls import HookError
from fd_backends.sampling.sampler import Sampler
from fd_backends.sampling.thinking import Phase


class Reply:
    def __init__(
        self, sampler: Sampler, params: SamplingParams, max_tokens: int, table: TokenTable
    ) -> None:
        self.finished = False
        self._sampler = sampler
        self._params = params
        self._max_tokens = max_tokens
        self._table = table
        self._detokenizer = Detokenizer(tuple(params.stop or ()), params.include_stop_str_in_output)
        self._guided_text: list[str] = []
        self._cumulative = None if params.logprobs is None else 0.0
        self._news = self._no_news()

    def _no_news(self) -> CompletionOutput:
        return CompletionOutput(
            index=self._sampler.index,
            logprobs=None if self._params.logprobs is None else [],
            cumulative_logprob=self._cumulative,
            entropy=[] if self._params.entropy else None,
        )

    def take_news(self) -> CompletionOutput:
        news, self._news = self._news, self._no_news()
        return news

    def add_token(self, token: int, scores: ScoreRow | None) -> None:
        sampler, params = self._sampler, self._params
        before = sampler.phase
        sampler.accept(token)
        self._news.token_ids.append(token)
        try:
            if scores:
                self._add_scores(token, scores)
        except HookError as error:
            return self.finish("error", error=str(error))

        is_stop = token in sampler.settings.stop_ids
        hidden = (params.skip_special_tokens and token in self._table.special) or (
            is_stop and (sampler.guide is not None or not params.include_stop_str_in_output)
        )
        may_stop = len(sampler.output) >= params.min_tokens and not is_stop
        text, stop_string = self._detokenizer.push(
            b"" if hidden else self._table.pieces[token], may_stop=may_stop
        )
        if before is Phase.THINKING and sampler.phase is Phase.ANSWERING:
            text += self._detokenizer.flush()
        self._add_text(text, is_answer=Phase.THINKING not in (before, sampler.phase))

        if is_stop:
            self.finish(
                "stop", stop_reason=token if token in (params.stop_token_ids or ()) else None
            )
        elif stop_string is not None:
            self.finish("stop", stop_reason=stop_string)
        elif len(sampler.output) >= self._max_tokens:
            self.finish("length")
        return None

    def _add_scores(self, token: int, scores: ScoreRow) -> None:
        news, settings = self._news, self._sampler.settings
        assert settings.question is not None
        logprob, rank, top_ids, top_logprobs, entropy = scores
        top_k = settings.question.top_k
        if news.logprobs is not None:
            news.logprobs.append(to_logprobs(token, scores, top_k, self._table.pieces))
            news.cumulative_logprob = self._cumulative = (self._cumulative or 0.0) + logprob
        if news.entropy is not None:
            news.entropy.append(entropy)
        if settings.observers:
            top = tuple(zip(top_ids[:top_k], top_logprobs, strict=False))
            self._sampler.observe(
                SampledToken(token_id=token, logprob=logprob, rank=rank, entropy=entropy, top=top)
            )

    def _add_text(self, text: str, *, is_answer: bool) -> None:
        self._news.text += text
        if is_answer:
            self._news.answer += text
            if self._sampler.guide:
                self._guided_text.append(text)

    def finish(
        self,
        reason: FinishReason,
        *,
        stop_reason: int | str | None = None,
        error: str | None = None,
    ) -> None:
        self.finished = True
        self._add_text(
            self._detokenizer.flush(), is_answer=self._sampler.phase is not Phase.THINKING
        )
        if reason == "stop" and (guide := self._sampler.guide):
            error = guide.violation("".join(self._guided_text), cut=isinstance(stop_reason, str))
        try:
            self._news.observations = self._sampler.observations()
        except HookError as failure:
            error = error or str(failure)
        self._news.finish_reason = "error" if error else reason
        self._news.stop_reason, self._news.error = stop_reason, error
