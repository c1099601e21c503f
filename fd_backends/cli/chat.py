"""`fd-backends chat`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated, Final

import typer
from typer import Option

from fd_backends.cli.engine_flags import Load
from fd_backends.cli.replies import follow
from fd_backends.cli.sampling_flags import (
    SystemFlag,
    TemperatureFlag,
    TopKFlag,
    TopPFlag,
    sampling_params,
)
from fd_backends.cli.terminal import report
from fd_backends.contract import InvalidRequestError
from fd_backends.engine import LLM
from fd_backends.errors import ContextLengthError
from fd_backends.sampling import SamplingParams
from fd_backends.support.text_files import refusing_other_encodings, standard_input

_HELP: Final = "/reset starts again, Ctrl-C cuts a reply short, and /exit or Ctrl-D ends the chat."


def chat(
    load: Load,
    system: SystemFlag = None,
    max_tokens: Annotated[
        int | None, Option(min=1, help="The longest reply; by default, the model's or no limit.")
    ] = None,
    temperature: TemperatureFlag = None,
    top_p: TopPFlag = None,
    top_k: TopKFlag = None,
) -> None:
    """Hold a conversation, one line for each turn. The earlier turns stay in the cache."""
    params = sampling_params(
        max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k
    )
    opening = [] if system is None else [{"role": "system", "content": system}]
    turns, has_failed = opening, False
    with load() as llm:
        for said in _lines():
            if said.strip() == "/exit":
                break
            if said.strip() == "/reset":
                turns = opening
            elif said.strip():
                asked = [*turns, {"role": "user", "content": said}]
                if (reply := _reply(llm, asked, params)) is not None:
                    turns = [*asked, {"role": "assistant", "content": reply}]
                has_failed |= reply is None
    raise typer.Exit(int(has_failed and not sys.stdin.isatty()))


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        with refusing_other_encodings("standard input"):
            yield from (line.removesuffix("\n") for line in standard_input())
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  # It gives `input` line editing and a history.
    report(_HELP)
    with contextlib.suppress(EOFError):
        while True:
            try:
                yield input("> ")
            except KeyboardInterrupt:  # As in a shell, it drops the line.
                print()
    print()


def _reply(llm: LLM, turns: list[dict[str, str]], params: SamplingParams) -> str | None:
    """Print the reply, and return it. After a failure, the turn is as if it had not been said."""
    try:
        with contextlib.closing(llm.stream_chat(turns, params)) as stream:
            [output] = follow(llm, stream, shown=True).outputs
    except InvalidRequestError as error:
        report(f"error: {error}{'; /reset starts again' * isinstance(error, ContextLengthError)}")
        return None
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        print()
        report("interrupted; that turn is forgotten")
        return None
    if output.error:
        report(f"error: {output.error}")
        return None
    # If the model has put tags around its answer, the template will write them again.
    return output.text if output.text.endswith(output.answer) else output.answer
