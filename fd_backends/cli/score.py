"""`fd-backends score`."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Annotated, Final

from typer import Argument, Option

from fd_backends.cli.engine_flags import Load
from fd_backends.cli.jobs.running import OutputFlag, ResumeFlag, check_job_flags, run_job
from fd_backends.cli.jobs.scoring import Scoring
from fd_backends.cli.long_texts import encode_long_text
from fd_backends.cli.scores import SCORE_ONLY, own_scores, score_summary, show_scores, totals
from fd_backends.cli.terminal import write_json
from fd_backends.cli.texts import file_text, text_argument
from fd_backends.contract import EngineError, InvalidRequestError
from fd_backends.engine import LLM, Logprob
from fd_backends.support import checks
from fd_backends.support.progress import progress_bar

_TOKENS_AT_ONCE: Final = 1 << 14


def score(
    load: Load,
    text: Annotated[str | None, Argument(help="The text to score; - reads standard input.")] = None,
    file: Annotated[
        Path | None, Option(help="A text file to score. It may exceed the context.")
    ] = None,
    stride: Annotated[
        int | None,
        Option(help="The new tokens in each window of a long text; by default, half the context."),
    ] = None,
    source: Annotated[
        Path | None,
        Option("--input", help='JSON lines, each with "text", or "prompt" and "completion".'),
    ] = None,
    target: OutputFlag = None,
    resume: ResumeFlag = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON, as --input always does.")] = False,
) -> None:
    """Show each token's logprob, and the perplexity."""
    if sum(given is not None for given in (text, file, source)) != 1:
        raise InvalidRequestError("score", "needs either TEXT or --input or --file")
    if load.options.logprobs_mode != "raw_logprobs":
        raise InvalidRequestError("--logprobs-mode", "a perplexity needs raw_logprobs")
    check_job_flags(source, target, resume)
    if source is not None:
        if stride is not None:
            raise InvalidRequestError("--stride", "goes with TEXT or --file")
        return run_job(load, lambda seed: Scoring(), source, target, resume)
    whole = file_text(file) if file else text_argument("TEXT", text or "", "--file would read it")
    with load() as llm:
        if not (ids := encode_long_text(llm.engine.tokenizer, whole)):
            raise InvalidRequestError("the text", "has no tokens")
        scores, windows = _score_in_windows(llm, ids, stride)
        if as_json:
            given = {"file": str(file)} if file else {"text": whole}
            write_json(given | score_summary(ids, scores) | {"windows": windows})
        elif windows == 1:
            show_scores(llm, ids, scores)
        else:
            print(f"{totals(ids, scores)}, in {windows} windows")
    return None


def _score_in_windows(
    llm: LLM, ids: list[int], stride: int | None
) -> tuple[list[Logprob | None], int]:
    """Return each token's score, and the number of windows.

    Every window is as long as the context, starts as any text does for this tokenizer, and scores
    only the tokens that the last one did not reach.
    """
    size, opening = llm.engine.max_sequence_length, llm.engine.tokenizer.frame()[0]
    room = size - len(opening)
    if len(ids) > size or stride is not None:
        # A window's first token has no score, so it cannot be a new one.
        stride = checks.integer("--stride", room // 2 if stride is None else stride, 1, room - 1)
    ends = [*range(size, len(ids), stride or 1), len(ids)]
    windows = (ids[:end] if end <= size else opening + ids[end - room : end] for end in ends)
    scores: list[Logprob | None] = []
    remaining_ends = iter(ends)
    with progress_bar("Tokens") as update:
        while some := [*itertools.islice(windows, max(1, _TOKENS_AT_ONCE // size))]:
            for result in llm.generate(some, SCORE_ONLY, use_tqdm=False):
                if error := result.outputs[0].error:
                    raise EngineError(error)
                scores += own_scores(result)[len(scores) - next(remaining_ends) :]
                update(len(scores), len(ids))
    return scores, len(ends)
