"""The routes that an RL trainer calls around a weight update, under FastDeploy's names."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from fd_backends.contract import InvalidRequestError, weight_files
from fd_backends.engine import Engine
from fd_backends.engine.lifecycle.residency import Step
from fd_backends.server.connection import Connection, parse
from fd_backends.server.fields import Fields
from fd_backends.server.service import Service
from fd_backends.support import checks


def _confined(root: Path, name: str) -> Path:
    """Neither the name, nor a link, nor a shard's index may lead out of the root."""

    def inside(path: Path) -> Path:
        if not (real := path.resolve()).is_relative_to(root.resolve()):
            raise InvalidRequestError("path", "leads outside --weights-dir")
        return real

    try:
        if not (folder := inside(root / name)).is_dir():
            raise InvalidRequestError("path", f"{name!r:.80} is no folder under --weights-dir")
        for file in ("config.json", "model.safetensors.index.json"):
            inside(folder / file)
        for path in weight_files(folder):
            inside(path)
    except (OSError, RuntimeError, ValueError) as error:
        raise (
            error
            if isinstance(error, InvalidRequestError)
            else InvalidRequestError("path", str(error))
        ) from None
    return folder


def _tags(asked: Fields) -> list[str]:
    """FastDeploy writes `weight`, and vLLM `weights`."""
    given = checks.text("tags", asked.take("tags", "weight,kv_cache")).split(",")
    tags = [checks.one_of("tags", tag.strip(), ("weight", "weights", "kv_cache")) for tag in given]
    return sorted({"weights" if tag == "weight" else tag for tag in tags})


def add_rollout_routes(router: APIRouter, engine: Engine, root: Path, service: Service) -> None:
    control = engine._control

    def state() -> dict[str, Any]:
        why = {"reason": reason} if (reason := control.hold_reason) else {}
        return {"is_paused": bool(why), "weight_version": control.weight_version, **why}

    def route(path: str) -> Callable[[Callable[[Fields], Callable[[Step], object]]], None]:
        """The function reads the query and the body, and returns what the stepping thread does."""

        def register(read: Callable[[Fields], Callable[[Step], object]]) -> None:
            async def endpoint(request: Request) -> Response:
                async def handle(connection: Connection) -> None:
                    asked = parse(await connection.read_body() or b"{}", request.query_params)
                    action = read(asked)
                    asked.finish()
                    await service.stepping.between_steps(action)
                    await connection.send_json(bytes(JSONResponse(state()).body))

                return service.connection(handle)

            router.post(path)(endpoint)

        return register

    @router.get("/v1/is_paused")
    async def is_paused() -> Response:
        return JSONResponse(state())

    @route("/v1/pause")
    def pause(asked: Fields) -> Callable[[Step], object]:
        mode = asked.take("mode", "abort")  # As in FastDeploy.
        return lambda step: control.pause(step, mode)

    @route("/v1/resume")
    def resume(_: Fields) -> Callable[[Step], object]:
        return lambda step: control.resume()

    @route("/v1/sleep")
    def sleep(asked: Fields) -> Callable[[Step], object]:
        named, tags = "tags" in asked, _tags(asked)
        levels = ("0", "1", "2") if not named else ("1", "2") if "weights" in tags else ("0",)
        usual = "1" if "weights" in tags else "0"
        level = int(checks.one_of("level", str(asked.take("level", usual)), levels))
        return lambda step: control.sleep(step, level, tags)

    @route("/v1/wakeup")
    def wake_up(asked: Fields) -> Callable[[Step], object]:
        tags = _tags(asked)
        return lambda step: control.wake_up(tags)

    @route("/v1/update_weights")
    def update_weights(asked: Fields) -> Callable[[Step], object]:
        version = asked.text("version") if "version" in asked else None
        folder = _confined(root, checks.text("path", asked.take("path", version or ".")))
        return lambda step: control.update_weights(step, folder, version)
