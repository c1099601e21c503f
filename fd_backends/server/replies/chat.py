"""Writes the replies of `/v1/chat/completions`."""

from __future__ import annotations

from typing import Any

from fd_backends.engine import CompletionOutput, Engine, RequestOutput
from fd_backends.server.replies import logprobs
from fd_backends.server.replies.choices import ChoiceWriter
from fd_backends.server.requests.parsed_request import ParsedRequest
from fd_backends.tool_calls.parser import write_call


class ChatWriter(ChoiceWriter):
    """Writes each sample's reasoning, content and tool calls as a message, or as its deltas."""

    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, parsed: ParsedRequest, engine: Engine, model: str) -> None:
        super().__init__(parsed, engine, model)
        self._parsers = [self._new_parser(sample) for sample in range(parsed.samples)]

    def _with_openings(
        self, number: int, outputs: list[CompletionOutput]
    ) -> list[CompletionOutput]:
        """Open each streamed choice with an empty delta.

        OpenAI's SDK would count a token in the first chunk twice.
        """
        new = [
            o.index for o in outputs if self._parsed.stream and o.index not in self._started_choices
        ]
        return [CompletionOutput(index=index) for index in new] + outputs

    def _extras(self, first: RequestOutput, choice: dict[str, Any]) -> dict[str, Any]:
        ids = {"prompt_token_ids": first.prompt_token_ids} if self._parsed.return_token_ids else {}
        return super()._extras(first, choice) | ids | {"prompt_logprobs": choice["prompt_logprobs"]}

    def _body(
        self, index: int, output: CompletionOutput, first: RequestOutput | None
    ) -> dict[str, Any]:
        parsed, parts = self._parsed, self._parsers[index].read(output)
        message: dict[str, Any] = {"role": "assistant"} if first else {}
        body: dict[str, Any] = {"delta" if parsed.stream else "message": message}
        body["finish_reason"] = parts.finish_reason
        if parts.reasoning is not None:
            message["reasoning_content"] = message["reasoning"] = parts.reasoning
        if parts.calls:
            message["tool_calls"] = [write_call(call, stream=parsed.stream) for call in parts.calls]
        content = parsed.echoes[0] + parts.content if first and parsed.echo else parts.content
        message["content"] = content or (None if parsed.reply_format.call_patterns else "")
        message |= self._token_ids(output, first)
        if parsed.logprobs is not None:
            entries = output.logprobs or ()
            body["logprobs"] = logprobs.for_chat(entries, parsed.logprobs, parsed.tokens_as_ids)
        return body
