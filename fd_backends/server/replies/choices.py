"""`ChoiceWriter`: the form of a reply that chats and completions share, a list of choices."""

from __future__ import annotations

import base64
import io
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from fd_backends.engine import CompletionOutput, Engine, RequestOutput
from fd_backends.server.http.errors import ApiError
from fd_backends.server.replies import logprobs
from fd_backends.server.replies.writer import ReplyWriter
from fd_backends.server.requests.parsed_request import ParsedRequest

_DONE: Final = b"data: [DONE]\n\n"


def _as_npy_in_base64(array: NDArray[Any]) -> str:
    file = io.BytesIO()
    np.save(file, array)
    return base64.b64encode(file.getbuffer()).decode()


class ChoiceWriter(ReplyWriter):
    """Writes one choice for each sample of each prompt. A route adds its own fields to each."""

    prefix: str
    kinds: tuple[str, str]
    """The `object` of a whole reply, and of a chunk."""

    def __init__(self, parsed: ParsedRequest, engine: Engine, model: str) -> None:
        super().__init__(parsed, engine, model)
        self._head = {
            "id": f"{self.prefix}-{self._id}",
            "object": self.kinds[parsed.stream],
            "created": self._created,
            "model": model,
        }

    @abstractmethod
    def _body(
        self, index: int, output: CompletionOutput, first: RequestOutput | None
    ) -> dict[str, Any]:
        """Return the route's own fields of a choice. `first` is given for its first chunk."""

    def _extras(self, first: RequestOutput, choice: dict[str, Any]) -> dict[str, Any]:
        """Return the fields that only the first chunk has at its top level."""
        warnings = self._parsed.warnings + first.warnings
        return {"warnings": warnings} if warnings else {}

    def chunks(self, deltas: Mapping[int, RequestOutput]) -> list[dict[str, Any]]:
        """Make a chunk for each choice that has a delta. The keys are the prompts' numbers."""
        chunks = []
        for number, result in deltas.items():
            first = self._record_result(number, result)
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
        chunks = self.chunks(dict(sorted(results.items())))
        choices = [chunk["choices"][0] for chunk in chunks]
        return chunks[0] | {"choices": choices, "usage": self._usage()}

    def ending(self) -> bytes:
        usage = {**self._head, "choices": [], "usage": self._usage()}
        return self.encode([usage] * self._parsed.include_usage) + _DONE

    def failure(self, refusal: ApiError) -> bytes:
        return self.encode([refusal.body()]) + _DONE

    def _choice(
        self, index: int, output: CompletionOutput, first: RequestOutput | None
    ) -> dict[str, Any]:
        parsed = self._parsed
        self._record_sample(output)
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
