"""A prompt's scores, for people and for programs."""

from __future__ import annotations

import codecs
import math
from typing import Any, Final

from fd_backends.cli.terminal import console
from fd_backends.engine import LLM, Logprob, RequestOutput
from fd_backends.support.safe_output import harmless

# The least probability of each colour.
_COLOURS: Final = (
    (0.5, "black on green"),
    (0.1, "black on yellow"),
    (0.01, "black on dark_orange"),
    (0, "white on red"),
)


def _own_scores(result: RequestOutput) -> list[Logprob]:
    entries = result.prompt_logprobs or ()
    return [
        entry[token] for token, entry in zip(result.prompt_token_ids, entries, strict=True) if entry
    ]


def score_summary(result: RequestOutput) -> dict[str, Any]:
    """Return a scored prompt's logprobs, ranks, total and perplexity, ready for JSON."""
    scores = _own_scores(result)
    total = math.fsum(score.logprob for score in scores)
    return {
        "token_ids": result.prompt_token_ids,
        "logprobs": [None, *(score.logprob for score in scores)],
        "ranks": [None, *(score.rank for score in scores)],
        "total_logprob": total,
        "perplexity": math.exp(min(-total / len(scores), 709))
        if scores
        else None,  # Past 709 a float overflows.
    }


def show_scores(llm: LLM, result: RequestOutput, *, stderr: bool = False) -> None:
    """Print each token on the colour of its probability, followed by its logprob."""
    from rich.text import Text

    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    view = Text(_visible(decoder.decode(llm.engine.token_bytes(result.prompt_token_ids[0]))))
    for score in _own_scores(result):
        style = next((colour for least, colour in _COLOURS if math.exp(score.logprob) >= least), "")
        view.append(_visible(decoder.decode(score.token_bytes)), style)
        view.append(f"({score.logprob:.2f})", "dim")
        view.append("\n" if score.token_bytes.endswith(b"\n") else "")
    summary, screen = score_summary(result), console(stderr=stderr)
    screen.print(view)
    if summary["perplexity"] is None:
        screen.print("1 token: the first has no score, so there is no perplexity")
    else:
        screen.print(
            f"{len(result.prompt_token_ids)} tokens, total logprob "
            f"{summary['total_logprob']:.3f}, perplexity {summary['perplexity']:.3f}"
        )


def _visible(text: str) -> str:
    return harmless(text).replace("\n", "\\n")
