"""Builds the ASGI app, with its routes and the keys that each needs."""

from __future__ import annotations

import asyncio
import logging
import time
from functools import partial
from importlib.metadata import version
from typing import Any, Final

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from fd_backends.contract import InvalidRequestError
from fd_backends.engine import Engine
from fd_backends.server.http.access_log import note_refusal
from fd_backends.server.http.errors import ApiError
from fd_backends.server.http.keys import client_of, require_key
from fd_backends.server.http.openapi import ERROR_RESPONSES, DocumentedApp
from fd_backends.server.options import ServerOptions
from fd_backends.server.protocol.generation import ChatCompletionRequest, CompletionRequest
from fd_backends.server.protocol.responses import NOTHING_IS_STORED, ResponsesRequest
from fd_backends.server.protocol.tokenizing import DetokenizeRequest, TokenizeRequest
from fd_backends.server.replies.chat import ChatWriter
from fd_backends.server.replies.completions import CompletionWriter
from fd_backends.server.replies.responses import ResponseWriter
from fd_backends.server.requests.parsed_request import RequestParser
from fd_backends.server.requests.responses import read_response_request
from fd_backends.server.routes import tokenizing
from fd_backends.server.routes.generation import Service
from fd_backends.server.routes.rollouts import add_rollout_routes

logger = logging.getLogger(__name__)

_DESCRIPTION: Final = (
    "An OpenAI-compatible server. In a request, null and an empty list mean that a field is unset. "
    "An unknown field is refused, unless it is unset or an empty object."
)


def create_app(engine: Engine, options: ServerOptions) -> FastAPI:
    """Build the ASGI app that serves an engine over HTTP.

    The app steps the engine from its start-up to its shutdown. The caller closes the engine.
    """
    service = Service(engine, options)
    if defaults := engine.model_defaults:
        logger.warning(
            "requests get the model's defaults for what they leave out: %s; "
            "--generation-config vllm turns them off",
            ", ".join(f"{name}={value}" for name, value in defaults.items()),
        )

    app = DocumentedApp(
        title="fd-backends",
        version=version("fd-backends"),
        description=_DESCRIPTION,
        lifespan=lambda _: service.running(),
        responses=ERROR_RESPONSES,
    )
    app.state.metrics = service.metrics.registry
    app.state.check_health = service.health.check
    app.state.drain = service.health.drain
    for kind in (ApiError, InvalidRequestError, HTTPException):
        app.add_exception_handler(kind, _refuse)

    @app.get("/health")
    @app.get("/ping")
    @app.post("/ping")
    async def health() -> Response:
        """Answers 200, or 503 while the engine sleeps or has no weights, and once it has failed."""
        service.health.check_ready()
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        """Returns the metrics in Prometheus' text format."""
        return Response(generate_latest(app.state.metrics), media_type=CONTENT_TYPE_LATEST)

    app.include_router(_keyed_routes(app, engine, options, service))
    if options.weights_dir:
        admin_keys = [options.admin_key] if options.admin_key else options.api_keys
        admin = APIRouter(dependencies=[require_key(admin_keys, others=options.api_keys)])
        add_rollout_routes(app, admin, engine, options.weights_dir, service)
        app.include_router(admin)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        message, headers = f"{error.detail}: {request.method} {request.url.path}", error.headers
        error = ApiError(error.status_code, message)
    refusal = ApiError.of(error)
    note_refusal(refusal)
    return JSONResponse(refusal.body(), refusal.status, headers)


def _keyed_routes(
    app: DocumentedApp, engine: Engine, options: ServerOptions, service: Service
) -> APIRouter:
    keys = [*options.api_keys, *filter(None, [options.admin_key])]
    router = APIRouter(dependencies=[require_key(keys)] if options.api_keys else [])
    parser, created = RequestParser(engine, options), int(time.time())

    def card(name: str) -> dict[str, Any]:
        about = {"owned_by": "fd-backends", "max_model_len": engine.options.max_model_len}
        about |= {"root": options.model_root or options.model_names[0], "parent": None}
        return {"id": name, "object": "model", "created": created, **about}

    @router.post("/v1/chat/completions", openapi_extra=app.request_body(ChatCompletionRequest))
    async def chat(request: Request) -> Response:
        """Generates the assistant's next turn, whole or as a stream."""
        read = partial(parser.chat, client=client_of(request))
        return service.generate(ChatCompletionRequest, read, ChatWriter)

    @router.post("/v1/completions", openapi_extra=app.request_body(CompletionRequest))
    async def completions(request: Request) -> Response:
        """Continues one prompt or several, whole or as a stream."""
        read = partial(parser.completion, client=client_of(request))
        return service.generate(CompletionRequest, read, CompletionWriter)

    @router.post("/v1/responses", openapi_extra=app.request_body(ResponsesRequest))
    async def responses(request: Request) -> Response:
        """Generates a conversation's next output items, whole or as a stream. Nothing is stored."""
        read = partial(read_response_request, parser, client=client_of(request))
        return service.generate(ResponsesRequest, read, ResponseWriter)

    async def stored(request: Request) -> Response:
        raise ApiError(404, f"{request.url.path:.100} does not exist: {NOTHING_IS_STORED}")

    for path in ("/v1/responses/{rest:path}", "/v1/conversations{rest:path}"):
        methods = ["GET", "POST", "DELETE"]
        router.add_api_route(path, stored, methods=methods, include_in_schema=False)

    @router.get("/v1/models")
    async def models() -> Response:
        """Lists the names of the served model."""
        return JSONResponse({"object": "list", "data": [*map(card, options.model_names)]})

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        """Describes the served model, whichever name is asked for."""
        return JSONResponse(card(name if name in options.model_names else options.model_names[0]))

    @router.post("/tokenize", openapi_extra=app.request_body(TokenizeRequest))
    async def tokenize() -> Response:
        """Turns a text or a conversation into token ids."""
        return service.answer(TokenizeRequest, partial(tokenizing.tokenize, engine, options))

    @router.post("/detokenize", openapi_extra=app.request_body(DetokenizeRequest))
    async def detokenize() -> Response:
        """Turns token ids into text."""
        return service.answer(DetokenizeRequest, partial(tokenizing.detokenize, engine))

    @router.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        """Describes the tokenizer, with its special tokens and its chat template."""
        return JSONResponse(tokenizing.tokenizer_info(engine))

    @router.get("/openapi.json")
    async def openapi() -> Response:
        """Returns this document."""
        return JSONResponse(await asyncio.to_thread(app.openapi))

    return router
