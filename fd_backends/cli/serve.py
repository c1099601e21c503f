"""`fd-backends serve`. Its flags have FastDeploy's and vLLM's names."""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import signal
import socket
import threading
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from fd_backends.cli.engine_flags import Load
from fd_backends.cli.model_version import ModelVersion
from fd_backends.cli.terminal import escape_logs, start_logging
from fd_backends.contract import ConfigError
from fd_backends.engine import Engine

logger = logging.getLogger(__name__)


def serve(
    load: Load,
    name: Annotated[str | None, Argument(metavar="[MODEL]", help="The same as --model.")] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    metrics_port: Annotated[
        int | None, Option(min=1, max=65535, help="Serve /metrics here as well.")
    ] = None,
    served_model_name: Annotated[list[str] | None, Option(help="May be repeated.")] = None,
    api_key: Annotated[
        list[str] | None,
        Option(help="A Bearer token; may be repeated. By default, FD_API_KEY or VLLM_API_KEY."),
    ] = None,
    admin_key: Annotated[
        str | None,
        Option(help="The only key for the routes of --weights-dir. By default, FD_ADMIN_KEY."),
    ] = None,
    max_concurrency: Annotated[
        int, Option(min=1, help="The most sequences that run or wait. More get a 429.")
    ] = 2048,
    max_logprobs: Annotated[int, Option(min=-1, help="The most top tokens; -1 for all.")] = 20,
    trust_request_chat_template: Annotated[
        bool, Option("--trust-request-chat-template", help="Run templates that requests bring.")
    ] = False,
    guided_decoding_backend: Annotated[
        Literal["auto", "xgrammar", "guidance", "off"], Option(help="The grammar engine.")
    ] = "auto",
    guided_decoding_disable_any_whitespace: Annotated[
        bool,
        Option("--guided-decoding-disable-any-whitespace", help="At most one space in a row."),
    ] = False,
    reasoning_parser: Annotated[
        str | None, Option(help="Any name. Thinking is split off by the model's own marks.")
    ] = None,
    weights_dir: Annotated[
        Path | None,
        Option(exists=True, file_okay=False, help="Allow weight updates from under this folder."),
    ] = None,
    enable_log_requests: Annotated[bool, Option(help="Log each body, prompts included.")] = False,
    access_log: Annotated[
        bool, Option("--access-log/--disable-uvicorn-access-log", help="Log each route and status.")
    ] = True,
    shutdown_timeout: Annotated[
        int, Option(min=0, help="The seconds that running requests get after SIGTERM.")
    ] = 600,
    disable_log_stats: Annotated[
        bool, Option("--disable-log-stats", help="Log no throughput while the server is busy.")
    ] = False,
    dynamic_load_weight: Annotated[
        bool, Option("--dynamic-load-weight", help="Needs --weights-dir.")
    ] = False,
    load_strategy: Annotated[Literal["normal"], Option(help="Weights come from files.")] = "normal",
    workers: Annotated[int, Option(min=1, max=1, help="Only 1.")] = 1,
) -> None:
    """Serve a model through OpenAI's API."""
    from fd_backends.server import ServerOptions, create_app
    from fd_backends.server.options import check_keys

    start_logging(logging.INFO)
    api_keys = tuple(api_key or keys_from_environment("FD_API_KEY", "VLLM_API_KEY"))
    if admin_key is None:
        admin_key = next(iter(keys_from_environment("FD_ADMIN_KEY")), None)
    check_keys(api_keys, admin_key, updates_weights=bool(weights_dir))
    if admin_key and not weights_dir:
        logger.warning("the admin key has no routes of its own until --weights-dir turns them on")
    if dynamic_load_weight and not weights_dir:
        raise ConfigError("--dynamic-load-weight: updates come from files, so give --weights-dir")
    if load.uses_ray and (weights_dir or metrics_port):
        raise ConfigError("--weights-dir and --metrics-port would reach only one of the replicas")
    if load.uses_ray and load.options.seed is not None:
        raise ConfigError("--seed would make the replicas repeat each other; seed each request")
    guided = guided_decoding_backend != "off"
    load.take(
        model=name,
        guided_decoding_backend=guided_decoding_backend if guided else "auto",
    )
    model = load.model

    def app_for(engine: Engine) -> Any:
        start_logging(logging.INFO)  # A replica is another process.
        if reasoning_parser and not engine.thinking_marks:
            raise ConfigError(
                "--reasoning-parser: the model has no </think> token; name its own with "
                "--reasoning-end"
            )
        options = ServerOptions(
            model_names=tuple(served_model_name or [model]),
            model_root=model,
            api_keys=api_keys,
            admin_key=admin_key,
            max_concurrency=max_concurrency,
            max_logprobs=max_logprobs,
            trust_request_chat_template=trust_request_chat_template,
            guided_decoding=guided,
            max_whitespace=1 if guided_decoding_disable_any_whitespace else 16,
            log_requests=enable_log_requests,
            weights_dir=weights_dir,
            log_stats=not disable_log_stats,
        )
        return create_app(engine, options)

    if load.uses_ray:
        from fd_backends.cluster.replicas import replicated

        address = host, port or _free_port(host)
        limits = {"max_requests": max_concurrency, "drain_seconds": shutdown_timeout}
        version = ModelVersion(load)
        fingerprints = version.fingerprints()

        def replica_app(engine: Engine) -> Any:
            version.check_fingerprints(fingerprints)  # Ray may start a replica at any time.
            return app_for(engine)

        with (
            load.on_ray() as replicas,
            replicated(replicas, replica_app, address, access_log=access_log, **limits),
        ):
            _wait_for_sigterm(address)
        return
    with _bind(host, port) as listener, load() as llm:
        app = app_for(llm.engine)
        if metrics_port not in (None, port):
            import prometheus_client

            prometheus_client.start_http_server(metrics_port or 0, host, app.state.metrics)
        gc.freeze()  # Or each full collection would hold the GIL while it walks all of torch.
        _run(app, listener, shutdown_timeout, access_log=access_log)


def keys_from_environment(*names: str) -> tuple[str, ...]:
    """The one key in the first of these variables that is set, or none.

    Typer would split the value at spaces, and take an empty one for unset.
    """
    from fd_backends.server.options import check_key

    are_set = [name for name in names if name in os.environ]
    return tuple(check_key(name, os.environ[name]) for name in are_set[:1])


def _bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a bad address is known at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {host}, port {port}: {error}") from None
    return listener


def _free_port(host: str) -> int:
    with _bind(host, 0) as listener:
        return int(listener.getsockname()[1])


def _announce(host: str, port: int) -> None:
    logger.info("serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)


def _wait_for_sigterm(address: tuple[str, int]) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        _announce(*address)
        threading.Event().wait()


def _run(app: Any, listener: socket.socket, drain_seconds: int, *, access_log: bool) -> None:
    from fd_backends.server.http.uvicorn_server import HttpServer

    server = HttpServer(app, drain_seconds, access_log=access_log, use_colors=False)
    escape_logs()  # uvicorn has just added handlers of its own.
    listener.listen()
    _announce(*listener.getsockname()[:2])
    # Once it has drained, uvicorn raises the signal again. That is a clean end.
    signal.signal(signal.SIGTERM, lambda *_: None)
    server.run([listener])
