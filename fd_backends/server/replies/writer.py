"""Writes the engine's outputs as OpenAI's replies, whole or in chunks."""

from __future__ import annotations

import base64
import io
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, Final

import msgspec
import numpy as np
from numpy.typing import NDArray

from fd_backends.engine import CompletionOutput, Engine, RequestOutput
from fd_backends.engine.outputs.results import ENGINE_FAULTS
from fd_backends.server.http.errors import ApiError
from fd_backends.server.replies import logprobs
from fd_backends.server.replies.text_offsets import TextOffsets
from fd_backends.server.requests.parsed_request import ParsedRequest
from fd_backends.tokenizer.first_space import FirstSpace
from fd_backends.tool_calls.answer_tags import AnswerUnwrapper
from fd_backends.tool_calls.parser import ToolCallParser, write_call

_DONE: Final = b"data: [DONE]\n\n"
_EXPERT_IDS_PER_VALUE: Final = 256  # So many take about as long to write as one logprob.


def _as_npy_in_base64(array: NDArray[Any]) -> str:
    file = io.BytesIO()
    np.save(file, array)
    return base64.b64encode(file.getbuffer()).decode()


class ReplyWriter(ABC):
    """Turns the engine's outputs for one HTTP request into a reply in OpenAI's format."""

    prefix: str
    kinds: tuple[str, str]
    """The `object` of a whole reply, and of a chunk."""

    def __init__(self, parsed: ParsedRequest, engine: Engine, model: str) -> None:
        self.failed: list[CompletionOutput] = []
        """The last output of each sample that ended with an error."""
        self._parsed = parsed
        self._engine = engine
        self._head = {
            "id": f"{self.prefix}-{parsed.reply_id or uuid.uuid4().hex}",
            "object": self.kinds[parsed.stream],
            "created": 0 if parsed.reply_id else int(time.time()),
            "model": model,
        }
        self._started_choices: set[int] = set()
        self._first_outputs: dict[int, RequestOutput] = {}
        """Each prompt's first output, which holds the prompt's logprobs."""
        self._prompt_tokens = sum(len(request.prompt_token_ids) for request in parsed.requests)
        self._new_tokens = 0
        self._draft_counts: dict[int, tuple[int, int]] = {}
        """For each prompt, the drafts that were verified and those that were accepted."""

    @abstractmethod
    def _body(
        self, index: int, output: CompletionOutput, first: RequestOutput | None
    ) -> dict[str, Any]:
        """Return the route's own fields of a choice. `first` is given for its first chunk."""

    def _extras(self, first: RequestOutput, choice: dict[str, Any]) -> dict[str, Any]:
        """Return the fields that only the first chunk has at its top level."""
        warnings = self._parsed.warnings + first.warnings
        return {"warnings": warnings} if warnings else {}

    def count_values(self, deltas: Mapping[int, RequestOutput]) -> int:
        """About how many tokens and logprobs the chunks for these deltas will hold."""
        parsed, values = self._parsed, 0
        scores_prompt = parsed.prompt_logprobs is not None
        repeats_prompt = parsed.echo or parsed.return_token_ids or scores_prompt
        per_token = 1 + max(parsed.prompt_logprobs or 0, parsed.logprobs or 0)
        for number, result in deltas.items():
            for output in result.outputs:
                values += len(output.token_ids) * (1 + (parsed.logprobs or 0))
                if output.routed_experts is not None:
                    values += output.routed_experts.size // _EXPERT_IDS_PER_VALUE
                index = number * parsed.samples + output.index
                if repeats_prompt and index not in self._started_choices:
                    values += len(result.prompt_token_ids) * per_token
        return values

    def chunks(self, deltas: Mapping[int, RequestOutput]) -> list[dict[str, Any]]:
        """Make a chunk for each choice that has a delta. The keys are the prompts' numbers."""
        chunks = []
        for number, result in deltas.items():
            first = self._first_outputs.setdefault(number, result)
            self._draft_counts[number] = result.num_drafted_tokens, result.num_accepted_tokens
            for output in self._with_openings(number, result.outputs):
                index = number * self._parsed.samples + output.index
                choice = self._choice(
                    index, output, None if index in self._started_choices else first
                )
                chunk: dict[str, Any] = {**self._head, "choices": [choice]}
                if not self._started_choices:
                    chunk |= self._extras(first, choice)
                if self._parsed.continuous_usage:
                    chunk["usage"] = self._usage()
                self._started_choices.add(index)
                chunks.append(chunk)
        return chunks

    def _with_openings(
        self, number: int, outputs: list[CompletionOutput]
    ) -> list[CompletionOutput]:
        return outputs

    def whole(self, results: Mapping[int, RequestOutput]) -> dict[str, Any]:
        """Make the reply to a request that is not streamed, from each prompt's whole output."""
        chunks = self.chunks(dict(sorted(results.items())))
        choices = [chunk["choices"][0] for chunk in chunks]
        return chunks[0] | {"choices": choices, "usage": self._usage()}

    def encode_whole(self, results: Mapping[int, RequestOutput]) -> bytes:
        """Encode `whole` one choice at a time: encoding holds the GIL, and joining does not."""
        reply, encode = self.whole(results), msgspec.json.encode
        if len(reply.get("choices", ())) < 2:
            return encode(reply)
        choices = [part for choice in reply.pop("choices") for part in (b",", encode(choice))]
        return b"".join([b'{"choices":[', *choices[1:], b"],", encode(reply)[1:]])

    def failure_of_all(self) -> ApiError | None:
        """If all samples have failed, the first error: a 500 if the engine caused it, or a 400."""
        if len(self.failed) < len(self._parsed.requests) * self._parsed.samples:
            return None
        first = self.failed[0]
        status = 500 if first.error_code in ENGINE_FAULTS else 400
        return ApiError(status, str(first.error), code=first.error_code)

    def opening(self) -> list[dict[str, Any]]:
        """Make the chunks that a stream starts with, before any token is drawn."""
        return []

    def ending(self) -> bytes:
        """Encode the events that end a stream."""
        usage = {**self._head, "choices": [], "usage": self._usage()}
        return self.encode([usage] * self._parsed.include_usage) + _DONE

    def failure(self, refusal: ApiError) -> bytes:
        """Encode the events that end a stream which has failed."""
        return self.encode([refusal.body()]) + _DONE

    def encode(self, chunks: Iterable[dict[str, Any]]) -> bytes:
        """Encode each chunk as one server-sent event."""
        encode = msgspec.json.encode
        return b"".join([b"%b%b\n\n" % (self.event_start(one), encode(one)) for one in chunks])

    def event_start(self, chunk: dict[str, Any]) -> bytes:
        """Return what stands before a chunk's JSON in its event."""
        return b"data: "

    def _usage(self) -> dict[str, Any]:
        cached = sum(first.num_cached_tokens for first in self._first_outputs.values())
        usage: dict[str, Any] = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._new_tokens,
            "total_tokens": self._prompt_tokens + self._new_tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        if self._engine.options.speculative_config:
            accepted = sum(count for _, count in self._draft_counts.values())
            drafted = sum(count for count, _ in self._draft_counts.values())
            usage["completion_tokens_details"] = {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": drafted - accepted,
            }
        return usage

    def _choice(
        self, index: int, output: CompletionOutput, first: RequestOutput | None
    ) -> dict[str, Any]:
        parsed = self._parsed
        self._new_tokens += len(output.token_ids)
        choice: dict[str, Any] = {
            "index": index,
            "logprobs": None,
            "finish_reason": output.finish_reason,
            **self._body(index, output, first),
        }
        if output.finish_reason:
            choice["stop_reason"] = output.stop_reason
            choice["weight_version"] = self._first_outputs[index // parsed.samples].weight_version
        if output.error:
            self.failed.append(output)
            choice["error"], choice["error_code"] = output.error, output.error_code
        if output.entropy is not None:
            choice["entropy"] = output.entropy
        if output.routed_experts is not None:
            choice["routed_experts"] = _as_npy_in_base64(output.routed_experts)
        if parsed.return_token_ids:
            choice["token_ids"] = output.token_ids
        if first:
            choice["prompt_logprobs"] = None
        if first and first.prompt_logprobs and parsed.prompt_logprobs is not None:
            choice["prompt_logprobs"] = logprobs.for_prompt(
                first.prompt_logprobs, parsed.prompt_logprobs, parsed.decodes_tokens
            )
        if first and first.prompt_entropy:
            choice["prompt_entropy"] = first.prompt_entropy
        return choice

    def _token_ids(self, output: CompletionOutput, first: RequestOutput | None) -> dict[str, Any]:
        """Return the fields that `return_token_ids` adds in FastDeploy's format."""
        if not self._parsed.return_token_ids:
            return {}
        decode = self._engine.tokenizer.decode
        ids = {
            "completion_token_ids": output.token_ids,
            "completion_tokens": decode(
                output.token_ids, starts_text=bool(first and self._parsed.starts_text)
            ),
        }
        if first:
            prompt = first.prompt_token_ids
            ids |= {"prompt_token_ids": prompt, "prompt_tokens": decode(prompt)}
        return ids


class ChatWriter(ReplyWriter):
    """Writes the replies of `/v1/chat/completions`, with thinking and tool calls split off."""

    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, parsed: ParsedRequest, engine: Engine, model: str) -> None:
        super().__init__(parsed, engine, model)
        patterns, tags, samples = parsed.call_patterns, parsed.answer_tags, range(parsed.samples)
        seeds = [parsed.reply_id and f"{parsed.reply_id} {sample}" for sample in samples]
        self._call_parsers = [ToolCallParser(patterns, seed) for seed in seeds if patterns]
        self._unwrappers = [AnswerUnwrapper(*tags) for _ in samples if tags]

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
        parsed, content = self._parsed, output.answer
        message: dict[str, Any] = {"role": "assistant"} if first else {}
        body: dict[str, Any] = {"delta" if parsed.stream else "message": message}
        if thinking := output.text[: len(output.text) - len(content)]:
            for mark in self._engine.thinking_marks:
                thinking = thinking.replace(mark, "")
            message["reasoning_content"] = message["reasoning"] = thinking
        if self._unwrappers:
            content = self._unwrappers[index].read(content, last=bool(output.finish_reason))
        if self._call_parsers:
            call_parser = self._call_parsers[index]
            content, calls = call_parser.read(content, last=bool(output.finish_reason))
            if calls:
                message["tool_calls"] = [write_call(call, stream=parsed.stream) for call in calls]
            if call_parser.count and output.finish_reason == "stop":
                body["finish_reason"] = "tool_calls"
        if first and parsed.echo:
            content = parsed.echoes[0] + content
        message["content"] = content or (None if self._call_parsers else "")
        message |= self._token_ids(output, first)
        if parsed.logprobs is not None:
            entries = output.logprobs or ()
            body["logprobs"] = logprobs.for_chat(entries, parsed.logprobs, parsed.tokens_as_ids)
        return body


class CompletionWriter(ReplyWriter):
    """Writes the replies of `/v1/completions`."""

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
        echoed: Iterable[logprobs.Entry | None] = ()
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
