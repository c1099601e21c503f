"""The task of `generate --input`, which writes a reply to each line's prompt."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec

from fd_backends.cli.jobs import batch_lines
from fd_backends.cli.jobs.input_file import Line
from fd_backends.cli.jobs.line_params import SCORE_FIELDS, line_chat_options, line_params
from fd_backends.cli.jobs.task import Task, Work, prompt_of
from fd_backends.contract import InvalidRequestError
from fd_backends.engine import CompletionOutput, Engine, RequestOutput
from fd_backends.engine.entrypoints.chats import prepare_chat
from fd_backends.engine.entrypoints.translation import translate
from fd_backends.engine.inputs.prompts import read_cache_salt
from fd_backends.sampling import SamplingParams
from fd_backends.support import checks


def first_turns(system: str | None, prompt: str) -> list[dict[str, str]]:
    """The conversation in which a user says `prompt`."""
    pairs = ("system", system), ("user", prompt)
    return [{"role": role, "content": text} for role, text in pairs if text is not None]


def with_model_max_tokens(engine: Engine, params: SamplingParams) -> SamplingParams:
    """Replace the default of `--max-tokens` with the model's `max_new_tokens`, if it has one."""
    has_length = "max_tokens" in engine.model_defaults
    return dataclasses.replace(params, max_tokens=None) if has_length else params


@dataclasses.dataclass(frozen=True, kw_only=True)
class Generating(Task):
    """A line's seed follows from its place in the file, so no result depends on where it ran."""

    params: SamplingParams
    seed: int
    raw: bool
    system: str | None
    model: str
    max_tokens_is_given: bool
    """The flag's default gives way to the model's, and does not cut the replies to batch lines."""
    result_keys = (
        "output", "outputs", "token_ids", "finish_reason", "logprobs", "prompt_logprobs", "entropy",
        "prompt_entropy", "tool_calls", "observations", "routed_experts", "output_answer",
        "stop_reason", "cumulative_logprob", "error_code", "input_token_ids", "rendered_prompt",
        "warnings", "weight_version", "sampling_mask",
    )  # fmt: skip
    identifying_keys = ("output", "outputs")

    def settings(self) -> dict[str, Any]:
        params = {
            one.name: getattr(self.params, one.name) for one in dataclasses.fields(self.params)
        }
        del params["seed"], params["logprobs_mode"]  # The engine's options have these.
        return params | {
            "raw": self.raw,
            "system": self.system,
            "whether --max-tokens is given": self.max_tokens_is_given,
        }

    def prepare(self, engine: Engine, line: Line) -> Work:
        seed = ((self.seed << 32) + line.place) % (2**64 - 1)
        if batch_lines.is_batch_line(line):
            return self._prepare_batch_line(engine, line, seed)
        kind, prompt = prompt_of(line.fields)
        if self.system is not None and kind != "prompt":
            raise InvalidRequestError("--system", f"goes with a text, and this line has {kind}")
        usual = (
            self.params if self.max_tokens_is_given else with_model_max_tokens(engine, self.params)
        )
        params = line_params(engine, usual, line.fields, seed)
        is_raw = kind == "prompt_token_ids" or (kind == "prompt" and self.raw)
        options = line_chat_options(engine, line.fields, is_raw=is_raw)
        how: dict[str, Any] = {"stream": False, "cache_salt": read_cache_salt(line.fields)}
        if is_raw:
            request = translate(engine, {kind: prompt}, params, **how).request
            return Work([request], partial(_summarize, is_chat=False))
        turns = (
            prompt if kind == "messages" else first_turns(self.system, checks.text(kind, prompt))
        )
        request = prepare_chat(engine, turns, params, options=options, **how)
        return Work([request], partial(_summarize, is_chat=True))

    def _prepare_batch_line(self, engine: Engine, line: Line, seed: int) -> Work:
        params = self.params
        for flag, is_given in {
            "--raw": self.raw,
            "--system": self.system is not None,
            "--logprobs": params.logprobs is not None,
            "--prompt-logprobs": params.prompt_logprobs is not None,
            "a constraint's flag": params.guided_decoding is not None,
        }.items():
            if is_given:
                raise InvalidRequestError(flag, "does not go with a batch line; set it in `body`")
        defaults = {name: getattr(params, name) for name in ("temperature", "top_p", "top_k")}
        defaults |= {"stop": list(params.stop or ()), "seed": seed}
        most = params.max_tokens if self.max_tokens_is_given else None
        return batch_lines.prepare(engine, line, self.model, defaults, most)

    def copied_fields(self, line: Line) -> dict[str, Any]:
        if batch_lines.is_batch_line(line):
            return batch_lines.copied_fields(line)
        return super().copied_fields(line)

    def replaced_keys(self, line: Line) -> list[str]:
        if batch_lines.is_batch_line(line):
            return batch_lines.replaced_keys(line)
        return super().replaced_keys(line)

    def is_answer(self, line: Line, row: Mapping[str, Any]) -> bool:
        if batch_lines.is_batch_line(line):
            return row.get("id") == batch_lines.row_id(line)
        return super().is_answer(line, row)

    def lost_keys(self, line: Line) -> list[str]:
        """A number or a bool under one of three keys asks for the result that replaces it."""
        asking = [key for key in SCORE_FIELDS if isinstance(line.fields.get(key), int)]
        return [key for key in self.replaced_keys(line) if key not in asking]

    def refusal(self, line: Line, error: ValueError) -> dict[str, Any]:
        if batch_lines.is_batch_line(line):
            return batch_lines.refusal(line, error)
        return super().refusal(line, error)


def _summarize(results: list[RequestOutput], *, is_chat: bool) -> dict[str, Any]:
    """One sample's fields stand in the row itself. Several stand in its list `outputs`.

    The counts of cached and drafted tokens are left out, since they depend on the schedule.
    """
    [result] = results
    samples = [*map(_sample, result.outputs)]
    errors = [
        {"error": output.error, "error_code": output.error_code}
        for output in result.outputs
        if output.error
    ]
    about_prompt = {
        "input_token_ids": result.prompt_token_ids,
        "rendered_prompt": result.prompt if is_chat else None,
        "prompt_logprobs": result.prompt_logprobs,
        "prompt_entropy": result.prompt_entropy,
        "warnings": result.warnings or None,
        "weight_version": result.weight_version,
    }
    row = samples[0] if len(samples) == 1 else {"outputs": samples}
    return row | _plain(about_prompt) | (errors[0] if errors else {})


def _sample(output: CompletionOutput) -> dict[str, Any]:
    experts = output.routed_experts
    return _plain(
        {
            "output": output.text,
            "output_answer": output.answer,  # Many data sets have an `answer` of their own.
            "token_ids": output.token_ids,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
            "logprobs": output.logprobs,
            "cumulative_logprob": output.cumulative_logprob,
            "entropy": output.entropy,
            "tool_calls": output.tool_calls or None,
            "observations": output.observations or None,
            "routed_experts": None if experts is None else experts.tolist(),
            "sampling_mask": output.sampling_mask and output.sampling_mask.token_ids,
            "error": output.error,
            "error_code": output.error_code,
        }
    )


def _plain(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are set, in types that JSON has. An observer may return anything."""
    given = {key: value for key, value in fields.items() if value is not None}
    return dict(msgspec.to_builtins(given, builtin_types=[bytes], enc_hook=repr))
