"""`fd-backends score`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Final

import typer
from typer import Argument, Option

from fd_backends.cli.engine_flags import Load
from fd_backends.cli.jobs.running import Line, OutputFlag, Task, answer_file
from fd_backends.cli.score_view import score_summary, show_scores
from fd_backends.cli.terminal import write_json
from fd_backends.contract import InvalidRequestError
from fd_backends.engine import Engine, Request, RequestOutput
from fd_backends.sampling import SamplingParams
from fd_backends.support import checks

_SCORE_ONLY: Final = SamplingParams(max_tokens=0, prompt_logprobs=0)


class _Scoring(Task):
    """The task of `score --input`, which scores each line's text and generates nothing."""

    result_keys = ("token_ids", "logprobs", "ranks", "total_logprob", "perplexity")

    def prepare(self, engine: Engine, key: str, prompt: Any, line: Line) -> Request:
        return engine.prepare({key: prompt}, _SCORE_ONLY, stream=False)

    def summarize(self, result: RequestOutput) -> dict[str, Any]:
        return score_summary(result)


def score(
    load: Load,
    text: Annotated[str | None, Argument(help="The text to score.")] = None,
    source: Annotated[
        Path | None, Option("--input", help='JSON lines, each with "text" or "prompt_token_ids".')
    ] = None,
    target: OutputFlag = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, as --input always does.")] = False,
) -> None:
    """Show each token's logprob, and the perplexity."""
    if (text is None) == (source is None):
        raise InvalidRequestError("score", "needs either TEXT or --input")
    if source is not None:
        if answer_file(load, _Scoring(), source, target):
            raise typer.Exit(1)
        return
    if target is not None:
        raise InvalidRequestError("--output", "needs --input")
    text = checks.text("TEXT", text)
    with load() as llm:
        [result] = llm.generate(text, _SCORE_ONLY)
        if as_json:
            write_json({"text": text, **score_summary(result)})
        else:
            show_scores(llm, result)
