"""A prompt's scores, for people and for programs."""

from __future__ import annotations

import codecs
import math
from collections.abc import Sequence
from typing import Any, Final

from fd_backends.cli.terminal import console
from fd_backends.engine import LLM, Logprob, RequestOutput
from fd_backends.sampling import SamplingParams
from fd_backends.support.safe_output import harmless

SCORE_ONLY: Final = SamplingParams(max_tokens=0, prompt_logprobs=0)

_LARGEST_EXPONENT: Final = 709  # Past it a float overflows.
# The least probability of each colour.
_COLOURS: Final = (
    (0.5, "black on green"),
    (0.1, "black on yellow"),
    (0.01, "black on dark_orange"),
    (0, "white on red"),
)


def own_scores(result: RequestOutput) -> list[Logprob | None]:
    """Return the score of each prompt token. The first has none."""
    pairs = zip(result.prompt_token_ids, result.prompt_logprobs or (), strict=True)
    return [entry[token] if entry else None for token, entry in pairs]


def score_summary(ids: list[int], scores: Sequence[Logprob | None]) -> dict[str, Any]:
    """Return some tokens' logprobs, ranks, total and perplexity, ready for JSON."""
    values = [score.logprob for score in scores if score]
    total = math.fsum(values)
    return {
        "token_ids": ids,
        "logprobs": [score and score.logprob for score in scores],
        "ranks": [score and score.rank for score in scores],
        "total_logprob": total,
        "perplexity": math.exp(min(-total / len(values), _LARGEST_EXPONENT)) if values else None,
    }


def totals(ids: list[int], scores: Sequence[Logprob | None]) -> str:
    """Return the line that sums some scores up."""
    if (summary := score_summary(ids, scores))["perplexity"] is None:
        return "1 token: the first has no score, so there is no perplexity"
    return (
        f"{len(ids)} tokens, total logprob {summary['total_logprob']:.3f}, "
        f"perplexity {summary['perplexity']:.3f}"
    )


def show_scores(
    llm: LLM, ids: list[int], scores: Sequence[Logprob | None], *, stderr: bool = False
) -> None:
    """Print each token on the colour of its probability, followed by its logprob."""
    from rich.text import Text

    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    view = Text(_visible(decoder.decode(llm.engine.token_bytes(ids[0]))))
    for score in filter(None, scores):
        style = next((colour for least, colour in _COLOURS if math.exp(score.logprob) >= least), "")
        view.append(_visible(decoder.decode(score.token_bytes)), style)
        view.append(f"({score.logprob:.2f})", "dim")
        view.append("\n" if score.token_bytes.endswith(b"\n") else "")
    console(stderr=stderr).print(view, totals(ids, scores), sep="\n")


def _visible(text: str) -> str:
    return harmless(text).replace("\n", "\\n")
