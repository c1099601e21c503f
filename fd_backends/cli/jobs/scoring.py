"""The task of `score --input`, which scores each line's text and generates nothing."""

from __future__ import annotations

from functools import partial
from typing import Any, Final

from fd_backends.cli.jobs.input_file import Line
from fd_backends.cli.jobs.line_params import line_chat_options
from fd_backends.cli.jobs.task import Task, Work, prompt_of
from fd_backends.cli.scores import SCORE_ONLY, own_scores, score_summary
from fd_backends.contract import InvalidRequestError
from fd_backends.engine import Engine, RequestOutput
from fd_backends.engine.inputs.chat import render_conversation
from fd_backends.engine.inputs.chat_options import ChatOptions
from fd_backends.support import checks

_CLOSED: Final[ChatOptions] = {"add_generation_prompt": False, "continue_final_message": False}
"""The options with which a conversation ends after its last turn."""


class Scoring(Task):
    """Scores all of a line's prompt or, if it has a `completion`, only that."""

    result_keys = ("token_ids", "logprobs", "ranks", "total_logprob", "perplexity")
    identifying_keys = ("total_logprob",)

    def prepare(self, engine: Engine, line: Line) -> Work:
        fields, start = dict(line.fields), 0
        # A data set may hold a rendered text beside the parts that it was made from.
        if any(fields.get(key) is not None for key in ("text", "prompt", "prompt_token_ids")):
            fields.pop("messages", None)
        kind, prompt = prompt_of(fields)
        options = line_chat_options(engine, fields, is_raw=False) if kind == "messages" else {}
        if fields.get("text") is None and (completion := fields.get("completion")) is not None:
            prompt, start = _with_completion(engine, kind, prompt, completion, options)
        elif kind == "messages":
            prompt = _chat_ids(engine, prompt, _CLOSED | options)
        else:
            prompt = {kind: prompt}
        return Work([engine.prepare(prompt, SCORE_ONLY, stream=False)], partial(_summarize, start))


def _summarize(start: int, results: list[RequestOutput]) -> dict[str, Any]:
    [result] = results
    if error := result.outputs[0].error:
        return {"error": error}
    return score_summary(result.prompt_token_ids[start:], own_scores(result)[start:])


def _with_completion(
    engine: Engine, kind: str, prompt: Any, completion: Any, options: ChatOptions
) -> tuple[list[int], int]:
    """Return the token ids of both, and the number of the completion's first.

    Two texts are tokenized as one, as the model would meet them. A token that spans the joint
    counts as the completion's.
    """
    encode = partial(engine.tokenizer.encode_prompt, limit=engine.max_sequence_length)
    if kind == "prompt_token_ids":
        before = [*checks.items(kind, prompt, 1 << 24)]
        whole = [*before, *checks.items("completion", completion, 1 << 24)]
    elif kind == "prompt":
        before = encode(kind, prompt, add_special_tokens=True) if prompt != "" else []
        before = before or engine.tokenizer.frame()[0]
        whole = encode(
            kind, prompt + checks.text("completion", completion), add_special_tokens=True
        )
    else:
        before = _chat_ids(engine, prompt, options)
        if isinstance(completion, list):
            whole = _chat_ids(engine, [*prompt, *completion], options | _CLOSED)
        else:
            whole = before + encode("completion", completion, add_special_tokens=False)
    shared = zip(before, whole, strict=False)
    start = next((at for at, (a, b) in enumerate(shared) if a != b), len(before))
    if start >= len(whole):
        raise InvalidRequestError("completion", "has no tokens")
    if start == 0:
        raise InvalidRequestError("prompt", "has no token of its own, for the completion to follow")
    return whole, start


def _chat_ids(engine: Engine, messages: Any, options: ChatOptions) -> list[int]:
    text = render_conversation(engine, messages, options).prompt
    assert isinstance(text, str)
    limit = engine.max_sequence_length
    return engine.tokenizer.encode_prompt("messages", text, limit, add_special_tokens=False)
