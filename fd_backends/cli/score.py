"""`fd-backends score`."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fd_backends.cli.engine_flags import Load
from fd_backends.cli.score_file import SCORE_ONLY, score_lines
from fd_backends.cli.score_view import score_summary, show_scores
from fd_backends.cli.terminal import write_json
from fd_backends.contract import InvalidRequestError, checks


def score(
    load: Load,
    text: Annotated[str | None, Argument(help="The text to score.")] = None,
    source: Annotated[
        Path | None, Option("--input", help='JSON lines, each with "text" or "prompt_token_ids".')
    ] = None,
    target: Annotated[
        Path | None,
        Option("--output", help="Where --input's results go; by default, standard output."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, as --input always does.")] = False,
) -> None:
    """Show each token's logprob, and the perplexity."""
    if (text is None) == (source is None):
        raise InvalidRequestError("score", "needs either TEXT or --input")
    if source is not None:
        if _score_file(load, source, target):
            raise typer.Exit(1)
        return
    if target is not None:
        raise InvalidRequestError("--output", "needs --input")
    text = checks.text("TEXT", text)
    with load() as llm:
        [result] = llm.generate(text, SCORE_ONLY)
        if as_json:
            write_json({"text": text, **score_summary(result)})
        else:
            show_scores(llm, result)


def _score_file(load: Load, source: Path, target: Path | None) -> int:
    """Return how many lines failed."""
    with contextlib.ExitStack() as stack:
        lines = stack.enter_context(source.open(encoding="utf-8-sig", errors="surrogateescape"))
        if target and target.exists() and target.samefile(source):
            raise InvalidRequestError("--output", "is the input file")
        llm = stack.enter_context(load())  # First, so that a wrong model costs no earlier results.
        out = (
            stack.enter_context(target.open("w", encoding="utf-8", errors="backslashreplace"))
            if target
            else sys.stdout
        )
        return score_lines(llm.engine, lines, out, source.stat().st_size or None)
