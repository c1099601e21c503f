"""The routes that an RL trainer calls around a weight update, under FastDeploy's names."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from fd_backends.contract import InvalidRequestError, weight_files
from fd_backends.engine import Engine
from fd_backends.engine.lifecycle.controls import Control
from fd_backends.engine.lifecycle.updates import checked_version
from fd_backends.engine.lora.adapter import holds_adapter
from fd_backends.server.http.connection import Connection, parse
from fd_backends.server.http.openapi import DocumentedApp
from fd_backends.server.protocol.base import Body
from fd_backends.server.protocol.rollouts import (
    PauseRequest,
    ResumeRequest,
    SleepRequest,
    UpdateWeightsRequest,
    WakeUpRequest,
)
from fd_backends.server.routes.generation import Service
from fd_backends.support import checks
from fd_backends.support.checkpoint_files import DESCRIBING_FILES, is_gguf, real_path


def _confined(root: Path, name: str) -> Path:
    """Find a checkpoint under `root`. No name, link or shard index may lead out of it."""

    def inside(path: Path) -> Path:
        if not (real := path.resolve()).is_relative_to(root.resolve()):
            raise InvalidRequestError("path", "leads outside --weights-dir")
        return real

    try:
        if inside(root / name).is_file() and is_gguf(root / name):
            for path in weight_files(file := real_path(root / name)):
                inside(path)
            return file
        if not (folder := inside(root / name)).is_dir():
            problem = f"{name!r:.80} is no folder or GGUF file under --weights-dir"
            raise InvalidRequestError("path", problem)
        for described in DESCRIBING_FILES:
            inside(folder / described)
        for path in () if holds_adapter(folder) else weight_files(folder):
            inside(path)
    except InvalidRequestError:
        raise
    except (OSError, RuntimeError, ValueError) as error:
        raise InvalidRequestError("path", str(error)) from None
    return folder


def _tags(text: str | None) -> list[str]:
    """Split a list of tags. FastDeploy writes `weight`, and vLLM writes `weights`."""
    given = (text or "weight,kv_cache").split(",")
    tags = [checks.one_of("tags", tag.strip(), ("weight", "weights", "kv_cache")) for tag in given]
    return sorted({"weights" if tag == "weight" else tag for tag in tags})


def add_rollout_routes(
    app: DocumentedApp, router: APIRouter, engine: Engine, root: Path, service: Service
) -> None:
    """Add the routes that pause, sleep, wake and update. Weights are read only under `root`."""

    def state() -> dict[str, Any]:
        why = {"reason": reason} if (reason := engine.hold_reason) else {}
        return {"is_paused": bool(why), "weight_version": engine.weight_version, **why}

    def route(path: str, model: type[Body]) -> Callable[[Callable[[Body], Control[object]]], None]:
        """Register a function that takes the route's fields and returns its control command."""

        def register(read: Callable[[Body], Control[object]]) -> None:
            async def endpoint(request: Request) -> Response:
                async def handle(connection: Connection) -> None:
                    query = request.query_params
                    control = await service.prepare(
                        connection, lambda body: read(parse(model, body or b"{}", query))
                    )
                    await service.control(control)
                    await connection.send_json(bytes(JSONResponse(state()).body))

                return service.connection(handle)

            router.post(
                path,
                name=read.__name__,
                description=f"{model.__doc__} Fields may stand in the query or in the body.",
                openapi_extra=app.request_body(model, required=False),
            )(endpoint)

        return register

    @router.get("/v1/is_paused")
    async def is_paused() -> Response:
        """Says whether requests are being held and why, and which weights are loaded."""
        return JSONResponse(state())

    @route("/v1/pause", PauseRequest)
    def pause(body: PauseRequest) -> Control[object]:
        return engine.controls.pause(body.mode)

    @route("/v1/resume", ResumeRequest)
    def resume(_: ResumeRequest) -> Control[object]:
        return engine.controls.resume()

    @route("/v1/sleep", SleepRequest)
    def sleep(body: SleepRequest) -> Control[object]:
        tags = _tags(body.tags)
        levels = ("0", "1", "2") if not body.tags else ("1", "2") if "weights" in tags else ("0",)
        usual = "1" if "weights" in tags else "0"
        level = int(checks.one_of("level", body.level or usual, levels))
        return engine.controls.sleep(level, tags)

    @route("/v1/wakeup", WakeUpRequest)
    def wake_up(body: WakeUpRequest) -> Control[object]:
        return engine.controls.wake_up(_tags(body.tags))

    @route("/v1/update_weights", UpdateWeightsRequest)
    def update_weights(body: UpdateWeightsRequest) -> Control[object]:
        version = checked_version(body.version)

        def at_its_turn() -> Control[object]:  # Until then, a trainer may change the folder.
            folder = _confined(root, body.path or version or ".")
            return (yield from engine.controls.update_weights(folder, version))

        return at_its_turn()
