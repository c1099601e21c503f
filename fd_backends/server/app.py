"""The routes."""

from __future__ import annotations

import contextlib
import hmac
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from fd_backends.contract import ConfigError, InvalidRequestError
from fd_backends.engine import Engine
from fd_backends.server import tokenizing
from fd_backends.server.errors import ApiError
from fd_backends.server.options import ServerOptions
from fd_backends.server.parsed_request import RequestParser
from fd_backends.server.replies import ChatWriter, CompletionWriter
from fd_backends.server.rollouts import add_rollout_routes
from fd_backends.server.service import Service


def create_app(engine: Engine, options: ServerOptions) -> FastAPI:
    """An ASGI app that steps the engine for as long as it lives. The caller closes the engine."""
    if options.weights_dir and not options.api_keys:
        raise ConfigError("the routes for weight updates need an API key")
    service = Service(engine, options)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.stepping.start()
        yield
        await service.stepping.stop()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.state.metrics = service.stepping.metrics.registry
    app.state.check_health = service.stepping.check_health
    app.state.drain = service.stepping.drain
    for kind in (ApiError, InvalidRequestError, HTTPException):
        app.add_exception_handler(kind, _refuse)

    @app.get("/health")
    @app.get("/ping")
    @app.post("/ping")
    async def health() -> Response:
        service.stepping.check_health()
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(app.state.metrics), media_type=CONTENT_TYPE_LATEST)

    app.include_router(_keyed_routes(engine, options, service))
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        message, headers = f"{error.detail}: {request.method} {request.url.path}", error.headers
        error = ApiError(error.status_code, message)
    refusal = ApiError.of(error)
    return JSONResponse(refusal.body(), refusal.status, headers)


def _keyed_routes(engine: Engine, options: ServerOptions, service: Service) -> APIRouter:
    async def check_key(request: Request) -> None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        given = token.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if not any(hmac.compare_digest(given, key.encode()) for key in options.api_keys):
            raise ApiError(401, "the API key is missing or wrong; send it as a Bearer token")

    router = APIRouter(dependencies=[Depends(check_key)] if options.api_keys else [])
    reader, created = RequestParser(engine, options), int(time.time())

    def card(name: str) -> dict[str, Any]:
        about = {"owned_by": "fd-backends", "max_model_len": engine.options.max_model_len}
        about |= {"root": options.model_root or options.model_names[0], "parent": None}
        return {"id": name, "object": "model", "created": created, **about}

    @router.post("/v1/chat/completions")
    async def chat() -> Response:
        return service.generate(reader.chat, ChatWriter)

    @router.post("/v1/completions")
    async def completions() -> Response:
        return service.generate(reader.completion, CompletionWriter)

    @router.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [*map(card, options.model_names)]})

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return JSONResponse(card(name if name in options.model_names else options.model_names[0]))

    @router.post("/tokenize")
    async def tokenize() -> Response:
        return service.answer(partial(tokenizing.tokenize, engine, options))

    @router.post("/detokenize")
    async def detokenize() -> Response:
        return service.answer(partial(tokenizing.detokenize, engine))

    @router.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return JSONResponse(tokenizing.tokenizer_info(engine, options))

    if options.weights_dir:
        add_rollout_routes(router, engine, options.weights_dir, service)
    return router
