"""`ReplyWriter`: what the writers of all routes share, which is usage, failures and events."""

from __future__ import annotations

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, Final

import msgspec

from fd_backends.engine import CompletionOutput, Engine, RequestOutput
from fd_backends.engine.outputs.reply_parser import ReplyParser
from fd_backends.engine.outputs.results import ENGINE_FAULTS
from fd_backends.server.http.errors import ApiError
from fd_backends.server.requests.parsed_request import ParsedRequest

_EXPERT_IDS_PER_VALUE: Final = 256  # So many take about as long to write as one logprob.


class ReplyWriter(ABC):
    """Turns the engine's outputs for one HTTP request into a reply in OpenAI's format."""

    def __init__(self, parsed: ParsedRequest, engine: Engine, model: str) -> None:
        self.failed: list[CompletionOutput] = []
        """The last output of each sample that ended with an error."""
        self._parsed = parsed
        self._engine = engine
        self._id = parsed.reply_id or uuid.uuid4().hex
        self._created = 0 if parsed.reply_id else int(time.time())
        self._started_choices: set[int] = set()
        self._first_outputs: dict[int, RequestOutput] = {}
        """Each prompt's first output, which holds the prompt's logprobs."""
        self._prompt_tokens = sum(len(request.prompt_token_ids) for request in parsed.requests)
        self._new_tokens = 0
        self._draft_counts: dict[int, tuple[int, int]] = {}
        """For each prompt, the drafts that were verified and those that were accepted."""

    @abstractmethod
    def chunks(self, deltas: Mapping[int, RequestOutput]) -> list[dict[str, Any]]:
        """Make a stream's next chunks. The keys are the prompts' numbers."""

    @abstractmethod
    def whole(self, results: Mapping[int, RequestOutput]) -> dict[str, Any]:
        """Make the reply to a request that is not streamed, from each prompt's whole output."""

    @abstractmethod
    def ending(self) -> bytes:
        """Encode the events that end a stream."""

    @abstractmethod
    def failure(self, refusal: ApiError) -> bytes:
        """Encode the events that end a stream which has failed."""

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

    def encode(self, chunks: Iterable[dict[str, Any]]) -> bytes:
        """Encode each chunk as one server-sent event."""
        encode = msgspec.json.encode
        return b"".join([b"%b%b\n\n" % (self.event_start(one), encode(one)) for one in chunks])

    def event_start(self, chunk: dict[str, Any]) -> bytes:
        """Return what stands before a chunk's JSON in its event."""
        return b"data: "

    def _record_result(self, number: int, result: RequestOutput) -> RequestOutput:
        """Note a prompt's next output for the usage, and return that prompt's first output."""
        self._draft_counts[number] = result.num_drafted_tokens, result.num_accepted_tokens
        return self._first_outputs.setdefault(number, result)

    def _record_sample(self, output: CompletionOutput) -> None:
        """Note a sample's next delta for the usage, and its failure if it has one."""
        self._new_tokens += len(output.token_ids)
        if output.error:
            self.failed.append(output)

    def _new_parser(self, sample: int) -> ReplyParser:
        """The calls' ids are random, unless the reply's id is fixed."""
        fixed = self._parsed.reply_id
        return self._parsed.reply_format.new_parser(fixed and f"{fixed} {sample}")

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
