"""Scoring a file of JSON lines in order, with only a window of them in memory."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Final, TextIO

from fd_backends.cli.score_view import score_summary
from fd_backends.cli.terminal import report, write_json
from fd_backends.contract import checks
from fd_backends.engine import Engine
from fd_backends.engine.progress import progress_bar
from fd_backends.sampling import SamplingParams

SCORE_ONLY: Final = SamplingParams(max_tokens=0, prompt_logprobs=0)
_PROMPT_KEYS: Final = ("text", "prompt", "prompt_token_ids")
_RESULT_KEYS: Final = ("error", "token_ids", "logprobs", "ranks", "total_logprob", "perplexity")
_LONGEST_LINE: Final = 16 << 20


@dataclass(slots=True)
class _Line:
    number: int
    end: int
    """How many characters of the file reach up to here."""
    fields: dict[str, Any] = field(default_factory=dict)
    result: dict[str, Any] | None = None


def score_lines(engine: Engine, source: TextIO, out: TextIO, size: int | None) -> int:
    """Write one object per line that isn't blank, and return how many hold an error."""
    window: deque[_Line] = deque()
    running: dict[str, _Line] = {}
    lines, failures = _lines(source), 0
    with progress_bar("Scoring", shown=not out.isatty()) as update:
        while True:
            while len(window) < 4 * (engine.options.max_num_seqs or 1) and (
                found := next(lines, None)
            ):
                window.append(_submit(engine, running, *found))
            if not window:
                return failures
            for news in engine.step():
                error = news.outputs[0].error
                running.pop(news.request_id).result = (
                    {"error": error} if error else score_summary(news)
                )
            while window and (result := window[0].result) is not None:
                line = window.popleft()
                kept = {key: value for key, value in line.fields.items() if key not in _RESULT_KEYS}
                write_json({**kept, "line": line.number, **result}, out)
                update(line.end, size)
                if "error" in result:
                    failures += 1
                    report(f"line {line.number}: {result['error']}")


def _lines(source: TextIO) -> Iterator[tuple[_Line, str]]:
    end = 0
    for number, text in enumerate(iter(lambda: source.readline(_LONGEST_LINE + 1), ""), start=1):
        end, rest = end + len(text), text
        while rest and not rest.endswith("\n"):
            rest = source.readline(_LONGEST_LINE)
        if text.strip():
            yield _Line(number, end), text


def _submit(engine: Engine, running: dict[str, _Line], line: _Line, text: str) -> _Line:
    try:
        line.fields = _parse(text)
        if len(keys := [key for key in _PROMPT_KEYS if key in line.fields]) != 1:
            raise ValueError(f"it needs exactly one of the keys {', '.join(_PROMPT_KEYS)}")
        request = engine.prepare(
            {keys[0].replace("text", "prompt"): line.fields[keys[0]]}, SCORE_ONLY
        )
    except ValueError as error:
        line.result = {"error": str(error)}
    else:
        engine.add(request)
        running[request.request_id] = line
    return line


def _parse(text: str) -> dict[str, Any]:
    if len(text) > _LONGEST_LINE:
        raise ValueError(f"it is longer than {_LONGEST_LINE:,} characters")
    try:
        record = json.loads(text.encode())
    except UnicodeError:
        raise ValueError("it is not UTF-8 text; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON: {error.msg}: column {error.pos + 1}") from None
    except RecursionError:
        raise ValueError(f"it is nested deeper than {checks.MAX_NESTING} levels") from None
    checks.nesting("the line", record)
    if not isinstance(record, dict):
        return {"text" if isinstance(record, str) else "prompt_token_ids": record}
    return record
