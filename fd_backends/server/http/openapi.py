"""The OpenAPI document.

A route reads its own body, so that it can limit its size and parse it off the event loop. FastAPI
therefore never sees the request models, and this module adds them to the document.
"""

from __future__ import annotations

from typing import Any, Final

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from fd_backends.server.http.errors import ErrorResponse
from fd_backends.server.protocol.base import RequestModel

ERROR_RESPONSES: Final[dict[int | str, dict[str, Any]]] = {
    "4XX": {"model": ErrorResponse, "description": "The request was refused."},
    "5XX": {"model": ErrorResponse, "description": "The server has failed, or is shutting down."},
}
_REFERENCE: Final = "#/components/schemas/{model}"


class DocumentedApp(FastAPI):
    """A FastAPI app whose OpenAPI document describes the bodies that routes read themselves."""

    def __init__(self, **options: Any) -> None:
        # This also turns off FastAPI's documentation pages, which load scripts from a CDN.
        super().__init__(openapi_url=None, **options)
        self._request_models: list[type[RequestModel]] = []

    def request_body(self, model: type[RequestModel], *, required: bool = True) -> dict[str, Any]:
        """Add a model to the document, and return the `openapi_extra` for its route."""
        self._request_models.append(model)
        schema = {"$ref": _REFERENCE.format(model=model.__name__)}
        content = {"application/json": {"schema": schema}}
        return {"requestBody": {"required": required, "content": content}}

    def openapi(self) -> dict[str, Any]:
        """Return the document, with the schemas of the request models."""
        document = super().openapi()
        _, schemas = models_json_schema(
            [(model, "validation") for model in self._request_models], ref_template=_REFERENCE
        )
        document["components"]["schemas"] |= schemas["$defs"]
        return document
