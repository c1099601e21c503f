"""`fd-backends generate`."""

from __future__ import annotations

import dataclasses
import random
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Final

import msgspec
import typer
from typer import Argument, Option

from fd_backends.cli.engine_flags import Load
from fd_backends.cli.jobs.running import Line, OutputFlag, Task, answer_file
from fd_backends.cli.score_view import show_scores
from fd_backends.cli.terminal import report, write_json
from fd_backends.contract import InvalidRequestError
from fd_backends.engine import LLM, Engine, Request, RequestOutput
from fd_backends.guided import GuidedDecodingParams
from fd_backends.guided.params import MAX_BYTES
from fd_backends.sampling import SamplingParams
from fd_backends.support import checks
from fd_backends.support.safe_output import harmless
from fd_backends.support.text_files import read_text

_CONSTRAINT_LIMIT: Final = MAX_BYTES + 1  # Enough of a file for it to be refused for its size.
_PER_LINE: Final = ("max_tokens", "temperature", "top_p", "top_k", "stop", "seed")


@dataclasses.dataclass(frozen=True)
class _Generating(Task):
    """The task of `generate --input`, which writes a reply to each line's prompt.

    A line's seed follows from its place in the file, so no result depends on which replica ran it.
    """

    params: SamplingParams
    seed: int
    raw: bool
    system: str | None
    prompt_keys = (*Task.prompt_keys, "messages")
    result_keys = ("output", "token_ids", "finish_reason", "logprobs", "prompt_logprobs")

    def prepare(self, engine: Engine, key: str, prompt: Any, line: Line) -> Request:
        if self.system is not None and key != "prompt":
            raise InvalidRequestError("--system", f"goes with a text, and this line has {key}")
        own = {name: line.fields[name] for name in _PER_LINE if line.fields.get(name) is not None}
        own.setdefault("seed", ((self.seed << 32) + line.place) % (2**64 - 1))
        params = dataclasses.replace(self.params, **own)
        if key == "prompt_token_ids" or (key == "prompt" and self.raw):
            return engine.prepare({key: prompt}, params, stream=False)
        turns = prompt if key == "messages" else _turns(self.system, checks.text(key, prompt))
        text = engine.tokenizer.render_chat(
            turns, add_generation_prompt=True, continue_final_message=False, options={}
        )
        return engine.prepare(text, params, add_special_tokens=False, stream=False)

    def summarize(self, result: RequestOutput) -> dict[str, Any]:
        [out] = result.outputs
        values = out.text, out.token_ids, out.finish_reason, out.logprobs, result.prompt_logprobs
        plain = msgspec.to_builtins(values, builtin_types=[bytes])
        return {key: v for key, v in zip(self.result_keys, plain, strict=True) if v is not None}


def _turns(system: str | None, prompt: str) -> list[dict[str, str]]:
    pairs = ("system", system), ("user", prompt)
    return [{"role": role, "content": text} for role, text in pairs if text is not None]


def generate(
    load: Load,
    prompt: Annotated[str | None, Argument(help="What the user says.")] = None,
    source: Annotated[
        Path | None, Option("--input", help='JSON lines, each with "prompt" or "messages".')
    ] = None,
    target: OutputFlag = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue the text, without the chat template.")
    ] = False,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    max_tokens: Annotated[int, Option(help="The longest reply.")] = 256,
    temperature: Annotated[
        float | None, Option(help="0 is greedy; by default, the model's.")
    ] = None,
    top_p: Annotated[float | None, Option(help="By default, the model's.")] = None,
    top_k: Annotated[int | None, Option(help="By default, the model's.")] = None,
    stop: Annotated[list[str] | None, Option(help="A stop string; may be repeated.")] = None,
    json_schema: Annotated[Path | None, Option(help="A file with the reply's JSON schema.")] = None,
    json_object: Annotated[bool, Option("--json-object", help="Reply with a JSON object.")] = False,
    regex: Annotated[str | None, Option(help="A pattern for the whole reply.")] = None,
    choice: Annotated[list[str] | None, Option(help="An allowed reply; may be repeated.")] = None,
    grammar: Annotated[Path | None, Option(help="A file with an EBNF grammar.")] = None,
    logprobs: Annotated[
        int | None, Option(help="With --json: each token's logprob and this many top ones.")
    ] = None,
    prompt_logprobs: Annotated[
        bool, Option("--prompt-logprobs", help="Score the prompt too.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print the result as one JSON object.")] = False,
) -> None:
    """Answer a prompt, streaming the reply."""
    if (prompt is None) == (source is None):
        raise InvalidRequestError("generate", "needs either PROMPT or --input")
    if target is not None and source is None:
        raise InvalidRequestError("--output", "needs --input")
    if raw and system is not None:
        raise InvalidRequestError("--system", "needs the chat template, which --raw turns off")
    if logprobs is not None and not (as_json or source):
        raise InvalidRequestError("--logprobs", "needs --json")
    guided = None
    if json_object or any(value is not None for value in (json_schema, regex, choice, grammar)):
        guided = GuidedDecodingParams(
            json=read_text(json_schema, _CONSTRAINT_LIMIT) if json_schema else None,
            json_object=json_object,
            regex=regex,
            choice=choice,
            grammar=read_text(grammar, _CONSTRAINT_LIMIT) if grammar else None,
        )
    params = SamplingParams(
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        stop=stop,
        guided_decoding=guided,
        logprobs=logprobs,
        prompt_logprobs=0 if prompt_logprobs else None,
    )
    if source is not None:
        seed = random.getrandbits(64) if load.options.seed is None else load.options.seed
        failures = answer_file(load, _Generating(params, seed, raw, system), source, target)
        raise typer.Exit(int(failures > 0))
    turns = _turns(system, prompt := checks.text("prompt", prompt))
    with load() as llm:
        result = _follow(
            llm,
            llm.stream(prompt, params) if raw else llm.stream_chat(turns, params),
            shown=not as_json,
        )
    if as_json:
        write_json(msgspec.to_builtins(result, builtin_types=[bytes]))
    if error := result.outputs[0].error:
        report(f"error: {error}")
        raise typer.Exit(1)


def _follow(llm: LLM, stream: Iterable[RequestOutput], *, shown: bool) -> RequestOutput:
    """Join the stream's outputs, printing the text as it comes and then the rates."""
    start = first = time.perf_counter()
    result = None
    for delta in stream:
        if result is None:
            result, first = delta, time.perf_counter()
            if shown and delta.prompt_logprobs:
                show_scores(llm, delta, stderr=True)
        else:
            result.add(delta)
        if shown:
            text = delta.outputs[0].text
            print(
                harmless(text) if sys.stdout.isatty() else text,
                end="\n" if delta.finished else "",
                flush=True,
            )
    assert result is not None
    if shown:
        prompt, reply = len(result.prompt_token_ids), len(result.outputs[0].token_ids)
        rate = (
            f" at {(reply - 1) / (time.perf_counter() - first):.1f} tokens/s" if reply > 1 else ""
        )
        report(
            f"{llm.engine.options.backend} ({llm.engine.device_name}): "
            f"{prompt} prompt tokens at {prompt / (first - start):.0f} tokens/s, "
            f"{reply} new{rate}; finish_reason={result.outputs[0].finish_reason}"
        )
    return result
