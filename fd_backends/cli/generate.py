"""`fd-backends generate`."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Annotated, Final

import msgspec
import typer
from typer import Argument, Option

from fd_backends.cli.engine_flags import Load
from fd_backends.cli.jobs.generating import Generating, first_turns, with_model_max_tokens
from fd_backends.cli.jobs.running import OutputFlag, ResumeFlag, check_job_flags, run_job
from fd_backends.cli.replies import follow
from fd_backends.cli.sampling_flags import (
    SystemFlag,
    TemperatureFlag,
    TopKFlag,
    TopPFlag,
    sampling_params,
)
from fd_backends.cli.terminal import report, write_json
from fd_backends.cli.texts import text_argument
from fd_backends.contract import InvalidRequestError
from fd_backends.guided import GuidedDecodingParams
from fd_backends.guided.params import MAX_BYTES
from fd_backends.support.text_files import read_text

_CONSTRAINT_LIMIT: Final = MAX_BYTES + 1  # Enough of a file for it to be refused for its size.


def generate(
    load: Load,
    prompt: Annotated[
        str | None, Argument(help="What the user says; - reads standard input.")
    ] = None,
    source: Annotated[
        Path | None, Option("--input", help='JSON lines, each with "prompt" or "messages".')
    ] = None,
    target: OutputFlag = None,
    resume: ResumeFlag = False,
    raw: Annotated[
        bool, Option("--raw", help="Continue the text, without the chat template.")
    ] = False,
    system: SystemFlag = None,
    max_tokens: Annotated[
        int, Option(help="The longest reply. The model's max_new_tokens replaces the default.")
    ] = 256,
    temperature: TemperatureFlag = None,
    top_p: TopPFlag = None,
    top_k: TopKFlag = None,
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
    check_job_flags(source, target, resume)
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
    params = sampling_params(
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
        task = partial(
            Generating,
            params=params,
            raw=raw,
            system=system,
            model=load.model,
            max_tokens_is_given=load.was_given("max_tokens"),
        )
        return run_job(load, lambda seed: task(seed=seed), source, target, resume)
    prompt = text_argument("prompt", prompt or "", "to send its text, give - and redirect it")
    with load() as llm:
        turns = first_turns(system, prompt)
        if not load.was_given("max_tokens"):
            params = with_model_max_tokens(llm.engine, params)
        stream = llm.stream(prompt, params) if raw else llm.stream_chat(turns, params)
        result = follow(llm, stream, shown=not as_json)
    if as_json:
        write_json(msgspec.to_builtins(result, builtin_types=[bytes]))
    if error := result.outputs[0].error:
        report(f"error: {error}")
        raise typer.Exit(1)
    return None
