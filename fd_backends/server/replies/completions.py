"""Writes the replies of `/v1/completions`."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import Any

from fd_backends.engine import CompletionOutput, Engine, RequestOutput
from fd_backends.engine.outputs.logprobs import Entries
from fd_backends.server.replies import logprobs
from fd_backends.server.replies.choices import ChoiceWriter
from fd_backends.server.replies.text_offsets import TextOffsets
from fd_backends.server.requests.parsed_request import ParsedRequest
from fd_backends.tokenizer.first_space import FirstSpace


class CompletionWriter(ChoiceWriter):
    """Writes each sample's text as it was drawn, with its logprobs and their offsets."""

    prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def __init__(self, parsed: ParsedRequest, engine: Engine, model: str) -> None:
        super().__init__(parsed, engine, model)
        self._offsets: dict[int, TextOffsets] = {}

    def _body(
        self, index: int, output: CompletionOutput, first: RequestOutput | None
    ) -> dict[str, Any]:
        parsed, table = self._parsed, self._engine.tokenizer.table
        echo = parsed.echoes[index // parsed.samples] if first and parsed.echo else ""
        body = {"text": echo + output.text, **self._token_ids(output, first)}
        if parsed.logprobs is None:
            return body
        ids, entries, offsets = output.token_ids, output.logprobs or (), []
        echoed: Iterable[Entries | None] = ()
        if first:
            prompt = first.prompt_token_ids
            space = FirstSpace(
                table,
                starts_text=table.has_no_text(prompt),
                is_guided=parsed.is_guided and not output.text.startswith(" "),
            )
            hidden = table.special if parsed.hides_special else ()
            self._offsets[index] = TextOffsets(table, space, hidden, start=len(echo))
            if parsed.echo and first.prompt_logprobs:
                ids, echoed = prompt + ids, first.prompt_logprobs
                offsets = self._echo_offsets(index // parsed.samples, prompt)
        offsets = offsets + self._offsets[index].of(output.token_ids)
        lists = logprobs.for_completion(
            table,
            ids,
            chain(echoed, entries),
            offsets,
            parsed.logprobs,
            parsed.tokens_as_ids,
        )
        return body | {"logprobs": lists}

    def _echo_offsets(self, number: int, prompt: list[int]) -> list[int]:
        """A text has its tokenizer's offsets. Token ids have those of their decoding."""
        table = self._engine.tokenizer.table
        space = FirstSpace(table, starts_text=True, is_guided=False)
        return self._parsed.echo_offsets[number] or TextOffsets(table, space, ()).of(prompt)
