"""`Request`: a checked prompt and its samples."""

from __future__ import annotations

import asyncio
from concurrent.futures import Future

from fd_backends.engine.outputs.results import RequestOutput
from fd_backends.engine.scheduling.sequence import Sequence
from fd_backends.guided.grammar import Grammar
from fd_backends.tokenizer.token_table import TokenTable


class Request:
    """Made by `Engine.prepare`, and given once to `Engine.add`."""

    def __init__(
        self,
        request_id: str,
        prompt: str | None,
        token_ids: list[int],
        grammar: Future[Grammar] | None,
        stream: bool,
    ) -> None:
        self.request_id = request_id
        self.prompt_token_ids = token_ids
        self._prompt = prompt
        self._grammar = grammar
        self._sequences: list[Sequence] = []
        self._stream = stream
        self._with_news: dict[Sequence, None] = {}
        """Used only by a request with several samples."""
        self._unfinished = 0
        self._added = self._announced = False
        self._cached_tokens = 0
        self._warnings: tuple[str, ...] = ()
        self._weight_version: str | None = None

    def wait(self) -> None:
        """Block until its grammar has compiled. Raises `InvalidRequestError` if it is refused."""
        if self._grammar:
            self._grammar.result()

    async def wait_async(self) -> None:
        """`wait`, for asyncio."""
        if self._grammar:  # Other requests share the future, so it must never be cancelled.
            await asyncio.shield(asyncio.wrap_future(self._grammar))

    def _take_news(self, table: TokenTable) -> RequestOutput | None:
        """Nothing is reported before the prompt's scores, so that the first output holds them."""
        first = self._sequences[0]
        if first.scores and not first.scores.complete and not first.reply.finished:
            return None
        if len(self._sequences) == 1:
            outputs = [first.reply.take_news()]
        else:
            outputs = [sequence.reply.take_news() for sequence in self._with_news]
            outputs.sort(key=lambda output: output.index)
            self._with_news.clear()
        news = RequestOutput(
            request_id=self.request_id,
            prompt=self._prompt,
            prompt_token_ids=self.prompt_token_ids,
            outputs=outputs,
            finished=self._unfinished == 0,
            num_cached_tokens=self._cached_tokens,
            warnings=self._warnings,
            weight_version=self._weight_version,
        )
        if not self._announced and first.scores and first.scores.complete:
            news.prompt_logprobs = [None, *first.scores.entries(first.sampler.prompt, table)]
            if first.scores.query.entropy:
                news.prompt_entropy = [None, *first.scores.entropy()]
        self._announced = True
        return news
