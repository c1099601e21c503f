"""Lines in the format of OpenAI's Batch API, which run through the server's own code.

A row must come out the same in a resumed job. So its ids follow from the line, `created` is 0, and
`usage` leaves out the counts that depend on the schedule. The server's modules load the web
framework, so they are imported only once such a line is met.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from functools import partial
from typing import Any, Final

import msgspec

from fd_backends.cli.jobs.input_file import Line
from fd_backends.cli.jobs.task import PROMPT_KEYS, Work
from fd_backends.contract import InvalidRequestError
from fd_backends.engine import Engine, RequestOutput
from fd_backends.support import checks

_CHAT, _COMPLETION, _RESPONSE = "/v1/chat/completions", "/v1/completions", "/v1/responses"
_RESULT_KEYS: Final = ("line", "id", "response", "error")


def is_batch_line(line: Line) -> bool:
    """Whether a line holds an HTTP request, and no prompt beside it."""
    keys = line.fields.keys()
    return "body" in keys and bool(keys & {"url", "custom_id"}) and keys.isdisjoint(PROMPT_KEYS)


def replaced_keys(line: Line) -> list[str]:
    """The keys of a batch line that belong to its result."""
    return [key for key in _RESULT_KEYS if key in line.fields]


def copied_fields(line: Line) -> dict[str, Any]:
    """All but the request itself. Usually that is `custom_id`."""
    left_out = (*_RESULT_KEYS, "method", "url", "body")
    return {key: value for key, value in line.fields.items() if key not in left_out}


def row_id(line: Line) -> str:
    """The id of a line's result. It follows from all of the line."""
    return f"batch_req_{_id_of(line)}"


def prepare(
    engine: Engine, line: Line, model: str, defaults: Mapping[str, Any], max_tokens: int | None
) -> Work:
    """Prepare a line's body as its route would. `defaults` are for fields that it leaves unset."""
    from fd_backends.server import ServerOptions
    from fd_backends.server.protocol import generation, responses
    from fd_backends.server.protocol.base import validate
    from fd_backends.server.replies.chat import ChatWriter
    from fd_backends.server.replies.completions import CompletionWriter
    from fd_backends.server.replies.responses import ResponseWriter
    from fd_backends.server.replies.writer import ReplyWriter
    from fd_backends.server.requests.parsed_request import RequestParser
    from fd_backends.server.requests.responses import read_response_request

    checks.one_of("method", line.fields.get("method", "POST"), ["POST"])
    url = checks.one_of("url", line.fields.get("url"), (_CHAT, _COMPLETION, _RESPONSE))
    if not isinstance(given := line.fields["body"], dict):
        raise checks.refuse("body", "a JSON object", given)
    if given.get("stream"):
        raise InvalidRequestError("stream", "must be false in a batch")
    body = {**defaults, "max_output_tokens" if url == _RESPONSE else "max_tokens": max_tokens}
    body |= {key: value for key, value in given.items() if value is not None}
    options = ServerOptions(model_names=(model,), max_logprobs=-1)
    parser = RequestParser(engine, options)
    kind: type[ReplyWriter]
    if url == _CHAT:
        parsed = parser.chat(validate(generation.ChatCompletionRequest, body))
        kind = ChatWriter
    elif url == _COMPLETION:
        parsed = parser.completion(validate(generation.CompletionRequest, body))
        kind = CompletionWriter
    else:
        parsed = read_response_request(parser, validate(responses.ResponsesRequest, body))
        kind = ResponseWriter
    parsed.reply_id = _id_of(line)
    return Work(parsed.requests, partial(_summarize, line, kind(parsed, engine, model)))


def refusal(line: Line, error: Exception) -> dict[str, Any]:
    """The result of a line that the server would have answered with an error."""
    from fd_backends.server.http.errors import ApiError

    is_known = isinstance(error, ApiError | InvalidRequestError)
    refused = ApiError.of(error) if is_known else ApiError(400, str(error))
    detail = (body := refused.body())["error"]
    cause = {"code": detail["code"] or detail["type"], "message": detail["message"]}
    return _result(line, refused.status, body) | {"error": cause}


def _summarize(line: Line, writer: Any, results: list[RequestOutput]) -> dict[str, Any]:
    for result in results:
        result.num_cached_tokens = result.num_drafted_tokens = result.num_accepted_tokens = 0
    body = msgspec.json.decode(msgspec.json.encode(writer.whole(dict(enumerate(results)))))
    for key in ("prompt_tokens_details", "completion_tokens_details"):
        body["usage"].pop(key, None)
    failure = writer.failure_of_all()
    return refusal(line, failure) if failure else _result(line, 200, body)


def _result(line: Line, status: int, body: Any) -> dict[str, Any]:
    id_ = _id_of(line)
    response = {"status_code": status, "request_id": f"req_{id_}", "body": body}
    return {"id": row_id(line), "response": response, "error": None}


def _id_of(line: Line) -> str:
    return hashlib.sha256(ascii((line.place, line.fields)).encode()).hexdigest()[:32]
